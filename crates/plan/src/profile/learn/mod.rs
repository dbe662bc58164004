//! Learns a profile from traced steps. The caller runs each shape that it is asked for.
//!
//! After a warm-up come small probes, which are fitted. Then come checks. Each is predicted, run and
//! fitted in turn, and fails if it needs more than was predicted or raises the formula at any other
//! shape. A failed check calls for more.

mod align;
mod exact;
mod moments;
mod regress;
mod shapes;
mod sizes;
mod table;

use std::collections::{HashMap, VecDeque};

use oomless_diagnose::Bytes;

use super::formula::Formula;
use super::{Dim, MAX_DIMS, MadeFor, Profile, ProfileError, check_dims};
use moments::{CLOSE_ENOUGH, Setting};
use shapes::Shapes;
pub use shapes::{Lengths, Shape};

/// By the number of dimensions.
const PROBES: [usize; MAX_DIMS] = [9, 11, 16];
const MOST_STEPS: [usize; MAX_DIMS] = [20, 20, 32];
/// A loop's memory is a sum of several terms, which takes this many times as many.
const MORE_FOR_A_LOOP: usize = 2;
const MOST_LENGTH: u32 = 1 << 28;
/// For the moments between samples, and for scratch space that follows no rule.
const MARGIN: f64 = CLOSE_ENOUGH * 1.002;
/// How far a check may raise the formula and still pass.
const DRIFT: f64 = 1.005;
/// How many checks in a row must pass after one has failed.
const PASSES: usize = 2;
/// If they never do, the last ones' error becomes a margin, up to this.
const MOST_DOUBT: f64 = 1.15;
/// The checks with large batches, where kernels begin to take scratch space. A GPU has time for more.
const LARGE_ON_A_GPU: &[u32] = &[67, 383];
const LARGE_ON_THE_CPU: &[u32] = &[13];
/// They take no more than this share of the room that a single example leaves.
const SHARE_OF_THE_ROOM: f64 = 1.0 / 3.0;

