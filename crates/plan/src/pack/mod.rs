//! Packs examples into batches that fit a memory budget.

mod budget;
mod cut;
mod draft;
mod epoch;
mod lengths;
mod outliers;
mod packer;
pub(crate) mod random;
mod shape;

pub use budget::{Allocator, Budget};
pub use epoch::{Batch, Epoch};
pub use lengths::{check_columns, fingerprint, whole_length};
pub use outliers::{OnOutlier, Outlier, Reason, outliers};
pub use packer::Packer;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PackError {
    #[error("{0}")]
    Invalid(String),
    /// Under `OnOutlier::Error`.
    #[error("{} examples cannot fit alone, or lie beyond the profile", .0.len())]
    Outliers(Vec<Outlier>),
    #[error(
        "{examples} examples in {batches} batches cannot be shared equally among {ranks} ranks \
         unless one is repeated or dropped: use fewer ranks, or make the number of examples a \
         multiple of {ranks}"
    )]
    TooFewForRanks { examples: usize, batches: usize, ranks: usize },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    pub seed: u64,
    pub ranks: usize,
    pub max_batch: Option<u32>,
    pub outliers: OnOutlier,
}

impl Default for Settings {
    fn default() -> Self {
        Self { seed: 0, ranks: 1, max_batch: None, outliers: OnOutlier::default() }
    }
}
