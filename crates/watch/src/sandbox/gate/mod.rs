//! Decides the system calls whose answer depends on a path or an address.
//!
//! A seccomp filter holds each such call until a thread of ours has looked at it. If we are gone,
//! those calls fail. A thread of the job could change an argument after we have read it, which is
//! why the namespaces or Landlock stand behind the gate wherever they can.

mod call;
mod files;
mod filter;
mod lookups;
mod moves;
mod paths;
mod sockets;
mod tables;

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, SigmaskHow};
use rustix::io::Errno;

use super::{During, descriptors};
use call::{Answer, Call};
pub(super) use files::Files;
use filter::{Filter, Watch};
pub(super) use moves::Moves;
pub(super) use sockets::Sockets;

pub(super) struct Policy {
    pub sockets: Option<Sockets>,
    pub files: Option<Files>,
    pub moves: Option<Moves>,
}

impl Policy {
    fn watched(&self) -> Vec<Watch> {
        let mut watched = vec![Watch::always(libc::SYS_io_uring_setup)];
        watched.extend(self.sockets.iter().flat_map(|_| Sockets::watched()));
        watched.extend(self.files.iter().flat_map(|_| Files::watched()));
        watched.extend(self.moves.iter().flat_map(|_| Moves::watched()));
        watched
    }

    fn decide(&mut self, call: &Call) -> Result<Answer, Errno> {
        // What goes through a ring is never seen by a filter.
        if call.number == libc::SYS_io_uring_setup {
            return Err(Errno::NOSYS);
        }
        if let Some(files) = &mut self.files {
            files.check(call)?;
        }
        if self.moves.as_ref().map_or(Ok(false), |moves| moves.carry_out(call))? {
            return Ok(Answer::Done);
        }
        self.sockets.as_mut().map_or(Ok(Answer::Proceed), |sockets| sockets.decide(call))
    }
}

pub(super) struct Gate {
    policy: Arc<Mutex<Policy>>,
    filter: Filter,
    /// A process that has installed the filter sends its listener down this.
    line: UnixStream,
    keeper: Option<JoinHandle<()>>,
}

impl Gate {
    pub fn open(policy: Policy) -> io::Result<Self> {
        if !call::can_read_arguments() {
            return Err(io::Error::other("kernel.yama.ptrace_scope hides the script's calls"));
        }
        let filter = Filter::new(policy.watched()).during("installing a seccomp filter")?;
        let (line, far_end) = UnixStream::pair()?;
        let policy = Arc::new(Mutex::new(policy));
        let shared = Arc::clone(&policy);
        let keeper = spawn_deaf(move || keep(&far_end, &shared))?;
        Ok(Self { policy, filter, line, keeper: Some(keeper) })
    }

    pub fn door(&self) -> io::Result<Door> {
        Ok(Door { filter: self.filter.clone(), line: self.line.try_clone()? })
    }

    pub fn denied(&self) -> Vec<PathBuf> {
        lock(&self.policy).files.as_ref().map(Files::denied).unwrap_or_default()
    }

    pub fn wanted_network(&self) -> bool {
        lock(&self.policy).sockets.as_ref().is_some_and(Sockets::wanted_network)
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.line.shutdown(Shutdown::Both).ok();
        self.keeper.take().map(JoinHandle::join);
    }
}

pub(super) struct Door {
    filter: Filter,
    line: UnixStream,
}

impl Door {
    pub fn enter(&self) -> io::Result<()> {
        descriptors::send(&self.line, b"!", &[self.filter.install()?.as_fd()])
    }
}

fn lock(policy: &Mutex<Policy>) -> MutexGuard<'_, Policy> {
    policy.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Signals are the main thread's to take, whether or not it has blocked them yet.
fn spawn_deaf<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let thread = thread::Builder::new().spawn(work);
    mask.thread_set_mask()?;
    thread
}

fn keep(line: &UnixStream, policy: &Mutex<Policy>) {
    let mut listeners: Vec<OwnedFd> = Vec::new();
    loop {
        let ends = [line.as_fd()].into_iter().chain(listeners.iter().map(AsFd::as_fd));
        let mut watched: Vec<_> = ends.map(|end| PollFd::new(end, PollFlags::POLLIN)).collect();
        poll(&mut watched, PollTimeout::NONE).ok();
        let events: Vec<_> =
            watched.iter().map(|end| end.revents().unwrap_or(PollFlags::empty())).collect();

        for (index, event) in events[1..].iter().enumerate().rev() {
            if event.contains(PollFlags::POLLIN) {
                call::answer_next(listeners[index].as_fd(), |call| lock(policy).decide(call));
            } else if event.contains(PollFlags::POLLHUP) {
                listeners.remove(index);
            }
        }
        if !events[0].is_empty() {
            match descriptors::receive(line) {
                Ok((message, files)) if !message.is_empty() => listeners.extend(files),
                _ => return,
            }
        }
    }
}
