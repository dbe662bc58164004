//! `oomless run`.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use oomless_diagnose::{Bytes, Cause, Report, explain_run};
use oomless_watch::{Finished, Glob, Job, Notice, Policy, ResumeWith, Turn, exit_like};

use crate::json::Json;
use crate::text;

const BAD_USAGE: u8 = 2;
const MOST_PASSED_OVER: usize = 5;

#[derive(clap::Args)]
pub struct Run {
    /// After a memory death or a SIGKILL, start the job again, up to this many times.
    #[arg(long, value_name = "N")]
    restarts: Option<u32>,
    /// The files or folders that the job saves, in quotes: 'out/checkpoint-*'
    #[arg(long, value_name = "GLOB", requires = "restarts")]
    checkpoints: Option<Glob>,
    /// Arguments to add on a restart. {} is the newest whole checkpoint: '--resume {}'
    #[arg(long, value_name = "ARGS", requires = "checkpoints", allow_hyphen_values = true)]
    resume_with: Option<ResumeWith>,
    #[command(flatten)]
    watched: Watched,
}

/// The arguments of every verb that runs a job.
#[derive(clap::Args)]
pub struct Watched {
    #[command(flatten)]
    json: Json,
    /// Keep the run record in this file or folder [default: ~/.local/state/oomless/runs]
    #[arg(long, value_name = "PATH")]
    record: Option<PathBuf>,
    /// When a GPU is full, let each process spill this much into pinned host memory.
    #[arg(long, value_name = "SIZE")]
    overflow: Option<Bytes>,
    /// The job, as you would type it.
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

impl Watched {
    pub fn into_parts(self) -> (Job, Json) {
        let Self { json, record, overflow, command } = self;
        (Job { command, record, overflow, ..Job::default() }, json)
    }
}

impl Run {
    pub fn execute(self) -> ExitCode {
        let (job, json) = self.watched.into_parts();
        let Self { restarts, checkpoints, resume_with, .. } = self;
        if resume_with.is_some() && ResumeWith::would_be_lost_on(&job.command) {
            text::say(
                "--resume-with adds arguments that this shell would drop. Pass them on: sh -c 'python train.py \"$@\"' sh",
            );
            return ExitCode::from(BAD_USAGE);
        }
        let policy = Policy { restarts: restarts.unwrap_or(0), checkpoints, resume_with };
        let ran = job.run(&policy, |notice| tell(notice, &json), |turn| announce(turn, &policy));
        let Finished { status, record, stored, .. } = match ran {
            Ok(finished) => finished,
            Err(error) => {
                text::say(&format!("{}: {error}", job.command[0].display()));
                return ExitCode::from(error.exit_code());
            }
        };
        let report = Report {
            record: stored.as_ref().ok().map(|path| path.display().to_string()),
            ..explain_run(&record)
        };
        // Whoever pressed Ctrl-C knows why the job ended.
        let interrupted = record.end.is_some_and(|end| end.interrupted);
        let speaks =
            report.findings.iter().any(|finding| !interrupted || finding.cause != Cause::NotMemory);
        if speaks || report.overflow.is_some() || report.restarts > Some(0) {
            show(&report);
        }
        if let Some(error) = stored.err().filter(|_| speaks || job.record.is_some()) {
            text::say(&format!("the run record could not be kept: {error}"));
        }
        json.write(&report);
        exit_like(status)
    }
}

fn announce(turn: Turn<'_>, policy: &Policy) {
    let resumes = policy.resume_with.is_some();
    match turn {
        Turn::OlderCheckpoints(count) if resumes => text::say(&format!(
            "--checkpoints already matches {count} from before this run. Until the job saves one of its own, a restart will resume from the newest of those"
        )),
        Turn::OlderCheckpoints(_) => {}
        Turn::EndedStall => text::say("the job had stalled at its memory limit, so it was ended"),
        Turn::Restarting { number, restart, is_older, is_unchecked } => {
            for passed in restart.passed_over.iter().take(MOST_PASSED_OVER) {
                text::say(&format!("passed over {}: {}", text::short(&passed.path), passed.why));
            }
            let note = match () {
                _ if !resumes => "",
                _ if restart.checkpoint.is_none() => ", since --checkpoints matches nothing whole",
                _ if is_older => ", which is from before this run",
                _ if is_unchecked => ", whose format oomless cannot check",
                _ => "",
            };
            let line = text::restarts::line(restart);
            text::say(&format!("restart {number} of {}: {line}{note}", policy.restarts));
        }
    }
}

pub fn show(report: &Report) {
    // The job may have closed or filled its output. Its exit status must still be ours.
    write!(anstream::stderr(), "\n{}", text::render(report)).ok();
}

pub fn tell(notice: Notice<'_>, json: &Json) {
    match notice {
        // A stalled job may never end, or be killed together with us, so the report is given now.
        Notice::Stalled(record) => {
            let report = Report {
                reason: Some("The job is still running. oomless has not touched it.".into()),
                ..explain_run(record)
            };
            show(&report);
            if !json.is_standard_output() {
                json.write(&report);
            }
        }
        Notice::Forecast(line) => text::say(line),
        Notice::MeasuringTheNeed => {}
        Notice::WaitingForBackground => text::say(
            "the command has ended, and training that it started goes on: waiting for that",
        ),
        Notice::EndedLeftovers(names) => {
            let some: Vec<_> = names.iter().take(5).map(String::as_str).collect();
            text::say(&format!(
                "ended {} that the job left running: {}",
                names.len(),
                some.join(", ")
            ));
        }
    }
}
