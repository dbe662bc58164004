//! The report as one HTML page. It has no script, and may load nothing.

mod batches;
mod chart;
mod memory;
mod processes;
mod scale;
mod tables;
mod verdict;

use maud::{DOCTYPE, Markup, PreEscaped, html};
use oomless_diagnose::record::Record;
use oomless_diagnose::{Location, Report};

use crate::text;
use crate::text::overflow::shapes;

const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'";
const STYLE: &str = include_str!("style.css");

/// Without a run, there are no charts.
pub fn render(report: &Report, run: Option<&Record>) -> String {
    let headline = verdict::headline(report, run);
    let story = run.map(|run| memory::Story::new(report, run));
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta name="color-scheme" content="light dark";
                title { "oomless: " (headline) }
                // Without this, a browser asks the page's server for an icon.
                link rel="icon" href="data:,";
                style { (PreEscaped(STYLE)) }
            }
            body {
                header {
                    b { "oomless" }
                    @if let Some(run) = run {
                        code { (run.header.command.join(" ")) }
                        span { (run.header.host) }
                        span { (run.header.started.replace('T', " ").replace('Z', " UTC")) }
                    }
                }
                main {
                    (verdict::render(report, run, &headline))
                    (verdict::figures(report, story.as_ref()))
                    (tables::fit(report))
                    @if let Some(story) = &story {
                        (story.charts())
                        (batches::render(story))
                    }
                    (tables::allocations(report))
                    @if let Some(run) = run { (tables::growing(report, run)) }
                    (tables::restarts(report))
                    (tables::spills(report))
                    @if let Some(story) = &story { (processes::render(story)) }
                    (verdict::small_print(report))
                }
                footer { "oomless " (env!("CARGO_PKG_VERSION")) }
            }
        }
    };
    // The job's text could reorder what is around it, or drive a terminal that shows the file.
    let is_unsafe = |c: char| {
        (c.is_control() && c != '\n')
            || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    page.into_string().replace(is_unsafe, " ")
}

fn section(title: &str, note: &str, body: Markup) -> Markup {
    html! {
        section {
            h2 { (title) }
            @if !note.is_empty() { p.note { (note) } }
            (body)
        }
    }
}

fn place(Location { file, line, code }: &Location) -> Markup {
    html! {
        span.place {
            code.at { (text::short(file)) ":" (line) }
            @if let Some(code) = code { " " code { (code) } }
        }
    }
}

/// A share of the whole width or height, for a style or an attribute.
fn percent(share: f64) -> String {
    format!("{:.2}%", share.clamp(0.0, 1.0) * 100.0)
}
