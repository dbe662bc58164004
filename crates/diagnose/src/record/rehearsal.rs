//! What a rehearsal adds to a run record.

use serde::{Deserialize, Serialize};

use super::Process;
use crate::{Bytes, Card, Location};

/// The supervisor's part. It is written once, at the end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rehearsal {
    pub card: Card,
    pub gpus: u32,
    /// The CUDA calls that the null GPU could not answer.
    pub unanswered: Vec<String>,
    pub isolation: Isolation,
    /// If the job ran out of GPU memory: the same job again, on a card that never fills.
    pub unlimited: Option<Unlimited>,
}

/// What the sandbox kept the job from doing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Isolation {
    /// There was no scratch layer, so writes failed instead of being thrown away.
    pub writes_denied: bool,
    /// Files that it wrote or deleted, or was denied. Caches and temporary files do not count.
    pub discarded_files: u64,
    /// A few of them, those in the current folder first.
    pub some_discarded: Vec<String>,
    /// It tried to reach another machine, or a server on this one that is not its own.
    pub wanted_network: bool,
    /// The profiles that it saved and that were let out.
    pub kept_profiles: Vec<String>,
    /// Why each of the others was not.
    pub lost_profiles: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Unlimited {
    /// It got as far as it was asked to, with every call answered.
    pub ended_well: bool,
    pub processes: Vec<Process>,
}

/// The agent's part, from one process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rehearsed {
    /// What its torch has kernels for, such as `sm_80` and `compute_90`.
    pub architectures: Vec<String>,
    /// An error in the agent itself.
    pub broken: Option<String>,
    /// The agent ended it. Otherwise it ran to its own end.
    pub stopped: bool,
    pub shapes_varied: bool,
    pub epoch_finished: bool,
    pub evaluated: bool,
    /// One of several optimizers has not yet taken two steps.
    pub awaits_an_optimizer: bool,
    /// The weights that an optimizer has, and has had no gradient for.
    pub idle_weights: Bytes,
    /// It ran `oomless.profile`, whose steps are in none of these figures.
    pub profiled: bool,
    pub compiled: bool,
    pub half_precision: bool,
    pub recomputes: bool,
    pub sharded: bool,
    pub undrawn_weights: bool,
    pub devices: Vec<DeviceUse>,
    pub guesses: Vec<Guess>,
}

/// One process's use of one card.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DeviceUse {
    pub index: u32,
    /// The peaks of PyTorch's allocator.
    pub allocated: Bytes,
    pub reserved: Bytes,
    /// How often it had to empty its cache, and how often that was not enough.
    pub retries: u64,
    pub refusals: u64,
    /// What the null GPU set aside.
    pub context: Bytes,
    pub libraries: Bytes,
    pub nccl: Bytes,
    /// It took workspaces whose sizes are the null GPU's estimates.
    pub estimated: bool,
    /// The most that all processes together held of the card.
    pub card_peak: Bytes,
    /// What was allocated after each of the last steps.
    pub floors: Vec<Bytes>,
    /// The fullest moment of the training passes, of the optimizer's update and of inference.
    pub passes: Moment,
    pub update: Moment,
    pub inference: Moment,
    /// The largest single tensor among the activations of the training passes.
    pub largest_activation: Bytes,
    /// The largest holders at the fullest of the three.
    pub lines: Vec<Allocation>,
}

/// What was allocated at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Moment {
    pub weights: Bytes,
    /// FSDP's whole copies of the layers in use.
    pub gathered_weights: Bytes,
    pub gradients: Bytes,
    /// DDP's and FSDP's buffers for reducing gradients.
    pub buckets: Bytes,
    pub optimizer: Bytes,
    /// The optimizer's temporaries.
    pub update: Bytes,
    /// Everything else.
    pub activations: Bytes,
}

impl Moment {
    /// `kind` is as in `Allocation`.
    pub(crate) fn add(&mut self, kind: &str, bytes: Bytes) {
        let part = match kind {
            "weights" => &mut self.weights,
            "gathered_weights" => &mut self.gathered_weights,
            "gradients" => &mut self.gradients,
            "buckets" => &mut self.buckets,
            "optimizer" => &mut self.optimizer,
            "update" => &mut self.update,
            _ => &mut self.activations,
        };
        *part = *part + bytes;
    }

    pub fn total(&self) -> Bytes {
        let Self { weights, gathered_weights, gradients, buckets, optimizer, update, activations } =
            *self;
        weights + gathered_weights + gradients + buckets + optimizer + update + activations
    }
}

/// The tensors of one kind that one line allocated.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Allocation {
    /// The name of a field of `Moment`, "flex_attention", "checkpoint", "variable", "earlier" (than
    /// the history) or "unknown".
    pub kind: String,
    /// Who holds it, where it was found from the job's variables and not from the line that made it.
    pub name: Option<String>,
    pub bytes: Bytes,
    pub tensors: u64,
    /// With no name, `None` is the backward pass, which runs no Python.
    pub location: Option<Location>,
}

impl Allocation {
    /// Its kind, in the words of the report.
    pub fn what(&self) -> &str {
        match self.kind.as_str() {
            "gathered_weights" => "weights",
            "buckets" => "gradients",
            "update" => "optimizer",
            "flex_attention" => "activations",
            other => other,
        }
    }

    /// What to show in place of a line.
    pub fn source(&self) -> &str {
        match (&self.name, self.kind.as_str()) {
            (Some(name), _) => name,
            (None, "unknown") => "no stack was recorded",
            (None, "earlier") => "allocated before recording began",
            _ => "the backward pass",
        }
    }
}

/// A value that the script needed and that could not be known.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Guess {
    pub kind: GuessKind,
    pub taken_as: String,
    pub location: Option<Location>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GuessKind {
    /// A size with no upper bound.
    Unbounded,
    /// How many elements a mask selects.
    Selection,
    /// Which elements a mask selects, where their number is known.
    Placed,
    /// How many different values there are.
    Distinct,
    /// Native code copied from the device by itself.
    Raw,
    /// A value that was read on the host.
    Read,
    /// A test for NaN or infinity.
    Finite,
}
