//! The run record: what was measured, with no meaning attached.
//!
//! On disk it is one JSON event to a line. Each event adds a sample or replaces one part of the
//! record, so any whole lines at the start of a file are a record too.

mod checkup;
mod gpu;
mod process;
mod rehearsal;
mod restart;
mod sample;
mod spill;
mod timeline;

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read};

use serde::{Deserialize, Serialize};

pub use checkup::{
    Checkup, DecoderThreads, Driver, Ending, Gpu, Interpreter, Library, Machine, Package, Python,
    Stage, Trial,
};
pub use gpu::{Examples, Placed, Put, Refusal};
pub use process::{Batch, Batches, Holder, Loader, Optimizer, Place, Process};
pub use rehearsal::{
    Allocation, DeviceUse, Guess, GuessKind, Isolation, Moment, Rehearsal, Rehearsed, Unlimited,
};
pub use restart::{Death, PassedOver, Restart, Restarts};
pub use sample::{Allocator, GpuSample, Limits, Sample, Tally};
pub use spill::{Spill, Spills};
pub use timeline::{Outline, Pair, Point, Timeline};

use crate::{Clue, InputError};

pub const VERSION: u32 = 1;
const MAGIC: &[u8] = br#""oomless_record""#;
/// A record that was pasted may have a few lines before its header.
const HEADER_WITHIN: usize = 512;
/// Far above any event that oomless writes.
const LONGEST_LINE: u64 = 4 << 20;
const MOST_SAMPLES: usize = 4096;
/// The newest samples are never thinned: they show the death.
const RECENT_SAMPLES: usize = 1024;
/// Older samples are cut into this many stretches of time.
const STRETCHES: f64 = 512.0;
const MOST_PROCESSES: usize = 256;

/// The first line.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Header {
    /// The version of the format.
    pub oomless_record: u32,
    #[serde(default)]
    pub started: String,
    #[serde(default)]
    pub host: String,
    /// The program, its script and the names of its options. No other values.
    #[serde(default)]
    pub command: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct End {
    pub seconds: f64,
    /// As a shell gives it: 128 plus the number of a fatal signal.
    pub exit_code: i32,
    pub signal: Option<i32>,
    /// The job was asked to stop, by Ctrl-C, a signal such as SIGTERM, or its reader going away.
    pub interrupted: bool,
}

/// What the descriptors and threads of the process with the most of them are.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Inventory {
    pub descriptors: Option<Tally>,
    pub threads: Option<Tally>,
    pub mappings: Option<Tally>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    Limits(Limits),
    Sample(Sample),
    Process(Box<Process>),
    Timeline(Timeline),
    Inventory(Inventory),
    Output(Vec<Clue>),
    Crashes(Vec<Clue>),
    End(End),
    Rehearsal(Box<Rehearsal>),
    Restarts(Restarts),
    Checkup(Box<Checkup>),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    pub header: Header,
    pub limits: Limits,
    pub samples: Vec<Sample>,
    /// The processes that the agent reached, by id.
    pub processes: BTreeMap<u32, Process>,
    pub timelines: BTreeMap<u32, Timeline>,
    pub inventory: Inventory,
    /// Clues in what the job printed.
    pub output: Vec<Clue>,
    /// Clues in the uncaught exceptions and fatal signals that the agent saw.
    pub crashes: Vec<Clue>,
    /// `None` while the job runs, and when oomless itself was killed.
    pub end: Option<End>,
    pub rehearsal: Option<Rehearsal>,
    pub restarts: Restarts,
    /// The job's packages, if its death gave reason to check them.
    pub checkup: Option<Checkup>,
    /// Its writer still holds the file's lock. This is not stored.
    pub is_live: bool,
}

/// Whether input that begins so is a run record.
pub(crate) fn starts(head: &[u8]) -> bool {
    head.windows(MAGIC.len()).take(HEADER_WITHIN).any(|window| window == MAGIC)
}

impl Record {
    /// Lines that are cut off, damaged or of an unknown kind are passed over.
    pub fn read(reader: impl Read) -> Result<Self, InputError> {
        let mut reader = BufReader::new(reader);
        let mut line = Vec::new();
        let mut next_line = |line: &mut Vec<u8>| {
            line.clear();
            reader.by_ref().take(LONGEST_LINE).read_until(b'\n', line)
        };
        while next_line(&mut line)? > 0 && !starts(&line) {}
        let header: Header =
            serde_json::from_slice(&line).map_err(|_| InputError::DamagedRecord)?;
        if header.oomless_record > VERSION {
            return Err(InputError::NewerRecord(header.oomless_record));
        }
        let mut record = Self { header, ..Self::default() };
        while next_line(&mut line)? > 0 {
            if let Ok(event) = serde_json::from_slice(&line) {
                record.apply(event);
            }
        }
        Ok(record)
    }

