//! Measures the job from outside: /proc, cgroups, /dev/shm and NVML.
//!
//! Processes end and cgroups vanish while they are read, so a file that cannot be read is unknown,
//! never an error.

mod gpu;
mod member;
mod sampler;
mod tree;

use std::time::{Duration, Instant};

use oomless_cgroup::{field, kib, read, read_number};

pub(crate) use gpu::ask_the_driver;
pub(crate) use member::Usage;
pub(crate) use sampler::Sampler;
pub(crate) use tree::{Stat, Tree};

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

/// The most threads that the kernel allows on the whole machine.
pub(crate) fn kernel_tasks() -> Option<u64> {
    let limits = ["/proc/sys/kernel/threads-max", "/proc/sys/kernel/pid_max"];
    limits.into_iter().filter_map(read_number).min()
}

/// The driver lists its cards here, which is quicker to ask than NVML.
pub(crate) fn gpu_count() -> Option<u64> {
    Some(std::fs::read_dir("/proc/driver/nvidia/gpus").ok()?.count() as u64)
}
