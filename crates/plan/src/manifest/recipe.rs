//! Matches a profile's dimensions with a manifest's columns.

use super::columns::Column;
use super::formula::{self, Word};
use super::{Columns, Count, Formula, Input, Kind, Term, TokenCounter};
use crate::profile::Dim;

/// Samples, frames and tokens a second that models have, the greatest first.
const RATES: [f64; 10] =
    [48000.0, 44100.0, 24000.0, 22050.0, 16000.0, 100.0, 50.0, 25.0, 12.5, 1.0];
const AUDIO_WORDS: [&str; 8] = ["audio", "frame", "sample", "speech", "mel", "wav", "feat", "dur"];
const TEXT_COLUMNS: [&str; 5] = ["text", "transcript", "transcription", "sentence", "answer"];

#[derive(Debug, thiserror::Error)]
#[error("{problem}")]
pub struct RecipeError {
    pub problem: String,
    /// Each column, with its kind.
    pub columns: Vec<String>,
    /// Values of `--length` that would work, if any would.
    pub lengths: Option<Vec<String>>,
    pub needs_tokenizer: bool,
    /// What those values take for granted.
    pub guesses: Vec<String>,
}

/// A column, and what is taken from it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Field {
    pub column: usize,
    pub count: Count,
}

/// How each part of a `Key` is worked out.
pub(crate) struct KeyRecipe {
    pub first: Input,
    pub text: Option<usize>,
    pub total: Formula,
}

pub struct Recipe {
    pub(crate) columns: Vec<String>,
    pub(crate) fields: Vec<Field>,
    pub(crate) dims: Vec<Formula>,
    pub(crate) keys: Option<KeyRecipe>,
    pub(crate) tokenizer: Option<TokenCounter>,
    /// Each dimension's formula, as `--length` takes it.
    pub written: Vec<String>,
}

/// The profile and the manifest.
#[derive(Clone, Copy)]
struct Sides<'a> {
    dims: &'a [Dim],
    columns: &'a Columns,
}

impl Recipe {
    /// `lengths` are the values of `--length`. Other dimensions are read from their own column.
    pub fn new(
        dims: &[Dim],
        lengths: &[String],
        columns: &Columns,
        tokenizer: Option<TokenCounter>,
    ) -> Result<Self, RecipeError> {
        let sides = Sides { dims, columns };
        let mut given = vec![None; dims.len()];
        let mut problem = None;
        for length in lengths {
            let (name, formula) = match (length.split_once('='), dims) {
                (None, [only]) => (only.name.as_str(), length.as_str()),
                (split, _) => split.unwrap_or((length, "")),
            };
            match dims.iter().position(|dim| dim.name == name.trim()) {
                Some(dim) => given[dim] = Some(formula.to_owned()),
                None => {
                    let names: Vec<_> = dims.iter().map(|dim| dim.name.as_str()).collect();
                    let names = names.join(", ");
                    problem = Some(format!("--length {length} is none of the profile's: {names}"));
                }
            }
        }
        let built = problem.map_or_else(|| sides.build(&given), Err);
        let problem = match built {
            Ok(recipe) => match recipe.fields.iter().find(|field| field.count == Count::Tokens) {
                Some(field) if tokenizer.is_none() => format!(
                    "the column {} is text, and counting its tokens takes --tokenizer",
                    recipe.columns[field.column]
                ),
                _ => return Ok(Self { tokenizer, ..recipe }),
            },
            Err(problem) => problem,
        };
        Err(sides.advise(problem, given, tokenizer.is_some()))
    }

    pub(crate) fn field(&mut self, column: &str, count: Count) -> Input {
        fn place<T: PartialEq>(items: &mut Vec<T>, item: T) -> usize {
            items.iter().position(|known| *known == item).unwrap_or_else(|| {
                items.push(item);
                items.len() - 1
            })
        }
        let column = place(&mut self.columns, column.into());
        Input::Field(place(&mut self.fields, Field { column, count }))
    }

    fn empty() -> Self {
        let (columns, fields, dims, written) = Default::default();
        Self { columns, fields, dims, keys: None, tokenizer: None, written }
    }
}

