//! Refuses changes to files, where there is no scratch layer to take them.
//!
//! Landlock refuses most of them too. It does not cover modes, owners, times or attributes, cannot
//! tell the job's shared memory from that of others, and does not say what it refused.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use libc::c_long;
use rustix::io::Errno;

use super::call::Call;
use super::filter::Watch;
use super::paths::{Target, locate};
use super::tables::Address;
use crate::sandbox::openings::Opened;
use crate::sandbox::{DEVICES, SHARED_MEMORY, rules, scratch};

const MOST_NOTED: usize = 100_000;
const WRITING: [i32; 4] = [libc::O_WRONLY, libc::O_RDWR, libc::O_CREAT, libc::O_TRUNC];
/// FS_IOC_SETFLAGS and FS_IOC_FSSETXATTR, which `chattr` uses on a file that is open only to read.
const ATTRIBUTE_REQUESTS: [u32; 2] = [0x4008_6602, 0x401c_5820];
const FCHMODAT2: c_long = 452;
/// openat2, setxattrat, removexattrat and file_setattr. Programs fall back on the older calls.
const TOO_NEW: [c_long; 4] = [libc::SYS_openat2, 463, 466, 469];

#[derive(Clone, Copy, PartialEq)]
enum Act {
    /// With the flags in that argument.
    Open(usize),
    Write,
    Create,
    Replace,
    Remove,
    /// Changes the file at the end of any link, unless the flags in that argument say otherwise.
    Alter(Option<usize>),
    AlterLink,
    /// Gives it another name, with the flags in that argument.
    Link(Option<usize>),
}

/// The arguments that name a file.
#[derive(Clone, Copy)]
enum Name {
    Path(usize),
    /// A folder's descriptor, and then a path.
    At(usize),
    Descriptor,
}

use Act::{Alter, AlterLink, Create, Link, Open, Remove, Replace, Write};
use Name::{At, Descriptor, Path as Plain};

