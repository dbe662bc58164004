//! A batch beyond any that the job had trained on.

use super::evaluation::sign_of_evaluation;
use super::{Account, Scene};
use crate::record::{Batch, Pair};
use crate::rules::patterns::{name_examples, shape, suspects};
use crate::{Bytes, Finding, Pattern};

/// Memory can go with the square of a length, so less sets a batch apart here than on the host.
const OVER_THE_USUAL: f64 = 1.25;
/// A length this far past all others marks a batch that is no larger in bytes.
const OVER_THE_LONGEST: f64 = 1.3;
/// The rest is left for fragmentation.
const USABLE: f64 = 0.88;

/// One axis of one of the batch's tensors.
struct Length<'a> {
    tensor: usize,
    axis: usize,
    failed: u64,
    /// The step that got through with the most of it.
    longest: (u64, &'a Pair),
}

impl Length<'_> {
    fn growth(&self) -> f64 {
        self.failed as f64 / self.longest.0.max(1) as f64
    }
}

pub(super) fn outlier(scene: &Scene<'_>, finding: Finding) -> Option<Account> {
    let refusal = scene.refusal;
    let trained = |pair: &&Pair| pair.floor.is_some() && !pair.shapes.is_empty();
    let mut passed: Vec<_> = scene.timeline?.pairs.iter().filter(trained).collect();
    passed.sort_by_key(|pair| pair.bytes);
    let (usual, largest) = (*passed.get(passed.len().checked_sub(1)? / 2)?, *passed.last()?);
    // The second step is the first with the optimizer's state, and needs more whatever its batch.
    let margin = if refusal.step < 2 { 1.6 } else { 1.0 };
    let is_outsized = |batch: &Batch| {
        let is_longer = |length: Length<'_>| length.growth() >= OVER_THE_LONGEST * margin;
        batch.bytes > largest.bytes && batch.bytes.of(usual.bytes) >= OVER_THE_USUAL * margin
            || lengths(batch, &passed).filter(|it| it.axis > 0).any(is_longer)
    };
    let is_on_the_card = |batch: &Batch| batch.shapes.iter().any(|it| refusal.shapes.contains(it));
    let candidates = suspects(scene.process).filter(|batch| is_outsized(batch));
    let failed = candidates.max_by_key(|batch| (is_on_the_card(batch), batch.bytes))?;
    // Of lengths that grew alike, the first tensor's is the one that the user knows.
    let length = lengths(failed, &passed)
        .reduce(|best, next| if next.growth() > best.growth() * 1.05 { next } else { best })?;
    let (dimensions, usual) = (&failed.shapes[length.tensor], usual.shapes.get(length.tensor)?);

    let safe = safe_length(scene, failed, &passed, &length)?;
    let finding = finding
        .pattern(Pattern::OutlierBatch)
        .figure("length", length.failed)
        .figure("safe_length", safe)
        .because(format!(
            "It died on a batch of {}. The usual is {}, and the longest that got through was {}.",
            shape(dimensions),
            shape(usual),
            shape(&length.longest.1.shapes[length.tensor]),
        ))
        .because(sign_of_evaluation(scene).map(|sign| format!("This was an evaluation: {sign}.")))
        .because(name_examples(scene.process, failed));
    let rows = dimensions.first().filter(|_| length.axis > 0);
    let fewer =
        rows.map(|&rows| (rows as f64 * (safe as f64 / length.failed as f64).powi(2)) as u64);
    let finding = match dimensions.get(1..) == usual.get(1..) {
        true => finding.fix(format!("feed it in parts of up to {safe}, in place of {}", length.failed)),
        false => finding
            .fix(format!("cut or split long examples: a length of up to {safe} is safe, in place of {}", length.failed))
            .fix(match fewer {
                Some(rows @ 1..) => format!("or batch by length, with {rows} of these to a batch: oomless.BudgetSampler does that"),
                _ => "or batch by length, with oomless.BudgetSampler".into(),
            }),
    };
    let excess = refusal.allocated + refusal.requested - scene.peak()?;
    let finding = finding
        .fix("or let the odd batch spill into host memory, with `oomless run --overflow SIZE`");
    Some(Account { finding, excess })
}

fn lengths<'a>(batch: &'a Batch, passed: &'a [&'a Pair]) -> impl Iterator<Item = Length<'a>> {
    let axes = batch.shapes.iter().enumerate().flat_map(|(tensor, shape)| {
        shape.iter().enumerate().map(move |(axis, &failed)| (tensor, axis, failed))
    });
    axes.filter_map(|(tensor, axis, failed)| {
        let sizes = passed.iter().filter_map(|&it| Some((*it.shapes.get(tensor)?.get(axis)?, it)));
        Some(Length { tensor, axis, failed, longest: sizes.max_by_key(|(size, _)| *size)? })
    })
}

/// Takes all that a step holds above the floor to grow with the square of the length, as plain
/// attention does. Most of it grows less, so more may fit.
fn safe_length(
    scene: &Scene<'_>,
    failed: &Batch,
    passed: &[&Pair],
    length: &Length<'_>,
) -> Option<u64> {
    let (longest, pair) = length.longest;
    let step = (scene.peak()? - scene.floor()).max(Bytes::mib(1));
    let spare = (scene.usable() * USABLE - scene.floor()).of(step).max(1.0);
    let grown = |other: &Length<'_>| other.tensor == length.tensor && other.growth() > 1.0;
    // An image grows along two axes.
    let axes = lengths(failed, passed).filter(|other| other.axis > 0 && grown(other)).count();
    let rows = |shapes: &[Vec<u64>]| shapes[length.tensor].first().map_or(1.0, |&rows| rows as f64);
    let more_rows = if length.axis > 0 { rows(&failed.shapes) / rows(&pair.shapes) } else { 1.0 };
    let factor = (spare / more_rows.max(1.0)).powf(0.5 / axes.max(1) as f64);
    Some(((longest as f64 * factor) as u64).min(length.failed.saturating_sub(1)).max(1))
}
