//! A finished batch, and the part of it that comes from the tables.

use std::process;
use std::sync::Weak;

use super::{Buffer, Shared, Source};
use crate::cache::{Row, shifted};
use crate::lerobot::{Element, Result};

pub enum Values {
    /// In the machine's byte order.
    Numbers {
        element: Element,
        shape: Vec<usize>,
        bytes: Vec<u8>,
    },
    /// A JSON array, with a value for each sample.
    Json(String),
    Frames {
        is_float: bool,
        shape: Vec<usize>,
        lease: Lease,
    },
}

pub type Batch = Vec<(String, Values)>;

/// A batch's frames. Their buffer is used again when this is dropped, and not before.
pub struct Lease {
    buffer: Option<Buffer>,
    camera: usize,
    loader: Weak<Shared>,
    process: u32,
}

impl Lease {
    pub(super) fn new(buffer: Buffer, camera: usize, loader: Weak<Shared>) -> Self {
        Self { buffer: Some(buffer), camera, loader, process: process::id() }
    }

    pub fn buffer(&self) -> &Buffer {
        self.buffer.as_ref().expect("it is taken only on dropping")
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // In a forked child the loader has no threads, and its lock may be held for ever.
        if self.process == process::id()
            && let Some(buffer) = self.buffer.take().filter(|buffer| buffer.lender().is_none())
            && let Some(loader) = self.loader.upgrade()
        {
            loader.take_back(self.camera, buffer);
        }
    }
}

/// The columns, the padding flags of every window, and the tasks.
pub(super) fn from_tables(source: &Source, samples: &[Row]) -> Result<Batch> {
    let Source { dataset, table, windows, .. } = source;
    let steps = |window: &[i64]| -> Vec<(Row, bool)> {
        let of = |&sample: &Row| {
            let episode = &dataset.episode_of(sample).rows;
            window.iter().map(move |&by| shifted(sample, by, episode))
        };
        samples.iter().flat_map(of).collect()
    };
    let mut batch = Batch::new();
    for column in &dataset.columns {
        let window = windows.get(&column.name);
        let values = if column.element.is_number() {
            let rows = steps(window.map_or(&[0], Vec::as_slice));
            let mut bytes = vec![0; rows.len() * column.bytes()];
            for (into, (row, _)) in bytes.chunks_mut(column.bytes().max(1)).zip(rows) {
                table.read(column, row, into)?;
            }
            let outer = [samples.len()].into_iter().chain(window.map(Vec::len));
            let shape = outer.chain(column.shape.iter().copied()).collect();
            Values::Numbers { element: column.element, shape, bytes }
        } else {
            let texts = samples.iter().map(|&row| table.text(column, row));
            Values::Json(format!("[{}]", texts.collect::<Result<Vec<_>>>()?.join(",")))
        };
        batch.push((column.name.clone(), values));
    }
    for (name, window) in windows {
        let bytes = steps(window).into_iter().map(|(_, is_pad)| is_pad.into()).collect();
        let shape = vec![samples.len(), window.len()];
        batch.push((
            format!("{name}_is_pad"),
            Values::Numbers { element: Element::Flag, shape, bytes },
        ));
    }
    let tasks = samples.iter().map(|&row| table.task(dataset, row)).collect::<Result<Vec<_>>>()?;
    batch.push(("task".into(), Values::Json(serde_json::Value::from(tasks).to_string())));
    Ok(batch)
}
