//! Chooses the bins that need the fewest steps.
//!
//! Each bucket is charged a price in steps. For one price the best bins follow by dynamic
//! programming, and the price is raised until there are few enough of them.

use std::ops::Range;

use rayon::prelude::*;

use super::grid::{Cell, Grid};
use super::{Axes, Bin, Capacity, Filter, Layout, Measure, Table};
use crate::manifest::Examples;

/// Of two tables with as many steps, this takes the one with fewer buckets.
const LEAST_PRICE: f64 = 0.01;
const PRICE_TRIALS: usize = 10;

/// The cheapest way to cut `0..count` into ranges, and its cost.
fn cheapest(count: usize, cost: impl Fn(Range<usize>) -> f64) -> (f64, Vec<Range<usize>>) {
    let mut best = Vec::with_capacity(count + 1);
    best.push((0.0, 0));
    for end in 1..=count {
        let ways = (0..end).map(|start| (best[start].0 + cost(start..end), start));
        best.push(ways.fold((f64::INFINITY, 0), |a, b| if b.0 < a.0 { b } else { a }));
    }
    let ends = std::iter::successors(Some(count), |&end| Some(best[end].1));
    let mut ranges: Vec<_> = ends.take_while(|&end| end > 0).map(|end| best[end].1..end).collect();
    ranges.reverse();
    (best[count].0, ranges)
}

fn steps(count: u32, size: u32) -> f64 {
    count.div_ceil(size).into()
}

fn merged<'a>(cells: impl IntoIterator<Item = &'a Cell>) -> Cell {
    cells.into_iter().fold(Cell::default(), Cell::with)
}

/// `buckets` at the lowest price that gives no more than `most`.
fn afford(most: usize, examples: usize, buckets: impl Fn(f64) -> Vec<Cell>) -> Vec<Cell> {
    let (mut cheap, mut dear) = (LEAST_PRICE, examples as f64 + 1.0);
    let free = buckets(cheap);
    if free.len() <= most {
        return free;
    }
    let mut best = None;
    for _ in 0..PRICE_TRIALS {
        let price = (cheap * dear).sqrt();
        match buckets(price) {
            found if found.len() == most => return found,
            found if found.len() < most => (dear, best) = (price, Some(found)),
            _ => cheap = price,
        }
    }
    best.unwrap_or_else(|| buckets(dear))
}

fn in_one_dimension(grid: &Grid<'_>, most: usize, examples: usize) -> Vec<Cell> {
    let cells: Vec<_> = grid.rows().map(|row| row[0]).collect();
    let from = |start: usize| {
        let grown = cells[start..].iter().scan(Cell::default(), |bucket, cell| {
            *bucket = bucket.with(cell);
            Some(steps(bucket.count, grid.size(bucket)))
        });
        grown.collect::<Vec<_>>()
    };
    let costs: Vec<_> = (0..cells.len()).into_par_iter().map(from).collect();
    afford(most, examples, |price| {
        let (_, ranges) =
            cheapest(cells.len(), |range| costs[range.start][range.len() - 1] + price);
        ranges.into_iter().map(|range| merged(&cells[range])).collect()
    })
}

fn join_rows(into: &mut [Cell], row: &[Cell]) {
    into.iter_mut().zip(row).for_each(|(cell, other)| *cell = cell.with(other));
}

