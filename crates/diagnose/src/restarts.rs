//! Which deaths a restart can get past, and what the report says of those that it did.

use crate::record::{Death, Record, Restart};
use crate::{Cause, Finding, Report, explain_run};

const SIGKILL: u64 = 9;
/// A leak's last step, or the time to a death, varies by this share from one attempt to the next.
const NOISE: f64 = 0.1;
const NOISE_SECONDS: f64 = 0.05;
/// A kill from outside can come at the same step by chance, and before the first step more so.
const KILLS_AT_ONE_STEP: usize = 3;
const KILLS_AT_ONE_TIME: usize = 5;
/// In lower case: an error or a line of source with one of these was reading a checkpoint.
const LOADING: [&str; 10] = [
    "unpickl",
    "pytorchstreamreader",
    "state_dict",
    "safetensor",
    "checkpoint",
    "badzipfile",
    "eoferror",
    "jsondecodeerror",
    "load(",
    "from_pretrained(",
];

impl Death {
    /// `None` unless the attempt failed.
    pub fn of(run: &Record) -> Option<Self> {
        let end = run.end.as_ref().filter(|end| end.exit_code != 0)?;
        let report = explain_run(run);
        let finding = report.findings.into_iter().find(|finding| !finding.survived);
        Some(Self {
            exit_code: end.exit_code,
            steps: report.steps,
            seconds: end.seconds,
            saved: false,
            finding: finding.unwrap_or_else(|| Finding::new(Cause::NotMemory)),
        })
    }

    /// It got SIGKILL, and not for want of memory.
    pub fn is_kill(&self) -> bool {
        self.finding.figures.get("signal") == Some(&Some(SIGKILL))
    }

    pub fn is_worth_a_restart(&self) -> bool {
        let is_an_error =
            matches!(self.finding.cause, Cause::NotMemory | Cause::AbiMismatch | Cause::WorkerDied);
        !is_an_error || self.is_kill()
    }

    pub fn is_before_training(&self) -> bool {
        self.steps.unwrap_or(0) == 0 && !self.saved
    }

    /// An ordinary error, before the first step, that speaks of loading.
    pub fn is_from_loading(&self) -> bool {
        let code = self.finding.location.iter().flat_map(|location| &location.code);
        let mut texts = self.finding.evidence.iter().chain(code).map(|text| text.to_lowercase());
        self.finding.cause == Cause::NotMemory
            && !self.is_kill()
            && self.is_before_training()
            && texts.any(|text| LOADING.iter().any(|word| text.contains(word)))
    }

    /// It died as it did before, and another attempt would too.
    pub fn repeats(&self, earlier: &[Restart]) -> bool {
        let mut before = earlier.iter().rev().map(|restart| &restart.death);
        let steps = |death: &Self| death.steps.unwrap_or(0);
        if self.saved {
            return false;
        }
        if !self.is_kill() {
            // Step counts can be compared only if both attempts began at the same place.
            return before.next().is_some_and(|last| {
                let further = steps(self) as f64 > steps(last) as f64 * (1.0 + NOISE) + 1.0;
                last.finding.cause == self.finding.cause && (last.saved || !further)
            });
        }
        let alike = |other: &&Self| {
            let apart = (other.seconds - self.seconds).abs();
            let on_time = steps(self) > 0 || apart <= NOISE_SECONDS.max(self.seconds * NOISE);
            other.is_kill() && !other.saved && steps(other) == steps(self) && on_time
        };
        let enough = if steps(self) > 0 { KILLS_AT_ONE_STEP } else { KILLS_AT_ONE_TIME };
        before.take_while(alike).count() + 1 >= enough
    }

    /// A few words for a list of deaths.
    pub fn summary(&self) -> String {
        match (self.is_kill(), self.steps) {
            (true, Some(steps @ 1..)) => format!("killed by SIGKILL at step {steps}"),
            (true, _) => "killed by SIGKILL".into(),
            _ if self.is_from_loading() => "it could not load its checkpoint".into(),
            _ => self.finding.summary.clone(),
        }
    }
}

/// `said_killed`: a launcher or a DataLoader said that one of its processes got SIGKILL.
pub(crate) fn describe(run: &Record, said_killed: bool, mut report: Report) -> Report {
    let failed = run.end.as_ref().filter(|end| end.exit_code != 0 && !end.interrupted);
    let killed = failed.is_some_and(|end| said_killed || end.exit_code == 128 + SIGKILL as i32);
    let verdict = report.findings.first_mut().filter(|finding| finding.cause == Cause::NotMemory);
    if let Some(finding) = verdict.filter(|_| killed) {
        finding.figures.insert("signal".into(), Some(SIGKILL));
    }
    // A leak that killed ten attempts is one finding.
    let kind = |finding: &Finding| (finding.cause, finding.pattern);
    for Restart { death, .. } in run.restarts.latest.iter().rev() {
        let is_known = report.findings.iter().any(|known| kind(known) == kind(&death.finding));
        if !is_known && death.finding.cause != Cause::NotMemory {
            report.findings.push(Finding { survived: true, ..death.finding.clone() });
        }
    }
    Report {
        restarts: Some(run.restarts.count),
        restart_history: run.restarts.latest.clone(),
        not_restarted: run.restarts.refusal.clone(),
        ..report
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn death(cause: Cause, steps: u64, saved: bool) -> Death {
        let finding =
            Finding::new(cause).figure("signal", (cause == Cause::NotMemory).then_some(SIGKILL));
        Death { exit_code: 137, steps: Some(steps), seconds: 5.0, saved, finding }
    }

    fn repeats(deaths: &[Death]) -> bool {
        let (last, earlier) = deaths.split_last().unwrap();
        let restart =
            |death| Restart { death, checkpoint: None, passed_over: Vec::new(), remedy: None };
        last.repeats(&earlier.iter().cloned().map(restart).collect::<Vec<_>>())
    }

    #[test]
    fn a_memory_death_repeats_unless_the_job_saved_or_got_further() {
        let oom = |steps, saved| death(Cause::HostOomKill, steps, saved);
        assert!(!repeats(&[oom(0, false)]));
        assert!(repeats(&[oom(190, false), oom(193, false)]));
        assert!(repeats(&[oom(150, true), oom(50, false)]));
        assert!(!repeats(&[oom(190, true), oom(190, true)]));
        assert!(!repeats(&[oom(10, false), oom(900, false)]));
        assert!(!repeats(&[death(Cause::FdExhausted, 10, false), oom(10, false)]));
    }

    #[test]
    fn kills_repeat_only_when_chance_cannot_explain_them() {
        let kills = |steps: &[u64]| -> Vec<_> {
            steps.iter().map(|&steps| death(Cause::NotMemory, steps, false)).collect()
        };
        assert!(!repeats(&kills(&[7, 3, 5, 5])));
        assert!(repeats(&kills(&[5, 5, 5])));
        assert!(!repeats(&kills(&[0; 4])));
        assert!(repeats(&kills(&[0; 5])));
    }
}
