//! Undoes a device's history from its last event, since a history's start is often lost.

use std::collections::{BTreeMap, HashMap};

use super::origins::{NO_STACK, Origin};
use super::{Action, Block, Device};
use crate::Bytes;
use crate::record::Allocation;

const MOST_LINES: usize = 8;

/// A block, with the events that began and ended it.
pub(super) struct Life {
    pub block: Block,
    /// `None` if that was before the history, or it is still there.
    pub born: Option<usize>,
    pub freed: Option<usize>,
    /// All that was allocated once it had been.
    pub total: Bytes,
}

impl Life {
    /// Whether it was there just after an event. `None` is the start of the history.
    pub fn is_there(&self, after: Option<usize>) -> bool {
        self.born <= after && self.freed.is_none_or(|freed| Some(freed) > after)
    }
}

impl Device {
    pub fn lives(&self) -> Vec<Life> {
        let mut open: HashMap<_, _> =
            self.blocks.iter().map(|&block| (block.address, (block, None))).collect();
        let mut total: Bytes = self.blocks.iter().map(|block| block.size).sum();
        let mut lives = Vec::new();
        // By a setting, a free has the stack of the allocation or its own.
        let mut frees_show_origins = true;
        for (number, event) in self.events.iter().enumerate().rev() {
            let block = event.block;
            if event.action == Action::Free {
                open.insert(block.address, (block, Some(number)));
                total = total + block.size;
            } else if event.action == Action::Alloc
                && let Some((later, freed)) = open.remove(&block.address)
            {
                frees_show_origins &= freed.is_none() || later.origin == block.origin;
                lives.push(Life { block, born: Some(number), freed, total });
                total = total - later.size;
            }
        }
        let mut earlier: Vec<_> = open.into_values().collect();
        earlier.sort_unstable_by_key(|(block, _)| block.address);
        lives.extend(earlier.into_iter().map(|(block, freed)| {
            let is_known = freed.is_none() || frees_show_origins;
            let origin = if is_known { block.origin } else { NO_STACK };
            Life { block: Block { origin, ..block }, born: None, freed, total }
        }));
        lives
    }

    pub fn reserved(&self) -> Bytes {
        size(&self.segments)
    }

    pub fn peak_reserved(&self) -> Bytes {
        let earlier = self.events.iter().rev().scan(self.reserved(), |reserved, event| {
            match event.action {
                Action::Reserve | Action::Map => *reserved = *reserved - event.block.size,
                Action::Release => *reserved = *reserved + event.block.size,
                _ => {}
            }
            Some(*reserved)
        });
        earlier.fold(self.reserved(), Bytes::max)
    }

    /// The segments' ends by their starts, just after an event.
    pub fn segments_after(&self, event: Option<usize>) -> BTreeMap<u64, u64> {
        let mut segments = self.segments.clone();
        for event in self.events[event.map_or(0, |number| number + 1)..].iter().rev() {
            let (start, end) = (event.block.address, event.block.address + event.block.size.0);
            match event.action {
                Action::Release => drop(segments.insert(start, end)),
                // Pages may have been mapped in other runs than they were unmapped in.
                Action::Reserve | Action::Map => {
                    while let Some((&from, &to)) =
                        segments.range(..end).next_back().filter(|(_, to)| **to > start)
                    {
                        segments.remove(&from);
                        let rest = [(from, start), (end, to)];
                        segments.extend(rest.into_iter().filter(|(from, to)| from < to));
                    }
                }
                _ => {}
            }
        }
        segments
    }
}

pub(super) fn size(segments: &BTreeMap<u64, u64>) -> Bytes {
    segments.iter().map(|(start, end)| Bytes(end - start)).sum()
}

/// The kinds and lines that hold the most, of blocks given with their kinds.
pub(super) fn by_line<'a>(
    blocks: impl Iterator<Item = (&'a str, Block)>,
    origins: &[Origin],
) -> Vec<Allocation> {
    let mut lines: BTreeMap<_, Allocation> = BTreeMap::new();
    for (kind, block) in blocks {
        let location = &origins[block.origin].location;
        let key = (kind, location.as_ref().map(|at| (&at.file, at.line)));
        let line = lines.entry(key).or_insert_with(|| Allocation {
            kind: kind.into(),
            location: location.clone(),
            ..Allocation::default()
        });
        (line.bytes, line.tensors) = (line.bytes + block.size, line.tensors + 1);
    }
    let mut lines: Vec<_> = lines.into_values().collect();
    lines.sort_by_key(|line| std::cmp::Reverse(line.bytes));
    lines.truncate(MOST_LINES);
    lines
}
