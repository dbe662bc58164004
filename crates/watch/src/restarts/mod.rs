//! Starts a job again after a death that another attempt can get past.

mod remedies;
mod resume;

use oomless_diagnose::record::{Death, Event, Header, Restart, Restarts};

use crate::checkpoints::{Checkpoint, Checkpoints, Choice, Glob};
use crate::job::{Finished, Job, Notice, StartError};
use crate::{recorder, signals};
use remedies::Remedies;
pub use resume::ResumeWith;

/// How often to restart, and from where.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub restarts: u32,
    pub checkpoints: Option<Glob>,
    pub resume_with: Option<ResumeWith>,
}

/// What the user should hear of between attempts.
#[derive(Debug)]
pub enum Turn<'a> {
    /// This many paths matched before the job began.
    OlderCheckpoints(usize),
    EndedStall,
    Restarting {
        number: u32,
        restart: &'a Restart,
        is_older: bool,
        is_unchecked: bool,
    },
}

/// What one attempt has from those before it. The default is a first and only attempt.
#[derive(Clone, Debug, Default)]
pub struct Attempt {
    pub(crate) header: Option<Header>,
    pub(crate) restarts: Restarts,
    pub(crate) remedies: Remedies,
    /// Another may follow.
    pub(crate) has_spare: bool,
}

impl Job {
    /// Returns the last attempt, whose record lists the others.
    ///
    /// Call this before the process has other threads: it takes over the signal mask.
    pub fn run(
        &self,
        policy: &Policy,
        notify: impl Fn(Notice<'_>) + Sync,
        tell: impl Fn(Turn<'_>),
    ) -> Result<Finished, StartError> {
        if policy.restarts == 0 {
            return self.supervise(None, &notify);
        }
        let checkpoints = policy.checkpoints.as_ref().map(Checkpoints::new);
        if let Some(count @ 1..) = checkpoints.as_ref().map(Checkpoints::count_older) {
            tell(Turn::OlderCheckpoints(count));
        }
        let mut series = Series { first: self, policy, checkpoints, last: None, job: self.clone() };
        series.job.attempt.has_spare = true;
        let mut finished = series.job.supervise(None, &notify)?;
        loop {
            if finished.was_ended_stalled {
                tell(Turn::EndedStall);
            }
            let interrupted = finished.record.end.as_ref().is_some_and(|end| end.interrupted);
            let Some(death) = Death::of(&finished.record).filter(|_| !interrupted) else {
                return Ok(finished);
            };
            let next = series.prepare(death, &finished, &tell).and_then(|()| {
                let next = series.job.supervise(None, &notify);
                next.map_err(|error| format!("{}: {error}.", self.command[0].display()))
            });
            match next {
                Ok(next) => finished = next,
                Err(refusal) => return Ok(refused(finished, refusal)),
            }
        }
    }
}

fn refused(mut finished: Finished, why: String) -> Finished {
    let restarts = Restarts { refusal: Some(why), ..finished.record.restarts.clone() };
    let event = Event::Restarts(restarts);
    finished.stored = finished.stored.and_then(|path| recorder::add_to(path, &event));
    finished.record.apply(event);
    finished
}

struct Series<'a> {
    first: &'a Job,
    policy: &'a Policy,
    checkpoints: Option<Checkpoints<'a>>,
    /// The newest whole checkpoint when the latest attempt began.
    last: Option<Checkpoint>,
    /// The latest attempt.
    job: Job,
}

impl Series<'_> {
    /// Makes `job` the next attempt, or says why there is to be none.
    fn prepare(
        &mut self,
        mut death: Death,
        finished: &Finished,
        tell: &impl Fn(Turn<'_>),
    ) -> Result<(), String> {
        let mut choice = self.choose();
        death.saved =
            choice.checkpoint.is_some() && choice.checkpoint != self.last && !choice.is_older;
        if !death.is_worth_a_restart() {
            choice = self.fall_back(&death)?;
        }
        let attempt = &mut self.job.attempt;
        if !attempt.has_spare {
            return Err(format!("--restarts {} is used up.", self.policy.restarts));
        }
        let remedy = attempt.remedies.add_for(death.finding.cause, &finished.record);
        if remedy.is_none() && death.is_worth_a_restart() && death.repeats(&attempt.restarts.latest)
        {
            return Err(match self.checkpoints {
                Some(_) => "It died in the same way again with no new checkpoint, and no remedy is left. If it dies before it can save, save more often.",
                None => "It died in the same way again and got no further, and no remedy is left. If it resumes by itself, give --checkpoints so that its progress shows.",
            }.into());
        }
        if finished.was_asked_to_stop || signals::stop_is_pending() {
            return Err("oomless was asked to stop.".into());
        }
        if finished.has_survivors {
            return Err("Some of its processes could not be ended, even by SIGKILL.".into());
        }

        let Choice { checkpoint, is_older, is_unchecked, passed_over } = choice;
        let path = checkpoint.as_ref().map(|checkpoint| checkpoint.path.as_path());
        let resume = self.policy.resume_with.as_ref().zip(path);
        let added = resume.into_iter().flat_map(|(with, path)| with.arguments(path));
        self.job.command = self.first.command.iter().cloned().chain(added).collect();
        let path = resume.map(|(_, path)| path.display().to_string());
        let restart = Restart { death, checkpoint: path, passed_over, remedy };
        let number = attempt.restarts.count + 1;
        tell(Turn::Restarting { number, restart: &restart, is_older, is_unchecked });

        attempt.restarts.push(restart, finished.record.outline());
        attempt.has_spare = number < self.policy.restarts;
        attempt.header = Some(finished.record.header.clone());
        self.job.record = finished.stored.as_ref().ok().cloned().or(self.job.record.take());
        self.last = checkpoint;
        Ok(())
    }

    fn choose(&self) -> Choice {
        self.checkpoints.as_ref().map(Checkpoints::choose).unwrap_or_default()
    }

    /// The one error that is worth a restart: a checkpoint that looked whole would not load.
    fn fall_back(&mut self, death: &Death) -> Result<Choice, String> {
        let given = self.last.clone().filter(|_| self.policy.resume_with.is_some());
        let Some(given) = given.filter(|_| death.is_before_training()) else {
            return Err("It did not die of memory or SIGKILL.".into());
        };
        let path = given.path.display().to_string();
        // If two in a row fail, the fault is in how they are loaded.
        let failed_before = self
            .job
            .attempt
            .restarts
            .latest
            .last()
            .is_some_and(|last| last.death.is_from_loading());
        if !death.is_from_loading() || failed_before {
            return Err(format!(
                "It did not die of memory or SIGKILL. If resuming from {path} is what failed, check --resume-with."
            ));
        }
        self.checkpoints.iter_mut().for_each(|all| all.distrust(given.clone()));
        // Starting over would write over what may be the only copy of days of work.
        Some(self.choose())
            .filter(|choice| choice.checkpoint.is_some())
            .ok_or_else(|| format!("It could not load {path}, and there is no earlier checkpoint."))
    }
}
