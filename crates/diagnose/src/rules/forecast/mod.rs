//! What will run out if the job goes on as it is, and when.

mod course;
mod forecaster;
mod gauges;
#[cfg(test)]
mod tests;
mod words;

use course::Course;
pub use forecaster::Forecaster;
use gauges::Gauge;

use super::case::{self, Case};
use super::patterns;
use super::trend::{Axis, BATCHES, SECONDS, STEPS};
use crate::record::{Holder, Record, Sample};
use crate::{Confidence, Finding, Pattern};

/// The share of the room that a rise must have taken, if a variable grows with it at each step.
const SHARE: f64 = 0.25;
/// With no such variable or no steps, it is more likely to be a warm-up or loading.
const DOUBTFUL_SHARE: f64 = 0.35;
/// A cache is meant to fill.
const CACHE_SHARE: f64 = 0.8;
/// No warm-up is straight for an hour, so then this much is enough.
const LASTING_SHARE: f64 = 0.1;
const LASTING_SECONDS: f64 = 3600.0;
const FEWEST_COUNTED: f64 = 8.0;
/// With no agent, a shorter rise in memory is taken for start-up.
const START_UP_SECONDS: f64 = 10.0;

struct Forecast<'a> {
    gauge: Gauge,
    course: Course,
    holder: Option<&'a Holder>,
}

/// The soonest forecast for each resource that has one, soonest first.
fn forecasts<'a>(case: &Case<'a>, run: &Record, samples: &[Sample]) -> Vec<Forecast<'a>> {
    let stretches = stretches(run, samples);
    let forecast = |gauge: Gauge| {
        let mut moving = stretches.iter().filter(|(samples, _)| has_moved(samples, &gauge));
        moving.find_map(|&(samples, axis)| {
            axis.windows(samples).find_map(|window| {
                let course = Course::over(&window, samples, axis, &gauge)?;
                let holder = gauge.holder(case, course.gain);
                Some(Forecast { gauge, course, holder }).filter(Forecast::is_due)
            })
        })
    };
    let mut all: Vec<_> =
        gauges::gauges(case, run, samples).into_iter().filter_map(forecast).collect();
    all.sort_by(|a, b| a.course.seconds_left().total_cmp(&b.course.seconds_left()));
    let mut names = std::collections::BTreeSet::new();
    all.retain(|forecast| names.insert(forecast.gauge.name));
    all
}

/// The samples that can show a leak, and what to measure it along.
fn stretches<'a>(run: &Record, samples: &'a [Sample]) -> Vec<(&'a [Sample], &'static Axis)> {
    if !case::agent_loaded(run) {
        return vec![(samples, &SECONDS)];
    }
    // Before the first step or batch the job is loading. Counts start again with a new training.
    let since_start = |samples: &'a [Sample], at: fn(&Sample) -> f64| {
        let is_start = |pair: &[Sample]| at(&pair[0]) == 0.0 || at(&pair[1]) < at(&pair[0]) / 2.0;
        &samples[samples.windows(2).rposition(is_start).map_or(0, |index| index + 1)..]
    };
    let stepping = since_start(samples, STEPS.at);
    // An evaluation, or a job with no optimizer.
    let steps = samples.last().map(|last| last.steps);
    let still = samples.iter().rposition(|sample| Some(sample.steps) != steps);
    let unstepped = since_start(&samples[still.map_or(0, |index| index + 1)..], BATCHES.at);
    vec![(stepping, &STEPS), (unstepped, &BATCHES)]
}

/// Most gauges of most jobs are dismissed here, in one pass.
fn has_moved(samples: &[Sample], gauge: &Gauge) -> bool {
    let values = samples.iter().map(|sample| gauge.value(sample));
    let (low, high) = values.fold((f64::MAX, 0.0), |(low, high), at| (at.min(low), at.max(high)));
    high - low >= (gauge.ceiling() - low) * LASTING_SHARE
}

impl Forecast<'_> {
    /// Whether it has gone far enough to be spoken of.
    fn is_due(&self) -> bool {
        let Self { gauge, course, holder } = self;
        let share = match holder {
            Some(holder) if holder.cache => CACHE_SHARE,
            _ if course.seconds >= LASTING_SECONDS => LASTING_SHARE,
            Some(_) if course.axis.unit == STEPS.unit => SHARE,
            _ => DOUBTFUL_SHARE,
        };
        let has_lasted = match self.is_by_time() {
            true => gauge.is_count() || course.seconds >= START_UP_SECONDS,
            false => course.span >= FEWEST_COUNTED,
        };
        has_lasted && course.share >= share && course.gain > gauge.queue as f64 * 1.5
    }

    fn is_by_time(&self) -> bool {
        self.course.axis.unit == SECONDS.unit
    }
}

/// The job ended well, and would not have if it had been longer.
pub(super) fn still_leaking(case: &Case<'_>) -> Option<Finding> {
    let rehearsed = case.processes().any(|process| process.rehearsed.is_some());
    let run = case.run.filter(|_| case.ended_well() && !rehearsed)?;
    // What comes after the last step is saving and tearing down.
    let steps = run.samples.last()?.steps;
    let training = &run.samples[..run.samples.iter().rposition(|at| at.steps < steps)? + 1];
    let mut forecasts = forecasts(case, run, training).into_iter();
    let forecast = forecasts.find(|forecast| forecast.course.axis.unit == STEPS.unit)?;
    let Forecast { gauge, course, holder } = &forecast;
    let finding = Finding::new(gauge.cause)
        .pattern(Pattern::Leak)
        .headed(format!("the job ended well, but was running out of {}", gauge.name))
        .figure(if gauge.is_count() { "limit" } else { "capacity_bytes" }, gauge.limit)
        .figure("limit_step", course.end() as u64)
        .because(forecast.in_hindsight())
        .unsure(
            Confidence::Medium,
            "A cache that was still filling looks the same. A longer run would tell.",
        );
    Some(match holder {
        Some(holder) => patterns::describe_holder(holder, finding),
        None => finding.fix("look for what the loop keeps, before running it for longer"),
    })
}
