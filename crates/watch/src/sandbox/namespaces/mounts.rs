//! The table of mounts, and the calls that copy them. Neither waits on a mount's server.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::CWD;
use rustix::mount::{self, MoveMountFlags, OpenTreeFlags};

const LOCAL: [&str; 10] =
    ["ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "bcachefs", "tmpfs", "overlay"];
/// What is mounted under these is the kernel's, not files.
const KERNEL_FOLDERS: [&str; 3] = ["/proc", "/sys", "/dev"];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Local,
    /// A look at it could take long, or never end.
    Remote,
    Unwritable,
}

pub(super) struct Mounts(BTreeMap<PathBuf, Kind>);

impl Mounts {
    pub fn read() -> io::Result<Self> {
        let table = fs::read("/proc/self/mountinfo")?;
        Ok(Self(table.split(|&byte| byte == b'\n').filter_map(parse).collect()))
    }

    /// That of the mount which holds `path`.
    pub fn kind(&self, path: &Path) -> Kind {
        if KERNEL_FOLDERS.iter().any(|folder| path.starts_with(folder)) {
            return Kind::Unwritable;
        }
        // In a chroot, the root need not be listed.
        path.ancestors().find_map(|folder| self.0.get(folder).copied()).unwrap_or(Kind::Local)
    }

    pub fn is_point(&self, path: &Path) -> bool {
        self.0.contains_key(path)
    }

    /// The mount points under `folder` that are not under another of them.
    pub fn under(&self, folder: &Path) -> Vec<PathBuf> {
        let inside = self.0.keys().filter(|point| point.starts_with(folder) && *point != folder);
        let mut points: Vec<_> = inside.cloned().collect();
        points.dedup_by(|inner, outer| inner.starts_with(outer));
        points
    }
}

/// Fields are as in proc_pid_mountinfo(5).
fn parse(line: &[u8]) -> Option<(PathBuf, Kind)> {
    let mut fields = line.split(|&byte| byte == b' ').skip(4);
    let (point, options) = (fields.next()?, fields.next()?);
    let system = fields.skip_while(|&field| field != b"-").nth(1)?;
    let kind = match str::from_utf8(system).ok()? {
        _ if options.starts_with(b"ro") => Kind::Unwritable,
        "autofs" => Kind::Unwritable,
        system if LOCAL.contains(&system) => Kind::Local,
        _ => Kind::Remote,
    };
    Some((unescape(point)?, kind))
}

/// A backslash always starts three octal digits.
fn unescape(field: &[u8]) -> Option<PathBuf> {
    let mut pieces = field.split(|&byte| byte == b'\\');
    let mut path = pieces.next()?.to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at_checked(3)?;
        path.push(u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok()?);
        path.extend(rest);
    }
    Some(OsString::from_vec(path).into())
}

/// A copy of a file or folder and of all that is mounted under it, not yet attached anywhere.
pub(super) struct Tree(OwnedFd);

impl Tree {
    pub fn of(path: &Path) -> io::Result<Self> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_RECURSIVE
            | OpenTreeFlags::AT_NO_AUTOMOUNT;
        Ok(Self(mount::open_tree(CWD, path, flags)?))
    }

    pub fn read_only(self) -> io::Result<Self> {
        let change = libc::mount_attr {
            attr_set: libc::MOUNT_ATTR_RDONLY,
            attr_clr: 0,
            propagation: 0,
            userns_fd: 0,
        };
        let (tree, flags) = (self.0.as_raw_fd(), libc::AT_EMPTY_PATH | libc::AT_RECURSIVE);
        // SAFETY: the path and `change` outlive the call, and the size is that of `change`.
        let result = unsafe {
            let size = size_of_val(&change);
            libc::syscall(libc::SYS_mount_setattr, tree, c"".as_ptr(), flags, &change, size)
        };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(self) }
    }

    pub fn attach(self, target: &Path) -> io::Result<()> {
        Ok(mount::move_mount(self.0, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
    }
}
