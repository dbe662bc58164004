//! Evidence in, findings out. Nothing here starts or inspects a process.

#![forbid(unsafe_code)]

mod bytes;
mod cards;
mod checkup;
mod clue;
mod fit;
mod input;
pub mod log;
mod overflow;
pub mod pickle;
pub mod record;
mod report;
mod restarts;
mod rules;
mod snapshot;
mod stack;

pub use bytes::{Bytes, SizeError};
pub use cards::{Card, CardError};
pub use checkup::{EXERCISED, Suspicion, explain_checkup};
pub use clue::{Clue, GpuOom, Phase, Weight};
pub use fit::{Allowance, DeviceNeed, Fit, Overheads, Remedy, Split, ran_out_of_gpu_memory};
pub use input::{Evidence, InputError};
pub use overflow::Overflow;
pub use report::{Cause, Confidence, Finding, GpuPeaks, Location, Pattern, Report};
pub use rules::{Forecaster, explain_log, explain_run, is_stalled};
pub use snapshot::{Fragmentation, Moments, Snapshot, SnapshotPeak};
pub use stack::Frame;
