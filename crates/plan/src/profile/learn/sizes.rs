//! Gives each series of sizes a formula: an exact one where there is one.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use super::super::formula::{Node, ONE, Scaled};
use super::Shape;
use super::exact::{Exact, reduced};
use super::regress::Terms;
use super::table::{Series, Table};

/// Looking for new axes is slow, so it is done for this many kinds of tensor, the weightiest.
const MOST_SEARCHES: usize = 48;
/// A sum is preferred to a level that is no better by this much.
const SAME_EXCESS: f64 = 0.01;
/// A smaller odd factor may divide a size by chance.
const LEAST_TELLING: u64 = 11;

pub(super) struct Sizes {
    pub table: Table,
    terms: Terms,
    /// By the series without its common factor.
    known: HashMap<Series, Scaled>,
    /// The exact ones as they were given, the weightiest first.
    exact: Vec<Scaled>,
    sums: HashMap<Series, Vec<Scaled>>,
}

fn largest(series: &Series) -> u64 {
    series.iter().map(|&(_, size)| size).max().unwrap_or(0)
}

/// How far a formula that covers a series is above it, in all.
fn excess(series: &Series, formula: impl Fn(usize) -> f64) -> f64 {
    series.iter().map(|&(probe, size)| formula(probe) / size as f64 - 1.0).sum()
}

fn rescaled(formula: Scaled, series: &Series, reduced: &Series) -> Scaled {
    Scaled(formula.0 * (largest(series) / largest(reduced).max(1)) as f64, formula.1)
}

impl Sizes {
    pub fn new<'a>(
        shapes: &[Shape],
        dims: usize,
        has_loop: bool,
        all: impl Iterator<Item = &'a Series>,
    ) -> Self {
        let mut weights = BTreeMap::<&Series, u64>::new();
        all.for_each(|series| *weights.entry(series).or_default() += largest(series));
        let mut kinds = BTreeMap::<Series, u64>::new();
        weights
            .iter()
            .for_each(|(series, weight)| *kinds.entry(reduced(series)).or_default() += weight);
        let mut kinds: Vec<_> = kinds.into_iter().collect();
        kinds.sort_by_key(|(series, weight)| (Reverse(series.len()), Reverse(*weight)));

        let (mut table, mut finder) = (Table::new(shapes), Exact::new(dims));
        let mut known = HashMap::new();
        // An axis may be made from one that a later tensor shows.
        for _ in 0..2 {
            let mut failures = 0;
            kinds.retain(|(series, _)| {
                let found = finder.find(&mut table, series, failures < MOST_SEARCHES / 2);
                failures += usize::from(found.is_none());
                known.extend(found.map(|found| (series.clone(), found)));
                found.is_none()
            });
        }
        let mut weights: Vec<_> = weights.into_iter().collect();
        weights.sort_by_key(|&(_, weight)| Reverse(weight));
        let exact = weights.into_iter().filter_map(|(series, _)| {
            let reduced = reduced(series);
            known.get(&reduced).map(|&formula| rescaled(formula, series, &reduced))
        });
        let exact = exact.collect();
        let terms = Terms::new(&mut table, dims, &finder.products, has_loop);
        Self { table, terms, known, exact, sums: HashMap::new() }
    }

    /// The formula of a series that `new` was given.
    pub fn of(&mut self, series: &Series) -> Scaled {
        let reduced = reduced(series);
        if let Some(&formula) = self.known.get(&reduced) {
            return rescaled(formula, series, &reduced);
        }
        // A tensor that only a few probes had is most often a copy of another.
        let is_same = |other: &&Scaled| {
            series
                .iter()
                .all(|&(probe, size)| other.0 * self.table.at(probe, other.1) == size as f64)
        };
        if let Some(&same) = self.exact.iter().find(is_same) {
            return same;
        }
        // Or it has the axes of another, which an odd length dividing it gives away.
        if let [(probe, size)] = series[..] {
            let axes =
                self.exact.iter().map(|other| (self.table.at(probe, other.1) as u64, other.1));
            let tells = |&(count, axes): &(u64, usize)| {
                let is_odd = count > 0 && count >> count.trailing_zeros() >= LEAST_TELLING;
                is_odd && size.is_multiple_of(count) && self.table.power_of_batch(axes) == 1
            };
            if let Some((count, axes)) = axes.filter(tells).max() {
                return Scaled((size / count) as f64, axes);
            }
        }
        let terms = self.sum(series);
        let fitted = |probe| terms.iter().map(|term| term.0 * self.table.at(probe, term.1)).sum();
        match self.levelling(series) {
            Some((error, ramp, beyond))
                if error < excess(series, fitted) - SAME_EXCESS || series.len() == 1 =>
            {
                let level = self.table.add(Node::Min([ramp, Scaled(largest(series) as f64, ONE)]));
                Scaled(1.0, self.table.add(Node::Max([Scaled(1.0, level), beyond])))
            }
            _ => match terms[..] {
                [only] => only,
                _ => Scaled(1.0, self.table.add(Node::Sum(terms))),
            },
        }
    }

    /// A reduction's scratch space rises with its input until every multiprocessor has its share.
    /// Returns that shape's excess, the line up to the level, and the line beyond the last probe.
    fn levelling(&self, series: &Series) -> Option<(f64, Scaled, Scaled)> {
        let level = largest(series) as f64;
        let along = |input: &Scaled| {
            let at = |probe| self.table.at(probe, input.1);
            let last = series.iter().map(|&(probe, _)| at(probe)).fold(0.0, f64::max);
            let mut slope =
                series.iter().map(|&(probe, size)| size as f64 / at(probe)).fold(0.0, f64::max);
            if series.len() == 1 {
                // It may be level from just beyond the probes that did not have it.
                let without = self.table.column(input.1).filter(|&other| other < last);
                slope = level / without.reduce(f64::max).unwrap_or(last);
            }
            let error = excess(series, |probe| (slope * at(probe)).min(level));
            (error, Scaled(slope, input.1), Scaled(level / last, input.1))
        };
        let inputs = self.exact.iter().filter(|input| self.table.power_of_batch(input.1) == 1);
        inputs.map(along).min_by(|one, other| one.0.total_cmp(&other.0))
    }

    /// Terms whose sum covers any series.
    pub fn sum(&mut self, series: &Series) -> Vec<Scaled> {
        if !self.sums.contains_key(series) {
            self.sums.insert(series.clone(), self.terms.fit(&self.table, series));
        }
        self.sums[series].clone()
    }
}
