//! What the charts of a run show: its attempts end to end, against their limits.

use maud::{Markup, html};
use oomless_diagnose::record::{Outline, Point, Process, Record, Sample, Timeline};
use oomless_diagnose::{Bytes, Cause, Finding, Report};

use super::chart::{Chart, Curve, Look, Mark};
use super::scale::Unit;
use super::section;

/// Columns for the charts of the whole job.
const DETAIL: u32 = 600;
/// A lesser resource gets a chart once the job has used this share of it.
const WORTH_A_CHART: f64 = 0.5;
/// A curve that is within this factor of another would only hide it.
const APART: f64 = 1.05;
const PEAK_NOTE: &str = "A step's peak is exact where it set a record. Otherwise it is what was held as the backward pass began.";

pub struct Story<'a> {
    pub report: &'a Report,
    pub run: &'a Record,
    /// The earlier attempts, already moved to their places.
    earlier: Vec<Outline>,
    /// The steps and seconds that they took.
    offset: (u64, f64),
    /// The last step of the last attempt, which may be unfinished.
    last_step: u64,
    end: (u64, f64),
    restarts: Vec<Mark>,
    death: Option<Mark>,
}

/// A resource besides memory that can run out.
struct Gauge {
    title: &'static str,
    unit: Unit,
    causes: &'static [Cause],
    limit: Option<u64>,
    used: fn(&Sample) -> u64,
}

fn moved(points: &[Point], (steps, seconds): (u64, f64), last_step: u64) -> Vec<Point> {
    let step = |point: &Point| point.step.min(last_step).saturating_add(steps);
    points.iter().map(|it| Point { step: step(it), seconds: it.seconds + seconds, ..*it }).collect()
}

pub fn name(process: &Process) -> String {
    match (process.rank, process.is_worker) {
        (Some(rank), true) => format!("worker of rank {rank}"),
        (Some(rank), false) => format!("rank {rank}"),
        (None, true) => "worker".into(),
        (None, false) if process.has_trained() => "trainer".into(),
        (None, false) => "process".into(),
    }
}

fn highest(points: &[Point]) -> Option<Bytes> {
    points.iter().map(|point| point.peak).max()
}

impl<'a> Story<'a> {
    pub fn new(report: &'a Report, run: &'a Record) -> Self {
        let (mut earlier, mut restarts, mut offset) = (Vec::new(), Vec::new(), (0u64, 0.0));
        let first = run.restarts.count.saturating_sub(run.restarts.outlines.len() as u32);
        let attempts = run.restarts.latest.iter().zip(&run.restarts.outlines);
        for ((restart, outline), before) in attempts.zip(u64::from(first)..) {
            let steps = outline.host.iter().chain(&outline.gpu).map(|point| point.step).max();
            let steps = steps.unwrap_or(1).saturating_sub(1);
            let [host, gpu] = [&outline.host, &outline.gpu].map(|it| moved(it, offset, steps));
            earlier.push(Outline { host, gpu });
            offset = (offset.0.saturating_add(steps), offset.1 + restart.death.seconds);
            let label = format!("restart {}", before + 1);
            restarts.push(Mark { step: offset.0, seconds: offset.1, class: "restart", label });
        }
        let sampled = run.samples.iter().map(|sample| sample.steps);
        let steps = sampled.chain(run.processes.values().map(|it| it.steps)).max().unwrap_or(0);
        let last_step = steps.saturating_add((report.exit_code != Some(0)).into()).max(1);
        let seconds = run.samples.iter().map(|sample| sample.seconds).fold(0.0, f64::max);
        let end = (offset.0.saturating_add(last_step), offset.1 + seconds);
        let story = Self { report, run, earlier, offset, last_step, end, restarts, death: None };
        Self { death: story.death(), ..story }
    }

    pub fn seconds(&self) -> f64 {
        self.end.1
    }

    fn finding(&self) -> Option<&Finding> {
        self.report.findings.first()
    }

    fn figure(&self, name: &str) -> Option<u64> {
        *self.finding()?.figures.get(name)?
    }

    fn is_of_the_gpu(&self) -> bool {
        self.finding().is_some_and(|finding| {
            matches!(
                finding.cause,
                Cause::GpuCapacity
                    | Cause::GpuFragmentation
                    | Cause::GpuOtherProcess
                    | Cause::GpuHugeRequest
                    | Cause::GpuProcessCap
                    | Cause::GpuLibraryAlloc
            )
        })
    }

