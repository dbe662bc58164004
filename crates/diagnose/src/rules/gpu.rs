//! GPU memory, from the allocator's own figures and, in a watched run, the driver's.

use super::case::{Case, ending};
use super::scene::Scene;
use super::{patterns, trend};
use crate::{Bytes, Cause, Clue, Confidence, Finding, GpuOom, Pattern, Phase, Weight};

/// Up to this share of the card, slack is what any job has.
const ORDINARY_SLACK: f64 = 0.04;
/// No tensor is this large. Such sizes are garbage read by a mismatched extension.
const ABSURD: Bytes = Bytes(1 << 46);
/// What a process holds outside the allocator: the CUDA context and libraries.
pub(super) const CONTEXT: Bytes = Bytes::mib(1 << 10);

/// One failed request, with every figure that the message gave.
struct Oom<'a> {
    case: &'a Case<'a>,
    clue: &'a Clue,
    gpu: &'a GpuOom,
}

pub(super) fn allocator(case: &Case<'_>) -> Option<Finding> {
    let clue = case.says(Cause::GpuCapacity).or(case.says(Cause::GpuHugeRequest))?;
    let none = GpuOom::default();
    let oom = Oom { case, clue, gpu: clue.gpu.as_ref().unwrap_or(&none) };
    let rules = [huge_request, process_cap, other_process, fragmentation];
    let finding = rules.iter().find_map(|rule| rule(&oom)).unwrap_or_else(|| capacity(&oom));
    let figures = |finding: Finding| {
        let finding = finding
            .size("allocated_bytes", oom.gpu.allocated)
            .size("free_bytes", oom.gpu.free)
            .size("slack_bytes", oom.gpu.slack);
        Finding { phase: clue.phase, ..finding }
    };
    let finding = figures(finding);
    if let Some(scene) = Scene::of(case) {
        let cause = match finding.cause {
            Cause::GpuHugeRequest => Cause::GpuHugeRequest,
            _ => Cause::GpuCapacity,
        };
        let short = finding.figures.get("short_bytes").copied().flatten();
        return Some(
            scene.explain(finding, figures(oom.finding(cause)).figure("short_bytes", short)),
        );
    }
    // The agent saw no refusal: the job has an allocator of its own, or is on another kind of GPU.
    Some(match finding.cause {
        Cause::GpuCapacity | Cause::GpuHugeRequest if finding.pattern.is_none() => {
            let unexplained = Finding { fixes: Vec::new(), ..finding.clone() };
            patterns::describe_outlier(case, unexplained.clone())
                .or_else(|| leak(case, unexplained))
                .unwrap_or(finding)
        }
        // A leak's last request often fails among the pieces that the leak has left.
        Cause::GpuFragmentation => {
            leak(case, Finding { fixes: Vec::new(), ..finding.clone() }).unwrap_or(finding)
        }
        _ => finding,
    })
}

/// What live tensors held between steps rose until a step no longer fitted.
fn leak(case: &Case<'_>, finding: Finding) -> Option<Finding> {
    let samples = &case.run?.samples;
    let last = samples.iter().rev().find_map(|sample| sample.allocator)?;
    let room = last.capacity - last.step();
    let rise = trend::rise(samples, room.0 as f64, |sample| {
        sample.allocator.unwrap_or_default().floor.0 as f64
    })?;
    let (rate, unit) = rise.rate();
    let finding = Finding { location: None, ..finding }
        .pattern(Pattern::Leak)
        .because(format!("Between steps, live tensors rose {} a {unit}.", Bytes(rate as u64)));
    Some(match patterns::gpu_holder_of(case, rise.amount) {
        Some(holder) => patterns::describe_holder(holder, finding),
        None => finding
            .fix("look for the tensors that the loop keeps; a smaller batch only delays this"),
    })
}

