//! Keeps the names of the few examples that a report may mention.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::Serialize;

use super::Key;

pub const MOST_FLAGGED: usize = 1000;
const MOST_LONGEST: usize = 50;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Named {
    pub name: Option<String>,
    pub file: String,
    /// In Parquet, the row. Both count from 1.
    pub line: u64,
    #[serde(skip)]
    pub lengths: Vec<u32>,
    #[serde(skip)]
    pub key: Key,
}

/// A length, a file and a line. The lowest are kept, in whatever order they are found.
type Rank = (Reverse<u32>, usize, u64);

struct List {
    room: usize,
    named: BTreeMap<Rank, Named>,
}

impl List {
    /// Only what ranks below this can enter.
    fn bar(&self) -> Rank {
        let last = self.named.last_key_value().filter(|_| self.named.len() == self.room);
        last.map_or((Reverse(0), usize::MAX, u64::MAX), |(rank, _)| *rank)
    }
}

pub(super) struct Notable<'a> {
    paths: &'a [PathBuf],
    /// One for each dimension, and then one for the flagged.
    lists: Mutex<Vec<List>>,
}

impl<'a> Notable<'a> {
    pub fn new(paths: &'a [PathBuf], dims: usize) -> Self {
        let rooms = std::iter::repeat_n(MOST_LONGEST, dims).chain([MOST_FLAGGED]);
        let lists = rooms.map(|room| List { room, named: BTreeMap::new() }).collect();
        Self { paths, lists: Mutex::new(lists) }
    }

    fn lists(&self) -> MutexGuard<'_, Vec<List>> {
        self.lists.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn watch(&'a self, file: usize) -> Watcher<'a> {
        Watcher { notable: self, file, bars: self.lists().iter().map(List::bar).collect() }
    }

    /// The longest and the flagged, each in the manifests' order.
    pub fn finish(&self) -> (Vec<Named>, Vec<Named>) {
        let mut lists = std::mem::take(&mut *self.lists());
        let flagged = lists.pop().into_iter().flat_map(|list| list.named.into_values()).collect();
        let longest = lists.into_iter().flat_map(|list| list.named);
        let longest: BTreeMap<_, _> =
            longest.map(|((_, file, line), named)| ((file, line), named)).collect();
        (longest.into_values().collect(), flagged)
    }
}

/// One thread's view, which takes the lock only for an example that may enter a list.
pub(super) struct Watcher<'a> {
    notable: &'a Notable<'a>,
    file: usize,
    bars: Vec<Rank>,
}

impl Watcher<'_> {
    pub fn see(
        &mut self,
        line: u64,
        lengths: &[u32],
        key: Key,
        is_flagged: bool,
        name: impl FnOnce() -> Option<String>,
    ) {
        let file = self.file;
        let ranks = || {
            let lengths = lengths.iter().copied().chain(is_flagged.then_some(0));
            lengths.map(|length| (Reverse(length), file, line))
        };
        if !ranks().zip(&self.bars).any(|(rank, bar)| rank < *bar) {
            return;
        }
        let path = self.notable.paths[file].display().to_string();
        let named = Named { name: name(), file: path, line, lengths: lengths.into(), key };
        let mut lists = self.notable.lists();
        for (list, rank) in lists.iter_mut().zip(ranks()) {
            list.named.insert(rank, named.clone());
            if list.named.len() > list.room {
                list.named.pop_last();
            }
        }
        self.bars = lists.iter().map(List::bar).collect();
    }
}
