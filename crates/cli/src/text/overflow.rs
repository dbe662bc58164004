//! The steps that spilled, as terminal text.

use oomless_diagnose::Report;

use super::Page;

const MOST_STEPS: usize = 4;

/// The first few of a batch's.
pub fn shapes(shapes: &[Vec<u64>]) -> String {
    shapes.iter().take(3).map(|shape| format!("{shape:?}")).collect::<Vec<_>>().join(" ")
}

pub fn summary(report: &Report) -> Option<String> {
    let (overflow, count) = report.overflow.as_ref().zip(report.overflow_steps)?;
    let rank = overflow.rank.map_or(String::new(), |rank| format!(", most often on rank {rank}"));
    // A rehearsal's steps take no time that means anything.
    let lost = overflow.seconds_lost.filter(|_| report.fit.is_none());
    let lost = lost.map_or(String::new(), |lost| format!(", which lost {lost:.1} s"));
    let steps = if count == 1 { "1 step".into() } else { format!("{count} steps") };
    Some(format!("{steps}{rank}, by up to {}{lost}", overflow.peak_bytes))
}

pub(super) fn render(page: &mut Page, report: &Report) {
    let Some((overflow, summary)) = report.overflow.as_ref().zip(summary(report)) else { return };
    page.row("Spilled", &summary);
    for spill in overflow.steps.iter().take(MOST_STEPS) {
        let batch = if spill.shapes.is_empty() {
            String::new()
        } else {
            format!(", batch {}", shapes(&spill.shapes))
        };
        page.row("", &format!("step {}: {}{batch}", spill.step, spill.peak_bytes));
    }
}
