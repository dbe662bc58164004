//! A training step's peak memory, as a function of its batch size and padded lengths.

mod file;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub const MAX_DIMS: usize = 3;

/// `max_batch` answers no more than this, however little an example needs.
pub const MAX_BATCH: u32 = 1 << 24;

#[derive(Debug, thiserror::Error)]
pub enum ProfileError {
    #[error("cannot read the profile {}: {source}", path.display())]
    Read { path: PathBuf, source: std::io::Error },
    #[error("cannot write the profile {}: {source}", path.display())]
    Write { path: PathBuf, source: std::io::Error },
    #[error("{0}")]
    Invalid(String),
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
}

/// `bytes` times the batch size and each length, raised to their powers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
    made_for: MadeFor,
    dims: Vec<Dim>,
    terms: Vec<Term>,
}

impl Profile {
    /// A profile whose peak is the sum of `terms`. The batch's power is 0 or 1, and a length's at most 3.
    pub fn from_terms(dims: Vec<Dim>, terms: &[Term]) -> Result<Self, ProfileError> {
        Self { made_for: MadeFor::default(), dims, terms: terms.to_vec() }.checked()
    }

    #[must_use]
    pub fn with_made_for(self, made_for: MadeFor) -> Self {
        Self { made_for, ..self }
    }

    fn checked(self) -> Result<Self, ProfileError> {
        if !(1..=MAX_DIMS).contains(&self.dims.len()) {
            return Err(ProfileError::Invalid(format!("a profile has 1 to {MAX_DIMS} dimensions")));
        }
        if self
            .terms
            .iter()
            .any(|term| !(term.bytes >= 0.0 && term.bytes.is_finite()) || term.batch > 1)
        {
            return Err(ProfileError::Invalid(
                "a term is negative, or not linear in the batch size".into(),
            ));
        }
        Ok(self)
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

    /// Bytes of live tensors at the step's peak, erring high. `lengths` are padded, in the order of `dims`.
    ///
    /// It never falls when the batch or a length rises.
    pub fn peak(&self, batch: u32, lengths: &[u32]) -> u64 {
        let size = |term: &Term| {
            let each = lengths
                .iter()
                .zip(term.lengths)
                .map(|(&length, power)| f64::from(length).powi(power.into()));
            term.bytes * f64::from(batch).powi(term.batch.into()) * each.product::<f64>()
        };
        self.terms.iter().map(size).sum::<f64>().ceil() as u64
    }

    /// The largest batch whose `peak` is within `budget`, or 0. Nothing is set aside for fragmentation.
    pub fn max_batch(&self, budget: u64, lengths: &[u32]) -> u32 {
        let (mut fits, mut fails) = (0, MAX_BATCH + 1);
        while fails - fits > 1 {
            let batch = fits.midpoint(fails);
            *(if self.peak(batch, lengths) <= budget { &mut fits } else { &mut fails }) = batch;
        }
        fits
    }
}
