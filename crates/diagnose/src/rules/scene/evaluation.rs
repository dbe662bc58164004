//! An evaluation that builds autograd graphs, or leaves its outputs on the card.

use super::{Account, Scene};
use crate::log::pattern;
use crate::record::Holder;
use crate::rules::patterns::DEEP_GRAPH;
use crate::{Confidence, Finding, Frame, Location, Pattern, Phase, stack};

/// Outputs that take this share of what was free between steps are the cause.
const PILE: f64 = 0.25;

pub(super) fn evaluation(scene: &Scene<'_>, finding: Finding) -> Option<Account> {
    let refusal = scene.refusal;
    if !matches!(scene.phase, Phase::Forward | Phase::Loss) {
        return None;
    }
    let sign = sign_of_evaluation(scene);
    // The line that gathers the outputs is often just outside `no_grad`.
    let may_pile = sign.is_some() || !refusal.gradients_on || refusal.batches_since_backward > 2;
    let piled = may_pile.then(|| piling_up(scene, finding.clone(), sign.is_some())).flatten();
    let in_the_model =
        scene.phase == Phase::Loss || refusal.stack.iter().any(Frame::calls_a_module);
    let builds_graphs = refusal.gradients_on && (in_the_model || graphs(scene).is_some());
    let finding = match piled {
        Some(finding) => finding,
        None => with_gradients(scene, finding, &sign.filter(|_| builds_graphs)?),
    };
    Some(account(scene, finding))
}

/// Nothing says that it is an evaluation, but no backward pass frees what the loop keeps.
pub(super) fn graphs_pile_up(scene: &Scene<'_>, finding: Finding) -> Option<Account> {
    let refusal = scene.refusal;
    let is_forward = matches!(scene.phase, Phase::Forward | Phase::Loss) && refusal.gradients_on;
    let is_past_its_steps = refusal.step > 1 && Some(refusal.allocated) > scene.peak();
    graphs(scene)
        .filter(|_| is_forward && (is_past_its_steps || scene.process.optimizer.is_none()))?;
    let finding = with_gradients(scene, finding, "no backward pass followed");
    let to_settle = "If these losses are trained on, call backward() for each part in turn.";
    Some(account(scene, finding.unsure(Confidence::High, to_settle)))
}

fn account(scene: &Scene<'_>, finding: Finding) -> Account {
    let needed = scene.refusal.allocated + scene.refusal.requested;
    Account { finding: finding.pattern(Pattern::EvalWithGrad), excess: needed - scene.floor() }
}

/// Why this is taken for an evaluation.
pub(super) fn sign_of_evaluation(scene: &Scene<'_>) -> Option<String> {
    let refusal = scene.refusal;
    let names = pattern!(
        r"^_?(do_|run_)?(eval|evaluate|evaluation|val|valid|validate|validation|infer|inference|predict|prediction)(_\w+)?$
        | ^test(_step|_loop|_epoch)?$ | _(eval|evaluation|validation)$"
    );
    // A model may have a method of such a name, and a loop may train through it.
    let function = callers(scene).iter().find(|frame| {
        let name = frame.function.as_bytes();
        frame.is_outside_torch() && names.is_match(name) && !frame.function.contains("train")
    });
    let repeats = refusal.batches_since_backward > 1;
    let has_trained = refusal.step > 0 || scene.process.optimizer.is_none();
    // A loop that forgets to call `train` again goes on in eval mode.
    let is_back_at_work = refusal.is_training_data && !repeats;
    let rests = refusal.in_eval_mode && !is_back_at_work;
    if rests && (has_trained || repeats || function.is_some()) {
        Some("the model was in eval mode".into())
    } else if let Some(frame) = function.filter(|_| has_trained || repeats) {
        Some(format!("it was in `{}`", frame.function))
    } else {
        (refusal.is_untrained_data && refusal.step > 0 && repeats)
            .then(|| "the batches were from data that it does not train on".into())
    }
}

/// The frames outside the model.
fn callers<'a>(scene: &Scene<'a>) -> &'a [Frame] {
    let stack = &scene.refusal.stack;
    &stack[stack.iter().rposition(Frame::calls_a_module).map_or(0, |call| call + 1)..]
}

