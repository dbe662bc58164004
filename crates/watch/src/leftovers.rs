//! Deals with the processes that outlive the command, so that none is left behind.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::agent;
use crate::job::Notice;
use crate::probe::{Stat, Tree};
use crate::signals::{self, Signals};

/// Time for helpers to notice that their parent has gone. It starts again while they are busy.
const GRACE: Duration = Duration::from_secs(1);
const LONGEST_GRACE: Duration = Duration::from_secs(15);
/// Clock ticks of processor time that count as being busy.
const BUSY_TICKS: u64 = 5;
const TIME_TO_DIE: Duration = Duration::from_secs(3);
/// Giving back hundreds of gigabytes, or a GPU, can take a killed process minutes.
const LONGEST_DEATH: Duration = Duration::from_secs(600);
const POLL_MILLISECONDS: u8 = 50;

/// With `channels`, a process that trains is part of the job, and is waited for.
pub(crate) fn settle(
    mut tree: Tree,
    channels: Option<PathBuf>,
    signals: &mut Signals,
    notify: &impl Fn(Notice<'_>),
) {
    let mut alive = || -> Vec<Stat> {
        signals::reap().for_each(drop);
        tree.members()
    };
    let started = Instant::now();
    let (mut last_busy, mut ticks, mut announced) = (started, None, false);
    let mut left = alive();
    while !left.is_empty() && last_busy.elapsed() < GRACE {
        let used: u64 = left.iter().map(|process| process.ticks).sum();
        let watched = channels.as_deref().map(agent::watched_processes).unwrap_or_default();
        let training =
            left.iter().any(|process| !process.is_worker() && watched.contains(&process.pid));
        // Importing torch from a slow disk takes next to no processor time.
        let is_busy = used >= *ticks.get_or_insert(used) + BUSY_TICKS
            || left.iter().any(|process| process.is_at_work && !process.is_worker());
        if training || is_busy && started.elapsed() < LONGEST_GRACE {
            (last_busy, ticks) = (Instant::now(), Some(used));
        }
        if training && !announced && started.elapsed() > GRACE * 2 {
            announced = true;
            notify(Notice::WaitingForBackground);
        }
        // Workers are of no use without their parent, and take five seconds to find that out.
        if signals::asks_to_stop(&signals.receive(POLL_MILLISECONDS))
            || left.iter().all(Stat::is_worker)
        {
            break;
        }
        left = alive();
    }

    let names: Vec<_> = left
        .iter()
        .filter(|process| !process.is_worker())
        .map(|process| process.name.clone())
        .collect();
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let (sent, mut told) = (Instant::now(), Vec::new());
        while !left.is_empty() && sent.elapsed() < TIME_TO_DIE {
            for process in left.iter().filter(|process| !told.contains(&process.pid)) {
                kill(Pid::from_raw(process.pid as i32), signal).ok();
            }
            told = left.iter().map(|process| process.pid).collect();
            signals.receive(POLL_MILLISECONDS);
            left = alive();
        }
    }
    if !names.is_empty() {
        notify(Notice::EndedLeftovers(&names));
    }
}

/// Returns whether there was any process to kill.
pub(crate) fn kill_all(tree: &mut Tree) -> bool {
    let members = tree.members();
    for process in &members {
        kill(Pid::from_raw(process.pid as i32), Signal::SIGKILL).ok();
    }
    !members.is_empty()
}

/// A new attempt needs the memory, ports and files of the old. Returns whether all of it has gone.
pub(crate) fn outlast(mut tree: Tree, signals: &mut Signals) -> bool {
    let started = Instant::now();
    while kill_all(&mut tree) {
        signals.receive(POLL_MILLISECONDS);
        if signals.forbid_a_restart() || started.elapsed() > LONGEST_DEATH {
            return false;
        }
    }
    signals::reap().for_each(drop);
    true
}
