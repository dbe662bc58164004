//! The limits that look like memory and are not RAM: mappings, threads, descriptors and /dev/shm.

use super::case::{Case, ending, peak, queued, rose_lately};
use super::{host, patterns, trend};
use crate::checkup::{self, death};
use crate::record::{Holder, Record, Sample, Tally};
use crate::{Bytes, Cause, Confidence, Finding, Pattern};

/// Counts are sampled, so the last few before a death are missed.
const NEAR_LIMIT: f64 = 0.8;
const BUS_ERROR: i32 = 128 + 7;
/// The names that FFmpeg and dav1d give their threads.
const DECODER_THREADS: [&str; 3] = ["av:", "dav1d", "x264"];

/// Something that is counted against a limit.
pub(super) struct Count<'a> {
    pub noun: &'static str,
    pub value: fn(&Sample) -> u64,
    pub limit: Option<u64>,
    commonest: &'a Option<Tally>,
    /// Whether a variable could be what holds them.
    pub holds: fn(&Holder) -> bool,
}

impl Count<'_> {
    fn is_near_limit(&self, run: &Record) -> bool {
        self.limit
            .is_some_and(|limit| peak(ending(run), self.value) as f64 >= limit as f64 * NEAR_LIMIT)
    }

    /// Adds the figures, and a leak if the count rose steadily.
    fn describe(&self, case: &Case<'_>, run: &Record, finding: Finding) -> Finding {
        let Self { noun, value, limit, .. } = *self;
        let reached = peak(ending(run), value);
        let against = limit.map_or(String::new(), |limit| format!(", against a limit of {limit}"));
        let commonest = self.commonest.as_ref().filter(|tally| tally.count * 2 > tally.total);
        let kind = commonest.map_or(String::new(), |tally| format!(" Most were {}.", tally.kind));
        let finding = finding
            .figure("count", reached)
            .figure("limit", limit)
            .because(format!("It was seen with {reached} {noun}{against}.{kind}"));
        let rise = trend::rise(&run.samples, reached as f64, |sample| value(sample) as f64);
        let holder = patterns::holder(case, self.holds);
        if rise.is_none() && holder.is_none_or(|holder| holder.rises < 2) {
            return finding;
        }
        let finding = finding.pattern(Pattern::Leak).because(rise.map(|rise| {
            let (rate, unit) = rise.rate();
            format!("They rose by {rate:.1} a {unit}, so a higher limit only delays this.")
        }));
        match holder {
            Some(holder) => patterns::describe_holder(holder, finding),
            None => {
                finding.fix(format!("find what creates {noun} in the loop, and close each one"))
            }
        }
    }
}

/// Numbers and ordinary tensors hold no thread, descriptor or mapping.
fn holds_handles(holder: &Holder) -> bool {
    holder.shared
        || !["int", "float", "str", "bool", "bytes", "Tensor", "ndarray"]
            .contains(&holder.holds.as_str())
}

/// Adds a fix that is of no use against a leak.
fn unless_leaking(finding: Finding, fix: String) -> Finding {
    let leaking = finding.pattern == Some(Pattern::Leak);
    finding.fix_if((!leaking).then_some(fix))
}

pub(super) fn mapping_count(run: &Record) -> Count<'_> {
    Count {
        noun: "mappings",
        value: |sample| sample.mappings,
        limit: run.limits.mappings,
        commonest: &run.inventory.mappings,
        holds: holds_handles,
    }
}

pub(super) fn mappings(case: &Case<'_>) -> Option<Finding> {
    let said = case.says(Cause::MapLimit);
    let raise = "raise the limit: sysctl -w vm.max_map_count=1048576";
    let Some(run) = case.run else {
        return said.map(|_| {
            case.finding(Cause::MapLimit)
                .fix("keep .clone() of tensors from workers, or share a few large tensors in place of many small ones")
                .fix(format!("or {raise}"))
                .unsure(Confidence::Medium, "`wc -l /proc/PID/maps` near vm.max_map_count would confirm it. `oomless run` records that.")
        });
    };
    let count = mapping_count(run);
    let lookalike = case.says(Cause::HostAllocFailed).or(case.says(Cause::ThreadLimit)).is_some();
    let confirmed = count.is_near_limit(run)
        && (said.is_some() || lookalike || case.unexplained() && !case.interrupted());
    let unrefuted = said.is_some_and(|clue| host::rlimit_reached(run, clue.requested).is_none());
    (confirmed || unrefuted).then(|| {
        unless_leaking(count.describe(case, run, case.finding(Cause::MapLimit)), raise.into())
    })
}

