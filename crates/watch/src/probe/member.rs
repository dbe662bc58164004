//! One process of the job, from one sample to the next.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};

use oomless_diagnose::Bytes;
use oomless_diagnose::record::Tally;

use super::{Pace, Stat, kib, read};

/// Enough to tell what most of them are.
const MOST_TALLIED: usize = 2048;

/// What one process holds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    /// Anonymous, swapped and shared pages, whoever else maps them.
    pub memory: Bytes,
    /// For a fork, the pages that it no longer shares with its parent. Otherwise all of them.
    pub own: Bytes,
    pub descriptors: u64,
    pub threads: u64,
    pub mappings: u64,
}

/// How a process's anonymous pages were shared when they were last walked.
#[derive(Clone, Copy, Default)]
struct Sharing {
    anonymous: Bytes,
    proportional: Bytes,
    private: Bytes,
}

#[derive(Default)]
pub(super) struct Member {
    pub stat: Stat,
    /// Resident or swapped.
    pub anonymous: Bytes,
    pub shared: Bytes,
    pub data: Bytes,
    pub descriptors: u64,
    pub mappings: u64,
    /// For a fork that has not called exec: how much it began with.
    pub inherited: Option<Bytes>,
    sharing: Option<Sharing>,
    mappings_pace: Pace,
    /// The most address space at any count of mappings, and whether the last count was well up.
    mappings_seen: (u64, bool),
}

impl Member {
    /// `parent` is its parent's stack and anonymous memory.
    pub fn update(&mut self, stat: Stat, parent: Option<(u64, Bytes)>, urgent: bool) {
        let (pid, is_new) = (stat.pid, self.stat.pid == 0);
        // A process that is exiting has no address space, and its last figures are the true ones.
        if stat.sizes != self.stat.sizes
            && stat.sizes.0 > 0
            && let Some(status) = read(format!("/proc/{pid}/status"))
        {
            let anonymous = if status.contains("RssAnon:") { "RssAnon" } else { "VmRSS" };
            self.anonymous = kib(&status, anonymous) + kib(&status, "VmSwap");
            self.shared = kib(&status, "RssShmem");
            self.data = kib(&status, "VmData");
        }
        if is_new && let Some((_, held)) = parent.filter(|(stack, _)| *stack == stat.stack_start) {
            let anonymous = held.min(self.anonymous);
            self.inherited = Some(anonymous);
            self.sharing = Some(Sharing { anonymous, ..Sharing::default() });
        } else if stat.stack_start != self.stat.stack_start && stat.stack_start != 0 {
            (self.inherited, self.sharing) = (None, None);
        }
        self.descriptors = count_descriptors(pid);

        self.count_mappings(&stat, urgent);
        self.stat = stat;
    }

    /// A count costs a millisecond or more, and mappings can only pile up as address space does.
    fn count_mappings(&mut self, stat: &Stat, urgent: bool) {
        let ((highest, rising), address_space) = (self.mappings_seen, stat.sizes.0);
        let ratio = match address_space > highest {
            _ if urgent => 0,
            true if rising => 8,
            true => 400,
            false => 10_000,
        };
        let count = || mappings(stat.pid).count() as u64;
        if let Some(count @ 1..) = self.mappings_pace.one_part_in(ratio, count) {
            self.mappings_seen =
                (highest.max(address_space), count > 2000 && count > self.mappings + 100);
            self.mappings = count;
        }
    }

    /// Walks its pages. That costs about 5 ms for each GiB.
    pub fn measure_sharing(&mut self) {
        let Some(rollup) = read(format!("/proc/{}/smaps_rollup", self.stat.pid)) else { return };
        let (anonymous, swapped) = (kib(&rollup, "Anonymous"), kib(&rollup, "SwapPss"));
        let proportional = match rollup.contains("Pss_Anon:") {
            true => kib(&rollup, "Pss_Anon"),
            false => kib(&rollup, "Pss").min(anonymous),
        };
        self.sharing = Some(Sharing {
            anonymous: anonymous + kib(&rollup, "Swap"),
            proportional: proportional + swapped,
            private: (kib(&rollup, "Private_Dirty") - kib(&rollup, "Pss_Shmem")).min(proportional),
        });
    }