    /// However many events it is given, the record stays within a fixed size.
    pub fn apply(&mut self, event: Event) {
        match event {
            Event::Limits(limits) => self.limits = limits,
            Event::Sample(sample) => {
                self.samples.push(sample);
                if self.samples.len() > MOST_SAMPLES {
                    self.thin();
                }
            }
            Event::Process(process) => {
                self.processes.insert(process.pid, *process);
                if self.processes.len() > MOST_PROCESSES {
                    self.forget_a_process();
                }
            }
            Event::Timeline(new) => self.extend_timeline(new),
            Event::Inventory(inventory) => self.inventory = inventory,
            Event::Output(clues) => self.output = clues,
            Event::Crashes(clues) => self.crashes = clues,
            Event::End(end) => self.end = Some(end),
            Event::Rehearsal(rehearsal) => self.rehearsal = Some(*rehearsal),
            Event::Restarts(restarts) => self.restarts = restarts,
            Event::Checkup(checkup) => self.checkup = Some(*checkup),
        }
    }

    /// The fewest events that give this record again.
    pub fn events(&self) -> impl Iterator<Item = Event> + '_ {
        let processes =
            self.processes.values().map(|process| Event::Process(Box::new(process.clone())));
        let restarts = Some(self.restarts.clone()).filter(|all| *all != Restarts::default());
        std::iter::once(Event::Limits(self.limits.clone()))
            .chain(restarts.map(Event::Restarts))
            .chain(processes)
            .chain(self.timelines.values().cloned().map(Event::Timeline))
            .chain(self.samples.iter().cloned().map(Event::Sample))
            .chain([
                Event::Inventory(self.inventory.clone()),
                Event::Output(self.output.clone()),
                Event::Crashes(self.crashes.clone()),
            ])
            .chain(self.end.clone().map(Event::End))
            .chain(self.rehearsal.clone().map(Box::new).map(Event::Rehearsal))
            .chain(self.checkup.clone().map(Box::new).map(Event::Checkup))
    }

    /// Where a script ran one training after another: the part from the start of the last.
    pub(crate) fn last_training(&self) -> Option<Self> {
        let trainers = || self.processes.values().filter(|process| process.has_trained());
        let running_at = |time: f64| {
            trainers()
                .any(|other| other.started < time && other.ended.is_none_or(|ended| ended > time))
        };
        let firsts = trainers().map(|process| process.started).filter(|&time| !running_at(time));
        let start = firsts
            .reduce(f64::max)
            .filter(|&start| trainers().any(|earlier| earlier.started < start))?;
        let mut last = self.clone();
        last.samples.retain(|sample| sample.seconds > start);
        last.processes.retain(|_, process| process.ended.is_none_or(|ended| ended > start));
        last.timelines.retain(|pid, _| last.processes.contains_key(pid));
        // Until the new one trains, samples repeat the count of the one before.
        let stale = self
            .samples
            .iter()
            .rfind(|sample| sample.seconds <= start)
            .map(|sample| (sample.steps, sample.batches));
        for sample in last
            .samples
            .iter_mut()
            .take_while(|sample| Some((sample.steps, sample.batches)) == stale)
        {
            (sample.steps, sample.batches) = (0, 0);
        }
        Some(last)
    }

    /// Keeps the lowest and highest memory of each stretch, so that floors and spikes survive.
    fn thin(&mut self) {
        let recent = self.samples.split_off(self.samples.len() - RECENT_SAMPLES);
        let old = std::mem::take(&mut self.samples);
        let span = old.iter().map(|sample| sample.seconds).fold(f64::MIN_POSITIVE, f64::max);
        let mut stretches: BTreeMap<u64, (usize, usize)> = BTreeMap::new();
        for (index, sample) in old.iter().enumerate() {
            let stretch = (sample.seconds / span * STRETCHES) as u64;
            let (low, high) = stretches.entry(stretch).or_insert((index, index));
            if sample.total() < old[*low].total() {
                *low = index;
            }
            if sample.total() > old[*high].total() {
                *high = index;
            }
        }
        let mut kept: Vec<_> = stretches.into_values().flat_map(<[usize; 2]>::from).collect();
        kept.sort_unstable();
        kept.dedup();
        self.samples = kept.into_iter().map(|index| old[index].clone()).chain(recent).collect();
    }

    fn forget_a_process(&mut self) {
        let worth = |process: &Process| {
            (process.ended.is_none(), process.steps > 0, process.ended.unwrap_or_default() as u64)
        };
        if let Some(pid) =
            self.processes.values().min_by_key(|process| worth(process)).map(|process| process.pid)
        {
            self.processes.remove(&pid);
            self.timelines.remove(&pid);
        }
    }
}
