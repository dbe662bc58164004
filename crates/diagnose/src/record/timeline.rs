//! One process's memory through the run, thinned so that no spike and no floor is lost.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Record;
use crate::Bytes;

/// The points that all the processes that train may have together, of each kind of memory.
const SHARED_POINTS: usize = 24_576;
const MOST_POINTS: usize = 4096;
/// A process that does not train, such as a DataLoader worker, has this many.
const FEWEST_POINTS: usize = 96;
/// For each pair, a timeline has this many points.
const POINTS_TO_A_PAIR: usize = 8;
/// Of a thinned list, one part in this many is its newest items, untouched.
const RECENT_PART: usize = 8;
/// The same bounds for all earlier attempts together.
const OUTLINE_POINTS: (usize, usize, usize) = (4096, 16, 512);

/// One reading of host or GPU memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Point {
    pub seconds: f64,
    /// The step that had just ended or was under way, counted from 1.
    pub step: u64,
    /// What was held at this moment.
    pub held: Bytes,
    /// The most that was seen since the reading before.
    pub peak: Bytes,
    /// The step had just ended, so `held` is the floor between steps.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_floor: bool,
    /// What PyTorch's allocator had of the card, and what it could have had.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reserved: Option<Bytes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity: Option<Bytes>,
}

/// A step's largest batch, and the memory of that step: the GPU's if the process uses one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pair {
    pub step: u64,
    pub bytes: Bytes,
    /// The shapes of its first few tensors.
    pub shapes: Vec<Vec<u64>>,
    /// What was held after the step. `None` if the process ended in it.
    pub floor: Option<Bytes>,
    /// The most that was held as a backward pass began.
    pub forward: Option<Bytes>,
    /// The most that was seen. It is a lower bound unless `is_exact`.
    pub peak: Bytes,
    /// The step raised the peak counter.
    pub is_exact: bool,
}

/// Each list is oldest first. As an event, it holds only what is new.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Timeline {
    pub pid: u32,
    /// The card that `gpu` is of: the process's fullest, as it numbers them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<u32>,
    /// For a fork that does not train, only the pages that are its own.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub host: Vec<Point>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gpu: Vec<Point>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pairs: Vec<Pair>,
}

impl Timeline {
    /// The GPU's readings at the ends of steps.
    pub fn gpu_steps(&self) -> impl DoubleEndedIterator<Item = &Point> {
        self.gpu.iter().filter(|point| point.is_floor)
    }

    /// Thins each list that has more than `most` points.
    pub fn thin(&mut self, most: usize) {
        thin_points(&mut self.host, most);
        thin_points(&mut self.gpu, most);
        thin_pairs(&mut self.pairs, (most / POINTS_TO_A_PAIR).max(OUTLINE_POINTS.1));
    }
}

/// Enough of an earlier attempt to draw it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Outline {
    /// The whole job's.
    pub host: Vec<Point>,
    /// That of the process with the highest peak.
    pub gpu: Vec<Point>,
}

impl Outline {
    pub(super) fn thin_all(outlines: &mut [Self]) {
        let (shared, fewest, most) = OUTLINE_POINTS;
        let most = (shared / outlines.len().max(1)).clamp(fewest, most);
        for outline in outlines {
            thin_points(&mut outline.host, most);
            thin_points(&mut outline.gpu, most);
        }
    }
}

impl Record {
    pub fn outline(&self) -> Outline {
        let host = self.samples.iter().map(|sample| Point {
            seconds: sample.seconds,
            step: sample.steps.saturating_add(1),
            held: sample.total(),
            peak: sample.total(),
            ..Point::default()
        });
        // A sample with no process is of a job that has gone.
        let host = host.zip(&self.samples).filter(|(_, sample)| sample.processes > 0);
        let gpus = self.timelines.values().map(|timeline| &timeline.gpu);
        let gpu = gpus.max_by_key(|points| points.iter().map(|point| point.peak).max());
        Outline { host: host.map(|both| both.0).collect(), gpu: gpu.cloned().unwrap_or_default() }
    }

