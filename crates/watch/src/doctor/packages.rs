//! Surveys a Python environment, and puts its packages to the trial.

use std::env;
use std::time::Duration;

use oomless_diagnose::EXERCISED;
use oomless_diagnose::record::{Checkup, Ending, Interpreter, Package, Python, Trial};
use serde::Deserialize;
use serde_json::json;

use super::probes::{Probes, Running};
use super::{CheckError, cores, libraries};
use crate::signals::Signals;

const TOOLS: [&str; 5] = ["uv", "conda", "mamba", "micromamba", "apt-get"];
/// Starting Python and importing torch get this many times a trial's limit. Disks can be slow.
const PATIENCE: u32 = 3;
/// Two, so that a hang holds up nothing else. Each can take some hundred MiB.
const AT_ONCE: (u64, u64) = (2, 4);

#[derive(Deserialize)]
struct Survey {
    python: Python,
    cuda: Option<u32>,
    found: Vec<Found>,
}

#[derive(Deserialize)]
struct Found {
    #[serde(flatten)]
    package: Package,
    files: Vec<String>,
}

pub(super) struct Environment<'a> {
    probes: Probes<'a>,
    /// For each trial.
    limit: Duration,
    signals: &'a mut Signals,
}

impl<'a> Environment<'a> {
    pub fn new(
        interpreter: &'a Interpreter,
        limit: Duration,
        signals: &'a mut Signals,
    ) -> Result<Self, CheckError> {
        Ok(Self {
            probes: Probes::unpack(interpreter).map_err(CheckError::NoFolder)?,
            limit,
            signals,
        })
    }

    /// What is installed. Nothing has been tried yet.
    pub fn survey(&mut self) -> Result<Checkup, CheckError> {
        let known = [&EXERCISED[..], &["av"]].concat();
        let running = self.probes.start("survey", json!({ "known": known }))?;
        let (ending, _) = running.wait(self.limit * PATIENCE, self.signals)?;
        let Some(Survey { python, cuda, found }) = self.probes.notes("survey") else {
            let log = String::from_utf8_lossy(&self.probes.log("survey")).into_owned();
            let last = log.lines().last().map(|line| line.chars().take(200).collect());
            let silent = if ending == Ending::Hung { "it hung" } else { "it said nothing" };
            return Err(CheckError::NoAnswer(last.unwrap_or(silent.into())));
        };
        let packages = found.into_iter().filter_map(|Found { package, files }| {
            // A name goes into commands, where it must not look like an option.
            package.name.starts_with(|c: char| c.is_ascii_alphanumeric()).then_some(())?;
            let is_extension = !["torch", "av"].contains(&package.name.as_str());
            let libraries =
                if is_extension { libraries::linking_torch(&files) } else { Vec::new() };
            (known.contains(&package.name.as_str()) || !libraries.is_empty())
                .then_some(Package { libraries, ..package })
        });
        let mut packages: Vec<_> = packages.collect();
        packages.sort_by(|a, b| a.name.cmp(&b.name));
        let tools = TOOLS.into_iter().filter(|tool| is_on_path(tool)).map(str::to_owned).collect();
        let is_root = rustix::process::geteuid().is_root();
        Ok(Checkup { python: Python { tools, is_root, ..python }, cuda, packages })
    }

    /// Fills in the trials of the packages that are `wanted`, and torch's if one of them needs it.
    pub fn try_out(
        &mut self,
        checkup: &mut Checkup,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<(), CheckError> {
        let is_wanted = |name| wanted(name) && checkup.package(name).is_some();
        let decoder =
            is_wanted("av").then(|| self.probes.start("decoder", json!({}))).transpose()?;
        let needs_torch = is_wanted("torch") || checkup.extensions().any(|it| wanted(&it.name));
        let chosen = |package: &Package| match package.name.as_str() {
            "av" => false,
            name => name == "torch" || wanted(name),
        };
        let with_torch = needs_torch && checkup.package("torch").is_some();
        let trials = with_torch.then(|| self.start_trials(checkup, chosen)).transpose()?;

        let decoded = decoder.map(|it| self.finish("decoder", it, self.limit)).transpose()?;
        let patience = self.limit * PATIENCE;
        let imported = trials.map(|it| self.finish("trials", it, patience)).transpose()?;
        for (index, package) in checkup.packages.iter_mut().enumerate() {
            package.trial = match package.name.as_str() {
                "av" => decoded.clone(),
                "torch" if imported.as_ref().is_some_and(|it| it.ending != Ending::Passed) => {
                    imported.clone()
                }
                _ => self.probes.trial(&index.to_string()),
            };
            for (number, library) in package.libraries.iter_mut().enumerate() {
                library.trial = self.probes.trial(&format!("{index}-{number}"));
            }
        }
        Ok(())
    }

    fn start_trials(
        &self,
        checkup: &Checkup,
        chosen: impl Fn(&Package) -> bool,
    ) -> Result<Running, CheckError> {
        let stem = |name: String| self.probes.stem(&name).to_string_lossy().into_owned();
        let (mut wholes, mut parts) = (Vec::new(), Vec::new());
        for (index, package) in checkup.packages.iter().enumerate().filter(|(_, it)| chosen(it)) {
            let whole = EXERCISED.contains(&package.name.as_str()).then(|| stem(index.to_string()));
            wholes.extend(whole.iter().map(|stem| json!({ "stem": stem, "name": package.name })));
            parts.extend(package.libraries.iter().enumerate().map(|(number, library)| {
                json!({
                    "stem": stem(format!("{index}-{number}")),
                    "libraries": libraries::with_siblings(library, &package.libraries),
                    "needs_ffmpeg": library.needs_ffmpeg(),
                    "unless": whole,
                })
            }));
        }
        // torchvision takes longest, and is last by name.
        wholes.reverse();
        wholes.append(&mut parts);
        let at_once = cores().clamp(AT_ONCE.0, AT_ONCE.1);
        let plan =
            json!({ "trials": wholes, "at_once": at_once, "seconds": self.limit.as_secs_f64() });
        Ok(self.probes.start("trials", plan)?)
    }

    /// The trial that is a probe's own process. If it noted no ending, the process's stands.
    fn finish(
        &mut self,
        name: &str,
        running: Running,
        patience: Duration,
    ) -> Result<Trial, CheckError> {
        let (ending, signal) = running.wait(patience, self.signals)?;
        let trial = self.probes.trial(name).unwrap_or_default();
        Ok(if trial.ending == Ending::Crashed { Trial { ending, signal, ..trial } } else { trial })
    }
}

pub(super) fn is_on_path(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|it| it.join(program).is_file())
}
