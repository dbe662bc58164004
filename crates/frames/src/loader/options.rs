//! What a loader is asked for.

use std::collections::BTreeMap;

use crate::lerobot::{Dataset, Error, Result};
use crate::pixels::Size;

/// The most frames that a window may reach either way. It keeps sums of rows in range.
const FURTHEST: f64 = u32::MAX as f64;

pub struct Options<'a> {
    pub batch_size: usize,
    /// For each feature that has a window, its offsets in seconds.
    pub windows: BTreeMap<String, Vec<f64>>,
    /// How far a frame's time may be from its row's, in seconds.
    pub tolerance: f64,
    pub resize: Option<Size>,
    pub memory: Option<usize>,
    pub threads: Option<usize>,
    /// The caller lends the buffers, from an allocator that rounds up to a power of two.
    pub is_pinned: bool,
    /// Gives the depth of each code, from the JSON of a depth camera's `info`.
    pub depths: &'a (dyn Fn(&str) -> Result<Vec<f32>> + Sync),
}

impl Options<'_> {
    /// Each window, in frames.
    pub(super) fn offsets(&self, dataset: &Dataset) -> Result<BTreeMap<String, Vec<i64>>> {
        let fps = dataset.fps;
        let convert = |(name, seconds): (&String, &Vec<f64>)| {
            let wrong = |problem| Error::invalid(format!("delta_timestamps[{name:?}]: {problem}"));
            let cameras = dataset.cameras.iter().map(|camera| camera.name.as_str());
            let numbers = dataset.columns.iter().filter(|column| column.element.is_number());
            let known: Vec<_> = cameras.chain(numbers.map(|column| column.name.as_str())).collect();
            if !known.contains(&name.as_str()) {
                return Err(wrong(format!("a window must be of one of {}", known.join(", "))));
            }
            if seconds.is_empty() {
                return Err(wrong("it is empty".into()));
            }
            let offset = |&seconds: &f64| {
                let frames = (seconds * fps).round_ties_even();
                let is_whole = (seconds * fps - frames).abs() / fps <= self.tolerance;
                (is_whole && frames.abs() <= FURTHEST).then_some(frames as i64).ok_or_else(|| {
                    wrong(format!("{seconds} is not a multiple of 1/{fps} s, within tolerance_s"))
                })
            };
            Ok((name.clone(), seconds.iter().map(offset).collect::<Result<_>>()?))
        };
        self.windows.iter().map(convert).collect()
    }
}
