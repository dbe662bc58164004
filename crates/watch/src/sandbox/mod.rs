//! Keeps a rehearsal from changing anything.
//!
//! With `namespaces`, the job sees every file, its writes land in `scratch`, and it has a loopback
//! of its own. Without them, Landlock (`rules`) denies the writes. The `gate` decides the few system
//! calls that neither can. All is made ready beforehand, and the job steps into it between fork and
//! exec (`entry`), so it is our child like any other.
//!
//! This guards against a script that believes it is training, not against one that means harm.

mod descriptors;
mod discarded;
mod entry;
mod gate;
mod namespaces;
mod openings;
mod rules;
mod scratch;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::{env, io};

use oomless_diagnose::record::Isolation;
use oomless_plan::profile::Offers;

use entry::Entry;
use gate::{Files, Gate, Moves, Policy, Sockets};
use namespaces::Namespaces;
pub(crate) use namespaces::become_builder_if_asked;
use openings::Opened;
pub use openings::Openings;
use scratch::Scratch;

/// The only devices that the job may open, besides its terminals.
const DEVICES: [&str; 6] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
const SHARED_MEMORY: &str = "/dev/shm";

#[derive(Debug, thiserror::Error)]
pub enum SandboxError {
    #[error(
        "cannot keep the script from changing your files, so it was not started. \
         Namespaces are not usable ({namespaces}), and nor is Landlock ({landlock}). \
         Allow user namespaces (in Docker: --security-opt seccomp=unconfined \
         --security-opt apparmor=unconfined), or use Linux 5.13 or later with Landlock enabled"
    )]
    Unavailable { namespaces: io::Error, landlock: io::Error },
    #[error("cannot open {} to the script: {source}. Check the path after --write", path.display())]
    Opening { path: PathBuf, source: io::Error },
    #[error("cannot make a scratch folder: {0}. Set TMPDIR to a folder that you can write to")]
    Scratch(io::Error),
    #[error("cannot find the current folder: {0}. Change to one that exists")]
    CurrentFolder(io::Error),
}

/// Dropping it removes the scratch folder. The fields are in the order in which they must go.
pub(crate) struct Sandbox {
    gate: Option<Gate>,
    entry: Arc<Entry>,
    namespaces: Option<Namespaces>,
    scratch: Scratch,
    current_folder: PathBuf,
}

impl Sandbox {
    /// `own` is a folder that the job really shares with us.
    pub fn new(openings: &Openings, own: &Path) -> Result<Self, SandboxError> {
        let current_folder = env::current_dir().map_err(SandboxError::CurrentFolder)?;
        let opened = Opened::find(openings.paths.iter().map(PathBuf::as_path).chain([own]))?;
        let scratch = Scratch::new().map_err(SandboxError::Scratch)?;
        let network = openings.network;

        let (namespaces, (gate, entry)) = match with_layers(&scratch, &opened, network) {
            Ok((namespaces, gate, entry)) => (Some(namespaces), (gate, entry)),
            Err(namespaces) => match with_denial(&scratch, &opened, network) {
                Ok((gate, entry)) => (None, (Some(gate), entry)),
                Err(landlock) => return Err(SandboxError::Unavailable { namespaces, landlock }),
            },
        };
        Ok(Self { gate, entry: Arc::new(entry), namespaces, scratch, current_folder })
    }

    /// If the job cannot be confined, spawning it fails.
    pub fn command(&self, argv: &[OsString]) -> Command {
        let mut command = Command::new(&argv[0]);
        command.args(&argv[1..]);
        if self.namespaces.is_none() {
            command.env("TMPDIR", self.scratch.temporary());
        }
        let entry = Arc::clone(&self.entry);
        // SAFETY: `enter` only makes system calls. It takes no lock and does not allocate.
        unsafe { command.pre_exec(move || entry.enter()) };
        command
    }

    /// Call this after the job has ended. It lets out the `profiles` that the job still had.
    pub fn outcome(&self, profiles: Offers) -> Isolation {
        let mut changed = match &self.namespaces {
            Some(namespaces) => namespaces.changed(),
            None => self.gate.as_ref().map(Gate::denied).unwrap_or_default(),
        };
        let (mut kept_profiles, mut lost_profiles) = (Vec::new(), Vec::new());
        changed.retain(|path| {
            match profiles.accept(path) {
                Some(Ok(())) => kept_profiles.push(path.display().to_string()),
                Some(Err(error)) => lost_profiles.push(error.to_string()),
                None => return true,
            }
            false
        });
        let (discarded_files, some_discarded) = discarded::summary(changed, &self.current_folder);
        Isolation {
            writes_denied: self.namespaces.is_none(),
            discarded_files,
            some_discarded: some_discarded.iter().map(|path| path.display().to_string()).collect(),
            wanted_network: self.gate.as_ref().is_some_and(Gate::wanted_network),
            kept_profiles,
            lost_profiles,
        }
    }
}

fn with_layers(
    scratch: &Scratch,
    opened: &Opened,
    network: bool,
) -> io::Result<(Namespaces, Option<Gate>, Entry)> {
    let namespaces = Namespaces::build(scratch.path(), opened, network)?;
    // The namespaces hold without the gate or Landlock, so each is used only where it is offered.
    let gate = Gate::open(Policy {
        sockets: (!network).then(Sockets::in_own_network),
        moves: (!namespaces.renames_folders()).then(|| Moves::new(opened)),
        files: None,
    })
    .ok();
    let entry = Entry {
        namespaces: Some(namespaces.door()?),
        ruleset: rules::signals_only(),
        gate: gate.as_ref().map(Gate::door).transpose()?,
    };
    Ok((namespaces, gate, entry))
}

fn with_denial(scratch: &Scratch, opened: &Opened, network: bool) -> io::Result<(Gate, Entry)> {
    let mut opened = opened.clone();
    opened.existing.push(scratch.temporary());
    let ruleset = rules::deny_writes(&opened)?;
    let gate = Gate::open(Policy {
        sockets: (!network).then(Sockets::in_shared_network),
        moves: None,
        files: Some(Files::new(opened)),
    })?;
    let entry = Entry { namespaces: None, ruleset: Some(ruleset), gate: Some(gate.door()?) };
    Ok((gate, entry))
}

/// Says what was being done when a call failed.
trait During<T> {
    fn during(self, action: &str) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, action: &str) -> io::Result<T> {
        self.map_err(|error| io::Error::other(format!("{action}: {}", error.into())))
    }
}
