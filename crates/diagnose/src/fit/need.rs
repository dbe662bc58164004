//! How much memory a job needs of each device, and which cards have that.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Pass;
use crate::record::{Allocation, DeviceUse, Moment};
use crate::{Bytes, Card};

/// Another card picks other kernels and workspaces, so it must have this much to spare.
const SPARE_SHARE: f64 = 0.02;
const SPARE: Bytes = Bytes::mib(128);
/// The first generation with bfloat16 and flash attention. Older cards need more for the same job.
const AMPERE: u32 = 8;

/// What a real card loses outside PyTorch's allocator. The null GPU sets the same aside.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Overheads {
    pub context: Bytes,
    /// For each of cuBLAS, cuDNN, cuFFT and cuSOLVER that is used.
    pub library: Bytes,
    /// For each NCCL communicator.
    pub communicator: Bytes,
}

impl Overheads {
    /// A context keeps stack space for every thread that the card can run.
    pub fn of(card: &Card) -> Self {
        let base = if card.capability.0 >= 9 { 384 } else { 128 };
        let share =
            |part: f64, most: u64| Bytes::mib(((card.usable_bytes * part).0 >> 20).min(most));
        Self {
            context: share(1.0 / 8.0, base + 3 * u64::from(card.multiprocessors)),
            library: share(1.0 / 128.0, 48),
            communicator: share(1.0 / 24.0, 1024),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Allowance {
    pub context_bytes: Bytes,
    pub libraries_bytes: Bytes,
    pub nccl_bytes: Bytes,
    /// The job's other processes on this card, and what extensions allocated by themselves.
    pub others_bytes: Bytes,
}

impl Allowance {
    pub fn total(&self) -> Bytes {
        self.context_bytes + self.libraries_bytes + self.nccl_bytes + self.others_bytes
    }

    fn on_another_card(&self, from: Overheads, to: Overheads) -> Bytes {
        let context = to.context.of(from.context);
        self.context_bytes * context
            + self.libraries_bytes * to.library.of(from.library)
            + self.nccl_bytes * to.communicator.of(from.communicator)
            + self.others_bytes * context.max(1.0)
    }
}

/// The parts of the peak. They add up to the peak of reserved memory.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Split {
    pub weights_bytes: Bytes,
    pub gradients_bytes: Bytes,
    pub optimizer_state_bytes: Bytes,
    pub optimizer_temporaries_bytes: Bytes,
    pub activations_bytes: Bytes,
    pub slack_bytes: Bytes,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct DeviceNeed {
    pub index: u32,
    pub peak_allocated_bytes: Bytes,
    pub peak_reserved_bytes: Bytes,
    pub needs_at_least_bytes: Bytes,
    pub needs_at_most_bytes: Bytes,
    pub allowance: Allowance,
    pub split: Split,
    pub largest: Vec<Allocation>,
    /// Those of the training passes, the optimizer's update and inference.
    #[serde(skip)]
    pub(super) moments: [Moment; 3],
    #[serde(skip)]
    pub(super) largest_activation: Bytes,
}

impl DeviceNeed {
    /// `device` is the largest user of a card that all processes together filled to `card_peak`.
    fn new(device: &DeviceUse, card_peak: Bytes) -> Self {
        let own = device.reserved + device.context + device.libraries + device.nccl;
        let allowance = Allowance {
            context_bytes: device.context,
            libraries_bytes: device.libraries,
            nccl_bytes: device.nccl,
            others_bytes: card_peak - own,
        };
        let mut moments = [device.passes, device.update, device.inference];
        // The history has requested sizes, and may have missed a slightly higher peak.
        let peak =
            moments.iter_mut().rev().max_by_key(|moment| moment.total()).expect("there are three");
        peak.activations = peak.activations + (device.allocated - peak.total());
        let split = Split {
            weights_bytes: peak.weights + peak.gathered_weights,
            gradients_bytes: peak.gradients + peak.buckets,
            optimizer_state_bytes: peak.optimizer,
            optimizer_temporaries_bytes: peak.update,
            activations_bytes: peak.activations,
            slack_bytes: device.reserved - device.allocated,
        };
        Self {
            index: device.index,
            peak_allocated_bytes: device.allocated,
            peak_reserved_bytes: device.reserved,
            needs_at_least_bytes: device.allocated + allowance.total(),
            needs_at_most_bytes: device.reserved + allowance.total(),
            allowance,
            split,
            largest: device.lines.clone(),
            moments,
            largest_activation: device.largest_activation,
        }
    }
}

/// The fullest first.
pub(super) fn of_each_device(pass: Pass<'_>) -> Vec<DeviceNeed> {
    let mut users: BTreeMap<u32, Vec<&DeviceUse>> = BTreeMap::new();
    for device in pass.devices() {
        users.entry(device.index).or_default().push(device);
    }
    let need = |users: Vec<&DeviceUse>| {
        let largest = users.iter().max_by_key(|device| device.reserved)?;
        Some(DeviceNeed::new(largest, users.iter().map(|device| device.card_peak).max()?))
    };
    let mut needs: Vec<_> = users.into_values().filter_map(need).collect();
    needs.sort_by_key(|device| std::cmp::Reverse(device.needs_at_most_bytes));
    needs
}

/// On such a card the allocator never has to empty its cache, so it does just what it did here.
pub(super) fn cards_that_would_do(
    pass: Pass<'_>,
    tried: &Card,
    devices: &[DeviceNeed],
) -> Vec<String> {
    // An allocator that was squeezed does not show what it takes when it is not.
    let was_squeezed = pass.devices().any(|device| device.retries > 0);
    let would_do = |card: &Card| {
        let needs = devices.iter().map(|device| {
            let outside =
                device.allowance.on_another_card(Overheads::of(tried), Overheads::of(card));
            device.peak_reserved_bytes * (1.0 + SPARE_SHARE) + outside + SPARE
        });
        let floor = if was_squeezed { tried.usable_bytes * 1.25 } else { Bytes(0) };
        needs.max().is_some_and(|needed| needed.max(floor) <= card.usable_bytes)
            && card.capability.0 >= tried.capability.0.min(AMPERE)
            && pass.has_kernels_for(card)
    };
    let mut cards: Vec<_> = Card::all().filter(would_do).collect();
    cards.sort_by_key(|card| card.usable_bytes);
    cards.into_iter().map(|card| card.label).collect()
}