    /// A timeline lasts as long as its process is kept.
    pub(super) fn extend_timeline(&mut self, new: Timeline) {
        if !self.processes.contains_key(&new.pid) {
            return;
        }
        let timeline = self.timelines.entry(new.pid).or_default();
        (timeline.pid, timeline.device) = (new.pid, new.device.or(timeline.device));
        timeline.host.extend(new.host);
        timeline.gpu.extend(new.gpu);
        timeline.pairs.extend(new.pairs);

        let trains = |pid: &u32| self.processes.get(pid).is_some_and(|it| it.has_trained());
        let trainers = self.processes.values().filter(|process| process.has_trained()).count();
        let share = (SHARED_POINTS / trainers.max(1)).clamp(FEWEST_POINTS, MOST_POINTS);
        for (pid, timeline) in &mut self.timelines {
            timeline.thin(if trains(pid) { share } else { FEWEST_POINTS });
        }
    }
}

/// Stretches of time and of steps are powers of two wide, so each thinning merges whole ones.
fn thin_points(points: &mut Vec<Point>, most: usize) {
    if points.len() <= most {
        return;
    }
    let millis = |point: &Point| (point.seconds * 1e3) as u64;
    let bits = |of: &dyn Fn(&Point) -> u64| {
        let (least, most) = (points.iter().map(of).min(), points.iter().map(of).max());
        (most.unwrap_or(0) - least.unwrap_or(0)).max(1).ilog2() + 1
    };
    let (time_bits, step_bits) = (bits(&millis), bits(&|point| point.step));
    let part = |value: u64, bits: u32, fineness: u32| {
        value.checked_shr(bits.saturating_sub(fineness)).unwrap_or(0)
    };
    keep_extremes(
        points,
        most,
        |point, fine| (part(millis(point), time_bits, fine), part(point.step, step_bits, fine)),
        |point| {
            let reserved = point.reserved.unwrap_or_default();
            // A floor between steps goes before any other low reading.
            let floor = if point.is_floor { u64::MAX - point.held.0 } else { 0 };
            [point.peak.0, u64::MAX - point.held.0, floor, reserved.0]
        },
    );
}

/// Batches are grouped by size, on a scale of ratios.
fn thin_pairs(pairs: &mut Vec<Pair>, most: usize) {
    keep_extremes(
        pairs,
        most,
        |pair, fine| (((pair.bytes.0 as f64).log2() * 2f64.powi(fine as i32 - 6)) as u64, 0),
        |pair| [pair.peak.0, u64::MAX - pair.peak.0, pair.bytes.0, u64::MAX - pair.bytes.0],
    );
}

/// If there are over `most` items, keeps the first, the newest, and the highest of each group by
/// each of `merits`. The groups are the finest that leave room to grow.
fn keep_extremes<T>(
    items: &mut Vec<T>,
    most: usize,
    group: impl Fn(&T, u32) -> (u64, u64),
    merits: impl Fn(&T) -> [u64; 4],
) {
    if items.len() <= most {
        return;
    }
    let old = items.len() - (most / RECENT_PART).max(1);
    let mut kept: BTreeSet<usize> = (0..old).collect();
    for fineness in (0..=most.max(1).ilog2() + 4).rev() {
        let mut groups = BTreeMap::<_, [(u64, Reverse<usize>); 4]>::new();
        for &index in &kept {
            let merits = merits(&items[index]).map(|merit| (merit, Reverse(index)));
            let best = groups.entry(group(&items[index], fineness)).or_insert(merits);
            *best = std::array::from_fn(|which| best[which].max(merits[which]));
        }
        let best = groups.into_values().flat_map(|best| {
            // A merit that none of the group has, or that all have alike, chooses nothing new.
            let chosen = best.into_iter().enumerate();
            chosen.filter(|(which, (merit, _))| *which == 0 || *merit > 0).map(|(_, it)| it.1.0)
        });
        kept = best.chain([0]).collect();
        if kept.len() <= most * 5 / RECENT_PART {
            break;
        }
    }
    let mut indices = 0..;
    items.retain(|_| indices.next().is_some_and(|index| index >= old || kept.contains(&index)));
}
