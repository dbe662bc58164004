//! Decides which decoded frames of one camera to keep, knowing when each is next needed.
//!
//! Within the order being served, the frame needed last goes first. Past its end, a short group of
//! frames is kept whole or not at all: one missing frame has the keyframe decoded again, and that is
//! nearly the whole cost of the group.

mod order;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

pub use order::{Order, Row, Turn, shifted};

/// A longer group is rarely kept whole, and its frames are worth keeping one by one.
const LONGEST_SHORT_GROUP: usize = 4;

/// The order being served, and the one after it if that is known.
#[derive(Clone)]
pub struct Horizon {
    pub current: Arc<Order>,
    pub next: Option<Arc<Order>>,
}

impl PartialEq for Horizon {
    fn eq(&self, other: &Self) -> bool {
        let addresses = |of: &Self| (Arc::as_ptr(&of.current), of.next.as_ref().map(Arc::as_ptr));
        addresses(self) == addresses(other)
    }
}

/// The rows that are decoded from one keyframe, and their episode.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub rows: Range<Row>,
    pub episode: Range<Row>,
}

/// The greatest is dropped first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    At(Turn),
    /// In the next order. The figure grows with how long it must be held for nothing.
    Later(i64),
    Unforeseen,
}

struct Entry<Slot> {
    need: Need,
    group: Group,
    /// None while a decoder fills it.
    slot: Option<Arc<Slot>>,
}

/// A slot is room for one frame. The cache never makes one, so it cannot outgrow those it is given.
pub struct Cache<Slot> {
    window: Vec<i64>,
    horizon: Horizon,
    /// No turn before this one is still to be served.
    now: Turn,
    entries: BTreeMap<Row, Entry<Slot>>,
    by_need: BTreeSet<(Need, Row)>,
    free: Vec<Slot>,
}

impl<Slot> Cache<Slot> {
    /// What the cache itself holds for each slot. Its trees may be half empty.
    pub const BYTES_A_SLOT: usize =
        2 * (size_of::<Entry<Slot>>() + size_of::<(Need, Row)>() + 2 * size_of::<Slot>());

    /// `window` has the offsets of the frames that a sample takes.
    pub fn new(window: Vec<i64>, slots: Vec<Slot>) -> Self {
        let horizon = Horizon { current: Arc::new(Order::new(Vec::new())), next: None };
        let (entries, by_need) = Default::default();
        Self { window, horizon, now: 0, entries, by_need, free: slots }
    }

    /// The frame is not dropped while the caller holds it.
    pub fn get(&self, row: Row) -> Option<Arc<Slot>> {
        self.entries.get(&row)?.slot.clone()
    }

    pub fn is_being_filled(&self, row: Row) -> bool {
        self.entries.get(&row).is_some_and(|entry| entry.slot.is_none())
    }

    /// Notes that every turn before `now` has been served.
    pub fn advance(&mut self, horizon: &Horizon, now: Turn) {
        let is_new = *horizon != self.horizon || now < self.now;
        self.now = now;
        let stale: Vec<Row> = if is_new {
            self.horizon = horizon.clone();
            self.entries.keys().copied().collect()
        } else {
            self.by_need.range(..(Need::At(now), 0)).map(|&(_, row)| row).collect()
        };
        stale.into_iter().for_each(|row| self.rank(row));
    }

    /// Gives a slot for each frame of a group that is worth keeping, as it is decoded for `turn`.
    /// Each slot must come back through `fill` or `abandon`.
    pub fn admit(&mut self, group: &Group, turn: Turn) -> Vec<(Row, Slot)> {
        let absent = group.rows.clone().filter(|row| !self.entries.contains_key(row));
        let mut offers: Vec<_> =
            absent.map(|row| (self.need(row, group, Some(turn)), row)).collect();
        offers.sort_unstable();
        let mut admitted = Vec::new();
        for (need, row) in offers {
            let Some(slot) = self.free.pop().or_else(|| self.evict_below(need)) else {
                self.demote(group);
                break;
            };
            self.entries.insert(row, Entry { need, group: group.clone(), slot: None });
            self.by_need.insert((need, row));
            admitted.push((row, slot));
        }
        admitted
    }

    pub fn fill(&mut self, row: Row, slot: Slot) {
        match self.entries.get_mut(&row) {
            Some(entry) => entry.slot = Some(Arc::new(slot)),
            None => self.free.push(slot),
        }
    }

    pub fn abandon(&mut self, row: Row, slot: Slot) {
        self.remove(row);
        self.free.push(slot);
    }

    /// With `serving`, the whole group is on offer, and that turn needs nothing of the cache.
    fn need(&self, row: Row, group: &Group, serving: Option<Turn>) -> Need {
        let Horizon { current, next } = &self.horizon;
        let uses = |row| current.uses(row, &group.episode, &self.window);
        let soonest =
            |row| uses(row).filter(|&turn| turn >= self.now && Some(turn) != serving).min();
        let later = |row| match next {
            Some(next) => next.uses(row, &group.episode, &self.window).min().map(i64::from),
            None => Some(0),
        };
        if let Some(turn) = soonest(row) {
            return Need::At(turn);
        }
        let Some(own) = later(row) else { return Need::Unforeseen };
        if group.rows.len() > LONGEST_SHORT_GROUP {
            return Need::Later(own);
        }
        let (mut first, mut idle_from, mut members) = (own, 0, 0);
        for (member, turn) in group.rows.clone().filter_map(|row| Some((row, later(row)?))) {
            if serving.is_none() && !self.entries.contains_key(&member) {
                return Need::Unforeseen;
            }
            first = first.min(turn);
            idle_from += i64::from(uses(member).max().unwrap_or(0));
            members += 1;
        }
        Need::Later(first - idle_from / members)
    }

    fn rank(&mut self, row: Row) {
        let need = self.need(row, &self.entries[&row].group, None);
        self.set_need(row, need);
    }

    fn set_need(&mut self, row: Row, need: Need) {
        if let Some(entry) = self.entries.get_mut(&row) {
            self.by_need.remove(&(entry.need, row));
            self.by_need.insert((need, row));
            entry.need = need;
        }
    }

    /// Ranks again what was kept for the next order, of a short group that now lacks a frame.
    fn demote(&mut self, group: &Group) {
        if group.rows.len() <= LONGEST_SHORT_GROUP {
            for row in group.rows.clone() {
                if matches!(self.entries.get(&row), Some(Entry { need: Need::Later(_), .. })) {
                    self.rank(row);
                }
            }
        }
    }

    /// Frees the slot of the least needed frame that no thread is using, if it is needed less.
    fn evict_below(&mut self, need: Need) -> Option<Slot> {
        let is_idle = |row: &Row| {
            self.entries[row].slot.as_ref().is_some_and(|slot| Arc::strong_count(slot) == 1)
        };
        let lesser = self.by_need.iter().rev().take_while(|(other, _)| *other > need);
        let row = lesser.map(|&(_, row)| row).find(is_idle)?;
        let entry = self.remove(row)?;
        self.demote(&entry.group);
        Arc::into_inner(entry.slot?)
    }

    fn remove(&mut self, row: Row) -> Option<Entry<Slot>> {
        let entry = self.entries.remove(&row)?;
        self.by_need.remove(&(entry.need, row));
        Some(entry)
    }
}
