//! A PyAV whose decoders keep their threads after they are closed.

use super::{Verdict, machine, mend, pairs};
use crate::record::{Checkup, Machine, Package};
use crate::{Cause, Confidence, Finding, Pattern};

const FIRST_SOUND: pairs::Release = (14, 0);
/// Closed decoders pile up until a full garbage collection: some dozens at once in each worker,
/// and hundreds in time. A limit with room for fewer than this is soon reached.
const SURELY_TOO_FEW: u64 = 512;
/// The same for eight workers.
const LIKELY_TOO_FEW: u64 = 8 * SURELY_TOO_FEW;

/// A sentence on the leak and the command that mends it, by measurement or else by version.
pub(crate) fn leak(checkup: &Checkup) -> Option<(String, String)> {
    let package = checkup.package("av")?;
    let version = package.release()?;
    let kept = match package.trial.as_ref().and_then(|trial| trial.threads) {
        Some(threads) => (threads.left > 0).then(|| format!("its {} threads", threads.left))?,
        None => (pairs::release(version)? < FIRST_SOUND).then_some("its threads")?.to_owned(),
    };
    let sentence = format!(
        "With PyAV {version}, an AV1 decoder keeps {kept} after close(), until a garbage collection."
    );
    Some((sentence, mend::pyav(&checkup.python, package)))
}

pub(super) fn check(checkup: &Checkup, machine: &Machine) -> Verdict {
    let Some(package @ Package { trial: Some(trial), .. }) = checkup.package("av") else {
        return Verdict::Absent("PyAV".into());
    };
    let label = format!("PyAV {}", package.release().unwrap_or("of no version"));
    let leak = leak(checkup);
    if !trial.passed() && (leak.is_none() || trial.hindrance().is_none()) {
        let finding = Finding::new(Cause::AbiMismatch)
            .headed(format!("{label} does not work"))
            .because(trial.failure("av"))
            .mend(mend::pyav(&checkup.python, package));
        return match trial.hindrance() {
            Some(why) => Verdict::Failed(format!("{label} ({why})")),
            None => Verdict::Faulty(vec![finding]),
        };
    }
    if trial.passed() && trial.threads.is_none() {
        return Verdict::Sound(format!("{label} (loaded, with no AV1 decoder to try)"));
    }
    let Some((sentence, command)) = leak else {
        return Verdict::Sound(format!("{label} (decoded a frame, and left no thread)"));
    };
    let each = trial.threads.map_or(machine.cores, |threads| threads.left).max(1);
    let ceiling = machine::thread_ceiling(machine);
    let Some(ceiling) = ceiling.filter(|ceiling| ceiling.room / each < LIKELY_TOO_FEW) else {
        return Verdict::Sound(format!(
            "{label} (it leaks decoder threads, but has room for that)"
        ));
    };
    let videos = ceiling.room / each;
    let finding = Finding::new(Cause::DecoderExhaustion)
        .pattern(Pattern::Leak)
        .headed(format!("{label} leaks decoder threads, and the thread limit is within reach"))
        .figure("count", each)
        .figure("limit", ceiling.limit)
        .because(sentence)
        .because(format!(
            "On these {} cores, {videos} closed videos use up the {} threads that {} allows. Opening one then fails with av.error.MemoryError, however much RAM is free.",
            machine.cores, ceiling.limit, ceiling.name
        ))
        .mend(command);
    Verdict::Faulty(vec![match videos < SURELY_TOO_FEW {
        true => finding,
        false => {
            finding.unsure(Confidence::Medium, "It takes several workers that read AV1 video.")
        }
    }])
}