impl Oom<'_> {
    /// A finding that starts with the figures in words, or with the message if it has too few.
    fn finding(&self, cause: Cause) -> Finding {
        let (Some(requested), Some(capacity)) = (self.clue.requested, self.clue.capacity) else {
            return self.case.finding(cause);
        };
        let card = self.gpu.device.map_or("the GPU".into(), |device| format!("GPU {device}"));
        let free = self.gpu.free.map_or(String::new(), |free| format!(" with {free} free"));
        let live =
            self.gpu.allocated.map_or(String::new(), |live| format!(" Live tensors held {live}."));
        let evidence =
            vec![format!("PyTorch asked {card} for {requested}, of {capacity}{free}.{live}")];
        Finding { evidence, ..self.case.finding(cause) }
    }

    fn reserved(&self) -> Option<Bytes> {
        Some(self.gpu.allocated? + self.gpu.slack?)
    }

    /// The batch size that leaves `share` of what the batch took.
    fn smaller_batch(&self, share: f64) -> String {
        match self.case.batch_size() {
            Some(1) => "shorter or smaller inputs: the batch is already 1".into(),
            Some(size) => format!(
                "a batch of {} in place of {size}",
                ((size as f64 * share) as u64).clamp(1, size.max(2) - 1)
            ),
            None => format!(
                "a batch {:.0}% of this one's size, or less",
                (share * 100.0).floor().max(1.0)
            ),
        }
    }
}

/// The request alone is larger than the card.
fn huge_request(oom: &Oom<'_>) -> Option<Finding> {
    let refused_outright = oom.clue.cause == Cause::GpuHugeRequest;
    let finding = oom.finding(Cause::GpuHugeRequest);
    if oom.clue.requested.is_some_and(|size| size >= ABSURD) {
        return Some(
            finding
                .because("No tensor is that large. It is a garbage size, as from an extension built for another GPU or toolkit.".to_owned())
                .fix("rebuild the CUDA extension on this line for this card (TORCH_CUDA_ARCH_LIST) and this torch"),
        );
    }
    if refused_outright {
        return Some(
            finding.fix(
                "compute this line in chunks; for attention, use scaled_dot_product_attention",
            ),
        );
    }
    let (requested, capacity) = (oom.clue.requested?, oom.clue.capacity?);
    (requested > capacity).then(|| {
        let room = capacity - oom.gpu.allocated.unwrap_or_default();
        finding
            .because(format!("That one tensor is {:.1} times the card. Freeing memory cannot help.", requested.of(capacity)))
            .fix(format!("compute this line in {:.0} or more chunks, or check its shapes for an unintended broadcast", (requested.of(room) * 2.0).ceil()))
            .fix("if it is attention, use scaled_dot_product_attention, which never builds the square")
    })
}

/// The card had room, but the process may use only part of it.
fn process_cap(oom: &Oom<'_>) -> Option<Finding> {
    let (allowed, requested) = (oom.gpu.allowed?, oom.clue.requested?);
    let passed = oom.reserved().or(oom.gpu.allocated)? + requested > allowed;
    let had_room = oom.gpu.free.map_or(passed, |free| free >= requested);
    (allowed < oom.clue.capacity? && had_room).then(|| {
        let needed = (oom.gpu.allocated.unwrap_or(allowed) + requested).max(allowed);
        oom.finding(Cause::GpuProcessCap)
            .size("allowed_bytes", allowed)
            .because(format!("The process is allowed only {allowed}, by torch.cuda.set_per_process_memory_fraction."))
            .fix(format!("remove that call, or allow more than {needed}"))
    })
}

