//! A job that cannot take its first steps, and the part of them that does not fit.

use super::{Account, Scene};
use crate::rules::patterns::state_copies;
use crate::{Bytes, Finding, Pattern, Phase};

/// Optimizer state appears in the first step, and DDP makes its buffers again in the second.
const FIRST_STEPS: u64 = 2;
/// A job whose steps peaked above this share of the card had no room for any change.
const BARELY_FITS: f64 = 0.85;
/// A failed pass has not reached its peak, so a batch is cut by this much more.
const CAUTION: f64 = 0.6;

/// The weights, gradients and optimizer state, once they are all there.
pub(super) fn fixed_need(scene: &Scene<'_>) -> Bytes {
    let (weights, gradients, state) = parts(scene);
    weights + gradients + state
}

fn parts(scene: &Scene<'_>) -> (Bytes, Bytes, Bytes) {
    let model = scene.refusal.model;
    let Some(optimizer) = &scene.process.optimizer else {
        return (model.weights, model.gradients, model.optimizer);
    };
    // Only its share of a sharded model is on this card.
    let trained = optimizer.weights.min(model.weights);
    let copies = state_copies(&optimizer.name, optimizer.momentum).unwrap_or(0.0);
    let is_whole = scene.refusal.step > 0;
    let state = if is_whole { model.optimizer } else { model.optimizer.max(trained * copies) };
    (model.weights, trained, state)
}

/// A batch for passes that are known to need at least `passes`.
pub(super) fn smaller_batch(scene: &Scene<'_>, passes: Bytes) -> Option<String> {
    let share = (scene.usable() - fixed_need(scene)).of(passes).min(1.0);
    let size = scene.case.batch_size().filter(|&size| size > 1 && size as f64 * share >= 1.0)?;
    let smaller = 1 << ((size as f64 * share * CAUTION) as u64).max(1).ilog2();
    let steps = size.div_ceil(smaller);
    Some(format!(
        "a batch of {smaller} in place of {size}, with gradients accumulated over {steps}"
    ))
}

/// No allocator could have made it fit.
pub(super) fn for_certain(scene: &Scene<'_>, finding: Finding) -> Option<Account> {
    too_big(scene, finding).filter(|_| fixed_need(scene) > scene.usable())
}

pub(super) fn too_big(scene: &Scene<'_>, finding: Finding) -> Option<Account> {
    let (refusal, usable) = (scene.refusal, scene.usable());
    let tight = scene.peak().filter(|peak| peak.of(usable) >= BARELY_FITS);
    if refusal.step > FIRST_STEPS && tight.is_none() && scene.phase != Phase::Optimizer {
        return None;
    }
    let finding = finding.pattern(Pattern::TooBig).because(
        tight.map(|peak| format!("Earlier steps only just fitted, at {peak} of {usable}.")),
    );
    let (weights, gradients, state) = parts(scene);
    let fixed = fixed_need(scene);
    let model = format!(
        "Weights ({weights}), gradients ({gradients}) and optimizer state ({state}) come to {fixed}, of the {usable} that PyTorch could have."
    );
    let needed = refusal.allocated + refusal.requested;
    let finding = if scene.phase == Phase::Loading && fixed <= usable {
        loading(scene, finding)
    } else if fixed > usable {
        let cards = (fixed.of(usable) * 1.5).ceil();
        finding
            .size("needed_bytes", fixed)
            .because(format!("{model} No batch size helps."))
            .fix(format!("save at least {}: shard the model over {cards} GPUs with FSDP, or train part of it (LoRA)", fixed - usable))
            .fix_if((state > gradients).then(|| format!("or use an 8-bit optimizer, which saves {}", state * 0.75)))
    } else if scene.phase == Phase::Optimizer {
        finding
            .because(format!(
                "{model} The update's temporaries, of up to {gradients}, took the rest."
            ))
            .fix(format!(
                "pass fused=True to the optimizer, or foreach=False, which saves up to {gradients}"
            ))
    } else {
        let passes = needed - refusal.model.total();
        finding
            .because(format!("{model} Activations needed over {passes} beside them."))
            .fix(smaller_batch(scene, passes).map_or_else(
                || {
                    format!(
                        "make the inputs smaller, so that activations take under {}",
                        usable - fixed
                    )
                },
                |batch| format!("try {batch}"),
            ))
            .fix(format!("or turn on activation checkpointing, which saves about {}", passes * 0.7))
            .fix("`oomless fit` measures the whole need, and ranks these")
    };
    Some(Account { finding, excess: needed })
}

fn loading(scene: &Scene<'_>, finding: Finding) -> Finding {
    let (refusal, usable) = (scene.refusal, scene.usable());
    let needed = refusal.all_weights.max(refusal.allocated + refusal.requested);
    let finding = finding.size("needed_bytes", needed);
    let in_a_model = refusal.stack.iter().any(|frame| frame.phase() == Some(Phase::Loading));
    if !in_a_model {
        return finding
            .because(format!("It needed over {needed} before training began, of {usable}."))
            .fix(format!(
                "keep at least {} of it on the host, and move one batch at a time",
                needed - usable
            ));
    }
    let cards = (needed.of(usable) * 1.2).ceil();
    finding
        .because(format!("The weights need at least {needed}, of the {usable} that PyTorch could have. The batch size plays no part."))
        .fix(format!("load them in bfloat16 ({} if they are float32) or quantised, or shard them over {cards} GPUs or more", needed * 0.5))
}
