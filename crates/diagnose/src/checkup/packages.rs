//! Judges torch and its extensions, by their versions and by what their trials showed.

use std::collections::BTreeSet;

use super::pairs::{self, Torches};
use super::{Verdict, mend};
use crate::record::{Checkup, Ending, Library, Package, Stage, Trial};
use crate::{Cause, Confidence, Finding};

/// The packages that the probes know how to use. Of any other, each library is loaded.
pub const EXERCISED: [&str; 4] = ["torch", "torchcodec", "torchvision", "torchaudio"];
/// libavutil's major version, less this, is FFmpeg's.
const AVUTIL_AHEAD: u32 = 52;
const MORE_TIME: &str =
    "A slow disk can look like a hang. `oomless doctor --timeout SECONDS` would tell them apart.";

impl Package {
    /// What it says of itself if it was loaded, and else what its metadata says.
    pub(crate) fn release(&self) -> Option<&str> {
        let loaded = self.trial.as_ref().and_then(|trial| trial.version.as_deref());
        loaded.or(self.version.as_deref())
    }

    pub(crate) fn label(&self) -> String {
        self.release().map_or(self.name.clone(), |version| format!("{} {version}", self.name))
    }

    /// The major version of the CUDA that it links.
    pub(super) fn cuda(&self) -> Option<u32> {
        self.libraries.iter().find_map(|library| library.needed("libcudart.so."))
    }

    fn loads(&self) -> impl Iterator<Item = (&Library, &Trial)> + Clone {
        self.libraries.iter().filter_map(|library| Some((library, library.trial.as_ref()?)))
    }

    /// A library that does not suit this torch, and has no twin that does.
    fn broken_library(&self) -> Option<(&Library, &Trial)> {
        let working: BTreeSet<_> =
            self.loads().filter(|(_, trial)| trial.passed()).map(|(it, _)| it.kind()).collect();
        self.loads().find(|(library, trial)| {
            trial.shows_a_mismatch() && !library.is_a_choice() && !working.contains(&library.kind())
        })
    }

    /// The trial that tells most of what is wrong with it, and what that was a trial of.
    pub(crate) fn failed_trial(&self) -> Option<(&str, &Trial)> {
        let library = self.broken_library().map(|(library, trial)| (library.name(), trial));
        let Some(whole) = &self.trial else { return library };
        if whole.passed() || whole.hindrance().is_some() {
            return None;
        }
        // Packages catch the loader's error, and raise a vaguer one of their own.
        library.filter(|_| whole.ending == Ending::Raised).or(Some((&self.name, whole)))
    }
}

impl Library {
    fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    /// Its name says which torch it is for, so its package loads it only beside that one.
    fn is_a_choice(&self) -> bool {
        let mut tails = self.name().split("torch").skip(1);
        tails.any(|tail| tail.starts_with(['1', '2']))
    }

    /// The same for the builds of one library for several torches, devices or FFmpegs.
    fn kind(&self) -> String {
        self.path.replace(|c: char| c.is_ascii_digit(), "").replace("cuda", "cpu")
    }

    /// The major version of a library that it needs, by the start of that one's name.
    fn needed(&self, start: &str) -> Option<u32> {
        self.needs.iter().find_map(|name| name.strip_prefix(start)?.split('.').next()?.parse().ok())
    }

    pub fn needs_ffmpeg(&self) -> bool {
        self.ffmpeg().is_some()
    }

    fn ffmpeg(&self) -> Option<u32> {
        self.needed("libavutil.so.")?.checked_sub(AVUTIL_AHEAD)
    }
}

