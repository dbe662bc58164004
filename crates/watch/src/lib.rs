//! Runs a job, and records what it uses.
//!
//! The main thread does only what the job depends on: signals and exit status (`job`). Output goes
//! through threads of its own (`output`). All measuring is on one more (`watcher`), so that if it
//! stalls or fails, the job does not notice.

#![cfg(target_os = "linux")]

mod agent;
mod checkpoints;
mod companion;
pub mod doctor;
mod job;
mod leftovers;
mod output;
mod overflow;
mod probe;
mod recorder;
mod rehearsal;
mod restarts;
mod sandbox;
mod secrets;
mod signals;
mod text;
mod watcher;

pub use checkpoints::Glob;
pub use job::{Finished, Job, Notice, StartError};
pub use recorder::newest_record;
pub use rehearsal::Plan;
pub use restarts::{Attempt, Policy, ResumeWith, Turn};
pub use sandbox::{Openings, SandboxError};
pub use signals::exit_like;

/// Call this first in `main`. It does not return if this process was started as one of our helpers.
pub fn become_helper_if_asked() {
    companion::become_companion_if_asked();
    sandbox::become_builder_if_asked();
}
