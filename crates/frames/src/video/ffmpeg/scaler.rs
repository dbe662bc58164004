//! `SwsContext`: converts the pixel formats that have no kernel of ours, as torchcodec does.

use std::ffi::c_int;
use std::ptr;

use super::api::{Api, Pointer, api};
use super::format_name;
use crate::pixels::{Encoding, Layout, PLANES, Picture, Plane};
use crate::video::Fault;

const RGB24: c_int = 2;
const BILINEAR: c_int = 2;
const BICUBIC: c_int = 4;
/// `SWS_FULL_CHR_H_INT` and `SWS_ACCURATE_RND`, which come closest to libjpeg.
const SMOOTH: c_int = 0x2000 | 0x40000;
const ONE: c_int = 1 << 16;
/// swscale wants rows aligned, and reads and writes a little past their ends.
const ALIGNMENT: usize = 64;

/// A matrix's weights of V in red, U in blue, and U and V in green, in 65,536ths.
pub fn coefficients(matrix: u8) -> Result<[i32; 4], Fault> {
    // SAFETY: it takes any number, and gives a static table.
    Ok(unsafe { *(api()?.sws_getCoefficients)(matrix.into()) })
}

struct Padded {
    bytes: Vec<u8>,
    stride: usize,
}

impl Padded {
    fn new(row_bytes: usize, rows: usize) -> Self {
        let stride = row_bytes.next_multiple_of(ALIGNMENT) + ALIGNMENT;
        Self { bytes: vec![0; stride * (rows + 1) + ALIGNMENT], stride }
    }

    fn aligned(&mut self) -> &mut [u8] {
        let start = self.bytes.as_ptr().align_offset(ALIGNMENT);
        &mut self.bytes[start..]
    }
}

pub struct Scaler {
    api: &'static Api,
    context: Pointer,
    pub layout: Layout,
    source: [Padded; PLANES],
    rgb: Padded,
}

// SAFETY: it alone owns the context, which belongs to no thread.
unsafe impl Send for Scaler {}

impl Scaler {
    pub fn new(layout: Layout) -> Result<Self, Fault> {
        let api = api()?;
        let (width, height) = (layout.stored.width as c_int, layout.stored.height as c_int);
        let flags = if layout.encoding == Encoding::Still { BILINEAR | SMOOTH } else { BICUBIC };
        let (table, range) = (coefficients(layout.matrix)?, layout.is_full_range.into());
        let (format, table, none) = (layout.format, table.as_ptr(), ptr::null_mut());
        // SAFETY: the filters are optional, and the context is checked before it is used.
        let context = unsafe {
            let context = (api.sws_getContext)(
                width, height, format, width, height, RGB24, flags, none, none, none,
            );
            if context.is_null() {
                return Err(Fault::NoConversion(format_name(format)));
            }
            (api.sws_setColorspaceDetails)(context, table, range, table, 1, 0, ONE, ONE);
            context
        };
        let source =
            std::array::from_fn(|n| Padded::new(layout.row_bytes[n] as _, layout.rows[n] as _));
        let rgb = Padded::new(3 * layout.stored.width, layout.stored.height);
        Ok(Self { api, context, layout, source, rgb })
    }

    /// Rows of interleaved RGB.
    pub fn convert(&mut self, picture: &Picture<'_>) -> Result<Plane<'_>, Fault> {
        assert_eq!(picture.layout, self.layout);
        // A picture from a cache has no padding, and the result must not depend on that.
        for (n, plane) in self.source.iter_mut().enumerate() {
            let stride = plane.stride;
            for (row, into) in picture.rows(n).zip(plane.aligned().chunks_mut(stride)) {
                into[..row.len()].copy_from_slice(row);
            }
        }
        let strides = self.source.each_ref().map(|plane| plane.stride as c_int);
        let source = self.source.each_mut().map(|plane| plane.aligned().as_ptr());
        let (stride, height) = (self.rgb.stride, self.layout.stored.height as c_int);
        let into = [self.rgb.aligned().as_mut_ptr(); PLANES];
        // SAFETY: every plane has the size that the context was made for, and padding.
        let rows = unsafe {
            (self.api.sws_scale)(
                self.context,
                source.as_ptr(),
                strides.as_ptr(),
                0,
                height,
                into.as_ptr(),
                [stride as c_int, 0, 0, 0].as_ptr(),
            )
        };
        if rows != height {
            return Err(Fault::NoConversion(format_name(self.layout.format)));
        }
        Ok(Plane { bytes: self.rgb.aligned(), stride })
    }
}

impl Drop for Scaler {
    fn drop(&mut self) {
        // SAFETY: the context is ours.
        unsafe { (self.api.sws_freeContext)(self.context) }
    }
}
