//! The verdict of a rehearsal. The rules have already said why it died, if it did.

mod assumptions;
mod need;
mod remedies;

use serde::Serialize;

pub use need::{Allowance, DeviceNeed, Overheads, Split};
pub use remedies::Remedy;

use crate::cards::has_kernels;
use crate::record::{DeviceUse, Guess, GuessKind, Process, Record, Rehearsal, Rehearsed};
use crate::{Bytes, Card, Cause, Finding, GpuPeaks, Pattern, Phase, Report, explain_run};

/// A smaller rise in memory between steps is only a list of losses.
const LEAST_LEAK: Bytes = Bytes::mib(1);

/// The part of the report that only `fit` has. Its figures are those of the fullest device.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Fit {
    pub card: Card,
    pub gpus: u32,
    /// It fitted as far as it went, but that was not far enough to be sure.
    pub so_far: bool,
    /// The script made a profile and did not train, so there are no figures for training.
    pub only_profiled: bool,
    /// Some shape was taken at its worst case.
    pub worst_case: bool,
    /// The job's torch can run on the real card.
    pub has_kernels: bool,
    /// With no fragmentation, and with as much as it had. The second is `None` if it is not known.
    pub needs_at_least_bytes: Option<Bytes>,
    pub needs_at_most_bytes: Option<Bytes>,
    /// What the card has, less the most that it needs.
    pub margin_bytes: Option<i64>,
    pub allowance_bytes: Option<Bytes>,
    /// The fullest first.
    pub devices: Vec<DeviceNeed>,
    /// The smallest first.
    pub cards_that_would_do: Vec<String>,
    /// The largest saving first.
    pub remedies: Vec<Remedy>,
    /// What the sandbox kept the job from doing.
    pub sandbox: Vec<String>,
}

/// The processes of one run that the agent reported from.
#[derive(Clone, Copy)]
struct Pass<'a>(&'a [&'a Process]);

impl<'a> Pass<'a> {
    fn reports(self) -> impl Iterator<Item = &'a Rehearsed> {
        self.0.iter().filter_map(|process| process.rehearsed.as_ref())
    }

    fn any(self, test: impl Fn(&Rehearsed) -> bool) -> bool {
        self.reports().any(test)
    }

    fn devices(self) -> impl Iterator<Item = &'a DeviceUse> {
        self.reports().flat_map(|report| &report.devices)
    }

    fn peak(self) -> Option<Bytes> {
        self.devices().map(|device| device.allocated).max()
    }

    fn steps(self) -> u64 {
        self.0.iter().map(|process| process.steps).max().unwrap_or(0)
    }

    fn only_profiled(self) -> bool {
        self.steps() == 0 && self.any(|report| report.profiled)
    }

    /// Whether its torch can run on a card. With no report, nothing speaks against that.
    fn has_kernels_for(self, card: &Card) -> bool {
        self.reports().all(|report| has_kernels(&report.architectures, card.capability))
    }
}

/// Whether a rehearsal ended for want of GPU memory.
pub fn ran_out_of_gpu_memory(run: &Record) -> bool {
    ran_out(run, &explain_run(run))
}

fn ran_out(run: &Record, report: &Report) -> bool {
    let died_of_it = report.findings.first().is_some_and(|finding| {
        !finding.figures.contains_key("spilled_bytes")
            && matches!(
                finding.cause,
                Cause::GpuCapacity
                    | Cause::GpuFragmentation
                    | Cause::GpuHugeRequest
                    | Cause::GpuOtherProcess
                    | Cause::GpuProcessCap
                    | Cause::GpuLibraryAlloc
            )
    });
    // A script may catch the error at every batch, or turn it into a message of its own.
    let processes: Vec<_> = run.processes.values().collect();
    let pass = Pass(&processes);
    let never_got_going = pass.steps() == 0 && pass.devices().any(|device| device.refusals > 0);
    let interrupted = run.end.as_ref().is_some_and(|end| end.interrupted);
    !interrupted && (died_of_it || never_got_going)
}

