//! From aligned steps to a formula: the few moments that are the peak at some shape.
//!
//! Outside loops, each live tensor has a formula of its own. A loop has more tensors as it gets
//! longer, so what loops hold at a moment is fitted as a whole.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::super::blocks::{Blocks, GRAIN, SMALL, most_waste};
use super::super::formula::{Formula, Moment, ONE, Scaled, Value};
use super::align::{Aligned, Allocation, Change, align};
use super::sizes::Sizes;
use super::table::Series;
use super::{Gpu, Shape, Trace};

/// A loop peaks in its first or last round. This many of a label's turns at each end are looked at.
const TURNS_AT_AN_END: usize = 6;
/// A moment is left out if it is never more than this above the others. The margin covers it.
pub(super) const CLOSE_ENOUGH: f64 = 1.0005;
/// The floor has the waste of one set of blocks for what the job will allocate anew, and the job's
/// own will be much the same. So only this share of them is allowed for again.
const SHARE_REMADE: f64 = 0.25;

pub(super) struct Setting<'a> {
    pub dims: usize,
    /// What is there before each step.
    pub floor: f64,
    pub gpu: Option<Gpu>,
    /// The sizes of the tensors in the floor that the job will allocate anew.
    pub remade: &'a [u64],
    /// The shapes at which moments are compared.
    pub samples: &'a [Shape],
}

/// A point that every step with its group has.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Turn {
    FromStart(usize),
    FromEnd(usize),
}

type Point = (usize, Turn);

struct Model {
    aligned: Aligned,
    sizes: Sizes,
    /// The different formulas of tensors outside loops, and each one's place here by group and turn.
    kinds: Vec<Scaled>,
    kind_of: HashMap<(usize, usize), usize>,
    /// What loops hold at each point.
    held: HashMap<Point, Series>,
    /// For each loop's group, its tensors' usual size and their number.
    loops: BTreeMap<usize, (Series, Series)>,
}

/// A moment, as a step and one of its changes.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    step: usize,
    change: usize,
}

fn point(aligned: &Aligned, step: usize, made: &Allocation) -> Option<Point> {
    let group = &aligned.groups[made.group];
    let fewest = group.counts.iter().filter(|&&count| count > 0).min()?;
    let (ends, from_end) =
        (fewest.div_ceil(2).min(TURNS_AT_AN_END), group.counts[step] - 1 - made.turn);
    match group.is_loop {
        true if from_end < ends && made.turn >= ends => Some((made.group, Turn::FromEnd(from_end))),
        true if made.turn >= ends => None,
        _ => Some((made.group, Turn::FromStart(made.turn))),
    }
}

impl Model {
    fn new(probes: &[(Shape, &Trace)], dims: usize) -> Self {
        let (shapes, traces): (Vec<_>, Vec<_>) = probes.iter().copied().unzip();
        let aligned = align(&traces);
        let mut columns = BTreeMap::<(usize, usize), Series>::new();
        let mut held = HashMap::<Point, Series>::new();
        let mut loops = BTreeMap::<usize, (Series, Series)>::new();
        for (number, step) in aligned.steps.iter().enumerate() {
            let (mut in_loops, mut sizes) = (0, BTreeMap::<usize, Vec<u64>>::new());
            for change in &step.changes {
                let (Change::Made(at) | Change::Freed(at)) = *change;
                let made = &step.allocations[at];
                match (change, aligned.groups[made.group].is_loop) {
                    (Change::Made(_), true) => {
                        in_loops += made.size;
                        sizes.entry(made.group).or_default().push(made.size);
                    }
                    (Change::Made(_), false) => columns
                        .entry((made.group, made.turn))
                        .or_default()
                        .push((number, made.size)),
                    (Change::Freed(_), true) => in_loops -= made.size,
                    (Change::Freed(_), false) => {}
                }
                if let (Change::Made(_), Some(point)) = (change, point(&aligned, number, made)) {
                    held.entry(point).or_default().push((number, in_loops));
                }
            }
            for (group, mut sizes) in sizes {
                sizes.sort_unstable();
                let (usual, count) = loops.entry(group).or_default();
                usual.push((number, sizes[sizes.len() / 2]));
                count.push((number, sizes.len() as u64));
            }
        }
        let of_loops = loops.values().flat_map(|(usual, count)| [usual, count]);
        let mut sizes =
            Sizes::new(&shapes, dims, !loops.is_empty(), columns.values().chain(of_loops));
        let (mut kinds, mut numbers) = (Vec::new(), HashMap::new());
        let mut kind = |series| {
            *numbers.entry(series).or_insert_with(|| {
                kinds.push(sizes.of(series));
                kinds.len() - 1
            })
        };
        let kind_of = columns.iter().map(|(&column, series)| (column, kind(series))).collect();
        Self { aligned, sizes, kinds, kind_of, held, loops }
    }

