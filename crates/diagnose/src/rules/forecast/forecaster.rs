//! Decides when a running job's forecasts are worth a line.

use std::collections::BTreeMap;

use super::{Course, Forecast, Gauge, forecasts, words};
use crate::record::{Record, Sample};
use crate::rules::case::Case;

/// The record is read again when the job is a hundredth older, and at least this often.
const LONGEST_WAIT: f64 = 5.0;
/// A forecast is given again if the way to the limit proves this many times longer or shorter.
const LARGE_CHANGE: f64 = 2.0;
const MOST_REVISIONS: u32 = 3;
/// Use that is level this near its limit is held there by the limit.
const AT_LIMIT: f64 = 0.9;

/// Follows a growing record. The same records give the same lines.
#[derive(Default)]
pub struct Forecaster {
    next_look: f64,
    standing: BTreeMap<&'static str, Standing>,
}

/// A forecast that was given.
struct Standing {
    gauge: Gauge,
    course: Course,
    revisions: u32,
    /// Where the job was when it was last seen to rise.
    rose_at: f64,
}

impl Forecaster {
    /// The lines that the user should read now. It is cheap enough to call after every sample.
    pub fn news(&mut self, run: &Record) -> Vec<String> {
        let Some(last) = run.samples.last().filter(|last| last.seconds >= self.next_look) else {
            return Vec::new();
        };
        self.next_look = last.seconds + (last.seconds / 100.0).min(LONGEST_WAIT);
        let forecasts = forecasts(&Case::of_run(run), run, &run.samples);
        let mut lines: Vec<_> = forecasts.iter().filter_map(|now| self.announce(now)).collect();
        self.standing.retain(|_, standing| {
            // The count has started again, so the training that it was about is over.
            if (standing.course.axis.at)(last) < standing.course.now / 2.0 {
                return false;
            }
            let is_level = standing.has_levelled_off(&run.samples, last);
            lines.extend(is_level.then(|| words::withdrawal(&standing.gauge)));
            !is_level
        });
        lines
    }

    fn announce(&mut self, forecast: &Forecast<'_>) -> Option<String> {
        let Forecast { gauge, course, .. } = *forecast;
        let mut revisions = 0;
        if let Some(standing) = self.standing.get_mut(gauge.name) {
            let said = standing.course;
            let change = if said.axis.unit == course.axis.unit {
                standing.rose_at = course.now;
                (course.end() - said.now) / said.left
            } else {
                course.seconds_left() / said.seconds_left()
            };
            let is_small = (1.0 / LARGE_CHANGE..LARGE_CHANGE).contains(&change);
            if is_small || standing.revisions == MOST_REVISIONS {
                return None;
            }
            revisions = standing.revisions + 1;
        }
        self.standing
            .insert(gauge.name, Standing { gauge, course, revisions, rose_at: course.now });
        Some(forecast.line())
    }
}

impl Standing {
    /// For half as long as the rise had lasted, it has gained little on its highest point.
    fn has_levelled_off(&mut self, samples: &[Sample], last: &Sample) -> bool {
        let Self { gauge, course, rose_at, .. } = *self;
        let at = course.axis.at;
        let since = at(last) - rose_at;
        if since < course.span / 2.0 {
            return false;
        }
        self.rose_at = at(last);
        let top = |samples: &[Sample]| samples.iter().map(|at| gauge.value(at)).fold(0.0, f64::max);
        let split = samples.iter().rposition(|sample| at(sample) <= rose_at).map_or(0, |at| at + 1);
        let (before, after) = (top(&samples[..split]), top(&samples[split..]));
        after - before < course.rate * since * 0.2 && after < gauge.ceiling() * AT_LIMIT
    }
}
