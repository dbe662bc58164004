//! Starts the job, stands between it and its caller, and waits for its end.

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::Instant;
use std::{env, io};

use nix::sys::prctl;
use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use oomless_diagnose::Bytes;
use oomless_diagnose::record::{End, Record};

use crate::agent::Agent;
use crate::companion::Companion;
use crate::output::Output;
use crate::probe::{self, Sampler, Tree};
use crate::rehearsal::Stage;
use crate::restarts::Attempt;
use crate::sandbox::SandboxError;
use crate::signals::Signals;
use crate::watcher::Watcher;
use crate::{doctor, leftovers, overflow, recorder};

/// A command to run.
#[derive(Clone, Debug, Default)]
pub struct Job {
    /// The program and its arguments. It must not be empty.
    pub command: Vec<OsString>,
    /// Where to keep the record, if not in the user's state folder.
    pub record: Option<PathBuf>,
    /// How much host memory each process may spill into when its card is full.
    pub overflow: Option<Bytes>,
    pub attempt: Attempt,
}

/// What the user should hear of before the end.
#[derive(Debug)]
pub enum Notice<'a> {
    /// The job sits at its memory limit and makes no progress.
    Stalled(&'a Record),
    /// One line that says when something will run out.
    Forecast(&'a str),
    /// The command has ended well, but training that it started goes on.
    WaitingForBackground,
    /// The rehearsal filled its card, and is about to run again on one that never fills.
    MeasuringTheNeed,
    /// These processes outlived the command, and were ended.
    EndedLeftovers(&'a [String]),
}

#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub record: Record,
    /// Where the record is, or why it could not be kept.
    pub stored: io::Result<PathBuf>,
    pub(crate) was_asked_to_stop: bool,
    pub(crate) was_ended_stalled: bool,
    pub(crate) has_survivors: bool,
}

/// Each message reads on from the program's name.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("command not found")]
    NotFound,
    #[error("cannot be run: {0}")]
    CannotRun(#[from] io::Error),
    #[error("was not started, for want of a temporary folder: {0}. Set TMPDIR")]
    NoFolder(io::Error),
    #[error(transparent)]
    Sandbox(#[from] SandboxError),
    #[error(transparent)]
    Overflow(#[from] overflow::TooLarge),
}

impl StartError {
    /// The status that a shell gives.
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::NotFound => 127,
            Self::CannotRun(_) | Self::NoFolder(_) | Self::Sandbox(_) => 126,
            Self::Overflow(_) => 2,
        }
    }
}

impl Job {
    /// One attempt.
    pub(crate) fn supervise(
        &self,
        mut stage: Option<&mut Stage>,
        notify: &(impl Fn(Notice<'_>) + Sync),
    ) -> Result<Finished, StartError> {
        let mut signals = Signals::block()?;
        let is_rehearsal = stage.is_some();
        self.attempt.remedies.set_descriptor_limit();
        // Orphans stay in our tree. Where that is refused, they are only not followed.
        prctl::set_child_subreaper(true).ok();

        let (mut command, agent) = match &mut stage {
            Some(stage) => {
                let agent = Agent::new(true).map_err(StartError::NoFolder)?;
                (stage.command(&self.command, agent.folder())?, Some(agent))
            }
            None => {
                let mut command = Command::new(&self.command[0]);
                command.args(&self.command[1..]);
                match Agent::new(self.overflow.is_some()) {
                    Err(error) if self.overflow.is_some() => {
                        return Err(StartError::NoFolder(error));
                    }
                    // With no folder for it, a job that is only watched runs without the agent.
                    agent => (command, agent.ok()),
                }
            }
        };
        command.envs(&self.attempt.remedies.environment);
        agent.iter().for_each(|agent| agent.offer_to(&mut command));
        let mut tree = Tree::new();
        if let Some((size, agent)) = self.overflow.zip(agent.as_ref()) {
            let gpus = stage.as_ref().map(|stage| stage.gpus());
            overflow::check(
                size,
                &self.command,
                gpus.or_else(probe::gpu_count),
                probe::room(&tree),
            )?;
            overflow::offer_to(&mut command, size, agent.folder()).map_err(StartError::NoFolder)?;
        }
        let (output, texts) = match stage.as_ref().is_some_and(|stage| stage.is_unseen()) {
            true => Output::discard(&mut command),
            false => Output::attach(&mut command),
        };
        let companion =
            Companion::start(output.streams()).inspect(|companion| tree.leave_out(companion.pid()));
        let channels = agent.as_ref().map(Agent::channels_folder);
        let watcher = Watcher::new(self, Sampler::new(tree.clone(), stage.is_none()), agent, texts);
        let started = Instant::now();
        let job = spawn(command, &signals)?;
        let relays = output.start();
        // We keep a file open for each of the job's processes. The job already has its own limit.
        getrlimit(RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(RLIMIT_NOFILE, hard, hard)).ok();

        let (has_exited, ended_stalled) = (AtomicBool::new(false), AtomicBool::new(false));
        let notify = &|notice: Notice<'_>| match notice {
            // It is short of the memory that it would need to end by itself, so it is not asked to.
            Notice::Stalled(_) if self.attempt.has_spare && !has_exited.load(Ordering::SeqCst) => {
                ended_stalled.store(true, Ordering::SeqCst);
                // The command goes first, or a wrapper could outlive its child and end well.
                kill(job, Signal::SIGKILL).ok();
                leftovers::kill_all(&mut tree.clone());
            }
            notice => notify(notice),
        };
        let mut has_survivors = false;
        let (tell_end, end_told) = mpsc::channel();
        let (status, end, watched) = thread::scope(|scope| {
            let watching =
                thread::Builder::new().spawn_scoped(scope, || watcher.watch(end_told, notify));
            let status = signals.relay_until_exit(job, companion.as_ref(), || relays.resize());
            has_exited.store(true, Ordering::SeqCst);
            let end = End {
                seconds: started.elapsed().as_secs_f64(),
                exit_code: status
                    .code()
                    .or(status.signal().map(|signal| 128 + signal))
                    .unwrap_or(1),
                signal: status.signal(),
                interrupted: !status.success() && signals.asked_to_stop()
                    || status.signal() == Some(libc::SIGPIPE),
            };
            let channels = channels.filter(|_| status.success());
            leftovers::settle(tree.clone(), channels, &mut signals, notify);
            if self.attempt.has_spare && !status.success() {
                has_survivors = !leftovers::outlast(tree.clone(), &mut signals);
            }
            stage.into_iter().for_each(Stage::finish);
            relays.finish();
            tell_end.send(end.clone()).ok();
            (status, end, watching.ok().and_then(|watching| watching.join().ok()))
        });
        let unwatched = || {
            (
                Record {
                    end: Some(end),
                    restarts: self.attempt.restarts.clone(),
                    ..Record::default()
                },
                Err(io::Error::other("watching failed")),
            )
        };
        let (mut record, mut stored) = watched.unwrap_or_else(unwatched);
        // A rehearsed job's packages may run only inside its sandbox.
        if !is_rehearsal && let Some(event) = doctor::after_death(self, &record, &mut signals) {
            stored = stored.and_then(|path| recorder::add_to(path, &event));
            record.apply(event);
        }
        Ok(Finished {
            status,
            record,
            stored,
            was_asked_to_stop: signals.forbid_a_restart(),
            was_ended_stalled: ended_stalled.into_inner(),
            has_survivors,
        })
    }
}

/// Takes the command by value, so that our copies of the job's output ends are closed.
fn spawn(mut command: Command, signals: &Signals) -> Result<Pid, StartError> {
    // SAFETY: the closure only calls sigaction and sigprocmask, which are safe after a fork.
    unsafe { command.pre_exec(signals.restorer()) };
    match command.spawn() {
        Ok(child) => Ok(Pid::from_raw(child.id() as i32)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Err(StartError::NotFound),
        Err(error) => Err(error.into()),
    }
}

/// Puts a path first in a list that the job inherits.
pub(crate) fn prepend(command: &mut Command, variable: &str, first: PathBuf) {
    let set = command.get_envs().find(|(name, _)| *name == variable);
    let rest = set.map_or_else(|| env::var_os(variable), |(_, value)| value.map(Into::into));
    let mut list = first.into_os_string();
    if let Some(rest) = rest.filter(|rest| !rest.is_empty()) {
        list.extend([":".as_ref(), rest.as_os_str()]);
    }
    command.env(variable, list);
}
