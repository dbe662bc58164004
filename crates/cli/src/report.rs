//! `oomless report`.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use oomless_diagnose::Evidence;
use same_file::is_same_file;

use crate::explain::{self, BAD_INPUT, STDIN};
use crate::json::Json;
use crate::{page, text};

#[derive(clap::Args)]
pub struct Report {
    /// A run record, a log, a snapshot, or - for standard input. The default is the newest run.
    #[arg(value_name = "RUN")]
    input: Option<PathBuf>,
    /// Where to write the page. - is standard output [default: oomless-NAME.html, after the run]
    #[arg(short, long, value_name = "FILE.html")]
    output: Option<PathBuf>,
    #[command(flatten)]
    json: Json,
}

impl Report {
    pub fn execute(self) -> ExitCode {
        let Some((input, evidence, report)) = explain::read(self.input) else {
            return ExitCode::from(BAD_INPUT);
        };
        let output = self.output.unwrap_or_else(|| named_after(&input));
        if let Some(why) = clash(&input, &output, self.json.path()) {
            text::say(&why);
            return ExitCode::from(BAD_INPUT);
        }
        let run = match &evidence {
            Evidence::Run(run) => Some(run.as_ref()),
            _ => None,
        };
        let page = page::render(&report, run);
        let written = match output.as_os_str() == "-" {
            true => io::stdout().write_all(page.as_bytes()),
            false => fs::write(&output, page)
                .inspect(|()| text::say(&format!("wrote {}", output.display()))),
        };
        if let Err(error) = &written {
            text::say(&format!("cannot write {}: {error}", output.display()));
        }
        match self.json.write(&report) && written.is_ok() {
            true => ExitCode::SUCCESS,
            false => ExitCode::from(BAD_INPUT),
        }
    }
}

fn named_after(input: &Path) -> PathBuf {
    let stem = input.file_stem().filter(|stem| *stem != "-").unwrap_or("report".as_ref());
    format!("oomless-{}.html", stem.display()).into()
}

/// Why these cannot all be used, if two of them are one file.
fn clash(input: &Path, page: &Path, json: Option<&Path>) -> Option<String> {
    let input = if input.as_os_str() == "-" { Path::new(STDIN) } else { input };
    // Opening a pipe to compare it could block.
    let same =
        |a: &Path, b: &Path| a.is_file() && b.is_file() && is_same_file(a, b).unwrap_or(false);
    if let Some(output) = json.into_iter().chain([page]).find(|output| same(input, output)) {
        return Some(format!("{} is the input: name another file to write", output.display()));
    }
    json.filter(|json| *json == page || same(json, page))
        .map(|json| format!("-o and --json are both {}: give each its own", json.display()))
}