/// Over half the card is held outside this process's allocator.
fn other_process(oom: &Oom<'_>) -> Option<Finding> {
    let (capacity, reserved) = (oom.clue.capacity?, oom.reserved()?);
    let outside = capacity - oom.gpu.free? - reserved;
    // On a small card, the process's own context can be half of it.
    if outside.of(capacity) <= 0.5 || outside <= CONTEXT {
        return None;
    }
    let finding =
        oom.finding(Cause::GpuOtherProcess).size("outside_bytes", outside).because(format!(
            "{outside} was held outside PyTorch's allocator, which had reserved only {reserved}."
        ));
    let in_this_process = oom.gpu.this_process.filter(|&held| (held - reserved).of(outside) > 0.5);
    if let Some(held) = in_this_process {
        return Some(
            finding
                .because(format!("This same process held {held}, so another library in it has the rest."))
                .fix("keep TensorFlow, JAX or vLLM from taking the card: TF_FORCE_GPU_ALLOW_GROWTH=true, XLA_PYTHON_CLIENT_PREALLOCATE=false"),
        );
    }
    let mut listed = oom.gpu.processes.clone();
    listed.sort_by_key(|(_, held)| std::cmp::Reverse(*held));
    let names: Vec<_> =
        listed.iter().take(4).map(|(pid, held)| format!("{pid} ({held})")).collect();
    let finding = finding.because(
        (!names.is_empty()).then(|| format!("Processes on the card: {}.", names.join(", "))),
    );
    let ids = || listed.iter().map(|(pid, _)| *pid);
    let siblings = listed.len() > 1 && ids().max()? - ids().min()? <= listed.len() as u32;
    let misplaced = oom.gpu.device == Some(0) && oom.clue.rank.is_some_and(|rank| rank % 8 > 0);
    let look_like_ranks = siblings && oom.gpu.device == Some(0) || misplaced && !listed.is_empty();
    Some(if look_like_ranks && Scene::of(oom.case).is_none() {
        finding
            .pattern(Pattern::WrongDevice)
            .fix("call torch.cuda.set_device(local_rank) first, and load checkpoints with map_location=\"cpu\"")
            .unsure(Confidence::Medium, "They look like this job's other ranks. `nvidia-smi` as it starts would confirm that.")
    } else {
        finding.fix(format!("find who holds the {outside} with nvidia-smi, or pick a free card with CUDA_VISIBLE_DEVICES"))
    })
}

/// Reserved memory would have covered the request, had it been in one piece.
fn fragmentation(oom: &Oom<'_>) -> Option<Finding> {
    let (requested, capacity, slack) = (oom.clue.requested?, oom.clue.capacity?, oom.gpu.slack?);
    let would_fit = oom.gpu.allocated? + requested <= capacity
        && slack + oom.gpu.free.unwrap_or_default() >= requested;
    (would_fit && slack.of(capacity) >= ORDINARY_SLACK).then(|| {
        let settings = oom.case.trainer().and_then(|process| process.allocator_settings.as_deref());
        let pools = oom.gpu.private_pools.map(|size| {
            format!(
                "{size} lay in private pools, such as CUDA graphs', which other tensors cannot use."
            )
        });
        oom.finding(Cause::GpuFragmentation)
            .because(format!("{slack} more was reserved, but in pieces too small for the request."))
            .because(pools)
            .fix(
                match settings.is_some_and(|settings| settings.contains("expandable_segments:True"))
                {
                    true => "expandable segments are already on: pad batches to a few fixed shapes",
                    false => {
                        "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True (torch 2.1 and later)"
                    }
                },
            )
    })
}

/// The job needs more than the card has.
fn capacity(oom: &Oom<'_>) -> Finding {
    let finding = oom.finding(Cause::GpuCapacity);
    let (Some(requested), Some(capacity), Some(allocated)) =
        (oom.clue.requested, oom.clue.capacity, oom.gpu.allocated)
    else {
        return finding.fix(format!("try {}", oom.smaller_batch(0.5))).unsure(
            Confidence::Low,
            "The message lacks the allocator's figures, so fragmentation or another process is possible too. The whole message, or `nvidia-smi`, would tell.",
        );
    };
    let free = oom.gpu.free.unwrap_or(capacity - allocated);
    let short = (requested - free).max(Bytes::mib(2));
    let outside = oom
        .reserved()
        .map(|reserved| capacity - free - reserved)
        .filter(|&outside| outside > CONTEXT * 2.0);
    let finding = finding.size("short_bytes", short).because(outside.map(|outside| {
        format!("{outside} lay outside the allocator: the context, libraries or other processes.")
    }));
    let more = format!("it needs at least {short} more, and the step had not yet reached its peak");
    // Only part of live memory scales with the batch, and the peak is unknown: aim well below.
    let share = (1.0 - 2.0 * short.of(allocated + requested)).clamp(0.1, 1.0) * 0.75;
    let smaller = format!("{more}: try {}", oom.smaller_batch(share));
    let finding = match oom.clue.phase {
        Some(Phase::Loading) => finding
            .pattern(Pattern::TooBig)
            .because("It failed while loading the model, so the batch size plays no part.".to_owned())
            .fix(format!("load the weights in bfloat16 or quantised, or shard them: they need over {}", allocated + requested)),
        Some(Phase::Optimizer) => finding
            .pattern(Pattern::TooBig)
            .because("It failed in the optimizer, whose state does not shrink with the batch.".to_owned())
            .fix(format!("it needs at least {short} more: try fused=True, an 8-bit optimizer, or sharding with FSDP")),
        Some(Phase::Loss) if requested.of(capacity) >= ORDINARY_SLACK => finding
            .pattern(Pattern::LargeLogits)
            .because(format!("It failed in the loss, where each copy of the logits takes {requested}."))
            .fix("compute the loss over chunks of tokens, or use a fused linear cross-entropy")
            .fix(smaller),
        _ => finding.fix(smaller).fix("or keep the batch and turn on activation checkpointing"),
    };
    match oom.case.run {
        None if finding.pattern.is_none() => finding.unsure(Confidence::High, "One message cannot tell a job that is too big from a leak or one long batch. The step that it died on would."),
        _ => finding,
    }
}

