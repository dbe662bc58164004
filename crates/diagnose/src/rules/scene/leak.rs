//! The floor between steps rose until a step no longer fitted above it.

use super::{Account, Scene};
use crate::record::{Holder, Point};
use crate::rules::patterns::{DEEP_GRAPH, describe_holder, gpu_holder_of, keeps_graphs};
use crate::{Bytes, Confidence, Finding, Pattern};

/// The share of the room that a step had at first, which a leak must have taken.
const SHARE_OF_ROOM: f64 = 0.3;
/// After this much, any large batch or evaluation is only the last straw.
const MOST_OF_THE_ROOM: f64 = 0.6;
const LEAST_OF_THE_CARD: f64 = 0.02;

pub(super) fn overwhelming(scene: &Scene<'_>, finding: Finding) -> Option<Account> {
    rose(scene, finding, MOST_OF_THE_ROOM)
}

pub(super) fn leak(scene: &Scene<'_>, finding: Finding) -> Option<Account> {
    rose(scene, finding, SHARE_OF_ROOM)
}

fn rose(scene: &Scene<'_>, finding: Finding, share: f64) -> Option<Account> {
    let floors: Vec<_> = scene.readings().filter(|point| point.is_floor).collect();
    let [first, .., last] = floors[..] else { return None };
    let rise = last.held - first.held;
    let first_steps = scene.readings().filter(|point| point.step <= first.step + 1);
    let room = scene.usable() - first_steps.map(|point| point.peak).max()?;
    // Outputs that live into the next step make the floor follow the batch, down as well as up.
    let noise = floors.windows(2).map(|pair| pair[0].held - pair[1].held).max()?;
    if rise.of(room) < share || rise.of(scene.usable()) < LEAST_OF_THE_CARD || rise < noise * 2.0 {
        return None;
    }
    let reached = |part: f64| floors.iter().find(|point| (point.held - first.held).of(rise) > part);
    let (begun, nearly, done) = (reached(0.15)?, reached(0.85)?, reached(0.99)?);
    let holder = holder(scene, rise);
    // One jump is unfrozen layers or a copy of the model, unless a list is seen to have made it.
    let is_gradual = begun.step < nearly.step || floors.len() < 4 && holder.is_some();
    if !is_gradual || has_levelled_off(first, done, last) {
        return None;
    }
    let rate = rise * (1.0 / (last.step - first.step).max(1) as f64);
    let finding = finding.pattern(Pattern::Leak).size("bytes_per_step", rate).because(format!(
        "Between steps, live tensors rose {rate} a step: from {} at step {} to {} at step {}.",
        first.held, first.step, last.held, last.step
    ));
    let finding = match holder {
        Some(holder) => describe_holder(holder, finding),
        None => finding
            .fix(format!("look for the {rate} that each step keeps; a smaller batch only delays this"))
            .unsure(Confidence::High, "No Python variable grew with it. A snapshot from torch.cuda.memory._dump_snapshot, given to `oomless explain`, would name the line."),
    };
    Some(Account { finding, excess: rise })
}

/// A cache that filled, and then served for long, is no leak.
fn has_levelled_off(first: &Point, done: &Point, last: &Point) -> bool {
    last.step - done.step > (done.step - first.step) / 2 + 4
}

fn holder<'a>(scene: &Scene<'a>, rise: Bytes) -> Option<&'a Holder> {
    let grew = |holder: &&Holder| scene.process.holders.iter().any(|it| it.name == holder.name);
    let variables = scene.refusal.variables.iter();
    let is_list =
        |holder: &&Holder| holder.holds != DEEP_GRAPH && (holder.items > 1 || grew(holder));
    let lists = variables.clone().filter(is_list);
    let large = lists.clone().filter(|holder| holder.gpu_bytes.of(rise) >= 0.3);
    large
        .max_by_key(|holder| (grew(holder), holder.gpu_bytes, holder.name.len()))
        .or_else(|| variables.clone().filter(|it| is_carried(scene, it)).max_by_key(|it| it.items))
        .or_else(|| gpu_holder_of(scene.case, rise.0 as f64))
        .or_else(|| lists.filter(|holder| keeps_graphs(holder)).max_by_key(|it| it.items))
        .or_else(|| scene.refusal.variables.iter().find(|it| super::evaluation::gathers(scene, it)))
}

/// A tensor that each step computes from its own last value, as a recurrent state or a running sum.
fn is_carried(scene: &Scene<'_>, holder: &Holder) -> bool {
    let word = holder.name.rsplit('.').next().unwrap_or_default();
    let has_it =
        |code: &str| code.split(|c: char| !c.is_alphanumeric() && c != '_').any(|it| it == word);
    let code = holder.location.as_ref().and_then(|at| at.code.as_deref()?.split_once('='));
    let feeds_itself =
        code.is_some_and(|(to, from)| has_it(to) && (to.ends_with('+') || has_it(from)));
    // `x = layer(x)` lasts for one call, and `loss = loss / 4` for one step.
    let lasts = holder.name.contains('.') || holder.function.as_deref() != Some("forward");
    holder.holds == DEEP_GRAPH
        && holder.items >= scene.refusal.step
        && feeds_itself
        && lasts
        && !code.is_some_and(|(_, from)| from.contains('/'))
}
