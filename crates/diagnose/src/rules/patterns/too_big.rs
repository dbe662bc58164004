//! A job that cannot take its first steps.

use super::{LARGE_SHARE, Shortage, holder, shape};
use crate::record::Record;
use crate::rules::case::{self, Case, peak};
use crate::{Bytes, Finding, Pattern};

/// How many copies of the weights an optimizer keeps as its state.
pub(in crate::rules) fn state_copies(name: &str, momentum: bool) -> Option<f64> {
    match name {
        "SGD" => Some(f64::from(u8::from(momentum))),
        "Adam" | "AdamW" | "NAdam" | "RAdam" | "Adamax" | "Adadelta" => Some(2.0),
        "Adagrad" | "RMSprop" | "Muon" => Some(1.0),
        _ => None,
    }
}

pub(super) fn too_big(
    case: &Case<'_>,
    run: &Record,
    shortage: &Shortage,
    finding: Finding,
) -> Option<Finding> {
    // Optimizer state appears during the first step, so the second is the first at full size.
    let steps = case::steps(run);
    let batches = case.trainer()?.batches.count;
    if !case::agent_loaded(run) || steps > 1 || batches > 64 {
        return None;
    }
    let finding = finding.pattern(Pattern::TooBig);
    let held = peak(&run.samples, shortage.held);
    let asked = case.clue.and_then(|clue| clue.requested).unwrap_or_default();
    let optimizer = case.optimizer().filter(|optimizer| optimizer.on_host);
    let copies = optimizer
        .and_then(|optimizer| state_copies(&optimizer.name, optimizer.momentum))
        .unwrap_or(0.0);
    let weights = optimizer.map_or(Bytes(0), |optimizer| optimizer.weights);
    let (model, base) = (weights * (2.0 + copies), case.trainer()?.base.unwrap_or_default());
    let ranks = case.processes().filter(|process| process.optimizer.is_some()).count().max(1);
    let needed = (model + base) * ranks as f64;

    if let Some(optimizer) =
        optimizer.filter(|_| model > Bytes(0) && needed.of(shortage.room) > 0.8)
    {
        let state = weights * copies;
        let each =
            if ranks > 1 { format!(", in each of {ranks} processes") } else { String::new() };
        let more = (needed * 1.1).max(shortage.room * 1.1) - shortage.room;
        return Some(
            finding
                .size("needed_bytes", needed)
                .because(format!(
                    "Weights ({weights}), gradients ({weights}) and {} state ({state}) come to {model}, beside {base} for Python and torch{each}.",
                    optimizer.name
                ))
                .fix(format!("give it about {more} more; a smaller batch will not help"))
                .fix_if((copies > 0.0).then(|| format!("or use an optimizer with less state (Adafactor, plain SGD), to save up to {state}"))),
        );
    }
    let least = (held + asked).max(shortage.room);
    let batch = case.last_batch().and_then(|batch| batch.shapes.first());
    let fitting = case.batch_size().filter(|&size| size > 1 && batch.is_some()).map(|size| {
        let share = (shortage.room - needed).of(least - needed).min(1.0);
        (size, ((size as f64 * share / 2.0) as u64).max(1))
    });
    let loaded = holder(case, |holder| holder.bytes.of(shortage.room) >= LARGE_SHARE / 2.0);
    Some(
        finding
            .because(match batch {
                Some(batch) => {
                    format!("The first batches, of {}, need more than {least}.", shape(batch))
                }
                None => format!("It needed more than {least} before training began."),
            })
            .because(
                loaded.map(|holder| format!("`{}` had grown to {}.", holder.name, holder.bytes)),
            )
            .at(loaded.and_then(|holder| holder.location.as_ref()))
            .fix(match fitting {
                Some((size, fitting)) => format!(
                    "try a batch of {fitting} in place of {size}, with gradient accumulation"
                ),
                None => format!(
                    "load less at once (memory-map or stream it), or give it more than {least}"
                ),
            }),
    )
}