/// An inference server found the card in use.
pub(super) fn taken(case: &Case<'_>) -> Option<Finding> {
    case.says(Cause::GpuOtherProcess)?;
    Some(
        case.finding(Cause::GpuOtherProcess).fix(
            "find who holds it with nvidia-smi, or pick a free card with CUDA_VISIBLE_DEVICES",
        ),
    )
}

/// A library or the CUDA context asked the driver directly.
pub(super) fn library(case: &Case<'_>) -> Option<Finding> {
    let clue = case.says(Cause::GpuLibraryAlloc)?;
    let cards = case.run.into_iter().flat_map(ending).flat_map(|sample| &sample.gpus);
    let Some(card) = cards.max_by_key(|card| (card.job > Some(Bytes(0)), card.used)) else {
        let confidence =
            if clue.weight == Weight::Direct { Confidence::High } else { Confidence::Low };
        return Some(
            case.finding(Cause::GpuLibraryAlloc)
                .fix("check with nvidia-smi that nothing else fills the card")
                .fix("leave about 1 GiB outside PyTorch's cache: a smaller batch, or torch.cuda.empty_cache() before this line")
                .unsure(confidence, "The message has no figures. `nvidia-smi` at that moment would show who held the card, and `oomless run` records it."),
        );
    };
    let state = format!("GPU {} had {} of {} in use.", card.index, card.used, card.capacity);
    // A job that could not even start on a card is not among its processes.
    let at_start =
        case.run?.samples.iter().find_map(|sample| sample.gpus.iter().map(|card| card.used).min());
    let others = card
        .job
        .map(|job| card.used - job)
        .or(at_start)
        .filter(|others| others.of(card.capacity) > 0.5);
    let finding = match others {
        Some(others) => case
            .finding(Cause::GpuOtherProcess)
            .because(format!("{state} Processes outside this job held {others}."))
            .fix("pick a free card with CUDA_VISIBLE_DEVICES, or wait for the other job"),
        None => case
            .finding(Cause::GpuLibraryAlloc)
            .because(state)
            .fix("leave about 1 GiB outside PyTorch's cache: a smaller batch, or torch.cuda.empty_cache() before this line"),
    };
    Some(finding.size("capacity_bytes", card.capacity))
}

/// Host pages could not be locked for the GPU.
pub(super) fn pinned(case: &Case<'_>) -> Option<Finding> {
    case.says(Cause::PinnedMemory)?;
    let locked = case.run.and_then(|run| run.limits.locked);
    Some(
        case.finding(Cause::PinnedMemory)
            .because(case.queue_bytes().map(|queue| format!("The loader pins up to {queue} of batches.")))
            .because(locked.map(|limit| format!("Locked memory is limited to {limit} (ulimit -l).")))
            .fix("set pin_memory=False, or lower prefetch_factor")
            .fix("or raise the limit: ulimit -l unlimited, docker --ulimit memlock=-1. WSL has a low one of its own"),
    )
}
