//! Fetches a video's packets by number.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::ffmpeg::{Demuxer, Packet};
use super::scan::Access;
use super::{Fault, Video};

/// No packet of these codecs starts with zeros, and their decoders miss a packet's zeroed end.
const BLIND_TO_HOLES: [&str; 3] = ["h264", "hevc", "vp9"];
const ZEROS: [u8; 8] = [0; 8];

#[derive(Default)]
pub(super) struct Source {
    packet: Option<Packet>,
    /// For a video whose packets cannot be read directly: its identity, and the next packet.
    demuxer: Option<(u64, usize, Demuxer)>,
}

fn reuse(slot: &mut Option<Packet>) -> Result<&mut Packet, Fault> {
    let packet = slot.take().map_or_else(Packet::new, Ok)?;
    Ok(slot.insert(packet))
}

impl Source {
    pub fn copy(&mut self, bytes: &[u8]) -> Result<&Packet, Fault> {
        let packet = reuse(&mut self.packet)?;
        packet.reset(bytes.len())?.copy_from_slice(bytes);
        Ok(packet)
    }

    /// The packet, labelled with its number.
    pub fn fetch(
        &mut self,
        video: &Video,
        file: &Arc<File>,
        number: usize,
    ) -> Result<&Packet, Fault> {
        let (entry, packet) = (video.tables.packets[number], reuse(&mut self.packet)?);
        let kept = self.demuxer.take().filter(|&(id, next, _)| id == video.id && next <= number);
        match video.access {
            Access::Direct => {
                read(file, packet.reset(entry.size as usize)?, entry.position)?;
                if has_hole(video, file, number, packet.bytes())? {
                    return Err(Fault::damaged(entry.frame(), "partly zeros"));
                }
            }
            Access::Demuxed { is_mp4, .. } => {
                let (_, next, mut demuxer) = match kept {
                    Some(kept) => kept,
                    None => (video.id, 0, Demuxer::open(file.clone(), video.length, is_mp4)?),
                };
                for _ in next..=number {
                    demuxer.next(packet)?;
                }
                if packet.header().size != entry.size {
                    return Err(Fault::Changed);
                }
                self.demuxer = Some((video.id, number + 1, demuxer));
            }
        }
        packet.label(number);
        Ok(packet)
    }
}

fn read(file: &File, into: &mut [u8], position: u64) -> Result<(), Fault> {
    file.read_exact_at(into, position).map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => Fault::Changed,
        _ => error.into(),
    })
}

/// Whether a run of zeros lies in this packet, or starts in it and goes on into the next.
fn has_hole(video: &Video, file: &File, number: usize, bytes: &[u8]) -> Result<bool, Fault> {
    let parameters = &video.parameters;
    let next = video.tables.packets.get(number + 1).filter(|next| {
        bytes.ends_with(&ZEROS)
            && next.size as usize >= ZEROS.len()
            && BLIND_TO_HOLES.contains(&parameters.codec.as_str())
    });
    let mut start = [1; ZEROS.len()];
    if let Some(next) = next {
        read(file, &mut start, next.position)?;
    }
    Ok(start == ZEROS || parameters.units.as_ref().is_some_and(|units| units.has_hole(bytes)))
}
