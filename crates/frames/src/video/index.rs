//! A video's index: its frames in display order, and the packets that each one needs.

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use super::ffmpeg::Parameters;
use super::scan::{Access, Scanned, scan};
use super::{Fault, VideoError, files};
use crate::pixels::Size;

/// A packet whose frame is decoded, and is not shown.
const HIDDEN: u32 = u32::MAX;
/// A packet that is not shown, and may give no frame at all.
const SILENT: u32 = u32::MAX - 1;
/// What FFmpeg holds for a stream's parameters, and the path.
const OVERHEAD_BYTES: usize = 1024;
/// A decoder's tables and a converter's rows.
const DECODER_BASE_BYTES: usize = 2 << 20;
/// The most frames that a decoder holds: references, frames held back, and its working copies.
const DECODER_FRAMES: usize = 20;
const WORKING_FRAMES: usize = 4;

#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    pub position: u64,
    pub size: u32,
    frame: u32,
}

impl Entry {
    pub fn frame(&self) -> Option<usize> {
        (self.frame < SILENT).then_some(self.frame as usize)
    }

    /// Whether a decoder must give its frame, when it is sure of the frames from `first` on.
    pub fn is_owed(&self, first: usize) -> bool {
        self.frame != SILENT && self.frame as usize >= first
    }
}

/// A keyframe's packet, and the first frame that can be decoded from it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Group {
    pub packet: u32,
    pub frame: u32,
}

#[derive(Debug)]
pub(super) struct Tables {
    /// In the order of decoding.
    pub packets: Vec<Entry>,
    /// For each frame.
    pub packet_of: Vec<u32>,
    times: Vec<i64>,
    pub groups: Vec<Group>,
    /// Frames before this one precede the first keyframe, and may need what was cut away.
    pub first_sure: usize,
}

impl Tables {
    fn new(scanned: &[Scanned]) -> Option<Self> {
        u32::try_from(scanned.len()).ok().filter(|&count| count < SILENT)?;
        let first_key = scanned.iter().position(|packet| packet.is_key).unwrap_or(0);
        let is_shown = |&n: &usize| !scanned[n].is_hidden && !scanned[n].is_silent;
        let mut packet_of: Vec<_> =
            (first_key..scanned.len()).filter(is_shown).map(|n| n as u32).collect();
        packet_of.sort_by_key(|&n| scanned[n as usize].time);
        let times: Vec<_> = packet_of.iter().map(|&n| scanned[n as usize].time).collect();
        let entry = |packet: &Scanned| Entry {
            position: packet.position,
            size: packet.size,
            frame: SILENT,
        };
        let mut packets: Vec<_> = scanned.iter().map(entry).collect();
        for (frame, &n) in packet_of.iter().enumerate() {
            packets[n as usize].frame = frame as u32;
        }

        // In an open group, frames that follow a keyframe in the file and precede it on the screen
        // need the group before.
        let mut keys: Vec<Group> = Vec::new();
        let mut key_time = 0;
        for (n, packet) in scanned.iter().enumerate().skip(first_key) {
            if n == first_key || packet.is_key && !packet.is_silent {
                keys.push(Group { packet: n as u32, frame: SILENT });
                key_time = packet.time;
            }
            let leads = packet.time < key_time;
            let owner = (keys.len() - 1).saturating_sub(leads.into());
            keys[owner].frame = keys[owner].frame.min(packets[n].frame);
            if packet.is_hidden && !leads {
                packets[n].frame = HIDDEN;
            }
        }
        let mut groups: Vec<Group> = Vec::new();
        for key in keys.into_iter().filter(|key| key.frame != SILENT) {
            if groups.last().is_none_or(|last| last.frame < key.frame) {
                groups.push(key);
            }
        }
        let first = groups.first_mut()?;
        first.frame = 0;
        let first_sure = times.partition_point(|&time| time < scanned[first.packet as usize].time);
        groups.shrink_to_fit();
        packet_of.shrink_to_fit();
        Some(Self { packets, packet_of, times, groups, first_sure })
    }

    pub fn group_of(&self, frame: usize) -> usize {
        self.groups.partition_point(|group| group.frame as usize <= frame) - 1
    }

    /// The packet at which decoding starts for this frame.
    pub fn key_of(&self, frame: usize) -> usize {
        self.groups[self.group_of(frame)].packet as usize
    }
}

/// The index of a video file. It holds no descriptor.
pub struct Video {
    /// No other index in this process has it.
    pub(super) id: u64,
    path: PathBuf,
    pub(super) length: u64,
    pub(super) modified: SystemTime,
    pub(super) parameters: Parameters,
    pub(super) access: Access,
    pub(super) tables: Tables,
    time_base: [i32; 2],
    end: i64,
    longest_group: usize,
}

impl Video {
    pub fn open(path: &Path) -> Result<Self, VideoError> {
        Self::index(path).map_err(|fault| fault.at(path, None))
    }

