//! Turns one process's readings into its timeline. python/oomless/_agent/readings.py takes them.

use std::time::{SystemTime, UNIX_EPOCH};

use oomless_diagnose::Bytes;
use oomless_diagnose::record::{Allocator, Pair, Point, Timeline};
use serde::Deserialize;

/// This many steps are recorded as they were read. Later, each entry is thinned to a few points.
const WHOLE_STEPS: u64 = 2048;
const POINTS_IN_AN_ENTRY: usize = 24;
/// A peak that is higher by this factor is recorded at once: the next moment may be the last.
const NEW_PEAK: f64 = 1.02;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Reading {
    step: u64,
    /// Seconds since 1970.
    at: f64,
    /// The step has ended.
    ended: bool,
    held: Bytes,
    forward: Bytes,
    /// The peak counter, if it has moved, and whether this step's batch is what moved it.
    peak: Option<Bytes>,
    exact: bool,
    bytes: Bytes,
    shapes: Vec<Vec<u64>>,
    /// Without it, the figures are the host's.
    pub gpu: Option<GpuReading>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub(super) struct GpuReading {
    device: u32,
    pub counter: Bytes,
    reserved: Bytes,
    pub most_reserved: Bytes,
    slack: Bytes,
    /// Zero until it is known.
    capacity: Bytes,
}

impl Reading {
    pub fn allocator(&self) -> Option<Allocator> {
        let GpuReading { counter: peak, slack, capacity, .. } = self.gpu?;
        (self.ended && capacity.0 > 0).then_some(Allocator {
            floor: self.held,
            peak,
            slack,
            capacity,
        })
    }
}

/// The part of a timeline that is not yet in the record.
#[derive(Default)]
pub(crate) struct Unrecorded {
    timeline: Timeline,
    /// The time of the last point, and of the last entry in the record.
    latest: f64,
    recorded: f64,
    /// The highest recorded peaks of the host and the GPU.
    peaks: [Bytes; 2],
}

impl Unrecorded {
    /// `now` is in seconds from the start of the job.
    pub(super) fn add(&mut self, reading: Reading, now: f64) {
        let Reading { step, at, ended, held, forward, peak, exact, bytes, shapes, gpu } = reading;
        let clock = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        // The clock may have been set meanwhile.
        let seconds = ((now - (clock.as_secs_f64() - at)) * 1e3).round() / 1e3;
        self.latest = seconds.min(now).max(self.latest);
        let seen = held.max(forward);
        let point = Point {
            seconds: self.latest,
            step,
            held,
            peak: seen.max(peak.unwrap_or_default()),
            is_floor: ended,
            reserved: gpu.map(|gpu| gpu.reserved),
            capacity: gpu.map(|gpu| gpu.capacity).filter(|capacity| capacity.0 > 0),
        };
        let timeline = &mut self.timeline;
        timeline.device = gpu.map(|gpu| gpu.device).or(timeline.device);
        if gpu.is_some() { &mut timeline.gpu } else { &mut timeline.host }.push(point);
        // At the exit, a batch that was only loaded or evaluated says nothing of a step.
        if !shapes.is_empty() && (ended || exact || forward.0 > 0) {
            timeline.pairs.push(Pair {
                step,
                bytes,
                shapes,
                floor: ended.then_some(held),
                forward: Some(forward).filter(|forward| forward.0 > 0),
                peak: if exact { point.peak } else { seen },
                is_exact: exact,
            });
        }
    }

    /// Adds what was measured from outside, when `steps` were complete.
    pub fn add_host(&mut self, held: Bytes, steps: u64, seconds: f64) {
        self.latest = seconds;
        let step = steps.saturating_add(1);
        self.timeline.host.push(Point { seconds, step, held, peak: held, ..Point::default() });
    }

    /// What is new, if it is time to record it.
    pub fn take(&mut self, pid: u32, seconds: f64, now: bool) -> Option<Timeline> {
        let lists = [&self.timeline.host, &self.timeline.gpu];
        let step = lists.iter().filter_map(|points| Some(points.last()?.step)).max()?;
        let peaks = lists.map(|points| points.iter().map(|it| it.peak).max().unwrap_or_default());
        let has_risen = peaks.iter().zip(self.peaks).any(|(new, old)| *new > old * NEW_PEAK);
        if !(now || has_risen || seconds - self.recorded >= (seconds / 50.0).clamp(0.5, 10.0)) {
            return None;
        }
        self.recorded = seconds;
        self.peaks = [0, 1].map(|which| peaks[which].max(self.peaks[which]));
        let mut timeline = Timeline { pid, ..std::mem::take(&mut self.timeline) };
        if step > WHOLE_STEPS {
            timeline.thin(POINTS_IN_AN_ENTRY);
        }
        Some(timeline)
    }
}
