//! What the agent reports to explain a GPU's death.

use serde::{Deserialize, Serialize};

use super::{Allocation, Holder, Moment};
use crate::{Bytes, Frame, Location};

/// A process as the allocator refused it a request. It may have caught the error and gone on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Refusal {
    pub seconds: f64,
    /// The card as the process numbers it, and its UUID.
    pub device: u32,
    pub card: String,
    /// How many steps and batches it had had.
    pub step: u64,
    pub batches: u64,
    pub requested: Bytes,
    /// The card's size, or the process's cap.
    pub capacity: Bytes,
    pub free: Bytes,
    pub allocated: Bytes,
    pub reserved: Bytes,
    /// Innermost first.
    pub stack: Vec<Frame>,
    /// Autograd was recording, and some weight needs a gradient.
    pub gradients_on: bool,
    pub batches_since_backward: u64,
    /// No backward pass has followed a batch of the dataset that gave the last one.
    pub is_untrained_data: bool,
    /// One has, and that batch came after the last backward pass.
    pub is_training_data: bool,

    // The rest is missing if there was no time for it.
    /// `eval` has been called on the model since the last step.
    pub in_eval_mode: bool,
    /// The weights, gradients and optimizer state on the card.
    pub model: Moment,
    /// The weights of all modules, wherever they are.
    pub all_weights: Bytes,
    /// The tallest two-dimensional weights: rows, columns, and how many have that shape.
    pub matrices: Vec<[u64; 3]>,
    /// The variables that hold most of the rest, or autograd graphs.
    pub variables: Vec<Holder>,
    /// The shapes of the tensors that variables hold on the card.
    pub shapes: Vec<Vec<u64>>,
    /// What `torch.load` put on the card, that is still there and is not the model.
    pub checkpoints: Vec<Allocation>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Put {
    /// CUDA started, with this as the current card.
    Context,
    Model,
    Checkpoint,
}

/// A line that put something on a card.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Placed {
    pub what: Put,
    /// The card as the process numbers it, its UUID, and how many the process sees.
    pub device: u32,
    pub card: String,
    pub visible: u32,
    /// The process is one of a distributed job's.
    pub is_rank: bool,
    /// For a checkpoint.
    #[serde(default)]
    pub bytes: Bytes,
    pub location: Option<Location>,
}

/// The examples in a batch that was the largest of its dataset so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Examples {
    pub dataset: String,
    pub shapes: Vec<Vec<u64>>,
    pub count: usize,
    /// The first few, as the dataset numbers them.
    pub indices: Vec<i64>,
    /// Those that are longer than any before, where the padding shows that.
    pub long: Vec<i64>,
}
