//! Finds a tensor's size exactly, as a number times the product of its axes.
//!
//! An axis is the batch size, a length, a length after strides and offsets, or a sum of those. It
//! divides the size at every probe, and with odd shapes for probes nothing else does.

use std::collections::{BTreeSet, HashSet};
use std::ops::RangeInclusive;

use super::super::formula::{BATCH, LENGTHS, Node, ONE, Scaled, Value};
use super::table::{Series, Table, include};

/// With fewer probes, axes would be found by chance.
const PROBES_TO_SEARCH: usize = 6;
const PROBES_TO_MATCH: usize = 3;
const MOST_AXES: usize = 7;
const MOST_TRIES: usize = 5_000;
const MOST_STRIDE: u64 = 8_192;
/// What convolutions take from a length, and what padding and special tokens add.
const OFFSETS: RangeInclusive<i64> = -8..=8;
/// A prompt or an image's tokens may be long.
const LONG_OFFSETS: RangeInclusive<i64> = -64..=2_048;
const OFFSETS_OF_SUMS: RangeInclusive<i64> = -8..=64;
const MOST_MULTIPLE: u64 = 8;

/// `(sum of parts + offset) / stride`, with its value at each probe of a series.
struct Axis {
    parts: Vec<Scaled>,
    offset: i64,
    stride: u64,
    values: Vec<u64>,
}

pub(super) struct Exact {
    axes: Vec<Value>,
    /// The axes that others may be made from by a stride.
    whole_axes: Vec<Value>,
    /// Each product of axes that some tensor has, and the same without the batch size.
    pub products: Vec<Value>,
    strides: Vec<u64>,
}

fn gcd(left: u64, right: u64) -> u64 {
    if right == 0 { left } else { gcd(right, left % right) }
}

/// Without the factor that all its sizes share.
pub(super) fn reduced(series: &Series) -> Series {
    let common = series.iter().fold(0, |common, &(_, size)| gcd(common, size)).max(1);
    series.iter().map(|&(probe, size)| (probe, size / common)).collect()
}

fn is_constant(values: &[u64]) -> bool {
    values.iter().all(|&value| value == values[0])
}

fn divides(axis: impl Iterator<Item = u64>, sizes: &[u64]) -> bool {
    axis.zip(sizes).all(|(length, size)| length > 0 && size.is_multiple_of(length))
}

fn values_of(table: &Table, value: Value, series: &Series) -> Vec<u64> {
    series.iter().map(|&(probe, _)| table.at(probe, value) as u64).collect()
}

/// Which of `axes`, from the one at `first` on, leave a constant when `sizes` is divided by them.
fn factors(
    sizes: &[u64],
    axes: &[Axis],
    first: usize,
    room: usize,
    tries: &mut usize,
) -> Option<Vec<usize>> {
    if is_constant(sizes) {
        return Some(Vec::new());
    }
    for (at, axis) in axes.iter().enumerate().skip(first).filter(|_| room > 0) {
        if divides(axis.values.iter().copied(), sizes) {
            *tries = tries.checked_sub(1)?;
            let rest: Vec<_> = sizes.iter().zip(&axis.values).map(|(size, by)| size / by).collect();
            if let Some(mut found) = factors(&rest, axes, at, room - 1, tries) {
                found.push(at);
                return Some(found);
            }
        }
    }
    None
}

impl Exact {
    pub fn new(dims: usize) -> Self {
        let axes: Vec<_> = (BATCH..LENGTHS + dims).collect();
        let is_smooth = |&stride: &u64| gcd(stride, 2u64.pow(13) * 81 * 125 * 49) == stride;
        let mut strides: Vec<_> = (2..=MOST_STRIDE).filter(is_smooth).collect();
        // Where two strides explain the probes, the rounder one is likelier.
        strides.sort_by_key(|stride| (stride >> stride.trailing_zeros(), *stride));
        Self {
            whole_axes: axes.clone(),
            products: [ONE].into_iter().chain(axes.clone()).collect(),
            axes,
            strides,
        }
    }

    /// As a multiple of a product that is already known.
    pub fn matching(&self, table: &Table, series: &Series) -> Option<Scaled> {
        let (first, size) = *series.first().filter(|_| series.len() >= PROBES_TO_MATCH)?;
        let is_multiple = |&value: &Value| {
            let at = |probe| table.at(probe, value) as u128;
            series.iter().all(|&(probe, other)| {
                u128::from(other) * at(first) == u128::from(size) * at(probe)
            })
        };
        let value = self.products.iter().copied().find(is_multiple)?;
        Some(Scaled(size as f64 / table.at(first, value), value))
    }

