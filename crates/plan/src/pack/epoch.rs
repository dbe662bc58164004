//! An epoch's batches, dealt out to ranks in random order.

use super::random::Random;
use super::shape::{Limit, Shape};

/// Batches whose peaks differ by less than one part in this many are alike in memory.
const PEAK_CLASSES: u64 = 16;

/// A batch, as a run of an epoch's indices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Span {
    pub start: u32,
    pub count: u32,
    pub shape: Shape,
    pub peak: u64,
}

impl Span {
    pub fn new(limit: Limit, start: usize, count: usize, shape: Shape) -> Self {
        Self { start: start as u32, count: count as u32, shape, peak: limit.peak(count, shape) }
    }

    pub fn moved(self, by: usize) -> Self {
        Self { start: self.start + by as u32, ..self }
    }

    pub fn of<'a>(&self, indices: &'a [u32]) -> &'a [u32] {
        &indices[self.start as usize..][..self.count as usize]
    }

    /// The padded size, which stands for the time that a step takes.
    fn work(&self) -> u128 {
        u128::from(self.count) * self.shape.iter().map(|&length| u128::from(length)).sum::<u128>()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Batch<'a> {
    pub indices: &'a [u32],
    /// The greatest length in each of the profile's dimensions.
    pub shape: &'a [u32],
    /// The profile's prediction, in bytes.
    pub peak: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Epoch {
    indices: Vec<u32>,
    /// Step by step, and within a step rank by rank.
    batches: Vec<Span>,
    dims: usize,
    ranks: usize,
}

impl Epoch {
    /// Makes each step of batches that are alike in memory and in padded size.
    pub(super) fn deal(
        indices: Vec<u32>,
        mut batches: Vec<Span>,
        limit: Limit,
        ranks: usize,
        mut random: Random,
    ) -> Self {
        let fullest = batches.iter().map(|span| span.peak).max().unwrap_or(0).min(limit.bytes);
        let class_width =
            (fullest.saturating_sub(limit.peak(1, Shape::default())) / PEAK_CLASSES).max(1);
        batches.sort_by_cached_key(|span| {
            let class = (i128::from(fullest) - i128::from(span.peak)) / i128::from(class_width);
            // Every other class runs backwards, so that a step which spans two is even as well.
            (class, if class % 2 == 0 { span.work() } else { !span.work() }, span.start)
        });
        for last in (0..batches.len() / ranks).rev() {
            let other = random.below(last as u64 + 1) as usize;
            (0..ranks).for_each(|rank| batches.swap(last * ranks + rank, other * ranks + rank));
            random.shuffle(&mut batches[last * ranks..][..ranks]);
        }
        Self { indices, batches, dims: limit.profile.dims().len(), ranks }
    }

    /// The number of batches that each rank gets.
    pub fn steps(&self) -> usize {
        self.batches.len() / self.ranks
    }

    pub fn batch(&self, step: usize, rank: usize) -> Option<Batch<'_>> {
        let within = step < self.steps() && rank < self.ranks;
        within.then(|| self.view(&self.batches[step * self.ranks + rank]))
    }

    /// Every rank's batches, step by step.
    pub fn batches(&self) -> impl ExactSizeIterator<Item = Batch<'_>> {
        self.batches.iter().map(|span| self.view(span))
    }

    fn view<'a>(&'a self, span: &'a Span) -> Batch<'a> {
        Batch { indices: span.of(&self.indices), shape: &span.shape[..self.dims], peak: span.peak }
    }
}
