//! One system call of the job's, held until we answer.

use std::cell::OnceCell;
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::{io, mem};

use rustix::io::Errno;

pub(super) enum Answer {
    /// The kernel carries the call out.
    Proceed,
    /// It returns 0 without being carried out.
    Done,
}

pub(super) struct Call {
    pub number: libc::c_long,
    pub arguments: [u64; 6],
    thread: u32,
    memory: OnceCell<io::Result<File>>,
}

impl Call {
    /// The caller's folder in /proc.
    pub fn process(&self) -> PathBuf {
        format!("/proc/{}", self.thread).into()
    }

    /// Leads to the file whose descriptor is that argument.
    pub fn descriptor(&self, argument: usize) -> PathBuf {
        match self.arguments[argument] as i32 {
            libc::AT_FDCWD => self.process().join("cwd"),
            number => self.process().join(format!("fd/{number}")),
        }
    }

    /// Gives fewer bytes if the caller's memory ends sooner.
    pub fn bytes(&self, address: u64, most: usize) -> Result<Vec<u8>, Errno> {
        let memory = self.memory.get_or_init(|| File::open(self.process().join("mem")));
        let memory = memory.as_ref().map_err(|_| Errno::PERM)?;
        let mut bytes = vec![0; most];
        let count = memory.read_at(&mut bytes, address).map_err(|_| Errno::FAULT)?;
        bytes.truncate(count);
        Ok(bytes)
    }

    /// A pointer or a size in the caller's memory.
    pub fn word(&self, address: u64) -> Result<u64, Errno> {
        self.bytes(address, 8)?.try_into().map(u64::from_ne_bytes).map_err(|_| Errno::FAULT)
    }

    /// The path that an argument points to. A null pointer gives an empty one.
    pub fn path(&self, argument: usize) -> Result<PathBuf, Errno> {
        let address @ 1.. = self.arguments[argument] else { return Ok(PathBuf::new()) };
        let mut bytes = self.bytes(address, libc::PATH_MAX as usize)?;
        bytes.truncate(bytes.iter().position(|&byte| byte == 0).ok_or(Errno::NAMETOOLONG)?);
        Ok(OsString::from_vec(bytes).into())
    }
}

/// Yama can keep even a parent out of a process's memory.
pub(super) fn can_read_arguments() -> bool {
    match fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default().trim() {
        "2" => rustix::process::geteuid().is_root(),
        scope => scope != "3",
    }
}

pub(super) fn errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

pub(super) fn answer_next(
    listener: BorrowedFd,
    decide: impl FnOnce(&Call) -> Result<Answer, Errno>,
) {
    // SAFETY: it is plain data, and the kernel asks for it zeroed.
    let mut held: libc::seccomp_notif = unsafe { mem::zeroed() };
    // SAFETY: this request fills one `seccomp_notif`. It fails if the caller has since died.
    if unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut held) } < 0 {
        return;
    }
    let call = Call {
        number: held.data.nr.into(),
        arguments: held.data.args,
        thread: held.pid,
        memory: OnceCell::new(),
    };
    let (error, flags) = match decide(&call) {
        Ok(Answer::Proceed) => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
        Ok(Answer::Done) => (0, 0),
        Err(errno) => (-errno.raw_os_error(), 0),
    };
    let mut reply = libc::seccomp_notif_resp { id: held.id, val: 0, error, flags };
    // SAFETY: this request reads one `seccomp_notif_resp`, which outlives the call.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &mut reply) };
}