pub(crate) fn judge(run: &Record, rehearsal: &Rehearsal, report: Report) -> Report {
    let first: Vec<_> = run.processes.values().collect();
    let first = Pass(&first);
    let again: Vec<_> = rehearsal.unlimited.iter().flat_map(|again| &again.processes).collect();
    let measured = Some(Pass(&again)).filter(|again| again.peak() >= first.peak());
    let measured = measured.unwrap_or(first);

    let ran_out = ran_out(run, &report);
    let doubt = untrustworthy(first, rehearsal)
        .or_else(|| ran_out.then(|| only_when_eager(measured)).flatten())
        .or_else(|| (!ran_out).then(|| no_evidence(run, first, rehearsal, &report)).flatten());
    let so_far = (!ran_out && doubt.is_none()).then(|| unfinished(run, first)).flatten();
    let fits = (doubt.is_none() && so_far.is_none()).then_some(!ran_out);

    let devices = need::of_each_device(measured);
    let fullest = devices.first();
    let is_whole = match &rehearsal.unlimited {
        Some(again) => again.ended_well && doubt.is_none(),
        None => !ran_out && doubt.is_none() && !first.only_profiled(),
    };
    let at_most = fullest.filter(|_| is_whole).map(|device| device.needs_at_most_bytes);
    let usable = rehearsal.card.usable_bytes;
    // No saving and no card outlasts a leak.
    let leaks =
        report.findings.first().is_some_and(|finding| finding.pattern == Some(Pattern::Leak))
            || measured.any(|report| {
                report.stopped && report.devices.iter().any(|device| leak(&device.floors).is_some())
            });
    let remedies = match fullest {
        Some(device) if fits == Some(false) && is_whole && !leaks => {
            remedies::ranked(measured, rehearsal, device)
        }
        _ => Vec::new(),
    };
    let mut findings = report.findings;
    // The agent ends a script that it declines, and that is no death.
    findings.retain(|_| first.0.iter().all(|process| process.declined.is_none()));
    if let Some((finding, device)) =
        findings.first_mut().zip(fullest).filter(|_| !remedies.is_empty())
    {
        revise(finding, device.needs_at_least_bytes > usable, &remedies);
    }
    // Where no variable was found to hold a leak, the line that made most of it is the best lead.
    if let Some((finding, device)) = findings.first_mut().zip(fullest).filter(|_| leaks && ran_out)
    {
        *finding = finding.clone().at(device.largest.first().and_then(|it| it.location.as_ref()));
    }
    let is_worst_case =
        |guess: &Guess| matches!(guess.kind, GuessKind::Selection | GuessKind::Distinct);
    let fit = Fit {
        worst_case: measured.any(|report| report.guesses.iter().any(is_worst_case)),
        has_kernels: measured.has_kernels_for(&rehearsal.card),
        card: rehearsal.card.clone(),
        gpus: rehearsal.gpus,
        so_far: so_far.is_some(),
        only_profiled: first.only_profiled(),
        needs_at_least_bytes: fullest.map(|device| device.needs_at_least_bytes),
        needs_at_most_bytes: at_most,
        margin_bytes: at_most.map(|needed| usable.0 as i64 - needed.0 as i64),
        allowance_bytes: fullest.map(|device| device.allowance.total()),
        cards_that_would_do: match is_whole && !leaks {
            true => need::cards_that_would_do(measured, &rehearsal.card, &devices),
            false => Vec::new(),
        },
        remedies,
        sandbox: assumptions::of_the_sandbox(&rehearsal.isolation, &findings),
        devices,
    };
    Report {
        fits,
        reason: doubt.or(so_far),
        assumptions: assumptions::all(measured, first, rehearsal, &fit),
        gpu: GpuPeaks {
            peak_allocated_bytes: measured.peak(),
            peak_reserved_bytes: measured.devices().map(|device| device.reserved).max(),
        },
        findings,
        allocations: fit.devices.first().map(|device| device.largest.clone()).unwrap_or_default(),
        fit: Some(fit),
        ..report
    }
}

/// The rules saw one failed request. A rehearsal has seen the whole peak.
fn revise(finding: &mut Finding, is_too_big: bool, remedies: &[Remedy]) {
    if finding.cause == Cause::GpuFragmentation && is_too_big {
        *finding = finding.clone().caused_by(Cause::GpuCapacity);
        finding.fixes.clear();
    }
    match (finding.cause, finding.pattern) {
        // The others have a cure of their own, and these would only hide them.
        (_, Some(Pattern::WrongDevice | Pattern::EvalWithGrad)) => return,
        // Nothing that shrinks a step helps before the first.
        _ if finding.phase == Some(Phase::Loading) && finding.pattern.is_some() => return,
        (Cause::GpuHugeRequest | Cause::GpuFragmentation, _)
        | (_, Some(Pattern::OutlierBatch | Pattern::LargeLogits)) => finding.fixes.truncate(1),
        (Cause::GpuCapacity | Cause::GpuLibraryAlloc, _) => finding.fixes.clear(),
        _ => return,
    }
    let is_said = |remedy: &Remedy| finding.fixes.iter().any(|fix| fix.contains(&remedy.change));
    let more: Vec<_> = remedies.iter().filter(|it| !is_said(it)).map(Remedy::to_string).collect();
    finding.fixes.extend(more);
}

