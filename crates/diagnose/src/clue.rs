//! One message in a job's output that bears on its death.

use serde::{Deserialize, Serialize};

use crate::{Bytes, Cause, Location};

/// How much a message says about the cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Weight {
    /// A kernel fault. It ruins the CUDA context, so later allocations fail too.
    Poison,
    /// Names what ran out.
    Direct,
    /// Usually has this cause.
    Hint,
    /// An ordinary exception or crash.
    Error,
    /// A worker is gone.
    Lost,
    /// What one process says when another has died.
    Echo,
    /// Says only that something failed, as a launcher does after any death.
    Launcher,
}

/// The part of training that a traceback was in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    Loading,
    Forward,
    Loss,
    Backward,
    Optimizer,
}

impl Phase {
    /// It reads on from what happened.
    pub fn when(self) -> &'static str {
        match self {
            Self::Loading => "while loading",
            Self::Forward => "in the forward pass",
            Self::Loss => "in the loss",
            Self::Backward => "in the backward pass",
            Self::Optimizer => "in the optimizer's update",
        }
    }
}

/// The figures in an out-of-memory message of PyTorch's GPU allocator.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuOom {
    pub device: Option<u32>,
    pub free: Option<Bytes>,
    pub allocated: Option<Bytes>,
    /// Reserved by PyTorch but not allocated.
    pub slack: Option<Bytes>,
    /// The cap from `set_per_process_memory_fraction`.
    pub allowed: Option<Bytes>,
    pub private_pools: Option<Bytes>,
    /// All that this process holds, in the allocator or not.
    pub this_process: Option<Bytes>,
    /// Listed by id. In a container the job itself is among them.
    pub processes: Vec<(u32, Bytes)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Clue {
    /// The name of the sign that matched.
    pub sign: String,
    pub cause: Cause,
    pub weight: Weight,
    /// The message, cut to a line or two.
    pub quote: String,
    /// Its position in the output.
    pub offset: u64,
    /// Training went on after it.
    pub survived: bool,
    /// It was printed as a warning or with word of a retry, or many steps followed it.
    pub handled: bool,
    pub rank: Option<u32>,
    pub location: Option<Location>,
    pub phase: Option<Phase>,
    /// It was raised in a DataLoader worker.
    #[serde(default)]
    pub in_worker: bool,
    /// The native package that it came from.
    pub package: Option<String>,
    pub requested: Option<Bytes>,
    pub capacity: Option<Bytes>,
    pub gpu: Option<GpuOom>,
    /// The batch size that the log printed before it.
    pub batch_size: Option<u64>,
}

impl Clue {
    /// What the allocator's message would have said, from its own figures.
    pub(crate) fn refusal(requested: Bytes, capacity: Bytes, gpu: GpuOom) -> Self {
        Self {
            sign: crate::log::GPU_ALLOCATOR.into(),
            cause: Cause::GpuCapacity,
            weight: Weight::Direct,
            quote: String::new(),
            offset: 0,
            survived: false,
            handled: false,
            rank: None,
            location: None,
            phase: None,
            in_worker: false,
            package: None,
            requested: Some(requested),
            capacity: Some(capacity),
            gpu: Some(gpu),
            batch_size: None,
        }
    }

    pub(crate) fn names_a_resource(&self) -> bool {
        matches!(self.weight, Weight::Direct | Weight::Hint)
    }
}
