//! What a loader's threads read from. Nothing here changes what a batch holds once it is opened.

use std::collections::BTreeMap;

use super::budget::{self, Budget, Needs};
use super::feed::{Feed, Slot};
use super::indexes::Indexes;
use super::{Buffer, Options};
use crate::cache::{Cache, Order};
use crate::default_threads;
use crate::lerobot::{self, Choice, Dataset, Images, Result, Table};
use crate::video::Files;

const OPEN_FILES: usize = 16;
/// More would outrun any one GPU.
const MOST_DEFAULT_THREADS: usize = 16;
/// A thread's stack, and what the allocator keeps for it.
const THREAD_BYTES: usize = 1 << 20;
/// An order has at most this many samples. A longer epoch is served as several.
const STRETCH: std::ops::RangeInclusive<usize> = 1 << 16..=1 << 22;
/// The one served and the one after it, and the two that replace them.
const ORDERS: usize = 4;
/// The caller holds an epoch's indices and the next one's, and a stretch while it is read.
const INDEX_COPIES: usize = 3;

pub(super) struct Source {
    pub dataset: Dataset,
    pub table: Table,
    pub images: Option<Images>,
    pub feeds: Vec<Feed>,
    pub windows: BTreeMap<String, Vec<i64>>,
    pub tolerance: f64,
    pub batch_size: usize,
    pub is_pinned: bool,
    pub threads: usize,
    pub stretch: usize,
    pub budget: Budget,
    pub indexes: Indexes,
    pub files: Files,
}

impl Source {
    pub fn open(
        choice: &Choice,
        options: &Options,
        is_interrupted: &dyn Fn() -> bool,
    ) -> Result<Self> {
        let &Options { batch_size, tolerance, is_pinned, .. } = options;
        let dataset = Dataset::open(choice)?;
        let windows = options.offsets(&dataset)?;
        let threads =
            options.threads.unwrap_or_else(|| default_threads().min(MOST_DEFAULT_THREADS));
        let memory = options.memory.unwrap_or_else(budget::default_memory);
        let rows = dataset.rows();
        let in_memory = budget::tables_fit(rows.saturating_mul(dataset.record_bytes()), memory);
        let table = Table::load(&dataset, in_memory, threads, is_interrupted)?;
        let stills =
            dataset.cameras.iter().filter(|one| one.source == lerobot::Source::Images).count();
        let images = (stills > 0).then(Images::new);
        let feed = |(number, camera): (usize, &lerobot::Camera)| {
            Feed::new(
                (&dataset, &table, images.as_ref()),
                number,
                windows.get(&camera.name),
                options,
            )
        };
        let feeds = dataset.cameras.iter().enumerate().map(feed).collect::<Result<Vec<_>>>()?;
        let stretch = rows.clamp(*STRETCH.start(), *STRETCH.end()).next_multiple_of(batch_size);

        let sum = |of: &dyn Fn(&Feed) -> usize| feeds.iter().map(of).fold(0, usize::saturating_add);
        let steps = |name| windows.get(name).map_or(1, Vec::len);
        let sample: usize = dataset.columns.iter().map(|one| one.bytes() * steps(&one.name)).sum();
        let fixed = [
            dataset.bytes() + table.bytes() + table.unpacking_bytes,
            stills * rows * Images::BYTES_AN_IMAGE,
            ORDERS * stretch * Order::BYTES_A_SAMPLE
                + INDEX_COPIES * rows.max(stretch) * size_of::<i64>(),
            threads.saturating_mul(THREAD_BYTES + sum(&|feed| feed.decoder_bytes)),
            batch_size.saturating_mul(2 * sample),
        ];
        let all_indexes = sum(&|feed| match feed.source {
            // Files differ, and the first may be a short one.
            lerobot::Source::Video(clip) => 2 * feed.index_bytes * dataset.videos(clip).len(),
            lerobot::Source::Images => 0,
        });
        let buffer = |feed: &Feed| match feed.sample_bytes().saturating_mul(batch_size) {
            bytes if is_pinned => bytes.checked_next_power_of_two().unwrap_or(bytes),
            bytes => bytes,
        };
        let needs = Needs {
            fixed: fixed.into_iter().fold(0, usize::saturating_add),
            batch: sum(&buffer),
            // A lent buffer cannot be started on as soon as it is free, so one more is needed.
            fewest_batches: if is_pinned { 2 } else { 1 },
            indexes: (
                sum(&|feed| feed.index_bytes).saturating_mul(threads + 1).min(all_indexes),
                all_indexes,
            ),
            slot: sum(&|feed| feed.slot_bytes + Cache::<Slot>::BYTES_A_SLOT),
            rows,
        };
        let budget = Budget::new(&needs, memory, options.memory.is_some())?;
        let (indexes, files) = (Indexes::new(budget.index_bytes), Files::new(OPEN_FILES));
        Ok(Self {
            dataset,
            table,
            images,
            feeds,
            windows,
            tolerance,
            batch_size,
            is_pinned,
            threads,
            stretch,
            budget,
            indexes,
            files,
        })
    }

    /// If the system will not give the whole cache, a smaller one serves the same batches.
    pub fn cache(&self, feed: &Feed) -> Cache<Slot> {
        let counts = std::iter::successors(Some(self.budget.slots), |count| Some(count / 2));
        let parts = counts.take_while(|&count| count > 0).find_map(|count| {
            let buffer = Buffer::new(count * feed.slot_bytes).ok()?;
            buffer.hide_from_forks();
            Some(buffer.split(feed.slot_bytes, count).1)
        });
        let slots = parts.into_iter().flatten().map(|bytes| Slot { bytes, layout: None });
        Cache::new(feed.window.clone(), slots.collect())
    }
}
