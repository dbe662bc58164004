//! The parts of the page that are lists.

use std::cmp::Reverse;

use maud::{Markup, html};
use oomless_diagnose::record::{Holder, Record, Restart};
use oomless_diagnose::{Bytes, Report};

use super::memory::name;
use super::scale::{Unit, count};
use super::{percent, place, section, shapes};
use crate::text;

const MOST_ALLOCATIONS: usize = 30;
const MOST_HOLDERS: usize = 12;
const WORTH_A_ROW: Bytes = Bytes::mib(1);

/// Nothing, if there are no rows.
fn table(title: &str, note: &str, heads: &[&str], rows: Vec<Markup>) -> Markup {
    if rows.is_empty() {
        return html! {};
    }
    let body = html! {
        div.scroll {
            table {
                thead { tr { @for head in heads { th { (head) } } } }
                tbody { @for row in rows { tr { (row) } } }
            }
        }
    };
    section(title, note, body)
}

fn sized(size: Bytes, largest: Bytes) -> Markup {
    html! { td.size { (size) span.bar { i style={ "width:" (percent(size.of(largest))) } {} } } }
}

/// What the fullest card's need is made of.
pub fn fit(report: &Report) -> Markup {
    let Some(fit) = &report.fit else { return html! {} };
    let Some(device) = fit.devices.first().filter(|device| device.peak_allocated_bytes.0 > 0)
    else {
        return html! {};
    };
    let outside = ("outside the allocator", device.allowance.total());
    let parts: Vec<_> = text::fit::parts(device).into_iter().chain([outside]).collect();
    let usable = fit.card.usable_bytes;
    let whole = parts.iter().map(|part| part.1).sum::<Bytes>().max(usable);
    let parts = || parts.iter().enumerate().filter(|(_, part)| part.1.0 > 0);
    let body = html! {
        div.stack {
            @for (index, (name, size)) in parts() {
                i class={ "part" (index) } style={ "width:" (percent(size.of(whole))) } title={ (name) ": " (size) } {}
            }
            b.late[usable.of(whole) > 0.5] style={ "left:" (percent(usable.of(whole))) } { span { "the card: " (usable) } }
        }
        ul.legend {
            @for (index, (name, size)) in parts() { li class={ "round part" (index) } { (name) " " b { (size) } } }
        }
        dl {
            @if fit.devices.len() > 1 { dt { "By GPU" } dd { (text::fit::by_gpu(fit)) } }
            @if fit.needs_at_most_bytes.is_some() { dt { "Would do" } dd { (text::fit::cards(fit)) } }
        }
    };
    let title =
        text::fit::needs(fit).map_or("At its peak".into(), |needs| format!("It needs {needs}"));
    section(&title, "", body)
}

pub fn allocations(report: &Report) -> Markup {
    let rehearsed = report.fit.iter().filter_map(|fit| fit.devices.first()).map(|it| &it.largest);
    let mut lists = [&report.allocations].into_iter().chain(rehearsed);
    let Some(all) = lists.find(|list| !list.is_empty()) else { return html! {} };
    let largest = all.iter().map(|line| line.bytes).max().unwrap_or_default();
    let rows = all.iter().take(MOST_ALLOCATIONS).map(|line| {
        html! {
            (sized(line.bytes, largest))
            td { (count(line.tensors)) }
            td { (line.what()) }
            td.wide {
                @if let Some(name) = &line.name { code.name { (name) } " " }
                @match &line.location { Some(at) => (place(at)), None => (line.source()) }
            }
        }
    });
    let note = "What held the most GPU memory, at the peak or the death.";
    table("Largest allocations", note, &["Size", "Tensors", "Kind", "Made at"], rows.collect())
}

pub fn growing(report: &Report, run: &Record) -> Markup {
    let processes = run.processes.values();
    let mut holders: Vec<_> =
        processes.flat_map(|process| process.holders.iter().map(move |it| (process, it))).collect();
    let is_blamed = |holder: &Holder| {
        holder.location.is_some() && report.findings.iter().any(|it| it.location == holder.location)
    };
    // One that a single census found larger may only have been filled.
    holders.retain(|(_, it)| {
        is_blamed(it) || it.rises > 1 && (it.graph || it.bytes + it.gpu_bytes >= WORTH_A_ROW)
    });
    holders.sort_by_key(|(_, it)| Reverse((it.graph, it.bytes + it.gpu_bytes, it.items)));
    let rows = holders.iter().take(MOST_HOLDERS).map(|(process, holder)| {
        let sizes = [(holder.gpu_bytes, "on the GPU"), (holder.bytes, "on the host")];
        let sizes = sizes.iter().filter(|(size, _)| *size >= WORTH_A_ROW);
        let graph = holder.graph.then(|| "autograd graphs".to_owned());
        html! {
            td.prose { code { (holder.name) } br; small { (name(process)) } }
            td.prose {
                (count(holder.items)) " × " (holder.holds)
                @for what in sizes.map(|(size, at)| format!("{size} {at}")).chain(graph) { br; small { (what) } }
            }
            td.wide { @if let Some(at) = &holder.location { (place(at)) } }
        }
    });
    let heads = ["Variable", "Holds", "Added to at"];
    let note = "As they were when last counted. Sizes are estimates from a few items.";
    table("Variables that grew", note, &heads, rows.collect())
}

pub fn restarts(report: &Report) -> Markup {
    let history = &report.restart_history;
    let unlisted = (report.restarts.unwrap_or(0) as usize).saturating_sub(history.len());
    let rows = history.iter().zip(unlisted + 1..).map(|(restart, number)| {
        let Restart { death, passed_over, .. } = restart;
        html! {
            td { (number) }
            td.size { (Unit::Seconds.show(death.seconds)) }
            td.wide {
                (text::restarts::line(restart))
                @for passed in passed_over { br; small { "passed over " (text::short(&passed.path)) ": " (passed.why) } }
            }
        }
    });
    table("Restarts", "", &["Restart", "After", "What happened"], rows.collect())
}

pub fn spills(report: &Report) -> Markup {
    let Some(overflow) = &report.overflow else { return html! {} };
    let rows = overflow.steps.iter().map(|spill| {
        html! {
            td { (count(spill.step)) }
            (sized(spill.peak_bytes, overflow.peak_bytes))
            td.wide { code { (shapes(&spill.shapes)) } }
        }
    });
    let note = text::overflow::summary(report).map_or(String::new(), |line| line + ".");
    table("Spills into host memory", &note, &["Step", "Spilled", "Largest batch"], rows.collect())
}