    pub fn timelines(&self) -> impl Iterator<Item = (&'a Process, &'a Timeline)> + Clone {
        let run = self.run;
        run.timelines.iter().filter_map(|(pid, timeline)| Some((run.processes.get(pid)?, timeline)))
    }

    /// The rank that failed first, or else the fullest.
    fn foremost(&self, points: fn(&Timeline) -> &[Point]) -> Option<(&'a Process, &'a Timeline)> {
        let rank = self.finding().and_then(|finding| finding.rank);
        let some = self.timelines().filter(|(_, timeline)| !points(timeline).is_empty());
        some.max_by_key(|(process, timeline)| {
            let failed = rank.is_some() && process.rank == rank && !process.is_worker;
            (failed, highest(points(timeline)))
        })
    }

    /// One process's own readings catch spikes that samples of the whole job miss.
    pub fn host_peak(&self) -> Option<Bytes> {
        let own = self.timelines().filter_map(|(_, timeline)| highest(&timeline.host));
        let earlier = self.earlier.iter().filter_map(|outline| highest(&outline.host));
        own.chain(earlier).chain(self.report.peak_host_bytes).max()
    }

    pub fn host_limit(&self) -> Option<(String, u64)> {
        let limits = &self.run.limits;
        let name = if limits.cgroup.is_some() { "container's limit" } else { "machine's RAM" };
        Some((name.into(), limits.memory().0)).filter(|limit| limit.1 > 0)
    }

    pub fn gpu_limit(&self, timeline: Option<&Timeline>) -> Option<(String, u64)> {
        let timeline = timeline.or(self.foremost(|it| &it.gpu).map(|both| both.1));
        let known = timeline?.gpu.iter().rev().find_map(|point| point.capacity);
        let card = || {
            let rehearsed = self.report.fit.as_ref().map(|fit| fit.card.usable_bytes.0);
            rehearsed.or(self.figure("capacity_bytes").filter(|_| self.is_of_the_gpu()))
        };
        let known = known.map(|capacity| ("room on the card".into(), capacity.0));
        known.or_else(|| Some(("the card".into(), card()?)))
    }

    fn placed(&self, points: &[Point]) -> Vec<Point> {
        moved(points, self.offset, self.last_step)
    }

    fn sampled(&self, value: impl Fn(&Sample) -> Option<u64>) -> Vec<Point> {
        let alive = self.run.samples.iter().filter(|sample| sample.processes > 0);
        let points = alive.filter_map(|sample| {
            let (step, peak) = (sample.steps.saturating_add(1), Bytes(value(sample)?));
            Some(Point { seconds: sample.seconds, step, peak, ..Point::default() })
        });
        self.placed(&points.collect::<Vec<_>>())
    }

    fn death(&self) -> Option<Mark> {
        let end = self.run.end.as_ref().filter(|end| end.exit_code != 0)?;
        // A process takes a while to go, and a launcher longer.
        let last_readings = self.timelines().filter_map(|(_, timeline)| timeline.gpu.last());
        let last_reading = last_readings.map(|point| point.seconds).reduce(f64::max);
        let last_reading = last_reading.filter(|_| self.is_of_the_gpu());
        let seconds = last_reading.map_or(self.end.1, |seconds| seconds + self.offset.1);
        let label = if end.interrupted { "stopped" } else { "died" }.into();
        Some(Mark { step: self.end.0, seconds, class: "died", label })
    }

    fn chart(&self, curves: Vec<Curve>, limit: Option<(String, u64)>, detail: u32) -> Chart {
        let marks = self.death.iter().chain(&self.restarts).cloned().collect();
        Chart { unit: Unit::Bytes, curves, limit, marks, end: self.end, detail }
    }

    fn spills(&self, process: &Process, timeline: &Timeline) -> Vec<Mark> {
        let spills = process.spills.iter().flat_map(|spills| &spills.steps);
        let marks = spills.filter_map(|spill| {
            let near = timeline.gpu.iter().min_by_key(|point| point.step.abs_diff(spill.step))?;
            let at = self.placed(&[Point { step: spill.step, ..*near }])[0];
            let label = format!("spilled {}", spill.peak_bytes);
            Some(Mark { step: at.step, seconds: at.seconds, class: "spill", label })
        });
        marks.collect()
    }

