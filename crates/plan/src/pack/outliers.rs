//! The examples that no batch can hold.

use oomless_diagnose::Bytes;

use super::shape::{Example, Limit, Shape, longer};
use crate::profile::Profile;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// A length is above the profile's largest.
    BeyondProfile,
    /// Alone in a batch it takes this many bytes, which is too many.
    TooBig(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outlier {
    pub index: u32,
    pub reason: Reason,
}

impl Outlier {
    /// Its lengths, and what is wrong with them.
    pub fn describe(&self, profile: &Profile, columns: &[Vec<u32>]) -> String {
        let lengths = profile.dims().iter().zip(columns).map(|(dim, column)| {
            match (&dim.name, column[self.index as usize], dim.largest) {
                (name, length, largest) if length > largest => {
                    format!("{name}={length} (the profile ends at {largest})")
                }
                (name, length, _) => format!("{name}={length}"),
            }
        });
        let lengths = lengths.collect::<Vec<_>>().join(", ");
        match self.reason {
            Reason::BeyondProfile => lengths,
            Reason::TooBig(peak) => format!("{lengths} (needs {} alone)", Bytes(peak)),
        }
    }
}

/// What becomes of outliers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnOutlier {
    #[default]
    Error,
    Skip,
    /// Each gets a batch of its own.
    Alone,
}

/// The examples that lie beyond `profile`, or take more than `live` bytes alone, by rising index.
///
/// `columns` has the same number of lengths for each of the profile's dimensions, in their order.
pub fn outliers(profile: &Profile, columns: &[Vec<u32>], live: u64) -> Vec<Outlier> {
    let limit = Limit { profile, bytes: live, examples: 1 };
    let fault = |shape: Shape| match limit.peak(1, shape) {
        _ if !profile.covers(&shape[..columns.len()]) => Some(Reason::BeyondProfile),
        peak if peak > live => Some(Reason::TooBig(peak)),
        _ => None,
    };
    // Whatever lies within a shape that fits needs no look at the profile.
    let mut safe = None;
    let check = |index| {
        let lengths = Example::read(columns, index).lengths;
        let grown = longer(safe.unwrap_or_default(), lengths);
        if safe == Some(grown) || fault(grown).is_none() {
            safe = Some(grown);
            return None;
        }
        fault(lengths).map(|reason| Outlier { index, reason })
    };
    (0..columns.first().map_or(0, Vec::len) as u32).filter_map(check).collect()
}
