//! Limits that are too low for any training. The defaults of Linux are all above these.

use super::Verdict;
use crate::record::Machine;
use crate::{Bytes, Cause, Finding};

/// Two workers' queues of 64 images of 224 x 224, with some to spare. Docker gives 64 MiB.
const LEAST_SHM: Bytes = Bytes::mib(256);
const LEAST_DESCRIPTORS: u64 = 1024;
const LEAST_MAPPINGS: u64 = 32_768;
/// What importing torch takes.
const LEAST_MEMORY: Bytes = Bytes::mib(512);
const LEAST_DATA: Bytes = Bytes::mib(1 << 10);
/// torch's CUDA libraries alone map about half of this.
const LEAST_ADDRESS_SPACE: Bytes = Bytes::mib(8 << 10);
/// The threads of a job with a few workers, besides its pools.
const OWN_THREADS: u64 = 16;
/// OpenMP's and NumPy's.
const POOLS: u64 = 2;
/// A thread's stack, and the guard below it.
const MAPPINGS_FOR_A_THREAD: u64 = 2;

pub(super) fn all(machine: &Machine) -> [Verdict; 5] {
    [memory, shared_memory, threads, descriptors, mappings].map(|rule| rule(machine))
}

fn faulty(finding: Finding) -> Verdict {
    Verdict::Faulty(vec![finding])
}

fn memory(Machine { limits, used, .. }: &Machine) -> Verdict {
    let rlimits = [
        (limits.data, LEAST_DATA, "d", "data"),
        (limits.address_space, LEAST_ADDRESS_SPACE, "v", "as"),
    ];
    for (limit, least, flag, name) in rlimits {
        if let Some(limit) = limit.filter(|&limit| limit < least) {
            return faulty(
                Finding::new(Cause::HostAllocFailed)
                    .headed(format!("ulimit -{flag} leaves a process too little memory"))
                    .size("capacity_bytes", limit)
                    .because(format!("It is {limit}. A job needs {least} before it holds much data."))
                    .mend(format!("ulimit -S -{flag} hard"))
                    .fix(format!("if the hard limit is as low, raise `{name}` in /etc/security/limits.conf, or ask the scheduler for more")),
            );
        }
    }
    let (limit, free) = (limits.memory(), limits.memory() - *used);
    if free >= LEAST_MEMORY || limit == Bytes(0) {
        return Verdict::Sound(format!("memory ({free} free of {limit})"));
    }
    let whose = if limits.cgroup.is_some() { "the container's" } else { "the machine's" };
    let finding = Finding::new(Cause::HostOomKill)
        .headed("too little host memory is free")
        .size("capacity_bytes", limit)
        .because(format!(
            "Only {free} of {whose} {limit} is free, and importing torch takes about that."
        ));
    faulty(match limits.cgroup {
        Some(_) if used.of(limit) < 0.5 => {
            finding.fix("raise the limit: docker run --memory=8g, or sbatch --mem=8G")
        }
        _ => finding
            .mend("ps -eo pid,user,rss,comm --sort=-rss | head")
            .fix("end what that shows, if it is yours"),
    })
}

fn shared_memory(machine: &Machine) -> Verdict {
    let (size, used) = (machine.limits.shm, machine.shm_used);
    let finding = Finding::new(Cause::ShmExhausted).size("capacity_bytes", size);
    let wanted = (machine.limits.memory().0 >> 31).clamp(1, 32);
    let in_a_container = format!(
        "in a container: docker run --shm-size={wanted}g, or on Kubernetes an emptyDir with medium: Memory"
    );
    let why = "DataLoader workers pass every batch through it.";
    faulty(match (&machine.shm_error, size) {
        (_, Some(size)) if size < LEAST_SHM => finding
            .headed("/dev/shm is too small")
            .because(format!("It holds {size}. {why}"))
            .mend(format!("{}mount -o remount,size={wanted}G /dev/shm", machine.sudo()))
            .fix(in_a_container),
        (_, Some(size)) if size - used < LEAST_SHM && used.of(size) > 0.5 => finding
            .headed("/dev/shm is nearly full")
            .because(format!("{used} of its {size} is in use. {why}"))
            .mend("ls -lhS /dev/shm")
            .fix("delete the files there that dead jobs left behind"),
        (Some(error), _) => finding
            .headed("/dev/shm cannot be written to")
            .because(format!("Making a file there failed: {error}. {why}"))
            .mend(format!("{}mount -t tmpfs -o size={wanted}G shm /dev/shm", machine.sudo()))
            .fix(in_a_container),
        (None, Some(size)) => return Verdict::Sound(format!("/dev/shm ({} free)", size - used)),
        (None, None) => return Verdict::Sound("/dev/shm (no limit)".into()),
    })
}

