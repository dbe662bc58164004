//! What `read_frames` keeps between calls: indexes and decoders, both bounded.
//!
//! A forked child starts afresh. Another of its parent's threads may have held the locks.

use std::collections::VecDeque;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, SystemTime};

use super::{Decoder, Video, VideoError, files};
use crate::default_threads;
use crate::pixels::Converter;

const INDEXES: usize = 1024;
const INDEX_BYTES: usize = 32 << 20;
/// The most threads that a call uses unless it is told to.
const DEFAULT_THREADS: usize = 8;
/// A file's times move in ticks, so one this young could change again and keep them.
const YOUNG: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Worker {
    pub decoder: Decoder,
    pub converter: Converter,
}

/// Differs once a file has been replaced or written to.
type Stamp = [i64; 5];

fn stamp(file: &Metadata) -> Stamp {
    [file.dev() as i64, file.ino() as i64, file.len() as i64, file.ctime(), file.ctime_nsec()]
}

pub struct Stash {
    pub(super) threads: usize,
    /// Threads that calls have started, and that have not ended.
    helpers: AtomicUsize,
    /// Most recent first.
    indexes: Mutex<VecDeque<(Stamp, Arc<Video>)>>,
    workers: Mutex<Vec<Worker>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Stash {
    /// This process's own. Call it where no other thread can fork, such as under Python's lock.
    pub fn get() -> &'static Self {
        /// One for each generation of forks.
        struct Link(u32, Stash, OnceLock<Box<Link>>);
        static FIRST: OnceLock<Box<Link>> = OnceLock::new();

        let (process, mut slot) = (std::process::id(), &FIRST);
        loop {
            let link = slot.get_or_init(|| Box::new(Link(process, Self::new(), OnceLock::new())));
            if link.0 == process && link.2.get().is_none() {
                return &link.1;
            }
            slot = &link.2;
        }
    }

    fn new() -> Self {
        Self {
            threads: default_threads().min(DEFAULT_THREADS),
            helpers: AtomicUsize::new(0),
            indexes: Mutex::default(),
            workers: Mutex::default(),
        }
    }

    pub(super) fn video(&self, path: &Path) -> Result<Arc<Video>, VideoError> {
        let metadata = files::inspect(path).map_err(|fault| fault.at(path, None))?;
        let stamp = stamp(&metadata);
        {
            let mut indexes = lock(&self.indexes);
            let found = indexes.iter().position(|kept| kept.0 == stamp && kept.1.path() == path);
            if let Some(kept) = found.and_then(|found| indexes.remove(found)) {
                indexes.push_front(kept.clone());
                return Ok(kept.1);
            }
        }
        let age = metadata.modified().ok().and_then(|at| SystemTime::now().duration_since(at).ok());
        let video = Arc::new(Video::open(path)?);
        if age.is_none_or(|age| age > YOUNG) {
            let mut indexes = lock(&self.indexes);
            indexes.truncate(INDEXES - 1);
            let mut bytes = video.bytes();
            indexes.retain(|(_, older)| {
                bytes += older.bytes();
                bytes <= INDEX_BYTES
            });
            indexes.push_front((stamp, video.clone()));
        }
        Ok(video)
    }

    pub(super) fn with_worker<T>(&self, keep: usize, work: impl FnOnce(&mut Worker) -> T) -> T {
        let mut worker = lock(&self.workers).pop().unwrap_or_default();
        let result = work(&mut worker);
        let mut workers = lock(&self.workers);
        if workers.len() < keep.max(DEFAULT_THREADS) {
            workers.push(worker);
        }
        result
    }

    /// Grants up to `wanted` threads, so that all calls together have started at most `limit`.
    pub(super) fn helpers(&self, wanted: usize, limit: usize) -> Helpers<'_> {
        let grant = |busy: usize| wanted.min(limit.saturating_sub(busy));
        let update = |busy| Some(busy + grant(busy));
        let (Ok(busy) | Err(busy)) =
            self.helpers.fetch_update(Ordering::Relaxed, Ordering::Relaxed, update);
        Helpers { count: grant(busy), total: &self.helpers }
    }
}

pub(super) struct Helpers<'a> {
    pub count: usize,
    total: &'a AtomicUsize,
}

impl Drop for Helpers<'_> {
    fn drop(&mut self) {
        self.total.fetch_sub(self.count, Ordering::Relaxed);
    }
}
