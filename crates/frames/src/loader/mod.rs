//! Makes a LeRobot dataset's batches on a fixed set of threads, within a stated memory.
//!
//! The caller says which batch it wants and what follows. Each batch is cut into tasks, one for a
//! sample's frames from one camera, which the threads take in order.

mod batch;
mod budget;
mod buffer;
mod feed;
mod indexes;
mod options;
mod queue;
mod source;
mod worker;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{mem, process};

pub use batch::{Batch, Lease, Values};
pub use budget::Budget;
pub use buffer::Buffer;
use oomless_diagnose::Bytes;
pub use options::Options;
pub use queue::Position;
use queue::Queue;
use source::Source;

use crate::cache::{Order, Row};
use crate::lerobot::{Choice, Dataset, Error, Kind, Result};
use crate::locked;

/// How often a caller that waits is asked whether to stop.
const PATIENCE: Duration = Duration::from_millis(50);

struct Shared {
    source: Source,
    queue: Mutex<Queue>,
    has_work: Condvar,
    has_batch: Condvar,
    decodes: AtomicU64,
}

impl Shared {
    fn take_back(&self, camera: usize, buffer: Buffer) {
        let mut queue = locked(&self.queue);
        if !queue.is_closed && queue.buffers(camera) < self.source.budget.batches {
            queue.shelve(camera, buffer);
            queue.start(&self.source);
            self.has_work.notify_all();
        }
    }
}

pub struct Loader {
    shared: Arc<Shared>,
    /// Holding this is a caller's turn. They start with the first batch.
    threads: Mutex<Vec<JoinHandle<()>>>,
    process: u32,
}

impl Loader {
    /// Reads the tables. `is_interrupted` is asked now and then, on the calling thread.
    pub fn open(
        choice: &Choice,
        options: &Options,
        is_interrupted: &dyn Fn() -> bool,
    ) -> Result<Self> {
        let source = Source::open(choice, options, is_interrupted)?;
        let queue = Queue::new(source.feeds.iter().map(|feed| source.cache(feed)).collect());
        let (has_work, has_batch, decodes) = Default::default();
        let shared = Shared { source, queue: queue.into(), has_work, has_batch, decodes };
        Ok(Self { shared: shared.into(), threads: Mutex::default(), process: process::id() })
    }

    pub fn dataset(&self) -> &Dataset {
        &self.shared.source.dataset
    }

    pub fn budget(&self) -> Budget {
        self.shared.source.budget
    }

    pub fn threads(&self) -> usize {
        self.shared.source.threads
    }

    /// The most samples that an order may have. It is a whole number of batches.
    pub fn stretch(&self) -> usize {
        self.shared.source.stretch
    }

    /// How many groups of frames, or images, have been decoded.
    pub fn decodes(&self) -> u64 {
        self.shared.decodes.load(Relaxed)
    }

    /// A negative index counts from the end, as in a dataset. Otherwise gives the one out of range.
    pub fn order(&self, indices: &[i64]) -> std::result::Result<Order, i64> {
        let rows = self.dataset().rows() as i64;
        let row = |&index: &i64| match (-rows..rows).contains(&index) {
            true => Ok(index.rem_euclid(rows) as Row),
            false => Err(index),
        };
        indices.iter().map(row).collect::<std::result::Result<_, _>>().map(Order::new)
    }

    /// The batch at a position. If it fails or is interrupted, any batch may be asked for next.
    ///
    /// `lend` gives a buffer of so many bytes, to a loader that was opened as pinned.
    pub fn batch(
        &self,
        position: &Position,
        lend: &dyn Fn(usize) -> Result<Buffer>,
        is_interrupted: &dyn Fn() -> bool,
    ) -> Result<Batch> {
        let Shared { source, queue, has_batch, .. } = &*self.shared;
        let samples = position.samples(source.batch_size);
        assert!(!samples.is_empty(), "the order has ended");
        let mut threads = locked(&self.threads);
        self.start_threads(&mut threads)?;
        locked(queue).follow(position, source.batch_size);
        self.top_up(lend)?;
        let mut batch = batch::from_tables(source, samples)?;
        let buffers = loop {
            let mut queue = locked(queue);
            if let Some(finished) = queue.finish() {
                queue.start(source);
                self.shared.has_work.notify_all();
                break finished?;
            }
            let (queue, wait) =
                has_batch.wait_timeout(queue, PATIENCE).unwrap_or_else(PoisonError::into_inner);
            drop(queue);
            if wait.timed_out() && is_interrupted() {
                return Err(Error::new(Kind::Interrupted, "interrupted"));
            }
        };
        for (camera, (feed, buffer)) in source.feeds.iter().zip(buffers).enumerate() {
            let lease = Lease::new(buffer, camera, Arc::downgrade(&self.shared));
            let shape = [&[samples.len()], &feed.shape[..]].concat();
            batch.push((
                feed.name.clone(),
                Values::Frames { is_float: feed.is_float(), shape, lease },
            ));
        }
        Ok(batch)
    }

    fn start_threads(&self, threads: &mut Vec<JoinHandle<()>>) -> Result<()> {
        let source = &self.shared.source;
        if !threads.is_empty() || source.feeds.is_empty() {
            return Ok(());
        }
        for _ in 0..source.threads {
            let shared = self.shared.clone();
            match thread::Builder::new()
                .name("oomless-loader".into())
                .spawn(move || worker::work(&shared))
            {
                Ok(thread) => threads.push(thread),
                // Under a limit on threads, fewer will do.
                Err(_) if !threads.is_empty() => break,
                Err(error) => {
                    let advice = "raise the limit on threads (pids.max or ulimit -u)";
                    let message = format!("the loader cannot start a thread ({error}): {advice}");
                    return Err(Error::new(Kind::System, message));
                }
            }
        }
        Ok(())
    }

    /// Replaces the buffers that the caller has kept. Only a caller that asks for more has kept one.
    fn top_up(&self, lend: &dyn Fn(usize) -> Result<Buffer>) -> Result<()> {
        let Shared { source, queue, has_work, .. } = &*self.shared;
        for (camera, feed) in source.feeds.iter().enumerate() {
            let bytes = feed.sample_bytes().saturating_mul(source.batch_size);
            let refused = |error| {
                let what = format!("{} for a batch of {}", Bytes(bytes as u64), feed.name);
                Error::new(Kind::System, format!("the loader was refused {what}: {error}"))
            };
            let held = locked(queue).buffers(camera);
            for _ in held..source.budget.ahead {
                let buffer = if source.is_pinned {
                    lend(bytes)?
                } else {
                    Buffer::new(bytes).map_err(refused)?
                };
                locked(queue).shelve(camera, buffer);
            }
        }
        locked(queue).start(source);
        has_work.notify_all();
        Ok(())
    }
}

impl Drop for Loader {
    fn drop(&mut self) {
        let threads = mem::take(self.threads.get_mut().unwrap_or_else(PoisonError::into_inner));
        if self.process != process::id() {
            // A forked child has none of the threads, and they may have been in the middle of anything.
            return mem::forget((threads, self.shared.clone()));
        }
        locked(&self.shared.queue).is_closed = true;
        self.shared.has_work.notify_all();
        for thread in threads {
            thread.join().ok();
        }
    }
}
