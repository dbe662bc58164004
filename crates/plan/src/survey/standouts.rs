//! The examples that a plan names: those that do not fit, are dropped, or are far longer than most.

use std::collections::BTreeMap;

use oomless_diagnose::Bytes;
use serde::Serialize;

use crate::manifest::{Examples, Named};
use crate::profile::Profile;

const SAMPLE: usize = 1 << 16;
/// Tukey's fence for what is far out: this many times the middle half's width above it.
const FAR_OUT: u32 = 3;

#[derive(Debug, Serialize)]
pub struct Standout {
    #[serde(flatten)]
    pub example: Named,
    pub lengths: BTreeMap<String, u32>,
    /// In a batch of its own. Null beyond the profile.
    pub peak_bytes: Option<Bytes>,
    pub fits: bool,
    /// The table's setting that drops it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dropped_by: Option<&'static str>,
}

impl Standout {
    pub(super) fn new(example: &Named, profile: &Profile, live: u64) -> Self {
        let names = profile.dims().iter().map(|dim| dim.name.clone());
        let peak = profile.covers(&example.lengths).then(|| profile.peak(1, &example.lengths));
        Self {
            example: example.clone(),
            lengths: names.zip(example.lengths.iter().copied()).collect(),
            peak_bytes: peak.map(Bytes),
            fits: peak.is_some_and(|peak| peak <= live),
            dropped_by: None,
        }
    }
}

#[derive(Debug, Serialize)]
pub struct Dimension {
    pub name: String,
    /// As `--length` takes it.
    pub formula: String,
    pub median: u32,
    pub longest: u32,
    /// The greatest that the profile knows.
    pub profiled: u32,
    /// A greater length is an outlier.
    pub fence: u32,
}

pub(super) fn dimensions(
    examples: &Examples,
    profile: &Profile,
    formulas: &[String],
) -> Vec<Dimension> {
    let each = profile.dims().iter().zip(formulas).zip(&examples.lengths);
    let dimensions = each.map(|((dim, formula), lengths)| {
        let mut sample: Vec<_> = lengths.iter().step_by(lengths.len().div_ceil(SAMPLE)).collect();
        sample.sort_unstable();
        let [low, median, high] =
            [1, 2, 3].map(|quarter| *sample[(sample.len() - 1) * quarter / 4]);
        Dimension {
            name: dim.name.clone(),
            formula: formula.clone(),
            median,
            longest: lengths.iter().copied().max().unwrap_or(0),
            profiled: dim.largest,
            fence: high
                .saturating_add((high - low).saturating_mul(FAR_OUT))
                .max(median.saturating_mul(2)),
        }
    });
    dimensions.collect()
}

/// Whether `lengths` are beyond a fence.
pub(super) fn is_far_out(dimensions: &[Dimension], length: impl Fn(usize) -> u32) -> bool {
    dimensions.iter().enumerate().any(|(dim, dimension)| length(dim) > dimension.fence)
}

/// Tells whether an example fits alone. Most lie within one shape that does, and cost no more.
pub(super) fn fits_alone(profile: &Profile, live: u64) -> impl Fn(&[u32]) -> bool + Sync {
    let fits = move |lengths: &[u32]| profile.covers(lengths) && profile.peak(1, lengths) <= live;
    let part = |tenths: u64| -> Vec<u32> {
        profile.dims().iter().map(|dim| (u64::from(dim.largest) * tenths / 10) as u32).collect()
    };
    let safe = (1..=10).rev().map(part).find(|shape| fits(shape));
    move |lengths| {
        let is_within =
            |safe: &Vec<u32>| lengths.iter().zip(safe).all(|(length, most)| length <= most);
        safe.as_ref().is_some_and(is_within) || fits(lengths)
    }
}