pub(super) fn thread_count(run: &Record) -> Count<'_> {
    Count {
        noun: "threads",
        value: |sample| sample.threads.max(sample.tasks),
        limit: run.limits.tasks.into_iter().chain(run.limits.user_tasks).min(),
        commonest: &run.inventory.threads,
        holds: |holder| !holder.shared && holds_handles(holder),
    }
}

/// The kernel refused a thread, and the job's last words fit that.
fn thread_refused(case: &Case<'_>) -> Option<String> {
    let run = case.run.filter(|run| rose_lately(run, |sample| sample.refused_tasks))?;
    let fits = case.clue.is_none_or(|clue| {
        matches!(clue.cause, Cause::ThreadLimit | Cause::DecoderExhaustion | Cause::HostAllocFailed)
            || clue.quote.contains("temporarily unavailable")
    });
    let failed = case.exit_code().is_some_and(|code| code != 0) && !case.interrupted();
    (failed && (fits || case.unexplained())).then(|| {
        format!(
            "The kernel refused a new thread at the cgroup's pids.max of {}.",
            run.limits.tasks.unwrap_or_default()
        )
    })
}

pub(super) fn decoder(case: &Case<'_>) -> Option<Finding> {
    let commonest = case.run.and_then(|run| run.inventory.threads.as_ref());
    let decoding = commonest
        .is_some_and(|tally| DECODER_THREADS.iter().any(|name| tally.kind.starts_with(name)));
    let refused = thread_refused(case);
    let out_of_threads = refused.is_some() || case.says(Cause::ThreadLimit).is_some();
    if case.says(Cause::DecoderExhaustion).is_none() && !(decoding && out_of_threads) {
        return None;
    }
    let finding = case.finding(Cause::DecoderExhaustion).because(refused);
    let close = "close each container after use, and set stream.thread_count = 1: by default a decoder starts a thread for each core";
    let Some(run) = case.run else {
        return Some(finding.fix(close).unsure(
            Confidence::Medium,
            "A rising `ps -o nlwp PID` would confirm it. `oomless run --` before the command counts the threads.",
        ));
    };
    let count = thread_count(run);
    let finding = count.describe(case, run, finding);
    // No PyAV can stop the threads of a decoder that the job keeps open.
    let is_kept = patterns::holder(case, count.holds).is_some_and(|holder| holder.rises >= 2);
    let uses_pyav = case.clue.is_some_and(|clue| clue.quote.contains("av.error"))
        || case.processes().any(|process| process.versions.contains_key("av"));
    Some(match checkup::decoder::leak(&death::checkup(run)).filter(|_| uses_pyav && !is_kept) {
        Some((sentence, command)) => Finding { fixes: Vec::new(), ..finding }
            .pattern(Pattern::Leak)
            .because(sentence)
            .mend(command)
            .fix("or set stream.thread_count = 1 on each video that is opened"),
        None => finding.fix(close),
    })
}

pub(super) fn threads(case: &Case<'_>) -> Option<Finding> {
    let (said, refused) = (case.says(Cause::ThreadLimit), thread_refused(case));
    let fewer = "set OMP_NUM_THREADS=1 and OPENBLAS_NUM_THREADS=1, or use fewer workers";
    let Some(run) = case.run else {
        return said.map(|_| {
            case.finding(Cause::ThreadLimit)
                .fix(fewer)
                .fix("or raise the limit: ulimit -u, docker --pids-limit")
                .unsure(Confidence::High, patterns::WATCH_IT)
        });
    };
    let count = thread_count(run);
    // A thread's stack counts against the memory rlimits too.
    let stack_refused = host::rlimit_reached(run, None)
        .is_some_and(|shortage| peak(ending(run), shortage.held).of(shortage.room) > NEAR_LIMIT);
    if refused.is_none() && (said.is_none() || stack_refused && !count.is_near_limit(run)) {
        return None;
    }
    let finding = count.describe(case, run, case.finding(Cause::ThreadLimit).because(refused));
    let doubled =
        count.limit.map_or(String::new(), |limit| format!(" to {}", limit.saturating_mul(2)));
    Some(unless_leaking(
        finding,
        format!("{fewer}, or raise the limit{doubled} (ulimit -u, docker --pids-limit)"),
    ))
}

pub(super) fn descriptor_count(run: &Record) -> Count<'_> {
    Count {
        noun: "descriptors",
        value: |sample| sample.descriptors,
        limit: run.limits.descriptors,
        commonest: &run.inventory.descriptors,
        holds: holds_handles,
    }
}

