//! What is measured from outside the job.

use serde::{Deserialize, Serialize};

use crate::Bytes;

/// The tightest limits that the job runs under. `None` is no limit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Limits {
    /// The machine's RAM.
    pub machine: Bytes,
    /// The limit of the tightest cgroup, where that is below the machine's RAM.
    pub cgroup: Option<Bytes>,
    /// What the machine will promise, where overcommit is off.
    pub commit: Option<Bytes>,
    pub data: Option<Bytes>,
    pub address_space: Option<Bytes>,
    pub locked: Option<Bytes>,
    pub shm: Option<Bytes>,
    /// The tightest `pids.max`.
    pub tasks: Option<u64>,
    /// `ulimit -u`.
    pub user_tasks: Option<u64>,
    pub descriptors: Option<u64>,
    pub descriptors_hard: Option<u64>,
    pub mappings: Option<u64>,
}

impl Limits {
    pub fn memory(&self) -> Bytes {
        self.cgroup.unwrap_or(self.machine)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuSample {
    pub index: u32,
    pub capacity: Bytes,
    pub used: Bytes,
    /// What the job's processes hold. `None` where the driver's process ids are not ours.
    pub job: Option<Bytes>,
}

/// PyTorch's allocator on one card, at the end of a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Allocator {
    /// What live tensors hold between steps.
    pub floor: Bytes,
    /// The most that they have held, since the start or since the job reset that figure.
    pub peak: Bytes,
    /// The most that was reserved and lost between live tensors.
    pub slack: Bytes,
    /// What the allocator could have: the card, less the context and other processes.
    pub capacity: Bytes,
}

impl Allocator {
    /// What a step needs above the floor.
    pub fn step(&self) -> Bytes {
        self.peak + self.slack - self.floor
    }
}

/// One moment of the job. Counters count from its start.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sample {
    pub seconds: f64,
    pub steps: u64,
    pub batches: u64,
    pub processes: u64,
    /// The job's anonymous memory, with a page that processes share counted once.
    pub memory: Bytes,
    /// Shared memory and tmpfs files.
    pub shared: Bytes,
    /// The part of `memory` that DataLoader workers and other forks alone hold.
    pub forks: Bytes,
    /// The part of `forks` that began as the parent's pages.
    pub copied: Bytes,
    /// All that counts against the memory limit and cannot be dropped, the job's or not.
    pub used: Bytes,
    /// These four are those of the process that has the most.
    pub data: Bytes,
    pub address_space: Bytes,
    pub descriptors: u64,
    pub mappings: u64,
    pub threads: u64,
    /// All that counts against `pids.max`.
    pub tasks: u64,
    pub shm: Bytes,
    /// The percentage of the last ten seconds in which everything waited for memory.
    pub pressure: f64,
    /// Pages that the job had to read back from disk.
    pub major_faults: u64,
    /// `None` where the kernel does not count them.
    pub oom_kills: Option<u64>,
    pub refused_tasks: u64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<GpuSample>,
    /// That of the process whose card is fullest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allocator: Option<Allocator>,
}

impl Sample {
    /// All the host memory that the job holds.
    pub fn total(&self) -> Bytes {
        self.memory + self.shared
    }
}

/// The commonest kind among a process's descriptors, threads or mappings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tally {
    pub pid: u32,
    pub total: u64,
    pub kind: String,
    pub count: u64,
}
