//! Reads cgroups and /proc. A file that cannot be read is unknown, never an error.

mod cgroups;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use oomless_diagnose::Bytes;

pub use cgroups::Cgroups;

pub fn read(path: impl AsRef<Path>) -> Option<String> {
    // These files claim to be empty. Without room to start with, they take many small reads.
    let mut bytes = Vec::with_capacity(4096);
    File::open(path).ok()?.take(u64::MAX).read_to_end(&mut bytes).ok()?;
    Some(
        String::from_utf8(bytes)
            .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()),
    )
}

pub fn read_number(path: impl AsRef<Path>) -> Option<u64> {
    read(path)?.trim().parse().ok()
}

/// The number on the line that starts with `key`, in a file of `key value` or `key: value` lines.
pub fn field(text: &str, key: &str) -> Option<u64> {
    let values = text.lines().filter_map(|line| line.strip_prefix(key)?.strip_prefix([' ', ':']));
    values.filter_map(|value| value.split_ascii_whitespace().next()).next()?.parse().ok()
}

pub fn kib(text: &str, key: &str) -> Bytes {
    Bytes::kib(field(text, key).unwrap_or(0))
}

/// The memory that this process could still take, under the machine, its cgroups and its rlimits.
pub fn free_memory() -> Option<Bytes> {
    let own = |file| read(Path::new("/proc/self").join(file)).unwrap_or_default();
    let machine = read("/proc/meminfo")?;
    let cgroups = Cgroups::find(&own("cgroup"), &own("mountinfo"), kib(&machine, "MemTotal"));
    let in_use = cgroups.memory_in_use().unwrap_or_default().0;
    let (limits, status) = (own("limits"), own("status"));
    let under = |limit, used| Some(Bytes(field(&limits, limit)?) - kib(&status, used));
    let rooms = [
        field(&machine, "MemAvailable").map(Bytes::kib),
        cgroups.memory.map(|(limit, _)| limit - in_use),
        under("Max data size", "VmData"),
        under("Max address space", "VmSize"),
    ];
    rooms.into_iter().flatten().min()
}
