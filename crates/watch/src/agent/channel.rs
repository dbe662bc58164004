//! Reads one process's channel. python/oomless/_agent/channel.py writes it, and gives the layout.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use oomless_diagnose::record::{
    Allocator, Batch, Examples, Holder, Interpreter, Loader, Moment, Optimizer, Place, Placed,
    Process, Refusal, Spills,
};
use oomless_diagnose::{Bytes, GpuPeaks, Location};
use serde::Deserialize;

use super::attachments::Attachments;
use super::readings::{Reading, Unrecorded};
use crate::probe::Usage;

const HEADER: u64 = 48;
/// The sizes of the rings of notes, batches and readings.
const RINGS: [u64; 3] = [64 << 10, 64 << 10, 128 << 10];
const CENSUSES_ASKED_AT: u64 = 8;
const MOST_LOADERS: usize = 8;
const MOST_HOLDERS: usize = 24;
const MOST_PLACED: usize = 24;
const MOST_EXAMPLES: usize = 4;
/// Each census makes the next wait this much longer, which bounds their cost over any run.
const CENSUS_BACKOFF: f64 = 0.03;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Note {
    Declined(String),
    Started {
        rank: Option<u32>,
        base: Bytes,
        allocator_settings: Option<String>,
    },
    Worker(()),
    Versions(BTreeMap<String, String>),
    Interpreter(Interpreter),
    Optimizer(Optimizer),
    Loader(Loader),
    Climbing(Location),
    Census {
        grown: Vec<Holder>,
        shrunk: Vec<String>,
    },
    Gpu(GpuPeaks),
    Model(Moment),
    Placed(Placed),
    Examples(Examples),
    Refusal(Box<Refusal>),
    Spills(Spills),
    /// The file beside the channel has a new report of the rehearsal.
    Attached(()),
    /// The allocator's snapshot of this number is there too.
    History(u32),
    Died {
        at: f64,
        traceback: String,
    },
}

pub(crate) struct Channel {
    file: File,
    path: PathBuf,
    /// How much of each ring has been read.
    read_to: [u64; 3],
    pub process: Process,
    pub allocator: Option<Allocator>,
    pub unrecorded: Unrecorded,
    /// It has news that should be recorded at once.
    pub has_news: bool,
    attachments: Attachments,
    censuses: u64,
    /// The time, the process's use and its GPU floor at the last census.
    last_census: (f64, Usage, Bytes),
}

impl Channel {
    pub fn open(pid: u32, path: PathBuf, started: f64) -> io::Result<Self> {
        Ok(Self {
            file: File::options().read(true).write(true).open(&path)?,
            attachments: Attachments::beside(&path),
            path,
            read_to: [0; 3],
            process: Process { pid, started, ..Process::default() },
            allocator: None,
            unrecorded: Unrecorded::default(),
            has_news: false,
            censuses: 0,
            last_census: Default::default(),
        })
    }

    /// Returns the time and the traceback, if the process died of an exception.
    pub fn read(&mut self, seconds: f64) -> Option<(f64, String)> {
        let mut header = [0; HEADER as usize];
        self.file.read_exact_at(&mut header, 0).ok()?;
        let counter = |index: usize| u64::from_ne_bytes(header.as_chunks().0[index]);
        self.process.steps = counter(0);
        for line in self.ring(1, counter(3)).split(|&byte| byte == b'\n') {
            if let Ok((number, batch)) = serde_json::from_slice::<(u64, Batch)>(line) {
                self.process.batches.repeat_to(number.saturating_sub(1), batch.step);
                self.process.batches.push(number, batch);
            }
        }
        self.process.batches.repeat_to(counter(4), counter(0));
        for line in self.ring(2, counter(5)).split(|&byte| byte == b'\n') {
            if let Ok(reading) = serde_json::from_slice::<Reading>(line) {
                self.allocator = reading.allocator().or(self.allocator);
                self.raise_peaks(GpuPeaks {
                    peak_allocated_bytes: reading.gpu.map(|gpu| gpu.counter),
                    peak_reserved_bytes: reading.gpu.map(|gpu| gpu.most_reserved),
                });
                self.unrecorded.add(reading, seconds);
            }
        }
        let notes = self.ring(0, counter(2));
        let notes =
            notes.split(|&byte| byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok());
        let death = notes.fold(None, |death, note| self.take(note, seconds).or(death));
        if std::mem::take(&mut self.attachments.has_news) {
            self.process.rehearsed = self.attachments.report();
        }
        death
    }

    /// The job may reset its own.
    fn raise_peaks(&mut self, seen: GpuPeaks) {
        let gpu = &mut self.process.gpu;
        gpu.peak_allocated_bytes = gpu.peak_allocated_bytes.max(seen.peak_allocated_bytes);
        gpu.peak_reserved_bytes = gpu.peak_reserved_bytes.max(seen.peak_reserved_bytes);
    }

