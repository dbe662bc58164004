//! PyTorch's memory snapshots: the allocator's state, and the history that led to it.
//!
//! The layout is that given under `torch.cuda.memory._snapshot`.

mod moments;
mod origins;
mod replay;
mod summary;

use std::collections::BTreeMap;

pub use moments::Moments;
pub use summary::{Fragmentation, SnapshotPeak};

use crate::pickle::{Pickle, Value};
use crate::{Bytes, InputError};
use origins::{Origin, Origins};

/// More than any machine has.
const MOST_DEVICES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Alloc,
    Free,
    /// A segment was taken from the driver, or pages were mapped into an expandable one.
    Reserve,
    Map,
    Release,
    /// The event's address is what the driver had free.
    Refuse,
}

#[derive(Clone, Copy, Debug)]
struct Event {
    action: Action,
    block: Block,
    microseconds: u64,
}

#[derive(Clone, Copy, Debug)]
struct Block {
    address: u64,
    /// As requested, before the allocator rounded it.
    size: Bytes,
    /// An index into the snapshot's origins.
    origin: usize,
}

#[derive(Debug, Default)]
struct Device {
    /// The segments' ends by their starts, and the live blocks, as the snapshot was taken.
    segments: BTreeMap<u64, u64>,
    blocks: Vec<Block>,
    events: Vec<Event>,
}

#[derive(Debug)]
pub struct Snapshot {
    devices: BTreeMap<u32, Device>,
    origins: Vec<Origin>,
    expandable: bool,
}

impl Snapshot {
    pub fn read(bytes: &[u8]) -> Result<Self, InputError> {
        Self::of(&Pickle::read(bytes)?)
    }

    fn of(pickle: &Pickle<'_>) -> Result<Self, InputError> {
        let root = pickle.root();
        // `torch.cuda.memory_snapshot()` gives the segments alone.
        let is_bare = || root.items().next().is_some_and(|first| first.get("blocks").is_some());
        let segments = root.get("segments").or(is_bare().then_some(root));
        let segments = segments.ok_or(InputError::OtherPickle)?;
        let mut reader = Reader { origins: Origins::new(pickle.size()), left: pickle.size() };
        let mut devices: BTreeMap<u32, Device> = BTreeMap::new();
        for segment in segments.items() {
            let index = segment.number_at("device").unwrap_or(0).min(MOST_DEVICES as u64);
            reader.segment(segment, devices.entry(index as u32).or_default())?;
        }
        for (index, trace) in root.items_at("device_traces").take(MOST_DEVICES).enumerate() {
            for entry in trace.items() {
                if let Some(event) = reader.event(entry)? {
                    devices.entry(index as u32).or_default().events.push(event);
                }
            }
        }
        let expandable = segments.items().any(|each| each.number_at("is_expandable") == Some(1));
        Ok(Self { devices, origins: reader.origins.into_list(), expandable })
    }
}

struct Reader {
    origins: Origins,
    /// Each block and event is a value of its own, so more of them than that is no real snapshot.
    left: usize,
}

impl Reader {
    fn count(&mut self) -> Result<(), InputError> {
        self.left = self.left.checked_sub(1).ok_or(InputError::OtherPickle)?;
        Ok(())
    }

    fn segment(&mut self, segment: Value<'_>, device: &mut Device) -> Result<(), InputError> {
        let figures = segment.number_at("address").zip(segment.number_at("total_size"));
        let (start, size) = figures.ok_or(InputError::OtherPickle)?;
        device.segments.insert(start, start + size);
        let mut address = start;
        for block in segment.items_at("blocks") {
            self.count()?;
            let size = block.number_at("size").ok_or(InputError::OtherPickle)?;
            if block.bytes_at("state") == b"active_allocated" {
                // Before torch 2.1 these were in a list of the block's past uses.
                let made = block.items_at("history").next().unwrap_or(block);
                let requested = made.number_at("requested_size").or(made.number_at("real_size"));
                let origin = self.origins.of(made.get("frames"));
                device.blocks.push(Block {
                    address,
                    size: Bytes(requested.unwrap_or(size)),
                    origin,
                });
            }
            address = address.saturating_add(size);
        }
        Ok(())
    }

    fn event(&mut self, entry: Value<'_>) -> Result<Option<Event>, InputError> {
        self.count()?;
        let action = match entry.bytes_at("action") {
            b"alloc" => Action::Alloc,
            b"free_requested" => Action::Free,
            b"segment_alloc" => Action::Reserve,
            b"segment_map" => Action::Map,
            b"segment_free" | b"segment_unmap" => Action::Release,
            b"oom" => Action::Refuse,
            _ => return Ok(None),
        };
        let address =
            entry.number_at(if action == Action::Refuse { "device_free" } else { "addr" });
        let (address, size) =
            address.zip(entry.number_at("size")).ok_or(InputError::OtherPickle)?;
        let block =
            Block { address, size: Bytes(size), origin: self.origins.of(entry.get("frames")) };
        Ok(Some(Event { action, block, microseconds: entry.number_at("time_us").unwrap_or(0) }))
    }
}