pub(super) fn torch(checkup: &Checkup) -> Verdict {
    let Some(package) = checkup.package("torch") else { return Verdict::Absent("torch".into()) };
    let Some(trial) = &package.trial else { return Verdict::Failed(package.label()) };
    if trial.passed() {
        return Verdict::Sound(format!("{} (ran, in a DataLoader worker too)", package.label()));
    }
    // No build of torch is to blame if a bare worker cannot start, or the driver does not answer.
    let why = match trial.stage {
        Stage::Worker | Stage::Gpu => Some(trial.failure("torch")),
        _ => trial.hindrance().map(str::to_owned),
    };
    if let Some(why) = why {
        return Verdict::Failed(format!("{} ({})", package.label(), why.trim_end_matches('.')));
    }
    let finding = Finding::new(Cause::AbiMismatch)
        .headed(format!("{} does not work", package.label()))
        .because(trial.failure("torch"))
        .mend(mend::same_torch(&checkup.python, package));
    Verdict::Faulty(vec![unless_slow(finding, trial)])
}

fn unless_slow(finding: Finding, trial: &Trial) -> Finding {
    match trial.ending {
        Ending::Hung => finding.unsure(Confidence::Medium, MORE_TIME),
        _ => finding,
    }
}

/// The torches that it was built for, if this is not one of them.
pub(super) fn built_for_another(checkup: &Checkup, package: &Package) -> Option<Torches> {
    let torch = pairs::release(checkup.package("torch")?.release()?)?;
    // Only the metadata has the wheel's tag.
    let version = package.version.as_deref().or(package.release())?;
    // Conda, vendors and whoever builds from source pair versions as they like.
    let is_official = pairs::is_released(version)
        && package.source.is_none()
        && package.installer.as_deref() != Some("conda");
    pairs::built_for(package, version).filter(|built| is_official && !built.hold(torch))
}

pub(crate) fn extension(checkup: &Checkup, package: &Package) -> Verdict {
    let label = package.label();
    let Some(torch) = checkup.package("torch") else {
        return Verdict::Absent(format!("a torch for {label}"));
    };
    let no_worker =
        torch.trial.as_ref().is_some_and(|it| !it.passed() && it.stage == Stage::Worker);
    let ffmpeg = no_ffmpeg(checkup, package);
    let failure = package.failed_trial().filter(|(what, trial)| {
        let for_want_of_ffmpeg = ffmpeg.is_some() && *what == package.name;
        !(for_want_of_ffmpeg || no_worker && trial.stage == Stage::Worker)
    });
    let built = built_for_another(checkup, package);
    let mismatch = (built.is_some() || failure.is_some())
        .then(|| mismatch(checkup, package, torch, built, failure));
    let findings: Vec<_> = mismatch.into_iter().chain(ffmpeg).collect();
    if !findings.is_empty() {
        return Verdict::Faulty(findings);
    }
    let did = if package.name == "torchcodec" { "decoded a frame" } else { "ran an operator" };
    let loaded = package.loads().filter(|(_, trial)| trial.passed()).count();
    match (&package.trial, package.loads().next()) {
        (Some(trial), _) if trial.passed() => {
            Verdict::Sound(format!("{label} ({did}, in a worker too)"))
        }
        (Some(trial), _) => {
            let why = trial.hindrance().unwrap_or("no DataLoader worker can start");
            Verdict::Failed(format!("{label} ({why})"))
        }
        (None, Some(_)) if loaded > 0 => {
            Verdict::Sound(format!("{label} (loaded {loaded} of {})", package.libraries.len()))
        }
        (None, Some((library, _))) if library.is_a_choice() => {
            Verdict::Absent(format!("a build of {label} for this torch"))
        }
        (None, Some((library, trial))) => Verdict::Absent(format!(
            "{label} ({})",
            trial.missing_library().map_or_else(
                || trial.failure(library.name()),
                |missing| format!("it needs {missing}")
            )
        )),
        (None, None) => Verdict::Failed(format!("{label} (it could not be tried)")),
    }
}

