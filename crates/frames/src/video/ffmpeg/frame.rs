//! `AVFrame`: a decoded picture.

use std::ffi::{CStr, c_int};
use std::slice;

use super::api::{Api, NO_TIME, Owned, Pointer, api, get, text};
use crate::pixels::{Encoding, Layout, PLANES, Picture, Plane, Size};
use crate::video::Fault;

const DATA: usize = 0;
const STRIDES: usize = 64;
/// The width, and then the height.
const SIZE: usize = 104;
const FORMAT: usize = 116;
const PTS: usize = 136;

const CORRUPT: c_int = 1;
const FULL_RANGE: c_int = 2;
const PALETTE_BYTES: usize = 1024;

/// The fields that moved in FFmpeg 7 and 8.
struct Offsets {
    flags: usize,
    /// The range, primaries, transfer, matrix and chroma location.
    colour: usize,
    best_time: usize,
    errors: usize,
}

fn offsets(api: &Api) -> Offsets {
    match api.major {
        60 => Offsets { flags: 316, colour: 320, best_time: 344, errors: 376 },
        61 => Offsets { flags: 292, colour: 296, best_time: 320, errors: 344 },
        _ => Offsets { flags: 276, colour: 280, best_time: 304, errors: 320 },
    }
}

pub struct Frame {
    api: &'static Api,
    frame: Owned,
}

impl Frame {
    pub fn new() -> Result<Self, Fault> {
        let api = api()?;
        // SAFETY: a new frame, with its own free function.
        Ok(Self { api, frame: unsafe { Owned::new((api.av_frame_alloc)(), api.av_frame_free) }? })
    }

    pub(super) fn pointer(&self) -> Pointer {
        self.frame.pointer()
    }

    /// Gives its pixels back to the decoder.
    pub fn clear(&mut self) {
        // SAFETY: the frame is live and ours.
        unsafe { (self.api.av_frame_unref)(self.pointer()) }
    }

    /// The label of the packet that it came from.
    pub fn label(&self) -> Option<usize> {
        // SAFETY: the frame is live, and this is its field.
        unsafe { get::<i64>(self.pointer(), PTS) }.try_into().ok()
    }

    /// The decoder made up some of its pixels.
    pub fn is_concealed(&self) -> bool {
        let (frame, at) = (self.pointer(), offsets(self.api));
        // SAFETY: the frame is live, and these are its fields.
        unsafe {
            get::<c_int>(frame, at.flags) & CORRUPT != 0 || get::<c_int>(frame, at.errors) != 0
        }
    }

    pub fn picture(&self, turns: u8, is_still: bool) -> Result<Picture<'_>, Fault> {
        let (api, frame) = (self.api, self.pointer());
        // SAFETY: the frame is live, and these are its fields. It owns each plane that its format
        // has, with `rows` rows that lie `stride` bytes apart.
        unsafe {
            let [width, height]: [c_int; 2] = get(frame, SIZE);
            let format = get(frame, FORMAT);
            let [range, _, _, matrix]: [c_int; 4] = get(frame, offsets(api).colour);
            let unusable = || Fault::NoConversion(format_name(format));

            let (mut row_bytes, mut rows) = ([0; PLANES], [0; PLANES]);
            let name = (api.av_get_pix_fmt_name)(format);
            // With rows of one byte, a plane's size is its number of rows.
            if name.is_null()
                || width.min(height) < 1
                || (api.av_image_fill_linesizes)(&mut row_bytes, format, width) < 0
                || (api.av_image_fill_plane_sizes)(&mut rows, format, height, &[1; PLANES]) < 0
            {
                return Err(unusable());
            }
            let name = CStr::from_ptr(name).to_str().unwrap_or_default();
            let mut strides: [c_int; PLANES] = get(frame, STRIDES);
            if name == "pal8" {
                (row_bytes[1], rows[1], strides[1]) = (PALETTE_BYTES as _, 1, PALETTE_BYTES as _);
            }

            let data: [*const u8; PLANES] = get(frame, DATA);
            let mut planes = [Plane::default(); PLANES];
            for n in (0..PLANES).filter(|&n| rows[n] > 0) {
                if data[n].is_null() || strides[n] < row_bytes[n] {
                    return Err(unusable());
                }
                let stride = strides[n] as usize;
                let length = (rows[n] - 1) * stride + row_bytes[n] as usize;
                planes[n] = Plane { bytes: slice::from_raw_parts(data[n], length), stride };
            }
            let layout = Layout {
                stored: Size { height: height as usize, width: width as usize },
                format,
                encoding: encoding(name, height, is_still),
                matrix: matrix as u8,
                is_full_range: range == FULL_RANGE
                    || ["yuvj", "gray", "ya"].iter().any(|kind| name.starts_with(kind)),
                turns,
                row_bytes: row_bytes.map(|bytes| bytes as u32),
                rows: rows.map(|rows| rows as u32),
            };
            Ok(Picture { layout, planes })
        }
    }
}

fn encoding(format: &str, height: c_int, is_still: bool) -> Encoding {
    match format {
        "rgb24" => Encoding::Rgb,
        "gray10le" | "gray12le" | "gray14le" | "gray16le" => Encoding::Depth { is_big: false },
        "gray16be" => Encoding::Depth { is_big: true },
        _ if is_still => Encoding::Still,
        // swscale, and so torchcodec, interpolates the chroma of an odd number of rows.
        "yuv420p" | "yuvj420p" if height % 2 == 0 => Encoding::Yuv420,
        _ => Encoding::Other,
    }
}

pub fn format_name(format: c_int) -> String {
    // SAFETY: it takes any number, and gives null or a static string.
    api().map(|api| unsafe { text((api.av_get_pix_fmt_name)(format)) }).unwrap_or_default()
}

pub(super) fn is_as_known(api: &Api) -> bool {
    let at = offsets(api);
    // SAFETY: a new frame, which is larger than these offsets in every release.
    unsafe {
        Owned::new((api.av_frame_alloc)(), api.av_frame_free).is_ok_and(|frame| {
            get::<c_int>(frame.pointer(), FORMAT) == -1
                && get::<i64>(frame.pointer(), PTS) == NO_TIME
                && get::<[c_int; 5]>(frame.pointer(), at.colour) == [0, 2, 2, 2, 0]
                && get::<i64>(frame.pointer(), at.best_time) == NO_TIME
        })
    }
}
