//! A memory snapshot's report as terminal text.

use oomless_diagnose::{Fragmentation, Report, SnapshotPeak};

use super::{BOLD, Page, listed};

pub(super) fn render(page: &mut Page, report: &Report, snapshot: &SnapshotPeak) {
    let allocated = report.gpu.peak_allocated_bytes.unwrap_or_default();
    let device = snapshot.device;
    match report.findings.first() {
        Some(finding) => page.finding(finding),
        None => {
            let when = snapshot.phase.map_or(String::new(), |phase| format!(" {}", phase.when()));
            let headline = format!("GPU {device} peaked at {allocated}{when}, and shows no death");
            page.headline(BOLD, &headline);
        }
    }
    page.row("Peak", &peak(report, snapshot));
    page.allocations(&report.allocations);
    page.row("Slack", &slack(snapshot.fragmentation));
    if snapshot.survived_refusals > 0 {
        page.row("Survived", &format!("{} refused request(s)", snapshot.survived_refusals));
    }
    if !report.ruled_out.is_empty() {
        page.row("It is not", &listed(&report.ruled_out));
    }
    page.rows("Note", &report.assumptions);
}

pub fn peak(report: &Report, snapshot: &SnapshotPeak) -> String {
    let allocated = report.gpu.peak_allocated_bytes.unwrap_or_default();
    let reserved = report.gpu.peak_reserved_bytes.unwrap_or_default();
    let over = match snapshot.allocations {
        0 => String::new(),
        count => format!(", over {count} allocations"),
    };
    format!("{allocated} requested and {reserved} reserved{over}")
}

pub fn slack(pieces: Fragmentation) -> String {
    let slack = pieces.reserved_bytes - pieces.allocated_bytes;
    format!(
        "{slack} at that moment, {:.1}% of what was reserved. Of that, {} was stranded between live \
         tensors. The largest free piece was {}.",
        slack.of(pieces.reserved_bytes) * 100.0,
        pieces.stranded_bytes,
        pieces.largest_free_piece_bytes,
    )
}