fn mismatch(
    checkup: &Checkup,
    package: &Package,
    torch: &Package,
    built: Option<Torches>,
    failure: Option<(&str, &Trial)>,
) -> Finding {
    let (label, torch_label) = (package.label(), torch.label());
    // An extension may bring a CUDA of its own, so a difference alone is no fault.
    let cuda = package.cuda().filter(|&cuda| Some(cuda) != checkup.cuda && failure.is_some());
    let torch_has = checkup.cuda.map_or("no CUDA".into(), |cuda| format!("CUDA {cuda}"));
    let summary = match (built, cuda) {
        (Some(_), _) => format!("{label} was built for another torch"),
        (None, Some(_)) => format!("{label} was built for another CUDA"),
        (None, None) => format!("{label} does not work with {torch_label}"),
    };
    let version = torch.release().unwrap_or_default();
    let wheel = mend::suited_wheel(checkup, package, version);
    let is_rebuilt = wheel.is_none();
    let folder = package.source.as_ref().filter(|source| is_rebuilt && source.starts_with('/'));
    let its_torch = built.and_then(Torches::single).filter(|_| is_rebuilt);
    let finding = Finding::new(Cause::AbiMismatch)
        .headed(summary)
        .because(built.map(|built| format!("{label} is for torch {built}, and this is {torch_label}.")))
        .because(cuda.map(|cuda| format!("It was built with CUDA {cuda}, and torch with {torch_has}.")))
        .because(failure.map(|(what, trial)| trial.failure(what)))
        .mend(wheel.unwrap_or_else(|| mend::rebuild(&checkup.python, package)))
        .fix_if(folder.map(|folder| format!("delete {folder}/build first, or its old objects are used again")))
        .fix_if(its_torch.map(|(major, minor)| format!("or install torch {major}.{minor}")))
        .fix_if((!is_rebuilt && !pairs::is_released(version)).then(|| {
            format!("this torch is not a release, so if that fails too, take both from the same nightly, or build {} from source", package.name)
        }));
    let worked = match &package.trial {
        Some(trial) => trial.passed(),
        None => package.loads().any(|(_, trial)| trial.passed()),
    };
    match failure {
        Some(_) if worked && built.is_none() => finding.unsure(
            Confidence::Medium,
            "Its other libraries load, so the job may never need this one.",
        ),
        Some((_, trial)) => unless_slow(finding, trial),
        None if worked => finding.unsure(
            Confidence::Medium,
            "It passed its trial. Its makers do not support this pair, so other calls may fail.",
        ),
        None => finding,
    }
}

/// It failed, and each of its builds lacks a library of the FFmpeg that it is for.
fn no_ffmpeg(checkup: &Checkup, package: &Package) -> Option<Finding> {
    package.trial.as_ref().filter(|trial| trial.ending == Ending::Raised)?;
    let builds = package.loads().filter(|(library, _)| library.needs_ffmpeg());
    let lacks_ffmpeg = |(_, trial): (&Library, &Trial)| {
        trial.missing_library().is_some_and(|it| it.starts_with("libav") || it.starts_with("libsw"))
    };
    if package.name != "torchcodec" || !builds.clone().all(lacks_ffmpeg) {
        return None;
    }
    let takes = builds.clone().filter_map(|(library, _)| library.ffmpeg());
    let (oldest, newest) = (takes.clone().min()?, takes.max()?);
    let found = builds.clone().next()?.1.avutil.iter().max();
    // FFmpeg 2 and 3 changed the number more often.
    let found = found.map(|avutil| avutil.saturating_sub(AVUTIL_AHEAD).max(2));
    let partial = builds.clone().find(|(library, _)| library.ffmpeg() == found);
    let here = match (found, partial.and_then(|(_, trial)| trial.missing_library())) {
        (Some(found), Some(missing)) => format!("The FFmpeg {found} here lacks {missing}."),
        (Some(found), None) => format!("The one here is FFmpeg {found}."),
        _ => "The loader finds none. A static ffmpeg program, or PyAV's own copy, does not count."
            .to_owned(),
    };
    let is_wrong = found.is_some() && partial.is_none();
    let finding = Finding::new(Cause::AbiMismatch)
        .headed(format!("{} finds no FFmpeg that it can use", package.label()))
        .because(format!("It needs the shared libraries of FFmpeg {oldest} to {newest}. {here}"));
    Some(finding.mend(mend::ffmpeg(&checkup.python, (oldest, newest), is_wrong)))
}
