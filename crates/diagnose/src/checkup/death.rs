//! Ties a job's death to a faulty package. One that the job never touched is not blamed.

use super::Verdict;
use super::packages::{self, EXERCISED};
use super::trial::undefined_symbol;
use crate::record::{Checkup, Ending, Package, Python, Record, Stage};
use crate::rules::first_clue;
use crate::{Cause, Clue, Confidence, Finding, explain_run};

/// Built for another torch, it is known to end in `std::bad_alloc`.
const USUAL_SUSPECT: &str = "torchcodec";
/// SIGILL, SIGABRT and SIGSEGV.
const CRASHES: [i32; 3] = [4, 6, 11];
/// How Python and the extensions say that native code could not be loaded.
const NOT_LOADED: [&str; 4] = ["ImportError", "ould not load", "ailed to load", "shared object"];

/// What a death gives reason to check.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Suspicion {
    Decoder,
    Mismatch,
}

impl Suspicion {
    /// `None` for a job that ended well, or of something that no package explains.
    pub fn of(run: &Record) -> Option<Self> {
        run.end.as_ref().filter(|end| end.exit_code != 0 && !end.interrupted)?;
        let report = explain_run(run);
        match report.findings.iter().find(|finding| !finding.survived)?.cause {
            Cause::DecoderExhaustion => Some(Self::Decoder),
            Cause::AbiMismatch | Cause::HostAllocFailed | Cause::NotMemory | Cause::WorkerDied => {
                Sign::of(run).map(|_| Self::Mismatch)
            }
            _ => None,
        }
    }

    /// The packages that are worth a trial. There are none where the versions tell enough.
    pub fn worth_a_trial(self, run: &Record, surveyed: &Checkup) -> Vec<String> {
        let Some(sign) = Sign::of(run).filter(|_| self == Self::Mismatch) else {
            return vec!["av".into()];
        };
        let checkup = completed(run, surveyed.clone());
        let is_settled = checkup.extensions().any(|package| {
            Tie::of(run, package)
                .is_some_and(|tie| sign.settles(tie, package) && sign != Sign::NotLoaded)
                && packages::built_for_another(&checkup, package).is_some()
        });
        // The agent would have seen these, had the job imported them.
        let is_watched = run.processes.values().any(|process| !process.versions.is_empty());
        let is_clear = |package: &Package| {
            is_watched && EXERCISED.contains(&package.name.as_str()) || sign == Sign::NotLoaded
        };
        let worth = |package: &&Package| Tie::of(run, package).is_some() || !is_clear(package);
        let suspects = surveyed.extensions().filter(|_| !is_settled).filter(worth);
        suspects.map(|package| package.name.clone()).collect()
    }
}

/// The ways in which a mismatch kills.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Sign {
    /// The message itself speaks of one.
    Said,
    BadAlloc,
    NotLoaded,
    Crash,
}

impl Sign {
    pub fn of(run: &Record) -> Option<Self> {
        let end = run.end.as_ref().filter(|end| end.exit_code != 0 && !end.interrupted)?;
        let clue = first_clue(run);
        let crashed = |clue: &Clue| {
            matches!(clue.sign.as_str(), "segfault" | "abort")
                || clue.quote.contains("terminate called")
                || clue.quote.contains("signal: Aborted")
        };
        Some(match clue {
            Some(clue) if clue.sign.starts_with("bad-alloc") => Self::BadAlloc,
            Some(clue) if clue.cause == Cause::AbiMismatch => Self::Said,
            Some(clue) if crashed(clue) => Self::Crash,
            Some(clue) if NOT_LOADED.iter().any(|words| clue.quote.contains(words)) => {
                Self::NotLoaded
            }
            Some(clue) if clue.cause != Cause::WorkerDied => return None,
            _ => CRASHES.contains(&(end.exit_code - 128)).then_some(Self::Crash)?,
        })
    }

    /// Whether what is wrong with a package could have caused this death.
    fn fits(self, tie: Tie, checkup: &Checkup, package: &Package) -> bool {
        let failed = package.failed_trial().map(|(_, trial)| trial);
        match self {
            // These messages say where they come from, so one that was only loaded is not meant.
            Self::Said => tie > Tie::Loaded,
            Self::NotLoaded => tie > Tie::Loaded && failed.is_some(),
            Self::BadAlloc | Self::Crash => {
                let crashed = failed
                    .is_some_and(|it| it.ending == Ending::Crashed || it.stage == Stage::Worker);
                let works = package.trial.as_ref().is_some_and(|trial| trial.passed());
                let is_suspect = !works || tie > Tie::Loaded || package.name == USUAL_SUSPECT;
                crashed || is_suspect && packages::built_for_another(checkup, package).is_some()
            }
        }
    }

