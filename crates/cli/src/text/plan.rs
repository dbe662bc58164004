//! A plan as terminal text.

use oomless_plan::manifest::RecipeError;
use oomless_plan::pack::OnOutlier;
use oomless_plan::survey::{Figures, Request, Standout, Survey, TableReport, Task};
use oomless_plan::table::Measure;

use super::{BOLD, DEATH, FITS, PLACE, Page, WIDTH, inert, short};

// The JSON has the rest.
const MOST_NAMED: usize = 4;
const MOST_COLUMNS: usize = 40;
const LONGEST_NAME: usize = 60;

fn grouped(number: usize) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

fn counted(number: usize, noun: &str) -> String {
    format!("{} {noun}{}", grouped(number), if number == 1 { "" } else { "s" })
}

/// A share above nothing never prints as nothing.
fn percent(share: f64) -> String {
    match share * 100.0 {
        0.0 => "0%".into(),
        ..0.1 => "under 0.1%".into(),
        percent @ ..9.95 => format!("{percent:.1}%"),
        percent => format!("{percent:.0}%"),
    }
}

fn pace(epoch: &Figures) -> String {
    let examples = match epoch.examples_per_step {
        few @ ..9.95 => format!("{few:.1}"),
        many => grouped(many.round() as usize),
    };
    format!("{} an epoch, {examples} examples a step", counted(epoch.steps, "step"))
}

pub fn render(request: &Request, survey: &Survey) -> String {
    let mut page = Page::default();
    let is_audit = matches!(request.task, Task::Audit(_));
    let epoch = survey.table.as_ref().map_or(&survey.epoch, |table| &table.audit.epoch).as_ref();
    let headline = match &survey.table {
        Some(table) if is_audit => verdict(survey, table),
        _ => answer(request, survey, epoch),
    };
    page.headline(if survey.fits { FITS } else { DEATH }, &headline);
    let mut examples = grouped(survey.examples);
    if survey.files > 1 {
        examples += &format!(" in {} files", grouped(survey.files));
    }
    if survey.unused > 0 {
        examples += &format!(", and {} marked _skipme", grouped(survey.unused));
    }
    page.row("Examples", &examples);
    let lengths = survey.dims.iter().map(|dim| {
        let (median, longest) = (grouped(dim.median as usize), grouped(dim.longest as usize));
        format!("{} = {}: median {median}, longest {longest}", dim.name, dim.formula)
    });
    page.rows("Lengths", &lengths.collect::<Vec<_>>());
    if let Some(epoch) = epoch {
        figures(&mut page, survey, epoch, is_audit || !survey.fits);
    }
    if let Some(table) = &survey.table {
        buckets(&mut page, survey, table, is_audit);
    }
    outliers(&mut page, request, survey);
    page.rows("Fix", &fixes(request, survey));
    page.rows("Note", &survey.notes);
    page.0
}

fn answer(request: &Request, survey: &Survey, epoch: Option<&Figures>) -> String {
    let budget = survey.budget_bytes;
    let is_beyond = survey.dims.iter().any(|dim| dim.longest > dim.profiled);
    let room = if is_beyond { format!("the profile and {budget}") } else { budget.to_string() };
    match epoch {
        None => format!("no example fits {room}, even alone"),
        Some(epoch) if survey.fits => format!("{}, within {budget}", pace(epoch)),
        Some(_) => {
            let verb = if survey.misfits == 1 { "does" } else { "do" };
            let is_withheld = matches!(request.task, Task::Export { .. }) && survey.table.is_none();
            let so = if is_withheld { ", so there is no table" } else { "" };
            format!("{} {verb} not fit {room}, even alone{so}", counted(survey.misfits, "example"))
        }
    }
}