/// Whether a variable gathers losses or outputs with their graphs, outside the model.
pub(super) fn gathers(scene: &Scene<'_>, holder: &Holder) -> bool {
    let stack = &scene.refusal.stack;
    let in_the_model = &stack[..stack.len() - callers(scene).len()];
    let code = holder.location.as_ref().and_then(|at| at.code.as_deref()).unwrap_or_default();
    let adds = match holder.holds == DEEP_GRAPH {
        true => code.contains("+=") || code.contains(&format!("= {} +", holder.name)),
        false => {
            pattern!(r"\.(append|extend|add)\( | \] \s* =[^=] | \+=").is_match(code.as_bytes())
        }
    };
    holder.graph
        && holder.items > 1
        && adds
        && !in_the_model.iter().any(|frame| Some(&frame.function) == holder.function.as_ref())
}

fn graphs<'a>(scene: &Scene<'a>) -> Option<&'a Holder> {
    // A list of the training losses has graphs too, but backward has emptied them.
    let line = stack::users_line(callers(scene));
    let distance = |at: &Location| {
        let line = line.filter(|line| line.file == at.file);
        line.map_or(u32::MAX, |line| line.line.abs_diff(at.line))
    };
    let gathering = scene.refusal.variables.iter().filter(|holder| gathers(scene, holder));
    let functions: Vec<_> = callers(scene).iter().map(|frame| frame.function.as_str()).collect();
    gathering
        .filter(|holder| functions.contains(&holder.function.as_deref().unwrap_or("<module>")))
        .min_by_key(|holder| holder.location.as_ref().map(distance))
}

fn with_gradients(scene: &Scene<'_>, finding: Finding, sign: &str) -> Finding {
    let kept = scene.refusal.allocated - scene.floor();
    let batches = scene.refusal.batches_since_backward;
    let holder = graphs(scene).filter(|_| batches != 1);
    let over = if batches > 1 { format!(" over {batches} batches") } else { String::new() };
    finding
        .size("kept_bytes", kept)
        .because(format!(
            "Gradients were on, though {sign}. It kept {kept}{over} for a backward pass that never comes."
        ))
        .because(holder.map(|holder| format!("`{}` holds each batch's graph.", holder.name)))
        .at(holder.and_then(|holder| holder.location.as_ref()))
        .at(stack::users_line(callers(scene)))
        .fix(format!("evaluate under `with torch.no_grad():`, which frees most of that {kept}; model.eval() does not"))
        .fix_if(holder.map(|holder| format!("and keep only .item() or .detach().cpu() in `{}`", holder.name)))
}

fn piling_up(scene: &Scene<'_>, finding: Finding, is_evaluating: bool) -> Option<Finding> {
    let refusal = scene.refusal;
    let joins = refusal.stack.iter().take(3).any(|frame| {
        let code = frame.location.code.as_deref().unwrap_or_default();
        pattern!(r"\b(cat|concat|concatenate|v?stack)\(").is_match(code.as_bytes())
            || frame.function.contains("concat")
    });
    let (room, risen) = (scene.usable() - scene.floor(), refusal.allocated - scene.floor());
    let piles = refusal.variables.iter().filter(|holder| {
        let is_joined = |holder: &Holder| {
            let code = holder.location.as_ref().and_then(|at| at.code.as_deref());
            joins || code.is_some_and(|code| code.contains("cat("))
        };
        let is_pile =
            holder.items > 2 && (is_evaluating || holder.function.as_deref() != Some("forward"));
        (is_pile || is_joined(holder))
            && !holder.graph
            && holder.gpu_bytes.of(room) >= PILE
            && holder.gpu_bytes * 0.75 <= risen
    });
    let pile = piles.max_by_key(|holder| (holder.gpu_bytes, holder.name.len()))?;
    let (name, size) = (&pile.name, pile.gpu_bytes);
    let batches = Some(refusal.batches_since_backward).filter(|&count| count > 1);
    let from = batches.map_or(String::new(), |count| format!(", from {count} batches"));
    let in_trainer = refusal.stack.iter().any(|frame| frame.is_in("/transformers/trainer.py"));
    let own_line = pile.location.as_ref().filter(|at| stack::is_users(at.file.as_bytes()));
    Some(
        finding
            .size("kept_bytes", size)
            .because(format!("Its outputs stay on the GPU: `{name}` held {size}{from}."))
            .at(own_line)
            .fix(match in_trainer {
                true => format!("set eval_accumulation_steps=1 in TrainingArguments to move that {size} to the host, or shrink it with preprocess_logits_for_metrics"),
                false => format!("store .cpu() in `{name}`, or only what the metric needs, which frees that {size}"),
            }),
    )
}
