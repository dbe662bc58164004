//! The rows of the chosen episodes, as records of one size.

mod load;

use std::ops::Range;

use super::store::Store;
use super::{Column, Dataset, Element, Error, Kind, Result};
use crate::cache::Row;

/// Rows of one episode that lie together in one row group.
pub(super) struct Run {
    pub rows: Range<Row>,
    pub group: usize,
    /// The first one's place in the row group.
    pub first: usize,
}

pub struct Table {
    records: Store,
    record_bytes: usize,
    /// Each row's time in its episode. Unlike the records, these are always in memory.
    pub times: Vec<f32>,
    texts: Vec<String>,
    pub(super) runs: Vec<Run>,
    /// The most that reading one row group's images may hold.
    pub unpacking_bytes: usize,
}

impl Table {
    /// The memory that it holds.
    pub fn bytes(&self) -> usize {
        let records = match self.records {
            Store::Memory(_) => self.record_bytes * self.times.len(),
            Store::Disk(_) => 0,
        };
        let texts: usize = self.texts.iter().map(|text| text.len() + super::BOOKKEEPING).sum();
        records + texts + size_of_val(&self.times[..]) + size_of_val(&self.runs[..])
    }

    /// One row's value, as the machine holds such numbers.
    pub fn read(&self, column: &Column, row: Row, into: &mut [u8]) -> Result<()> {
        let at = row as usize * self.record_bytes + column.offset;
        self.records.read(at, into).map_err(scratch_failed)
    }

    pub fn text(&self, column: &Column, row: Row) -> Result<&str> {
        let mut number = [0; 4];
        self.read(column, row, &mut number)?;
        Ok(&self.texts[u32::from_ne_bytes(number) as usize])
    }

    pub fn task<'a>(&self, dataset: &'a Dataset, row: Row) -> Result<&'a str> {
        let column = dataset.column("task_index").expect("it is checked on opening");
        let mut bytes = [0; 8];
        self.read(column, row, &mut bytes[..column.bytes()])?;
        let number = number(column.element, &bytes) as i64;
        dataset.tasks.get(&number).map(String::as_str).ok_or_else(|| {
            let episode = dataset.episode_of(row);
            let problem = format!("its task_index {number} is not among the tasks in meta/");
            Error::in_file(&episode.table, problem).at(episode.place(row - episode.rows.start))
        })
    }
}

/// The single value that `bytes` starts with.
fn number(element: Element, bytes: &[u8]) -> f64 {
    match element {
        Element::Float => bytes.first_chunk().map(|&bytes| f32::from_ne_bytes(bytes).into()),
        Element::Integer => bytes.first_chunk().map(|&bytes| i64::from_ne_bytes(bytes) as f64),
        _ => bytes.first().map(|&flag| flag.into()),
    }
    .unwrap_or(f64::NAN)
}

fn scratch_failed(error: std::io::Error) -> Error {
    let advice = "set XDG_CACHE_HOME to a disk with room, or give more memory";
    Error::new(Kind::System, format!("the tables could not be kept on disk ({error}): {advice}"))
}