    fn kind(&self, made: &Allocation) -> Option<usize> {
        self.kind_of.get(&(made.group, made.turn)).copied()
    }

    /// What loops hold at a change, if it could be a peak: an allocation with no other right after.
    fn held_at(&self, Place { step, change }: Place) -> Option<&Series> {
        let changes = &self.aligned.steps[step].changes;
        let Change::Made(at) = changes[change] else { return None };
        let point_of =
            |at: usize| point(&self.aligned, step, &self.aligned.steps[step].allocations[at]);
        match changes.get(change + 1) {
            Some(&Change::Made(next)) if point_of(next).is_some() => None,
            _ => {
                // Too few steps may have this point to fit anything. Loops held much the same before.
                let is_common = |held: &&Series| {
                    2 * held.len() > self.aligned.steps.len() || held.iter().all(|each| each.1 == 0)
                };
                let own = self.held.get(&point_of(at)?)?;
                let earlier = (0..at).rev().filter_map(|at| self.held.get(&point_of(at)?));
                Some([own].into_iter().chain(earlier).find(is_common).unwrap_or(own))
            }
        }
    }

    /// The places that are the fullest at some sample.
    fn peaks(&mut self, setting: &Setting<'_>) -> Vec<Place> {
        let values: Vec<_> =
            setting.samples.iter().map(|&shape| self.sizes.table.values(shape)).collect();
        let wastes = f64::from(setting.gpu.is_some_and(|gpu| !gpu.expandable_segments));
        let size = |kind: &Scaled, values: &[f64]| {
            kind.at(values) + wastes * most_waste(kind.at(values)) / 2.0
        };
        let sizes: Vec<Vec<_>> = self
            .kinds
            .iter()
            .map(|kind| values.iter().map(|values| size(kind, values)).collect())
            .collect();
        let mut in_loops = HashMap::<Series, Vec<f64>>::new();
        let mut best = vec![(-1.0, Place::default()); values.len()];
        // Most steps differ only in their sizes, and a moment is known by what is live at it.
        let mut seen = HashSet::new();
        for step in 0..self.aligned.steps.len() {
            let (mut live, mut added) =
                (vec![0_i32; self.kinds.len()], vec![0_i32; self.kinds.len()]);
            let mut totals = vec![0.0; values.len()];
            for change in 0..self.aligned.steps[step].changes.len() {
                let (at, by) = match self.aligned.steps[step].changes[change] {
                    Change::Made(at) => (at, 1),
                    Change::Freed(at) => (at, -1),
                };
                self.kind(&self.aligned.steps[step].allocations[at])
                    .inspect(|&kind| live[kind] += by);
                let place = Place { step, change };
                let Some(held) = self.held_at(place).cloned() else { continue };
                if !seen.insert((live.clone(), held.clone())) {
                    continue;
                }
                for ((sizes, now), added) in
                    sizes.iter().zip(&live).zip(&mut added).filter(|((_, now), added)| now != added)
                {
                    let more = f64::from(now - std::mem::replace(added, *now));
                    totals.iter_mut().zip(sizes).for_each(|(total, size)| *total += more * size);
                }
                let in_loops = in_loops.entry(held).or_insert_with_key(|held| {
                    let moment = Moment { bytes: self.sizes.sum(held), blocks: Vec::new() };
                    values.iter().map(|values| moment.at(values)).collect()
                });
                for ((best, total), in_loops) in best.iter_mut().zip(&totals).zip(in_loops) {
                    if total + *in_loops > best.0 {
                        *best = (total + *in_loops, place);
                    }
                }
            }
        }
        let mut places: Vec<_> =
            best.into_iter().filter(|best| best.0 >= 0.0).map(|best| best.1).collect();
        places.sort_unstable();
        places.dedup();
        places
    }