/// An allocation, or with a size of 0 its end.
#[derive(Clone, Copy, Debug)]
pub struct Event {
    /// The same number for the same place in torch, in every step.
    pub label: u32,
    /// Which of the step's outermost operations it happened in.
    pub call: u32,
    pub address: u64,
    pub size: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Trace {
    /// The bytes that were there before the step.
    pub floor: u64,
    pub events: Vec<Event>,
}

impl Trace {
    fn peak(&self) -> u64 {
        let (mut live, mut now, mut most) = (HashMap::new(), 0, 0);
        for event in &self.events {
            now = now + event.size - live.insert(event.address, event.size).unwrap_or(0);
            most = most.max(now);
        }
        self.floor + most
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Gpu {
    /// What it has for tensors.
    pub room: u64,
    pub expandable_segments: bool,
}

pub enum Outcome {
    /// The warm-up's trace is not looked at.
    Ran(Trace),
    OutOfMemory,
    /// The model does not take the shape.
    Refused,
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    WarmUp,
    Probe,
    LargeBatch(u32),
    Longest(u32),
    Shortest,
    Single,
    /// A further check, at a probe's shape.
    Again,
}

pub struct Profiler {
    dims: Vec<Dim>,
    shapes: Shapes,
    gpu: Option<Gpu>,
    /// The sizes of the tensors in the floor that the job will allocate anew.
    remade: Vec<u64>,
    queue: VecDeque<Purpose>,
    /// The steps run, and the probe shapes used up.
    steps: usize,
    drawn: usize,
    fitted: Vec<(Shape, Trace)>,
    /// A single example skips copies and keeps views, so it must not count for larger batches.
    single: Option<(Shape, Trace)>,
    formula: Option<Formula>,
    has_loop: bool,
    /// For each check, its shape and how many times too low the formula turned out to be.
    errors: Vec<(Shape, f64)>,
}

impl Profiler {
    pub fn new(dims: Vec<Lengths>, gpu: Option<Gpu>) -> Result<Self, ProfileError> {
        let named: Vec<_> = dims.iter().map(|dim| Dim::new(&dim.name, dim.largest)).collect();
        check_dims(&named)?;
        for Lengths { name, smallest, largest, step } in &dims {
            if *largest > MOST_LENGTH {
                return Err(ProfileError::Invalid(format!(
                    "the largest length of {name:?} must be at most {MOST_LENGTH}"
                )));
            }
            if *step == 0 || smallest > largest || !largest.is_multiple_of(*step) {
                return Err(ProfileError::Invalid(format!(
                    "the range of {name:?} must rise, through multiples of its step"
                )));
            }
        }
        let large = if gpu.is_some() { LARGE_ON_A_GPU } else { LARGE_ON_THE_CPU };
        let mut queue = VecDeque::from([Purpose::WarmUp]);
        queue.extend([Purpose::Probe].repeat(PROBES[dims.len() - 1]));
        queue.extend(large.iter().copied().map(Purpose::LargeBatch));
        queue.extend([Purpose::Longest(2), Purpose::Shortest, Purpose::Single]);
        Ok(Self {
            dims: named,
            shapes: Shapes::new(dims),
            gpu,
            remade: Vec::new(),
            queue,
            steps: 0,
            drawn: 0,
            fitted: Vec::new(),
            single: None,
            formula: None,
            has_loop: false,
            errors: Vec::new(),
        })
    }

    /// Tensors that are there before each step and that the job will make for itself, such as a new
    /// optimizer's state. Theirs may be larger blocks.
    pub fn allow_for(&mut self, sizes: Vec<u64>) {
        self.remade = sizes;
    }

    fn room(&self) -> Option<u64> {
        self.gpu.map(|gpu| gpu.room)
    }

    pub fn is_warm(&self) -> bool {
        self.queue.front() != Some(&Purpose::WarmUp)
    }

    /// The steps so far, and how many there will be if all goes well.
    pub fn progress(&self) -> (usize, usize) {
        (self.steps, self.steps + self.queue.len())
    }

    /// The shape to run now, or `None` when it is time to finish.
    pub fn shape(&self) -> Option<Shape> {
        Some(match *self.queue.front()? {
            Purpose::WarmUp => self.shapes.warm_up(),
            Purpose::Probe | Purpose::Again => self.shapes.probe(self.drawn),
            Purpose::LargeBatch(batch) => {
                let shape = self.shapes.middling(batch);
                let needs = |batch| {
                    self.formula.as_ref().map_or(0.0, |formula| formula.at(batch, &shape.lengths))
                };
                let most = self.room().map_or(f64::MAX, |room| {
                    needs(1) + (room as f64 - needs(1)) * SHARE_OF_THE_ROOM
                });
                Shape {
                    batch: (2..=batch).rev().find(|&batch| needs(batch) <= most).unwrap_or(2),
                    ..shape
                }
            }
            Purpose::Longest(batch) => self.shapes.longest(batch),
            Purpose::Shortest => self.shapes.shortest(),
            Purpose::Single => self.shapes.middling(1),
        })
    }

    /// Takes in what came of `shape`. Returns false if profiling cannot go on after that failure.
    pub fn record(&mut self, outcome: Outcome) -> bool {
        let (Some(shape), Some(purpose)) = (self.shape(), self.queue.pop_front()) else {
            return true;
        };
        self.steps += 1;
        self.drawn += usize::from(matches!(purpose, Purpose::Probe | Purpose::Again));
        let goes_on = match (outcome, purpose) {
            (Outcome::Ran(_), Purpose::WarmUp) => true,
            (Outcome::Ran(trace), Purpose::Probe) => {
                self.fitted.push((shape, trace));
                true
            }
            (Outcome::Ran(trace), _) if shape.batch == 1 => {
                self.single = Some((shape, trace));
                true
            }
            (Outcome::Ran(trace), _) => {
                // With no room for this batch, there is none for a larger one.
                if matches!(purpose, Purpose::LargeBatch(wanted) if shape.batch < wanted) {
                    self.queue.retain(|next| !matches!(next, Purpose::LargeBatch(_)));
                }
                self.check(shape, trace);
                true
            }
            // Batch norm refuses a single example, and convolutions a short one.
            (_, Purpose::Shortest | Purpose::Single)
            | (Outcome::OutOfMemory, Purpose::Longest(1)) => true,
            (Outcome::OutOfMemory, Purpose::Longest(_)) => self.retry(Purpose::Longest(1)),
            (Outcome::OutOfMemory, Purpose::LargeBatch(_)) => {
                shape.batch < 4 || self.retry(Purpose::LargeBatch(shape.batch / 2))
            }
            (Outcome::OutOfMemory, _) => self.shapes.shrink() && self.retry(purpose),
            (Outcome::Refused, _) => self.shapes.concede() && self.retry(purpose),
        };
        if goes_on {
            self.plan();
        }
        goes_on
    }

    fn retry(&mut self, purpose: Purpose) -> bool {
        self.queue.push_front(purpose);
        true
    }

    fn plan(&mut self) {
        let is_probing = matches!(self.queue.front(), Some(Purpose::WarmUp | Purpose::Probe));
        if !is_probing && self.formula.is_none() {
            let wanted = PROBES[self.dims.len() - 1] * MORE_FOR_A_LOOP;
            self.refit();
            if self.has_loop && self.fitted.len() < wanted {
                (self.fitted.len()..wanted).for_each(|_| self.queue.push_front(Purpose::Probe));
                self.formula = None;
            }
        }
        let most =
            MOST_STEPS[self.dims.len() - 1] * if self.has_loop { MORE_FOR_A_LOOP } else { 1 };
        if self.queue.is_empty() && self.doubt().is_some() && self.fitted.len() + 2 < most {
            self.queue.push_back(Purpose::Again);
        }
        // What is not expected to fit is not tried.
        if let (Some(&Purpose::Longest(batch)), Some(formula), Some(room)) =
            (self.queue.front(), &self.formula, self.room())
            && formula.at(batch, &self.shapes.longest(batch).lengths) > room as f64
        {
            self.queue.pop_front();
            self.queue.extend((batch > 1).then_some(Purpose::Longest(1)));
            self.plan();
        }
    }

    fn refit(&mut self) {
        let (formula, has_loop) = self.fit(None);
        (self.formula, self.has_loop) = (Some(formula), has_loop);
    }

    fn fit(&self, more: Option<&(Shape, Trace)>) -> (Formula, bool) {
        let probes = self.fitted.iter().chain(more);
        let probes: Vec<_> = probes.map(|(shape, trace)| (*shape, trace)).collect();
        let floor = probes.iter().map(|(_, trace)| trace.floor).max().unwrap_or(0) as f64;
        let setting = Setting {
            dims: self.dims.len(),
            floor,
            gpu: self.gpu,
            remade: &self.remade,
            samples: &self.shapes.samples(),
        };
        let (formula, has_loop) = moments::fit(&probes, &setting);
        (Formula { steps: self.shapes.steps(), margin: MARGIN, ..formula }, has_loop)
    }

    fn check(&mut self, shape: Shape, trace: Trace) {
        let at = |formula: &Formula, shape: &Shape| formula.at(shape.batch, &shape.lengths);
        let Some(before) = self.formula.clone() else { return };
        let error = trace.peak() as f64 / at(&before, &shape);
        self.fitted.push((shape, trace));
        self.refit();
        let after = self.formula.as_ref().unwrap_or(&before);
        let samples = self.shapes.samples();
        let drifts = samples.iter().map(|shape| at(after, shape) / at(&before, shape));
        let error = drifts.fold(error * DRIFT, f64::max) / DRIFT;
        self.errors.push((shape, error));
    }

    /// The worst of the last checks, if it failed.
    fn doubt(&self) -> Option<(Shape, f64)> {
        let last = self.errors.iter().rev().take(PASSES);
        last.copied().filter(|&(_, error)| error > 1.0).max_by(|a, b| a.1.total_cmp(&b.1))
    }

    pub fn describe(&self, shape: Shape) -> String {
        let lengths = self
            .dims
            .iter()
            .zip(shape.lengths)
            .map(|(dim, length)| format!(", {}={length}", dim.name));
        format!("batch={}{}", shape.batch, lengths.collect::<String>())
    }

    /// The profile, and what the user should know of it.
    pub fn finish(&self, made_for: MadeFor) -> Result<(Profile, Vec<String>), ProfileError> {
        let untrusted =
            |why: String| Err(ProfileError::Untrusted(format!("no profile can be trusted: {why}")));
        let Some(mut formula) = self.formula.clone().filter(|_| self.queue.is_empty()) else {
            return untrusted("it has not run all its steps".into());
        };
        if let Some(single) = &self.single {
            let (other, _) = self.fit(Some(single));
            let is_above = |shape: &Shape| {
                other.at(1, &shape.lengths) > formula.at(1, &shape.lengths) * CLOSE_ENOUGH
            };
            if self.shapes.samples().iter().any(is_above) {
                formula = formula.or_single(other);
            }
        }
        let mut notes = Vec::new();
        if let Some((shape, error)) = self.doubt() {
            let (shape, percent) = (self.describe(shape), (error - 1.0) * 100.0);
            if error > MOST_DOUBT {
                return untrusted(format!(
                    "after {} steps, a check at {shape} still raised the prediction by {percent:.0}%. \
                     Memory depends on more than the shape. Make `loss` take its worst case every time: \
                     no random lengths, skipped layers or routing by value",
                    self.steps
                ));
            }
            formula.margin *= error;
            notes.push(format!(
                "memory follows no exact rule, so {percent:.1}% more is allowed for"
            ));
        }
        // A loop can peak in mid-run, where no moment is.
        let short = |(shape, trace): &(Shape, Trace)| {
            trace.peak() as f64 / formula.at(shape.batch, &shape.lengths)
        };
        formula.margin *= self.fitted.iter().chain(&self.single).map(short).fold(1.0, f64::max);

        let longest = self.shapes.longest(1).lengths;
        if formula.at(1, &longest) == formula.at(u32::MAX, &longest) {
            return untrusted("memory does not grow with the batch. `loss` must build a batch of the size that it is given, on the model's device".into());
        }
        if let Some(room) = self.room().filter(|&room| formula.at(1, &longest) > room as f64) {
            notes.push(format!(
                "one example of the largest lengths needs {}, and the GPU has {} for tensors",
                Bytes(formula.at(1, &longest) as u64),
                Bytes(room)
            ));
        }
        let expandable_segments = self.gpu.is_some_and(|gpu| gpu.expandable_segments);
        let made_for = MadeFor { expandable_segments, ..made_for };
        Ok((Profile { made_for, dims: self.dims.clone(), formula }.checked()?, notes))
    }
}
