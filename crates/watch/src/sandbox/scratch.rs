//! The folder that takes the job's writes, and is thrown away.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{env, io};

use rustix::process::geteuid;

const PREFIX: &str = "oomless-scratch-";
/// ext4, XFS, btrfs, F2FS, ZFS and bcachefs: the local disks that can hold an overlay's writes.
const DISKS: [u32; 6] = [0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010, 0x2fc1_2fc1, 0xca45_1a4e];

pub(super) struct Scratch {
    path: PathBuf,
    /// Tells a later run that this folder is still in use.
    lock: File,
}

impl Scratch {
    /// Prefers a disk, since checkpoints can be larger than memory.
    pub fn new() -> io::Result<Self> {
        let cache = env::home_dir().map(|home| home.join(".cache"));
        let usual = [env::temp_dir(), "/var/tmp".into(), "/tmp".into()];
        let disks = usual.iter().chain(&cache).filter(|place| is_on_disk(place));
        let mut failure = None;
        for place in disks.chain(&usual).chain([&super::SHARED_MEMORY.into()]) {
            match Self::inside(place) {
                Ok(scratch) => return Ok(scratch),
                Err(error) => failure.get_or_insert(error),
            };
        }
        Err(failure.unwrap_or_else(|| io::ErrorKind::NotFound.into()))
    }

    fn inside(place: &Path) -> io::Result<Self> {
        let place = place.canonicalize()?;
        remove_abandoned(&place);
        let private = Permissions::from_mode(0o700);
        let folder =
            tempfile::Builder::new().prefix(PREFIX).permissions(private).tempdir_in(place)?;
        let scratch = Self { lock: File::open(&folder)?, path: folder.keep() };
        scratch.lock.lock_shared().ok();
        fs::create_dir(scratch.temporary())?;
        Ok(scratch)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// For a job that cannot write to the usual temporary folder.
    pub fn temporary(&self) -> PathBuf {
        self.path.join("tmp")
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        remove(&self.path);
    }
}

pub(super) fn is_on_disk(place: &Path) -> bool {
    rustix::fs::statfs(place).is_ok_and(|found| DISKS.contains(&(found.f_type as u32)))
}

/// A run that was killed could not remove its own.
fn remove_abandoned(place: &Path) {
    for entry in fs::read_dir(place).into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())
            && entry.metadata().is_ok_and(|it| it.is_dir() && it.uid() == geteuid().as_raw())
            // This is made after the lock is taken, so a folder that is just being made is safe.
            && entry.path().join("tmp").exists()
            && let Ok(folder) = File::open(entry.path())
            && folder.try_lock().is_ok()
        {
            remove(&entry.path());
        }
    }
}

/// Removes a file or a folder, even one that holds folders closed to their owner.
pub(super) fn remove(path: &Path) {
    if fs::remove_file(path).is_err() && fs::remove_dir_all(path).is_err() {
        files_in(path);
        fs::remove_dir_all(path).ok();
    }
}

/// All but the folders, which it opens to their owner on the way. It follows no links.
pub(super) fn files_in(folder: &Path) -> Vec<PathBuf> {
    let (mut files, mut waiting) = (Vec::new(), vec![folder.to_owned()]);
    while let Some(path) = waiting.pop() {
        let Ok(found) = path.symlink_metadata() else { continue };
        if !found.is_dir() {
            files.push(path);
            continue;
        }
        if found.mode() & 0o700 != 0o700 {
            fs::set_permissions(&path, Permissions::from_mode(found.mode() | 0o700)).ok();
        }
        waiting.extend(fs::read_dir(path).into_iter().flatten().flatten().map(|it| it.path()));
    }
    files
}
