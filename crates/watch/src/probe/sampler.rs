//! Takes one sample of the whole job.

use std::collections::BTreeMap;
use std::process;

use oomless_cgroup::Cgroups;
use oomless_diagnose::Bytes;
use oomless_diagnose::record::{Inventory, Limits, Sample, Tally};

use super::gpu::Gpus;
use super::member::{Member, Usage};
use super::{Pace, Stat, Tree, field, kib, read, read_number};

/// After the lead process ends, its limits stand this long: they are the ones that it died under.
const LEAD_SECONDS: f64 = 45.0;
const FEWEST_TALLIED: u64 = 24;

/// Turns a kernel counter into a count since the job began.
#[derive(Default)]
struct Since {
    last: Option<u64>,
    total: u64,
}

impl Since {
    fn update(&mut self, now: Option<u64>) -> u64 {
        if let Some(now) = now {
            self.total += now.saturating_sub(self.last.replace(now).unwrap_or(now));
        }
        self.total
    }
}

/// The process whose limits are recorded: the largest, since a wrapper may have set them for it.
#[derive(Default)]
struct Lead {
    pid: u32,
    peak: Bytes,
    seen: f64,
    /// The text of its /proc/PID/cgroup.
    membership: String,
}

pub(crate) struct Sampler {
    tree: Tree,
    members: BTreeMap<u32, Member>,
    lead: Lead,
    cgroups: Cgroups,
    /// Our own cgroups. Those that the job makes for itself may be gone before they are read.
    home: Cgroups,
    gpus: Gpus,
    pub limits: Limits,
    pub inventory: Inventory,
    kills: Since,
    machine_kills: Since,
    refused_tasks: Since,
    major_faults: u64,
    /// The least shared memory that there has been, which is not the job's.
    others_shared: Option<Bytes>,
    /// What was in use and not the job's, when the job's pages were last walked.
    others_at_walk: Bytes,
    walk_pace: Pace,
    limits_pace: Pace,
    cgroups_pace: Pace,
    last: Sample,
}

impl Sampler {
    /// Call this before the job starts: counters count from here.
    pub fn new(tree: Tree, uses_real_gpus: bool) -> Self {
        let meminfo = read("/proc/meminfo").unwrap_or_default();
        let strict = read_number("/proc/sys/vm/overcommit_memory") == Some(2);
        let mut sampler = Self {
            tree,
            members: BTreeMap::new(),
            lead: Lead { pid: process::id(), ..Lead::default() },
            cgroups: Cgroups::default(),
            home: Cgroups::default(),
            gpus: if uses_real_gpus { Gpus::start() } else { Gpus::default() },
            limits: Limits {
                machine: kib(&meminfo, "MemTotal"),
                commit: strict.then(|| kib(&meminfo, "CommitLimit")),
                mappings: read_number("/proc/sys/vm/max_map_count"),
                ..Limits::default()
            },
            inventory: Inventory::default(),
            kills: Since::default(),
            machine_kills: Since::default(),
            refused_tasks: Since::default(),
            major_faults: 0,
            others_shared: None,
            others_at_walk: Bytes(0),
            walk_pace: Pace::default(),
            limits_pace: Pace::default(),
            cgroups_pace: Pace::default(),
            last: Sample::default(),
        };
        sampler.read_limits(true);
        sampler.home = sampler.cgroups.clone();
        sampler.machine_kills.update(machine_kills());
        sampler.read_surroundings(&mut Sample::default());
        sampler
    }

    pub fn usage(&self, pid: u32) -> Option<Usage> {
        self.members.get(&pid).map(Member::usage)
    }

