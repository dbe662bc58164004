//! Makes a signal to oomless act as it would on the job alone.
//!
//! The job stays in our process group, so that the terminal treats it as it would without us. A
//! signal to the group therefore reaches it directly, and must not be passed on a second time.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{self, ExitStatus};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::Signal::{
    SIGALRM, SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTERM, SIGTSTP, SIGURG, SIGUSR1,
    SIGUSR2, SIGWINCH, SIGXCPU, SIGXFSZ,
};
use nix::sys::signal::{self, SigHandler, SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getpgid, getpgrp};

use crate::companion::Companion;

const STOPPING: [Signal; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];
const OTHERS: [Signal; 8] =
    [SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU, SIGURG, SIGWINCH, SIGTSTP, SIGCONT];
/// Schedulers signal a job's processes one by one. This lets the companion's turn come.
const SENDER_PAUSE: Duration = Duration::from_millis(20);
/// A job that fails this long after a request to stop has failed of something else.
const SHUTDOWN: Duration = Duration::from_secs(120);

static PIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

/// Rust's start-up ignores SIGPIPE, so what our caller chose must be read before `main`.
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_SIGPIPE: extern "C" fn() = {
    extern "C" fn note() {
        PIPE_WAS_IGNORED.store(set_ignored(SIGPIPE, true), Ordering::Relaxed);
    }
    note
};

/// Returns whether it was ignored before.
fn set_ignored(signal: Signal, ignored: bool) -> bool {
    let handler = if ignored { SigHandler::SigIgn } else { SigHandler::SigDfl };
    // SAFETY: neither disposition runs any code of ours.
    unsafe { signal::signal(signal, handler) == Ok(SigHandler::SigIgn) }
}

pub(crate) struct Signals {
    incoming: SignalFd,
    /// The mask that we were started with, and whether SIGCHLD was ignored.
    callers: (SigSet, bool),
    stop_requested: Option<Instant>,
    was_terminated: bool,
}

impl Signals {
    pub fn block() -> io::Result<Self> {
        // SIGXFSZ would end us when the record passes `ulimit -f`.
        let set: SigSet = STOPPING.into_iter().chain(OTHERS).chain([SIGCHLD, SIGXFSZ]).collect();
        let mask = set.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        // A second job must start as the first did.
        static CALLERS: OnceLock<(SigSet, bool)> = OnceLock::new();
        let callers = *CALLERS.get_or_init(|| (mask, set_ignored(SIGCHLD, false)));
        Ok(Self {
            callers,
            incoming: SignalFd::with_flags(&set, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?,
            stop_requested: None,
            was_terminated: false,
        })
    }

    /// Gives a new process the mask and dispositions that we were started with.
    pub fn restorer(&self) -> impl FnMut() -> io::Result<()> + Send + Sync + 'static {
        let (mask, child_was_ignored) = self.callers;
        move || {
            set_ignored(SIGCHLD, child_was_ignored);
            set_ignored(SIGPIPE, PIPE_WAS_IGNORED.load(Ordering::Relaxed));
            Ok(mask.thread_set_mask()?)
        }
    }

    /// The signals that have come, after waiting up to `timeout` for the first.
    pub fn receive(&mut self, timeout: impl Into<PollTimeout>) -> SigSet {
        poll(&mut [PollFd::new(self.incoming.as_fd(), PollFlags::POLLIN)], timeout).ok();
        let mut received = SigSet::empty();
        while let Ok(Some(info)) = self.incoming.read_signal() {
            received.extend(Signal::try_from(info.ssi_signo as i32));
        }
        if asks_to_stop(&received) {
            self.stop_requested = Some(Instant::now());
        }
        self.was_terminated |= received.contains(SIGTERM);
        received
    }

    pub fn asked_to_stop(&self) -> bool {
        self.stop_requested.is_some_and(|at| at.elapsed() < SHUTDOWN)
    }

    /// Ctrl-C may have been meant for a debugger, but SIGTERM stands however long the job takes.
    pub fn forbid_a_restart(&self) -> bool {
        self.was_terminated || self.asked_to_stop()
    }

    /// `resize` is called when the terminal's size may have changed, and says whether it had.
    pub fn relay_until_exit(
        &mut self,
        job: Pid,
        companion: Option<&Companion>,
        resize: impl Fn() -> bool,
    ) -> ExitStatus {
        let (mut suspend_asked, mut job_suspended) = (false, false);
        loop {
            let mut received = self.receive(PollTimeout::NONE);
            let resized = resize();
            if received.iter().any(|signal| signal != SIGCHLD) {
                thread::sleep(SENDER_PAUSE);
                received.extend(&self.receive(PollTimeout::ZERO));
                let widely_sent = companion.map_or_else(SigSet::empty, Companion::signals_seen);
                let in_our_group = getpgid(Some(job)) == Ok(getpgrp());
                for signal in
                    STOPPING.into_iter().chain(OTHERS).filter(|&signal| received.contains(signal))
                {
                    // The job may have asked for the size before its own terminal had it.
                    if !(in_our_group && widely_sent.contains(signal))
                        || signal == SIGWINCH && resized
                    {
                        signal::kill(job, signal).ok();
                    }
                }
                suspend_asked =
                    received.contains(SIGTSTP) || suspend_asked && !received.contains(SIGCONT);
            }
            for (_, status) in reap().filter(|(pid, _)| *pid == job) {
                if status.stopped_signal().is_none() && !status.continued() {
                    self.receive(PollTimeout::ZERO);
                    return status;
                }
                job_suspended = !status.continued();
            }
            if suspend_asked && job_suspended {
                suspend_asked = false;
                raise_by_default(SIGTSTP);
            }
        }
    }
}

pub(crate) fn asks_to_stop(received: &SigSet) -> bool {
    STOPPING.iter().any(|&signal| received.contains(signal))
}

/// Between two attempts. Other signals were meant for the one that has gone, and are dropped.
pub(crate) fn stop_is_pending() -> bool {
    Signals::block().is_ok_and(|mut signals| asks_to_stop(&signals.receive(PollTimeout::ZERO)))
}

/// The children that have ended, stopped or continued.
pub(crate) fn reap() -> impl Iterator<Item = (Pid, ExitStatus)> {
    std::iter::from_fn(|| {
        let mut status = 0;
        // SAFETY: `status` outlives the call. nix's wrapper cannot report a real-time signal.
        let pid = unsafe {
            libc::waitpid(-1, &mut status, libc::WNOHANG | libc::WUNTRACED | libc::WCONTINUED)
        };
        (pid > 0).then(|| (Pid::from_raw(pid), ExitStatus::from_raw(status)))
    })
}

fn raise_by_default(signal: Signal) {
    let set = SigSet::from(signal);
    set_ignored(signal, false);
    signal::raise(signal).ok();
    set.thread_unblock().ok();
    set.thread_block().ok();
}

/// Ends this process as the job ended: with its exit code, or by its signal.
pub fn exit_like(status: ExitStatus) -> ! {
    if let Some(signal) = status.signal().and_then(|number| Signal::try_from(number).ok()) {
        // Our core would overwrite the job's.
        prctl::set_dumpable(false).ok();
        raise_by_default(signal);
    }
    process::exit(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)))
}
