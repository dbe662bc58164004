//! Something that keeps growing, and the variable that holds it.

use super::{Shortage, rise};
use crate::record::{Holder, Record, Sample};
use crate::rules::case::{self, Case};
use crate::{Bytes, Confidence, Finding, Pattern};

/// In seconds. A rise with no steps that lasts longer is no one operation.
const LONGEST_OPERATION: f64 = 60.0;
/// The agent's name for the items of a tensor whose graph keeps getting deeper.
pub(in crate::rules) const DEEP_GRAPH: &str = "graph";

/// Of the variables that kept growing and pass `suits`, the one most likely to hold the leak.
pub(in crate::rules) fn holder<'a>(
    case: &Case<'a>,
    suits: impl Fn(&Holder) -> bool,
) -> Option<&'a Holder> {
    let holders = || case.processes().flat_map(|process| &process.holders);
    let latest = holders().map(|holder| holder.seconds).fold(0.0, f64::max);
    let current = holders().filter(|holder| holder.seconds >= latest * 0.5 && suits(holder));
    current.max_by_key(|holder| {
        (holder.rises > 1, holder.bytes.0.max(1).ilog2() / 2, holder.rises, holder.items)
    })
}

/// Names the variable, the line that adds to it, and what to store instead.
pub(in crate::rules) fn describe_holder(holder: &Holder, finding: Finding) -> Finding {
    let Holder { name, items, holds, .. } = holder;
    let bytes = holder.bytes + holder.gpu_bytes;
    let size = if bytes >= Bytes::mib(1) { format!(", {bytes}") } else { String::new() };
    let (holds, fix) = if holds == DEEP_GRAPH {
        (
            format!(
                "`{name}` kept growing. It held an autograd graph over {items} operations deep."
            ),
            format!(
                "add .item() or .detach() to `{name}`; if it is trained on, call backward() for each part"
            ),
        )
    } else if holder.graph {
        (
            format!(
                "`{name}` kept growing. It held the autograd graphs of {items} tensors or more."
            ),
            format!("store .item() or .detach() in `{name}`, and evaluate under torch.no_grad()"),
        )
    } else if holder.shared {
        (
            format!(
                "`{name}` kept growing, past {items} tensors from workers{size}. Each pins a descriptor and a mapping of shared memory."
            ),
            format!("store .clone() of the tensor in `{name}`"),
        )
    } else {
        (
            format!("`{name}` kept growing, past {items} items ({holds}{size})."),
            format!("stop adding to `{name}`, or limit its length and let go of what it drops"),
        )
    };
    finding.because(holds).at(holder.location.as_ref()).fix(fix)
}

/// A variable that can account for a rise of this size: by its bytes, or by what its items hide.
pub(in crate::rules) fn holder_of<'a>(case: &Case<'a>, amount: f64) -> Option<&'a Holder> {
    let plain =
        ["int", "float", "str", "bool", "bytes", "tuple", "list", "dict", "Tensor", "ndarray"];
    holder(case, |holder| holder.bytes.0 as f64 >= amount * 0.15)
        .or_else(|| holder(case, keeps_graphs))
        .or_else(|| {
            holder(case, |holder| holder.rises > 1 && !plain.contains(&holder.holds.as_str()))
        })
}

/// The same for a rise in GPU memory.
pub(in crate::rules) fn gpu_holder_of<'a>(case: &Case<'a>, amount: f64) -> Option<&'a Holder> {
    holder(case, |holder| holder.gpu_bytes.0 as f64 >= amount * 0.15)
        .or_else(|| holder(case, keeps_graphs))
}

pub(in crate::rules) fn keeps_graphs(holder: &Holder) -> bool {
    holder.graph && (holder.rises > 1 || holder.holds != DEEP_GRAPH && holder.items >= 8)
}

/// A buffer that filled and then stayed full is not the cause of a later death.
fn grew_to_the_end(case: &Case<'_>, run: &Record, holder: &Holder) -> bool {
    let top = case::peak(&run.samples, Sample::total);
    let reached = run
        .samples
        .iter()
        .find(|sample| sample.total().of(top) > 0.97)
        .map_or(0.0, |sample| sample.seconds);
    let steps_since = run
        .samples
        .iter()
        .find(|sample| sample.seconds >= holder.seconds)
        .map_or(0, |sample| case::steps(run).saturating_sub(sample.steps));
    let started = case.trainer().map_or(0.0, |process| process.started);
    reached - holder.seconds <= (reached - started) / 3.0 && steps_since <= case::steps(run) / 3 + 1
}

pub(super) fn leak(
    case: &Case<'_>,
    run: &Record,
    shortage: &Shortage,
    finding: Finding,
) -> Option<Finding> {
    let rise = rise(&run.samples, shortage);
    let holder = holder_of(case, rise.map_or(shortage.room.0 as f64, |rise| rise.amount));
    // With nothing counted, a rise is also what loading a dataset or one slow operation looks like.
    let kept = holder.filter(|holder| holder.function.as_deref() != Some("__init__"));
    let is_leak = match rise {
        Some(rise) if rise.is_by_time() && case::agent_loaded(run) => {
            kept.is_some() || rise.span > LONGEST_OPERATION && case::steps(run) > 0
        }
        Some(_) => true,
        None => kept.is_some_and(|holder| holder.rises > 1 && grew_to_the_end(case, run, holder)),
    };
    if !is_leak {
        return None;
    }
    let finding = finding.pattern(Pattern::Leak).because(rise.map(|rise| {
        let (rate, unit) = rise.rate();
        format!("Memory rose {} a {unit} and never came back down.", Bytes(rate as u64))
    }));
    let by_step = rise.map(|rise| rise.rate()).filter(|(_, unit)| *unit == "step");
    let finding = finding.figure("bytes_per_step", by_step.map(|(rate, _)| rate as u64));
    Some(match holder {
        Some(holder) => describe_holder(holder, finding),
        None if case::agent_loaded(run) => finding
            .fix("look for what the loop keeps or never frees; more memory only delays this")
            .unsure(Confidence::High, "No Python variable grew with it, so native code may hold it. `memray run --native` would name the call."),
        None => finding
            .fix("look for what the loop keeps; more memory only delays this")
            .unsure(Confidence::Medium, "With the agent loaded, oomless would name the variable and the line."),
    })
}
