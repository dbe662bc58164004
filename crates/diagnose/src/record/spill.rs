//! What spilled into host memory under `--overflow`.

use serde::{Deserialize, Serialize};

use crate::Bytes;

/// The agent's account, from one process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Spills {
    /// How many steps used host memory.
    pub count: u64,
    /// The first and the last few of them.
    pub steps: Vec<Spill>,
    /// How long they all took, and how long a step that does not spill takes.
    pub seconds: f64,
    pub usual_seconds: Option<f64>,
    /// A request was refused because the spill had reached its limit.
    pub exhausted: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Spill {
    /// Counted from 1.
    pub step: u64,
    /// The most host memory that it held, and what it could not give back at its end.
    pub peak_bytes: Bytes,
    pub kept_bytes: Bytes,
    pub seconds: f64,
    /// The shapes of its largest batch.
    pub shapes: Vec<Vec<u64>>,
}
