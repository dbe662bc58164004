//! Sums up an epoch's batches.

use std::collections::BTreeMap;

use oomless_diagnose::Bytes;
use serde::Serialize;

use crate::profile::{MAX_DIMS, Profile};

#[derive(Debug, Serialize)]
pub struct Figures {
    /// For each rank.
    pub steps: usize,
    /// Over all ranks.
    pub examples_per_step: f64,
    pub smallest_batch: usize,
    pub largest_batch: usize,
    /// By dimension, the share of the padded batches that is padding.
    pub padding: BTreeMap<String, f64>,
    pub mean_peak_bytes: Bytes,
    pub highest_peak_bytes: Bytes,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    batches: usize,
    examples: usize,
    sizes: Option<(usize, usize)>,
    real: [u64; MAX_DIMS],
    padded: [u64; MAX_DIMS],
    peaks: u128,
    highest: u64,
}

impl Tally {
    pub fn batches(&self) -> usize {
        self.batches
    }

    pub fn add_length(&mut self, dim: usize, length: u64) {
        self.real[dim] += length;
    }

    pub fn add_lengths(&mut self, lengths: &[u32]) {
        lengths.iter().enumerate().for_each(|(dim, &length)| self.add_length(dim, length.into()));
    }

    pub fn add_batch(&mut self, size: usize, shape: &[u32], peak: u64) {
        let padded = |dim| shape.get(dim).map_or(0, |&length| size as u64 * u64::from(length));
        *self = self.with(&Self {
            batches: 1,
            examples: size,
            sizes: Some((size, size)),
            real: [0; MAX_DIMS],
            padded: std::array::from_fn(padded),
            peaks: peak.into(),
            highest: peak,
        });
    }

    pub fn with(self, other: &Self) -> Self {
        let sizes = self.sizes.into_iter().chain(other.sizes);
        Self {
            batches: self.batches + other.batches,
            examples: self.examples + other.examples,
            sizes: sizes.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))),
            real: std::array::from_fn(|dim| self.real[dim] + other.real[dim]),
            padded: std::array::from_fn(|dim| self.padded[dim] + other.padded[dim]),
            peaks: self.peaks + other.peaks,
            highest: self.highest.max(other.highest),
        }
    }

    /// For one of the `epochs` that were added, unless they had no batch.
    pub fn figures(&self, profile: &Profile, epochs: usize, ranks: usize) -> Option<Figures> {
        let (smallest_batch, largest_batch) = self.sizes?;
        let steps = (self.batches / epochs).div_ceil(ranks);
        let padding = profile.dims().iter().enumerate().map(|(index, dim)| {
            let (real, padded) = (self.real[index], self.padded[index]);
            (dim.name.clone(), (padded - real) as f64 / padded.max(1) as f64)
        });
        Some(Figures {
            steps,
            examples_per_step: (self.examples / epochs) as f64 / steps as f64,
            smallest_batch,
            largest_batch,
            padding: padding.collect(),
            mean_peak_bytes: Bytes((self.peaks / self.batches as u128) as u64),
            highest_peak_bytes: Bytes(self.highest),
        })
    }
}
