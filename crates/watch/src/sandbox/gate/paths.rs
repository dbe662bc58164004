//! Finds the file that a call names, for a job that sees the same mounts as we do.

use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::call::{Call, errno};
use crate::sandbox::descriptors::path_of;

const MOST_LINKS: usize = 40;
/// Paths that would lead to our own files, and what they are in the caller's folder in /proc.
const PERSONAL: [(&str, &str); 6] = [
    ("/proc/self", "."),
    ("/proc/thread-self", "."),
    ("/dev/fd", "fd"),
    ("/dev/stdin", "fd/0"),
    ("/dev/stdout", "fd/1"),
    ("/dev/stderr", "fd/2"),
];

pub(super) struct Target {
    /// It has no links in it. For a pipe and the like, it is not absolute.
    pub path: PathBuf,
    pub found: Option<Metadata>,
}

/// `start` is where a relative path starts. An empty path means that itself.
pub(super) fn locate(
    call: &Call,
    start: &Path,
    path: &Path,
    follow: bool,
) -> Result<Target, Errno> {
    if path.as_os_str().is_empty() {
        return existing(start, true);
    }
    let mut path = start.join(path);
    for (personal, own) in PERSONAL {
        if let Ok(rest) = path.strip_prefix(personal) {
            path = call.process().join(own).iter().chain(rest).collect();
        }
    }
    for _ in 0..MOST_LINKS {
        match existing(&path, follow) {
            Err(Errno::NOENT) => {}
            found => return found,
        }
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::NOENT)?;
        let parent = existing(parent, true)?.path;
        // Creating a file through a link that leads nowhere creates it at the far end.
        match parent.join(name).read_link() {
            Ok(far_end) if follow => path = parent.join(far_end),
            _ => return Ok(Target { path: parent.join(name), found: None }),
        }
    }
    Err(Errno::LOOP)
}

fn existing(path: &Path, follow: bool) -> Result<Target, Errno> {
    let links = if follow { OFlags::empty() } else { OFlags::NOFOLLOW };
    let file = fs::File::from(rustix::fs::open(
        path,
        OFlags::PATH | OFlags::CLOEXEC | links,
        Mode::empty(),
    )?);
    let path = path_of(&file).read_link().map_err(errno)?;
    Ok(Target { path, found: Some(file.metadata().map_err(errno)?) })
}
