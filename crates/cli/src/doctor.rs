//! `oomless doctor`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::value_parser;
use oomless_diagnose::explain_checkup;
use oomless_watch::doctor::{self, CheckError};

use crate::json::Json;
use crate::text;

const FOUND_FAULTS: u8 = 1;
const COULD_NOT_CHECK: u8 = 2;
const MOST_SECONDS: u64 = 3600;

#[derive(clap::Args)]
pub struct Doctor {
    /// The interpreter to check, or its environment's folder [default: python, on the PATH]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
    /// Call it a hang when loading and using one package takes longer than this.
    #[arg(long, value_name = "SECONDS", default_value_t = doctor::TRIAL_SECONDS, value_parser = value_parser!(u64).range(1..=MOST_SECONDS))]
    timeout: u64,
    #[command(flatten)]
    json: Json,
}

impl Doctor {
    pub fn execute(self) -> ExitCode {
        let python = doctor::choose_python(self.python.as_deref());
        let (checkup, machine) = doctor::check(&python, Duration::from_secs(self.timeout));
        if matches!(checkup, Err(CheckError::Stopped)) {
            text::say("stopped before the checks were done");
            return ExitCode::from(COULD_NOT_CHECK);
        }
        let checkup = checkup.as_ref().map_err(|error| format!("{python}, which {error}"));
        let was_asked = checkup.is_ok();
        let report = explain_checkup(checkup, &machine);
        if !self.json.is_standard_output() {
            // A reader that has gone, such as `head`, has all that it wanted.
            write!(anstream::stdout(), "{}", text::doctor::render(&report)).ok();
        }
        ExitCode::from(match () {
            _ if !self.json.write(&report) || !was_asked => COULD_NOT_CHECK,
            _ if !report.findings.is_empty() => FOUND_FAULTS,
            _ if report.reason.is_some() => COULD_NOT_CHECK,
            _ => 0,
        })
    }
}
