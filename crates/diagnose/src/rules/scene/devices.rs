//! What should not have been on this card: other ranks, checkpoints and other processes.

use super::{Account, Scene, too_big};
use crate::record::{Placed, Process, Put};
use crate::{Bytes, Cause, Confidence, Finding, Pattern};

/// Less than this share of the card is not what killed the job.
const LARGE: f64 = 0.1;
/// Another process that was always there is blamed from this share.
const VERY_LARGE: f64 = 0.25;
/// A process that ended this long before the refusal had let go of the card.
const GONE_SECONDS: f64 = 1.0;
const MAP_LOCATION: &str = "pass map_location=\"cpu\" to torch.load";

impl<'a> Scene<'a> {
    fn card(&self) -> Bytes {
        self.clue.capacity.unwrap_or(self.refusal.capacity)
    }

    /// What other processes held. In a container the message does not say which one is this.
    fn others(&self) -> Bytes {
        let own = self.clue.gpu.as_ref().and_then(|gpu| gpu.this_process);
        let context = (self.card() * 0.25).min(super::super::gpu::CONTEXT);
        self.card() - self.refusal.free - own.unwrap_or(self.refusal.reserved + context)
    }

    /// The last thing that each of the job's live processes put on this card, a checkpoint first.
    fn tenants(&self) -> Vec<(&'a Process, &'a Placed)> {
        let refusal = self.refusal;
        let is_live = |it: &&Process| it.ended.is_none_or(|at| at > refusal.seconds - GONE_SECONDS);
        let placed = |process: &'a Process| {
            let here = process.placed.iter().filter(|placed| placed.card == refusal.card);
            // A checkpoint beside its own model is in the right place.
            let here =
                here.filter(|it| it.what != Put::Checkpoint || home(process) != Some(&it.card));
            Some((process, here.max_by_key(|placed| placed.what)?))
        };
        self.run.processes.values().filter(is_live).filter_map(placed).collect()
    }
}

fn home(process: &Process) -> Option<&String> {
    process.placed.iter().rfind(|placed| placed.what == Put::Model).map(|placed| &placed.card)
}

/// The job's processes put on one card what was meant for several.
pub(super) fn misplaced(scene: &Scene<'_>, finding: Finding) -> Option<Account> {
    let (tenants, device) = (scene.tenants(), scene.refusal.device);
    let is_stray = |(process, placed): &&(&Process, &Placed)| {
        home(process).map_or(tenants.len() > 1, |home| *home != placed.card)
    };
    let of_kind = |what| tenants.iter().filter(move |(_, placed)| placed.what == what);
    let others = scene.others();
    let is_crowded = others.of(scene.card()) >= LARGE;
    let cause = if is_crowded { Cause::GpuOtherProcess } else { Cause::GpuCapacity };
    let finding = finding.caused_by(cause).pattern(Pattern::WrongDevice);
    let held = format!("Other processes held {others} of it.");

    let loaders: Vec<_> = of_kind(Put::Checkpoint).filter(is_stray).collect();
    let is_loading_here = loaders.iter().any(|(process, _)| process.pid == scene.process.pid);
    let loaded: Bytes = loaders.iter().map(|(_, placed)| placed.bytes).sum();
    let models: Vec<_> = of_kind(Put::Model).collect();
    // A rank may die as it moves its model, before it can say so.
    let is_moving =
        |it: &&(&Process, &Placed)| it.0.pid == scene.process.pid && home(it.0).is_none();
    let sharers = models.len() + of_kind(Put::Context).filter(is_moving).count();
    let finding = if let Some((_, first)) = loaders.first()
        && (loaded.of(scene.card()) >= LARGE / 2.0 || is_loading_here)
    {
        finding
            .because(format!(
                "torch.load put {loaded} on GPU {device}, where the checkpoint was saved from, in {}.",
                named(loaders.iter().map(|(process, _)| *process))
            ))
            .because(is_crowded.then_some(held))
            .at(first.location.as_ref())
            .fix(format!("{MAP_LOCATION}, which frees {} there", others.max(loaded)))
    } else if let Some((_, first)) = models.first()
        && sharers > 1
        && is_crowded
        && (first.is_rank || first.visible > 1)
    {
        finding
            .because(format!("{sharers} processes of this job put their models on GPU {device}. {held}"))
            .at(first.location.as_ref())
            .fix(match first.visible {
                1 => format!("each sees only this card: give each its own in CUDA_VISIBLE_DEVICES, or start 1 process in place of {sharers}"),
                cards => format!("call torch.cuda.set_device(local_rank) first, and move the model to that device: there are {cards} GPUs, and it frees {others} here"),
            })
    } else {
        let elsewhere = |it: &&(&Process, &Placed)| home(it.0).is_some() && is_stray(it);
        let visitors: Vec<_> = of_kind(Put::Context).filter(elsewhere).collect();
        // CUDA can start without making a context, so the driver must have seen them there.
        let listed = scene.clue.gpu.iter().flat_map(|gpu| &gpu.processes);
        let theirs = listed.filter(|(pid, _)| visitors.iter().any(|it| it.0.pid == *pid));
        let theirs: Bytes = theirs.map(|(_, held)| *held).sum();
        let (_, first) = visitors.first().filter(|_| theirs.of(scene.card()) >= LARGE)?;
        finding
            .because(format!(
                "GPU {device} also held {theirs} for {}, whose models are on other cards.",
                named(visitors.iter().map(|(process, _)| *process))
            ))
            .at(first.location.as_ref())
            .fix(format!("call torch.cuda.set_device(local_rank) before anything else uses CUDA, which frees {theirs} here"))
    };
    Some(Account { finding, excess: others })
}