impl Sides<'_> {
    fn build(self, given: &[Option<String>]) -> Result<Recipe, String> {
        let mut recipe = Recipe::empty();
        for (dim, given) in given.iter().enumerate() {
            let text = given.clone().unwrap_or_else(|| self.default(dim));
            let (formula, written) = self.resolve(dim, &text, &mut recipe)?;
            recipe.dims.push(formula);
            recipe.written.push(written);
        }
        let is_sum =
            |term: &Term| matches!(term.input, Input::Dim(dim) if recipe.dims[dim].uses_dims());
        match recipe.dims.iter().position(|formula| formula.terms.iter().any(is_sum)) {
            Some(dim) => Err(format!(
                "{} uses a dimension that itself uses another: write it with columns",
                self.dims[dim].name
            )),
            None => Ok(recipe),
        }
    }

    fn default(self, dim: usize) -> String {
        let name = &self.dims[dim].name;
        if name != "total" || self.dims.len() < 3 || self.columns.find(name).is_some() {
            return name.clone();
        }
        let others = self.dims.iter().map(|other| other.name.as_str());
        others.filter(|other| other != name).collect::<Vec<_>>().join("+")
    }

    /// Also returns it as text, with all that was implied spelled out.
    fn resolve(
        self,
        dim: usize,
        text: &str,
        recipe: &mut Recipe,
    ) -> Result<(Formula, String), String> {
        let name = &self.dims[dim].name;
        let parsed =
            formula::parse(text, |name| self.columns.find(name).is_some()).ok_or_else(|| {
                format!(
                    "--length {name}={text} is not a sum of columns, each times or over a number"
                )
            })?;
        let (mut terms, mut written) = (Vec::new(), Vec::new());
        for term in parsed.terms {
            let (input, mut words) = self.input(dim, term, recipe)?;
            for (sign, factor) in [('*', term.times), ('/', term.over)] {
                if factor != 1.0 {
                    words += &format!("{sign}{factor}");
                }
            }
            terms.push(Term { input, times: term.times, over: term.over });
            written.push(words);
        }
        if parsed.constant > 0 || terms.is_empty() {
            written.push(parsed.constant.to_string());
        }
        Ok((Formula { terms, constant: parsed.constant }, written.join("+")))
    }

    fn input(
        self,
        dim: usize,
        term: Term<Word<'_>>,
        recipe: &mut Recipe,
    ) -> Result<(Input, String), String> {
        let ((word, count), name) = (term.input, &self.dims[dim].name);
        let other = self.dims.iter().position(|other| other.name == word && word != name);
        if let (Some(other), None) = (other, count) {
            return Ok((Input::Dim(other), word.into()));
        }
        let column = self.columns.find(word).ok_or_else(|| match word == name {
            true => format!("the profile has the dimension {name}, and no column has that name"),
            false => format!("the length of {name} uses {word}, and no column has that name"),
        })?;
        let word = &column.name;
        let count = match (count, column.kind()) {
            (Some(count), _) => count,
            (None, Kind::Label) => {
                return Err(format!("the column {word} holds no length for {name}"));
            }
            (None, Kind::Text) if term.rate() == 1.0 => Count::Tokens,
            (None, _) if self.columns.are_conversations && word == "text" => Count::Tokens,
            (None, _) => Count::Value,
        };
        let written = match count {
            Count::Value => word.clone(),
            Count::Tokens => format!("tokens({word})"),
            Count::Chars => format!("chars({word})"),
        };
        Ok((recipe.field(word, count), written))
    }

    /// Keeps each formula that works, and guesses the others.
    fn advise(
        self,
        problem: String,
        mut given: Vec<Option<String>>,
        has_tokenizer: bool,
    ) -> RecipeError {
        let mut guesses = Vec::new();
        let mut taken = Recipe::empty();
        let wrong = (0..self.dims.len()).filter(|&dim| {
            let text = given[dim].clone().unwrap_or_else(|| self.default(dim));
            self.resolve(dim, &text, &mut taken).is_err()
        });
        for dim in wrong.collect::<Vec<_>>() {
            given[dim] = self.guess(&self.dims[dim], &mut taken, &mut guesses);
        }
        let works = self.build(&given).ok();
        let counts =
            |recipe: &Recipe| recipe.fields.iter().any(|field| field.count == Count::Tokens);
        let named = self.dims.iter().zip(&given);
        let lengths =
            named.filter_map(|(dim, text)| Some(format!("{}={}", dim.name, text.as_ref()?)));
        let kinds = self.columns.iter().filter(|column| column.has_values()).map(|column| {
            let kind = match column.kind() {
                Kind::Number => " (number)",
                Kind::Text => " (text)",
                Kind::List => " (list)",
                Kind::Label => "",
            };
            format!("{}{kind}", column.name)
        });
        RecipeError {
            problem,
            columns: kinds.collect(),
            needs_tokenizer: !has_tokenizer && works.as_ref().is_some_and(counts),
            lengths: works.map(|_| lengths.collect()),
            guesses,
        }
    }

    fn guess(self, dim: &Dim, taken: &mut Recipe, guesses: &mut Vec<String>) -> Option<String> {
        let name = dim.name.to_lowercase();
        let is_audio = AUDIO_WORDS.iter().any(|word| name.contains(word));
        let score = |column: &&Column| {
            let column_name = column.name.to_lowercase();
            let is_alike = column_name.contains(&name) || name.contains(&column_name);
            let is_usual = match column.kind() {
                Kind::Text => !is_audio && TEXT_COLUMNS.contains(&column_name.as_str()),
                _ if is_audio => AUDIO_WORDS.iter().any(|word| column_name.contains(word)),
                _ => column_name.contains("token") || column_name.ends_with("ids"),
            };
            let is_number = column.kind() != Kind::Text;
            (!column_name.contains('.'), is_alike, is_usual, is_number || !is_audio)
        };
        let free = self.columns.iter().filter(|column| {
            column.has_values()
                && column.kind() != Kind::Label
                && !taken.columns.contains(&column.name)
        });
        let column = free.min_by_key(|column| std::cmp::Reverse(score(column)))?;
        taken.field(&column.name, Count::Value);
        let fits = |rate: &f64| column.largest * rate <= f64::from(dim.largest);
        let is_seconds =
            column.kind() == Kind::Number && column.name.to_lowercase().contains("dur");
        match RATES.into_iter().find(fits).filter(|&rate| is_seconds && rate > 1.0) {
            Some(rate) => {
                guesses.push(format!("{} counts {rate} a second", dim.name));
                Some(format!("{}*{rate}", column.name))
            }
            None => {
                guesses.push(format!("{} is the column {}", dim.name, column.name));
                Some(column.name.clone())
            }
        }
    }
}
