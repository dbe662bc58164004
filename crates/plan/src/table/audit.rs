//! Runs epochs through a table, to see what it would do.

use std::collections::BTreeMap;

use rayon::prelude::*;
use serde::Serialize;

use super::Table;
use super::grid::Shape;
use crate::manifest::Examples;
use crate::pack::random::Random;
use crate::profile::Profile;
use crate::survey::{Figures, Tally};

/// A small manifest is shuffled again until about this many examples have been drawn.
const DRAWS: usize = 1 << 21;
const MOST_EPOCHS: usize = 20;

#[derive(Debug, Serialize)]
pub struct Audit {
    /// Null if every example is dropped.
    pub epoch: Option<Figures>,
    /// The share of batches that need more than the budget.
    pub over_budget: f64,
    /// The share that leave too little of it for fragmentation, with those above.
    pub at_risk: f64,
    /// The share with a length beyond the profile, whose memory is a guess.
    pub beyond_profile: f64,
    /// The buckets, from 0, whose longest examples together leave too little.
    pub unsafe_buckets: Vec<usize>,
    pub dropped: usize,
    /// How many each setting drops.
    pub dropped_by: BTreeMap<&'static str, usize>,
}

#[derive(Default)]
struct Bucket {
    tally: Tally,
    /// Batches over the budget, at risk, and beyond the profile.
    faults: [usize; 3],
    is_unsafe: bool,
}

impl Table {
    /// `live` is what tensors may take of `budget`.
    pub(crate) fn audit(
        &self,
        examples: &Examples,
        profile: &Profile,
        (budget, live): (u64, u64),
        ranks: usize,
    ) -> Audit {
        let dims = examples.lengths.len();
        let mut members = vec![Vec::<Shape>::new(); self.bins.len()];
        let mut dropped_by = BTreeMap::new();
        for (index, &key) in examples.keys.iter().enumerate() {
            let length = |dim| examples.lengths.get(dim).map_or(0, |all: &Vec<u32>| all[index]);
            match self.place(key) {
                Ok(bucket) => members[bucket].push(std::array::from_fn(length)),
                Err(setting) => *dropped_by.entry(setting).or_default() += 1,
            }
        }
        let epochs = (DRAWS / examples.count()).clamp(1, MOST_EPOCHS);
        let padded = |shapes: &[Shape]| -> Shape {
            std::array::from_fn(|dim| shapes.iter().map(|shape| shape[dim]).max().unwrap_or(0))
        };
        let run = |(index, mut shapes): (usize, Vec<Shape>)| {
            let (size, mut random) = (self.sizes[index] as usize, Random::new(&[index as u64]));
            let worst = profile.peak(size.min(shapes.len()) as u32, &padded(&shapes)[..dims]);
            let mut bucket =
                Bucket { is_unsafe: !shapes.is_empty() && worst > live, ..Bucket::default() };
            for _ in 0..epochs {
                random.shuffle(&mut shapes);
                shapes.iter().for_each(|shape| bucket.tally.add_lengths(shape));
                for batch in shapes.chunks(size) {
                    let shape = &padded(batch)[..dims];
                    let peak = profile.peak(batch.len() as u32, shape);
                    bucket.tally.add_batch(batch.len(), shape, peak);
                    let faults = [peak > budget, peak > live, !profile.covers(shape)];
                    bucket.faults.iter_mut().zip(faults).for_each(|(n, is)| *n += usize::from(is));
                }
            }
            bucket
        };
        let buckets: Vec<_> = members.into_par_iter().enumerate().map(run).collect();
        let tally = buckets.iter().fold(Tally::default(), |all, bucket| all.with(&bucket.tally));
        let share = |fault: usize| {
            let count: usize = buckets.iter().map(|bucket| bucket.faults[fault]).sum();
            count as f64 / tally.batches().max(1) as f64
        };
        Audit {
            epoch: tally.figures(profile, epochs, ranks),
            over_budget: share(0),
            at_risk: share(1),
            beyond_profile: share(2),
            unsafe_buckets: (0..buckets.len()).filter(|&index| buckets[index].is_unsafe).collect(),
            dropped: dropped_by.values().sum(),
            dropped_by,
        }
    }
}