    /// Whether a faulty package with this tie to the death is surely its cause.
    fn settles(self, tie: Tie, package: &Package) -> bool {
        tie > Tie::Loaded || self == Self::BadAlloc && package.name == USUAL_SUSPECT
    }
}

/// What links a package to the death, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Tie {
    Loaded,
    /// Its trial failed with the job's own message.
    SameFailure,
    /// It is in the stack, the message or the line of the death.
    Named,
}

impl Tie {
    fn of(run: &Record, package: &Package) -> Option<Self> {
        let name = package.name.as_str();
        let first = first_clue(run);
        let names = |text: &str| {
            let mut words = text.split(|c: char| !c.is_alphanumeric() && c != '_');
            words.any(|word| word == name || package.modules.iter().any(|module| module == word))
        };
        let is_named =
            first.into_iter().chain(run.crashes.iter().filter(|it| !it.survived)).any(|clue| {
                let code = clue.location.as_ref().and_then(|location| location.code.as_deref());
                clue.package.as_deref() == Some(name)
                    || names(&clue.quote)
                    || code.is_some_and(names)
            });
        let is_same = first.zip(package.failed_trial()).is_some_and(|(ours, (_, trial))| {
            let is_bad_alloc = |clue: &Clue| clue.sign.starts_with("bad-alloc");
            let theirs = trial.error.as_deref().and_then(undefined_symbol);
            is_bad_alloc(ours) && trial.clue().is_some_and(is_bad_alloc)
                || theirs.is_some() && theirs == undefined_symbol(&ours.quote)
        });
        let is_loaded = run.processes.values().any(|process| process.versions.contains_key(name));
        let ties =
            [(is_named, Self::Named), (is_same, Self::SameFailure), (is_loaded, Self::Loaded)];
        ties.into_iter().find_map(|(holds, tie)| holds.then_some(tie))
    }
}

/// The run's checkup. Without one, as much of it as the agent's list of versions gives.
pub(crate) fn checkup(run: &Record) -> Checkup {
    let python = Python { executable: "python".into(), has_pip: true, ..Python::default() };
    completed(run, run.checkup.clone().unwrap_or(Checkup { python, ..Checkup::default() }))
}

fn completed(run: &Record, mut checkup: Checkup) -> Checkup {
    let loaded = run.processes.values().flat_map(|process| &process.versions);
    let known = |name: &str| EXERCISED.contains(&name) || name == "av";
    for (name, version) in loaded.filter(|(name, it)| known(name) && !it.starts_with('(')) {
        // `__version__` may have a tag that the wheel has not.
        let version = version.split('+').next().map(str::to_owned);
        match checkup.packages.iter_mut().find(|package| package.name == *name) {
            Some(package) => package.version = package.version.take().or(version),
            None => {
                checkup.packages.push(Package { name: name.clone(), version, ..Package::default() })
            }
        }
    }
    checkup
}

/// What `doctor` would say of the faulty package that has the closest tie to the death.
pub(crate) fn culprit(run: &Record) -> Option<Finding> {
    let (sign, checkup) = (Sign::of(run)?, checkup(run));
    let faulty = checkup.extensions().filter_map(|package| {
        let tie = Tie::of(run, package).filter(|&tie| sign.fits(tie, &checkup, package))?;
        let Verdict::Faulty(findings) = packages::extension(&checkup, package) else { return None };
        Some((tie, package, findings))
    });
    let (tie, package, findings) =
        faulty.max_by_key(|(tie, package, _)| (*tie, package.name == USUAL_SUSPECT))?;
    let finding = findings.into_iter().reduce(|mut first, second| {
        first.evidence.push(format!("Also, {}.", second.summary));
        first.fix_all(second)
    })?;
    Some(match sign.settles(tie, package) {
        true => Finding { confidence: Confidence::High, to_settle: None, ..finding },
        false => Finding { to_settle: None, ..finding }.unsure(
            Confidence::Medium,
            "The job had loaded it, but nothing shows that the crash was inside it.",
        ),
    })
}

/// Whether a package of the job's was tried after the death, and found sound.
pub(crate) fn is_cleared(run: &Record, name: &str) -> bool {
    let trial = run.checkup.as_ref().and_then(|checkup| checkup.package(name)?.trial.as_ref());
    trial.is_some_and(|trial| trial.passed())
}
