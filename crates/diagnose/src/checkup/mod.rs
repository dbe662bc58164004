//! The rules of `doctor`: pure functions from a checkup to findings. `run` uses them after a death.

pub(crate) mod death;
pub(crate) mod decoder;
mod gpus;
mod machine;
mod mend;
mod packages;
mod pairs;
mod trial;

use std::cmp::Reverse;

pub use death::Suspicion;
pub use packages::EXERCISED;

use crate::record::{Checkup, Machine, Package};
use crate::{Finding, Report};

/// What one check came to.
pub(crate) enum Verdict {
    Sound(String),
    Faulty(Vec<Finding>),
    /// It was not there to check.
    Absent(String),
    /// It was there, and could not be checked.
    Failed(String),
}

impl Checkup {
    /// The packages that must match torch.
    pub fn extensions(&self) -> impl Iterator<Item = &Package> {
        self.packages.iter().filter(|package| !["torch", "av"].contains(&package.name.as_str()))
    }
}

/// `checkup` is an error if the Python could not be asked. The machine is judged all the same.
pub fn explain_checkup(checkup: Result<&Checkup, String>, machine: &Machine) -> Report {
    let mut verdicts = Vec::new();
    if let Ok(checkup) = checkup {
        let Checkup { python, .. } = checkup;
        verdicts.push(Verdict::Sound(format!("Python {} ({})", python.version, python.executable)));
        verdicts.push(packages::torch(checkup));
        verdicts.extend(checkup.extensions().map(|package| packages::extension(checkup, package)));
        let absent = EXERCISED[1..].iter().filter(|name| checkup.package(name).is_none());
        verdicts.extend(absent.map(|name| Verdict::Absent((*name).to_owned())));
        verdicts.push(decoder::check(checkup, machine));
    }
    verdicts.extend(machine::all(machine));
    verdicts.extend(gpus::all(checkup.clone().unwrap_or(&Checkup::default()), machine));

    let (mut report, mut failed) = (Report::default(), Vec::from_iter(checkup.err()));
    for verdict in verdicts {
        match verdict {
            Verdict::Sound(what) => report.checked.push(what),
            Verdict::Faulty(findings) => report.findings.extend(findings),
            Verdict::Absent(what) => report.not_there.push(what),
            Verdict::Failed(what) => failed.push(what),
        }
    }
    report.findings.sort_by_key(|finding| Reverse(finding.confidence));
    report.reason = (!failed.is_empty()).then(|| format!("Could not check {}.", failed.join(", ")));
    report
}
