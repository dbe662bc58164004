//! A snapshot's peak, what held it, how the rest lay, and the death in it if there is one.

use std::collections::BTreeMap;

use serde::Serialize;

use super::origins::NO_STACK;
use super::replay::{self, Life, by_line};
use super::{Action, Device, Snapshot};
use crate::rules::explain_refusal;
use crate::{Bytes, Clue, GpuOom, GpuPeaks, Phase, Report};

/// A job that allocates this often after a refusal has outlived it.
const ALLOCATIONS_AFTER_A_DEATH: usize = 16;

/// The part of the report that only a snapshot has. It is of the device with the highest peak.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SnapshotPeak {
    pub device: u32,
    /// How many allocations the history has. With none, the peak is the moment of the snapshot.
    pub allocations: usize,
    pub phase: Option<Phase>,
    /// Refused requests that the job outlived.
    pub survived_refusals: usize,
    pub expandable_segments: bool,
    /// At the death if there is one, and otherwise at the peak.
    pub fragmentation: Fragmentation,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Fragmentation {
    pub allocated_bytes: Bytes,
    pub reserved_bytes: Bytes,
    /// What is free in segments that hold a live block too, and so cannot go back to the driver.
    pub stranded_bytes: Bytes,
    pub largest_free_piece_bytes: Bytes,
}

impl Snapshot {
    pub fn explain(&self) -> Report {
        let reports =
            self.devices.iter().map(|(&index, device)| self.explain_device(index, device));
        let worst = reports
            .rev()
            .max_by_key(|report| (!report.findings.is_empty(), report.gpu.peak_allocated_bytes));
        worst.unwrap_or_else(|| Report {
            reason: Some("The snapshot is empty: nothing had been allocated on a GPU.".into()),
            ..Report::default()
        })
    }

    fn explain_device(&self, index: u32, device: &Device) -> Report {
        let lives = device.lives();
        // A block from before the history may be freed before anything is allocated.
        let top = lives.iter().max_by_key(|life| (life.total, std::cmp::Reverse(life.born)));
        let count = |events: &[super::Event], action| {
            events.iter().filter(|event| event.action == action).count()
        };
        let last_refusal = device.events.iter().rposition(|event| event.action == Action::Refuse);
        let death = last_refusal
            .filter(|&at| count(&device.events[at..], Action::Alloc) < ALLOCATIONS_AFTER_A_DEATH);
        let moment = death.or(top.and_then(|top| top.born));
        let there: Vec<_> = lives.iter().filter(|life| life.is_there(moment)).collect();
        let fragmentation = fragmentation(&there, &device.segments_after(moment));
        let allocations = count(&device.events, Action::Alloc);
        let has_stacks = self.origins.len() > 1;
        let origin = moment.map(|at| device.events[at].block.origin);
        let phase = origin.and_then(|origin| match origin {
            NO_STACK if has_stacks => Some(Phase::Backward),
            _ => self.origins[origin].phase,
        });

        let report = death.map_or_else(Report::default, |at| {
            let refused = device.events[at].block;
            let gpu = GpuOom {
                device: Some(index),
                free: Some(Bytes(refused.address)),
                allocated: Some(fragmentation.allocated_bytes),
                slack: Some(fragmentation.reserved_bytes - fragmentation.allocated_bytes),
                ..GpuOom::default()
            };
            let capacity = fragmentation.reserved_bytes + Bytes(refused.address);
            let location = self.origins[refused.origin].location.clone();
            explain_refusal(Clue { location, phase, ..Clue::refusal(refused.size, capacity, gpu) })
        });
        let assumptions = [
            (allocations == 0).then_some(
                "It has no history, so this is the moment at which it was taken. For the peak, call \
                 torch.cuda.memory._record_memory_history() first.",
            ),
            (allocations > 0 && !has_stacks).then_some("It was recorded without Python's stacks."),
        ];
        let kinds = there.iter().map(|life| (self.kind(life, has_stacks), life.block));
        Report {
            gpu: GpuPeaks {
                peak_allocated_bytes: Some(top.map_or(Bytes(0), |top| top.total)),
                peak_reserved_bytes: Some(device.peak_reserved()),
            },
            allocations: by_line(kinds, &self.origins),
            snapshot: Some(SnapshotPeak {
                device: index,
                allocations,
                phase,
                survived_refusals: count(&device.events, Action::Refuse)
                    - usize::from(death.is_some()),
                expandable_segments: self.expandable,
                fragmentation,
            }),
            assumptions: assumptions.into_iter().flatten().map(String::from).collect(),
            ..report
        }
    }

    fn kind(&self, life: &Life, has_stacks: bool) -> &'static str {
        let origin = &self.origins[life.block.origin];
        match (origin.kind, origin.phase) {
            _ if life.block.origin == NO_STACK && !has_stacks => "unknown",
            _ if life.block.origin == NO_STACK && life.born.is_none() => "earlier",
            ("activations", Some(Phase::Loading)) => "weights",
            ("update", _) if life.freed.is_none() => "optimizer",
            (kind, _) => kind,
        }
    }
}

fn fragmentation(there: &[&Life], segments: &BTreeMap<u64, u64>) -> Fragmentation {
    let blocks: BTreeMap<_, _> =
        there.iter().map(|life| (life.block.address, life.block.size)).collect();
    let mut found = Fragmentation {
        allocated_bytes: there.iter().map(|life| life.block.size).sum(),
        reserved_bytes: replay::size(segments),
        ..Fragmentation::default()
    };
    let mut blocks = blocks.into_iter().peekable();
    for (&start, &end) in segments {
        let (mut free_from, mut free) = (start, Bytes(0));
        let inside = std::iter::from_fn(|| blocks.next_if(|&(address, _)| address < end));
        for (address, size) in inside.chain([(end, Bytes(0))]) {
            let piece = Bytes(address.saturating_sub(free_from));
            found.largest_free_piece_bytes = found.largest_free_piece_bytes.max(piece);
            (free_from, free) = (address.saturating_add(size.0), free + piece);
        }
        if free.0 < end - start {
            found.stranded_bytes = found.stranded_bytes + free;
        }
    }
    found
}
