//! `AVCodecParameters`: what a decoder must know of a stream.

use std::ffi::c_int;
use std::slice;

use super::api::{Api, Owned, Pointer, api, get, text};
use crate::pixels::Size;
use crate::video::Fault;
use crate::video::units::Units;

const CODEC: usize = 4;
const TAG: usize = 8;
const EXTRADATA: usize = 16;
const EXTRADATA_SIZE: usize = 24;
/// `AVCodecDescriptor.props`, and `AV_CODEC_PROP_REORDER` in it.
const PROPERTIES: usize = 24;
const REORDERS: c_int = 8;
const DISPLAY_MATRIX: c_int = 5;
const DISPLAY_MATRIX_BYTES: usize = 36;
/// These decoders keep nothing of one stream, past a flush, that could change the next.
const FORGETFUL: [&str; 4] = ["av1", "h264", "hevc", "vp9"];

/// The fields that moved in FFmpeg 7.
struct Offsets {
    /// The list, and then its length.
    side_data: usize,
    format: usize,
    /// The width, and then the height.
    size: usize,
    /// The range, primaries, transfer, matrix and chroma location.
    colour: usize,
    delay: usize,
}

fn offsets(api: &Api) -> Offsets {
    match api.major {
        60 => Offsets { side_data: 176, format: 28, size: 56, colour: 76, delay: 96 },
        _ => Offsets { side_data: 32, format: 44, size: 72, colour: 100, delay: 120 },
    }
}

pub struct Parameters {
    parameters: Owned,
    pub(super) id: c_int,
    pub codec: String,
    pub size: Size,
    /// Quarter turns, anticlockwise, that put the picture upright.
    pub turns: u8,
    /// The codec can store frames out of their display order.
    pub may_reorder: bool,
    /// This stream is known to.
    pub is_delayed: bool,
    pub(in crate::video) units: Option<Units>,
    /// Streams with equal signatures can share a decoder.
    pub signature: Option<Vec<u8>>,
}

impl Parameters {
    /// # Safety
    /// `source` is a live `AVCodecParameters`.
    pub(super) unsafe fn copy(source: Pointer) -> Result<Self, Fault> {
        let api = api()?;
        let at = offsets(api);
        // SAFETY: these are the fields of the source, and of the descriptor and side data that
        // FFmpeg gives for it. Each pointer is checked, and is read within its stated size.
        unsafe {
            let parameters =
                Owned::new((api.avcodec_parameters_alloc)(), api.avcodec_parameters_free)?;
            api.check((api.avcodec_parameters_copy)(parameters.pointer(), source), Fault::Corrupt)?;
            let id = get(source, CODEC);
            let codec = text((api.avcodec_get_name)(id));
            let descriptor = (api.avcodec_descriptor_get)(id);
            let [width, height] = get::<[c_int; 2]>(source, at.size).map(|n| n.max(0) as usize);

            let (list, length) = (get(source, at.side_data), get(source, at.side_data + 8));
            let matrix = (api.av_packet_side_data_get)(list, length, DISPLAY_MATRIX);
            let has_matrix = !matrix.is_null() && get::<usize>(matrix, 8) >= DISPLAY_MATRIX_BYTES;
            let degrees =
                if has_matrix { (api.av_display_rotation_get)(get(matrix, 0)) } else { 0.0 };

            let extradata: &[u8] = match get::<c_int>(source, EXTRADATA_SIZE) {
                size @ 1.. => slice::from_raw_parts(get(source, EXTRADATA), size as usize),
                _ => &[],
            };
            let signature = FORGETFUL.contains(&codec.as_str()).then(|| {
                let mut bytes = get::<[u8; 20]>(source, at.colour).to_vec();
                bytes.extend(get::<[u8; 8]>(source, at.size));
                bytes.extend([CODEC, TAG].iter().flat_map(|&field| get::<[u8; 4]>(source, field)));
                bytes.extend(extradata);
                bytes
            });
            Ok(Self {
                parameters,
                id,
                units: Units::new(&codec, extradata),
                codec,
                size: Size { height, width },
                turns: ((degrees / 90.0).round() as i32).rem_euclid(4) as u8,
                may_reorder: !descriptor.is_null()
                    && get::<c_int>(descriptor, PROPERTIES) & REORDERS != 0,
                is_delayed: get::<c_int>(source, at.delay) > 0,
                signature,
            })
        }
    }

    pub(super) fn pointer(&self) -> Pointer {
        self.parameters.pointer()
    }
}

pub(super) fn is_as_known(api: &Api) -> bool {
    let at = offsets(api);
    // SAFETY: new parameters, which are larger than these offsets in every release.
    unsafe {
        Owned::new((api.avcodec_parameters_alloc)(), api.avcodec_parameters_free).is_ok_and(|new| {
            // The profile and the level, both unknown, come just before the size.
            get::<c_int>(new.pointer(), at.format) == -1
                && get::<[c_int; 4]>(new.pointer(), at.size - 8) == [-99, -99, 0, 0]
                && get::<[c_int; 5]>(new.pointer(), at.colour) == [0, 2, 2, 2, 0]
        })
    }
}
