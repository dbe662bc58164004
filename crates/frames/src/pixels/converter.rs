//! Turns any picture into upright RGB of any size.

use std::mem;

use super::colour::Colours;
use super::kernels::Kernels;
use super::resize::{Resizer, planar_rows, thirds};
use super::{Encoding, Picture, Size};
use crate::video::Fault;
use crate::video::ffmpeg::{Scaler, coefficients};

/// Resizers and scalers that are kept, for cameras that differ.
const KEPT: usize = 4;
/// Rotation goes by bands of this many columns, which stay in the processor's cache.
const BAND: usize = 64;

/// A converter for one thread. It allocates only for a size or format that is new to it.
#[derive(Default)]
pub struct Converter {
    kernels: Kernels,
    resizers: Vec<Resizer>,
    scalers: Vec<Scaler>,
    unturned: Vec<u8>,
    planar: Vec<u8>,
}

impl Converter {
    pub fn new() -> Self {
        Self::default()
    }

    /// Writes 3 x height x width bytes, resizing if `size` is not the picture's.
    pub fn convert(
        &mut self,
        picture: &Picture<'_>,
        size: Size,
        into: &mut [u8],
    ) -> Result<(), Fault> {
        assert_eq!(into.len(), 3 * size.pixels());
        let turns = picture.layout.turns;
        if turns == 0 {
            return self.convert_as_stored(picture, size, into);
        }
        let mut unturned = mem::take(&mut self.unturned);
        unturned.resize(into.len(), 0);
        self.convert_as_stored(picture, size.turned(turns), &mut unturned)?;
        for (plane, into) in unturned.chunks_exact(size.pixels()).zip(thirds(into)) {
            turn(plane, turns, size, into);
        }
        self.unturned = unturned;
        Ok(())
    }

    /// Writes height x width x 3 bytes.
    pub fn convert_interleaved(
        &mut self,
        picture: &Picture<'_>,
        size: Size,
        into: &mut [u8],
    ) -> Result<(), Fault> {
        let mut planar = mem::take(&mut self.planar);
        planar.resize(into.len(), 0);
        self.convert(picture, size, &mut planar)?;
        let [red, green, blue] = thirds(&mut planar);
        self.kernels.run(|| interleave(red, green, blue, into));
        self.planar = planar;
        Ok(())
    }

    fn convert_as_stored(
        &mut self,
        picture: &Picture<'_>,
        size: Size,
        into: &mut [u8],
    ) -> Result<(), Fault> {
        let (kernels, layout) = (self.kernels, picture.layout);
        let mut write = |source: &mut dyn FnMut(usize, [&mut [u8]; 3])| {
            if size == layout.stored {
                planar_rows(into, size).enumerate().for_each(|(row, rgb)| source(row, rgb));
                return Ok(());
            }
            let fits = |resizer: &Resizer| resizer.sizes == (layout.stored, size);
            let resizer = kept(&mut self.resizers, fits, || Ok(Resizer::new(layout.stored, size)))?;
            resizer.resize(kernels, source, into);
            Ok(())
        };
        let interleaved = match layout.encoding {
            Encoding::Yuv420 => {
                let colours = Colours::new(coefficients(layout.matrix)?, layout.is_full_range);
                return write(&mut |row, rgb| {
                    let yuv =
                        [picture.row(0, row), picture.row(1, row / 2), picture.row(2, row / 2)];
                    kernels.colour(&colours, yuv, rgb);
                });
            }
            Encoding::Rgb => picture.planes[0],
            _ => kept(&mut self.scalers, |scaler| scaler.layout == layout, || Scaler::new(layout))?
                .convert(picture)?,
        };
        write(&mut |row, [red, green, blue]| {
            let pixels = interleaved.row(row, 3 * layout.stored.width);
            kernels.run(|| separate(pixels, red, green, blue));
        })
    }
}

/// The one that fits, or else a new one in place of the oldest.
fn kept<T>(
    list: &mut Vec<T>,
    fits: impl Fn(&T) -> bool,
    make: impl FnOnce() -> Result<T, Fault>,
) -> Result<&mut T, Fault> {
    let found = list.iter().position(fits);
    if found.is_none() {
        list.truncate(KEPT - 1);
        list.insert(0, make()?);
    }
    Ok(&mut list[found.unwrap_or(0)])
}

#[inline(always)]
fn separate(pixels: &[u8], red: &mut [u8], green: &mut [u8], blue: &mut [u8]) {
    for (((pixel, red), green), blue) in pixels.as_chunks().0.iter().zip(red).zip(green).zip(blue) {
        [*red, *green, *blue] = *pixel;
    }
}

#[inline(always)]
fn interleave(red: &[u8], green: &[u8], blue: &[u8], into: &mut [u8]) {
    let pixels = into.as_chunks_mut().0.iter_mut();
    for (((pixel, &red), &green), &blue) in pixels.zip(red).zip(green).zip(blue) {
        *pixel = [red, green, blue];
    }
}

/// Rotates a plane anticlockwise by one, two or three quarter turns. `size` is the result's.
fn turn(plane: &[u8], turns: u8, size: Size, into: &mut [u8]) {
    let Size { height, width } = size;
    if turns == 2 {
        into.iter_mut().zip(plane.iter().rev()).for_each(|(into, &sample)| *into = sample);
        return;
    }
    for left in (0..width).step_by(BAND) {
        for (y, row) in into.chunks_exact_mut(width).enumerate() {
            for (x, into) in (left..).zip(row[left..].iter_mut().take(BAND)) {
                let (row, column) =
                    if turns == 1 { (x, height - 1 - y) } else { (width - 1 - x, y) };
                *into = plane[row * height + column];
            }
        }
    }
}