fn verdict(survey: &Survey, TableReport { audit, .. }: &TableReport) -> String {
    let budget = survey.budget_bytes;
    let memory = if audit.over_budget > 0.0 {
        format!("{} of the table's batches will not fit {budget}", percent(audit.over_budget))
    } else if audit.at_risk > 0.0 {
        format!("{} of the table's batches may not fit {budget}", percent(audit.at_risk))
    } else if audit.beyond_profile > 0.0 {
        format!("{} of the table's batches are beyond the profile", percent(audit.beyond_profile))
    } else if !audit.unsafe_buckets.is_empty() {
        format!("a rare batch of the table's may not fit {budget}")
    } else {
        format!("the table's batches fit {budget}")
    };
    match audit.dropped {
        0 => format!("{memory}, and no example is dropped"),
        1 => format!("{memory}, and 1 example is dropped"),
        many => format!("{memory}, and {} examples are dropped", grouped(many)),
    }
}

fn figures(page: &mut Page, survey: &Survey, epoch: &Figures, has_other_headline: bool) {
    if has_other_headline {
        page.row("Epoch", &pace(epoch));
    }
    let ranks = if survey.ranks > 1 {
        format!(", on each of {} ranks", survey.ranks)
    } else {
        String::new()
    };
    let (least, most) = (grouped(epoch.smallest_batch), grouped(epoch.largest_batch));
    page.row("Batches", &format!("{least} to {most} examples{ranks}"));
    let padding =
        survey.dims.iter().map(|dim| format!("{} {}", dim.name, percent(epoch.padding[&dim.name])));
    page.row("Padding", &padding.collect::<Vec<_>>().join(", "));
    let allocator = match survey.expandable_segments {
        true => "with expandable segments",
        false => "without expandable segments",
    };
    let (mean, highest) = (epoch.mean_peak_bytes, epoch.highest_peak_bytes);
    let memory = [
        format!("{mean} a batch on average, {highest} at most"),
        format!(
            "{} is kept for fragmentation, {allocator}",
            survey.budget_bytes - survey.live_bytes
        ),
    ];
    page.rows("Memory", &memory);
}

fn buckets(page: &mut Page, survey: &Survey, table: &TableReport, is_audit: bool) {
    let (audit, count) = (&table.audit, counted(table.bucket_batch_size.len(), "bucket"));
    let measure = match table.measure {
        Measure::Seconds => "duration",
        Measure::Length => "length",
        Measure::AudioTokens => "audio tokens",
        Measure::TotalTokens => "audio and text tokens together",
    };
    let text = if table.bucket_duration_bins[0].is_array() { " and text tokens" } else { "" };
    let mut lines = vec![format!("{count} of {measure}{text}")];
    if is_audit && audit.at_risk > audit.over_budget {
        let share = percent(audit.at_risk - audit.over_budget);
        lines.push(format!(
            "{share} of batches are within the budget, but leave too little for fragmentation"
        ));
    }
    if let Some(&first) = audit.unsafe_buckets.first().filter(|_| is_audit) {
        let (bin, size) = (&table.bucket_duration_bins[first], table.bucket_batch_size[first]);
        let count = counted(audit.unsafe_buckets.len(), "bucket");
        lines.push(format!(
            "too large for their longest examples: {count}, first {bin} with {size} a batch"
        ));
    }
    if is_audit && audit.beyond_profile > 0.0 {
        let share = percent(audit.beyond_profile);
        lines
            .push(format!("{share} of batches are beyond the profile, so their memory is a guess"));
    }
    lines.extend(
        survey.epoch.iter().map(|epoch| format!("BudgetSampler would give {}", pace(epoch))),
    );
    page.rows("Table", &lines);
    if is_audit && audit.dropped > 0 {
        let causes =
            audit.dropped_by.iter().map(|(setting, &n)| format!("{} by {setting}", grouped(n)));
        page.row("Dropped", &causes.collect::<Vec<_>>().join(", "));
        named(page, &table.dropped_examples, audit.dropped);
    }
}

