//! Why a watched job filled its GPU, from what the agent saw as the request was refused.

mod devices;
mod evaluation;
mod leak;
mod logits;
mod outlier;
mod too_big;

use super::case::Case;
use super::patterns::DEEP_GRAPH;
use crate::record::{Allocation, Moment, Point, Process, Record, Refusal, Timeline};
use crate::{Bytes, Cause, Clue, Finding, GpuOom, Location, Phase, stack};

/// A refusal this long before a silent exit is not its cause.
const LAST_SECONDS: f64 = 20.0;
/// Less than this share of the card is not worth a line.
const WORTH_LISTING: f64 = 0.01;

pub(super) struct Scene<'a> {
    case: &'a Case<'a>,
    run: &'a Record,
    clue: &'a Clue,
    process: &'a Process,
    refusal: &'a Refusal,
    timeline: Option<&'a Timeline>,
    phase: Phase,
}

/// A pattern, and how much of the card it accounts for.
struct Account {
    finding: Finding,
    excess: Bytes,
}

type Why = fn(&Scene<'_>, Finding) -> Option<Account>;

impl<'a> Scene<'a> {
    /// The refusal that the job's message is of.
    pub fn of(case: &'a Case<'a>) -> Option<Self> {
        let (run, clue) = (case.run?, case.says(Cause::GpuCapacity)?);
        let is_it = |(process, refusal): &(&Process, &Refusal)| {
            let is_alike = |said: Bytes| (said.of(refusal.requested) - 1.0).abs() < 0.01;
            refusal.step == process.steps
                && clue.rank.zip(process.rank).is_none_or(|(said, rank)| said == rank)
                && clue.requested.is_none_or(|said| is_alike(said) || said < Bytes::mib(2))
        };
        let (process, refusal) =
            refusals(run).filter(is_it).min_by(|a, b| a.1.seconds.total_cmp(&b.1.seconds))?;
        let has_begun = refusal.step > 0 || refusal.batches > 0;
        let phase = stack::phase(refusal.stack.iter().filter_map(|frame| frame.phase()));
        let phase = phase.unwrap_or(if has_begun { Phase::Forward } else { Phase::Loading });
        let timeline = run.timelines.get(&process.pid);
        Some(Self { case, run, clue, process, refusal, timeline, phase })
    }

    /// `verdict` is what the message's figures say, and `plain` is those figures alone.
    pub fn explain(&self, verdict: Finding, plain: Finding) -> Finding {
        let plain = Finding { phase: Some(self.phase), ..plain };
        let first = |rules: &[Why]| rules.iter().find_map(|why| why(self, plain.clone()));
        // What grew and what is out of place come before what was always there.
        let changed = || {
            first(&[
                devices::newcomer,
                leak::overwhelming,
                evaluation::evaluation,
                outlier::outlier,
                leak::leak,
                evaluation::graphs_pile_up,
            ])
        };
        let always = || first(&[devices::kept_checkpoint, devices::shared, logits::logits]);
        let slack = self.refusal.reserved - self.refusal.allocated;
        let account = first(&[devices::misplaced]).or_else(|| match verdict.cause {
            Cause::GpuCapacity => changed().or_else(always).or_else(|| first(&[too_big::too_big])),
            // The last request of a job that is too full often fails among pieces.
            Cause::GpuFragmentation => changed()
                .or_else(always)
                .or_else(|| first(&[too_big::for_certain]))
                .filter(|account| account.excess > slack),
            Cause::GpuHugeRequest => {
                first(&[evaluation::evaluation, outlier::outlier, logits::logits])
            }
            Cause::GpuOtherProcess => first(&[devices::newcomer, devices::shared]),
            _ => None,
        });
        let finding = match (account, verdict.cause) {
            (Some(account), _) => account.finding,
            (None, Cause::GpuCapacity) => self.unexplained(plain),
            (None, _) => Finding { phase: Some(self.phase), ..verdict },
        };
        let is_leak = finding.pattern == Some(crate::Pattern::Leak);
        finding.at(self.line().filter(|_| !is_leak))
    }

    /// It had trained with room to spare, and nothing that is measured changed.
    fn unexplained(&self, finding: Finding) -> Finding {
        let needed = self.refusal.allocated + self.refusal.requested;
        finding
            .because(self.peak().map(|peak| {
                format!("Earlier steps peaked at {peak}, with no rise between them. This needed over {needed}.")
            }))
            .fix(format!("do this in smaller pieces, or give it more than {needed}"))
            .unsure(crate::Confidence::High, "No batch or variable explains it. Look at what is new at this point: generation, a checkpoint or unfrozen layers.")
    }

    fn line(&self) -> Option<&'a Location> {
        stack::users_line(&self.refusal.stack)
    }

    /// What the allocator could have had.
    fn usable(&self) -> Bytes {
        (self.refusal.reserved + self.refusal.free).min(self.refusal.capacity)
    }

    /// The readings up to the end of the last whole step.
    fn readings(&self) -> impl Iterator<Item = &'a Point> + use<'a> {
        let step = self.refusal.step;
        let points = self.timeline.into_iter().flat_map(|timeline| &timeline.gpu);
        points.filter(move |point| point.step <= step)
    }

    fn peak(&self) -> Option<Bytes> {
        self.readings().map(|point| point.peak).max()
    }

    /// What was held after the last step or, before the first, by the model.
    fn floor(&self) -> Bytes {
        let last = self.readings().filter(|point| point.is_floor).last();
        last.map_or(self.refusal.model.total(), |point| point.held)
    }

    /// What held the card at the refusal, largest first.
    pub fn allocations(&self) -> Vec<Allocation> {
        let Refusal { model, variables, checkpoints, allocated, .. } = self.refusal;
        let mut lines = checkpoints.clone();
        let loaded: Bytes = checkpoints.iter().map(|line| line.bytes).sum();
        let mut left = *allocated - model.total() - loaded;
        let mut variables: Vec<_> = variables.iter().collect();
        // Of a container and the one inside it, the longer name says more.
        variables.sort_by_key(|it| std::cmp::Reverse((it.gpu_bytes, it.name.len())));
        let mut named: Vec<&str> = Vec::new();
        for variable in variables {
            let name = variable.name.as_str();
            let is_within = |outer: &str, inner: &str| {
                inner.strip_prefix(outer).is_some_and(|rest| rest.starts_with(['.', '[']))
            };
            let is_counted = named.iter().any(|it| is_within(it, name) || is_within(name, it))
                || loaded > Bytes(0)
                    && checkpoints.iter().any(|it| it.location == variable.location);
            if !is_counted && variable.gpu_bytes <= left {
                left = left - variable.gpu_bytes;
                named.push(name);
                lines.push(Allocation {
                    kind: "variable".into(),
                    name: Some(variable.name.clone()),
                    bytes: variable.gpu_bytes,
                    tensors: if variable.holds == DEEP_GRAPH { 1 } else { variable.items },
                    location: variable.location.clone(),
                });
            }
        }
        listed(lines, *model, left)
    }
}

