//! Video frames and LeRobot batches in fixed memory.

pub mod cache;
pub mod lerobot;
pub mod loader;
pub mod pixels;
mod threads;
pub mod video;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use threads::{default_threads, local_ranks};

/// A thread that panicked must not stop the others.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
