//! The top of the page: the answer, and the figures that frame it.

use maud::{Markup, html};
use oomless_diagnose::record::Record;
use oomless_diagnose::{Bytes, Cause, Finding, Report};

use super::memory::Story;
use super::scale::{Unit, count};
use super::{percent, place, section};
use crate::text;

const NEARLY_FULL: f64 = 0.85;

fn capitalised(text: &str) -> String {
    let mut letters = text.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}

fn is_live(run: Option<&Record>) -> bool {
    run.is_some_and(|run| run.is_live)
}

pub fn headline(report: &Report, run: Option<&Record>) -> String {
    match is_live(run) && report.findings.is_empty() {
        true => "the job is running, with no sign of trouble".into(),
        false => text::headline(report),
    }
}

/// The class that colours the verdict, and a word for the state of the job.
fn state(report: &Report, run: Option<&Record>) -> (&'static str, &'static str) {
    let finding = report.findings.first().filter(|finding| !finding.survived);
    let was_stopped = run.and_then(|run| run.end.as_ref()).is_some_and(|end| end.interrupted);
    match (report.fits, report.exit_code, finding) {
        (Some(true), ..) => ("good", "Rehearsal"),
        (Some(false), ..) => ("bad", "Rehearsal"),
        _ if report.fit.is_some() => ("plain", "Rehearsal"),
        (_, _, Some(_)) if is_live(run) => ("warn", "Still running"),
        _ if is_live(run) => ("plain", "Still running"),
        (_, Some(0), Some(_)) => ("warn", "Ended, with a warning"),
        (_, Some(0), None) => ("good", "Ended well"),
        _ if was_stopped => ("plain", "Stopped"),
        (_, None, _) if run.is_some() => ("warn", "No end recorded"),
        (_, _, Some(finding)) if finding.cause == Cause::NotMemory => ("warn", "Failed"),
        (_, _, Some(_)) => ("bad", "Died"),
        _ => ("plain", "No finding"),
    }
}

/// Words in backquotes are commands or code.
fn prose(text: &str) -> Markup {
    let is_paired = text.matches('`').count().is_multiple_of(2);
    html! {
        @if is_paired {
            @for (index, part) in text.split('`').enumerate() {
                @if index % 2 == 1 { code { (part) } } @else { (part) }
            }
        } @else { (text) }
    }
}

fn row(label: &str, items: &[String]) -> Markup {
    html! {
        @if !items.is_empty() {
            dt { (label) }
            dd class=[(label == "Fix").then_some("fix")] { ul { @for item in items { li { (prose(item)) } } } }
        }
    }
}

/// With the commands among them marked as code.
fn fixes(finding: &Finding) -> Vec<String> {
    let is_command = |fix: &String| finding.commands.contains(fix) && !fix.contains('`');
    let marked = |fix: &String| if is_command(fix) { format!("`{fix}`") } else { fix.clone() };
    finding.fixes.iter().map(marked).collect()
}

fn grounds(finding: &Finding) -> Markup {
    html! {
        @for sentence in &finding.evidence { p { (prose(sentence)) } }
        @if let Some(location) = &finding.location { p.line { (place(location)) } }
    }
}

pub fn render(report: &Report, run: Option<&Record>, headline: &str) -> Markup {
    let (tone, state) = state(report, run);
    let finding = report.findings.first();
    let remedies = report.fit.iter().flat_map(|fit| &fit.remedies).map(ToString::to_string);
    let fixes = finding.map_or_else(|| remedies.collect(), fixes);
    html! {
        section.verdict.(tone) {
            p.state { (state) }
            h1 { (capitalised(headline)) }
            @if let Some(reason) = &report.reason { p { (prose(reason)) } }
            @if let Some(finding) = finding {
                @if finding.survived { h3 { "Earlier: " (finding.summary) } }
                (grounds(finding))
            }
            dl {
                (row("Fix", &fixes))
                (row("Unknown", finding.map_or(&[], |finding| finding.to_settle.as_slice())))
                @if let Some(snapshot) = &report.snapshot {
                    (row("Peak", &[text::snapshot::peak(report, snapshot)]))
                    (row("Slack", &[text::snapshot::slack(snapshot.fragmentation)]))
                }
                @if !report.ruled_out.is_empty() { (row("It is not", &[text::listed(&report.ruled_out)])) }
                (row("Gave up", report.not_restarted.as_slice()))
            }
            @for finding in report.findings.iter().skip(1) {
                h3 { (if finding.survived { "Earlier: " } else { "Also: " }) (finding.summary) }
                (grounds(finding))
                dl { (row("Fix", &self::fixes(finding))) }
            }
        }
    }
}

pub fn figures(report: &Report, story: Option<&Story<'_>>) -> Markup {
    let tile = |label: &str, value: Option<String>| {
        value.map(|value| html! { div { dt { (label) } dd { (value) } } })
    };
    let gauge = |label: &str, peak: Option<Bytes>, limit: Option<(String, u64)>| {
        let (peak, limit) = (peak.filter(|peak| peak.0 > 0)?, limit.map(|limit| Bytes(limit.1)));
        Some(html! {
            div {
                dt { (label) }
                dd {
                    (peak)
                    @if let Some(limit) = limit {
                        small { " of " (limit) }
                        span.bar.full[peak.of(limit) > NEARLY_FULL] { i style={ "width:" (percent(peak.of(limit))) } {} }
                    }
                }
            }
        })
    };
    // A rehearsal's time, host memory and exit status say nothing of the real job.
    let real = story.filter(|_| report.fit.is_none());
    let some = |number: Option<u64>| number.filter(|&number| number > 0).map(count);
    let tiles = [
        gauge("GPU peak", report.gpu.peak_allocated_bytes, story.and_then(|it| it.gpu_limit(None))),
        gauge("Host peak", real.and_then(Story::host_peak), real.and_then(Story::host_limit)),
        tile(
            if report.restarts > Some(0) { "Steps, last attempt" } else { "Steps" },
            report.steps.map(count),
        ),
        tile("Time", real.map(|story| Unit::Seconds.show(story.seconds()))),
        tile("Restarts", some(report.restarts.map(u64::from))),
        tile("Steps that spilled", some(report.overflow_steps)),
        tile("Exit status", real.and(report.exit_code).map(|code| code.to_string())),
    ];
    html! {
        @if tiles.iter().any(Option::is_some) {
            dl.tiles { @for tile in tiles.into_iter().flatten() { (tile) } }
        }
    }
}

pub fn small_print(report: &Report) -> Markup {
    let sandbox = report.fit.as_ref().map_or(&[][..], |fit| &fit.sandbox);
    if report.assumptions.is_empty() && sandbox.is_empty() {
        return html! {};
    }
    let rows = html! { dl { (row("Assumes", &report.assumptions)) (row("Sandbox", sandbox)) } };
    section("What this rests on", "", rows)
}
