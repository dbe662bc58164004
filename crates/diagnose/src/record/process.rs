//! What the agent reports from inside a Python process.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::{Examples, Interpreter, Moment, Placed, Refusal, Rehearsed, Spills};
use crate::{Bytes, GpuPeaks, Location};

const RECENT_BATCHES: usize = 48;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Process {
    pub pid: u32,
    pub rank: Option<u32>,
    pub is_worker: bool,
    /// When it had imported torch, in seconds from the start of the job.
    pub started: f64,
    pub ended: Option<f64>,
    /// Why the agent kept out of this process.
    pub declined: Option<String>,
    /// Python, torch and the native extensions that were imported.
    pub versions: BTreeMap<String, String>,
    #[serde(skip)]
    pub interpreter: Option<Interpreter>,
    pub allocator_settings: Option<String>,
    /// Its anonymous memory once torch was imported.
    pub base: Option<Bytes>,
    pub steps: u64,
    pub optimizer: Option<Optimizer>,
    pub loaders: Vec<Loader>,
    pub batches: Batches,
    pub holders: Vec<Holder>,
    /// Where it last was as its memory rose to a new peak.
    pub climbing: Option<Place>,
    pub gpu: GpuPeaks,
    /// What its optimizers had on the card after the second step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<Moment>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub placed: Vec<Placed>,
    /// The last few.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub examples: Vec<Examples>,
    /// The last.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refusal: Option<Box<Refusal>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rehearsed: Option<Rehearsed>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spills: Option<Spills>,
}

impl Process {
    /// All that it quotes of the job's own text: lines of source, and variables' names.
    pub fn quotes(&mut self) -> Vec<&mut String> {
        let (mut all, mut holders) = (Vec::new(), Vec::from_iter(&mut self.holders));
        all.extend(self.loaders.iter_mut().map(|it| it.location.as_mut()));
        all.extend(self.placed.iter_mut().map(|it| it.location.as_mut()));
        all.push(self.climbing.as_mut().map(|place| &mut place.location));
        if let Some(rehearsed) = &mut self.rehearsed {
            let lines = rehearsed.devices.iter_mut().flat_map(|device| &mut device.lines);
            all.extend(lines.map(|it| it.location.as_mut()));
            all.extend(rehearsed.guesses.iter_mut().map(|it| it.location.as_mut()));
        }
        if let Some(refusal) = &mut self.refusal {
            all.extend(refusal.stack.iter_mut().map(|frame| Some(&mut frame.location)));
            holders.extend(&mut refusal.variables);
            all.extend(refusal.checkpoints.iter_mut().map(|it| it.location.as_mut()));
        }
        let mut quotes = Vec::new();
        for holder in holders {
            quotes.push(&mut holder.name);
            all.push(holder.location.as_mut());
        }
        quotes.extend(all.into_iter().filter_map(|location| location?.code.as_mut()));
        quotes
    }

    pub fn has_trained(&self) -> bool {
        self.optimizer.is_some() || self.steps > 0 || self.batches.count > 0
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Optimizer {
    pub name: String,
    /// The size of the parameters that it trains.
    pub weights: Bytes,
    pub on_host: bool,
    pub momentum: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Loader {
    pub dataset: String,
    pub batch_size: Option<u64>,
    pub workers: u64,
    pub prefetch: Option<u64>,
    pub pin_memory: bool,
    pub persistent: bool,
    pub location: Option<Location>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Batch {
    /// How many steps were complete when it arrived.
    pub step: u64,
    /// The shapes of its first few tensors.
    pub shapes: Vec<Vec<u64>>,
    pub tensors: u64,
    pub bytes: Bytes,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Batches {
    pub count: u64,
    /// Oldest first.
    pub recent: VecDeque<Batch>,
    /// The largest that is no longer recent.
    pub largest: Option<Batch>,
}

impl Batches {
    /// Adds copies of the last batch up to this count, spread over the steps up to `step`.
    pub fn repeat_to(&mut self, count: u64, step: u64) {
        let Some(last) = self.recent.back().cloned() else { return };
        let (known, steps) = (self.count, step.saturating_sub(last.step));
        for number in known.max(count.saturating_sub(RECENT_BATCHES as u64)) + 1..=count {
            let step = last.step + steps.saturating_mul(number - known) / (count - known + 1);
            self.push(number, Batch { step, ..last.clone() });
        }
    }

    /// Batches are numbered from 1. One that was taken for a copy is replaced.
    pub fn push(&mut self, number: u64, batch: Batch) {
        if number <= self.count {
            self.recent.pop_back();
        }
        self.count = number;
        self.recent.push_back(batch);
        if self.recent.len() > RECENT_BATCHES {
            let old = self.recent.pop_front().into_iter().chain(self.largest.take());
            self.largest = old.max_by_key(|batch| batch.bytes);
        }
    }
}

/// A variable that grew from one census to the next.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Holder {
    pub name: String,
    pub items: u64,
    /// An estimate from a few items, without what their autograd graphs or native code hold.
    pub bytes: Bytes,
    /// The same for what it holds on a GPU.
    pub gpu_bytes: Bytes,
    /// The type of its items.
    pub holds: String,
    /// Its tensors still have their autograd graph.
    pub graph: bool,
    /// Its tensors are in shared memory.
    pub shared: bool,
    /// It is a `functools` cache or a deque with a `maxlen`.
    pub cache: bool,
    /// The line that adds to it, and that line's function.
    pub location: Option<Location>,
    pub function: Option<String>,
    /// How many censuses found it larger, and when the last did.
    pub rises: u64,
    pub seconds: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub location: Location,
    #[serde(default)]
    pub seconds: f64,
}