    fn moment(&mut self, place: Place, setting: &Setting<'_>) -> Moment {
        let step = &self.aligned.steps[place.step];
        let (mut live, mut in_loops) = (vec![0.0; self.kinds.len()], BTreeMap::<usize, f64>::new());
        for change in &step.changes[..=place.change] {
            let (made, by) = match *change {
                Change::Made(at) => (&step.allocations[at], 1.0),
                Change::Freed(at) => (&step.allocations[at], -1.0),
            };
            match self.kind(made) {
                Some(kind) => live[kind] += by,
                None => *in_loops.entry(made.group).or_default() += by,
            }
        }
        let held = self.held_at(place).cloned().unwrap_or_default();
        let mut terms = [self.sizes.sum(&held), vec![Scaled(setting.floor, ONE)]].concat();
        let mut blocks = Vec::new();
        for (&size, count) in self.kinds.iter().zip(live).filter(|&(_, count)| count > 0.0) {
            terms.push(Scaled(count * size.0, size.1));
            blocks.push(Blocks { count: Scaled(count, ONE), size });
        }
        for (group, live) in in_loops.into_iter().filter(|&(_, live)| live > 0.0) {
            let (size, all) = &self.loops[&group];
            let (size, all) = (self.sizes.of(size), self.sizes.of(all));
            let share = live / self.aligned.groups[group].counts[place.step] as f64;
            blocks.push(Blocks { count: Scaled(share * all.0, all.1), size });
        }
        merged(terms, blocks, setting)
    }
}

/// With like terms added up, and with the blocks that may waste more than a grain.
fn merged(mut terms: Vec<Scaled>, mut all: Vec<Blocks>, setting: &Setting<'_>) -> Moment {
    let remade =
        |&size: &u64| Blocks { count: Scaled(SHARE_REMADE, ONE), size: Scaled(size as f64, ONE) };
    all.extend(setting.remade.iter().map(remade));
    let mut blocks = Vec::<Blocks>::new();
    for Blocks { count, size } in all {
        let Some(gpu) = setting.gpu else { break };
        terms.push(Scaled(count.0 * GRAIN, count.1));
        match blocks.iter_mut().find(|other| other.size == size && other.count.1 == count.1) {
            Some(same) => same.count.0 += count.0,
            None if gpu.expandable_segments || (size.1 == ONE && size.0 <= SMALL) => {}
            None => blocks.push(Blocks { count, size }),
        }
    }
    let mut bytes = BTreeMap::<Value, f64>::new();
    terms.into_iter().for_each(|term| *bytes.entry(term.1).or_default() += term.0);
    Moment { bytes: bytes.into_iter().map(|(value, times)| Scaled(times, value)).collect(), blocks }
}

/// The fewest that come close enough to the fullest at every sample.
fn fewest(mut moments: Vec<Moment>, samples: &[Vec<f64>]) -> Vec<Moment> {
    let mut sizes: Vec<Vec<_>> = moments
        .iter()
        .map(|moment| samples.iter().map(|values| moment.at(values)).collect())
        .collect();
    let fullest = |sample: usize| sizes.iter().map(|sizes| sizes[sample]).fold(0.0, f64::max);
    let mut open: Vec<_> =
        (0..samples.len()).map(|sample| (sample, fullest(sample) / CLOSE_ENOUGH)).collect();
    let mut kept = Vec::new();
    while !open.is_empty() {
        let covered = |&at: &usize| {
            open.iter().filter(|&&(sample, least)| sizes[at][sample] >= least).count()
        };
        let Some(best) = (0..moments.len()).max_by_key(covered) else { break };
        let sizes = sizes.swap_remove(best);
        open.retain(|&(sample, least)| sizes[sample] < least);
        kept.push(moments.swap_remove(best));
    }
    kept
}

/// The formula, with no margin, and whether the step has a loop.
pub(super) fn fit(probes: &[(Shape, &Trace)], setting: &Setting<'_>) -> (Formula, bool) {
    let mut model = Model::new(probes, setting.dims);
    let mut moments: Vec<_> =
        model.peaks(setting).into_iter().map(|place| model.moment(place, setting)).collect();
    moments.push(merged(vec![Scaled(setting.floor, ONE)], Vec::new(), setting));
    let table = model.sizes.table;
    let samples: Vec<_> = setting.samples.iter().map(|&shape| table.values(shape)).collect();
    let formula = Formula {
        steps: [1; _],
        nodes: table.nodes,
        moments: fewest(moments, &samples),
        margin: 1.0,
    };
    (formula.trimmed(), !model.loops.is_empty())
}
