//! `oomless explain`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use oomless_diagnose::{Evidence, Report};

use crate::json::Json;
use crate::text;

pub const BAD_INPUT: u8 = 2;
pub const STDIN: &str = "/dev/stdin";

#[derive(clap::Args)]
pub struct Explain {
    /// A log, a PyTorch memory snapshot, a run record, or - for standard input. The default is the newest run.
    #[arg(value_name = "LOG|SNAPSHOT|RUN|-")]
    input: Option<PathBuf>,
    #[command(flatten)]
    json: Json,
}

impl Explain {
    pub fn execute(self) -> ExitCode {
        let Some((_, _, report)) = read(self.input) else { return ExitCode::from(BAD_INPUT) };
        if !self.json.is_standard_output() {
            // A reader that has gone, such as `head`, has all that it wanted.
            write!(anstream::stdout(), "{}", text::render(&report)).ok();
        }
        if self.json.write(&report) { ExitCode::SUCCESS } else { ExitCode::from(BAD_INPUT) }
    }
}

/// The input or its default, what it holds and what that means. If there is none, it has said why.
pub fn read(input: Option<PathBuf>) -> Option<(PathBuf, Evidence, Report)> {
    let Some(input) = input.or_else(default_input) else {
        text::say("no run has been recorded yet: name a log, or - for standard input");
        return None;
    };
    let (name, evidence) = match input.as_os_str() == "-" {
        // A file can be read in parts, on several cores.
        true if Path::new(STDIN).is_file() => {
            ("standard input".into(), Evidence::from_path(STDIN.as_ref()))
        }
        true => ("standard input".into(), Evidence::from_reader(io::stdin().lock())),
        false => (input.display().to_string(), Evidence::from_path(&input)),
    };
    let evidence = match evidence {
        Ok(evidence) => evidence,
        Err(error) => {
            text::say(&format!("{name} {error}"));
            return None;
        }
    };
    let mut report = evidence.explain();
    report.record = Some(name).filter(|_| matches!(evidence, Evidence::Run(_)) && input.is_file());
    Some((input, evidence, report))
}

/// Standard input if something is piped or redirected to it, and otherwise the newest run.
#[cfg(target_os = "linux")]
fn default_input() -> Option<PathBuf> {
    use std::io::BufRead;
    use std::os::unix::fs::FileTypeExt;

    let kind = std::fs::metadata(STDIN).map(|metadata| metadata.file_type());
    let piped = kind.is_ok_and(|kind| kind.is_fifo() || kind.is_file());
    match piped && io::stdin().lock().fill_buf().is_ok_and(|start| !start.is_empty()) {
        true => Some("-".into()),
        false => oomless_watch::newest_record(),
    }
}

#[cfg(not(target_os = "linux"))]
fn default_input() -> Option<PathBuf> {
    Some("-".into())
}
