//! Carries a steady rise forward to the limit.

use std::ops::{Range, RangeInclusive};

use super::gauges::Gauge;
use crate::record::Sample;
use crate::rules::trend::{self, Axis, PARTS};

/// The later rate of a straight line, over its earlier one. A cache's falls as its hits rise.
const STRAIGHT: RangeInclusive<f64> = 0.8..=1.25;
/// The same for a shorter stretch, which is noisier.
const ROUGHLY: RangeInclusive<f64> = 0.7..=1.45;

/// Lengths and positions are along `axis`.
#[derive(Clone, Copy)]
pub(super) struct Course {
    pub axis: &'static Axis,
    pub rate: f64,
    /// How long the rise has lasted.
    pub span: f64,
    pub seconds: f64,
    /// Where the job is, and how far it has to go.
    pub now: f64,
    pub left: f64,
    /// How much the rise has taken that the job never held before, and what share of the room.
    pub gain: f64,
    pub share: f64,
}

impl Course {
    pub fn end(&self) -> f64 {
        self.now + self.left
    }

    pub fn seconds_left(&self) -> f64 {
        self.left * self.seconds / self.span
    }

    /// The course over a window that ends with `samples`, if it is straight and still rising.
    pub fn over(
        window: &Range<f64>,
        samples: &[Sample],
        axis: &'static Axis,
        gauge: &Gauge,
    ) -> Option<Self> {
        let (at, value) = (axis.at, |sample: &Sample| gauge.value(sample));
        let (before, within) =
            samples.split_at(samples.partition_point(|sample| at(sample) < window.start));
        let (first, last) = (within.first()?, within.last()?);
        let floors = trend::rising_floors(within, axis, window, value)?;
        let [a, b, c, _, e] = floors.map(|floor| gauge.measured(within, floor));
        let slope = |from, to| (value(to) - value(from)) / (at(to) - at(from));
        // The first part may hold the end of a warm-up.
        let rate = slope(b, e);
        let floor = |sample: &Sample| value(e) + rate * (at(sample) - at(e));
        let (span, later) = (at(last) - at(first), slope(c, e));
        if !STRAIGHT.contains(&(later / slope(a, c))) || !ROUGHLY.contains(&(later / slope(b, c))) {
            return None;
        }

        // It is the peak of a step or an epoch that meets the limit. One that came once may not recur.
        let mut peaks = [0.0_f64; PARTS];
        for sample in within {
            let peak = &mut peaks[axis.part(window, sample)];
            *peak = peak.max(value(sample) - floor(sample));
        }
        peaks.sort_by(f64::total_cmp);
        let high = floor(last) + peaks[PARTS - 2];
        // The floors lag, so only the newest sample shows that it has just stopped or sped up.
        let slack = rate * span * 0.1;
        let is_on_course = (floor(last) - slack..=high + slack).contains(&value(last));
        let room = gauge.ceiling() - high;
        // Each epoch may climb the same slope again.
        let gain = (rate * span).min(high - usual_high(before, gauge));
        (is_on_course && room > 0.0 && gain > 0.0).then(|| Self {
            axis,
            rate,
            span,
            seconds: last.seconds - first.seconds,
            now: at(last),
            left: room / rate,
            gain,
            share: gain / (gain + room),
        })
    }
}

/// What nine samples in ten are below.
fn usual_high(samples: &[Sample], gauge: &Gauge) -> f64 {
    let mut values: Vec<_> = samples.iter().map(|sample| gauge.value(sample)).collect();
    match values.len() {
        0 => 0.0,
        count => *values.select_nth_unstable_by(count * 9 / 10, f64::total_cmp).1,
    }
}
