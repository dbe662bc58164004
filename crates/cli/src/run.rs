//! `oomless run`.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use oomless_diagnose::{Bytes, Cause, Report, explain_run};
use oomless_watch::{Finished, Job, Notice, exit_like};

use crate::json::Json;
use crate::text;

#[derive(clap::Args)]
pub struct Run {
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
        (Job { command: self.command, record: self.record, overflow: self.overflow }, self.json)
    }
}

impl Run {
    pub fn execute(self) -> ExitCode {
        let (job, json) = self.watched.into_parts();
        let Finished { status, record, stored } = match job.run(|notice| tell(notice, &json)) {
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
        if speaks || report.overflow.is_some() {
            show(&report);
        }
        if let Some(error) = stored.err().filter(|_| speaks || job.record.is_some()) {
            text::say(&format!("the run record could not be kept: {error}"));
        }
        json.write(&report);
        exit_like(status)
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