type Effects = (c_long, &'static [(Act, Name)]);

const CALLS: &[Effects] = &[
    (libc::SYS_openat, &[(Open(2), At(0))]),
    (libc::SYS_truncate, &[(Alter(None), Plain(0))]),
    (libc::SYS_mkdirat, &[(Create, At(0))]),
    (libc::SYS_mknodat, &[(Create, At(0))]),
    (libc::SYS_symlinkat, &[(Create, At(1))]),
    (libc::SYS_linkat, &[(Link(Some(4)), At(0)), (Create, At(2))]),
    (libc::SYS_unlinkat, &[(Remove, At(0))]),
    (super::moves::RENAMEAT, &[(Replace, At(2)), (Remove, At(0))]),
    (libc::SYS_renameat2, &[(Replace, At(2)), (Remove, At(0))]),
    (libc::SYS_fchmod, &[(Alter(None), Descriptor)]),
    (libc::SYS_fchmodat, &[(Alter(None), At(0))]),
    (FCHMODAT2, &[(Alter(Some(3)), At(0))]),
    (libc::SYS_fchown, &[(Alter(None), Descriptor)]),
    (libc::SYS_fchownat, &[(Alter(Some(4)), At(0))]),
    (libc::SYS_utimensat, &[(Alter(Some(3)), At(0))]),
    (libc::SYS_setxattr, &[(Alter(None), Plain(0))]),
    (libc::SYS_lsetxattr, &[(AlterLink, Plain(0))]),
    (libc::SYS_fsetxattr, &[(Alter(None), Descriptor)]),
    (libc::SYS_removexattr, &[(Alter(None), Plain(0))]),
    (libc::SYS_lremovexattr, &[(AlterLink, Plain(0))]),
    (libc::SYS_fremovexattr, &[(Alter(None), Descriptor)]),
    (libc::SYS_ioctl, &[(Alter(None), Descriptor)]),
];

#[cfg(target_arch = "x86_64")]
const OLD_CALLS: &[Effects] = &[
    (libc::SYS_open, &[(Open(1), Plain(0))]),
    (libc::SYS_creat, &[(Write, Plain(0))]),
    (libc::SYS_mkdir, &[(Create, Plain(0))]),
    (libc::SYS_mknod, &[(Create, Plain(0))]),
    (libc::SYS_symlink, &[(Create, Plain(1))]),
    (libc::SYS_link, &[(Link(None), Plain(0)), (Create, Plain(1))]),
    (libc::SYS_unlink, &[(Remove, Plain(0))]),
    (libc::SYS_rmdir, &[(Remove, Plain(0))]),
    (libc::SYS_rename, &[(Replace, Plain(1)), (Remove, Plain(0))]),
    (libc::SYS_chmod, &[(Alter(None), Plain(0))]),
    (libc::SYS_chown, &[(Alter(None), Plain(0))]),
    (libc::SYS_lchown, &[(AlterLink, Plain(0))]),
    (libc::SYS_utime, &[(Alter(None), Plain(0))]),
    (libc::SYS_utimes, &[(Alter(None), Plain(0))]),
    (libc::SYS_futimesat, &[(Alter(None), At(0))]),
];
#[cfg(not(target_arch = "x86_64"))]
const OLD_CALLS: &[Effects] = &[];

pub(in crate::sandbox) struct Files {
    opened: Opened,
    streams: Vec<PathBuf>,
    /// What the job has made in shared memory, and not removed.
    shared: BTreeSet<PathBuf>,
    denied: BTreeSet<PathBuf>,
}

impl Files {
    pub fn new(opened: Opened) -> Self {
        Self { opened, streams: rules::streams(), shared: BTreeSet::new(), denied: BTreeSet::new() }
    }

    pub(super) fn watched() -> impl Iterator<Item = Watch> {
        let known = CALLS.iter().chain(OLD_CALLS).map(|&(number, effects)| match effects[0].0 {
            Open(flags) => Watch::with_any_flag(number, flags, &WRITING),
            _ if number == libc::SYS_ioctl => Watch::with_any_value(number, 1, &ATTRIBUTE_REQUESTS),
            _ => Watch::always(number),
        });
        known.chain(TOO_NEW.into_iter().chain([libc::SYS_bind]).map(Watch::always))
    }

    pub fn denied(&self) -> Vec<PathBuf> {
        self.denied.iter().cloned().collect()
    }

    pub(super) fn check(&mut self, call: &Call) -> Result<(), Errno> {
        let here = call.process().join("cwd");
        if TOO_NEW.contains(&call.number) {
            return Err(Errno::NOSYS);
        }
        if call.number == libc::SYS_bind
            && let Some(path) = Address::read(call, call.arguments[1], call.arguments[2])?.path()
        {
            return match self.judge(Create, locate(call, &here, path, false)?) {
                Err(Errno::EXIST) => Err(Errno::ADDRINUSE),
                verdict => verdict,
            };
        }
        let known = CALLS.iter().chain(OLD_CALLS).find(|(number, _)| *number == call.number);
        for &(act, name) in known.map_or(&[][..], |(_, effects)| effects) {
            let has = |argument: usize, flag: i32| call.arguments[argument] as i32 & flag != 0;
            let follow = match act {
                Open(flags) => !has(flags, libc::O_NOFOLLOW),
                Alter(flags) => !flags.is_some_and(|it| has(it, libc::AT_SYMLINK_NOFOLLOW)),
                Link(flags) => flags.is_some_and(|it| has(it, libc::AT_SYMLINK_FOLLOW)),
                Write => true,
                Create | Replace | Remove | AlterLink => false,
            };
            let target = match name {
                Plain(path) => locate(call, &here, &call.path(path)?, follow)?,
                At(folder) => {
                    locate(call, &call.descriptor(folder), &call.path(folder + 1)?, follow)?
                }
                Descriptor => locate(call, &call.descriptor(0), "".as_ref(), follow)?,
            };
            let act = match act {
                Open(flags) if has(flags, libc::O_CREAT) => Write,
                other => other,
            };
            self.judge(act, target)?;
        }
        Ok(())
    }

    fn judge(&mut self, act: Act, Target { path, found }: Target) -> Result<(), Errno> {
        let writes = matches!(act, Open(_) | Write);
        let allowed = match &found {
            // Scripts expect these two errors, and they are no sign of a wish to change anything.
            None if !matches!(act, Write | Create | Replace) => return Err(Errno::NOENT),
            Some(_) if act == Create => return Err(Errno::EXIST),
            // It has no name by which anyone else could see the change.
            Some(found) if found.nlink() == 0 || path.is_relative() => true,
            // That makes a file with no name, or fails.
            Some(found) if writes && found.is_dir() => true,
            _ if writes && (is_harmless_device(&path) || self.streams.contains(&path)) => true,
            _ if path.starts_with("/dev") && !path.starts_with(SHARED_MEMORY) => false,
            _ if self.opened.contains(&path) => true,
            None if act == Create && self.opened.all().any(|it| it.starts_with(&path)) => true,
            None if path.parent() == Some(SHARED_MEMORY.as_ref()) => {
                self.shared.insert(path.clone());
                true
            }
            Some(found) if act == Remove && !found.is_dir() && self.shared.remove(&path) => true,
            _ => path.ancestors().any(|made| self.shared.contains(made)),
        };
        if allowed {
            return Ok(());
        }
        if self.denied.len() < MOST_NOTED && !path.starts_with("/proc") && !path.starts_with("/sys")
        {
            self.denied.insert(path);
        }
        Err(Errno::ACCESS)
    }
}

impl Drop for Files {
    fn drop(&mut self) {
        self.shared.iter().for_each(|path| scratch::remove(path));
    }
}

fn is_harmless_device(path: &Path) -> bool {
    DEVICES.iter().chain(&["/dev/ptmx", "/dev/pts"]).any(|device| path.starts_with(device))
}
