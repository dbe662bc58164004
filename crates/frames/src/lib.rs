//! Video frames and LeRobot batches in fixed memory.

pub mod pixels;
mod threads;
pub mod video;

pub use threads::{default_threads, local_ranks};