    /// `urgent` spares no cost, for when the job may be about to end.
    pub fn sample(&mut self, seconds: f64, urgent: bool) -> Sample {
        let lost_a_fork = self.read_members(urgent);
        let changed = self.choose_lead(seconds);
        self.read_limits(changed || urgent);
        let mut sample = Sample { seconds, major_faults: self.major_faults, ..Sample::default() };
        self.read_surroundings(&mut sample);
        self.walk_pages_if_due(sample.used - sample.shared, lost_a_fork);
        self.take_inventory();

        sample.processes = self.members.len() as u64;
        for member in self.members.values() {
            sample.memory = sample.memory + member.proportional();
            if member.inherited.is_some() || member.stat.is_worker() {
                sample.forks = sample.forks + member.private();
                sample.copied = sample.copied + member.copied();
            }
            sample.shared = sample.shared.max(member.shared);
            sample.data = sample.data.max(member.data);
            sample.address_space = sample.address_space.max(Bytes(member.stat.sizes.0));
            sample.descriptors = sample.descriptors.max(member.descriptors);
            sample.mappings = sample.mappings.max(member.mappings);
            sample.threads += member.stat.threads;
        }
        // A fork that began after the last walk has a share of the pages, and none is counted for it.
        let largest = self.members.values().map(|member| member.anonymous).max();
        sample.memory = sample.memory.max(largest.unwrap_or_default());
        sample.gpus = self.gpus.sample(|pid| self.members.contains_key(&pid));
        self.last = sample.clone();
        sample
    }

    /// Returns whether a fork has ended.
    fn read_members(&mut self, urgent: bool) -> bool {
        let mut before = std::mem::take(&mut self.members);
        for stat in self.tree.members() {
            let mut member = before.remove(&stat.pid).unwrap_or_default();
            let parent = self.members.get(&stat.parent).or(before.get(&stat.parent));
            self.major_faults += stat.major_faults.saturating_sub(member.stat.major_faults);
            member.update(
                stat,
                parent.map(|parent| (parent.stat.stack_start, parent.anonymous)),
                urgent,
            );
            self.members.insert(member.stat.pid, member);
        }
        before.values().any(|member| member.inherited.is_some())
    }

    /// Only forks share anonymous pages, and only a walk shows how many they have copied.
    fn walk_pages_if_due(&mut self, used: Bytes, lost_a_fork: bool) {
        let members = &mut self.members;
        if members.values().all(|member| member.inherited.is_none()) {
            return members.values_mut().for_each(Member::forget_sharing);
        }
        let others = |members: &BTreeMap<u32, Member>| {
            used - members.values().map(Member::proportional).sum()
        };
        // Copying shows as memory in use that no process's size accounts for.
        let drift = others(members).0.abs_diff(self.others_at_walk.0);
        let unaccounted =
            lost_a_fork || Bytes(drift) > (self.last.memory * 0.02).max(Bytes::mib(16));
        let ratio = match unaccounted {
            true if used.of(self.limits.memory()) > 0.5 => 10,
            true => 1000,
            false => 10_000,
        };
        if self
            .walk_pace
            .one_part_in(ratio, || members.values_mut().for_each(Member::measure_sharing))
            .is_some()
        {
            self.others_at_walk = others(members);
        }
    }

    /// Returns whether the lead changed.
    fn choose_lead(&mut self, seconds: f64) -> bool {
        let lead = &mut self.lead;
        let current = self.members.get(&lead.pid);
        if let Some(member) = current {
            (lead.peak, lead.seen) = (lead.peak.max(member.anonymous), seconds);
        }
        let Some(largest) = self.members.values().max_by_key(|member| member.anonymous) else {
            return false;
        };
        let outgrown = match current {
            Some(member) => largest.anonymous > member.anonymous * 1.25,
            None => largest.anonymous >= lead.peak || seconds - lead.seen > LEAD_SECONDS,
        };
        if outgrown {
            (lead.pid, lead.peak, lead.seen) = (largest.stat.pid, largest.anonymous, seconds);
        }
        outgrown
    }