    fn index(path: &Path) -> Result<Self, Fault> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        files::inspect(path)?;
        let file = Arc::new(File::open(path)?);
        let metadata = file.metadata()?;
        let scan = scan(&file, metadata.len())?;
        let lacks = |what: &str| Fault::NotVideo(format!("it has no {what}"));
        let tables = Tables::new(&scan.packets).ok_or_else(|| lacks("frames"))?;
        if scan.parameters.size.pixels() == 0 {
            return Err(lacks("frame size"));
        }
        let last = tables.times[tables.times.len() - 1];
        let step = tables.times.iter().nth_back(1).map_or(1, |&before| last.saturating_sub(before));
        let starts = || tables.groups.iter().map(|group| group.packet as usize);
        let ends = starts().skip(1).chain([tables.packets.len()]);
        Ok(Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            path: path.into(),
            length: metadata.len(),
            modified: metadata.modified()?,
            parameters: scan.parameters,
            access: scan.access,
            time_base: scan.time_base,
            end: scan.end.unwrap_or(last.saturating_add(step.max(1))),
            longest_group: starts().zip(ends).map(|(start, end)| end - start).max().unwrap_or(1),
            tables,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// At least 1.
    pub fn frames(&self) -> usize {
        self.tables.times.len()
    }

    /// As the container gives it, after rotation.
    pub fn size(&self) -> Size {
        self.parameters.size.turned(self.parameters.turns)
    }

    fn seconds(&self, ticks: i64) -> f64 {
        ticks as f64 * f64::from(self.time_base[0]) / f64::from(self.time_base[1])
    }

    /// When a frame starts to play, in seconds.
    pub fn time(&self, frame: usize) -> f64 {
        self.seconds(self.tables.times[frame])
    }

    /// When the last frame stops playing.
    pub fn end(&self) -> f64 {
        self.seconds(self.end)
    }

    /// The last frame that has started by then, or else the first.
    pub fn playing_at(&self, seconds: f64) -> usize {
        self.tables.times.partition_point(|&time| self.seconds(time) <= seconds).saturating_sub(1)
    }

    /// The frame that starts nearest to a time. Of two, the earlier.
    pub fn nearest(&self, seconds: f64) -> usize {
        let before = self.playing_at(seconds);
        let after = (before + 1).min(self.frames() - 1);
        if self.time(after) - seconds < seconds - self.time(before) { after } else { before }
    }

    /// The frames that are decoded from the same keyframe as this one.
    pub fn group(&self, frame: usize) -> Range<usize> {
        let (groups, n) = (&self.tables.groups, self.tables.group_of(frame));
        groups[n].frame as usize
            ..groups.get(n + 1).map_or(self.frames(), |next| next.frame as usize)
    }

    /// The memory that this index holds.
    pub fn bytes(&self) -> usize {
        let Tables { packets, packet_of, times, groups, .. } = &self.tables;
        size_of_val(&packets[..])
            + size_of_val(&packet_of[..])
            + size_of_val(&times[..])
            + size_of_val(&groups[..])
            + OVERHEAD_BYTES
    }

    /// About the most memory that one decoder and one converter take for this video.
    pub fn decoder_bytes(&self) -> usize {
        // A frame in 4:2:0, with its borders and motion vectors, is about two bytes a pixel.
        let frames = (self.longest_group + WORKING_FRAMES).min(DECODER_FRAMES);
        DECODER_BASE_BYTES + frames * 2 * self.size().pixels()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn scanned(&(time, is_key, is_hidden): &(i64, bool, bool)) -> Scanned {
        Scanned { time, is_key, is_hidden, ..Scanned::default() }
    }

    #[test]
    fn frames_that_lead_a_keyframe_are_decoded_from_the_one_before() {
        let packets = [0, 2, 1, 5, 3, 4, 6].map(|time| scanned(&(time, time % 5 == 0, false)));
        let tables = Tables::new(&packets).unwrap();
        assert_eq!(tables.packet_of, [0, 2, 1, 4, 5, 3, 6]);
        assert_eq!([0, 3, 4, 5, 6].map(|frame| tables.key_of(frame)), [0, 0, 0, 3, 3]);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_packets_give_frames_in_order_each_in_a_group(
            packets in prop::collection::vec((-5..20i64, any::<bool>(), any::<bool>()), 0..24),
        ) {
            let packets: Vec<_> = packets.iter().map(scanned).collect();
            let Some(tables) = Tables::new(&packets) else { return Ok(()) };
            prop_assert!(tables.times.is_sorted());
            for (frame, &packet) in tables.packet_of.iter().enumerate() {
                prop_assert_eq!(tables.packets[packet as usize].frame(), Some(frame));
                prop_assert!(!packets[packet as usize].is_hidden);
                prop_assert!(tables.groups[tables.group_of(frame)].frame as usize <= frame);
            }
        }
    }
}
