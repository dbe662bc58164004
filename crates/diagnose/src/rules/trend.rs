//! Tells a steady rise from a warm-up, a spike and noise.

use std::ops::Range;

use crate::record::Sample;

/// A rise shows as higher floors in successive parts of a window.
pub(super) const PARTS: usize = 5;
/// It must have used this share of the room that there was when it began.
const SHARE_OF_ROOM: f64 = 0.3;
const FEWEST_STEPS: u64 = 4;

/// What a rise is measured along.
pub(super) struct Axis {
    pub unit: &'static str,
    pub at: fn(&Sample) -> f64,
    /// The shortest rise that counts: from the start, and for one that begins later.
    shortest: f64,
    shortest_late: f64,
}

/// Steps go on for a while as a worker fills one huge batch, so a late rise must be longer.
pub(super) const STEPS: Axis = Axis {
    unit: "step",
    at: |sample| sample.steps as f64,
    shortest: FEWEST_STEPS as f64,
    shortest_late: 20.0,
};
pub(super) const BATCHES: Axis =
    Axis { unit: "batch", at: |sample| sample.batches as f64, ..STEPS };
/// A shorter rise may be one allocation being filled.
pub(super) const SECONDS: Axis =
    Axis { unit: "second", at: |sample| sample.seconds, shortest: 2.0, shortest_late: 2.0 };

impl Axis {
    /// The stretches up to the last sample in which to look for a rise, longest first.
    pub fn windows(&self, samples: &[Sample]) -> impl Iterator<Item = Range<f64>> {
        let [start, end] = [samples.first(), samples.last()].map(|at| at.map_or(0.0, self.at));
        // A leak may start late, with the first evaluation for instance.
        let later = std::iter::successors(Some((end - start) * 0.75), |span| Some(span * 0.75));
        Some(end - start)
            .filter(|&span| span >= self.shortest)
            .into_iter()
            .chain(later.take_while(|&span| span >= self.shortest_late))
            .map(move |span| end - span..end)
    }

    /// Which part of the window a sample is in.
    pub fn part(&self, window: &Range<f64>, sample: &Sample) -> usize {
        let share = ((self.at)(sample) - window.start) / (window.end - window.start);
        ((share * PARTS as f64) as usize).min(PARTS - 1)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Rise {
    pub amount: f64,
    /// How long it lasted, in `unit`s.
    pub span: f64,
    unit: &'static str,
}

impl Rise {
    /// The amount for each step, or batch or second where there are no steps.
    pub fn rate(&self) -> (f64, &'static str) {
        (self.amount / self.span, self.unit)
    }

    pub fn is_by_time(&self) -> bool {
        self.unit == SECONDS.unit
    }
}

/// The steady rise, if any, that took `value` toward `ceiling`.
pub(super) fn rise(
    samples: &[Sample],
    ceiling: f64,
    value: impl Fn(&Sample) -> f64,
) -> Option<Rise> {
    let top = samples.iter().map(&value).fold(0.0, f64::max);
    let reached = samples.iter().position(|sample| value(sample) >= top * 0.99)?;
    let (climb, last) = (&samples[..=reached], samples.last()?);
    // A cache that filled, and then served for long, is no leak.
    if last.steps.saturating_sub(climb[reached].steps) > climb[reached].steps / 2 + FEWEST_STEPS {
        return None;
    }
    let ceiling = ceiling.max(top);
    let working =
        &climb[climb.partition_point(|sample| sample.steps == 0 && sample.batches == 0)..];
    // The stretch at the end in which nothing was counted.
    let counts = |sample: &Sample| (sample.steps, sample.batches);
    let moved = climb.iter().rposition(|sample| counts(sample) != counts(&climb[reached]));
    let still = &climb[moved.map_or(0, |index| index + 1)..];
    [(working, &STEPS), (working, &BATCHES), (still, &SECONDS)].into_iter().find_map(
        |(samples, axis)| {
            axis.windows(samples).find_map(|window| {
                let [first, .., last] = rising_floors(samples, axis, &window, &value)?;
                let amount = value(last) - value(first);
                let matters =
                    amount >= (ceiling - value(first)) * SHARE_OF_ROOM && amount >= ceiling * 0.02;
                let span = (axis.at)(last) - (axis.at)(first);
                matters.then_some(Rise { amount, span, unit: axis.unit })
            })
        },
    )
}

/// The lowest sample in each part of the window, if they rise steadily.
pub(super) fn rising_floors<'a>(
    samples: &'a [Sample],
    axis: &Axis,
    window: &Range<f64>,
    value: impl Fn(&Sample) -> f64,
) -> Option<[&'a Sample; PARTS]> {
    let mut lowest: [Option<&Sample>; PARTS] = [None; PARTS];
    for sample in samples.iter().filter(|sample| (axis.at)(sample) >= window.start) {
        let floor = &mut lowest[axis.part(window, sample)];
        *floor = floor.filter(|floor| value(floor) <= value(sample)).or(Some(sample));
    }
    let floors: Vec<_> = lowest.into_iter().collect::<Option<_>>()?;
    let amount = value(floors[PARTS - 1]) - value(floors[0]);
    let gains: Vec<_> =
        floors.windows(2).map(|pair| (value(pair[1]) - value(pair[0])) / amount).collect();
    let is_steady = gains.iter().filter(|&&gain| gain > 0.08).count() >= PARTS - 2
        && gains.iter().all(|gain| (-0.05..0.6).contains(gain));
    floors.try_into().ok().filter(|_| is_steady && amount > 0.0)
}
