//! Antialiased bilinear resizing, with torchvision's weights.
//!
//! Source rows pass through a small ring, so the full-size RGB picture never exists. Each output
//! row is blended from the ring first, which leaves few rows for the slower pass along a row.

use super::Size;
use super::kernels::Kernels;

/// A set of weights adds up to 2 to this power.
pub(super) const WEIGHT_BITS: i32 = 14;
/// The fraction that is kept between the two passes.
pub(super) const FRACTION_BITS: i32 = 7;
/// Rows are padded to this many samples, and weights along a row to `TAPS` for `OUTPUTS` pixels.
pub(super) const LANES: usize = 32;
pub(super) const TAPS: usize = 8;
pub(super) const OUTPUTS: usize = 8;

/// Each output's first source sample, and the weights from there on.
fn weights(from: usize, to: usize) -> impl Iterator<Item = (usize, Vec<i16>)> {
    let scale = from as f64 / to as f64;
    let reach = scale.max(1.0);
    (0..to).map(move |output| {
        let centre = scale * (output as f64 + 0.5);
        let start = (centre - reach + 0.5) as usize;
        let end = ((centre + reach + 0.5) as usize).min(from);
        let weight = |n: usize| (1.0 - (n as f64 + 0.5 - centre).abs() / reach).max(0.0);
        let unit = f64::from(1 << WEIGHT_BITS) / (start..end).map(weight).sum::<f64>();
        // Rounding the running sum keeps the total exact, however many weights there are.
        let (mut sum, mut given) = (0.0, 0);
        let rounded = (start..end).map(|n| {
            sum += weight(n) * unit;
            let before = std::mem::replace(&mut given, sum.round() as i16);
            given - before
        });
        (start, rounded.collect())
    })
}

/// The weights along a row.
pub(super) struct Columns {
    /// For each output, and then zeros up to a multiple of `OUTPUTS`.
    pub starts: Vec<u32>,
    /// `taps` for each start.
    pub weights: Vec<i16>,
    pub taps: usize,
    /// The samples that a row must have, padding included.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    pub span: usize,
}

impl Columns {
    fn new(from: usize, to: usize) -> Self {
        let all: Vec<_> = weights(from, to).collect();
        let taps = all.iter().map(|(_, set)| set.len()).max().unwrap_or(1).next_multiple_of(TAPS);
        let outputs = to.next_multiple_of(OUTPUTS);
        let (mut starts, mut weights) = (vec![0; outputs], vec![0; outputs * taps]);
        for (output, (start, set)) in all.into_iter().enumerate() {
            starts[output] = start as u32;
            weights[output * taps..][..set.len()].copy_from_slice(&set);
        }
        Self { starts, weights, taps, span: from + taps }
    }

    /// Resizes one blended row, from output `first` on.
    pub fn apply(&self, row: &[i16], first: usize, into: &mut [u8]) {
        const SHIFT: i32 = WEIGHT_BITS + FRACTION_BITS;
        let sets = self.starts.iter().zip(self.weights.chunks_exact(self.taps));
        for (into, (&start, weights)) in into.iter_mut().zip(sets).skip(first) {
            let samples = row[start as usize..][..self.taps].as_chunks::<TAPS>().0;
            let mut sum = 1 << (SHIFT - 1);
            for (samples, weights) in samples.iter().zip(weights.as_chunks::<TAPS>().0) {
                sum +=
                    (0..TAPS).map(|n| i32::from(samples[n]) * i32::from(weights[n])).sum::<i32>();
            }
            *into = (sum >> SHIFT) as u8;
        }
    }
}

/// Two rows of the ring, by their offsets, and their weights.
#[derive(Clone, Copy)]
pub(super) struct Pair {
    pub offsets: [usize; 2],
    pub weights: [i16; 2],
}

/// The weighted sum of some rows of the ring.
pub(super) fn blend(ring: &[u8], pairs: &[Pair], into: &mut [i16]) {
    const SHIFT: i32 = WEIGHT_BITS - FRACTION_BITS;
    for (n, into) in into.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
        let mut sums = [1 << (SHIFT - 1); LANES];
        for Pair { offsets: [a, b], weights } in pairs {
            let (a, b) = (&ring[a + n * LANES..][..LANES], &ring[b + n * LANES..][..LANES]);
            for ((sum, &a), &b) in sums.iter_mut().zip(a).zip(b) {
                *sum += i32::from(a) * i32::from(weights[0]) + i32::from(b) * i32::from(weights[1]);
            }
        }
        into.iter_mut().zip(sums).for_each(|(into, sum)| *into = (sum >> SHIFT) as i16);
    }
}

pub(super) struct Resizer {
    pub sizes: (Size, Size),
    columns: Columns,
    /// For each output row, the source rows that must have arrived, and how to blend them.
    rows: Vec<(usize, Vec<Pair>)>,
    /// A line holds a row of each colour, each padded to this.
    padded: usize,
    lines: usize,
    ring: Vec<u8>,
    blended: Vec<i16>,
}

impl Resizer {
    pub fn new(from: Size, to: Size) -> Self {
        let columns = Columns::new(from.width, to.width);
        let padded = from.width.next_multiple_of(LANES);
        let sets: Vec<_> = weights(from.height, to.height).collect();
        let lines = sets.iter().map(|(_, set)| set.len()).max().unwrap_or(1);
        let offset = |row: usize| row % lines * 3 * padded;
        let rows = sets.iter().map(|(start, set)| {
            let pairs = set.chunks(2).zip((*start..).step_by(2)).map(|(weights, row)| Pair {
                offsets: [offset(row), offset(row + 1)],
                weights: [weights[0], weights.get(1).copied().unwrap_or(0)],
            });
            (start + set.len(), pairs.collect())
        });
        Self {
            sizes: (from, to),
            rows: rows.collect(),
            padded,
            lines,
            ring: vec![0; lines * 3 * padded],
            blended: vec![0; 3 * padded + columns.taps],
            columns,
        }
    }

    /// `source` writes the red, green and blue of a row. `into` gets three planes.
    pub fn resize(
        &mut self,
        kernels: Kernels,
        mut source: impl FnMut(usize, [&mut [u8]; 3]),
        into: &mut [u8],
    ) {
        let ((from, to), padded) = (self.sizes, self.padded);
        let mut arrived = 0;
        for ((needed, pairs), into) in self.rows.iter().zip(planar_rows(into, to)) {
            for row in arrived..*needed {
                let line = &mut self.ring[row % self.lines * 3 * padded..][..3 * padded];
                source(row, thirds(line).map(|colour| &mut colour[..from.width]));
            }
            arrived = *needed;
            kernels.blend(&self.ring, pairs, &mut self.blended[..3 * padded]);
            kernels.columns(&self.columns, [0, 1, 2].map(|n| &self.blended[n * padded..]), into);
        }
    }
}

pub(super) fn thirds(bytes: &mut [u8]) -> [&mut [u8]; 3] {
    let (first, rest) = bytes.split_at_mut(bytes.len() / 3);
    let (second, third) = rest.split_at_mut(first.len());
    [first, second, third]
}

/// The red, green and blue of each row of a planar picture.
pub(super) fn planar_rows(bytes: &mut [u8], size: Size) -> impl Iterator<Item = [&mut [u8]; 3]> {
    let [red, green, blue] = thirds(bytes).map(|plane| plane.chunks_exact_mut(size.width));
    red.zip(green).zip(blue).map(|((red, green), blue)| [red, green, blue])
}
