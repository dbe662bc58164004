//! Examples counted in cells between the edges that a bin may have.

use std::ops::RangeInclusive;

use rayon::prelude::*;

use super::{Axes, Layout};
use crate::manifest::{Examples, Key};
use crate::profile::{MAX_DIMS, Profile};

/// Edges in seconds are whole thousandths, which print exactly.
pub(super) const TICKS_A_SECOND: f64 = 1000.0;
/// NeMo may take a duration from the audio itself, and manifests round it to hundredths.
const DURATION_DOUBT: u64 = 5;
const EDGES_1D: usize = 256;
const EDGES_2D: usize = 80;
const SAMPLE: usize = 1 << 16;

pub(super) type Shape = [u32; MAX_DIMS];

/// How many examples of a shape fit.
#[derive(Clone, Copy)]
pub(crate) struct Capacity<'a> {
    pub profile: &'a Profile,
    pub live: u64,
    pub most: u32,
}

impl Capacity<'_> {
    /// At least one: whoever asks has dealt with the examples that do not fit alone.
    pub(super) fn of(self, shape: Shape) -> u32 {
        let lengths = &shape[..self.profile.dims().len()];
        match self.profile.covers(lengths) {
            true => self.profile.max_batch(self.live, lengths).min(self.most).max(1),
            false => 1,
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Cell {
    pub count: u32,
    /// Whether any example may land here. One near an edge counts in one cell, and may land in two.
    pub is_used: bool,
    pub longest: Shape,
    /// The greatest measures that may land here.
    pub top: [u64; 2],
}

impl Cell {
    pub fn with(self, other: &Self) -> Self {
        Self {
            count: self.count + other.count,
            is_used: self.is_used || other.is_used,
            longest: std::array::from_fn(|dim| self.longest[dim].max(other.longest[dim])),
            top: [self.top[0].max(other.top[0]), self.top[1].max(other.top[1])],
        }
    }
}

/// One of a bin's measures, in whole ticks.
#[derive(Default)]
struct Axis {
    /// How much less and how much more than the manifest says NeMo may measure.
    doubt: (u64, u64),
    /// Doubt alone takes no bin beyond this, where the profile ends.
    ceiling: u64,
    edges: Vec<u64>,
}

impl Axis {
    fn most(&self, ticks: u64) -> u64 {
        ticks.saturating_add(self.doubt.1).min(self.ceiling).max(ticks)
    }

    /// Half of the edges share the examples evenly. The others are spread out to the outliers.
    fn lay_edges(&mut self, mut sample: Vec<u64>, greatest: u64, count: usize) {
        sample.sort_unstable();
        let mut edges = sample.clone();
        edges.dedup();
        if edges.len() > count {
            let half = count / 2;
            let least = sample[sample.len() / half].max(1) as f64;
            let step = (greatest as f64 / least).powf(1.0 / half as f64);
            let spread = (0..half).map(|index| (least * step.powi(index as i32)) as u64);
            let even = (1..half).map(|index| sample[index * sample.len() / half]);
            edges = even.chain(spread).collect();
        }
        self.edges = edges.into_iter().chain([greatest]).map(|edge| self.most(edge)).collect();
        self.edges.sort_unstable();
        self.edges.dedup();
    }

    /// The cell of a measure, and those in which it may land.
    fn cells(&self, ticks: u64) -> (usize, RangeInclusive<usize>) {
        let cell = self.edges.partition_point(|&edge| edge < ticks);
        let (least, most) = (ticks.saturating_sub(self.doubt.0), self.most(ticks));
        let before = self.edges[..cell].iter().rev().take_while(|&&edge| edge >= least).count();
        let after = self.edges[cell..].iter().take_while(|&&edge| edge < most).count();
        (cell, cell - before..=cell + after)
    }
}

pub(super) struct Grid<'a> {
    pub axes: &'a Axes,
    pub layout: Layout,
    pub capacity: Capacity<'a>,
    /// Row by row. A row is one range of the first measure.
    cells: Vec<Cell>,
    width: usize,
}

impl<'a> Grid<'a> {
    /// Some example must be one that `is_kept`.
    pub fn new(
        examples: &Examples,
        is_kept: impl Fn(usize) -> bool + Sync,
        (axes, layout): (&'a Axes, Layout),
        capacity: Capacity<'a>,
    ) -> Self {
        let mut grid = Self { axes, layout, capacity, cells: Vec::new(), width: 0 };
        let ticks = |index: usize| grid.ticks(examples.keys[index]);
        let kept = || (0..examples.count()).into_par_iter().filter(|&index| is_kept(index));
        let greatest = kept().map(ticks).reduce(|| [0; 2], |a, b| [a[0].max(b[0]), a[1].max(b[1])]);
        let sample = (0..examples.count()).step_by(examples.count().div_ceil(SAMPLE));
        let sample: Vec<_> = sample.filter(|&index| is_kept(index)).map(ticks).collect();
        let edges = if layout == Layout::DurationsAndTokens { EDGES_2D } else { EDGES_1D };
        let mut both = grid.doubts();
        for (index, axis) in both.iter_mut().enumerate() {
            axis.lay_edges(
                sample.iter().map(|ticks| ticks[index]).collect(),
                greatest[index],
                edges,
            );
        }
        let [down, across] = &both;
        let empty = || vec![Cell::default(); down.edges.len() * across.edges.len()];
        let add = |mut cells: Vec<Cell>, index: usize| {
            let [first, text] = ticks(index);
            let ((row, rows), (column, columns)) = (down.cells(first), across.cells(text));
            let length = |dim| examples.lengths.get(dim).map_or(0, |all: &Vec<u32>| all[index]);
            let longest = std::array::from_fn(length);
            cells[row * across.edges.len() + column].count += 1;
            for row in rows {
                for column in columns.clone() {
                    let top = [
                        down.most(first).min(down.edges[row]),
                        across.most(text).min(across.edges[column]),
                    ];
                    let cell = &mut cells[row * across.edges.len() + column];
                    *cell = cell.with(&Cell { count: 0, is_used: true, longest, top });
                }
            }
            cells
        };
        let join = |a: Vec<Cell>, b: Vec<Cell>| a.iter().zip(&b).map(|(a, b)| a.with(b)).collect();
        let all = (0..examples.count()).into_par_iter().with_min_len(SAMPLE);
        let cells = all.filter(|&index| is_kept(index)).fold(empty, add).reduce(empty, join);
        (grid.cells, grid.width) = (cells, across.edges.len());
        grid
    }

    pub fn rows(&self) -> impl Iterator<Item = &[Cell]> {
        self.cells.chunks(self.width).filter(|row| row.iter().any(|cell| cell.is_used))
    }

    fn is_in_seconds(&self) -> bool {
        self.axes.is_in_seconds && self.layout != Layout::TotalTokens
    }

    /// The first measure, as a table gives it.
    pub fn first(&self, ticks: u64) -> f64 {
        ticks as f64 / if self.is_in_seconds() { TICKS_A_SECOND } else { 1.0 }
    }

    fn ticks(&self, key: Key) -> [u64; 2] {
        let near = (key.first / self.first(1) + 0.5) as u64;
        let first = near.saturating_add(u64::from(self.first(near) < key.first));
        match self.layout {
            Layout::Durations => [first, 0],
            Layout::DurationsAndTokens => [first, key.text.into()],
            Layout::TotalTokens => [key.total.into(), 0],
        }
    }

    pub fn largest(&self, dim: Option<usize>) -> u64 {
        dim.map_or(u32::MAX, |dim| self.capacity.profile.dims()[dim].largest).into()
    }

    fn doubts(&self) -> [Axis; 2] {
        let axes = self.axes;
        let (fewer, more) = (u64::from(axes.token_doubt.0), u64::from(axes.token_doubt.1));
        let axis = |doubt, ceiling| Axis { doubt, ceiling, edges: Vec::new() };
        let first = if self.layout == Layout::TotalTokens {
            let rounding = u64::from(axes.token_seconds.is_some());
            axis((fewer + rounding, more + rounding), self.largest(axes.total))
        } else if self.is_in_seconds() {
            let ends = axes.following.iter().map(|&(dim, term, constant)| {
                let largest = self.largest(Some(dim)).saturating_sub(constant.into());
                let end = (largest as f64 / term.rate() * TICKS_A_SECOND) as u64;
                end.saturating_sub(u64::from(u64::from(term.of(self.first(end))) > largest))
            });
            axis((DURATION_DOUBT, DURATION_DOUBT), ends.min().unwrap_or(u64::MAX))
        } else {
            Axis::default()
        };
        // An example with more text than expected moves on to a later bucket that is sized for it.
        [first, axis((fewer, 0), 0)]
    }

    /// The batch size for a bucket's worst case: its longest examples, or its edges if they are longer.
    pub fn size(&self, bucket: &Cell) -> u32 {
        let mut shape = bucket.longest;
        let mut raise = |dim: usize, length: u64| {
            shape[dim] = shape[dim].max(length.min(self.largest(Some(dim))) as u32);
        };
        let [first, text] = bucket.top;
        if self.layout == Layout::TotalTokens {
            self.axes.total.inspect(|&dim| raise(dim, first));
        } else {
            for &(dim, term, constant) in &self.axes.following {
                raise(dim, u64::from(term.of(self.first(first))) + u64::from(constant));
            }
            self.axes.text.inspect(|&dim| raise(dim, text));
        }
        self.capacity.of(shape)
    }
}
