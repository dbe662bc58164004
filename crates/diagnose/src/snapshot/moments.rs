//! A rehearsal's fullest moments, from the snapshots that its agent takes after each new peak.
//!
//! The agent adds three fields to a snapshot. `kinds` and `earlier_kinds` say which addresses are
//! weights, gradients or optimizer state, now and a step ago. `modes` has, in turn, a time in
//! microseconds and whether gradients were on from then.

use std::collections::{BTreeMap, HashMap};

use super::replay::{Life, by_line};
use super::{Device, Snapshot};
use crate::pickle::Pickle;
use crate::record::{Allocation, DeviceUse, Moment};
use crate::{Bytes, InputError};

const PASSES: usize = 0;
const UPDATE: usize = 1;
const INFERENCE: usize = 2;

#[derive(Default)]
struct Fullest {
    split: Moment,
    lines: Vec<Allocation>,
    largest_activation: Bytes,
}

/// For each device: those of the training passes, the optimizer's update and inference.
#[derive(Default)]
pub struct Moments(BTreeMap<u32, [Fullest; 3]>);

struct Labels<'a> {
    kinds: HashMap<u64, &'a str>,
    earlier_kinds: HashMap<u64, &'a str>,
    modes: Vec<(u64, bool)>,
}

impl Moments {
    pub fn add(&mut self, bytes: &[u8]) -> Result<(), InputError> {
        let pickle = Pickle::read(bytes)?;
        let snapshot = Snapshot::of(&pickle)?;
        let pairs = |field| pickle.root().get(field).into_iter().flat_map(|value| value.pairs());
        let kinds = |field| {
            let known = pairs(field).map(|[at, kind]| (at.number(), str::from_utf8(kind.bytes())));
            known.filter_map(|(address, kind)| address.zip(kind.ok())).collect()
        };
        let modes = pairs("modes").filter_map(|[at, on]| Some((at.number()?, on.number()? == 1)));
        let labels = Labels {
            kinds: kinds("kinds"),
            earlier_kinds: kinds("earlier_kinds"),
            modes: modes.collect(),
        };
        for (&index, device) in &snapshot.devices {
            look(self.0.entry(index).or_default(), &snapshot, device, &labels);
        }
        Ok(())
    }

    pub fn fill(&self, device: &mut DeviceUse) {
        let Some(moments) = self.0.get(&device.index) else { return };
        [device.passes, device.update, device.inference] = moments.each_ref().map(|it| it.split);
        device.largest_activation = moments[PASSES].largest_activation;
        let fullest = moments.iter().rev().max_by_key(|moment| moment.split.total());
        device.lines = fullest.map(|moment| moment.lines.clone()).unwrap_or_default();
    }
}

fn look(moments: &mut [Fullest; 3], snapshot: &Snapshot, device: &Device, labels: &Labels<'_>) {
    let kind = |life: &Life| {
        let address = &life.block.address;
        // A block from before this step may since have been replaced.
        let earlier = labels.earlier_kinds.get(address).filter(|_| life.born.is_none());
        let now = labels.kinds.get(address).filter(|_| life.freed.is_none());
        earlier.or(now).copied().unwrap_or(snapshot.origins[life.block.origin].kind)
    };
    let moment_of = |life: &Life| {
        let Some(born) = life.born else { return device.events.is_empty().then_some(PASSES) };
        let time = device.events[born].microseconds;
        let modes = &labels.modes[..labels.modes.partition_point(|&(from, _)| from <= time)];
        Some(match (kind(life), modes.last()) {
            ("update" | "optimizer", _) => UPDATE,
            (_, Some((_, false))) => INFERENCE,
            _ => PASSES,
        })
    };
    let lives = device.lives();
    for (which, moment) in moments.iter_mut().enumerate() {
        let candidates = lives.iter().filter(|life| moment_of(life) == Some(which));
        let top = candidates.max_by_key(|life| (life.total, life.born));
        let Some(top) = top.filter(|top| top.total > moment.split.total()) else { continue };
        let there = lives.iter().filter(|life| life.is_there(top.born));
        let blocks: Vec<_> = there.map(|life| (kind(life), life.block)).collect();
        *moment = Fullest::default();
        for &(kind, block) in &blocks {
            moment.split.add(kind, block.size);
            if kind == "activations" {
                moment.largest_activation = moment.largest_activation.max(block.size);
            }
        }
        moment.lines = by_line(blocks.into_iter(), &snapshot.origins);
    }
}