    /// One process's GPU memory, after that of `earlier` attempts.
    pub fn gpu_of(&self, of: (&Process, &Timeline), earlier: &[Outline], detail: u32) -> Chart {
        let own = self.placed(&of.1.gpu);
        let pieces = || earlier.iter().map(|outline| &outline.gpu).chain([&own]);
        // A reading outside a step, as at the exit, is a peak only if something had risen.
        let peak = |it: &Point| (it.is_floor || it.peak > it.held).then_some(it.peak.0);
        let has_steps = pieces().flatten().any(|point| point.is_floor);
        let last = own.last().copied();
        let curves = vec![
            Curve::new("step's peak", Look::Peak, pieces(), |it| {
                peak(it).or((!has_steps || Some(*it) != last).then_some(it.peak.0))
            }),
            Curve::new("between steps", Look::Floor, pieces(), |it| {
                it.is_floor.then_some(it.held.0)
            }),
            Curve::new("reserved", Look::Around, pieces(), |it| Some(it.reserved?.0)),
        ];
        let mut chart = self.chart(curves, self.gpu_limit(Some(of.1)), detail);
        chart.marks.extend(self.spills(of.0, of.1));
        chart
    }

    pub fn host_of(&self, timeline: &Timeline, detail: u32) -> Chart {
        let own = [self.placed(&timeline.host)];
        let curves = vec![
            Curve::new("held", Look::Peak, &own, |it| Some(it.peak.0)),
            Curve::new("between steps", Look::Floor, &own, |it| it.is_floor.then_some(it.held.0)),
        ];
        self.chart(curves, self.host_limit(), detail)
    }

