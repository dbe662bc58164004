//! Each step's largest batch against that step's peak.

use std::collections::BTreeMap;

use maud::{Markup, html};
use oomless_diagnose::record::{Pair, Process};

use super::chart::{frame, up_to};
use super::memory::{Story, name};
use super::scale::{Unit, count};
use super::{percent, section, shapes};

const TITLE: &str = "Batch size against peak";
/// Of the dots that share one cell of a grid this fine, the highest is drawn.
const CELLS: f64 = 120.0;

pub fn render(story: &Story<'_>) -> Markup {
    let on_gpu = story.timelines().any(|(_, it)| !it.gpu.is_empty() && !it.pairs.is_empty());
    let timelines = story.timelines().filter(|(_, timeline)| timeline.gpu.is_empty() != on_gpu);
    let pairs: Vec<_> = timelines
        .flat_map(|(process, timeline)| timeline.pairs.iter().map(move |pair| (process, pair)))
        .collect();
    let Some((_, largest)) = pairs.iter().max_by_key(|(_, pair)| pair.bytes) else {
        return html! {};
    };
    if pairs.iter().all(|(_, pair)| pair.bytes == largest.bytes) {
        let note = format!(
            "Every batch that was measured took {}: {}.",
            largest.bytes,
            shapes(&largest.shapes)
        );
        return section(TITLE, &note, html! {});
    }

    let limit = if on_gpu { story.gpu_limit(None) } else { story.host_limit() };
    let most = pairs.iter().map(|(_, pair)| pair.peak.0).max().unwrap_or(0);
    let (x, _) = up_to(Unit::Bytes, largest.bytes.0, None);
    let y = up_to(Unit::Bytes, most, limit.map(|limit| limit.1));
    let at = |pair: &Pair| (x.share(pair.bytes.0 as f64), y.0.share(pair.peak.0 as f64));
    let failed = story.report.exit_code.is_some_and(|code| code != 0);
    let fate = |process: &Process, pair: &Pair| {
        let mut spills = process.spills.iter().flat_map(|spills| &spills.steps);
        match () {
            _ if failed && pair.floor.is_none() => ("died", "it died in this step"),
            _ if spills.any(|spill| spill.step == pair.step) => ("spill", "it spilled"),
            _ => ("step", "one step"),
        }
    };
    let mut dots = BTreeMap::new();
    for &(process, pair) in &pairs {
        let ((x, y), fate) = (at(pair), fate(process, pair));
        // The ordinary ones sort first, and so lie underneath.
        let cell = (fate.0 != "step", fate, (x * CELLS) as u32, (y * CELLS) as u32);
        let known = dots.entry(cell).or_insert((process, pair));
        if pair.peak > known.1.peak {
            *known = (process, pair);
        }
    }
    let mut fates: Vec<_> = dots.keys().map(|cell| cell.1).collect();
    fates.dedup();
    let dots = html! {
        @for ((_, (class, _), ..), (process, pair)) in dots {
            @let (x, y) = at(pair);
            i.dot.(class).late[x > 0.5] style={ "left:" (percent(x)) ";bottom:" (percent(y)) } data-tip={
                "step " (count(pair.step)) ", " (name(process))
                "\nbatch: " (pair.bytes) "\n" (shapes(&pair.shapes))
                "\npeak: " (if pair.is_exact { "" } else { "at least " }) (pair.peak)
            } {}
        }
    };
    let note = format!(
        "The peak of {} memory in each step. The largest batch was {}, at step {}.",
        if on_gpu { "GPU" } else { "host" },
        shapes(&largest.shapes),
        count(largest.step),
    );
    let body = html! {
        ul.legend { @for (class, label) in fates { li.round.(class) { (label) } } }
        (frame((x, "size of the step's largest batch"), y, html! {}, dots))
    };
    section(TITLE, &note, body)
}
