//! A borrowed picture, in the format that its decoder gave.

use crate::video::Fault;
use crate::video::ffmpeg::format_name;

pub(crate) const PLANES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Size {
    pub height: usize,
    pub width: usize,
}

impl Size {
    pub fn pixels(self) -> usize {
        self.height * self.width
    }

    pub(crate) fn turned(self, turns: u8) -> Self {
        if turns % 2 == 1 { Self { height: self.width, width: self.height } } else { self }
    }
}

/// The pixel formats that are treated differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Encoding {
    /// Three planes of bytes, with an even number of rows.
    Yuv420,
    /// Interleaved bytes.
    Rgb,
    /// One plane of 16-bit numbers, big-endian or little.
    Depth { is_big: bool },
    /// Any other image.
    Still,
    /// Any other video.
    Other,
}

/// All that there is to a picture but its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// Before rotation.
    pub(crate) stored: Size,
    /// FFmpeg's numbers for the pixel format and the colour matrix.
    pub(crate) format: i32,
    pub(crate) matrix: u8,
    pub(crate) encoding: Encoding,
    pub(crate) is_full_range: bool,
    /// Quarter turns, anticlockwise, that put it upright.
    pub(crate) turns: u8,
    pub(crate) row_bytes: [u32; PLANES],
    pub(crate) rows: [u32; PLANES],
}

impl Layout {
    /// After rotation.
    pub fn size(&self) -> Size {
        self.stored.turned(self.turns)
    }

    pub fn packed_bytes(&self) -> usize {
        (0..PLANES).map(|plane| self.plane_bytes(plane)).sum()
    }

    fn plane_bytes(&self, plane: usize) -> usize {
        self.row_bytes[plane] as usize * self.rows[plane] as usize
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Plane<'a> {
    pub bytes: &'a [u8],
    pub stride: usize,
}

impl<'a> Plane<'a> {
    pub fn row(&self, row: usize, length: usize) -> &'a [u8] {
        &self.bytes[row * self.stride..][..length]
    }
}

#[derive(Clone, Copy)]
pub struct Picture<'a> {
    pub(crate) layout: Layout,
    pub(crate) planes: [Plane<'a>; PLANES],
}

impl<'a> Picture<'a> {
    pub fn layout(&self) -> Layout {
        self.layout
    }

    pub(crate) fn row(&self, plane: usize, row: usize) -> &'a [u8] {
        self.planes[plane].row(row, self.layout.row_bytes[plane] as usize)
    }

    pub(crate) fn rows(&self, plane: usize) -> impl Iterator<Item = &'a [u8]> {
        (0..self.layout.rows[plane] as usize).map(move |row| self.row(plane, row))
    }

    /// Copies it without padding, into exactly [`Layout::packed_bytes`] bytes.
    pub fn pack(&self, into: &mut [u8]) {
        assert_eq!(into.len(), self.layout.packed_bytes());
        let mut start = 0;
        for row in (0..PLANES).flat_map(|plane| self.rows(plane)) {
            into[start..][..row.len()].copy_from_slice(row);
            start += row.len();
        }
    }

    /// Views what [`Picture::pack`] wrote.
    pub fn unpack(layout: Layout, mut bytes: &'a [u8]) -> Self {
        let planes = std::array::from_fn(|plane| {
            let own;
            (own, bytes) = bytes.split_at(layout.plane_bytes(plane));
            Plane { bytes: own, stride: layout.row_bytes[plane] as usize }
        });
        Self { layout, planes }
    }

    /// The codes of a depth map, exactly and as stored: height x width of them.
    pub fn depth(&self, into: &mut [u16]) -> Result<(), Fault> {
        let Encoding::Depth { is_big } = self.layout.encoding else {
            return Err(Fault::NotDepth(format_name(self.layout.format)));
        };
        assert_eq!(into.len(), self.layout.stored.pixels());
        for (row, into) in self.rows(0).zip(into.chunks_exact_mut(self.layout.stored.width)) {
            for (&bytes, code) in row.as_chunks().0.iter().zip(into) {
                *code = if is_big { u16::from_be_bytes(bytes) } else { u16::from_le_bytes(bytes) };
            }
        }
        Ok(())
    }
}