pub(super) fn descriptors(case: &Case<'_>) -> Option<Finding> {
    let said = case.says(Cause::FdExhausted);
    let Some(run) = case.run else {
        return said.map(|_| {
            case.finding(Cause::FdExhausted)
                .fix("keep .clone() of any tensor that comes from a worker: each one holds a descriptor")
                .fix("or raise the limit: ulimit -n $(ulimit -Hn)")
                .unsure(Confidence::High, patterns::WATCH_IT)
        });
    };
    let count = descriptor_count(run);
    // With no descriptor to spare, any call can fail, and libraries seldom say why.
    let full =
        count.limit.is_some_and(|limit| peak(ending(run), count.value).saturating_add(1) >= limit);
    let failed = case.exit_code().is_some_and(|code| code != 0);
    if said.is_none()
        && !(full && failed
            || count.is_near_limit(run) && case.unexplained() && !case.interrupted())
    {
        return None;
    }
    let mut finding = count.describe(case, run, case.finding(Cause::FdExhausted));
    if let (None, Some(loader), Some(batch)) = (finding.pattern, case.loader(), case.last_batch()) {
        let in_flight = queued(loader).saturating_mul(batch.tensors);
        if count.limit.is_some_and(|limit| in_flight >= limit / 2) {
            finding = finding
                .pattern(Pattern::LoaderQueue)
                .because(format!(
                    "{} batches of {} tensors are in flight, and each tensor takes a descriptor.",
                    queued(loader),
                    batch.tensors
                ))
                .at(loader.location.as_ref())
                .fix("stack or concatenate the tensors in collate_fn");
        }
    }
    let fix = match run.limits.descriptors_hard.filter(|&hard| Some(hard) > count.limit) {
        Some(hard) => format!("raise the limit: ulimit -n {hard}"),
        None => "raise the hard limit (limits.conf, docker --ulimit nofile=65536)".into(),
    };
    Some(unless_leaking(finding, fix))
}

pub(super) fn shared_memory(case: &Case<'_>) -> Option<Finding> {
    let said = case.says(Cause::ShmExhausted);
    let raise = |size: Bytes| {
        let gib = size.0.div_ceil(1 << 30).max(1);
        format!(
            "enlarge /dev/shm: docker run --shm-size={gib}g, or on Kubernetes an emptyDir with medium: Memory"
        )
    };
    let Some((run, size)) = case.run.and_then(|run| Some((run, run.limits.shm?))) else {
        return said.map(|_| {
            case.finding(Cause::ShmExhausted)
                .fix(raise(Bytes::mib(8 << 10)))
                .fix("or lower num_workers and prefetch_factor: every batch in flight lives there")
                .unsure(Confidence::High, "`df -h /dev/shm` shows its size. `oomless run --` before the command would show how much the job needs.")
        });
    };
    let used = peak(ending(run), |sample| sample.shm);
    let full = used.of(size) >= NEAR_LIMIT;
    let no_space = case.clue.is_some_and(|clue| clue.sign == "disk-full");
    let suspect = case.exit_code() == Some(BUS_ERROR)
        || no_space
        || case.unexplained() && !case.interrupted();
    // A mapped file that shrinks gives SIGBUS too. It is not /dev/shm if that had ample room.
    let ample = size - used > Bytes::mib(1 << 10).max(case.queue_bytes().unwrap_or_default());
    let said = said.filter(|clue| !(ample && clue.quote.to_lowercase().contains("bus")));
    if said.is_none() && !(full && suspect) {
        return None;
    }
    let seen = if full { format!(", and {used} was in use") } else { String::new() };
    let finding = case
        .finding(Cause::ShmExhausted)
        .size("capacity_bytes", size)
        .because(format!("/dev/shm holds only {size}{seen}."));
    let queue = case.queue_bytes();
    let rise = trend::rise(&run.samples, size.0 as f64, |sample| sample.shm.0 as f64)
        .filter(|rise| queue.is_none_or(|queue| rise.amount > queue.0 as f64));
    let holder = patterns::holder(case, |holder| holder.shared);
    if rise.is_some() || holder.is_some_and(|holder| holder.bytes.of(size) > 0.25) {
        let finding = finding.pattern(Pattern::Leak).because(rise.map(|rise| {
            let (rate, unit) = rise.rate();
            format!(
                "Its use rose {} a {unit}, so a larger one only delays this.",
                Bytes(rate as u64)
            )
        }));
        return Some(match holder {
            Some(holder) => patterns::describe_holder(holder, finding),
            None => finding.fix("delete what the loop leaves in /dev/shm"),
        });
    }
    let finding = finding.fix(raise(queue.unwrap_or(size * 4.0).max(size) * 2.0));
    Some(match case.loader().filter(|_| queue.is_none_or(|queue| queue.of(size) > 0.25)) {
        Some(loader) => patterns::describe_queue(case, loader, size, finding)
            .fix("or set num_workers=0, which uses none"),
        None => finding,
    })
}
