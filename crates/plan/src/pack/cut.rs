//! Cuts examples into full batches of like lengths.
//!
//! The examples are halved again and again, along the length whose padding costs most, until a part
//! is a few batches or its lengths hardly differ. What a part leaves over joins the next part, so
//! every batch is full.

use std::array;

use super::random::{Random, scaled};
use super::shape::{Example, Limit, Shape, longer};
use crate::profile::MAX_DIMS;

/// A part of up to this many batches is sorted, not halved.
const FEW_BATCHES: usize = 2;
/// Lengths whose padding costs less than this share of a batch are mixed freely.
const ALIKE: f64 = 0.01;
/// Padding costs time even where it costs no memory. This is its weight beside memory's.
const TIME_WEIGHT: f64 = 0.05;
/// The most that a length is blurred, as a share of it, where there are examples enough.
const BLUR: f64 = 0.02;
/// Where several lengths vary, cuts that cross at random already mix the examples.
const CROSSED_BLUR: f64 = 0.002;
/// Blurring reaches at least this many neighbours.
const NEIGHBOURS: f64 = 2.0;
/// The fractional bits of a blurred length.
const FRACTION: u32 = 16;

pub(super) struct Cutter<'a> {
    limit: Limit<'a>,
    /// The bytes that any batch takes.
    fixed: u64,
    random: Random,
    noise: Random,
    /// The size and shape of each batch so far.
    pub batches: Vec<(usize, Shape)>,
}

/// What is known of some examples.
struct Part {
    least: Shape,
    mean: Shape,
    most: Shape,
    count: usize,
    /// This many fit in a batch, whichever they are.
    capacity: usize,
}

/// An order by one length, blurred so that an example has other neighbours in each epoch.
#[derive(Clone, Copy)]
struct Order {
    dim: usize,
    blur: u64,
    noise: Random,
}

impl Order {
    fn key(self, example: &Example) -> u64 {
        let blur = scaled(self.noise.at(example.index.into()), self.blur);
        (u64::from(example.lengths[self.dim]) << FRACTION) + blur
    }

    /// No two examples tie, so the result does not depend on how the standard library sorts.
    fn sort(self, examples: &mut [Example]) {
        examples.sort_by_cached_key(|example| (self.key(example), example.index));
    }
}

impl<'a> Cutter<'a> {
    pub fn new(limit: Limit<'a>, mut random: Random) -> Self {
        let fixed = limit.peak(1, Shape::default());
        Self { limit, fixed, noise: random.fork(), random, batches: Vec::new() }
    }

    /// Moves full batches to the front of `examples`, and returns how many examples they hold.
    /// The rest fit in one batch.
    pub fn cut(&mut self, examples: &mut [Example]) -> usize {
        let mut done = 0;
        loop {
            let rest = &mut examples[done..];
            let part = self.measure(rest);
            if part.count <= part.capacity {
                return done;
            }
            let Some(dim) = self.costliest(&part) else {
                self.random.shuffle(rest);
                return done + self.in_order(rest, part.capacity);
            };
            let order = self.order(&part, dim);
            if part.count <= FEW_BATCHES * part.capacity {
                order.sort(rest);
                return done + self.in_order(rest, part.capacity);
            }
            done += self.halve(rest, &part, order);
        }
    }

    fn measure(&self, examples: &[Example]) -> Part {
        let (mut least, mut most) = ([u32::MAX; _], Shape::default());
        let mut sums = [0; MAX_DIMS];
        for example in examples {
            sums = array::from_fn(|dim| sums[dim] + u64::from(example.lengths[dim]));
            least = array::from_fn(|dim| least[dim].min(example.lengths[dim]));
            most = longer(most, example.lengths);
        }
        let mean = sums.map(|sum| (sum / examples.len().max(1) as u64) as u32);
        Part { least, mean, most, count: examples.len(), capacity: self.limit.capacity(most) }
    }

    /// The dimension whose padding costs most, unless it costs next to nothing.
    fn costliest(&self, part: &Part) -> Option<usize> {
        let full = self.limit.peak(part.capacity, part.most);
        let growing = full.saturating_sub(self.fixed).max(1);
        let cost = |dim: usize| {
            let mut shortened = part.most;
            shortened[dim] = part.mean[dim];
            let saved = full.saturating_sub(self.limit.peak(part.capacity, shortened));
            let padding = 1.0 - f64::from(part.least[dim]) / f64::from(part.most[dim]);
            saved as f64 / growing as f64 + TIME_WEIGHT * padding
        };
        let varying = (0..part.most.len()).filter(|&dim| part.least[dim] < part.most[dim]);
        let costs = varying.map(|dim| (cost(dim), dim)).filter(|&(cost, _)| cost > ALIKE);
        costs.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, dim)| dim)
    }

    fn order(&self, part: &Part, dim: usize) -> Order {
        let spacing = f64::from(part.most[dim] - part.least[dim]) / part.count as f64;
        let batch_width = spacing * part.capacity as f64;
        let varying = part.least.iter().zip(part.most).filter(|&(&least, most)| least < most);
        let share = if varying.count() > 1 { CROSSED_BLUR } else { BLUR };
        let blur = batch_width.min(share * f64::from(part.most[dim])).max(NEIGHBOURS * spacing);
        // Even the least blur breaks ties.
        Order { dim, blur: (blur.max(1.0) * f64::from(1 << FRACTION)) as u64, noise: self.noise }
    }

    /// Cuts the shorter examples, up to somewhere near the middle length. Makes a batch at least.
    fn halve(&mut self, examples: &mut [Example], part: &Part, order: Order) -> usize {
        let (least, most) = (part.least[order.dim], part.most[order.dim]);
        let range = u64::from(most - least);
        let middle = least + (range * 3 / 8 + self.random.below(range / 4 + 1)) as u32;
        let bound = (u64::from(middle) + 1) << FRACTION;
        let mut shorter = partition(examples, |example| order.key(example) < bound);
        loop {
            if shorter > part.capacity && shorter < examples.len() {
                match self.cut(&mut examples[..shorter]) {
                    0 => {}
                    done => return done,
                }
            }
            shorter = 2 * if shorter < examples.len() {
                shorter.max(part.capacity)
            } else {
                part.capacity
            };
            if shorter >= examples.len() {
                order.sort(examples);
                return self.in_order(examples, part.capacity);
            }
            let key = |example: &Example| (order.key(example), example.index);
            let mut keys: Vec<_> = examples.iter().map(key).collect();
            let bound = *keys.select_nth_unstable(shorter).1;
            partition(examples, |example| key(example) < bound);
        }
    }

    /// Cuts `examples` as they stand, up to the last batch.
    fn in_order(&mut self, examples: &[Example], capacity: usize) -> usize {
        let mut done = 0;
        loop {
            let (count, shape) = self.limit.first_batch(&examples[done..], capacity);
            if done + count == examples.len() {
                return done;
            }
            self.batches.push((count, shape));
            done += count;
        }
    }
}

/// Moves the examples that are `first` to the front, and counts them. It has no branch to mispredict.
fn partition(examples: &mut [Example], first: impl Fn(&Example) -> bool) -> usize {
    let mut count = 0;
    for at in 0..examples.len() {
        let moves = first(&examples[at]);
        examples.swap(count, at);
        count += usize::from(moves);
    }
    count
}
