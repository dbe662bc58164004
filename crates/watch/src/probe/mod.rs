//! Measures the job from outside: /proc, cgroups, /dev/shm and NVML.
//!
//! Processes end and cgroups vanish while they are read, so a file that cannot be read is unknown,
//! never an error.

mod cgroup;
mod gpu;
mod member;
mod sampler;
mod tree;

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::{Duration, Instant};

use oomless_diagnose::Bytes;

pub(crate) use member::Usage;
pub(crate) use sampler::Sampler;
pub(crate) use tree::{Stat, Tree};

fn read(path: impl AsRef<Path>) -> Option<String> {
    // These files claim to be empty. Without room to start with, they take many small reads.
    let mut bytes = Vec::with_capacity(4096);
    File::open(path).ok()?.take(u64::MAX).read_to_end(&mut bytes).ok()?;
    Some(
        String::from_utf8(bytes)
            .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()),
    )
}

fn read_number(path: impl AsRef<Path>) -> Option<u64> {
    read(path)?.trim().parse().ok()
}

/// The number on the line that starts with `key`, in a file of `key value` or `key: value` lines.
fn field(text: &str, key: &str) -> Option<u64> {
    let values = text.lines().filter_map(|line| line.strip_prefix(key)?.strip_prefix([' ', ':']));
    values.filter_map(|value| value.split_ascii_whitespace().next()).next()?.parse().ok()
}

fn kib(text: &str, key: &str) -> Bytes {
    Bytes::kib(field(text, key).unwrap_or(0))
}

/// Spaces out a costly measurement, so that it takes a fixed share of the time.
#[derive(Clone, Copy, Default)]
pub(crate) struct Pace(Option<(Instant, Duration)>);

impl Pace {
    /// Runs `measure` if `ratio` times its last cost has passed.
    pub fn one_part_in<T>(&mut self, ratio: u32, measure: impl FnOnce() -> T) -> Option<T> {
        if self.0.is_some_and(|(at, cost)| at.elapsed() < cost * ratio) {
            return None;
        }
        // Processor time, since on a busy machine most of the time that passes is waiting.
        let spent = || {
            let now = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
            Duration::try_from(now).unwrap_or_default()
        };
        let before = spent();
        let result = measure();
        self.0 = Some((Instant::now(), spent().saturating_sub(before)));
        Some(result)
    }
}

/// The host memory that a job started now could take.
pub(crate) fn room(tree: &Tree) -> oomless_diagnose::Bytes {
    let mut sampler = Sampler::new(tree.clone(), false);
    let used = sampler.sample(0.0, false).used;
    sampler.limits.memory() - used
}

/// The driver lists its cards here, which is quicker to ask than NVML.
pub(crate) fn gpu_count() -> Option<u64> {
    Some(std::fs::read_dir("/proc/driver/nvidia/gpus").ok()?.count() as u64)
}