fn in_two_dimensions(grid: &Grid<'_>, most: usize, examples: usize) -> Vec<Cell> {
    let rows: Vec<_> = grid.rows().collect();
    let empty = vec![Cell::default(); rows[0].len()];
    // The search sizes a bucket for all that is within its edges, which depends on them alone.
    let within = rows.iter().scan(empty.clone(), |all, row| {
        join_rows(all, row);
        Some(all.clone())
    });
    let sizes_of = |row: Vec<Cell>| {
        let top = merged(&row).top[0];
        let corners = row.iter().scan(Cell { top: [top, 0], ..Cell::default() }, |corner, cell| {
            *corner = corner.with(cell);
            Some(grid.size(corner))
        });
        corners.collect::<Vec<_>>()
    };
    let sizes: Vec<_> = within.collect::<Vec<_>>().into_par_iter().map(sizes_of).collect();
    // A strip is the rows that share a duration's bin. `last` is the last of them.
    let cut = |strip: &[Cell], last: usize, price: f64| {
        let used: Vec<_> = (0..strip.len()).filter(|&column| strip[column].is_used).collect();
        let mut before = vec![0];
        used.iter().for_each(|&column| before.push(before[before.len() - 1] + strip[column].count));
        let size: Vec<_> = used.iter().map(|&column| sizes[last][column]).collect();
        let (cost, ranges) = cheapest(used.len(), |range| {
            steps(before[range.end] - before[range.start], size[range.end - 1]) + price
        });
        (cost, ranges.into_iter().map(move |range| used[range.start]..used[range.end - 1] + 1))
    };
    afford(most, examples, |price| {
        let from = |start: usize| {
            let grown = (start..rows.len()).scan(empty.clone(), |strip, last| {
                join_rows(strip, rows[last]);
                Some(cut(strip, last, price).0)
            });
            grown.collect::<Vec<_>>()
        };
        let costs: Vec<_> = (0..rows.len()).into_par_iter().map(from).collect();
        let (_, strips) = cheapest(rows.len(), |range| costs[range.start][range.len() - 1]);
        let mut buckets = Vec::new();
        for range in strips {
            let mut strip = empty.clone();
            rows[range.clone()].iter().for_each(|row| join_rows(&mut strip, row));
            let edge = Cell { top: [merged(&strip).top[0], 0], ..Cell::default() };
            let (_, columns) = cut(&strip, range.end - 1, price);
            buckets.extend(columns.map(|columns| merged(&strip[columns]).with(&edge)));
        }
        buckets
    })
}

impl Table {
    /// A table of at most `most` buckets that covers each example that `is_kept`. One must be.
    pub(crate) fn best(
        examples: &Examples,
        is_kept: impl Fn(usize) -> bool + Sync,
        (axes, layout): (&Axes, Layout),
        capacity: Capacity<'_>,
        most: usize,
    ) -> Self {
        let grid = Grid::new(examples, is_kept, (axes, layout), capacity);
        let is_2d = layout == Layout::DurationsAndTokens;
        let mut buckets = match is_2d {
            true => {
                let spare = usize::from(axes.lacks_a_prompt());
                in_two_dimensions(&grid, most.saturating_sub(spare).max(1), examples.count())
            }
            false => in_one_dimension(&grid, most, examples.count()),
        };
        // A last bucket takes whatever NeMo finds to have more text than any here.
        let mut all = merged(&buckets);
        all.top[1] =
            all.top[1].max(grid.largest(axes.text).min(all.top[1] + u64::from(axes.token_doubt.1)));
        let is_new = buckets.last().is_some_and(|last| last.top != all.top);
        if is_2d && axes.lacks_a_prompt() && is_new && buckets.len() < most {
            buckets.push(all);
        }
        let bin = |bucket: &Cell| Bin {
            first: grid.first(bucket.top[0]),
            text: is_2d.then_some(bucket.top[1] as f64),
        };
        let end = grid.first(all.top[0]);
        let (measure, filter) = match layout {
            Layout::TotalTokens => (Measure::TotalTokens, Some(Filter::MaxTokens(end))),
            _ if axes.is_in_seconds => (Measure::Seconds, Some(Filter::MaxDuration(end))),
            _ => (Measure::Length, None),
        };
        Self {
            measure,
            bins: buckets.iter().map(bin).collect(),
            sizes: buckets.iter().map(|bucket| grid.size(bucket)).collect(),
            token_seconds: axes.token_seconds.filter(|_| layout == Layout::TotalTokens),
            is_strict: false,
            filters: filter.into_iter().collect(),
            ratios: Vec::new(),
        }
    }
}
