//! Why a watched job filled the host memory that it had.

mod leak;
mod outlier;
mod too_big;
mod workers;

pub(super) use leak::{
    DEEP_GRAPH, describe_holder, gpu_holder_of, holder, holder_of, keeps_graphs,
};
pub(super) use outlier::{describe_outlier, name_examples, suspects};
pub(super) use too_big::state_copies;
pub(super) use workers::describe_queue;

use super::case::{self, Case, ending, peak};
use super::trend::{self, Rise};
use crate::record::{Record, Sample};
use crate::{Bytes, Cause, Confidence, Finding, Pattern};

pub(super) const WATCH_IT: &str =
    "A log shows what ran out but not why. `oomless run --` before the command would show that.";

/// A part of the job's memory this large is worth blaming.
const LARGE_SHARE: f64 = 0.25;

/// A limit that the job reached.
pub(super) struct Shortage {
    /// How much of it the job could have.
    pub room: Bytes,
    /// Its name in a sentence.
    pub limit: String,
    /// What counts against it.
    pub held: fn(&Sample) -> Bytes,
}

type Why = fn(&Case<'_>, &Record, &Shortage, Finding) -> Option<Finding>;

pub(super) fn explain(case: &Case<'_>, shortage: &Shortage, finding: Finding) -> Finding {
    let Some(run) = case.run else { return finding };
    let patterns: [Why; 7] = [
        outlier::outlier,
        workers::copy_on_write,
        workers::loader_queue,
        leak::leak,
        outlier::in_a_worker,
        workers::worker_copies,
        too_big::too_big,
    ];
    let explained = patterns.iter().find_map(|why| why(case, run, shortage, finding.clone()));
    let finding = explained.unwrap_or_else(|| spike(case, run, shortage, finding));
    // A leak's last allocation is as innocent as any other.
    if finding.pattern == Some(Pattern::Leak) {
        return finding;
    }
    let raised = case.clue.filter(|clue| clue.cause == Cause::HostAllocFailed);
    finding.at(raised.and_then(|clue| clue.location.as_ref())).at(case.climbing())
}

/// No pattern fits: something that the job had not done before took the rest.
fn spike(case: &Case<'_>, run: &Record, shortage: &Shortage, finding: Finding) -> Finding {
    let steps = case::steps(run);
    let before = run
        .samples
        .iter()
        .rfind(|sample| sample.steps.saturating_add(1) < steps)
        .map(shortage.held);
    let asked = case.clue.and_then(|clue| clue.requested).unwrap_or_default();
    let needed = (peak(ending(run), shortage.held) + asked).max(shortage.room);
    finding
        .because(match before {
            Some(before) => format!("It held {before} with no steady rise, and then needed over {needed} at once."),
            None => format!("It needed over {needed}, with no steady rise before that."),
        })
        .fix(format!("do this in smaller pieces, or give the job more than {needed}"))
        .unsure(Confidence::High, "No batch or variable explains it. Look at what is new at this point: an evaluation, a checkpoint, unfrozen layers or one large example.")
}

pub(super) fn shape(dimensions: &[u64]) -> String {
    dimensions.iter().map(u64::to_string).collect::<Vec<_>>().join(" x ")
}

fn rise(samples: &[Sample], shortage: &Shortage) -> Option<Rise> {
    trend::rise(samples, shortage.room.0 as f64, |sample| (shortage.held)(sample).0 as f64)
}
