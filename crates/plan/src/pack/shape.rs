//! Padded shapes, and how many examples of one fit.

use std::array;

use crate::profile::{MAX_DIMS, Profile};

/// A length for each of the profile's dimensions, then zeros.
pub(super) type Shape = [u32; MAX_DIMS];

#[derive(Clone, Copy)]
pub(super) struct Example {
    pub lengths: Shape,
    pub index: u32,
}

impl Example {
    pub fn read(columns: &[Vec<u32>], index: u32) -> Self {
        let length = |dim: usize| columns.get(dim).map_or(0, |column| column[index as usize]);
        Self { lengths: array::from_fn(length), index }
    }
}

pub(super) fn longer(a: Shape, b: Shape) -> Shape {
    array::from_fn(|dim| a[dim].max(b[dim]))
}

/// `shape`, padded to hold `examples` too.
pub(super) fn padded(shape: Shape, examples: &[Example]) -> Shape {
    examples.iter().fold(shape, |shape, example| longer(shape, example.lengths))
}

/// What a batch must keep within.
#[derive(Clone, Copy)]
pub(super) struct Limit<'a> {
    pub profile: &'a Profile,
    pub bytes: u64,
    pub examples: usize,
}

impl Limit<'_> {
    pub fn peak(&self, count: usize, shape: Shape) -> u64 {
        self.profile.peak(count as u32, &shape[..self.profile.dims().len()])
    }

    pub fn fits(&self, count: usize, shape: Shape) -> bool {
        count <= self.examples && self.peak(count, shape) <= self.bytes
    }

    /// How many examples of `shape` fit, and at least one.
    pub fn capacity(&self, shape: Shape) -> usize {
        let most = self.profile.max_batch(self.bytes, &shape[..self.profile.dims().len()]);
        (most as usize).min(self.examples).max(1)
    }

    /// How many of the first `examples` fit in a batch, and its shape. `known` of them do.
    pub fn first_batch(&self, examples: &[Example], known: usize) -> (usize, Shape) {
        let mut fits = known.min(examples.len());
        let mut shape = padded(Shape::default(), &examples[..fits]);
        let (mut fails, mut stride) = (examples.len() + 1, 1);
        while fails - fits > 1 {
            let count = (fits + stride).min(fits.midpoint(fails));
            let grown = padded(shape, &examples[fits..count]);
            if self.fits(count, grown) {
                (fits, shape, stride) = (count, grown, stride * 2);
            } else {
                fails = count;
            }
        }
        (fits, shape)
    }
}
