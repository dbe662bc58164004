//! `AVPacket`: the coded bytes of one frame.

use std::ffi::c_int;
use std::{ptr, slice};

use super::api::{Api, NO_TIME, Owned, Pointer, api, get, set};
use crate::video::Fault;

const PTS: usize = 8;
const DTS: usize = 16;
const DATA: usize = 24;
const SIZE: usize = 32;
const STREAM: usize = 36;
const FLAGS: usize = 40;
const DURATION: usize = 64;
const POSITION: usize = 72;

const KEY: c_int = 1;
const CORRUPT: c_int = 2;
const DISCARD: c_int = 4;
/// `AV_PKT_DATA_PALETTE` and `AV_PKT_DATA_NEW_EXTRADATA`.
const LASTING_SIDE_DATA: [c_int; 2] = [0, 1];

/// What a demuxer says of a packet.
pub struct Header {
    pub stream: c_int,
    pub pts: Option<i64>,
    pub dts: Option<i64>,
    pub duration: i64,
    pub position: Option<u64>,
    pub size: u32,
    pub is_key: bool,
    pub is_corrupt: bool,
    /// An edit list leaves it out, but other frames may be built on it.
    pub is_hidden: bool,
    /// It brings settings that the packets after it need too.
    pub changes_codec: bool,
}

pub struct Packet {
    api: &'static Api,
    packet: Owned,
}

impl Packet {
    pub fn new() -> Result<Self, Fault> {
        let api = api()?;
        // SAFETY: a new packet, with its own free function.
        let packet = unsafe { Owned::new((api.av_packet_alloc)(), api.av_packet_free) }?;
        Ok(Self { api, packet })
    }

    pub(super) fn pointer(&self) -> Pointer {
        self.packet.pointer()
    }

    pub fn header(&self) -> Header {
        let packet = self.pointer();
        // SAFETY: the packet is live, and these are its fields.
        unsafe {
            let time = |field| Some(get::<i64>(packet, field)).filter(|&time| time != NO_TIME);
            let has = |&kind| {
                !(self.api.av_packet_get_side_data)(packet, kind, ptr::null_mut()).is_null()
            };
            let flags: c_int = get(packet, FLAGS);
            Header {
                stream: get(packet, STREAM),
                pts: time(PTS),
                dts: time(DTS),
                duration: get(packet, DURATION),
                position: get::<i64>(packet, POSITION).try_into().ok(),
                size: get(packet, SIZE),
                is_key: flags & KEY != 0,
                is_corrupt: flags & CORRUPT != 0,
                is_hidden: flags & DISCARD != 0,
                changes_codec: LASTING_SIDE_DATA.iter().any(has),
            }
        }
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: a packet that is not empty owns `size` bytes at `data`.
        unsafe {
            match get::<u32>(self.pointer(), SIZE) {
                0 => &[],
                size => slice::from_raw_parts(get(self.pointer(), DATA), size as usize),
            }
        }
    }

    /// Makes it a new packet of `size` bytes, for the caller to fill.
    pub fn reset(&mut self, size: usize) -> Result<&mut [u8], Fault> {
        let length = size.try_into().map_err(|_| Fault::NoMemory)?;
        // SAFETY: on success the packet alone owns `size` bytes, which are then initialised.
        unsafe {
            (self.api.av_packet_unref)(self.pointer());
            self.api.check((self.api.av_new_packet)(self.pointer(), length), Fault::Corrupt)?;
            // Without this, the PNG decoder adds each image to the one before.
            set(self.pointer(), FLAGS, KEY);
            let data: *mut u8 = get(self.pointer(), DATA);
            data.write_bytes(0, size);
            Ok(slice::from_raw_parts_mut(data, size))
        }
    }

    /// Replaces its times with a number, which comes back on its frame, hidden or not.
    pub fn label(&mut self, number: usize) {
        // SAFETY: the packet is live and ours, and these are its fields.
        unsafe {
            set(self.pointer(), PTS, number as i64);
            set(self.pointer(), DTS, NO_TIME);
            set::<c_int>(self.pointer(), FLAGS, 0);
        }
    }
}

pub(super) fn is_as_known(api: &Api) -> bool {
    // SAFETY: a new packet, which is larger than these offsets in every release.
    unsafe {
        Owned::new((api.av_packet_alloc)(), api.av_packet_free).is_ok_and(|packet| {
            [(PTS, NO_TIME), (DTS, NO_TIME), (DURATION, 0), (POSITION, -1)]
                .iter()
                .all(|&(field, default)| get::<i64>(packet.pointer(), field) == default)
        })
    }
}
