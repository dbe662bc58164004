//! What an epoch over some manifests would be like: the work and the report of `oomless plan`.

mod figures;
mod standouts;

use std::cmp::Reverse;
use std::path::PathBuf;

use oomless_diagnose::Bytes;
use serde::Serialize;

use crate::manifest::{
    Examples, ManifestError, Manifests, Recipe, RecipeError, TokenCounter, TokenizerError,
};
use crate::pack::{self, Allocator, Budget, OnOutlier, Outlier, PackError, Packer, Settings};
use crate::profile::{MAX_BATCH, Profile};
use crate::table::{Audit, Axes, Capacity, Config, ConfigError, Layout, Measure, Table};
pub use figures::Figures;
pub(crate) use figures::Tally;
pub use standouts::{Dimension, Standout};

const VERSION: u32 = 1;
/// As NeMo's own recipes have: 30 durations, each with two lengths of text.
const BUCKETS_1D: usize = 30;
const BUCKETS_2D: usize = 60;
/// The examples that NeMo and Lhotse hold back to fill buckets from, unless told otherwise.
const BUFFER: u64 = 20_000;

#[derive(Debug, thiserror::Error)]
pub enum SurveyError {
    #[error(transparent)]
    Manifest(#[from] ManifestError),
    #[error(transparent)]
    Recipe(#[from] RecipeError),
    #[error(transparent)]
    Tokenizer(#[from] TokenizerError),
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Pack(#[from] PackError),
    #[error("a 2-D table needs a profile with a dimension of audio and one of text")]
    NoText,
}

pub enum Task {
    Pack,
    /// With no layout, the one that suits.
    Export {
        layout: Option<Layout>,
        buckets: Option<usize>,
    },
    Audit(PathBuf),
}

pub struct Request {
    pub manifests: Vec<PathBuf>,
    pub lengths: Vec<String>,
    pub tokenizer: Option<PathBuf>,
    pub token_seconds: Option<f64>,
    pub budget: Budget,
    pub settings: Settings,
    pub task: Task,
}

#[derive(Debug, Serialize)]
pub struct Survey {
    pub version: u32,
    /// Whether training would have every example that it is meant to, and stay within the budget.
    pub fits: bool,
    pub examples: usize,
    pub files: usize,
    /// Rows marked `_skipme`, which are not among the examples.
    pub unused: usize,
    pub dims: Vec<Dimension>,
    pub ranks: usize,
    pub budget_bytes: Bytes,
    /// What is left for tensors after the allowance for fragmentation.
    pub live_bytes: Bytes,
    pub expandable_segments: bool,
    /// With `BudgetSampler`. Null if no example fits.
    pub epoch: Option<Figures>,
    /// Examples that do not fit alone, or lie beyond the profile.
    pub misfits: usize,
    /// The misfits, and the examples that are far longer than most.
    pub outlier_count: usize,
    /// Some of them: the misfits first, and then the costliest.
    pub outliers: Vec<Standout>,
    pub table: Option<TableReport>,
    pub notes: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct TableReport {
    pub measure: Measure,
    pub bucket_duration_bins: serde_json::Value,
    pub bucket_batch_size: Vec<u32>,
    /// The lines for a config, if the table was made here.
    pub yaml: Option<String>,
    #[serde(flatten)]
    pub audit: Audit,
    /// The first of those that an audited table drops.
    pub dropped_examples: Vec<Standout>,
}

impl Request {
    pub fn survey(&self, profile: &Profile) -> Result<Survey, SurveyError> {
        let settings = self.settings;
        let manifests = Manifests::open(&self.manifests)?;
        let tokenizer = self.tokenizer.as_deref().map(TokenCounter::load).transpose()?;
        let mut recipe =
            Recipe::new(profile.dims(), &self.lengths, manifests.columns(), tokenizer)?;
        let mut axes = |seconds| Axes::new(profile, manifests.columns(), &mut recipe, seconds);
        let (axes, given) = match &self.task {
            Task::Pack => (None, None),
            Task::Export { layout, .. } => match axes(self.token_seconds) {
                axes if *layout == Some(Layout::DurationsAndTokens) && !axes.has_text() => {
                    return Err(SurveyError::NoText);
                }
                axes => (Some(axes), None),
            },
            Task::Audit(path) => {
                let config = Config::load(path)?;
                let axes = axes(self.token_seconds.or(config.token_seconds()));
                let table = config.table(&axes)?;
                (Some(axes), Some(table))
            }
        };
        let fits_alone = standouts::fits_alone(profile, self.budget.live(profile));
        let dropped_by = |key| given.as_ref().and_then(|table| table.place(key).err());
        let flag = |lengths: &[u32], key| !fits_alone(lengths) || dropped_by(key).is_some();
        let examples = manifests.read(&recipe, &flag)?;

        let live = self.budget.live_for(profile, &examples.lengths);
        let capacity = Capacity { profile, live, most: settings.max_batch.unwrap_or(MAX_BATCH) };
        let misfits = pack::outliers(profile, &examples.lengths, live);
        let dims = standouts::dimensions(&examples, profile, &recipe.written);
        let (outlier_count, outliers) = outliers(&examples, &dims, &misfits, profile, live);
        let is_settled = misfits.is_empty() || settings.outliers != OnOutlier::Error;
        let dropped = examples.flagged.iter().filter_map(|example| {
            let dropped_by = Some(dropped_by(example.key)?);
            Some(Standout { dropped_by, ..Standout::new(example, profile, live) })
        });
        let dropped_examples = dropped.collect();
        let made = axes.as_ref().filter(|_| is_settled);
        let made = made.and_then(|axes| self.export(&examples, &misfits, axes, capacity));
        let table = made.as_ref().or(given.as_ref());
        let mut notes =
            table.zip(axes.as_ref()).map_or(Vec::new(), |(table, axes)| notes(table, axes));
        let table = table.map(|table| TableReport {
            measure: table.measure,
            bucket_duration_bins: table.bins_as_json(),
            bucket_batch_size: table.sizes.clone(),
            yaml: made.as_ref().map(Table::to_yaml),
            audit: table.audit(&examples, profile, (self.budget.bytes, live), settings.ranks),
            dropped_examples,
        });
        let fits = match (&self.task, &table) {
            (Task::Audit(_), Some(TableReport { audit, .. })) => {
                audit.dropped == 0 && audit.unsafe_buckets.is_empty() && audit.beyond_profile == 0.0
            }
            (_, Some(table)) if settings.outliers == OnOutlier::Skip => {
                let taken = misfits.len() - table.audit.dropped;
                notes.extend((taken > 0).then(|| {
                    format!(
                        "NeMo would still put {taken} of the examples that do not fit in a bucket: \
                         remove them from the manifest, or mark them _skipme."
                    )
                }));
                taken == 0
            }
            _ => is_settled,
        };
        let (count, files, unused) = (examples.count(), examples.files, examples.unused);
        let epoch = self.pack(examples, &misfits, capacity)?;
        Ok(Survey {
            version: VERSION,
            fits: fits && epoch.is_some(),
            examples: count,
            files,
            unused,
            dims,
            ranks: settings.ranks,
            budget_bytes: Bytes(self.budget.bytes),
            live_bytes: Bytes(live),
            expandable_segments: self.budget.allocator == Allocator::Expandable,
            epoch,
            misfits: misfits.len(),
            outlier_count,
            outliers,
            table,
            notes,
        })
    }

    /// The misfits that no batch has.
    fn left_out<'a>(&self, misfits: &'a [Outlier]) -> &'a [Outlier] {
        if self.settings.outliers == OnOutlier::Alone { &[] } else { misfits }
    }

    fn export(
        &self,
        examples: &Examples,
        misfits: &[Outlier],
        axes: &Axes,
        capacity: Capacity<'_>,
    ) -> Option<Table> {
        let Task::Export { layout, buckets } = self.task else { return None };
        let (layout, left_out) = (layout.unwrap_or(axes.layout), self.left_out(misfits));
        let usual = if layout == Layout::DurationsAndTokens { BUCKETS_2D } else { BUCKETS_1D };
        let is_kept = |index| !is_among(left_out, index);
        (left_out.len() < examples.count()).then(|| {
            Table::best(examples, is_kept, (axes, layout), capacity, buckets.unwrap_or(usual))
        })
    }

    /// The first epoch that `BudgetSampler` would give.
    fn pack(
        &self,
        examples: Examples,
        misfits: &[Outlier],
        Capacity { profile, live, .. }: Capacity<'_>,
    ) -> Result<Option<Figures>, PackError> {
        let (Examples { lengths, keys, .. }, left_out) = (examples, self.left_out(misfits));
        drop(keys);
        if left_out.len() == lengths[0].len() {
            return Ok(None);
        }
        let mut tally = Tally::default();
        for (dim, all) in lengths.iter().enumerate() {
            let lost: u64 =
                left_out.iter().map(|misfit| u64::from(all[misfit.index as usize])).sum();
            tally.add_length(dim, all.iter().copied().map(u64::from).sum::<u64>() - lost);
        }
        let outliers = if left_out.is_empty() { OnOutlier::Alone } else { OnOutlier::Skip };
        let settings = Settings { outliers, ..self.settings };
        let (_, epoch) = Packer::with_first_epoch(profile.clone(), lengths, live, settings)?;
        epoch
            .batches()
            .for_each(|batch| tally.add_batch(batch.indices.len(), batch.shape, batch.peak));
        Ok(tally.figures(profile, 1, settings.ranks))
    }
}

fn is_among(misfits: &[Outlier], index: usize) -> bool {
    misfits.binary_search_by_key(&(index as u32), |misfit| misfit.index).is_ok()
}

/// How many there are, and those whose names were kept.
fn outliers(
    examples: &Examples,
    dims: &[Dimension],
    misfits: &[Outlier],
    profile: &Profile,
    live: u64,
) -> (usize, Vec<Standout>) {
    let is_far_out =
        |&index: &usize| standouts::is_far_out(dims, |dim| examples.lengths[dim][index]);
    let far_out = (0..examples.count()).filter(is_far_out);
    let count = misfits.len() + far_out.filter(|&index| !is_among(misfits, index)).count();
    let longest = examples.longest.iter().filter(|example| !examples.flagged.contains(example));
    let mut named: Vec<_> = (examples.flagged.iter().chain(longest))
        .map(|example| Standout::new(example, profile, live))
        .filter(|named| {
            !named.fits || standouts::is_far_out(dims, |dim| named.example.lengths[dim])
        })
        .collect();
    // A long text on a short clip costs little alone, and pads a whole batch.
    let percent_of_fence = |named: &Standout| {
        let each = named.example.lengths.iter().zip(dims);
        each.map(|(&length, dim)| u64::from(length) * 100 / u64::from(dim.fence.max(1))).max()
    };
    named.sort_by_cached_key(|named| (named.fits, Reverse(percent_of_fence(named))));
    (count, named)
}

/// What a table takes for granted.
fn notes(table: &Table, axes: &Axes) -> Vec<String> {
    let mut notes = Vec::new();
    if table.measure == Measure::Length {
        let name = &axes.first_name;
        notes.push(format!(
            "The bins are of {name}, as there is no duration column. NeMo's are in seconds."
        ));
    }
    if axes.lacks_a_prompt() && (table.is_2d() || table.measure == Measure::TotalTokens) {
        notes.push(
            "If NeMo puts a prompt around the text, add its tokens, as in text=text+20.".into(),
        );
    }
    // Buckets are half full on average, and a batch is cut short if none is full.
    let held: u64 = table.sizes.iter().copied().map(u64::from).sum();
    if held / 2 > BUFFER {
        notes.push(format!(
            "Batches this large fill only with a bucket_buffer_size of about {held}, which takes \
             host memory. Fewer buckets need less."
        ));
    }
    notes
}
