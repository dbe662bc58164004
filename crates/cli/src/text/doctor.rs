//! What `doctor` found, and then what it checked.

use oomless_diagnose::Report;

use super::{BOLD, LABEL, Page, WIDTH};

pub fn render(report: &Report) -> String {
    let mut page = Page::default();
    for finding in &report.findings {
        page.finding(finding);
        page.0.push('\n');
    }
    match (report.findings.as_slice(), &report.reason) {
        ([], None) => page.headline(BOLD, "no fault found"),
        ([], Some(_)) => page.headline(BOLD, "could not check everything"),
        _ => {}
    }
    report.reason.iter().for_each(|reason| page.row("Failed", reason));
    page.rows("Checked", &packed(&report.checked));
    page.rows("Not here", &packed(&report.not_there));
    page.0
}

/// As many whole items to a line as fit.
fn packed(items: &[String]) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for item in items {
        match lines.last_mut().filter(|line| line.len() + item.len() + 2 <= WIDTH - LABEL - 2) {
            Some(line) => line.extend([", ", item]),
            None => lines.push(item.clone()),
        }
    }
    lines
}
