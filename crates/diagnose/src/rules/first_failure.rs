//! Picks, from all the messages of all the ranks, the one that the death began with.

use crate::Weight::{Direct, Echo, Error, Hint, Launcher, Lost, Poison};
use crate::{Cause, Clue};

pub(crate) fn find(clues: &[Clue]) -> Option<&Clue> {
    // Each stretch ends where training went on. The last one holds the death.
    let mut stretches = clues.split_inclusive(|clue| clue.survived).rev();
    if went_on(clues) {
        // The log does not end in a death. It may hold one before a restart.
        return stretches.filter_map(origin).find(|clue| clue.names_a_resource() && !clue.handled);
    }
    let last = origin(stretches.next()?)?;
    if !is_echo(last) {
        return Some(last);
    }
    // The other ranks may have gone on for a while before they missed the dead one.
    let earlier = stretches.next().and_then(origin);
    earlier
        .filter(|clue| !clue.handled && (clue.names_a_resource() || clue.rank.is_some()))
        .or(Some(last))
}

/// Training went on after the last of these.
pub(super) fn went_on(clues: &[Clue]) -> bool {
    clues.last().is_some_and(|clue| clue.survived)
}

fn is_echo(clue: &Clue) -> bool {
    matches!(clue.weight, Lost | Echo | Launcher)
}

fn origin(clues: &[Clue]) -> Option<&Clue> {
    // A warning stands for the death only when no error does.
    let fatal: Vec<_> = clues.iter().filter(|clue| !clue.handled).collect();
    let among = if fatal.iter().all(|clue| is_echo(clue)) { clues.iter().collect() } else { fatal };
    let first = |weight| among.iter().copied().find(|clue| clue.weight == weight);

    let resource = first(Direct).or(first(Hint));
    let poison = first(Poison).filter(|poison| {
        resource
            .is_none_or(|clue| poison.offset < clue.offset || clue.cause == Cause::GpuLibraryAlloc)
    });
    let on_another_rank = resource.and_then(|later| {
        let error = first(Error).filter(|error| error.offset < later.offset)?;
        let ran_out_too =
            among.iter().any(|clue| clue.rank == error.rank && clue.names_a_resource());
        (error.rank? != later.rank? && !ran_out_too).then_some(error)
    });
    let vague =
        among.iter().copied().find(|clue| clue.cause == Cause::WorkerDied).or(first(Launcher));
    // Of ordinary errors, one that oomless knows or that has a traceback says the most.
    let errors = || among.iter().copied().filter(|clue| clue.weight == Error);
    let error = errors()
        .find(|clue| clue.location.is_some() || clue.sign != "exception")
        .or(errors().next());
    poison.or(on_another_rank).or(resource).or(error).or(first(Lost)).or(first(Echo)).or(vague)
}

/// Chooses between what the agent saw end a process and what the job printed.
pub(super) fn surer<'a>(fatal: &'a Clue, printed: &'a Clue) -> &'a Clue {
    let other_rank = printed.rank.is_some() && printed.rank != fatal.rank;
    let says_more = match fatal.weight {
        Lost | Echo | Launcher => !is_echo(printed),
        // A device assertion is printed by the driver, and is not in the exception.
        _ if printed.weight == Poison => true,
        // A launcher that dies of its child's death can raise any error.
        Error => printed.weight == Hint && !printed.handled || other_rank,
        _ => other_rank && !is_echo(printed),
    };
    if says_more { printed } else { fatal }
}

/// A sentence on the other ranks that failed after `first`.
pub(super) fn echoes(clues: &[Clue], first: Option<&Clue>) -> Option<String> {
    let rank = first?.rank?;
    let death = clues.split_inclusive(|clue| clue.survived).next_back()?;
    let mut others: Vec<_> =
        death.iter().filter_map(|clue| clue.rank).filter(|&other| other != rank).collect();
    others.sort_unstable();
    others.dedup();
    let listed = others.iter().take(8).map(u32::to_string).collect::<Vec<_>>().join(", ");
    let plural = if others.len() > 1 { "s" } else { "" };
    (!others.is_empty())
        .then(|| format!("Rank {rank} failed first. Rank{plural} {listed} followed."))
}
