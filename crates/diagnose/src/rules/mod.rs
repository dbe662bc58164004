//! The rules: pure functions from the evidence to a finding.
//!
//! Trust goes to the kernel's counters first, then limits, then step history, then output.

mod case;
pub(crate) mod first_failure;
mod forecast;
mod gpu;
mod host;
mod limits;
mod other;
mod patterns;
mod ruled_out;
mod scene;
mod trend;

use case::Case;
pub use forecast::Forecaster;
pub use host::is_stalled;

use crate::record::Record;
use crate::{Cause, Clue, Finding, GpuPeaks, Pattern, Report, fit, overflow};

type Rule = fn(&Case<'_>) -> Option<Finding>;

/// The first rule that answers gives the verdict.
const RULES: &[Rule] = &[
    host::killed_by_kernel,
    host::stalled,
    limits::mappings,
    limits::decoder,
    limits::threads,
    limits::descriptors,
    limits::shared_memory,
    other::faulty_package,
    other::mismatch,
    host::refused,
    host::killed,
    gpu::allocator,
    gpu::taken,
    gpu::library,
    gpu::pinned,
    forecast::still_leaking,
    other::worker_died,
    other::not_memory,
];

pub fn explain_log(clues: &[Clue]) -> Report {
    let report = judge(&Case::of_log(clues));
    let reason = report.findings.is_empty().then(|| {
        "The log shows no failure. The kernel kills without a word, so if the job just stopped, look \
         for \"Out of memory\" in `dmesg`, or put `oomless run --` before the command."
            .to_owned()
    });
    Report { reason, ..report }
}

/// The message that a run's failure began with.
pub(crate) fn first_clue(run: &Record) -> Option<&Clue> {
    Case::of_run(run).clue
}

/// A refusal in a snapshot, which does not say how large the card is or who else is on it.
pub(crate) fn explain_refusal(clue: Clue) -> Report {
    let mut report = judge(&Case::of_log(&[clue]));
    report.ruled_out.retain(|what| what.starts_with("fragmentation"));
    for finding in &mut report.findings {
        finding.to_settle = Some(
            "A snapshot does not show other processes, so the card is taken to be what was reserved \
             and free. `oomless run --` before the command would show them, and why memory rose."
                .into(),
        );
    }
    report
}

pub fn explain_run(run: &Record) -> Report {
    let report = overflow::describe(run, explain_its_end(run));
    let said_killed = Case::of_run(run).says(Cause::HostOomKill).is_some();
    let report = crate::restarts::describe(run, said_killed, report);
    match &run.rehearsal {
        Some(rehearsal) => fit::judge(run, rehearsal, report),
        None => report,
    }
}

fn explain_its_end(run: &Record) -> Report {
    let last =
        run.last_training().filter(|_| run.end.as_ref().is_none_or(|end| end.exit_code != 0));
    let run = last.as_ref().unwrap_or(run);
    let (case, swallowed) = (Case::of_run(run), scene::swallowed(run));
    let case = match &swallowed {
        Some(clue) if case.unexplained() => Case { clue: Some(clue), ..case },
        _ => case,
    };
    let report = judge(&case);
    let allocations = match scene::Scene::of(&case) {
        Some(scene) => scene.allocations(),
        None => scene::allocations_at_the_peak(run),
    };
    let processes = || run.processes.values();
    let steps = case::agent_loaded(run).then(|| case::steps(run));
    let unfinished = run.end.is_none().then(|| {
        let seconds = run.samples.last().map_or(0.0, |sample| sample.seconds);
        match run.is_live {
 true => format!("The job is still running, after {seconds:.0} s."),
 false => format!("The record stops after {seconds:.0} s with no end, as when oomless itself is killed."),
}
    });
    let outside = steps.is_none().then(|| {
        let declined = processes().find_map(|process| process.declined.as_deref());
        let why = declined.unwrap_or(
            "no process imported torch with it on the path (it needs Python 3.10, PYTHONPATH kept, and no -I, -E or -S)",
        );
        format!("The agent did not load, so this report rests on outside evidence: {why}.")
    });
    Report {
        exit_code: run.end.as_ref().map(|end| end.exit_code),
        steps,
        restarts: Some(0),
        overflow_steps: Some(0),
        peak_host_bytes: run.samples.iter().map(|sample| sample.total()).max(),
        gpu: GpuPeaks {
            peak_allocated_bytes: processes()
                .filter_map(|process| process.gpu.peak_allocated_bytes)
                .max(),
            peak_reserved_bytes: processes()
                .filter_map(|process| process.gpu.peak_reserved_bytes)
                .max(),
        },
        allocations,
        reason: unfinished,
        assumptions: outside.into_iter().collect(),
        ..report
    }
}

fn judge(case: &Case<'_>) -> Report {
    let Some(verdict) = RULES.iter().find_map(|rule| rule(case)) else {
        return Report::default();
    };
    // A job that ended well is not told of errors that it coped with.
    if case.ended_well() && matches!(verdict.cause, Cause::NotMemory | Cause::WorkerDied) {
        return Report::default();
    }
    let ruled_out = ruled_out::all(case, &verdict);
    Report { findings: vec![finish(case, verdict)], ruled_out, ..Report::default() }
}

/// Adds what every finding has: where and when.
fn finish(case: &Case<'_>, mut finding: Finding) -> Finding {
    finding.rank = case.clue.and_then(|clue| clue.rank);
    let mut summary = finding.summary.clone();
    if let Some(rank) = finding.rank {
        summary += &format!(" on rank {rank}");
    }
    let phase = finding.phase.filter(|_| finding.pattern == Some(Pattern::TooBig));
    if let Some(phase) = phase {
        summary += &format!(" {}", phase.when());
    }
    let batches = case.trainer().map_or(0, |process| process.batches.count);
    match case.run.map(case::steps) {
        Some(0) if phase == Some(crate::Phase::Loading) => {}
        Some(0) if case.optimizer().is_some() && (1..=16).contains(&batches) => {
            summary += if phase.is_some() { " of the first step" } else { " in the first step" }
        }
        Some(steps @ 1..) => summary += &format!(" at step {steps}"),
        _ => {}
    }
    if let Some(why) = finding.pattern.map(Pattern::headline) {
        summary += &format!(", {why}");
    }
    let echoes = first_failure::echoes(case.clues, case.clue);
    let went_on = case.clue.filter(|_| first_failure::went_on(case.clues) && case.run.is_none());
    let leaked_memory = finding.pattern == Some(Pattern::Leak)
        && matches!(
            finding.cause,
            Cause::HostOomKill
                | Cause::HostAllocFailed
                | Cause::GpuCapacity
                | Cause::GpuFragmentation
        );
    let finding =
        finding.headed(summary).because(echoes).at(case.location().filter(|_| !leaked_memory));
    match went_on {
        Some(_) => finding.unsure(
            crate::Confidence::Medium,
            "Progress was printed after this error, so the job may have outlived it. Its exit status would tell.",
        ),
        None => finding,
    }
}