    pub fn forget_sharing(&mut self) {
        self.sharing = None;
    }

    /// What it gained since its pages were walked is its own.
    fn since_walk(&self, part: fn(&Sharing) -> Bytes) -> Bytes {
        self.sharing
            .map_or(self.anonymous, |sharing| part(&sharing) + self.anonymous - sharing.anonymous)
    }

    /// Its share of the job's anonymous memory.
    pub fn proportional(&self) -> Bytes {
        self.since_walk(|sharing| sharing.proportional)
    }

    pub fn private(&self) -> Bytes {
        self.since_walk(|sharing| sharing.private)
    }

    /// The private pages that it did not gain: it had them from its parent, and wrote to them.
    pub fn copied(&self) -> Bytes {
        self.inherited.map_or(Bytes(0), |inherited| self.private() - (self.anonymous - inherited))
    }

    pub fn usage(&self) -> Usage {
        let Self { descriptors, mappings, .. } = *self;
        let memory = self.anonymous + self.shared;
        Usage {
            memory,
            own: if self.inherited.is_some() { self.private() } else { memory },
            descriptors,
            threads: self.stat.threads,
            mappings,
        }
    }

    pub fn tally_descriptors(&self) -> Option<Tally> {
        let targets = self.entries("fd").filter_map(|entry| fs::read_link(entry.path()).ok());
        self.tally(targets.map(|target| kind_of_file(&target.to_string_lossy())))
    }

    pub fn tally_threads(&self) -> Option<Tally> {
        let names = self.entries("task").filter_map(|entry| read(entry.path().join("comm")));
        self.tally(names.map(|name| {
            name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '\n').to_owned()
        }))
    }

    pub fn tally_mappings(&self) -> Option<Tally> {
        self.tally(mappings(self.stat.pid).map(|line| {
            let line = String::from_utf8_lossy(&line).into_owned();
            line.find('/').map_or("anonymous".into(), |at| kind_of_file(&line[at..]))
        }))
    }

    fn entries(&self, folder: &str) -> impl Iterator<Item = fs::DirEntry> + use<> {
        fs::read_dir(format!("/proc/{}/{folder}", self.stat.pid))
            .into_iter()
            .flatten()
            .flatten()
            .take(MOST_TALLIED)
    }

    fn tally(&self, kinds: impl Iterator<Item = String>) -> Option<Tally> {
        let mut counts = BTreeMap::<String, u64>::new();
        for kind in kinds {
            *counts.entry(kind).or_default() += 1;
        }
        let total = counts.values().sum();
        let (kind, count) = counts.into_iter().max_by_key(|(_, count)| *count)?;
        Some(Tally { pid: self.stat.pid, total, kind, count })
    }
}

fn count_descriptors(pid: u32) -> u64 {
    let folder = format!("/proc/{pid}/fd");
    // Since Linux 6.2 the folder's size is the count.
    match fs::metadata(&folder).map_or(0, |metadata| metadata.len()) {
        0 => fs::read_dir(folder).map_or(0, |entries| entries.count() as u64),
        count => count,
    }
}

fn mappings(pid: u32) -> impl Iterator<Item = Vec<u8>> {
    let file = File::open(format!("/proc/{pid}/maps")).ok();
    file.into_iter().flat_map(|file| BufReader::new(file).split(b'\n').map_while(Result::ok))
}

fn kind_of_file(target: &str) -> String {
    match target.rsplit_once('/') {
        Some(("/dev/shm", name)) if name.starts_with("torch_") => "tensors in /dev/shm".into(),
        Some(("/dev", name)) if name.starts_with("zero") => "anonymous and shared".into(),
        Some((folder, _)) => format!("files in {folder}/"),
        None => format!("{}s", target.split(":[").next().unwrap_or(target)),
    }
}
