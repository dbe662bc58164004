//! Plans epochs over a fixed set of examples.

use std::sync::Arc;

use super::draft::Draft;
use super::random::Random;
use super::shape::Limit;
use super::{Epoch, OnOutlier, Outlier, PackError, Settings, check_columns, outliers};
use crate::profile::{MAX_BATCH, Profile};

/// An epoch's length is among the shorter of up to this many packings, as `TRIAL_EXAMPLES` allows.
const TRIALS: usize = 5;
const TRIAL_EXAMPLES: usize = 1 << 20;
/// With fewer trials, an epoch gets up to one spare batch for this many.
const SPARE_ONE_IN: usize = 200;
/// After this many packings that are too long, an epoch takes one that is known to be short enough.
const ATTEMPTS: u64 = 16;

/// Makes epochs that all have the same number of steps, since trainers ask for it only once.
pub struct Packer {
    profile: Profile,
    columns: Arc<[Vec<u32>]>,
    live: u64,
    settings: Settings,
    outliers: Vec<Outlier>,
    steps: usize,
    /// The attempt at epoch 0 that is known to fit in `steps`.
    known: u64,
}

impl Packer {
    /// `columns` has one for each of the profile's dimensions, in their order. `live` is from
    /// [`Budget::live`](super::Budget::live).
    pub fn new(
        profile: Profile,
        columns: impl Into<Arc<[Vec<u32>]>>,
        live: u64,
        settings: Settings,
    ) -> Result<Self, PackError> {
        Self::with_first_epoch(profile, columns, live, settings).map(|(packer, _)| packer)
    }

    /// As `new`, with epoch 0, which comes at no further cost.
    pub fn with_first_epoch(
        profile: Profile,
        columns: impl Into<Arc<[Vec<u32>]>>,
        live: u64,
        settings: Settings,
    ) -> Result<(Self, Epoch), PackError> {
        let packer = Self::checked(profile, columns.into(), live, settings)?;
        let (count, ranks) = (packer.columns[0].len(), settings.ranks);
        let trials = (TRIAL_EXAMPLES / count.max(1)).clamp(1, TRIALS);
        let mut drafts: Vec<_> = (0..trials as u64).map(|n| (packer.draft(0, n), n)).collect();
        drafts.sort_by_key(|(draft, attempt)| (draft.len(), *attempt));
        let usual = drafts[trials / 3].0.len();
        let spare = if trials < TRIALS { usual.isqrt().min(usual / SPARE_ONE_IN) } else { 0 };
        let (shortest, known) = drafts.swap_remove(0);
        let alone = packer.alone().len();
        let examples = count - packer.outliers.len() + alone;
        let steps = (usual + spare + alone).div_ceil(ranks).min(examples / ranks);
        let batches = shortest.len() + alone;
        if batches > steps * ranks {
            return Err(PackError::TooFewForRanks { examples, batches, ranks });
        }
        let first = packer.finish(shortest, steps, 0);
        Ok((Self { steps, known, ..packer }, first))
    }

    /// Packs a window of a stream that goes on. Returns whole steps, and the examples that must join
    /// the next window: a step's worth or more, so that the last window has enough for every rank.
    pub fn window(
        profile: Profile,
        columns: impl Into<Arc<[Vec<u32>]>>,
        live: u64,
        settings: Settings,
    ) -> Result<(Epoch, Vec<u32>), PackError> {
        let packer = Self::checked(profile, columns.into(), live, settings)?;
        let (mut draft, mut random, ranks) = (packer.draft(0, 0), packer.dealer(0), settings.ranks);
        draft.stretch(draft.len(), 1);
        draft.add_alone(packer.alone());
        let held = draft.hold_back(ranks + draft.len() % ranks, &mut random);
        Ok((draft.deal(ranks, random), held))
    }

    fn checked(
        profile: Profile,
        columns: Arc<[Vec<u32>]>,
        live: u64,
        settings: Settings,
    ) -> Result<Self, PackError> {
        check_columns(&profile, &columns)?;
        if settings.ranks == 0 || settings.max_batch == Some(0) {
            let message = "the number of ranks and the largest batch must be 1 or more";
            return Err(PackError::Invalid(message.into()));
        }
        let outliers = outliers(&profile, &columns, live);
        if settings.outliers == OnOutlier::Error && !outliers.is_empty() {
            return Err(PackError::Outliers(outliers));
        }
        Ok(Self { profile, columns, live, settings, outliers, steps: 0, known: 0 })
    }

    /// The number of batches that each rank gets in an epoch.
    pub fn steps(&self) -> usize {
        self.steps
    }

    pub fn outliers(&self) -> &[Outlier] {
        &self.outliers
    }

    pub fn columns(&self) -> &[Vec<u32>] {
        &self.columns
    }

    pub fn epoch(&self, epoch: u64) -> Epoch {
        let room = self.steps * self.settings.ranks - self.alone().len();
        let attempts = 0..if epoch == 0 { 0 } else { ATTEMPTS };
        let fresh = attempts.map(|n| self.draft(epoch, n)).find(|draft| draft.len() <= room);
        self.finish(fresh.unwrap_or_else(|| self.draft(0, self.known)), self.steps, epoch)
    }

    fn alone(&self) -> &[Outlier] {
        if self.settings.outliers == OnOutlier::Alone { &self.outliers } else { &[] }
    }

    fn draft(&self, epoch: u64, attempt: u64) -> Draft<'_> {
        let examples = self.settings.max_batch.unwrap_or(MAX_BATCH) as usize;
        let limit = Limit { profile: &self.profile, bytes: self.live, examples };
        let random = Random::new(&[self.settings.seed, epoch, attempt]);
        Draft::new(limit, &self.columns, &self.outliers, random)
    }

    fn finish(&self, mut draft: Draft, steps: usize, epoch: u64) -> Epoch {
        let ranks = self.settings.ranks;
        draft.stretch(steps * ranks - self.alone().len(), ranks);
        draft.add_alone(self.alone());
        draft.deal(ranks, self.dealer(epoch))
    }

    fn dealer(&self, epoch: u64) -> Random {
        Random::new(&[self.settings.seed, epoch])
    }
}