    fn read_limits(&mut self, now: bool) {
        let pid = self.lead.pid;
        let texts =
            || Some((read(format!("/proc/{pid}/limits"))?, read(format!("/proc/{pid}/cgroup"))?));
        let Some((rlimits, membership)) =
            self.limits_pace.one_part_in(if now { 0 } else { 2000 }, texts).flatten()
        else {
            return;
        };
        // An exiting process claims to be in the root cgroup. It is asked afterwards, since it
        // may have begun to exit at any moment.
        if rlimits.is_empty() || Stat::read(pid).is_none_or(|stat| stat.is_exiting) {
            return;
        }
        let limits = &mut self.limits;
        limits.data = field(&rlimits, "Max data size").map(Bytes);
        limits.address_space = field(&rlimits, "Max address space").map(Bytes);
        limits.locked = field(&rlimits, "Max locked memory").map(Bytes);
        limits.user_tasks = field(&rlimits, "Max processes");
        limits.descriptors = field(&rlimits, "Max open files");
        let open_files = rlimits.lines().find_map(|line| line.strip_prefix("Max open files"));
        limits.descriptors_hard =
            open_files.and_then(|values| values.split_ascii_whitespace().nth(1)?.parse().ok());

        let moved = membership != self.lead.membership;
        let find = || {
            Cgroups::find(
                &membership,
                &read("/proc/self/mountinfo").unwrap_or_default(),
                limits.machine,
            )
        };
        if let Some(cgroups) = self.cgroups_pace.one_part_in(if moved { 0 } else { 10_000 }, find) {
            limits.cgroup = cgroups.memory.as_ref().map(|(limit, _)| *limit);
            limits.tasks = cgroups.tasks.as_ref().map(|(limit, _)| *limit);
            if moved {
                (self.others_shared, self.refused_tasks.last) = (None, None);
            }
            (self.cgroups, self.lead.membership) = (cgroups, membership);
        }
    }

    /// Reads what the job shares with its neighbours.
    fn read_surroundings(&mut self, sample: &mut Sample) {
        let machine = || {
            let meminfo = read("/proc/meminfo")?;
            Some((
                kib(&meminfo, "MemTotal") - kib(&meminfo, "MemAvailable"),
                kib(&meminfo, "Shmem"),
            ))
        };
        let in_use =
            if self.limits.cgroup.is_some() { self.cgroups.memory_in_use() } else { machine() };
        if let Some((used, shared)) = in_use {
            let others = self.others_shared.unwrap_or(shared).min(shared);
            (sample.used, sample.shared, self.others_shared) =
                (used, shared - others, Some(others));
        }
        let own = self.home.oom_kills().filter(|_| self.cgroups.kills == self.home.kills);
        sample.oom_kills = match own {
            Some(_) => Some(self.kills.update(own)),
            None => machine_kills().map(|count| self.machine_kills.update(Some(count))),
        };
        sample.tasks = self.cgroups.tasks_in_use().unwrap_or(0);
        sample.refused_tasks = self.refused_tasks.update(self.cgroups.refused_tasks());
        sample.pressure = self.cgroups.pressure().unwrap_or(0.0);
        // Through the lead's root, in case it has a /dev/shm of its own.
        if let Ok(shm) = rustix::fs::statvfs(format!("/proc/{}/root/dev/shm", self.lead.pid)) {
            self.limits.shm = Some(Bytes(shm.f_blocks * shm.f_frsize)).filter(|size| size.0 > 0);
            sample.shm = Bytes(shm.f_blocks.saturating_sub(shm.f_bfree) * shm.f_frsize);
        }
    }

    /// Looks at what the descriptors, threads and mappings are, each time there are half as many again.
    fn take_inventory(&mut self) {
        let refresh = |known: &mut Option<Tally>,
                       least: u64,
                       count: fn(&Member) -> u64,
                       tally: fn(&Member) -> Option<Tally>| {
            let due = known.as_ref().map_or(least, |known| known.total * 3 / 2);
            if let Some(member) = self
                .members
                .values()
                .max_by_key(|member| count(member))
                .filter(|member| count(member) >= due)
                && let Some(found) = tally(member)
            {
                let total = count(member);
                *known = Some(Tally { total, count: found.count * total / found.total, ..found });
            }
        };
        let Inventory { descriptors, threads, mappings } = &mut self.inventory;
        refresh(
            descriptors,
            FEWEST_TALLIED,
            |member| member.descriptors,
            Member::tally_descriptors,
        );
        refresh(threads, FEWEST_TALLIED, |member| member.stat.threads, Member::tally_threads);
        refresh(mappings, FEWEST_TALLIED * 256, |member| member.mappings, Member::tally_mappings);
    }
}

fn machine_kills() -> Option<u64> {
    field(&read("/proc/vmstat")?, "oom_kill")
}
