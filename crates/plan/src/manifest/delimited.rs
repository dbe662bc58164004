//! CSV and its kin, as programs and spreadsheets write them.

use std::borrow::Cow;

use csv::{ByteRecord, ReaderBuilder};

use super::columns::{Decimal, looks_numeric};
use super::{Cell, Fault, NAME_COLUMNS, Rows};

/// Of those that split the rows equally well, the first is taken: prose is full of commas.
const SEPARATORS: [u8; 4] = [b'\t', b'|', b';', b','];
const SAMPLE_ROWS: usize = 200;
/// A separator must split more than this share of the rows alike, or there is only one column.
const ONE_COLUMN: f64 = 0.3;
const LONGEST_HEADING: usize = 64;
const STRAY_QUOTE: &str = "a field starts with a quote but does not end with one: \
    put the whole field in quotes, and double those inside it";

pub(super) struct Layout {
    separator: u8,
    /// Whether quotes can hide a separator or a line's end. Files with tabs or bars, such as
    /// Common Voice's and LJSpeech's, have quotes in their text that are never closed.
    is_quoted: bool,
    newline: u8,
    names: Vec<Vec<u8>>,
    has_decimal_commas: bool,
}

fn filled(record: &ByteRecord) -> usize {
    record.iter().filter(|cell| !cell.trim_ascii().is_empty()).count()
}

fn is_blank(record: &ByteRecord) -> bool {
    record.iter().all(|cell| cell.trim_ascii().is_empty())
}

impl Layout {
    /// Also returns where the first row starts. `is_all` says that `head` is the whole file.
    pub(super) fn find(head: &[u8], is_all: bool) -> Result<(Self, usize), Fault> {
        let newline = if head.contains(&b'\n') { b'\n' } else { b'\r' };
        let end = memchr::memrchr(newline, head).filter(|_| !is_all).unwrap_or(head.len());
        let ways = SEPARATORS.into_iter().flat_map(|mark| [(mark, false), (mark, true)]);
        let ways = ways.filter(|&(mark, is_quoted)| is_quoted || matches!(mark, b'\t' | b'|'));
        let tried = ways.map(|(separator, is_quoted)| {
            let (names, has_decimal_commas) = (Vec::new(), false);
            let layout = Self { separator, is_quoted, newline, names, has_decimal_commas };
            let records = layout.reader(&head[..end]).into_byte_records().map_while(Result::ok);
            let records: Vec<_> = records.filter(|row| !is_blank(row)).take(SAMPLE_ROWS).collect();
            let alike = |width| records.iter().filter(|row| row.len() == width).count();
            let width = records.iter().map(ByteRecord::len).max_by_key(|&n| (alike(n), n));
            let width = width.unwrap_or(1);
            let share = alike(width) as f64 / records.len().max(1) as f64;
            // In one column of numbers under its heading, a comma is a decimal one.
            let is_one_column = records.iter().skip(1).flatten().all(is_number)
                && records.first().is_some_and(|first| first.len() == 1)
                && records.len() > 1;
            let score = match width {
                2.. if !is_one_column => share,
                1 if separator == b';' => ONE_COLUMN,
                _ => 0.0,
            };
            (score, (layout, records, width))
        });
        let best = tried.reduce(|best, next| if next.0 > best.0 { next } else { best });
        let (_, (mut layout, records, width)) = best.expect("there are separators");
        // A title or a comment may stand above the heading.
        let is_row = |row: &ByteRecord| {
            let is_remark = row[0].starts_with(b"# ") || row[0].starts_with(b"sep=");
            !is_remark && row.len() + 1 >= width && filled(row) >= width.min(2)
        };
        let mut rows = records.iter().skip_while(|row| !is_row(row));
        let first = rows.next().ok_or_else(|| Fault::new("is not JSON Lines, CSV or Parquet"))?;
        let is_headed = first.iter().all(|cell| cell.len() <= LONGEST_HEADING && !is_number(cell));
        layout.names = match is_headed {
            true => first.iter().map(|name| layout.unquoted(name.trim_ascii()).into()).collect(),
            false => (1..=first.len()).map(|number| format!("column{number}").into()).collect(),
        };
        let marks: Vec<_> = records.iter().flatten().filter_map(Decimal::shown_by).collect();
        layout.has_decimal_commas =
            marks.contains(&Decimal::Comma) && !marks.contains(&Decimal::Point);
        // The heading is skipped as any repeat of it is.
        let start = first.position().map_or(0, |position| position.byte() as usize);
        Ok((layout, start))
    }

