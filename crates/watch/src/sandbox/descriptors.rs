//! Passes open files between processes, and names them as paths.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use rustix::io::retry_on_intr;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

const SPACE: usize = rustix::cmsg_space!(ScmRights(8));
/// No other program has a reason to use these together, so the gate's filter knows `send` by them.
pub(super) const SEND_FLAGS: SendFlags =
    SendFlags::NOSIGNAL.union(SendFlags::DONTROUTE).union(SendFlags::CONFIRM).union(SendFlags::EOR);

/// Does not allocate, so it is safe after a fork.
pub(super) fn send(line: impl AsFd, message: &[u8], files: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(files));
    net::sendmsg(line, &[IoSlice::new(message)], &mut control, SEND_FLAGS)?;
    Ok(())
}

/// The message is empty if the other end has closed.
pub(super) fn receive(line: impl AsFd) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut message = vec![0; 4096];
    let received = retry_on_intr(|| {
        let parts = &mut [IoSliceMut::new(&mut message)];
        net::recvmsg(&line, parts, &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    message.truncate(received.bytes);
    let files = control.drain().filter_map(|part| match part {
        RecvAncillaryMessage::ScmRights(files) => Some(files),
        _ => None,
    });
    Ok((message, files.flatten().collect()))
}

/// It reaches the file even in another mount namespace, for as long as `file` is open.
pub(super) fn path_of(file: &impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into()
}
