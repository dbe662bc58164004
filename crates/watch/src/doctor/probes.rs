//! Runs the Python probes, and reads what they leave behind.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use oomless_diagnose::log;
use oomless_diagnose::record::{Ending, Interpreter, Trial};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tempfile::TempDir;

use crate::signals::{self, Signals};

macro_rules! source {
    ($name:literal) => {
        ($name, include_str!(concat!("../../../../python/oomless/_doctor/", $name)))
    };
}

/// The probes travel inside the command, so the environment need not have oomless.
const SOURCES: [(&str, &str); 5] = [
    source!("__init__.py"),
    source!("decoder.py"),
    source!("exercises.py"),
    source!("survey.py"),
    source!("trials.py"),
];
const PACKAGE: &str = "_oomless_doctor";
/// Thread pools start by the core, and the limit on threads may be what is wrong.
const ONE_THREAD: [(&str, &str); 2] = [("OMP_NUM_THREADS", "1"), ("OPENBLAS_NUM_THREADS", "1")];
const POLL_MILLISECONDS: u8 = 20;
const LONGEST_LOG: u64 = 1 << 20;
const MOST_CLUES: usize = 8;

pub(super) struct Probes<'a> {
    folder: TempDir,
    interpreter: &'a Interpreter,
}

/// A probe's process. It and all that it started end when this is dropped.
pub(super) struct Running {
    child: Child,
    stem: PathBuf,
}

impl Drop for Running {
    fn drop(&mut self) {
        killpg(Pid::from_raw(self.child.id() as i32), Signal::SIGKILL).ok();
        self.child.try_wait().ok();
    }
}

/// The user or the scheduler asked us to stop.
#[derive(Debug)]
pub struct Stopped;

impl<'a> Probes<'a> {
    pub fn unpack(interpreter: &'a Interpreter) -> io::Result<Self> {
        let make =
            |place: PathBuf| tempfile::Builder::new().prefix("oomless-doctor-").tempdir_in(place);
        let folder = make(std::env::temp_dir()).or_else(|_| make("/dev/shm".into()))?;
        let package = folder.path().join(PACKAGE);
        fs::create_dir(&package)?;
        for (name, source) in SOURCES {
            fs::write(package.join(name), source)?;
        }
        fs::write(
            folder.path().join("__main__.py"),
            format!("import {PACKAGE}\n{PACKAGE}.main()\n"),
        )?;
        Ok(Self { folder, interpreter })
    }

    /// What the files of one probe or trial are named after.
    pub fn stem(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn start(&self, probe: &str, mut plan: Value) -> io::Result<Running> {
        let Interpreter { executable, folder, path, variables } = self.interpreter;
        let stem = self.stem(probe);
        plan["path"] = path.as_slice().into();
        fs::write(stem.with_extension("plan"), plan.to_string())?;
        let log = File::options().create(true).append(true).open(stem.with_extension("log"))?;
        let mut command = Command::new(executable);
        command.arg(self.folder.path()).arg(probe).arg(&stem).envs(variables).envs(ONE_THREAD);
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).process_group(0);
        if let Some(folder) = folder {
            command.current_dir(folder);
        }
        Ok(Running { child: command.spawn()?, stem })
    }

    /// All of a probe's notes as one value. A later field replaces an earlier.
    pub fn notes<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        let text = fs::read_to_string(self.stem(name).with_extension("notes")).ok()?;
        let notes = text.lines().filter_map(|line| serde_json::from_str::<Map<_, _>>(line).ok());
        serde_json::from_value(Value::Object(notes.flatten().collect())).ok()
    }

    pub fn log(&self, name: &str) -> Vec<u8> {
        let mut bytes = Vec::new();
        let file = File::open(self.stem(name).with_extension("log"));
        file.and_then(|file| file.take(LONGEST_LOG).read_to_end(&mut bytes)).ok();
        bytes
    }

    /// `None` if it never began.
    pub fn trial(&self, name: &str) -> Option<Trial> {
        let mut trial: Trial = self.notes(name)?;
        if trial.ending != Ending::Passed {
            trial.clues = log::read(self.log(name).as_slice()).unwrap_or_default();
            trial.clues.truncate(MOST_CLUES);
        }
        Some(trial)
    }
}

impl Running {
    /// How long it has waited for a core. On a busy machine that is no hang.
    fn queued(&self) -> Duration {
        let stat = fs::read_to_string(format!("/proc/{}/schedstat", self.child.id()));
        let nanoseconds = stat.ok().and_then(|stat| stat.split(' ').nth(1)?.parse().ok());
        Duration::from_nanos(nanoseconds.unwrap_or(0))
    }

    /// Waits until it ends, or has noted nothing for `patience`. Returns how, were it a trial.
    pub fn wait(
        mut self,
        patience: Duration,
        signals: &mut Signals,
    ) -> Result<(Ending, Option<i32>), Stopped> {
        let (mut noted, mut since) = (0, Instant::now());
        while since.elapsed() < patience || since.elapsed() < patience + self.queued() {
            match self.child.try_wait() {
                Ok(None) => {}
                Ok(Some(status)) => return Ok((Ending::Crashed, status.signal())),
                Err(_) => return Ok((Ending::Crashed, None)),
            }
            if signals::asks_to_stop(&signals.receive(POLL_MILLISECONDS)) {
                return Err(Stopped);
            }
            let length = fs::metadata(self.stem.with_extension("notes")).map_or(0, |it| it.len());
            if std::mem::replace(&mut noted, length) != length {
                since = Instant::now();
            }
        }
        Ok((Ending::Hung, None))
    }
}