fn refusals(run: &Record) -> impl Iterator<Item = (&Process, &Refusal)> {
    run.processes.values().filter_map(|process| Some((process, process.refusal.as_deref()?)))
}

fn listed(mut lines: Vec<Allocation>, model: Moment, rest: Bytes) -> Vec<Allocation> {
    let parts = [
        ("weights", "the model's", model.weights),
        ("gradients", "the model's", model.gradients),
        ("optimizer", "its state", model.optimizer),
        ("activations", "autograd's graphs and temporaries", rest),
    ];
    lines.extend(parts.map(|(kind, name, bytes)| Allocation {
        kind: kind.into(),
        name: Some(name.into()),
        bytes,
        ..Allocation::default()
    }));
    let total: Bytes = lines.iter().map(|line| line.bytes).sum();
    lines.retain(|line| line.bytes.of(total) >= WORTH_LISTING);
    lines.sort_by_key(|line| std::cmp::Reverse(line.bytes));
    lines
}

/// For a job that was not refused: the parts of the highest peak.
pub(super) fn allocations_at_the_peak(run: &Record) -> Vec<Allocation> {
    let known = run.processes.values().filter_map(|it| it.gpu.peak_allocated_bytes.zip(it.model));
    let highest = known.max_by_key(|(peak, _)| *peak);
    highest.map_or(Vec::new(), |(peak, model)| listed(Vec::new(), model, peak - model.total()))
}

/// The message that a job would have printed, had it not caught the error and given up quietly.
pub(super) fn swallowed(run: &Record) -> Option<Clue> {
    let end = run.end.as_ref().filter(|end| !end.interrupted && end.signal.is_none())?;
    let (process, refusal) = refusals(run).find(|(process, refusal)| {
        (refusal.step, refusal.batches) == (process.steps, process.batches.count)
            && end.seconds - refusal.seconds < LAST_SECONDS
    })?;
    let gpu = GpuOom {
        device: Some(refusal.device),
        free: Some(refusal.free),
        allocated: Some(refusal.allocated),
        slack: Some(refusal.reserved - refusal.allocated),
        ..GpuOom::default()
    };
    Some(Clue { rank: process.rank, ..Clue::refusal(refusal.requested, refusal.capacity, gpu) })
}
