//! One pass of a codec over consecutive packets, from a keyframe.
//!
//! A frame is let out only when every packet before its own has given a sound frame. A B-frame
//! leaves the codec before the frames that it is built on, and so before their damage is known.

use std::collections::VecDeque;
use std::mem;

use super::ffmpeg::{Codec, Frame, Packet, Received};
use super::scan::Access;
use super::{Fault, Video};

/// No codec holds back more frames than this.
const MOST_HELD: usize = 32;

/// The frame that is wanted now, and the one that is expected to be wanted next.
#[derive(Clone, Copy)]
pub(super) struct Aim {
    pub target: usize,
    pub then: Option<usize>,
}

#[derive(Default)]
pub(super) struct Run {
    /// The video's identity, while the run can be trusted.
    video: Option<u64>,
    /// The first frame that its keyframe can give, and the first that it must.
    first: usize,
    first_owed: usize,
    next_packet: usize,
    is_draining: bool,
    /// The codec holds settings that another run must not inherit.
    pub has_changed_codec: bool,
    /// Packets that were sent, and whose frames have not come yet. Ascending.
    owed: Vec<usize>,
    has_received: bool,
    last_shown: Option<usize>,
    /// Frames by number, ascending.
    ready: VecDeque<(usize, Frame)>,
    spare: Vec<Frame>,
}

impl Run {
    /// The codec must be new or flushed.
    pub fn start(&mut self, video: &Video, group: usize) {
        self.stop();
        let group = video.tables.groups[group];
        self.video = Some(video.id);
        self.has_changed_codec =
            matches!(video.access, Access::Demuxed { changes_codec: true, .. });
        self.first = group.frame as usize;
        self.first_owed = self.first.max(video.tables.first_sure);
        self.next_packet = group.packet as usize;
    }

    pub fn stop(&mut self) {
        while !self.ready.is_empty() {
            self.pop();
        }
        self.owed.clear();
        (self.video, self.last_shown) = (None, None);
        (self.is_draining, self.has_received) = (false, false);
    }

    /// Whether going on is the shortest way to this frame.
    pub fn reaches(&self, video: &Video, frame: usize) -> bool {
        self.video == Some(video.id)
            && (self.ready.iter().any(|(number, _)| *number == frame)
                || !self.is_draining
                    && self.last_shown.is_some_and(|last| last < frame)
                    && video.tables.key_of(frame) <= self.next_packet)
    }

    /// The earliest frame, once it is known to be sound.
    pub fn front(&self, video: &Video) -> Option<(usize, &Frame)> {
        let (number, frame) = self.ready.front()?;
        let packet = video.tables.packet_of[*number] as usize;
        self.owed.first().is_none_or(|&owed| owed > packet).then_some((*number, frame))
    }

    pub fn pop(&mut self) {
        if let Some((_, mut frame)) = self.ready.pop_front() {
            frame.clear();
            self.spare.push(frame);
        }
    }

    /// Takes one frame from the codec, or gives it one packet.
    pub fn advance<'a>(
        &mut self,
        video: &Video,
        codec: &mut Codec,
        Aim { target, then }: Aim,
        fetch: impl FnOnce(usize) -> Result<&'a Packet, Fault>,
    ) -> Result<(), Fault> {
        let tables = &video.tables;
        let mut frame = self.spare.pop().map_or_else(Frame::new, Ok)?;
        match codec.receive(&mut frame)? {
            Received::Frame => return self.accept(video, frame),
            Received::NeedsPacket if !self.is_draining => self.spare.push(frame),
            _ => return Err(self.missing(video, target)),
        }
        if self.ready.len().max(self.owed.len()) > MOST_HELD {
            if self.has_received {
                return Err(self.missing(video, target));
            }
            self.owed.remove(0);
        }
        // Draining is cheaper than decoding on until the codec lets go, but it ends the run.
        let has_enough = self.next_packet > tables.packet_of[target] as usize
            && then.is_none_or(|then| tables.key_of(then) > self.next_packet);
        if has_enough || self.next_packet == tables.packets.len() {
            self.is_draining = true;
            return codec.send(None);
        }
        let number = self.next_packet;
        self.next_packet += 1;
        let (entry, packet) = (tables.packets[number], fetch(number)?);
        let is_passed = |frame| frame != target && frame < then.unwrap_or(target);
        if let Some(units) = &video.parameters.units {
            if entry.frame().is_none_or(is_passed) && units.is_disposable(packet.bytes()) {
                return Ok(());
            }
            self.has_changed_codec |= units.changes_codec(packet.bytes());
        }
        if video.parameters.may_reorder && entry.is_owed(self.first_owed) {
            self.owed.push(number);
        }
        codec.send(Some(packet))
    }

    fn accept(&mut self, video: &Video, mut frame: Frame) -> Result<(), Fault> {
        let packets = &video.tables.packets;
        let packet = frame.label().filter(|&packet| packet < packets.len());
        let packet = packet.ok_or_else(|| Fault::Corrupt("a frame came from no packet".into()))?;
        let shown = packets[packet].frame().filter(|&number| number >= self.first);
        if frame.is_concealed() && (shown.is_some() || packets[packet].is_owed(self.first)) {
            return Err(Fault::damaged(shown, "damaged"));
        }
        self.owed.retain(|&owed| owed != packet);
        // A stream that refreshes by stripes gives nothing until the picture is whole.
        if !mem::replace(&mut self.has_received, true) {
            self.owed.retain(|&owed| owed > packet || packets[owed].frame() > shown);
        }
        let Some(number) = shown else {
            frame.clear();
            self.spare.push(frame);
            return Ok(());
        };
        if self.last_shown.replace(number).is_some_and(|last| last >= number) {
            return Err(Fault::damaged(shown, "timed out of order"));
        }
        self.ready.push_back((number, frame));
        Ok(())
    }

    pub fn missing(&self, video: &Video, target: usize) -> Fault {
        let owed = self.owed.first().and_then(|&packet| video.tables.packets[packet].frame());
        Fault::damaged(owed.or(Some(target)), "missing")
    }
}