fn outliers(page: &mut Page, request: &Request, survey: &Survey) {
    let is_told = survey.table.as_ref().is_some_and(|table| !table.dropped_examples.is_empty());
    if is_told {
        return;
    }
    let fate = match request.settings.outliers {
        OnOutlier::Error => "cannot fit",
        OnOutlier::Skip => "skipped",
        OnOutlier::Alone => "sent alone",
    };
    let far_out = survey.outlier_count - survey.misfits;
    let kinds = [(survey.misfits, fate), (far_out, "far longer than most, which fit")];
    let kinds = kinds.iter().filter(|(count, _)| *count > 0);
    let kinds: Vec<_> = kinds.map(|(count, kind)| format!("{} {kind}", grouped(*count))).collect();
    page.row("Outliers", &if kinds.is_empty() { "none".into() } else { kinds.join(", and ") });
    named(page, &survey.outliers, survey.outlier_count);
}

/// The end of a long name says the most.
fn ending(name: &str) -> String {
    match name.char_indices().rev().nth(LONGEST_NAME) {
        Some((at, _)) => format!("...{}", &name[at..]),
        None => name.into(),
    }
}

fn named(page: &mut Page, examples: &[Standout], count: usize) {
    for Standout { example, lengths, peak_bytes, .. } in examples.iter().take(MOST_NAMED) {
        let at = inert(&format!("{}:{}", short(&example.file), example.line));
        let name =
            example.name.as_deref().map_or(String::new(), |name| inert(&ending(name)) + "  ");
        let lengths =
            lengths.iter().map(|(dim, &length)| format!("{dim} {}", grouped(length as usize)));
        let alone = peak_bytes.map_or("beyond the profile".into(), |peak| format!("{peak} alone"));
        let figures = inert(&format!("{}: {alone}", lengths.collect::<Vec<_>>().join(", ")));
        let is_short =
            [&at, &name, &figures].map(|text| text.chars().count()).iter().sum::<usize>() + 16
                <= WIDTH;
        let gap = if is_short { "  " } else { "\n                " };
        page.unwrapped("", &format!("  {name}{PLACE}{at}{PLACE:#}{gap}{figures}"));
    }
    if count > examples.len().min(MOST_NAMED) && examples.len() > MOST_NAMED {
        page.unwrapped("", "  --json names more");
    }
}

fn fixes(request: &Request, survey: &Survey) -> Vec<String> {
    let mut fixes = Vec::new();
    if survey.fits {
        return fixes;
    }
    let beyond = survey.dims.iter().filter(|dim| dim.longest > dim.profiled);
    let beyond: Vec<_> = beyond
        .map(|dim| format!("{} up to {}, not {}", dim.name, dim.longest, dim.profiled))
        .collect();
    if !beyond.is_empty() {
        fixes.push(format!("check the units, or profile again with {}", beyond.join(", and ")));
    }
    let too_big = survey.outliers.iter().filter(|example| !example.fits);
    if let Some(peak) = too_big.filter_map(|example| example.peak_bytes).max() {
        let live = survey.live_bytes;
        fixes.push(format!(
            "raise the budget: one example needs {peak}, and tensors may take {live}"
        ));
    }
    if matches!(request.task, Task::Audit(_)) {
        fixes.push("write a table that fits, with --format nemo in place of --audit".into());
    } else if survey.epoch.is_some() && request.settings.outliers == OnOutlier::Error {
        fixes.push(
            "leave them out with --outliers skip, or try each by itself with --outliers alone"
                .into(),
        );
    }
    fixes
}

/// The columns that there are, and a command that would work.
pub fn mismatch(error: &RecipeError, command: Option<String>) -> String {
    let mut page = Page::default();
    page.headline(BOLD, &error.problem);
    let mut columns: Vec<_> =
        error.columns.iter().take(MOST_COLUMNS).map(|name| ending(name)).collect();
    if let Some(more @ 1..) = error.columns.len().checked_sub(MOST_COLUMNS) {
        columns.push(format!("and {more} more"));
    }
    page.row("Columns", &columns.join(", "));
    match command {
        Some(command) => page.unwrapped("Try", &inert(&command)),
        None => {
            page.row("Try", "--length DIM=FORMULA, as in 'audio=duration*100' or total=audio+text")
        }
    }
    if !error.guesses.is_empty() && error.lengths.is_some() {
        page.row("If", &error.guesses.join(", and "));
    }
    page.0
}
