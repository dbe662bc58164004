//! One batch that is far larger than the rest.

use super::{LARGE_SHARE, Shortage, rise, shape};
use crate::record::{Batch, Process, Record, Sample};
use crate::rules::case::{Case, ending, peak, queued};
use crate::{Cause, Confidence, Finding, Pattern};

/// A batch this many times the usual one is an outlier.
const OUTLIER: f64 = 2.0;

/// How many examples a sentence lists.
const MOST_NAMED: usize = 8;

/// The batches that a process may have died on, newest first. Trainers fetch ahead: by one batch, or
/// by all those of a step.
pub(in crate::rules) fn suspects(process: &Process) -> impl Iterator<Item = &Batch> {
    let newest = process.batches.recent.iter().rev();
    let of_last_step = newest.clone().take_while(|batch| batch.step == process.steps).count();
    newest.take(if process.steps > 0 { (of_last_step + 1).clamp(2, 16) } else { 2 })
}

/// A sentence on the examples in a batch, if its sampler showed them.
pub(in crate::rules) fn name_examples(process: &Process, batch: &Batch) -> Option<String> {
    let examples = process.examples.iter().rfind(|examples| examples.shapes == batch.shapes)?;
    let listed = |indices: &[i64], count: usize| {
        let first: Vec<_> = indices.iter().take(MOST_NAMED).map(i64::to_string).collect();
        match count.saturating_sub(first.len()) {
            0 => first.join(", "),
            more => format!("{} and {more} more", first.join(", ")),
        }
    };
    let (dataset, all) = (&examples.dataset, listed(&examples.indices, examples.count));
    Some(match examples.long[..] {
        _ if examples.count == 1 => format!("It was {dataset}[{all}]."),
        [] => format!("It held these examples of {dataset}: {all}."),
        [one] => format!("The long example is {dataset}[{one}], in a batch of {all}."),
        _ => format!(
            "The long examples of {dataset} are {}.",
            listed(&examples.long, examples.long.len())
        ),
    })
}

/// The batch that the job died on, a usual one, and the largest that it got through.
fn outsized_batch<'a>(case: &Case<'a>) -> Option<(&'a Batch, &'a Batch, &'a Batch)> {
    let rank = case.clue.and_then(|clue| clue.rank);
    case.processes()
        .filter(|process| rank.is_none() || process.rank.is_none() || process.rank == rank)
        .find_map(|process| {
            let batches = &process.batches;
            let earlier = batches.recent.len() - suspects(process).count();
            let (index, failed) = batches
                .recent
                .iter()
                .enumerate()
                .skip(earlier)
                .max_by_key(|(_, batch)| batch.bytes)?;
            let mut passed: Vec<_> = batches.recent.iter().take(index).collect();
            passed.sort_by_key(|batch| batch.bytes);
            let usual = *passed.get(passed.len() / 2)?;
            let largest = passed
                .last()
                .copied()
                .into_iter()
                .chain(&batches.largest)
                .max_by_key(|batch| batch.bytes)?;
            (failed.bytes.of(usual.bytes) >= OUTLIER && failed.bytes > largest.bytes)
                .then_some((failed, usual, largest))
        })
}

/// Says how the failing batch differs, and what would have been safe.
pub(in crate::rules) fn describe_outlier(case: &Case<'_>, finding: Finding) -> Option<Finding> {
    let (failed, usual, largest) = outsized_batch(case)?;
    let elements = |dimensions: &[u64]| dimensions.iter().map(|&size| size as f64).product::<f64>();
    let pairs = failed.shapes.iter().zip(&usual.shapes).zip(&largest.shapes);
    let ((failed_shape, usual_shape), safe_shape) = pairs.max_by(|((a, b), _), ((c, d), _)| {
        (elements(a) - elements(b)).total_cmp(&(elements(c) - elements(d)))
    })?;
    let (times, over) =
        (elements(failed_shape) / elements(usual_shape).max(1.0), failed.bytes.of(largest.bytes));
    let rows = failed_shape.first().filter(|&rows| Some(rows) == usual_shape.first());
    let fewer = rows.map(|&rows| (rows as f64 / over) as u64).filter(|&rows| rows > 0);
    Some(
        finding
            .pattern(Pattern::OutlierBatch)
            .because(format!(
                "It died on a batch of {}, {times:.0} times the usual {}.",
                shape(failed_shape),
                shape(usual_shape)
            ))
            .because(case.processes().find_map(|process| name_examples(process, failed)))
            .fix(match failed_shape.get(1..) == usual_shape.get(1..) {
 true => format!("feed it in parts no larger than {}, and under torch.no_grad() if this is evaluation", shape(safe_shape)),
 false => format!("cut or split long examples: the largest batch that got through was {}", shape(safe_shape)),
})
            .fix_if(
                fewer.map(|rows| format!("or batch by length, with {rows} of these to a batch")),
            ),
    )
}

pub(super) fn outlier(
    case: &Case<'_>,
    run: &Record,
    shortage: &Shortage,
    finding: Finding,
) -> Option<Finding> {
    // After a leak has taken nearly all the room, any large batch is the last straw.
    let (failed, ..) = outsized_batch(case)?;
    let before = &run.samples[..run.samples.partition_point(|sample| sample.steps < failed.step)];
    let floor = before.last().map(shortage.held);
    if floor.is_some_and(|floor| floor.of(shortage.room) > 0.8) && rise(before, shortage).is_some()
    {
        return None;
    }
    let finding = describe_outlier(case, finding)?;
    Some(finding.because(floor.map(|floor| format!("Until then the job held {floor}."))))
}

/// A worker that dies while it builds the batch never delivers it, so only its memory shows it.
pub(super) fn in_a_worker(
    case: &Case<'_>,
    run: &Record,
    shortage: &Shortage,
    finding: Finding,
) -> Option<Finding> {
    let in_workers = |sample: &Sample| sample.forks + sample.shared;
    let delivered =
        case.trainer()?.batches.count.checked_sub(queued(case.loader()?).saturating_add(2))?;
    let earlier = run.samples.iter().rfind(|sample| (1..=delivered).contains(&sample.batches))?;
    let usual = in_workers(earlier);
    let refused = case.clue.filter(|clue| clue.in_worker).and_then(|clue| clue.requested);
    // The kernel kills the largest process. If that was a worker, it took all that was left,
    // whether or not a sample caught it.
    let killed =
        case.says(Cause::HostOomKill).filter(|clue| clue.quote.contains("DataLoader worker"));
    let left = killed.map(|_| shortage.room - (earlier.total() - usual));
    let reached =
        (peak(ending(run), in_workers) + refused.unwrap_or_default()).max(left.unwrap_or_default());
    ((reached - usual).of(shortage.room) >= LARGE_SHARE && reached.of(usual) >= OUTLIER).then(|| {
        finding
            .pattern(Pattern::OutlierBatch)
            .because(format!("The workers held {usual} batch after batch, and then went past {reached} on one."))
            .fix("skip or shrink very large examples before they are decoded or padded")
            .unsure(Confidence::Medium, "That batch never arrived. With num_workers=0 and the same seed, it would be the one to fail.")
    })
}
