//! A training step's peak memory, as a function of its batch size and padded lengths.

mod blocks;
mod file;
mod formula;
mod learn;
mod offers;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use formula::Formula;
pub use learn::{Event, Gpu, Lengths, Outcome, Profiler, Shape, Trace};
pub use offers::Offers;

pub const MAX_DIMS: usize = 3;

/// `max_batch` answers no more than this, however little an example needs.
pub const MAX_BATCH: u32 = 1 << 24;
const FIRST_GUESS: u32 = 128;
const MOST_SECANTS: u32 = 8;

#[derive(Debug, thiserror::Error)]
pub enum ProfileError {
    #[error("cannot read the profile {}: {source}", path.display())]
    Read { path: PathBuf, source: std::io::Error },
    #[error("cannot write the profile {}: {source}", path.display())]
    Write { path: PathBuf, source: std::io::Error },
    #[error("{0}")]
    Invalid(String),
    /// Profiling ran, and has no answer that can be relied on.
    #[error("{0}")]
    Untrusted(String),
}

/// A length that memory depends on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dim {
    pub name: String,
    /// The profile says nothing of greater lengths.
    pub largest: u32,
}

impl Dim {
    pub fn new(name: &str, largest: u32) -> Self {
        Self { name: name.to_owned(), largest }
    }
}

/// What was profiled. With anything else, the profile is wrong.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct MadeFor {
    /// `cuda` or `cpu`.
    pub device: String,
    pub device_name: String,
    pub torch: String,
    pub model: String,
    pub optimizer: String,
    pub precision: String,
    /// Gradients are kept through the next batch's passes.
    pub accumulates: bool,
    /// The allocator had expandable segments, so there is no allowance for larger blocks.
    pub expandable_segments: bool,
}

/// `bytes` times the batch size and each length, raised to their powers.
#[derive(Clone, Debug, PartialEq)]
pub struct Term {
    pub bytes: f64,
    pub batch: u8,
    pub lengths: [u8; MAX_DIMS],
}

impl Term {
    /// `Term::new(4.0, 1, &[2, 0])` is 4 bytes × batch × the first length squared.
    pub fn new(bytes: f64, batch: u8, lengths: &[u8]) -> Self {
        let lengths = std::array::from_fn(|dim| lengths.get(dim).copied().unwrap_or(0));
        Self { bytes, batch, lengths }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    #[serde(default)]
    made_for: MadeFor,
    dims: Vec<Dim>,
    formula: Formula,
}

/// Why these cannot be a profile's dimensions.
fn check_dims(dims: &[Dim]) -> Result<(), ProfileError> {
    let fault = |(at, Dim { name, largest }): (usize, &Dim)| match name.as_str() {
        "" | "batch" | "budget" => Some(format!("a dimension cannot be named {name:?}")),
        _ if dims[..at].iter().any(|dim| dim.name == *name) => {
            Some(format!("two dimensions are named {name:?}"))
        }
        _ => (*largest == 0).then(|| format!("the largest length of {name:?} must be at least 1")),
    };
    let fault = match dims.len() {
        1..=MAX_DIMS => dims.iter().enumerate().find_map(fault),
        count => Some(format!("a profile has 1 to {MAX_DIMS} dimensions, not {count}")),
    };
    fault.map_or(Ok(()), |fault| Err(ProfileError::Invalid(fault)))
}

impl Profile {
    /// A profile whose peak is the sum of `terms`.
    pub fn from_terms(dims: Vec<Dim>, terms: &[Term]) -> Result<Self, ProfileError> {
        Self { made_for: MadeFor::default(), dims, formula: Formula::of_terms(terms) }.checked()
    }

    #[must_use]
    pub fn with_made_for(self, made_for: MadeFor) -> Self {
        Self { made_for, ..self }
    }

    fn checked(self) -> Result<Self, ProfileError> {
        check_dims(&self.dims)?;
        match self.formula.fault() {
            Some(fault) => Err(ProfileError::Invalid(format!("the formula is wrong: {fault}"))),
            None => Ok(self),
        }
    }

    pub fn dims(&self) -> &[Dim] {
        &self.dims
    }

    pub fn made_for(&self) -> &MadeFor {
        &self.made_for
    }

    /// Whether no length is beyond its dimension's largest. Beyond it, `peak` is only a guess.
    pub fn covers(&self, lengths: &[u32]) -> bool {
        self.dims.iter().zip(lengths).all(|(dim, &length)| length <= dim.largest)
    }

    /// Bytes of live tensors at the step's peak, erring high. `lengths` are padded, in the order of
    /// `dims`. It never falls when the batch or a length rises.
    pub fn peak(&self, batch: u32, lengths: &[u32]) -> u64 {
        self.formula.at(batch, lengths).ceil() as u64
    }

    /// The part of `peak` that allows for blocks that are larger than their tensors.
    pub fn rounding(&self, batch: u32, lengths: &[u32]) -> u64 {
        self.peak(batch, lengths).saturating_sub(self.formula.requested(batch, lengths) as u64)
    }

    /// Bytes of the largest tensor that grows with the shape. A CPU's profile gives 0.
    pub fn largest_tensor(&self, batch: u32, lengths: &[u32]) -> u64 {
        self.formula.largest_block(batch, lengths) as u64
    }

    /// The largest batch whose `peak` is within `budget`, or 0. Nothing is set aside for
    /// fragmentation.
    pub fn max_batch(&self, budget: u64, lengths: &[u32]) -> u32 {
        let at = |batch: u32| (batch, self.peak(batch, lengths));
        let (mut older, mut newer) = (at(1), at(FIRST_GUESS));
        if older.1 > budget {
            return 0;
        }
        let (mut fits, mut fails) = (1, MAX_BATCH + 1);
        // The peak is nearly a straight line in the batch size, so secants find it in a few tries.
        for tries in 0.. {
            *(if newer.1 <= budget { &mut fits } else { &mut fails }) = newer.0;
            if fails - fits == 1 {
                break;
            }
            let slope =
                (newer.1 as f64 - older.1 as f64) / (f64::from(newer.0) - f64::from(older.0));
            let guess = match tries < MOST_SECANTS && slope > 0.0 {
                true => (f64::from(newer.0) + (budget as f64 - newer.1 as f64) / slope) as u32,
                false => fits.midpoint(fails),
            };
            (older, newer) = (newer, at(guess.clamp(fits + 1, fails - 1)));
        }
        fits
    }
}
