//! From the memory that a job may use to what its live tensors may take.
//!
//! The shares here are from experiments with PyTorch's allocator: see docs/sampler.md.

use oomless_diagnose::Bytes;

use super::random::Random;
use super::shape::{Example, Shape};
use crate::profile::Profile;

/// The most that a CUDA context and torch's CUDA libraries are expected to take, and at most one
/// part in so many of a small card.
const CONTEXT: Bytes = Bytes::mib(1024);
const CONTEXT_PARTS: u64 = 6;

/// Any allocator loses the ends of its pages. That is the geometric mean of the budget and this,
const PAGE_ENDS: Bytes = Bytes::mib(16);
/// and at most one part in so many of the budget.
const GPU_PARTS: u64 = 3;
const CPU_PARTS: u64 = 32;
/// One part in this many of it is kept back even where the profile has room to spare.
const LEAST_PARTS: u64 = 3;

/// The default allocator cannot join segments. It loses at least this share of the live bytes,
const OF_LIVE: f64 = 0.2;
/// with this share of those that depend on the batch.
const OF_BATCH: f64 = 0.12;
/// One small tensor can hold a huge segment, so it may instead lose the largest tensor so many times,
const OF_LARGEST: f64 = 1.75;
/// and more where the largest tensor differs from batch to batch, and fits no segment from before.
const OF_SPREAD: f64 = 2.5;
/// Tensors are sized up in batches that take this share of the budget.
const TRIAL_SHARE: f64 = 0.7;
/// This share of batches, at each end, is too rare to shape the allocator's cache.
const RARE: f64 = 0.02;
const SAMPLES: usize = 512;
/// With no examples, the shapes tried are each largest length, halved up to this many times.
const HALVINGS: u32 = 4;

/// How PyTorch's CUDA allocator is set up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Allocator {
    #[default]
    Default,
    /// `expandable_segments:True`
    Expandable,
}

impl Allocator {
    /// From the text of `PYTORCH_CUDA_ALLOC_CONF`, in which the last mention wins.
    pub fn from_settings(settings: &str) -> Self {
        let settings = settings.replace(' ', "");
        let value = |name| settings.rsplit(',').find_map(|setting| setting.strip_prefix(name));
        match (value("expandable_segments:"), value("backend:")) {
            (Some("True"), None | Some("native")) => Self::Expandable,
            _ => Self::Default,
        }
    }
}

/// The memory that PyTorch's allocator may reserve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    pub bytes: u64,
    pub allocator: Allocator,
}

impl Budget {
    pub fn new(bytes: u64, allocator: Allocator) -> Self {
        Self { bytes, allocator }
    }

    /// For a card that cannot be asked: its total, less an allowance for the CUDA context.
    pub fn of_card(total: u64, allocator: Allocator) -> Self {
        Self::new(total - CONTEXT.0.min(total / CONTEXT_PARTS), allocator)
    }

    /// What live tensors may take, which is what a profile predicts, for any examples. The rest is
    /// for fragmentation.
    pub fn live(self, profile: &Profile) -> u64 {
        let mut shapes = vec![Shape::default()];
        for (at, dim) in profile.dims().iter().enumerate() {
            let halved = |mut shape: Shape, times: u32| {
                shape[at] = dim.largest >> times;
                shape
            };
            let all =
                shapes.iter().flat_map(|&shape| (0..=HALVINGS).map(move |n| halved(shape, n)));
            shapes = all.collect();
        }
        self.live_at(profile, &shapes)
    }

    /// As `live`, for these examples, which often leaves more. `columns` are as for a `Packer`.
    pub fn live_for(self, profile: &Profile, columns: &[Vec<u32>]) -> u64 {
        let (count, mut random) = (columns.first().map_or(0, Vec::len), Random::new(&[]));
        let mut draw = |_| Example::read(columns, random.below(count as u64) as u32).lengths;
        let shapes: Vec<_> = (0..if count == 0 { 0 } else { SAMPLES }).map(&mut draw).collect();
        self.live_at(profile, &shapes)
    }

    fn live_at(self, profile: &Profile, shapes: &[Shape]) -> u64 {
        let parts = if profile.made_for().device == "cuda" { GPU_PARTS } else { CPU_PARTS };
        let page_ends = (u128::from(self.bytes) * u128::from(PAGE_ENDS.0)).isqrt() as u64;
        let page_ends = page_ends.min(self.bytes / parts);
        let trial = (self.bytes as f64 * TRIAL_SHARE) as u64;
        let batches = full_batches(profile, trial, shapes);
        if self.allocator == Allocator::Expandable {
            // Here a block is as large as its tensor, so the profile has already kept this back.
            let spare = batches.iter().map(|&(batch, lengths)| profile.rounding(batch, lengths));
            let spare = spare.min().unwrap_or(0).min(page_ends - page_ends / LEAST_PARTS);
            return self.bytes - (page_ends - spare);
        }
        let bytes = self.bytes as f64;
        let fixed = profile.peak(1, &Shape::default()[..profile.dims().len()]) as f64;
        let ordinary =
            (bytes + OF_BATCH * fixed.min(bytes / (1.0 + OF_LIVE))) / (1.0 + OF_LIVE + OF_BATCH);
        let (least, most) = largest_tensors(profile, trial, &batches);
        let pinned = bytes / (1.0 + OF_LARGEST * most + OF_SPREAD * (most - least));
        (self.bytes - page_ends).min(ordinary.min(pinned) as u64)
    }
}

/// For each shape that the profile covers and that fits, its largest batch and its lengths.
fn full_batches<'a>(profile: &Profile, live: u64, shapes: &'a [Shape]) -> Vec<(u32, &'a [u32])> {
    let lengths = shapes.iter().map(|shape| &shape[..profile.dims().len()]);
    let covered = lengths.filter(|lengths| profile.covers(lengths));
    let batches = covered.map(|lengths| (profile.max_batch(live, lengths), lengths));
    batches.filter(|&(batch, _)| batch > 0).collect()
}

/// The range of the largest tensor over these batches, as shares of `live`.
fn largest_tensors(profile: &Profile, live: u64, batches: &[(u32, &[u32])]) -> (f64, f64) {
    // Each stands for one example, which is that part of a batch.
    let measure = |&(batch, lengths): &(u32, &[u32])| {
        (profile.largest_tensor(batch, lengths) as f64 / live as f64, 1.0 / f64::from(batch))
    };
    let mut sizes: Vec<_> = batches.iter().map(measure).collect();
    sizes.sort_by(|a, b| a.0.total_cmp(&b.0));
    let batches: f64 = sizes.iter().map(|&(_, part)| part).sum();
    let quantile = |share: f64| {
        let mut left = share * batches;
        let reached = sizes.iter().find(|&&(_, part)| {
            left -= part;
            left <= 0.0
        });
        reached.map_or(0.0, |&(size, _)| size)
    };
    (quantile(RARE), quantile(1.0 - RARE))
}
