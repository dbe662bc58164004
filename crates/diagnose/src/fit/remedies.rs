//! What would make a job fit. Each remedy is applied to the fullest moment of the training
//! passes, of the update and of inference, since relieving one can leave another as the peak.

use std::fmt;

use serde::Serialize;

use super::{DeviceNeed, Pass};
use crate::Bytes;
use crate::record::{Moment, Rehearsal};

/// A remedy that saves less than this share of the need is not worth a line, unless it is enough.
const WORTH_SAYING: f64 = 0.02;
// The share of activations that stays.
const AFTER_CHECKPOINTING: f64 = 0.3;
const IN_HALF_PRECISION: f64 = 0.6;
/// However much is recomputed, the largest tensor is there beside its input and their gradients.
const COPIES_IN_ONE_BLOCK: f64 = 4.0;
/// FSDP keeps about this share of the weights and gradients whole at any time.
const GATHERED: f64 = 0.1;
const SLACK_WITH_EXPANDABLE_SEGMENTS: f64 = 0.01;
/// The number of cards to suggest sharding over, to a job that has one.
const A_FEW_GPUS: u32 = 4;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Remedy {
    pub change: String,
    /// An estimate.
    pub saves_bytes: Bytes,
    /// By that estimate, this alone makes it fit.
    pub enough: bool,
}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let enough = if self.enough { ", which is enough" } else { "" };
        write!(f, "{}: saves about {}{enough}", self.change, self.saves_bytes)
    }
}

pub(super) fn ranked(pass: Pass<'_>, rehearsal: &Rehearsal, device: &DeviceNeed) -> Vec<Remedy> {
    let (needed, usable) = (device.needs_at_most_bytes, rehearsal.card.usable_bytes);
    let slack = device.split.slack_bytes;
    // Slack shrinks with what is allocated.
    let saving_of = |after: [Moment; 3]| {
        let saved =
            device.peak_allocated_bytes - after.iter().map(Moment::total).max().unwrap_or_default();
        saved + slack * saved.of(device.peak_allocated_bytes)
    };
    let saving = |change: &dyn Fn(Moment) -> Moment| saving_of(device.moments.map(change));
    let [passes, update, inference] = device.moments;
    let in_training = |activations: Bytes| {
        saving_of([
            Moment { activations: activations.min(passes.activations), ..passes },
            update,
            inference,
        ])
    };
    let is_enough = |saves: Bytes| needed - saves <= usable;
    let mut remedies = Vec::new();
    let mut offer = |applies: bool, change: String, saves_bytes: Bytes| {
        let enough = is_enough(saves_bytes);
        if applies && (saves_bytes.of(needed) >= WORTH_SAYING || enough && saves_bytes > Bytes(0)) {
            remedies.push(Remedy { change, saves_bytes, enough });
        }
    };

    match batch_size(pass) {
        Some(batch @ 2..) => {
            let saves = |size: u64| in_training(passes.activations * (size as f64 / batch as f64));
            let mut halves = std::iter::successors(Some(batch / 2), |size| {
                Some(size / 2).filter(|&half| half > 0)
            });
            let size = halves.find(|&size| is_enough(saves(size))).unwrap_or(1);
            let steps = batch.div_ceil(size);
            offer(
                true,
                format!(
                    "a batch of {size} in place of {batch}, with gradients accumulated over {steps}"
                ),
                saves(size),
            );
        }
        Some(_) => {}
        None => offer(
            true,
            "half the batch, with gradients accumulated over 2".into(),
            in_training(passes.activations * 0.5),
        ),
    }
    offer(
        true,
        "a quarter of the evaluation batch, with its outputs moved to the host as they come \
         (eval_accumulation_steps in Trainer)"
            .into(),
        saving_of([
            passes,
            update,
            Moment { activations: inference.activations * 0.25, ..inference },
        ]),
    );
    let one_block = device.largest_activation * COPIES_IN_ONE_BLOCK;
    offer(
        !pass.any(|report| report.recomputes),
        "activation checkpointing".into(),
        in_training(one_block.max(passes.activations * AFTER_CHECKPOINTING)),
    );
    // Autocast also keeps a half-precision copy of each weight through the passes.
    let half = if rehearsal.card.capability.0 >= 8 { "bfloat16" } else { "float16" };
    offer(
        !pass.any(|report| report.half_precision),
        format!("mixed precision, with torch.autocast in {half}"),
        in_training(passes.activations * IN_HALF_PRECISION + passes.weights * 0.5),
    );
    offer(
        true,
        "fused=True in the optimizer".into(),
        saving(&|now| Moment { update: Bytes(0), ..now }),
    );
    offer(
        device.moments.iter().any(|moment| moment.optimizer > moment.weights),
        "an 8-bit optimizer".into(),
        saving(&|now| Moment { optimizer: now.optimizer * 0.25, update: Bytes(0), ..now }),
    );
    let is_sharded = pass.any(|report| report.sharded);
    offer(
        !is_sharded,
        "gradient_as_bucket_view=True in DistributedDataParallel".into(),
        saving(&|now| Moment { gradients: now.gradients - now.buckets, ..now }),
    );
    let gpus = if rehearsal.gpus > 1 { rehearsal.gpus } else { A_FEW_GPUS };
    let shard = 1.0 / f64::from(gpus);
    offer(
        !is_sharded,
        format!("sharding over {gpus} GPUs with FSDP"),
        saving(&|now| Moment {
            weights: now.weights * shard,
            gathered_weights: now.weights * GATHERED,
            gradients: now.gradients * shard,
            buckets: now.weights * GATHERED,
            optimizer: now.optimizer * shard,
            update: now.update * shard,
            activations: now.activations,
        }),
    );
    let settings = pass.0.iter().filter_map(|process| process.allocator_settings.as_ref());
    offer(
        !settings.into_iter().any(|settings| settings.contains("expandable_segments:True")),
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True".into(),
        slack - device.peak_allocated_bytes * SLACK_WITH_EXPANDABLE_SEGMENTS,
    );
    remedies.sort_by_key(|remedy| std::cmp::Reverse(remedy.saves_bytes));
    remedies
}

fn batch_size(pass: Pass<'_>) -> Option<u64> {
    let trainer =
        pass.0.iter().filter(|process| !process.is_worker).max_by_key(|process| process.steps)?;
    let seen = trainer.batches.recent.back().and_then(|batch| match batch.shapes.first()?[..] {
        // One image of a list.
        [1 | 3, _, _] if batch.tensors > 1 => None,
        ref shape => shape.first().copied(),
    });
    let set: Vec<_> = trainer.loaders.iter().filter_map(|loader| loader.batch_size).collect();
    // The last batch seen tells the training loader from the others.
    seen.filter(|size| set.is_empty() || set.contains(size)).or(set.first().copied())
}
