//! The report as JSON.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::text;

#[derive(clap::Args)]
pub struct Json {
    /// Also write the report as JSON. With -, it is one line on standard output.
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

impl Json {
    pub fn path(&self) -> Option<&Path> {
        self.json.as_deref()
    }

    pub fn is_standard_output(&self) -> bool {
        self.json.as_ref().is_some_and(|path| path.as_os_str() == "-")
    }

    /// Returns whether it was written, or not asked for. If not, it has said why.
    pub fn write(&self, report: &impl serde::Serialize) -> bool {
        let Some(path) = &self.json else { return true };
        let write = || match self.is_standard_output() {
            true => writeln!(io::stdout(), "{}", serde_json::to_string(report)?),
            false => std::fs::write(path, serde_json::to_string_pretty(report)? + "\n"),
        };
        write()
            .inspect_err(|error| text::say(&format!("cannot write {}: {error}", path.display())))
            .is_ok()
    }
}