fn named<'a>(processes: impl ExactSizeIterator<Item = &'a Process> + Clone) -> String {
    let ranks: Option<Vec<_>> = processes.clone().map(|process| process.rank).collect();
    match (ranks.as_deref(), processes.len()) {
        (Some([rank]), _) => format!("rank {rank}"),
        (Some(ranks), _) => format!("{} ranks", ranks.len()),
        (None, 1) => "a process of this job".into(),
        (None, count) => format!("{count} processes of this job"),
    }
}

/// A checkpoint was loaded straight onto the card, beside the model, and was never let go.
pub(super) fn kept_checkpoint(scene: &Scene<'_>, finding: Finding) -> Option<Account> {
    let kept = scene.refusal.checkpoints.iter().max_by_key(|kept| kept.bytes)?;
    let weights = scene.refusal.model.weights;
    // Data that is loaded onto the card is meant to be there. With Adam's state, a checkpoint is
    // three times the weights.
    let is_a_copy = weights > Bytes(0) && kept.bytes.of(scene.refusal.all_weights) <= 4.5;
    let finding = finding
        .pattern(Pattern::WrongDevice)
        .because(format!(
            "torch.load put {} on the GPU beside the model's {weights}, and it is still there.",
            kept.bytes
        ))
        .at(kept.location.as_ref())
        .fix(format!(
            "{MAP_LOCATION}, or `del` the checkpoint once it is loaded, which frees {}",
            kept.bytes
        ));
    (is_a_copy
        && kept.bytes.of(scene.usable()) >= LARGE
        && too_big::fixed_need(scene) <= scene.usable())
    .then_some(Account { finding, excess: kept.bytes })
}

/// The job had trained on this card, and then another process took part of it.
pub(super) fn newcomer(scene: &Scene<'_>, finding: Finding) -> Option<Account> {
    let (had, step) = scene.readings().filter_map(|it| Some((it.capacity?, it.step))).max()?;
    let lost = (had - scene.usable()).min(scene.others());
    let finding = finding.because(format!(
        "At step {step} the job could have {had} of the card, and now only {}.",
        scene.usable()
    ));
    (lost.of(scene.card()) >= LARGE).then(|| other_process(scene, finding))
}

/// Another process has had much of the card all along.
pub(super) fn shared(scene: &Scene<'_>, finding: Finding) -> Option<Account> {
    let (others, refusal) = (scene.others(), scene.refusal);
    let needed = (refusal.allocated + refusal.requested).max(too_big::fixed_need(scene));
    if others.of(scene.card()) < VERY_LARGE
        || needed > scene.usable() + others && others.of(scene.card()) <= 0.5
    {
        return None;
    }
    let mut account = other_process(scene, finding);
    if refusal.step == 0 && others.of(scene.card()) <= 0.5 {
        let to_settle =
            "No step was finished, so it may not fit a free card either. `oomless fit` would tell.";
        account.finding = account.finding.unsure(Confidence::Medium, to_settle);
    }
    Some(account)
}

fn other_process(scene: &Scene<'_>, finding: Finding) -> Account {
    let others = scene.others();
    let gpu = scene.clue.gpu.as_ref().filter(|gpu| gpu.this_process.is_some());
    let largest = gpu.and_then(|gpu| gpu.processes.iter().max_by_key(|(_, held)| *held));
    let who = largest.map(|(pid, held)| match scene.run.processes.contains_key(pid) {
        true => format!("Process {pid}, which this job started, held {held}."),
        false => format!("Process {pid} held {held}."),
    });
    let finding = finding
        .caused_by(Cause::GpuOtherProcess)
        .size("outside_bytes", others)
        .because(format!("Other processes held {others} of the card."))
        .because(who)
        .fix(match largest {
            Some((pid, held)) => format!("see what process {pid} is (ps -fp {pid}) and wait for its {held}, or pick a free card with CUDA_VISIBLE_DEVICES"),
            None => format!("find who holds the {others} with nvidia-smi, or pick a free card with CUDA_VISIBLE_DEVICES"),
        });
    Account { finding, excess: others }
}
