//! What the first rows show of a manifest's columns, and how numbers are written.

use super::{Cell, Fault, Rows};

const SAMPLE_ROWS: usize = 200;
const MOST_COLUMNS: usize = 1000;
const DEEPEST: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Number,
    Text,
    List,
    /// Text that has no tokens worth counting: a file's name, or a list written out.
    Label,
}

const KINDS: [Kind; 4] = [Kind::Label, Kind::Text, Kind::List, Kind::Number];

#[derive(Debug)]
pub struct Column {
    pub name: String,
    /// In the first rows.
    pub largest: f64,
    votes: [usize; KINDS.len()],
}

impl Column {
    pub fn kind(&self) -> Kind {
        KINDS.into_iter().max_by_key(|&kind| self.votes[kind as usize]).unwrap_or(Kind::Number)
    }

    pub fn has_values(&self) -> bool {
        self.votes.iter().any(|&votes| votes > 0)
    }
}

#[derive(Debug, Default)]
pub struct Columns {
    all: Vec<Column>,
    rows: usize,
    pub are_conversations: bool,
}

impl Columns {
    pub(super) fn is_empty(&self) -> bool {
        self.rows == 0
    }

    pub fn iter(&self) -> impl Iterator<Item = &Column> {
        self.all.iter()
    }

    /// The column of this name in any case, or the only nested one, such as `custom.NAME`.
    pub fn find(&self, name: &str) -> Option<&Column> {
        let ending = format!(".{name}");
        let mut nested = self.iter().filter(|column| column.name.ends_with(&ending));
        let only = nested.next().filter(|_| nested.next().is_none());
        self.iter().find(|column| column.name.eq_ignore_ascii_case(name)).or(only)
    }
}

impl Rows for Columns {
    fn column(&mut self, name: &[u8]) -> Option<usize> {
        let name = String::from_utf8_lossy(name);
        let known = self.iter().position(|column| column.name == name);
        known.or_else(|| {
            (self.all.len() < MOST_COLUMNS).then(|| {
                self.all.push(Column { name: name.into(), largest: 0.0, votes: [0; KINDS.len()] });
                self.all.len() - 1
            })
        })
    }

    fn enters(&self, parent: &[u8]) -> bool {
        // An empty key adds nothing to the path, and so could nest without end.
        !parent.is_empty() && parent.iter().filter(|&&byte| byte == b'.').count() < DEEPEST
    }

    fn put(&mut self, column: usize, cell: Cell<'_>) {
        let column = &mut self.all[column];
        let kind = match cell {
            Cell::Number(_) => Kind::Number,
            Cell::List(_) => Kind::List,
            Cell::Text(text) | Cell::CommaText(text) => match text.trim_ascii() {
                [] => return,
                [b'[', b'0'..=b'9' | b' ', .., b']'] => Kind::Label,
                text if is_file_name(text) => Kind::Label,
                text if looks_numeric(text) || number(cell).is_ok() => Kind::Number,
                _ => Kind::Text,
            },
        };
        column.votes[kind as usize] += 1;
        column.largest = column.largest.max(number(cell).unwrap_or(0.0));
    }

    fn end(&mut self, _: u64, _: impl FnOnce() -> Option<String>) -> Result<(), Fault> {
        self.skip();
        Ok(())
    }

    fn skip(&mut self) {
        self.rows += 1;
    }

    fn has_enough(&self) -> bool {
        self.rows >= SAMPLE_ROWS
    }

    fn saw_conversation(&mut self) {
        self.are_conversations = true;
    }
}

/// Whether text was meant as a number, perhaps with a unit.
pub(super) fn looks_numeric(text: &[u8]) -> bool {
    let letters = text.iter().filter(|byte| byte.is_ascii_alphabetic()).count();
    let is_short = text.iter().filter(|byte| !byte.is_ascii()).count() <= 3 && letters <= 3;
    is_short && text.iter().any(u8::is_ascii_digit)
}

fn is_file_name(text: &[u8]) -> bool {
    let extension = text.rsplit(|&byte| byte == b'.').next().unwrap_or_default();
    let has_extension = (3..=4).contains(&extension.len())
        && extension.len() < text.len()
        && extension[0].is_ascii_alphabetic()
        && extension.iter().all(u8::is_ascii_alphanumeric);
    has_extension && (!text.contains(&b' ') || text.contains(&b'/'))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Decimal {
    Point,
    Comma,
}

impl Decimal {
    /// The decimal mark of a number in which it cannot be a mark of thousands.
    pub(super) fn shown_by(cell: &[u8]) -> Option<Self> {
        let cell = cell.trim_ascii();
        let at = cell.iter().position(|byte| !byte.is_ascii_digit())?;
        let (whole, fraction) = (&cell[..at], &cell[at + 1..]);
        let is_number = at > 0 && !fraction.is_empty() && fraction.iter().all(u8::is_ascii_digit);
        let may_be_thousands = fraction.len() == 3 && at <= 3 && !whole.starts_with(b"0");
        match cell[at] {
            _ if !is_number || may_be_thousands => None,
            b'.' => Some(Self::Point),
            b',' => Some(Self::Comma),
            _ => None,
        }
    }
}

/// A cell's number, or what it is instead.
pub(super) fn number(cell: Cell<'_>) -> Result<f64, String> {
    let (text, mark) = match cell {
        Cell::Number(number) => return Ok(number),
        Cell::List(items) => return Ok(items as f64),
        Cell::Text(text) => (text, Decimal::Point),
        Cell::CommaText(text) => (text, Decimal::Comma),
    };
    let text = String::from_utf8_lossy(text.trim_ascii());
    let parsed = match mark {
        Decimal::Point => text.parse().ok(),
        Decimal::Comma if text.contains('.') => None,
        Decimal::Comma => text.replace(',', ".").parse().ok(),
    };
    parsed.ok_or_else(|| {
        let shown: String = text.chars().take(40).collect();
        match text.bytes().all(|byte| b"0123456789,.".contains(&byte)) {
            _ if text.is_empty() => "is missing".into(),
            true => format!(
                "is {shown:?}, which may be a decimal or thousands: write it as 1234 or 1.5"
            ),
            false => format!("is {shown:?}, not a number"),
        }
    })
}
