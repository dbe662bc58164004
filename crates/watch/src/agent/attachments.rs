//! The files beside a channel: a rehearsal's report, and the allocator's snapshots.

use std::fs;
use std::path::{Path, PathBuf};

use oomless_diagnose::Moments;
use oomless_diagnose::record::Rehearsed;

/// As in python/oomless/_agent/source.py.
const LONGEST_CODE: usize = 200;

pub(super) struct Attachments {
    report: PathBuf,
    moments: Moments,
    /// Why a snapshot could not be read.
    broken: Option<String>,
    pub has_news: bool,
}

impl Attachments {
    pub fn beside(channel: &Path) -> Self {
        let name = format!(".{}", channel.file_name().unwrap_or_default().display());
        let report = channel.with_file_name(name);
        Self { report, moments: Moments::default(), broken: None, has_news: false }
    }

    pub fn take_history(&mut self, number: u32) {
        let mut path = self.report.clone().into_os_string();
        path.push(format!(".{number}"));
        let added = fs::read(&path).map_err(Into::into).and_then(|bytes| self.moments.add(&bytes));
        if let Err(error) = added {
            self.broken = Some(format!("the allocator's snapshot {error}"));
        }
        fs::remove_file(path).ok();
        self.has_news = true;
    }

    pub fn report(&self) -> Option<Rehearsed> {
        let mut report: Rehearsed = serde_json::from_slice(&fs::read(&self.report).ok()?).ok()?;
        report.broken = report.broken.or_else(|| self.broken.clone());
        for device in &mut report.devices {
            self.moments.fill(device);
            for at in device.lines.iter_mut().filter_map(|line| line.location.as_mut()) {
                at.code = code(at.file.as_ref(), at.line as usize);
            }
        }
        Some(report)
    }
}

fn code(file: &Path, line: usize) -> Option<String> {
    let source = file.is_file().then(|| fs::read(file))?.ok()?;
    let code =
        String::from_utf8_lossy(&source).lines().nth(line.checked_sub(1)?)?.trim().to_owned();
    (1..=LONGEST_CODE).contains(&code.chars().count()).then_some(code)
}