    /// As a new product. With `new_axes`, its axes may be new too, which takes a search.
    pub fn find(&mut self, table: &mut Table, series: &Series, new_axes: bool) -> Option<Scaled> {
        if let Some(known) = self.matching(table, series) {
            return Some(known);
        }
        if series.len() < PROBES_TO_SEARCH {
            return None;
        }
        // The largest first, since it rules out most. And n × (n + 1) has lost a factor of 2.
        let mut sorted = reduced(series);
        sorted.sort_by_key(|&(_, size)| std::cmp::Reverse(size));
        let sizes: Vec<_> = sorted.iter().map(|&(_, size)| 2 * size).collect();
        let mut search = Search {
            table,
            series: &sorted,
            sizes: &sizes,
            found: Vec::new(),
            seen: HashSet::new(),
        };
        self.axes.iter().for_each(|&axis| search.offer(&[Scaled(1.0, axis)], 0..=0));
        let mut used = search.factors();
        if used.is_none() && new_axes {
            self.offer_strided(&mut search);
            used = search.factors();
        }
        if used.is_none() && new_axes {
            self.offer_sums(&mut search);
            used = search.factors();
        }
        let found = search.found;
        let mut axes: Vec<_> = used?.into_iter().map(|at| self.adopt(table, &found[at])).collect();
        axes.sort_by_key(|&axis| (table.power_of_batch(axis), axis));
        axes.into_iter().fold(ONE, |product, axis| {
            let product = table.product(product, axis);
            include(&mut self.products, product);
            product
        });
        self.matching(table, series)
    }

    fn offer_strided(&self, search: &mut Search<'_>) {
        for &axis in &self.whole_axes {
            let (parts, lengths) =
                ([Scaled(1.0, axis)], values_of(search.table, axis, search.series));
            search.offer(&parts, OFFSETS);
            let longest = lengths.iter().copied().max().unwrap_or(0);
            for &stride in self.strides.iter().filter(|&&stride| stride <= longest) {
                // Only these remainders differ at some probe. Each is the highest of its kind, so
                // that between the probes the axis errs high.
                let remainders: BTreeSet<_> =
                    lengths.iter().map(|length| stride - 1 - length % stride).collect();
                for remainder in remainders {
                    let floors: Vec<_> =
                        lengths.iter().map(|length| (length + remainder) / stride).collect();
                    for whole in search.dividing(&floors, OFFSETS) {
                        search.keep(&parts, &floors, whole, remainder, stride);
                    }
                }
            }
        }
    }

    fn offer_sums(&self, search: &mut Search<'_>) {
        let table = search.table;
        let mut parts: Vec<_> = self.axes.iter().chain(&self.products).copied().collect();
        parts.retain(|&part| part != ONE && table.power_of_batch(part) == 0);
        parts.sort_unstable();
        parts.dedup();
        for (at, &part) in parts.iter().enumerate() {
            search.offer(&[Scaled(1.0, part)], LONG_OFFSETS);
            for times in 2..=MOST_MULTIPLE {
                search.offer(&[Scaled(times as f64, part)], OFFSETS);
            }
            for &other in &parts[..at] {
                search.offer(&[Scaled(1.0, other), Scaled(1.0, part)], OFFSETS_OF_SUMS);
            }
        }
    }

    fn adopt(&mut self, table: &mut Table, axis: &Axis) -> Value {
        let of = match axis.parts[..] {
            [Scaled(1.0, only)] => only,
            _ => table.add(Node::Sum(axis.parts.clone())),
        };
        let value = match (axis.offset, axis.stride) {
            (0, 1) => of,
            (offset, stride) => {
                table.add(Node::Floor { of, offset: offset as i32, stride: stride as u32 })
            }
        };
        let is_sum = !self.axes.contains(&value)
            && (!self.whole_axes.contains(&of) || !OFFSETS.contains(&axis.offset));
        if is_sum && axis.stride == 1 {
            include(&mut self.whole_axes, value);
        }
        include(&mut self.axes, value);
        value
    }
}

/// The axes that divide one series, likeliest first.
struct Search<'a> {
    table: &'a Table,
    series: &'a Series,
    sizes: &'a [u64],
    found: Vec<Axis>,
    seen: HashSet<Vec<u64>>,
}

impl Search<'_> {
    /// The offsets with which these lengths divide every size.
    fn dividing(&self, lengths: &[u64], offsets: RangeInclusive<i64>) -> Vec<i64> {
        let moved = |offset| lengths.iter().map(move |length| length.saturating_add_signed(offset));
        offsets.filter(|&offset| divides(moved(offset), self.sizes)).collect()
    }

    fn offer(&mut self, parts: &[Scaled], offsets: RangeInclusive<i64>) {
        let sum = |&(probe, _): &(usize, u64)| {
            parts.iter().map(|part| part.0 * self.table.at(probe, part.1)).sum::<f64>() as u64
        };
        let lengths: Vec<_> = self.series.iter().map(sum).collect();
        for offset in self.dividing(&lengths, offsets) {
            self.keep(parts, &lengths, offset, 0, 1);
        }
    }

    fn keep(&mut self, parts: &[Scaled], floors: &[u64], whole: i64, remainder: u64, stride: u64) {
        let values: Vec<_> =
            floors.iter().map(|floor| floor.saturating_add_signed(whole)).collect();
        if !is_constant(&values) && self.seen.insert(values.clone()) {
            let offset = whole * stride as i64 + remainder as i64;
            self.found.push(Axis { parts: parts.to_vec(), offset, stride, values });
        }
    }

    fn factors(&self) -> Option<Vec<usize>> {
        // The fewest axes first: a long list of small ones may fit by chance.
        (1..=MOST_AXES)
            .find_map(|most| factors(self.sizes, &self.found, 0, most, &mut { MOST_TRIES }))
    }
}
