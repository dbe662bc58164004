//! Restarts as terminal text: as each happens, and in the report.

use oomless_diagnose::Report;
use oomless_diagnose::record::Restart;

use super::{BOLD, Page, short};

const MOST_LISTED: usize = 4;

/// The death, and what came of it.
pub fn line(restart: &Restart) -> String {
    let how = match &restart.checkpoint {
        Some(path) => format!("resumed from {}", short(path)),
        None => "ran the command again as it was given".into(),
    };
    let remedy = restart.remedy.as_ref().map_or(String::new(), |remedy| format!("{remedy}, and "));
    format!("{}: {remedy}{how}", restart.death.summary())
}

/// For a job whose last attempt did not fail. Returns whether it wrote one.
pub(super) fn headline(page: &mut Page, report: &Report) -> bool {
    let failed = report.findings.first().is_some_and(|finding| !finding.survived);
    let Some(count @ 1..) = report.restarts.filter(|_| !failed) else { return false };
    let state = if report.exit_code == Some(0) { "ended well" } else { "has no end yet" };
    let plural = if count == 1 { "" } else { "s" };
    page.headline(BOLD, &format!("the job {state}, after {count} restart{plural}"));
    true
}

pub(super) fn render(page: &mut Page, report: &Report) {
    let count = report.restarts.unwrap_or(0) as usize;
    let latest = report.restart_history.iter().rev().zip((1..=count).rev()).take(MOST_LISTED);
    let mut lines: Vec<_> =
        latest.map(|(restart, number)| format!("{number}. {}", line(restart))).collect();
    if count > lines.len() {
        lines.push(format!("{} earlier, and then:", count - lines.len()));
    }
    lines.reverse();
    page.rows("Restarts", &lines);
    if let Some(why) = &report.not_restarted {
        page.row("Gave up", why);
    }
}
