//! Divides `memory` among everything that a loader holds.

use oomless_diagnose::Bytes;

use crate::lerobot::{Error, Result};
use crate::local_ranks;

const MIB: usize = 1 << 20;
/// The code that runs, and what the allocator keeps back.
const BASE: usize = 24 * MIB;
/// By default the loaders on one machine take one part in this many of what is free.
const DEFAULT_SHARE: usize = 8;
/// A default always has this much to spare, so that a run of frames is not decoded twice.
const LEAST_DEFAULT_SPARE: usize = 32 * MIB;
/// Smaller tables are always kept in memory, and others if they take at most one part in four.
const SMALL_TABLES: usize = 16 * MIB;
const TABLE_SHARE: usize = 4;
/// Further batches get one part in this many, since memory saves more time in the cache.
const BATCH_SHARE: usize = 16;
const MOST_AHEAD: usize = 4;
const MOST_BATCHES: usize = 8;

/// What the parts of a loader would take, in bytes.
pub(super) struct Needs {
    /// Tables, orders and decoders.
    pub fixed: usize,
    /// The frames of one batch.
    pub batch: usize,
    /// How many batches it cannot do without.
    pub fewest_batches: usize,
    /// The indexes of as many videos as there are threads, and of all the videos.
    pub indexes: (usize, usize),
    /// One cached frame of each camera.
    pub slot: usize,
    pub rows: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub memory: usize,
    /// The smallest `memory` that would have been accepted.
    pub least: usize,
    /// How many batches are made ahead, and how many buffers may be kept, used or not.
    pub ahead: usize,
    pub batches: usize,
    pub index_bytes: usize,
    /// How many frames of each camera the cache holds, and what one of each costs.
    pub slots: usize,
    pub slot_bytes: usize,
}

pub(super) fn default_memory() -> usize {
    oomless_cgroup::free_memory().map_or(0, |free| free.0 as usize / DEFAULT_SHARE / local_ranks())
}

pub(super) fn tables_fit(bytes: usize, memory: usize) -> bool {
    bytes <= SMALL_TABLES.max(memory / TABLE_SHARE)
}

impl Budget {
    /// A default is raised to what is needed. A stated `memory` is never exceeded.
    pub(super) fn new(needs: &Needs, memory: usize, is_stated: bool) -> Result<Self> {
        let &Needs { fixed, batch, fewest_batches, indexes, slot, rows } = needs;
        let batches = batch.saturating_mul(fewest_batches);
        let least = (BASE + indexes.0).saturating_add(fixed).saturating_add(batches);
        if is_stated && memory < least {
            let size = |bytes: usize| Bytes(bytes as u64);
            return Err(Error::invalid(format!(
                "memory of {} is too small: the least that would do is {}MiB, with {} for one batch. \
                 Give more, or use a smaller batch_size or resize=",
                size(memory),
                least.div_ceil(MIB),
                size(batch),
            )));
        }
        let comfortable = least.saturating_add(batch).saturating_add(LEAST_DEFAULT_SPARE);
        let memory = if is_stated { memory } else { memory.max(comfortable) };
        // A loop holds each batch until it has the next, so that one is left room too.
        let mut spare = (memory - least).saturating_sub(batch);
        let more_indexes = indexes.1.saturating_sub(indexes.0).min(spare / 2);
        spare -= more_indexes;
        let for_batches =
            (spare / BATCH_SHARE).max(spare.saturating_sub(slot.saturating_mul(rows)));
        let more_batches = (for_batches / batch.max(1)).min(MOST_BATCHES - fewest_batches);
        spare -= more_batches * batch;
        let batches = fewest_batches + more_batches;
        Ok(Self {
            memory,
            least,
            ahead: batches.div_ceil(2).clamp(fewest_batches, MOST_AHEAD),
            batches,
            index_bytes: indexes.0 + more_indexes,
            slots: (spare / slot.max(1)).min(rows),
            slot_bytes: slot,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(7),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_parts_never_add_up_to_more_than_memory(
            [fixed, batch, few, all, slot] in prop::array::uniform5(0..64 * MIB),
            fewest_batches in 1..3usize,
            rows in 1..200usize,
            memory in 0..2048 * MIB,
        ) {
            let needs = Needs { fixed, batch, fewest_batches, indexes: (few, all), slot, rows };
            let least = Budget::new(&needs, 0, false).unwrap().least;
            prop_assert!(Budget::new(&needs, least, true).is_ok());
            prop_assert!(Budget::new(&needs, least - 1, true).is_err());
            if let Ok(budget) = Budget::new(&needs, memory, true) {
                let held = budget.batches * batch + budget.index_bytes + budget.slots * slot;
                prop_assert!(BASE + fixed + held <= memory);
                prop_assert!((fewest_batches..=budget.batches).contains(&budget.ahead));
            }
        }
    }
}