    /// The unread part of a ring. If the writer has lapped us, it starts with a broken line.
    fn ring(&mut self, index: usize, written: u64) -> Vec<u8> {
        let size = RINGS[index];
        let from =
            std::mem::replace(&mut self.read_to[index], written).max(written.saturating_sub(size));
        let mut bytes = vec![0; written.saturating_sub(from) as usize];
        let start = HEADER + RINGS[..index].iter().sum::<u64>();
        let before_wrap = bytes.len().min((size - from % size) as usize);
        let (head, tail) = bytes.split_at_mut(before_wrap);
        self.file
            .read_exact_at(head, start + from % size)
            .and_then(|()| self.file.read_exact_at(tail, start))
            .ok();
        bytes
    }

    fn take(&mut self, note: Note, seconds: f64) -> Option<(f64, String)> {
        let process = &mut self.process;
        self.has_news |= match &note {
            Note::Gpu(_)
            | Note::Attached(())
            | Note::History(_)
            | Note::Spills(_)
            | Note::Examples(_) => false,
            Note::Climbing(location) => {
                process.climbing.as_ref().is_none_or(|place| place.location != *location)
            }
            _ => true,
        };
        match note {
            Note::Declined(why) => process.declined = Some(why),
            Note::Started { rank, base, allocator_settings } => {
                (process.rank, process.base) = (rank, Some(base));
                process.allocator_settings = allocator_settings;
            }
            Note::Worker(()) => process.is_worker = true,
            Note::Spills(spills) => process.spills = Some(spills),
            Note::Attached(()) => self.attachments.has_news = true,
            Note::History(number) => self.attachments.take_history(number),
            Note::Model(model) => process.model = Some(model),
            Note::Refusal(refusal) => {
                process.refusal = Some(Box::new(Refusal { seconds, ..*refusal }))
            }
            Note::Placed(new) => {
                let is_same = |old: &Placed| Placed { bytes: new.bytes, ..old.clone() } == new;
                process.placed.retain(|old| !is_same(old));
                process.placed.truncate(MOST_PLACED - 1);
                process.placed.push(new);
            }
            Note::Examples(examples) => {
                process.examples.drain(..process.examples.len().saturating_sub(MOST_EXAMPLES - 1));
                process.examples.push(examples);
            }
            Note::Versions(versions) => process.versions = versions,
            Note::Interpreter(interpreter) => process.interpreter = Some(interpreter),
            Note::Optimizer(optimizer) => {
                let both = process.optimizer.take().into_iter().chain([optimizer]);
                process.optimizer = both.max_by_key(|optimizer| optimizer.weights);
            }
            Note::Loader(loader) => {
                process.loaders.truncate(MOST_LOADERS - 1);
                process.loaders.push(loader);
            }
            Note::Climbing(location) => process.climbing = Some(Place { location, seconds }),
            Note::Census { grown, shrunk } => {
                let holders = &mut process.holders;
                holders.retain(|holder| !shrunk.contains(&holder.name));
                for holder in grown {
                    let known = holders.iter().position(|known| known.name == holder.name);
                    let rises = known.map_or(0, |index| holders.remove(index).rises) + 1;
                    holders.push(Holder { rises, seconds, ..holder });
                }
                holders.drain(..holders.len().saturating_sub(MOST_HOLDERS));
            }
            Note::Gpu(peaks) => self.raise_peaks(peaks),
            Note::Died { at, traceback } => {
                let prefix = process.rank.map_or(String::new(), |rank| format!("[rank{rank}]: "));
                return Some((
                    at,
                    traceback.lines().map(|line| format!("{prefix}{line}\n")).collect(),
                ));
            }
        }
        None
    }

    /// Asks the agent what is growing, if the process has grown since it was last asked.
    pub fn consider_census(&mut self, now: Usage, room: Bytes, seconds: f64) {
        let (at, before, floor_before) = &self.last_census;
        let Allocator { floor, peak, capacity, .. } = self.allocator.unwrap_or_default();
        let memory = (before.memory * 0.08).min(room * 0.15).max(Bytes::mib(16));
        let more = |now: u64, before: u64, least: u64| now >= before + least.max(before / 6);
        let grown = now.memory >= before.memory + memory
            || floor >= *floor_before + ((capacity - peak) * 0.04).max(Bytes::mib(8))
            || more(now.descriptors, before.descriptors, 12)
            || more(now.threads, before.threads, 12)
            || more(now.mappings, before.mappings, 1000);
        if grown && seconds - at >= self.censuses as f64 * CENSUS_BACKOFF {
            self.censuses += 1;
            self.last_census = (seconds, now, floor);
            self.file.write_all_at(&self.censuses.to_ne_bytes(), CENSUSES_ASKED_AT).ok();
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        fs::remove_file(&self.path).ok();
    }
}
