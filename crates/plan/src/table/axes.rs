//! What NeMo will measure of an example, and how that bears on the profile's dimensions.

use crate::manifest::{Columns, Count, Formula, Input, KeyRecipe, Kind, Recipe, Term};
use crate::profile::Profile;

/// SpeechLM2's usual `token_equivalent_duration`.
const TOKEN_SECONDS: f64 = 0.08;
/// Room for the tokens of a prompt's template, which NeMo counts and a manifest does not hold.
const PROMPT_TOKENS: u32 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    Durations,
    DurationsAndTokens,
    TotalTokens,
}

pub struct Axes {
    /// The one that suits the profile and the manifest.
    pub layout: Layout,
    pub is_in_seconds: bool,
    /// The column or dimension that a bin's first number is of.
    pub first_name: String,
    /// Known only if the total is worked out from a duration.
    pub token_seconds: Option<f64>,
    pub are_conversations: bool,
    /// The dimensions that follow from the first measure alone, with how.
    pub(super) following: Vec<(usize, Term, u32)>,
    pub(super) text: Option<usize>,
    /// The dimension that is what NeMo counts as the total.
    pub(super) total: Option<usize>,
    /// How many fewer and how many more tokens NeMo may count than the manifest's text gives.
    pub(super) token_doubt: (u32, u32),
}

/// A dimension's formula in terms of columns alone.
fn spelled_out(recipe: &Recipe, dim: usize) -> Formula {
    let mut whole = Formula { terms: Vec::new(), constant: recipe.dims[dim].constant };
    for &term in &recipe.dims[dim].terms {
        let Input::Dim(other) = term.input else {
            whole.terms.push(term);
            continue;
        };
        let scaled = |inner: &Term| Term {
            input: inner.input,
            times: inner.times * term.times,
            over: inner.over * term.over,
        };
        whole.terms.extend(recipe.dims[other].terms.iter().map(scaled));
        whole.constant = whole.constant.saturating_add(term.of(recipe.dims[other].constant.into()));
    }
    whole
}

impl Axes {
    /// Also has `recipe` work out each example's key.
    pub fn new(
        profile: &Profile,
        columns: &Columns,
        recipe: &mut Recipe,
        token_seconds: Option<f64>,
    ) -> Self {
        let dims = 0..recipe.dims.len();
        let formulas: Vec<_> = dims.clone().map(|dim| spelled_out(recipe, dim)).collect();
        let (first, is_in_seconds) = first_measure(columns, recipe, &formulas);
        let is_counted = |term: &&Term| matches!(term.input, Input::Field(field) if recipe.fields[field].count == Count::Tokens);
        let is_first = |term: &&Term| term.input == first;
        let has_first = |dim: usize| {
            first == Input::Dim(dim) || formulas[dim].terms.iter().any(|term| is_first(&term))
        };
        let counted = |dim: usize| formulas[dim].terms.iter().filter(is_counted).count() as u32;
        let is_mixed = |dim: usize| {
            recipe.dims[dim].terms.len() > 1 && (recipe.dims[dim].uses_dims() || has_first(dim))
        };
        let total = dims.clone().find(|&dim| is_mixed(dim) || profile.dims()[dim].name == "total");
        // With lengths such as num_frames beside a duration, the first dimension is the audio.
        let is_linked = dims.clone().any(has_first);
        let is_audio = |dim| has_first(dim) || (!is_linked && dim == 0 && counted(dim) == 0);
        let texts = dims.clone().filter(|&dim| Some(dim) != total && !is_audio(dim));
        let text = texts.max_by_key(|&dim| counted(dim) > 0);

        let parts: Vec<_> = total.map_or_else(|| dims.clone().collect(), |dim| vec![dim]);
        let terms = || parts.iter().flat_map(|&dim| &formulas[dim].terms);
        let constant = parts.iter().map(|&dim| formulas[dim].constant).fold(0, u32::saturating_add);
        let audio = terms().find(is_first).filter(|_| is_in_seconds);
        let own = audio.filter(|_| total.is_some()).map(|audio| audio.over / audio.times);
        let token_seconds = audio.map(|_| token_seconds.or(own).unwrap_or(TOKEN_SECONDS));
        let as_nemo = match token_seconds {
            Some(over) => {
                let others = terms().filter(|term| !is_first(term)).copied();
                let terms = others.chain([Term { input: first, times: 1.0, over }]).collect();
                Formula { terms, constant }
            }
            None => {
                let terms = parts.iter().map(|&dim| Term::plain(Input::Dim(dim))).collect();
                Formula { terms, constant: 0 }
            }
        };

        let texts_counted = dims.clone().map(counted).max().unwrap_or(0);
        let specials = recipe.tokenizer.as_ref().map_or(0, |tokenizer| tokenizer.specials());
        let added = text.map_or(constant, |dim| formulas[dim].constant.max(constant));
        let room = if texts_counted > 0 && added == 0 { PROMPT_TOKENS } else { 0 };
        let following = dims.clone().filter_map(|dim| match recipe.dims[dim].terms[..] {
            _ if first == Input::Dim(dim) => Some((dim, Term::plain(first), 0)),
            [term] if term.input == first => Some((dim, term, recipe.dims[dim].constant)),
            _ => None,
        });
        let is_text_alone = dims.len() == 1 && texts_counted > 0 && !is_in_seconds;
        let axes = Self {
            layout: match text {
                _ if total.is_some() || columns.are_conversations || is_text_alone => {
                    Layout::TotalTokens
                }
                Some(_) if dims.len() > 1 => Layout::DurationsAndTokens,
                _ => Layout::Durations,
            },
            is_in_seconds,
            first_name: match first {
                Input::Dim(dim) => profile.dims()[dim].name.clone(),
                Input::Field(field) => recipe.columns[recipe.fields[field].column].clone(),
            },
            token_seconds,
            are_conversations: columns.are_conversations,
            following: following.collect(),
            text,
            total: total.or((dims.len() == 1).then_some(0)).filter(|_| token_seconds == own),
            token_doubt: ((specials * texts_counted).saturating_add(added), room),
        };
        recipe.keys = Some(KeyRecipe { first, text, total: as_nemo });
        axes
    }

    pub fn has_text(&self) -> bool {
        self.text.is_some()
    }

    /// Whether tokens were counted from text, and nothing was added for a prompt.
    pub fn lacks_a_prompt(&self) -> bool {
        self.token_doubt.1 > 0
    }
}

/// The duration, or else a column that is named and scaled as one is, or else the first dimension.
fn first_measure(columns: &Columns, recipe: &mut Recipe, formulas: &[Formula]) -> (Input, bool) {
    let is_scaled = |term: &&Term| {
        let Input::Field(field) = term.input else { return false };
        let name = recipe.columns[recipe.fields[field].column].to_lowercase();
        term.rate() > 1.0 && (name.contains("dur") || name.contains("sec"))
    };
    let scaled = formulas.iter().flat_map(|formula| &formula.terms).find(is_scaled);
    let duration = columns.iter().find(|column| {
        column.name.eq_ignore_ascii_case("duration") && column.kind() == Kind::Number
    });
    match (duration, scaled) {
        (Some(column), _) => (recipe.field(&column.name, Count::Value), true),
        (None, Some(term)) => (term.input, true),
        (None, None) => (Input::Dim(0), false),
    }
}