    fn reader<'a>(&self, bytes: &'a [u8]) -> csv::Reader<&'a [u8]> {
        let mut builder = ReaderBuilder::new();
        builder.has_headers(false).flexible(true).delimiter(self.separator);
        builder.quoting(self.is_quoted).buffer_capacity(64 << 10).from_reader(bytes)
    }

    pub(super) fn lines(&self, bytes: &[u8]) -> u64 {
        memchr::memchr_iter(self.newline, bytes).count() as u64
    }

    /// Where the last whole row ends. A stray quote would swallow rows, so it is an error.
    pub(super) fn end_of_rows(
        &self,
        bytes: &[u8],
        is_all: bool,
    ) -> Result<Option<usize>, (usize, &'static str)> {
        let is_edge = |byte: &u8| matches!(*byte, b'\n' | b'\r') || *byte == self.separator;
        let after_line = |from: usize, to: usize| {
            memchr::memrchr(self.newline, &bytes[from..to]).map(|at| from + at + 1)
        };
        let (mut end, mut outside) = (None, 0);
        let mut quotes = memchr::memchr_iter(b'"', if self.is_quoted { bytes } else { &[] });
        while let Some(open) = quotes.find(|&at| at == 0 || is_edge(&bytes[at - 1])) {
            end = after_line(outside, open).or(end);
            outside = loop {
                match quotes.next().map(|at| (at + 1, bytes[at + 1..].first())) {
                    Some((_, Some(b'"'))) => _ = quotes.next(),
                    Some((after, next)) if next.is_none_or(|c| is_edge(c) || *c == b' ') => {
                        break after;
                    }
                    None if !is_all => return Ok(end),
                    _ => return Err((open, STRAY_QUOTE)),
                }
            };
            let rest = bytes[outside..].iter().find(|&&byte| byte != b' ');
            if !rest.is_none_or(is_edge) && bytes[open..outside].contains(&self.newline) {
                return Err((open, STRAY_QUOTE));
            }
        }
        Ok(after_line(outside, bytes.len()).or(end))
    }

    /// The text of a cell that the parser left in its quotes.
    fn unquoted<'a>(&self, cell: &'a [u8]) -> Cow<'a, [u8]> {
        let inside = cell.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\""));
        match inside.filter(|_| !self.is_quoted).map(str::from_utf8) {
            Some(Ok(text)) if !text.replace("\"\"", "").contains('"') => {
                text.replace("\"\"", "\"").into_bytes().into()
            }
            _ => cell.into(),
        }
    }

    fn is_the_heading(&self, record: &ByteRecord) -> bool {
        let mut pairs = record.iter().zip(&self.names);
        pairs.all(|(cell, name)| *self.unquoted(cell.trim_ascii()) == **name)
    }

    pub(super) fn read(&self, bytes: &[u8], line: u64, rows: &mut impl Rows) -> Result<(), Fault> {
        let mut wanted: Vec<(usize, usize)> = Vec::new();
        for (index, name) in self.names.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            let is_repeat = self.names[..index].iter().any(|seen| seen.eq_ignore_ascii_case(name));
            wanted.extend(rows.column(name).filter(|_| !is_repeat).map(|column| (index, column)));
        }
        let naming = NAME_COLUMNS.iter().find_map(|naming| {
            self.names.iter().position(|name| name.eq_ignore_ascii_case(naming.as_bytes()))
        });
        let (mut reader, mut record) = (self.reader(bytes), ByteRecord::new());
        let mut lines = Lines { bytes, newline: self.newline, first: line, counted: (0, 0) };
        while !rows.has_enough() && reader.read_byte_record(&mut record).unwrap_or(false) {
            // Where there is one column, a missing value is written as two quotes.
            let is_missing = self.names.len() == 1 && record.as_slice().is_empty();
            if (is_blank(&record) && !is_missing) || self.is_the_heading(&record) {
                continue;
            }
            let line = lines.of(&record);
            let width = self.names.len();
            if record.len() > width && record.iter().skip(width).any(|cell| !cell.is_empty()) {
                let (count, mark) = (record.len(), char::from(self.separator).escape_default());
                let fix = format!("put quotes around a field with '{mark}' in it");
                return Err(Fault::at(
                    line,
                    format!("the row has {count} fields, not {width}: {fix}"),
                ));
            }
            if record[0].eq_ignore_ascii_case(b"total") && filled(&record) < width {
                return Err(Fault::at(line, "this is a row of totals, not an example: remove it"));
            }
            for &(index, column) in &wanted {
                if let Some(text) = record.get(index).map(|cell| self.unquoted(cell)) {
                    let commas = self.has_decimal_commas;
                    rows.put(
                        column,
                        if commas { Cell::CommaText(&text) } else { Cell::Text(&text) },
                    );
                }
            }
            let name =
                || Some(String::from_utf8_lossy(&self.unquoted(record.get(naming?)?)).into());
            rows.end(line, name)?;
        }
        Ok(())
    }
}

/// Finds the line on which each record starts.
struct Lines<'a> {
    bytes: &'a [u8],
    newline: u8,
    first: u64,
    /// A place in `bytes`, and the carriage returns before it.
    counted: (usize, u64),
}

impl Lines<'_> {
    fn of(&mut self, record: &ByteRecord) -> u64 {
        let Some(position) = record.position() else { return self.first };
        let start = position.byte() as usize;
        // The parser counts only line feeds, and its position is before any empty lines.
        let empty = self.bytes[start..].iter().take_while(|c| matches!(c, b'\n' | b'\r'));
        let empty = empty.filter(|&&byte| byte == self.newline).count() as u64;
        if self.newline == b'\r' {
            let returns = memchr::memchr_iter(b'\r', &self.bytes[self.counted.0..start]).count();
            self.counted = (start, self.counted.1 + returns as u64);
        }
        self.first + self.counted.1 + position.line() - 1 + empty
    }
}

fn is_number(cell: &[u8]) -> bool {
    looks_numeric(cell) && !cell.iter().any(u8::is_ascii_alphabetic)
}
