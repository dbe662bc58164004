//! Offers the Python agent to the job, and gathers what it reports.

mod attachments;
mod channel;
mod readings;

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{StatVfs, StatVfsMountFlags, statfs, statvfs};
use tempfile::TempDir;

pub(crate) use channel::Channel;

use crate::job::prepend;
use crate::text::Text;

macro_rules! source {
    ($folder:literal, $name:literal) => {
        (
            concat!($folder, $name),
            include_str!(concat!("../../../../python/oomless/_agent/", $name)),
        )
    };
}

/// The agent travels inside the command, so the job's environment need not have oomless.
const SOURCES: &[(&str, &str)] = &[
    source!("", "sitecustomize.py"),
    source!("agent/", "__init__.py"),
    source!("agent/", "census.py"),
    source!("agent/", "channel.py"),
    source!("agent/", "examples.py"),
    source!("agent/", "gpu/__init__.py"),
    source!("agent/", "gpu/holdings.py"),
    source!("agent/", "gpu/placement.py"),
    source!("agent/", "gpu/refusals.py"),
    source!("agent/", "monitor.py"),
    source!("agent/", "overflow.py"),
    source!("agent/", "readings.py"),
    source!("agent/", "rehearsal/__init__.py"),
    source!("agent/", "rehearsal/collectives.py"),
    source!("agent/", "rehearsal/follower.py"),
    source!("agent/", "rehearsal/guesses.py"),
    source!("agent/", "rehearsal/host.py"),
    source!("agent/", "rehearsal/mirrors.py"),
    source!("agent/", "rehearsal/nullgpu.py"),
    source!("agent/", "rehearsal/operation.py"),
    source!("agent/", "rehearsal/peaks.py"),
    source!("agent/", "rehearsal/private.py"),
    source!("agent/", "rehearsal/progress.py"),
    source!("agent/", "rehearsal/reads.py"),
    source!("agent/", "rehearsal/weights.py"),
    source!("agent/", "session.py"),
    source!("agent/", "source.py"),
    source!("agent/", "torch_hooks.py"),
    source!("agent/", "torch_state.py"),
    source!("agent/", "versions.py"),
];

/// btrfs, ZFS, bcachefs and NFS. When one of these fills, a write to a mapped page is SIGBUS.
const UNSAFE_TO_MAP: [u32; 4] = [0x9123_683e, 0x2fc1_2fc1, 0xca45_1a4e, 0x6969];

pub(crate) struct Agent {
    folder: TempDir,
    /// systemd's clean-up of old temporary files passes over a locked folder.
    _lock: File,
    /// What faulthandler writes, and the uncaught exceptions.
    pub crashes: Text,
    pub channels: BTreeMap<OsString, Channel>,
}

impl Agent {
    /// Finds a temporary folder that suits. With `for_libraries`, the job must be able to preload from it.
    pub fn new(for_libraries: bool) -> io::Result<Self> {
        let runtime = env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from);
        let places = [Some(env::temp_dir()), Some("/tmp".into()), runtime, Some("/dev/shm".into())];
        let suits = |place: &PathBuf| {
            // The lists in PYTHONPATH and LD_PRELOAD are split at these.
            let separators: &[u8] = if for_libraries { b": ;" } else { b":" };
            let can_run = |fs: StatVfs| !fs.f_flag.contains(StatVfsMountFlags::NOEXEC);
            statfs(place).is_ok_and(|fs| !UNSAFE_TO_MAP.contains(&(fs.f_type as u32)))
                && !place.as_os_str().as_encoded_bytes().iter().any(|b| separators.contains(b))
                && (!for_libraries || statvfs(place).is_ok_and(can_run))
        };
        let agent =
            places.into_iter().flatten().filter(suits).find_map(|at| Self::unpack(&at).ok());
        agent.ok_or_else(|| io::Error::other("none can be written to and run from"))
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn offer_to(&self, command: &mut Command) {
        prepend(command, "PYTHONPATH", self.folder().into());
    }

    fn unpack(place: &Path) -> io::Result<Self> {
        let private = Permissions::from_mode(0o700);
        let folder = tempfile::Builder::new()
            .prefix("oomless-agent-")
            .permissions(private)
            .tempdir_in(place)?;
        let root = folder.path();
        fs::create_dir_all(root.join("agent/rehearsal"))?;
        fs::create_dir(root.join("agent/gpu"))?;
        fs::create_dir(root.join("channels"))?;
        for (name, source) in SOURCES {
            fs::write(root.join(name), source)?;
        }
        let crashes = Text::following(&File::create_new(root.join("crashes"))?)?;
        let lock = File::open(root)?;
        rustix::fs::flock(&lock, rustix::fs::FlockOperation::NonBlockingLockShared).ok();
        Ok(Self { folder, _lock: lock, crashes, channels: BTreeMap::new() })
    }

    pub fn channels_folder(&self) -> PathBuf {
        self.folder.path().join("channels")
    }

    /// Reads what is new. Returns whether that may include a crash.
    pub fn read(&mut self, seconds: f64, steps: u64) -> bool {
        for (pid, entry) in channel_files(&self.channels_folder()) {
            if !self.channels.contains_key(&entry.file_name())
                && let Ok(channel) = Channel::open(pid, entry.path(), seconds)
            {
                self.channels.insert(entry.file_name(), channel);
            }
        }
        let signalled = self.crashes.advance(steps);
        let mut deaths: Vec<_> =
            self.channels.values_mut().filter_map(|channel| channel.read(seconds)).collect();
        deaths.sort_by(|a, b| a.0.total_cmp(&b.0));
        if let Ok(mut scanner) = self.crashes.scanner.lock() {
            deaths.iter().for_each(|(_, traceback)| scanner.feed(traceback.as_bytes()));
        }
        !deaths.is_empty() && self.crashes.advance(steps) || signalled
    }
}

fn channel_files(folder: &Path) -> impl Iterator<Item = (u32, fs::DirEntry)> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| {
        Some((entry.file_name().to_str()?.split_once('-')?.0.parse().ok()?, entry))
    })
}

/// The ids of the processes that have imported torch.
pub(crate) fn watched_processes(channels: &Path) -> Vec<u32> {
    channel_files(channels).map(|(pid, _)| pid).collect()
}