/// The tightest limit on threads.
pub(super) struct Ceiling {
    pub name: &'static str,
    pub limit: u64,
    /// How many more can start.
    pub room: u64,
}

pub(super) fn thread_ceiling(machine: &Machine) -> Option<Ceiling> {
    let limits = &machine.limits;
    let ceilings = [
        ("the cgroup's pids.max", limits.tasks, machine.tasks),
        // The kernel does not hold root to it.
        ("ulimit -u", limits.user_tasks.filter(|_| !machine.is_root), 0),
        ("the kernel", machine.kernel_tasks, 0),
        ("vm.max_map_count", limits.mappings.map(|count| count / MAPPINGS_FOR_A_THREAD), 0),
    ];
    let ceilings = ceilings.into_iter().filter_map(|(name, limit, used)| {
        Some(Ceiling { name, limit: limit?, room: limit?.saturating_sub(used) })
    });
    ceilings.min_by_key(|ceiling| ceiling.room)
}

fn threads(machine: &Machine) -> Verdict {
    let Some(Ceiling { name, limit, room }) = thread_ceiling(machine) else {
        return Verdict::Sound("threads (no limit)".into());
    };
    let needed =
        OWN_THREADS.saturating_add(machine.pool.unwrap_or(machine.cores).saturating_mul(POOLS));
    if room >= needed {
        return Verdict::Sound(format!("threads ({limit}, for {} cores)", machine.cores));
    }
    let finding = Finding::new(Cause::ThreadLimit)
        .headed("the thread limit is too low for this machine's cores")
        .figure("limit", limit)
        .because(format!(
            "There is room for {room} more threads of the {limit} that {name} allows. On {} cores a job starts about {needed}.",
            machine.cores
        ));
    let raise = format!(
        "raise the limit to {}: ulimit -u, or docker run --pids-limit",
        needed.saturating_mul(8)
    );
    faulty(match room >= OWN_THREADS + POOLS {
        true => finding
            .mend("export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1")
            .fix(format!("or {raise}")),
        false => finding.fix(raise),
    })
}

fn descriptors(Machine { limits, .. }: &Machine) -> Verdict {
    let Some(limit) = limits.descriptors else { return Verdict::Absent("descriptors".into()) };
    if limit >= LEAST_DESCRIPTORS {
        return Verdict::Sound(format!("descriptors ({limit})"));
    }
    let finding = Finding::new(Cause::FdExhausted)
        .headed("the limit on file descriptors is too low")
        .figure("limit", limit)
        .because(format!("It is {limit}, and each tensor that a worker sends takes one."));
    faulty(match limits.descriptors_hard.filter(|&hard| hard >= LEAST_DESCRIPTORS) {
        Some(hard) => finding.mend(format!("ulimit -n {}", hard.min(65_536))),
        None => finding.fix("raise the hard limit: docker run --ulimit nofile=65536, or `nofile` in /etc/security/limits.conf"),
    })
}

fn mappings(machine: &Machine) -> Verdict {
    match machine.limits.mappings {
        Some(limit) if limit < LEAST_MAPPINGS => faulty(
            Finding::new(Cause::MapLimit)
                .headed("the limit on memory mappings is too low")
                .figure("limit", limit)
                .because(format!(
                    "It is {limit}, and each thread, library and shared tensor takes some."
                ))
                .mend(format!("{}sysctl -w vm.max_map_count=1048576", machine.sudo())),
        ),
        Some(limit) => Verdict::Sound(format!("mappings ({limit})")),
        None => Verdict::Absent("mappings".into()),
    }
}

impl Machine {
    fn sudo(&self) -> &'static str {
        if self.is_root { "" } else { "sudo " }
    }
}
