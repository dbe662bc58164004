//! The attempts before the one that the rest of the record is of.

use serde::{Deserialize, Serialize};

use super::Outline;
use crate::Finding;

const MOST_RESTARTS: usize = 256;
const MOST_PASSED_OVER: usize = 8;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Restarts {
    pub count: u32,
    /// Oldest first.
    pub latest: Vec<Restart>,
    /// The memory of the attempts that those deaths ended.
    pub outlines: Vec<Outline>,
    /// Why the last death was not followed by another attempt.
    pub refusal: Option<String>,
}

impl Restarts {
    pub fn push(&mut self, mut restart: Restart, outline: Outline) {
        restart.passed_over.truncate(MOST_PASSED_OVER);
        self.count += 1;
        self.latest.push(restart);
        self.latest.drain(..self.latest.len().saturating_sub(MOST_RESTARTS));
        self.outlines.push(outline);
        self.outlines.drain(..self.outlines.len().saturating_sub(MOST_RESTARTS));
        Outline::thin_all(&mut self.outlines);
    }
}

/// One death, and how the job was started again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Restart {
    /// Its samples are not kept, so the verdict that the restart rested on is.
    #[serde(flatten)]
    pub death: Death,
    /// `None` if there was none to resume from.
    pub checkpoint: Option<String>,
    #[serde(default)]
    pub passed_over: Vec<PassedOver>,
    pub remedy: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Death {
    pub exit_code: i32,
    /// Both of these count from the start of the attempt.
    pub steps: Option<u64>,
    pub seconds: f64,
    /// The attempt left a newer whole checkpoint than it found.
    #[serde(default)]
    pub saved: bool,
    pub finding: Finding,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PassedOver {
    pub path: String,
    pub why: String,
}
