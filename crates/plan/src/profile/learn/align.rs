//! Finds the same allocation in steps of different shapes.
//!
//! A label that every step has equally often is an anchor, and its occurrences pair off in order.
//! Any other allocation is known by the last anchor before it, its label and its turn since then.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;

use super::Trace;

/// A group that comes in this many sizes is a loop. Kernels that switch with shape give two.
const COUNTS_OF_A_LOOP: usize = 3;

/// Where in torch it was allocated, and whether it outlives that call.
type Label = (u32, bool);
/// The anchor before, as its label and turn, and the allocation's own label.
type GroupKey = (Option<(Label, usize)>, Label);

pub(super) struct Allocation {
    pub size: u64,
    /// Its group, and which of the group's allocations in this step it is.
    pub group: usize,
    pub turn: usize,
}

pub(super) enum Change {
    Made(usize),
    Freed(usize),
}

pub(super) struct Step {
    pub allocations: Vec<Allocation>,
    pub changes: Vec<Change>,
}

pub(super) struct Group {
    /// How many allocations it has in each step.
    pub counts: Vec<usize>,
    pub is_loop: bool,
}

pub(super) struct Aligned {
    pub steps: Vec<Step>,
    pub groups: Vec<Group>,
}

/// Returns how often `key` had been counted before.
fn count<K: Hash + Eq>(counts: &mut HashMap<K, usize>, key: K) -> usize {
    let count = counts.entry(key).or_default();
    *count += 1;
    *count - 1
}

/// Each allocation's label and size, and the order in which they come and go.
fn read(trace: &Trace) -> (Vec<(Label, u64)>, Vec<Change>) {
    let (mut made, mut changes, mut live) = (Vec::new(), Vec::new(), HashMap::new());
    for event in &trace.events {
        if event.size > 0 {
            live.insert(event.address, (made.len(), event.call));
            changes.push(Change::Made(made.len()));
            made.push(((event.label, true), event.size));
        } else if let Some((number, call)) = live.remove(&event.address) {
            made[number].0.1 = call != event.call;
            changes.push(Change::Freed(number));
        }
    }
    (made, changes)
}

pub(super) fn align(traces: &[&Trace]) -> Aligned {
    let read: Vec<_> = traces.iter().map(|trace| read(trace)).collect();
    let mut totals = vec![HashMap::new(); traces.len()];
    for ((made, _), totals) in read.iter().zip(&mut totals) {
        made.iter().for_each(|&(label, _)| _ = count(totals, label));
    }
    let mut anchors = totals[0].clone();
    anchors.retain(|label, total| totals.iter().all(|other| other.get(label) == Some(total)));

    let mut numbers = HashMap::<GroupKey, usize>::new();
    let mut counts = Vec::<Vec<usize>>::new();
    let steps = read.into_iter().enumerate().map(|(step, (made, changes))| {
        let (mut turns, mut anchor) = (HashMap::new(), None);
        let place = |(label, size)| {
            if anchors.contains_key(&label) {
                anchor = Some((label, count(&mut turns, label)));
            }
            let group = *numbers.entry((anchor, label)).or_insert_with(|| {
                counts.push(vec![0; traces.len()]);
                counts.len() - 1
            });
            counts[group][step] += 1;
            Allocation { size, group, turn: counts[group][step] - 1 }
        };
        Step { allocations: made.into_iter().map(place).collect(), changes }
    });
    let steps = steps.collect();
    let group = |counts: Vec<usize>| {
        let different: BTreeSet<_> = counts.iter().filter(|&&count| count > 0).collect();
        Group { is_loop: different.len() >= COUNTS_OF_A_LOOP, counts }
    };
    Aligned { steps, groups: counts.into_iter().map(group).collect() }
}
