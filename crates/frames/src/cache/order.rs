//! The order in which samples will be asked for, and when that makes a frame needed.

use std::ops::Range;

/// A sample, or a frame of one camera: its place among the rows of the chosen episodes.
pub type Row = u32;
/// A sample's place in an order.
pub type Turn = u32;

/// A stretch of a sampler's output: an epoch, or part of a long one.
pub struct Order {
    samples: Vec<Row>,
    by_row: Vec<(Row, Turn)>,
}

impl Order {
    pub const BYTES_A_SAMPLE: usize = size_of::<Row>() + size_of::<(Row, Turn)>();

    pub fn new(samples: Vec<Row>) -> Self {
        let mut by_row: Vec<_> = samples.iter().copied().zip(0..).collect();
        by_row.sort_unstable();
        Self { samples, by_row }
    }

    pub fn samples(&self) -> &[Row] {
        &self.samples
    }

    /// The turns of the samples whose window holds `row`, in no order.
    pub(super) fn uses<'a>(
        &'a self,
        row: Row,
        episode: &'a Range<Row>,
        window: &'a [i64],
    ) -> impl Iterator<Item = Turn> + 'a {
        let (first, last) = (i64::from(episode.start), i64::from(episode.end) - 1);
        let row = i64::from(row);
        window.iter().flat_map(move |delta| {
            // An episode's ends also stand in for whatever lies beyond them.
            let low = if row == first { first } else { first.max(row - delta) };
            let high = if row == last { last } else { last.min(row - delta) };
            let start = self.by_row.partition_point(|&(sample, _)| i64::from(sample) < low);
            let within = move |&&(sample, _): &&(Row, Turn)| i64::from(sample) <= high;
            self.by_row[start..].iter().take_while(within).map(|&(_, turn)| turn)
        })
    }
}

/// The row `delta` after `sample`, held within the episode, and whether it had to be.
pub fn shifted(sample: Row, delta: i64, episode: &Range<Row>) -> (Row, bool) {
    let wanted = i64::from(sample) + delta;
    let row = wanted.clamp(episode.start.into(), i64::from(episode.end) - 1);
    (row as Row, row != wanted)
}
