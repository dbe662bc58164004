//! Landlock rulesets.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::{fs, io};

use landlock::{
    ABI, AccessFs, BitFlags, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError,
    Scope,
};
use rustix::fs::{Mode, OFlags};

use super::descriptors::path_of;
use super::openings::{Opened, existing_part};
use super::{DEVICES, SHARED_MEMORY};

/// The newest that adds a kind of write. An older kernel enforces what it knows.
const VERSION: ABI = ABI::V5;

/// `None` where the kernel cannot keep signals in.
pub(super) fn signals_only() -> Option<OwnedFd> {
    Ruleset::default().scope(Scope::Signal).and_then(Ruleset::create).ok()?.into()
}

pub(super) fn deny_writes(opened: &Opened) -> io::Result<OwnedFd> {
    let changes = AccessFs::from_write(VERSION) & !AccessFs::IoctlDev;
    let mut grants = Vec::new();
    // A rule needs something that exists, and covers all that is under it. For shared memory and
    // awaited paths that is too much, and the gate narrows it.
    let parents = opened.awaited.iter().filter_map(|path| Some(existing_part(path).ok()?.0));
    let writable = opened.existing.iter().cloned().chain(parents).chain([SHARED_MEMORY.into()]);
    grants.extend(writable.map(|path| (path, changes)));

    let devices = DEVICES.into_iter().chain(["/dev/ptmx", "/dev/pts"]).map(PathBuf::from);
    let streams = streams().into_iter();
    grants.extend(devices.chain(streams).map(|path| (path, AccessFs::from_file(VERSION))));

    let mut handled = changes | AccessFs::IoctlDev;
    if has_gpu() {
        // A GPU takes commands even when opened only to read. Landlock cannot deny one path, so
        // everything else is allowed, at the cost of a look at each top-level mount.
        handled |= AccessFs::ReadFile;
        let others = fs::read_dir("/")?.flatten().filter(|entry| entry.file_name() != "dev");
        let readable = others.map(|entry| entry.path()).chain([SHARED_MEMORY.into()]);
        grants.extend(readable.map(|path| (path, AccessFs::ReadFile.into())));
    }
    create(handled, grants)
        .map_err(io::Error::other)?
        .ok_or_else(|| io::Error::other("the kernel does not offer it"))
}

/// The files that standard output and error go to. A script may open them again as /dev/stdout.
pub(super) fn streams() -> Vec<PathBuf> {
    let (output, error) = (io::stdout(), io::stderr());
    let streams = [output.as_fd(), error.as_fd()].into_iter();
    streams.filter_map(|stream| path_of(&stream).canonicalize().ok()).collect()
}

fn has_gpu() -> bool {
    fs::read_dir("/dev").map_or(true, |entries| {
        let mut names = entries.flatten().map(|entry| entry.file_name());
        names.any(|name| name.as_encoded_bytes().starts_with(b"nvidia") || name == "dxg")
    })
}

fn create(
    handled: BitFlags<AccessFs>,
    grants: Vec<(PathBuf, BitFlags<AccessFs>)>,
) -> Result<Option<OwnedFd>, RulesetError> {
    let mut ruleset = Ruleset::default().handle_access(handled)?.scope(Scope::Signal)?.create()?;
    for (path, access) in grants {
        if let Some(place) = open(&path) {
            let access = access & handled;
            ruleset = ruleset.add_rule(PathBeneath::new(place, access))?;
        }
    }
    Ok(ruleset.into())
}

/// Sets off no automounter.
fn open(path: &Path) -> Option<OwnedFd> {
    let place = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
    rustix::fs::fstat(&place).is_ok().then_some(place)
}
