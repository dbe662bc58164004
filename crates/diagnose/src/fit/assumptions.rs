//! Everything that a rehearsal's verdict rests on without having seen it.

use super::{Fit, Pass};
use crate::record::{Guess, GuessKind, Isolation, Rehearsal};
use crate::{Bytes, Finding};

pub(super) fn all(
    measured: Pass<'_>,
    first: Pass<'_>,
    rehearsal: &Rehearsal,
    fit: &Fit,
) -> Vec<String> {
    let mut guesses: Vec<_> = measured.reports().flat_map(|report| &report.guesses).collect();
    let place = |guess: &Guess| guess.location.as_ref().map(|at| (at.file.clone(), at.line));
    guesses.sort_by_key(|guess| (guess.kind, place(guess)));
    guesses.dedup_by_key(|guess| (guess.kind, place(guess)));

    let mut notes = Vec::new();
    let mut note = |applies: bool, text: &str| notes.extend(applies.then(|| text.to_owned()));
    let (major, minor) = rehearsal.card.capability;
    note(
        !fit.has_kernels,
        &format!(
            "This torch has no kernels for the {} (sm_{major}{minor}), so on the real card it would \
             not start. The answer is for a build that has them.",
            rehearsal.card.label
        ),
    );
    note(
        fit.only_profiled,
        "It made a profile and did not train, so training's peak was not seen.",
    );
    let unused = rehearsal.gpus as usize - fit.devices.len().min(rehearsal.gpus as usize);
    note(
        unused > 0 && !fit.devices.is_empty() && measured.reports().count() < 2,
        &format!(
            "It used only {} of the {} GPUs. A DDP or FSDP script needs its launcher in the command.",
            fit.devices.len(),
            rehearsal.gpus
        ),
    );
    let refusals: u64 = first.devices().map(|device| device.refusals).sum();
    note(
        refusals > 0 && rehearsal.unlimited.is_none(),
        &format!(
            "The card refused {refusals} request(s), and the script or torch went on without."
        ),
    );
    note(
        measured.any(|report| report.compiled),
        "torch.compile ran eagerly. Compiled code usually needs less, and CUDA graphs more.",
    );
    let was_cut_short = measured.any(|report| report.stopped);
    note(
        was_cut_short && !measured.any(|report| report.shapes_varied || report.epoch_finished),
        "Later batches have the shapes of the first ones. --epoch goes through all of them.",
    );
    note(
        was_cut_short && !measured.any(|report| report.evaluated),
        "No evaluation was seen after a step, so it is taken to need no more than training.",
    );
    let idle = measured.reports().map(|report| report.idle_weights).max().unwrap_or_default();
    note(
        was_cut_short && idle >= Bytes::mib(1),
        &format!(
            "{idle} of the optimizer's weights had no gradient. If they are unfrozen later, it needs more."
        ),
    );
    note(
        rehearsal.unlimited.as_ref().is_some_and(|again| !again.ended_well),
        "The second rehearsal, on a card that never fills, failed too, perhaps for want of this \
         machine's RAM. The need is only what was seen.",
    );
    note(
        measured.devices().any(|device| device.estimated),
        "The workspaces of cuDNN, cuFFT and cuSOLVER are estimates.",
    );
    note(
        measured.any(|report| report.undrawn_weights),
        "Large weights were not drawn on the host, so its random numbers differ from a real run's.",
    );
    if let Some(allowance) = fit.devices.first().map(|device| device.allowance) {
        let parts = [
            (allowance.context_bytes, "the CUDA context"),
            (allowance.libraries_bytes, "libraries"),
            (allowance.nccl_bytes, "NCCL"),
            (allowance.others_bytes, "the job's other processes and extensions"),
        ];
        let parts = parts.iter().filter(|(size, _)| *size > Bytes(0));
        let parts: Vec<_> = parts.map(|(size, name)| format!("{size} for {name}")).collect();
        notes.push(format!("Outside the allocator, the allowance is {}.", parts.join(", ")));
    }
    notes.extend(guesses.into_iter().map(of_a_guess));
    notes
}

pub(super) fn of_a_guess(guess: &Guess) -> String {
    let place = guess.location.as_ref().map_or("In native code".into(), |location| {
        format!("At {}:{}", location.file, location.line)
    });
    let taken_as = &guess.taken_as;
    let what = match guess.kind {
        GuessKind::Unbounded => {
            "a size depends on values that cannot be known, and has no worst case".into()
        }
        GuessKind::Selection => {
            format!(
                "a mask cannot be known, so it selects all {taken_as} elements (the worst case)"
            )
        }
        GuessKind::Placed => {
            format!("a mask was set at places that cannot be known, and selects {taken_as}")
        }
        GuessKind::Distinct => {
            format!("values cannot be known, so all {taken_as} are distinct (the worst case)")
        }
        GuessKind::Raw => "native code read values that cannot be known, and got zeros".into(),
        GuessKind::Read if taken_as.is_empty() => {
            "values that cannot be known were read, and stand-ins were given".into()
        }
        GuessKind::Read => format!("a value that cannot be known was read as {taken_as}"),
        GuessKind::Finite => "values were taken to be finite".into(),
    };
    format!("{place}, {what}.")
}

pub(super) fn of_the_sandbox(isolation: &Isolation, findings: &[Finding]) -> Vec<String> {
    let kept = isolation.kept_profiles.iter().map(|path| format!("Its profile was kept: {path}."));
    let lost =
        isolation.lost_profiles.iter().map(|why| format!("Its profile was not kept: {why}."));
    let mut notes: Vec<_> = lost.chain(kept).collect();
    let Isolation { discarded_files: count, some_discarded: some, .. } = isolation;
    let more =
        if *count > some.len() as u64 { format!(" ({count} in all)") } else { String::new() };
    let files = format!("{}{more}", some.join(", "));
    let evidence = findings.iter().flat_map(|finding| &finding.evidence);
    let failed_to_write = evidence.into_iter().any(|said| {
        ["Read-only file system", "Permission denied", "Value too large for defined data type"]
            .iter()
            .any(|error| said.contains(error))
    });
    if *count > 0 && !isolation.writes_denied {
        notes.push(format!("Its changes were thrown away: {files}. --write PATH keeps them."));
    } else if *count > 0 {
        notes.push(format!(
            "Namespaces are forbidden here, so its writes were denied: {files}. --write PATH allows them."
        ));
    }
    if failed_to_write && !(*count > 0 && isolation.writes_denied) {
        notes.push("The sandbox may have refused a write. --write PATH opens a path.".into());
    }
    if isolation.wanted_network {
        notes.push("It tried to use the network, which was closed. --network opens it.".into());
    }
    notes
}
