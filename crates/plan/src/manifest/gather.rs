//! Turns each row's cells into its lengths.

use super::columns::number;
use super::notable::{Notable, Watcher};
use super::{Cell, Count, Fault, Flag, Input, Key, Recipe, Rows};
use crate::profile::MAX_DIMS;

/// The examples of some rows.
#[derive(Default)]
pub(super) struct Part {
    pub lengths: Vec<Vec<u32>>,
    pub keys: Vec<Key>,
    pub unused: usize,
}

impl Part {
    pub fn joined(parts: Vec<Self>) -> Self {
        let Some(first) = parts.first() else { return Self::default() };
        let count = parts.iter().map(|part| part.lengths[0].len()).sum();
        let mut whole = Self {
            lengths: first.lengths.iter().map(|_| Vec::with_capacity(count)).collect(),
            keys: Vec::with_capacity(parts.iter().map(|part| part.keys.len()).sum()),
            unused: 0,
        };
        for part in parts {
            whole.lengths.iter_mut().zip(part.lengths).for_each(|(all, more)| all.extend(more));
            whole.keys.extend(part.keys);
            whole.unused += part.unused;
        }
        whole
    }
}

pub(super) struct Gatherer<'a> {
    recipe: &'a Recipe,
    flag: Flag<'a>,
    watcher: Watcher<'a>,
    /// Dimensions that are sums of others come last.
    order: Vec<usize>,
    /// This row's values so far, each with its field.
    cells: Vec<(usize, f64)>,
    problem: Option<String>,
    tokens: Vec<tokenizers::Token>,
    part: Part,
}

impl<'a> Gatherer<'a> {
    pub fn new(recipe: &'a Recipe, flag: Flag<'a>, notable: &'a Notable<'a>, file: usize) -> Self {
        let mut order: Vec<_> = (0..recipe.dims.len()).collect();
        order.sort_by_key(|&dim| recipe.dims[dim].uses_dims());
        let part = Part { lengths: vec![Vec::new(); order.len()], ..Part::default() };
        let (cells, problem, tokens) = Default::default();
        Self { recipe, flag, watcher: notable.watch(file), order, cells, problem, tokens, part }
    }

    pub fn finish(mut self) -> Part {
        self.part.lengths.iter_mut().for_each(Vec::shrink_to_fit);
        self.part.keys.shrink_to_fit();
        self.part
    }

    fn measure(&mut self, field: usize, cell: Cell<'_>) -> Result<f64, String> {
        let count = self.recipe.fields[field].count;
        let written;
        let text = match cell {
            Cell::Text(text) | Cell::CommaText(text) if count != Count::Value => {
                str::from_utf8(text).map_err(|_| "is not UTF-8 text: save the file as UTF-8")?
            }
            // A transcript such as 1984 that a program took for a number.
            Cell::Number(number) if count != Count::Value && number.is_finite() => {
                written = number.to_string();
                &written
            }
            Cell::List(_) if count != Count::Value => return Err("is a list, not text".into()),
            _ => {
                return match number(cell)? {
                    number if number >= 0.0 && number.is_finite() => Ok(number),
                    number if number < 0.0 => Err(format!("is negative ({number})")),
                    number => Err(format!("is {number}, not a length")),
                };
            }
        };
        let Some(tokenizer) = self.recipe.tokenizer.as_ref().filter(|_| count == Count::Tokens)
        else {
            return Ok(text.chars().count() as f64);
        };
        let is_first = !self.has(field);
        let specials = if is_first { tokenizer.specials() } else { 0 };
        Ok((tokenizer.count(text, &mut self.tokens)? + specials as usize) as f64)
    }

    fn has(&self, field: usize) -> bool {
        self.cells.iter().any(|cell| cell.0 == field)
    }

    fn key(&self, lengths: &[u32]) -> Option<Key> {
        let keys = self.recipe.keys.as_ref()?;
        let first = match keys.first {
            Input::Dim(dim) => lengths[dim].into(),
            Input::Field(field) => {
                self.cells.iter().filter(|cell| cell.0 == field).map(|cell| cell.1).sum()
            }
        };
        let text = keys.text.map_or(0, |dim| lengths[dim]);
        Some(Key { first, text, total: keys.total.of(&self.cells, lengths) })
    }
}

impl Rows for Gatherer<'_> {
    fn column(&mut self, name: &[u8]) -> Option<usize> {
        self.recipe.columns.iter().position(|column| column.as_bytes().eq_ignore_ascii_case(name))
    }

    fn enters(&self, parent: &[u8]) -> bool {
        let is_below = |name: &String| {
            name.as_bytes().strip_prefix(parent).is_some_and(|rest| rest.starts_with(b"."))
        };
        !parent.is_empty() && self.recipe.columns.iter().any(is_below)
    }

    fn put(&mut self, column: usize, cell: Cell<'_>) {
        let recipe = self.recipe;
        for (field, _) in recipe.fields.iter().enumerate().filter(|(_, f)| f.column == column) {
            match self.measure(field, cell) {
                Ok(value) => self.cells.push((field, value)),
                Err(why) => {
                    _ = self.problem.get_or_insert(format!("{} {why}", recipe.columns[column]))
                }
            }
        }
    }

    fn end(&mut self, line: u64, name: impl FnOnce() -> Option<String>) -> Result<(), Fault> {
        let recipe = self.recipe;
        if let Some(problem) = &self.problem {
            return Err(Fault::at(line, problem));
        }
        if let Some(field) = (0..recipe.fields.len()).find(|&field| !self.has(field)) {
            let column = &recipe.columns[recipe.fields[field].column];
            return Err(Fault::at(line, format!("{column} is missing")));
        }
        let mut lengths = [0; MAX_DIMS];
        for &dim in &self.order {
            lengths[dim] = recipe.dims[dim].of(&self.cells, &lengths);
            self.part.lengths[dim].push(lengths[dim]);
        }
        let lengths = &lengths[..self.order.len()];
        let key = self.key(lengths);
        self.part.keys.extend(key);
        let key = key.unwrap_or_default();
        self.watcher.see(line, lengths, key, (self.flag)(lengths, key), name);
        self.cells.clear();
        Ok(())
    }

    fn skip(&mut self) {
        self.cells.clear();
        self.problem = None;
        self.part.unused += 1;
    }
}
