//! Carries out the renames that an ordinary user's scratch layers refuse.
//!
//! Those cannot rename a real folder, and one disk may have become several layers. Both give EXDEV,
//! which `os.rename` does not expect.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::call::{Call, errno};
use super::filter::Watch;
use crate::sandbox::descriptors::path_of;
use crate::sandbox::openings::Opened;

#[cfg(target_arch = "x86_64")]
pub(super) const RENAMEAT: libc::c_long = libc::SYS_renameat;
/// The libc crate does not list it for every target that has it.
#[cfg(not(target_arch = "x86_64"))]
pub(super) const RENAMEAT: libc::c_long = 38;

const CALLS: &[libc::c_long] = &[
    #[cfg(target_arch = "x86_64")]
    libc::SYS_rename,
    RENAMEAT,
    libc::SYS_renameat2,
];

pub(in crate::sandbox) struct Moves {
    real: Vec<PathBuf>,
}

impl Moves {
    pub fn new(opened: &Opened) -> Self {
        Self { real: opened.existing.clone() }
    }

    pub(super) fn watched() -> impl Iterator<Item = Watch> {
        CALLS.iter().copied().map(Watch::always)
    }

    /// Returns false for a call that is left to the kernel.
    pub(super) fn carry_out(&self, call: &Call) -> Result<bool, Errno> {
        let here = call.process().join("cwd");
        let names = match call.number {
            libc::SYS_renameat2 if call.arguments[4] as u32 != 0 => return Ok(false),
            libc::SYS_renameat2 | RENAMEAT => [(call.descriptor(0), 1), (call.descriptor(2), 3)],
            number if CALLS.contains(&number) => [(here.clone(), 0), (here, 1)],
            _ => return Ok(false),
        };
        let [Some(from), Some(to)] = names.map(|(start, path)| Place::find(call, &start, path))
        else {
            return Ok(false);
        };
        // A real file that was moved into a layer would be lost with it.
        if self.real.iter().any(|real| real.starts_with(&from.seen) || from.seen.starts_with(real))
        {
            return Ok(false);
        }
        if to.seen.starts_with(&from.seen) {
            return Ok(false);
        }
        relocate(&from.path, &to.path).map(|()| true).map_err(errno)
    }
}

/// A name in one of the job's folders.
struct Place {
    /// How we reach it. Only its last part can be a link, and that must never be followed: it would
    /// lead to our files, not the job's.
    path: PathBuf,
    /// What the job calls it.
    seen: PathBuf,
    _folder: OwnedFd,
}

impl Place {
    fn find(call: &Call, start: &Path, argument: usize) -> Option<Self> {
        let named = call.path(argument).ok()?;
        // `Path` would drop a last dot, which the kernel refuses.
        if named.file_name().is_none() || named.as_os_str().as_encoded_bytes().ends_with(b"/.") {
            return None;
        }
        let whole = if named.is_absolute() { named } else { start.read_link().ok()?.join(named) };
        let (parent, name) = whole.parent().zip(whole.file_name())?;
        let root = File::open(call.process().join("root")).ok()?;
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let within = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        let folder = rustix::fs::openat2(root, parent, flags, Mode::empty(), within).ok()?;
        let seen = path_of(&folder).read_link().ok()?.join(name);
        Some(Self { path: path_of(&folder).join(name), seen, _folder: folder })
    }
}

fn relocate(from: &Path, to: &Path) -> io::Result<()> {
    match fs::rename(from, to) {
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {}
        result => return result,
    }
    let found = from.symlink_metadata()?;
    if !(found.is_dir() || found.is_file() || found.is_symlink()) {
        return Err(Errno::XDEV.into());
    }
    // These fail as a rename would, if what is in the way is of the other kind or is not empty.
    match if found.is_dir() { fs::remove_dir(to) } else { fs::remove_file(to) } {
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    if found.is_dir() {
        fs::create_dir(to)?;
        for entry in fs::read_dir(from)?.collect::<io::Result<Vec<_>>>()? {
            relocate(&entry.path(), &to.join(entry.file_name()))?;
        }
        fs::set_permissions(to, found.permissions())?;
        return fs::remove_dir(from);
    }
    if found.is_symlink() {
        symlink(from.read_link()?, to)?;
    } else {
        let mut copy = File::create_new(to)?;
        io::copy(&mut File::open(from)?, &mut copy)?;
        copy.set_permissions(found.permissions())?;
        copy.set_modified(found.modified()?)?;
    }
    fs::remove_file(from)
}
