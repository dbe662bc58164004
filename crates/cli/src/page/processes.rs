//! A row for each process, which opens to its own charts.

use maud::{Markup, html};
use oomless_diagnose::Bytes;
use oomless_diagnose::record::Process;

use super::chart::Chart;
use super::memory::{Story, name};
use super::scale::count;
use super::section;

const DETAIL: u32 = 200;
/// Past this many rows, the processes that do not train are folded away.
const MOST_OPEN: usize = 12;

/// A rank may have died before it could train.
fn leads(process: &Process) -> bool {
    process.has_trained() || process.rank.is_some() && !process.is_worker
}

pub fn render(story: &Story<'_>) -> Markup {
    let mut rows: Vec<_> = story
        .timelines()
        .map(|(process, timeline)| {
            let host = (!timeline.host.is_empty() && story.report.fit.is_none())
                .then(|| story.host_of(timeline, DETAIL));
            let gpu =
                (!timeline.gpu.is_empty()).then(|| story.gpu_of((process, timeline), &[], DETAIL));
            (process, [host, gpu])
        })
        .filter(|(_, charts)| charts.iter().any(Option::is_some))
        .collect();
    if rows.is_empty() {
        return html! {};
    }
    rows.sort_by_key(|(process, _)| (!leads(process), process.rank.is_none(), process.rank));
    let most = [0, 1]
        .map(|which| rows.iter().filter_map(|row| row.1[which].as_ref()).map(Chart::peak).max());
    let kinds = || {
        ["Host", "GPU"]
            .into_iter()
            .zip(most)
            .enumerate()
            .filter_map(|(which, (kind, most))| Some((which, kind, most?)))
    };
    let blamed = story.report.findings.first().and_then(|finding| finding.rank);
    let drawn = rows.iter().map(|(process, charts)| {
        html! {
            details.process {
                summary {
                    span.who {
                        b { (name(process)) } " "
                        @if blamed.is_some() && process.rank == blamed && leads(process) {
                            em { "failed first" } " "
                        }
                        small {
                            "pid " (process.pid)
                            @if process.steps > 0 { ", " (count(process.steps)) " steps" }
                        }
                    }
                    @for (which, _, most) in kinds() {
                        span.use {
                            @if let Some(chart) = &charts[which] {
                                (chart.sparkline(most)) span { (Bytes(chart.peak())) }
                            }
                        }
                    }
                }
                @for (which, kind, _) in kinds() {
                    @if let Some(chart) = &charts[which] {
                        h3 { (kind) " memory" }
                        (chart.render(story.steps_caption()))
                    }
                }
            }
        }
    });
    let drawn: Vec<_> = drawn.collect();
    let trainers = rows.iter().filter(|(process, _)| leads(process)).count();
    let (shown, folded) =
        drawn.split_at(if rows.len() > MOST_OPEN { trainers } else { rows.len() });
    let body = html! {
        div.heads { span.who {} @for (_, kind, _) in kinds() { span.use { (kind) " peak" } } }
        @for row in shown { (row) }
        @if !folded.is_empty() {
            details.more {
                summary { (folded.len()) " workers and other processes" }
                @for row in folded { (row) }
            }
        }
    };
    section(
        "Each process",
        "Open a row for its charts. A forked worker's figure is what it alone holds.",
        body,
    )
}
