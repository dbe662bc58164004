//! Deaths in which nothing ran out.

use super::case::{Case, ending, peak};
use super::host;
use crate::checkup::death::{self, Sign};
use crate::record::Record;
use crate::{Cause, Confidence, Finding, Weight};

pub(super) const MATCH_VERSIONS: &str = "check that each native extension was built for this torch, torchcodec first, and reinstall the one that was not";

/// The versions that the job had loaded.
pub(super) fn versions(case: &Case<'_>) -> Option<String> {
    let process = case.processes().max_by_key(|process| process.versions.len())?;
    let listed = process.versions.iter().filter(|(name, _)| *name != "python");
    let listed: Vec<_> = listed.map(|(name, version)| format!("{name} {version}")).collect();
    (!listed.is_empty()).then(|| format!("Loaded: {}.", listed.join(", ")))
}

/// A sentence on the RAM that was free at the death. `None` if it was short.
fn ram_was_free(run: &Record) -> Option<String> {
    let (used, limit) = (peak(ending(run), |sample| sample.used), run.limits.memory());
    let job = peak(&run.samples, |sample| sample.total());
    (host::rlimit_reached(run, None).is_none() && used.of(limit) < 0.9).then(|| {
        let spare = limit - used;
        format!(
            "RAM was free: the job peaked at {job}, with {spare} to spare. So the size was garbage."
        )
    })
}

/// The job died as a mismatch would make it, and one of its packages fails `doctor`'s checks.
pub(super) fn faulty_package(case: &Case<'_>) -> Option<Finding> {
    let run = case.run?;
    let culprit = death::culprit(run)?;
    let garbage = match Sign::of(run)? {
        // In the stack of a faulty package, it is that package's doing however full RAM was.
        Sign::BadAlloc if case.says(Cause::AbiMismatch).is_none() => Some(ram_was_free(run)?),
        Sign::BadAlloc => ram_was_free(run),
        _ => None,
    };
    let said = case.clue.map(|clue| format!("It said: {}", clue.quote));
    let evidence = said.into_iter().chain(garbage).chain(culprit.evidence.clone()).collect();
    Some(Finding { evidence, ..culprit }.because(versions(case)))
}

/// An extension says that it does not match, or asks for memory that makes no sense.
pub(super) fn mismatch(case: &Case<'_>) -> Option<Finding> {
    let clue = case.clue?;
    let is_cleared = |name: &str| case.run.is_some_and(|run| death::is_cleared(run, name));
    let in_stack =
        case.run.and_then(|run| run.crashes.iter().find_map(|clue| clue.package.as_deref()));
    let loaded = case.processes().any(|process| process.versions.contains_key("torchcodec"));
    let usual = (loaded && !is_cleared("torchcodec")).then_some("torchcodec");
    let package = clue.package.as_deref().or(in_stack).or(usual);
    let garbage = case.run.filter(|_| clue.sign.starts_with("bad-alloc") && package.is_some());
    let garbage = garbage.and_then(ram_was_free);
    if clue.cause != Cause::AbiMismatch && garbage.is_none() {
        return None;
    }
    let finding = case
        .finding(Cause::AbiMismatch)
        .because(garbage)
        .because(versions(case))
        .fix(match package {
            Some(package) => format!("install the {package} that was built for this torch and CUDA, or rebuild it here with pip install --no-build-isolation --no-cache-dir"),
            None => "reinstall or rebuild the library that it names, against the packages installed here".into(),
        });
    let suspect = package.unwrap_or("the extension");
    Some(match clue.weight {
        Weight::Direct => finding.fix("`oomless doctor`, in the job's environment, checks torch against its extensions and the card"),
        _ if is_cleared(suspect) => finding.unsure(
            Confidence::Low,
            format!("{suspect} passed its trial after the death, so the file that it was reading may be damaged."),
        ),
        _ => finding.unsure(
            Confidence::Medium,
            format!("`oomless doctor`, in the job's environment, checks {suspect} against torch."),
        ),
    })
}

pub(super) fn worker_died(case: &Case<'_>) -> Option<Finding> {
    case.says(Cause::WorkerDied).filter(|_| !case.interrupted())?;
    let finding = case
        .finding(Cause::WorkerDied)
        .fix("run once with num_workers=0, or as one process, so that the error shows itself");
    Some(finding.unsure(
        Confidence::Low,
        match case.run {
            Some(_) => "No limit was reached and no kill was counted. The worker may have called exit, or been signalled from outside.",
            None => "The worker's own output, or `dmesg`, would tell. `oomless run --` before the command records the kernel's counters and the worker's stack.",
        },
    ))
}

pub(super) fn not_memory(case: &Case<'_>) -> Option<Finding> {
    let Some(run) = case.run else {
        let clue = case.says(Cause::NotMemory)?;
        let finding = case.finding(Cause::NotMemory);
        return Some(match clue.weight {
            Weight::Poison => finding
                .fix("rerun with CUDA_LAUNCH_BLOCKING=1, or on the CPU, to get the true line"),
            Weight::Launcher => finding.unsure(Confidence::Low, "oomless does not know this message. The job's exit status, and `dmesg`, would show whether it was killed."),
Weight::Echo => finding.unsure(
                Confidence::Low,
                "This is not where the failure began. The logs of the other ranks would show that.",
            ),
            _ => finding,
        });
    };
    let end = run.end.as_ref()?;
    let signal = end.signal.or((end.exit_code > 128).then_some(end.exit_code - 128));
    let finding = if end.interrupted {
        Finding::new(Cause::NotMemory)
            .headed("stopped on request")
            .because("It was sent a signal to stop.".to_owned())
    } else if signal == Some(9) || case.says(Cause::HostOomKill).is_some() {
        Finding::new(Cause::NotMemory)
            .because("It got SIGKILL, but the kernel counted no out-of-memory kill. A user, a scheduler or a timeout sent it.".to_owned())
            .fix("look in the scheduler's or the container's log for who ended it")
    } else if case.says(Cause::ShmExhausted).is_some() {
        case.finding(Cause::NotMemory)
            .because("/dev/shm had ample room. SIGBUS also comes when a mapped file shrinks, or its disk fails or fills.".to_owned())
    } else if case.clue.is_some() {
        case.finding(Cause::NotMemory)
    } else {
        Finding::new(Cause::NotMemory).because(match signal {
            Some(signal) => {
                format!("It was ended by signal {signal}, and printed no error that oomless knows.")
            }
            None => format!(
                "It exited with status {}, and printed no error that oomless knows.",
                end.exit_code
            ),
        })
    };
    Some(finding)
}
