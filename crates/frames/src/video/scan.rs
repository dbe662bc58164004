//! Lists a file's packets, through FFmpeg's demuxer.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::Fault;
use super::container::{self, Container};
use super::ffmpeg::{Codec, Demuxer, Frame, Packet, Parameters, Received};

/// How far a packet's bytes may lie past its stated position, behind a container's header.
const HEADER_BYTES: usize = 32;

/// A packet, in the order of decoding.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Scanned {
    pub position: u64,
    pub size: u32,
    /// When it is shown, in ticks.
    pub time: i64,
    pub is_key: bool,
    pub is_hidden: bool,
    /// It is known to give no frame.
    pub is_silent: bool,
}

/// How a packet is fetched.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Access {
    /// Its bytes lie together at its position.
    Direct,
    /// Only a demuxer can put it together, or knows the settings that come with it.
    Demuxed { is_mp4: bool, changes_codec: bool },
}

pub(super) struct Scan {
    pub parameters: Parameters,
    pub time_base: [i32; 2],
    pub packets: Vec<Scanned>,
    /// When the last frame stops playing, if the file says.
    pub end: Option<i64>,
    pub access: Access,
}

pub(super) fn scan(file: &Arc<File>, length: u64) -> Result<Scan, Fault> {
    let container = container::check(file, length)?;
    let is_mp4 = matches!(container, Container::Mp4(_));
    let mut has_times = container != Container::Avi;
    let mut demuxer = Demuxer::open(file.clone(), length, is_mp4)?;
    let (parameters, listed) = (demuxer.parameters()?, demuxer.listed());
    if let Container::Mp4(ranges) = container {
        demuxer.skip(ranges);
    }

    let mut packets: Vec<Scanned> = Vec::with_capacity(listed);
    let (mut packet, mut nearby) = (Packet::new()?, Vec::new());
    let (mut is_direct, mut changes_codec) = (true, false);
    let (mut decoding_times, mut next_time, mut last) = (Vec::new(), 0, None);
    while demuxer.next(&mut packet)? {
        let header = packet.header();
        if header.is_corrupt {
            return Err(Fault::Corrupt(format!("packet {} is incomplete", packets.len())));
        }
        let position = match header.position {
            Some(position) if is_direct && !is_mp4 => {
                nearby.resize(packet.bytes().len() + HEADER_BYTES, 0);
                let count = file.read_at(&mut nearby, position)?;
                let found = (0..count.min(HEADER_BYTES))
                    .find(|&offset| nearby[offset..count].starts_with(packet.bytes()));
                found.map(|offset| position + offset as u64)
            }
            position => position,
        };
        is_direct &= position.is_some();
        changes_codec |= header.changes_codec;
        has_times &= header.pts.is_some();
        let decoding_time = header.dts.unwrap_or(next_time);
        next_time = decoding_time.saturating_add(header.duration.max(1));
        if !is_mp4 {
            decoding_times.push(decoding_time);
        }
        let time = header.pts.unwrap_or(decoding_time);
        if !header.is_hidden {
            last = last.max(Some((time, header.duration)));
        }
        packets.push(Scanned {
            position: position.unwrap_or_default(),
            size: header.size,
            time,
            // After a change of settings, decoding can start only where they are given.
            is_key: header.is_key && (header.changes_codec || !changes_codec),
            is_hidden: header.is_hidden,
            is_silent: false,
        });
    }
    if packets.len() < listed {
        let found = packets.len();
        return Err(Fault::Corrupt(format!("only {found} of its {listed} frames can be found")));
    }
    if !has_times && !is_mp4 {
        let order = if parameters.is_delayed {
            display_order(Demuxer::open(file.clone(), length, is_mp4)?, &parameters)?
        } else {
            (0..packets.len()).collect()
        };
        packets.iter_mut().for_each(|packet| packet.is_silent = true);
        for (number, time) in order.into_iter().zip(decoding_times) {
            let packet = packets.get_mut(number).ok_or(Fault::Changed)?;
            (packet.time, packet.is_silent) = (time, false);
        }
        last = None;
    }
    Ok(Scan {
        parameters,
        time_base: demuxer.time_base(),
        packets,
        end: last.filter(|&(_, lasts)| lasts > 0).map(|(time, lasts)| time.saturating_add(lasts)),
        access: match is_direct && !changes_codec {
            true => Access::Direct,
            false => Access::Demuxed { is_mp4, changes_codec },
        },
    })
}

/// With B-frames and no display times, only decoding tells which packet is which frame.
fn display_order(mut demuxer: Demuxer, parameters: &Parameters) -> Result<Vec<usize>, Fault> {
    let mut codec = Codec::for_stream(parameters)?;
    let (mut packet, mut frame) = (Packet::new()?, Frame::new()?);
    let (mut order, mut sent) = (Vec::new(), 0);
    loop {
        match codec.receive(&mut frame)? {
            Received::Frame => order.extend(frame.label()),
            Received::NeedsPacket if demuxer.next(&mut packet)? => {
                packet.label(sent);
                codec.send(Some(&packet))?;
                sent += 1;
            }
            Received::NeedsPacket => codec.send(None)?,
            Received::End => return Ok(order),
        }
    }
}
