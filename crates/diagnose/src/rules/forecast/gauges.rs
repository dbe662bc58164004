//! What can run out, and how much of it the job can have.

use crate::record::{Holder, Record, Sample};
use crate::rules::case::{self, Case, queued};
use crate::rules::limits::{self, Count};
use crate::rules::patterns;
use crate::{Bytes, Cause};

const HOST: &str = "host memory";
const GPU: &str = "GPU memory";

#[derive(Clone, Copy)]
enum Kind {
    Host(fn(&Sample) -> Bytes),
    Gpu(fn(&Sample) -> Bytes),
    Count(fn(&Sample) -> u64, fn(&Holder) -> bool),
}

/// One measure against one limit. Gauges of one resource share a name.
#[derive(Clone, Copy)]
pub(super) struct Gauge {
    pub name: &'static str,
    pub cause: Cause,
    pub limit: u64,
    /// The part of the limit that `value` cannot have.
    taken: u64,
    /// What a loader's queue takes as it fills.
    pub queue: u64,
    kind: Kind,
}

impl Gauge {
    pub fn value(&self, sample: &Sample) -> f64 {
        match self.kind {
            Kind::Host(held) | Kind::Gpu(held) => held(sample).0 as f64,
            Kind::Count(count, _) => count(sample) as f64,
        }
    }

    /// The sample in which this one's figure was taken. A costly figure is repeated for a while.
    pub fn measured<'a>(&self, samples: &'a [Sample], sample: &'a Sample) -> &'a Sample {
        let is_costly = matches!(self.cause, Cause::MapLimit | Cause::GpuCapacity);
        let earlier = samples.iter().rev().skip_while(|at| !std::ptr::eq(*at, sample));
        let repeats = earlier.take_while(|at| is_costly && self.value(at) == self.value(sample));
        repeats.last().unwrap_or(sample)
    }

    pub fn ceiling(&self) -> f64 {
        self.limit.saturating_sub(self.taken) as f64
    }

    pub fn is_count(&self) -> bool {
        matches!(self.kind, Kind::Count(..))
    }

    pub fn show(&self, amount: f64) -> String {
        match amount {
            _ if !self.is_count() => Bytes(amount as u64).to_string(),
            ..0.095 => format!("{amount:.4}"),
            ..9.5 => format!("{amount:.1}"),
            _ => format!("{amount:.0}"),
        }
    }

    /// The variable that can account for a rise of this size.
    pub fn holder<'a>(&self, case: &Case<'a>, amount: f64) -> Option<&'a Holder> {
        match self.kind {
            Kind::Host(_) => patterns::holder_of(case, amount),
            Kind::Gpu(_) => patterns::gpu_holder_of(case, amount),
            Kind::Count(_, holds) => patterns::holder(case, holds),
        }
    }
}

pub(super) fn gauges(case: &Case<'_>, run: &Record, samples: &[Sample]) -> Vec<Gauge> {
    let Some(last) = samples.last() else { return Vec::new() };
    let limits = &run.limits;
    let host = |name, cause, limit: Option<Bytes>, taken: Bytes, held| {
        let queue = case.queue_bytes().unwrap_or_default().0;
        Some(Gauge { name, cause, limit: limit?.0, taken: taken.0, queue, kind: Kind::Host(held) })
    };
    let in_flight = || Some(queued(case.loader()?).saturating_mul(case.last_batch()?.tensors));
    let count = |cause, queue: Option<u64>, count: Count<'_>| {
        let (queue, kind) = (queue.unwrap_or(0), Kind::Count(count.value, count.holds));
        Some(Gauge { name: count.noun, cause, limit: count.limit?, taken: 0, queue, kind })
    };
    let (others, none) = (last.used - last.total(), Bytes(0));
    let memory = Some(limits.memory());
    let gauges = [
        // What forks copy is seldom measured, and shows at once in what the kernel counts.
        match last.copied > none && others.of(last.used) < 0.1 {
            true => host(HOST, Cause::HostOomKill, memory, none, |at| at.used),
            false => host(HOST, Cause::HostOomKill, memory, others, Sample::total),
        },
        host(HOST, Cause::HostAllocFailed, limits.data, none, |at| at.data),
        host(HOST, Cause::HostAllocFailed, limits.address_space, none, |at| at.address_space),
        host("/dev/shm", Cause::ShmExhausted, limits.shm, none, |at| at.shm),
        allocator(samples).or_else(|| card(last).filter(|_| !case::agent_loaded(run))),
        count(Cause::FdExhausted, in_flight(), limits::descriptor_count(run)),
        count(Cause::ThreadLimit, None, limits::thread_count(run)),
        count(Cause::MapLimit, in_flight(), limits::mapping_count(run)),
    ];
    gauges.into_iter().flatten().filter(|gauge| gauge.ceiling() > 0.0).collect()
}

fn gpu(limit: Bytes, taken: Bytes, held: fn(&Sample) -> Bytes) -> Gauge {
    let (cause, kind) = (Cause::GpuCapacity, Kind::Gpu(held));
    Gauge { name: GPU, cause, limit: limit.0, taken: taken.0, queue: 0, kind }
}

/// The floor between steps, which must leave room for a step.
fn allocator(samples: &[Sample]) -> Option<Gauge> {
    let now = samples.last()?.allocator?;
    // A peak that is not pushed up by the floor was set by something past, such as loading.
    let mut earlier = samples.iter().rev().filter_map(|sample| sample.allocator);
    let is_current =
        earlier.find(|then| then.floor < now.floor * 0.8).is_none_or(|then| then.peak < now.peak);
    let step = if is_current { now.step() } else { Bytes(0) };
    Some(gpu(now.capacity, step, |sample| sample.allocator.unwrap_or_default().floor))
}

/// With no agent: the driver's figure for the card on which the job holds most.
fn card(last: &Sample) -> Option<Gauge> {
    let card = last.gpus.iter().max_by_key(|card| card.job)?;
    Some(gpu(card.capacity, card.used - card.job?, |sample| {
        sample.gpus.iter().filter_map(|card| card.job).max().unwrap_or_default()
    }))
}
