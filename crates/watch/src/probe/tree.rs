//! Finds the job's processes: everything descended from us.

use std::collections::{BTreeMap, BTreeSet};
use std::{fs, process};

use nix::errno::Errno;
use nix::sys::wait::{Id, WaitPidFlag, waitid};

use super::read;

const PF_EXITING: u64 = 0x4;

/// The fields of /proc/PID/stat that we use.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Stat {
    pub pid: u32,
    pub name: String,
    pub parent: u32,
    pub is_exiting: bool,
    pub has_ended: bool,
    /// It is on a core, or waits for one or for a disk.
    pub is_at_work: bool,
    pub major_faults: u64,
    /// Processor time.
    pub ticks: u64,
    pub threads: u64,
    /// Address space and resident pages. While they stay the same, so does all of `status`.
    pub sizes: (u64, u64),
    /// A fork that has not called exec has its parent's.
    pub stack_start: u64,
}

impl Stat {
    pub(super) fn read(pid: u32) -> Option<Self> {
        Self::parse(pid, &read(format!("/proc/{pid}/stat"))?)
    }

    /// Fields are numbered as in proc_pid_stat(5).
    fn parse(pid: u32, text: &str) -> Option<Self> {
        let (name, rest) = text.split_once('(')?.1.rsplit_once(')')?;
        let fields: Vec<_> = rest.split_ascii_whitespace().collect();
        let number = |field: usize| fields.get(field - 3)?.parse::<u64>().ok();
        let threads = number(20)?;
        Some(Self {
            pid,
            name: name.to_owned(),
            parent: number(4)? as u32,
            is_exiting: number(9)? & PF_EXITING != 0,
            is_at_work: matches!(fields[0], "R" | "D"),
            has_ended: matches!(fields[0], "Z" | "X") && threads <= 1,
            major_faults: number(12)?,
            ticks: number(14)? + number(15)?,
            threads,
            sizes: (number(23)?, number(24)?),
            stack_start: number(28)?,
        })
    }

    /// torch gives its DataLoader workers this name.
    pub fn is_worker(&self) -> bool {
        self.name == "pt_data_worker"
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Tree {
    /// Whether each process on the machine is the job's. That never changes, since we adopt orphans.
    known: BTreeMap<u32, bool>,
    /// The newest process id on the machine when /proc was last listed.
    newest: Option<String>,
}

impl Tree {
    /// Call this before any child is started.
    pub fn new() -> Self {
        let mut tree = Self::default();
        // After `tee log & exec oomless`, we have children that are not the job's.
        let any = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        if waitid(Id::All, any) != Err(Errno::ECHILD) {
            tree.list();
            tree.known.values_mut().for_each(|ours| *ours = false);
        }
        tree
    }

    pub fn leave_out(&mut self, pid: u32) {
        self.known.insert(pid, false);
    }

    /// The job's living processes.
    pub fn members(&mut self) -> Vec<Stat> {
        let load = read("/proc/loadavg").unwrap_or_default();
        // Sandboxes give a constant 0 here.
        let newest =
            load.split_ascii_whitespace().nth(4).filter(|&pid| pid != "0").map(str::to_owned);
        if newest.is_none() || newest != self.newest {
            self.newest = newest;
            self.list();
        }
        let ours = self.known.iter().filter(|(_, ours)| **ours);
        ours.filter_map(|(&pid, _)| Stat::read(pid)).filter(|stat| !stat.has_ended).collect()
    }

    fn list(&mut self) {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids: BTreeSet<u32> =
            entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        self.known.retain(|pid, _| pids.contains(pid));
        for pid in pids {
            self.is_ours(pid);
        }
    }

    /// `None` if it or an ancestor ended while we looked. The next listing decides.
    fn is_ours(&mut self, pid: u32) -> Option<bool> {
        if let Some(&known) = self.known.get(&pid) {
            return Some(known);
        }
        let Some(stat) = Stat::read(pid) else {
            self.newest = None;
            return None;
        };
        let ours = match stat.parent {
            0 => false,
            parent if parent == process::id() => true,
            parent => self.is_ours(parent)?,
        };
        self.known.insert(pid, ours);
        Some(ours)
    }
}

#[cfg(test)]
mod tests {
    use super::Stat;

    #[test]
    fn a_name_with_brackets_and_spaces_does_not_shift_the_fields() {
        let text = "7 (a) R (b) S 3 7 7 0 -1 4194304 90 0 5 0 11 2 0 0 20 0 4 0 100 8192 2 18446744073709551615 1 1 999 0";
        let stat = Stat::parse(7, text).unwrap();
        assert_eq!((stat.name.as_str(), stat.parent, stat.major_faults), ("a) R (b", 3, 5));
        assert_eq!(
            (stat.ticks, stat.threads, stat.sizes, stat.stack_start),
            (13, 4, (8192, 2), 999)
        );
    }
}