/// Why even running out of memory would prove nothing.
fn untrustworthy(pass: Pass<'_>, rehearsal: &Rehearsal) -> Option<String> {
    if let Some(why) = pass.0.iter().find_map(|process| process.declined.as_ref()) {
        return Some(format!("The script cannot be rehearsed: {why}."));
    }
    if !rehearsal.unanswered.is_empty() {
        return Some(format!("The null GPU cannot answer {}.", rehearsal.unanswered.join(", ")));
    }
    if let Some(error) = pass.reports().find_map(|report| report.broken.as_ref()) {
        return Some(format!("oomless itself failed inside the script: {error}"));
    }
    let guesses = pass.reports().flat_map(|report| &report.guesses);
    let unbounded = guesses.into_iter().find(|guess| guess.kind == GuessKind::Unbounded)?;
    Some(assumptions::of_a_guess(unbounded))
}

/// Why a run that filled the card may not on a real one.
fn only_when_eager(pass: Pass<'_>) -> Option<String> {
    let mut lines = pass.devices().flat_map(|device| &device.lines);
    (pass.any(|report| report.compiled) && lines.any(|line| line.kind == "flex_attention")).then(|| {
        "It filled the card, but flex_attention ran eagerly and built all its scores. Compiled, it never does.".into()
    })
}

/// Why a run that did not fill the card does not show that it fits.
fn no_evidence(
    run: &Record,
    pass: Pass<'_>,
    rehearsal: &Rehearsal,
    report: &Report,
) -> Option<String> {
    let end = run.end.as_ref()?;
    if end.interrupted {
        return (pass.steps() == 0).then(|| "It was interrupted before its first step.".into());
    }
    if end.exit_code != 0 {
        let said =
            |text| run.crashes.iter().chain(&run.output).any(|clue| clue.quote.contains(text));
        let hint = if said("invalid device ordinal") || said("Invalid device id") {
            format!(
                " It wants more than the {} GPU(s) that it was given: set --gpus.",
                rehearsal.gpus
            )
        } else if said("env:// rendezvous") {
            format!(" It wants a launcher: torchrun --nproc-per-node {} ...", rehearsal.gpus)
        } else if pass.any(|report| report.stopped) {
            " Part of it had been stopped in mid-training, so what came after may have missed its \
             output. Rehearse each stage alone, or raise --steps."
                .into()
        } else {
            String::new()
        };
        let how = match report.findings.first().map(|finding| finding.cause) {
            None | Some(Cause::NotMemory | Cause::WorkerDied) => {
                "failed, and not for want of GPU memory"
            }
            Some(_) => "ran into a limit of this machine, and not of the GPU",
        };
        return Some(format!("The script {how} (exit code {}).{hint}", end.exit_code));
    }
    let why = if pass.0.is_empty() {
        "No process imported torch with the agent on its path, so nothing used CUDA. \
         That takes Python 3.10 or later, with PYTHONPATH kept and no -I, -E or -S."
    } else if pass.devices().all(|device| device.allocated == Bytes(0)) {
        "The script never used CUDA. Check that it moves its model to \"cuda\"."
    } else if pass.steps() == 0 && !pass.only_profiled() {
        "The script never took a step with a torch.optim optimizer, so training's peak was not seen."
    } else {
        return None;
    };
    Some(why.into())
}

/// The rise for each step, if memory between steps keeps rising. The first step's is no leak.
fn leak(floors: &[Bytes]) -> Option<Bytes> {
    let floors = floors.get(1..)?;
    let pairs = || floors.windows(2);
    let rises = pairs().filter(|pair| pair[1] - pair[0] >= LEAST_LEAK).count();
    let ever_falls = pairs().any(|pair| pair[0] - pair[1] >= LEAST_LEAK);
    let lately = *floors.last()? - floors[floors.len().saturating_sub(4)];
    (rises >= 2 && !ever_falls && lately >= LEAST_LEAK)
        .then(|| (floors[floors.len() - 1] - floors[0]) * (1.0 / (floors.len() - 1) as f64))
}

/// Why the worst may be still to come.
fn unfinished(run: &Record, pass: Pass<'_>) -> Option<String> {
    let interrupted = run.end.as_ref().is_none_or(|end| end.interrupted);
    if !interrupted && !pass.any(|report| report.stopped) {
        return None;
    }
    let why = if let Some(rise) = pass.devices().filter_map(|device| leak(&device.floors)).max() {
        format!(
            "GPU memory rose by {rise} a step, so a longer run may fill the card. \
             Look for tensors that are kept from step to step."
        )
    } else if pass.any(|report| report.awaits_an_optimizer) {
        "one of its optimizers had not yet taken two steps. Raise --steps.".into()
    } else if interrupted {
        "it was interrupted.".into()
    } else if pass.any(|report| report.shapes_varied && !report.epoch_finished) {
        "batch shapes varied and the epoch was not finished, so the longest example may be still \
         to come. --epoch goes through all the data."
            .into()
    } else if pass.steps() < 2 {
        "the optimizer's state appears only after the first step. Use --steps 2 or more.".into()
    } else {
        return None;
    };
    Some(format!("It fits so far, but {why}"))
}