    pub fn steps_caption(&self) -> &'static str {
        if self.earlier.is_empty() { "step" } else { "step, counting through all attempts" }
    }

    fn others(&self, name: &str, besides: u32, points: fn(&Timeline) -> &[Point]) -> Curve {
        let others = self.timelines().filter(|(process, _)| process.pid != besides);
        let pieces: Vec<_> = others.map(|(_, timeline)| self.placed(points(timeline))).collect();
        Curve::new(name, Look::Other, &pieces, |point| Some(point.peak.0))
    }

    fn gpu(&self) -> Option<Markup> {
        let (process, timeline) = self.foremost(|timeline| &timeline.gpu)?;
        let mut chart = self.gpu_of((process, timeline), &self.earlier, DETAIL);
        chart.curves.push(self.others("other processes' peaks", process.pid, |it| &it.gpu));
        let request = self.figure("requested_bytes").filter(|_| self.is_of_the_gpu());
        if let Some(request) = request.filter(|_| self.death.is_some()) {
            chart.marks[0].label += &format!(" asking for {}", Bytes(request));
        }
        let others = self.timelines().filter(|(other, _)| other.pid != process.pid);
        chart.marks.extend(others.flat_map(|(other, timeline)| self.spills(other, timeline)));
        let title = match process.rank {
            Some(rank) => format!("GPU memory of rank {rank}"),
            None => "GPU memory".into(),
        };
        Some(section(&title, PEAK_NOTE, chart.render(self.steps_caption())))
    }

    /// What the driver saw, which counts other jobs and whatever is outside PyTorch's allocator.
    fn cards(&self) -> Option<Markup> {
        let all = self.run.samples.iter().flat_map(|sample| &sample.gpus);
        let fullest = all.filter(|gpu| gpu.job != Some(Bytes(0)) || self.is_of_the_gpu());
        let fullest = fullest.max_by_key(|gpu| (gpu.job > Some(Bytes(0)), gpu.used))?;
        let on_it =
            |sample: &Sample| sample.gpus.iter().find(|it| it.index == fullest.index).cloned();
        let used = [self.sampled(|sample| Some(on_it(sample)?.used.0))];
        let job = [self.sampled(|sample| Some(on_it(sample)?.job?.0))];
        let curves = vec![
            Curve::new("in use", Look::Peak, &used, |point| Some(point.peak.0)),
            Curve::new("this job's part", Look::Second, &job, |point| Some(point.peak.0)),
        ];
        let chart = self.chart(curves, Some(("the card".into(), fullest.capacity.0)), DETAIL);
        let title = format!("GPU {}, as the driver saw it", fullest.index);
        Some(section(&title, "", chart.render(self.steps_caption())))
    }

    fn host(&self) -> Option<Markup> {
        let own = self.sampled(|sample| Some(sample.total().0));
        let pieces = self.earlier.iter().map(|outline| &outline.host).chain([&own]);
        pieces.clone().flatten().next()?;
        let peak = |point: &Point| Some(point.peak.0);
        let mut curves = vec![Curve::new("whole job", Look::Peak, pieces, peak)];
        // A lone process is the whole job, but for the spikes that only it saw.
        let is_apart = |(_, timeline): &(&Process, &Timeline)| {
            self.run.timelines.len() > 1 || timeline.host.iter().any(|it| it.peak > it.held * APART)
        };
        if let Some((process, timeline)) = self.foremost(|it| &it.host).filter(is_apart) {
            let own = [self.placed(&timeline.host)];
            curves.push(Curve::new(&name(process), Look::Second, &own, peak));
            curves.push(self.others("other processes", process.pid, |timeline| &timeline.host));
        }
        let limit = self.run.limits.memory();
        let used = self.run.samples.iter().map(|sample| sample.used).max().unwrap_or_default();
        if used.of(limit) > WORTH_A_CHART && Some(used) > self.host_peak().map(|peak| peak * APART)
        {
            let used = [self.sampled(|sample| Some(sample.used.0))];
            curves.push(Curve::new("all that counts against the limit", Look::Around, &used, peak));
        }
        let note = match self.report.fit {
            Some(_) => "A rehearsal's host memory and pace are not those of the real job.",
            None => "",
        };
        let chart = self.chart(curves, self.host_limit(), DETAIL);
        Some(section("Host memory", note, chart.render(self.steps_caption())))
    }

    fn gauges(&self) -> Vec<Gauge> {
        use Cause::*;
        let limits = &self.run.limits;
        let size = |title, causes, limit: Option<Bytes>, used| Gauge {
            title,
            unit: Unit::Bytes,
            causes,
            limit: limit.map(|limit| limit.0),
            used,
        };
        let number =
            |title, causes, limit, used| Gauge { title, unit: Unit::Count, causes, limit, used };
        let refused: &[_] = &[HostAllocFailed];
        let mut gauges = vec![
            size("Data segment (ulimit -d)", refused, limits.data, |it| it.data.0),
            size("Address space (ulimit -v)", refused, limits.address_space, |it| {
                it.address_space.0
            }),
        ];
        gauges.retain(|gauge| gauge.limit.is_some());
        let tasks = limits.tasks.into_iter().chain(limits.user_tasks).min();
        gauges.extend([
            size("Shared memory (/dev/shm)", &[ShmExhausted], limits.shm, |it| it.shm.0),
            number("File descriptors", &[FdExhausted], limits.descriptors, |it| it.descriptors),
            number("Threads", &[ThreadLimit, DecoderExhaustion], tasks, |it| {
                it.threads.max(it.tasks)
            }),
            number("Memory mappings", &[MapLimit], limits.mappings, |it| it.mappings),
        ]);
        gauges
    }

    /// What ran out comes first.
    pub fn charts(&self) -> Markup {
        let cause = self.finding().map(|finding| finding.cause);
        let is_of_the_host = matches!(cause, Some(Cause::HostOomKill | Cause::HostAllocFailed));
        let mut charts = Vec::new();
        for gauge in self.gauges() {
            let used = [self.sampled(|sample| Some((gauge.used)(sample)))];
            let curve = Curve::new("in use", Look::Peak, &used, |point| Some(point.peak.0));
            let limit = gauge.limit.map(|limit| ("limit".into(), limit));
            let chart = Chart { unit: gauge.unit, ..self.chart(vec![curve], limit, DETAIL) };
            let ran_out = cause.is_some_and(|cause| gauge.causes.contains(&cause));
            let is_near =
                gauge.limit.is_some_and(|it| chart.most() as f64 > it as f64 * WORTH_A_CHART);
            if (ran_out || is_near) && !used[0].is_empty() {
                let drawn = section(gauge.title, "", chart.render(self.steps_caption()));
                charts.push((if ran_out { 0 } else { 4 }, Some(drawn)));
            }
        }
        let host = (self.report.fit.is_none() || is_of_the_host).then(|| self.host()).flatten();
        charts.extend([
            (2, self.gpu()),
            (2, self.cards()),
            (if is_of_the_host { 1 } else { 3 }, host),
        ]);
        charts.sort_by_key(|(place, _)| *place);
        html! { @for chart in charts.into_iter().filter_map(|both| both.1) { (chart) } }
    }
}
