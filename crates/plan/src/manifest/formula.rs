//! How a length is worked out: `duration*100`, `tokens(text)+9` or `audio/8+text`.

/// What is taken from a column's cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Count {
    /// A number, or the items of a list.
    Value,
    Tokens,
    Chars,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Input {
    /// One of the recipe's fields.
    Field(usize),
    Dim(usize),
}

/// It multiplies and divides as written, so that it rounds as the same words do in Python.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Term<I = Input> {
    pub input: I,
    pub times: f64,
    pub over: f64,
}

impl<I> Term<I> {
    pub fn plain(input: I) -> Self {
        Self { input, times: 1.0, over: 1.0 }
    }

    pub fn rate(&self) -> f64 {
        self.times / self.over
    }

    /// Rounded up. It saturates.
    pub fn of(&self, value: f64) -> u32 {
        let scaled = value * self.times / self.over;
        let whole = scaled as u32;
        whole.saturating_add(u32::from(f64::from(whole) < scaled))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Formula<I = Input> {
    pub terms: Vec<Term<I>>,
    pub constant: u32,
}

impl Formula {
    pub fn uses_dims(&self) -> bool {
        self.terms.iter().any(|term| matches!(term.input, Input::Dim(_)))
    }

    /// `cells` are a row's values, each with its field.
    pub fn of(&self, cells: &[(usize, f64)], dims: &[u32]) -> u32 {
        let mut sum = u64::from(self.constant);
        for term in &self.terms {
            sum += match term.input {
                Input::Dim(dim) => term.of(dims[dim].into()).into(),
                Input::Field(field) => {
                    let values = cells.iter().filter(|cell| cell.0 == field);
                    values.map(|cell| u64::from(term.of(cell.1))).sum::<u64>()
                }
            };
        }
        sum.try_into().unwrap_or(u32::MAX)
    }
}

/// A name as it was typed, with the function around it.
pub(super) type Word<'a> = (&'a str, Option<Count>);

/// `is_column` tells of a name that has an operator in it, such as `frames/s`.
pub(super) fn parse(text: &str, is_column: impl Fn(&str) -> bool) -> Option<Formula<Word<'_>>> {
    let mut formula = Formula { terms: Vec::new(), constant: 0 };
    if is_column(text.trim()) {
        formula.terms.push(Term::plain((text.trim(), None)));
        return Some(formula);
    }
    for part in text.split('+').map(str::trim) {
        match part.parse::<u32>() {
            Ok(constant) => formula.constant = formula.constant.checked_add(constant)?,
            Err(_) => formula.terms.push(term(part, &is_column)?),
        }
    }
    Some(formula)
}

fn term(text: &str, is_column: impl Fn(&str) -> bool) -> Option<Term<Word<'_>>> {
    let factor = |text: &str| text.trim().parse().ok().filter(|n: &f64| *n > 0.0 && n.is_finite());
    let (mut name, mut times, mut over) = (text, 1.0, 1.0);
    if let Some((number, rest)) =
        name.split_once('*').and_then(|(n, rest)| Some((factor(n)?, rest)))
    {
        (name, times) = (rest.trim(), number);
    }
    while let Some(at) = name.rfind(['*', '/']).filter(|_| !is_column(name)) {
        *(if name[at..].starts_with('*') { &mut times } else { &mut over }) *=
            factor(&name[at + 1..])?;
        name = name[..at].trim();
    }
    let inside = |function: &str| Some(name.strip_prefix(function)?.strip_suffix(')')?.trim());
    let input = match (inside("tokens("), inside("chars(")) {
        (Some(name), _) => (name, Some(Count::Tokens)),
        (_, Some(name)) => (name, Some(Count::Chars)),
        _ => (name, None),
    };
    (!input.0.is_empty() && factor(input.0).is_none()).then_some(Term { input, times, over })
}
