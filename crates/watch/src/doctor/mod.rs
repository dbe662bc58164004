//! Measures a machine and a Python environment, for `doctor` and after a job's death.
//!
//! Whatever loads a package does so in a child process, so a crash or a hang is only a result.

mod libraries;
mod packages;
mod probes;

use std::path::Path;
use std::time::Duration;
use std::{env, io};

use oomless_diagnose::Suspicion;
use oomless_diagnose::record::{Checkup, Event, Interpreter, Machine, Record};

use crate::job::Job;
use crate::probe::{self, Sampler, Tree};
use crate::secrets::Secrets;
use crate::signals::Signals;
use packages::{Environment, is_on_path};
use probes::Stopped;

/// For each trial. They take a second or two.
pub const TRIAL_SECONDS: u64 = 20;

/// Each message reads on from the interpreter's name.
#[derive(Debug, thiserror::Error)]
pub enum CheckError {
    #[error("cannot be run: {0}. Name a Python with --python")]
    CannotRun(#[from] io::Error),
    #[error("did not answer as Python 3.8 or later would: {0}")]
    NoAnswer(String),
    #[error("was not started, for want of a temporary folder: {0}. Set TMPDIR")]
    NoFolder(io::Error),
    #[error("was stopped on request")]
    Stopped,
}

impl From<Stopped> for CheckError {
    fn from(_: Stopped) -> Self {
        Self::Stopped
    }
}

/// The interpreter that a user means: a program, the folder of an environment, or the usual one.
pub fn choose_python(given: Option<&Path>) -> String {
    match given {
        Some(folder) if folder.is_dir() => folder.join("bin/python").display().to_string(),
        Some(program) => program.display().to_string(),
        None if !is_on_path("python") && is_on_path("python3") => "python3".into(),
        None => "python".into(),
    }
}

/// Call this before the process has other threads: it takes over the signal mask.
pub fn check(python: &str, limit: Duration) -> (Result<Checkup, CheckError>, Machine) {
    let signals = Signals::block();
    // Before the probes take any memory or threads.
    let machine = machine();
    let driver = probe::ask_the_driver();
    let interpreter = Interpreter { executable: python.into(), ..Interpreter::default() };
    let checkup = signals.map_err(CheckError::from).and_then(|mut signals| {
        let mut environment = Environment::new(&interpreter, limit, &mut signals)?;
        let mut checkup = environment.survey()?;
        environment.try_out(&mut checkup, |_| true).map(|()| checkup)
    });
    let patience = if matches!(checkup, Err(CheckError::Stopped)) { Duration::ZERO } else { limit };
    (checkup, Machine { driver: driver(patience), ..machine })
}

fn cores() -> u64 {
    rustix::thread::sched_getaffinity(None).map_or(1, |cores| cores.count().into())
}

fn machine() -> Machine {
    let mut sampler = Sampler::new(Tree::new(), false);
    let now = sampler.sample(0.0, false);
    Machine {
        limits: sampler.limits,
        used: now.used,
        tasks: now.tasks,
        kernel_tasks: probe::kernel_tasks(),
        cores: cores(),
        pool: env::var("OMP_NUM_THREADS").ok().and_then(|count| count.parse().ok()),
        is_root: rustix::process::geteuid().is_root(),
        shm_used: now.shm,
        shm_error: tempfile::tempfile_in("/dev/shm").err().map(|error| error.kind().to_string()),
        visible: env::var("CUDA_VISIBLE_DEVICES").ok(),
        ..Machine::default()
    }
}

/// Checks the job's own environment, if it died as a faulty package would make it.
pub(crate) fn after_death(job: &Job, run: &Record, signals: &mut Signals) -> Option<Event> {
    let suspicion = Suspicion::of(run).filter(|_| !signals.forbid_a_restart())?;
    let interpreter = interpreter_of(job, run)?;
    let limit = Duration::from_secs(TRIAL_SECONDS);
    let mut environment = Environment::new(&interpreter, limit, signals).ok()?;
    let mut checkup = environment.survey().ok()?;
    let suspects = suspicion.worth_a_trial(run, &checkup);
    environment.try_out(&mut checkup, |name| suspects.iter().any(|it| it == name)).ok()?;
    let mut event = Event::Checkup(Box::new(checkup));
    Secrets::of(env::vars_os(), &job.command).remove_from(&mut event);
    Some(event)
}

/// That of the process that imported the most. Without the agent, the command if it is a Python.
fn interpreter_of(job: &Job, run: &Record) -> Option<Interpreter> {
    let told = run.processes.values().filter(|process| process.interpreter.is_some());
    let last = told.max_by_key(|process| (process.versions.len(), process.started as u64));
    last.and_then(|process| process.interpreter.clone()).or_else(|| {
        let executable = job.command[0].to_str()?;
        let version = executable.rsplit('/').next()?.strip_prefix("python")?;
        let is_python = version.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
        is_python.then(|| Interpreter { executable: executable.into(), ..Interpreter::default() })
    })
}
