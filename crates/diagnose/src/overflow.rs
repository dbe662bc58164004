//! The part of the report that tells what spilled into host memory, and what that means.

use serde::Serialize;

use crate::record::{Process, Record, Spill, Spills};
use crate::{Bytes, Cause, Finding, Pattern, Report};

/// This many steps in a row that spill are not outliers.
const A_RUN: usize = 3;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Overflow {
    /// The rank that spilled most often. The rest is its account.
    pub rank: Option<u32>,
    pub peak_bytes: Bytes,
    /// `None` if no step ran without spilling.
    pub seconds_lost: Option<f64>,
    /// The first and the last few.
    pub steps: Vec<Spill>,
}

pub(crate) fn describe(run: &Record, mut report: Report) -> Report {
    let accounts =
        run.processes.values().filter_map(|process| Some((process, process.spills.as_ref()?)));
    let accounts: Vec<_> =
        accounts.filter(|(_, spills)| spills.count > 0 || spills.exhausted).collect();
    let Some(&(process, spills)) = accounts.iter().max_by_key(|(_, spills)| spills.count) else {
        return report;
    };
    // Ranks may spill at different steps.
    let mut listed: Vec<_> =
        accounts.iter().flat_map(|(_, spills)| &spills.steps).map(|spill| spill.step).collect();
    listed.sort_unstable();
    listed.dedup();
    report.overflow_steps = Some(spills.count.max(listed.len() as u64));

    let peak_bytes = spills.steps.iter().map(|spill| spill.peak_bytes).max().unwrap_or_default();
    if let Some(death) = report.findings.first_mut().filter(|_| spills.exhausted) {
        death.evidence.push(format!("{peak_bytes} had spilled, and --overflow allowed no more."));
        death.fixes.push("or raise --overflow".into());
    }
    report.findings.extend(chronic(process, spills, peak_bytes));
    let lost = spills.usual_seconds.map(|usual| spills.seconds - usual * spills.count as f64);
    let seconds_lost = lost.map(|lost| lost.max(0.0));
    let overflow =
        Overflow { rank: process.rank, peak_bytes, seconds_lost, steps: spills.steps.clone() };
    Report { overflow: Some(overflow), ..report }
}

/// Overflow is for the odd step. A job that lives on it is slow, and may yet die.
fn chronic(process: &Process, spills: &Spills, peak: Bytes) -> Option<Finding> {
    let from_the_end = spills.steps.iter().rev().filter(|spill| spill.step <= process.steps);
    let in_a_row = from_the_end.zip((0..=process.steps).rev());
    let last: Vec<_> =
        in_a_row.take_while(|(spill, step)| spill.step == *step).map(|pair| pair.0).collect();
    let (newest, oldest) = last.first().zip(last.last()).filter(|_| last.len() >= A_RUN)?;
    let finding = Finding::new(Cause::GpuCapacity).size("spilled_bytes", peak);

    // The first step has no optimizer state yet, so the second always needs more.
    let since = last.iter().rfind(|spill| spill.step > 2).unwrap_or(oldest);
    let never_shrinks = last.windows(2).all(|pair| pair[0].peak_bytes >= pair[1].peak_bytes);
    let rises =
        last.windows(2).filter(|pair| pair[1].step > 2 && pair[0].peak_bytes > pair[1].peak_bytes);
    Some(match never_shrinks && rises.count() >= 2 {
        true => finding
            .headed("the spill into host memory grows, because of a leak")
            .pattern(Pattern::Leak)
            .because(format!(
                "It grew from {} at step {} to {} at step {}.",
                since.peak_bytes, since.step, newest.peak_bytes, newest.step
            ))
            .fix("look for GPU tensors that the loop keeps, such as a loss that is not detached"),
        false => finding
            .headed("every step spills into host memory, because the job is too big")
            .pattern(Pattern::TooBig)
            .because(format!("{} of {} steps spilled, by up to {peak}.", spills.count, process.steps))
            .fix(format!("save {peak} with a smaller batch or activation checkpointing: `oomless fit` ranks the ways")),
    })
}
