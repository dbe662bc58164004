//! A rehearsal's report as terminal text.

use oomless_diagnose::{Bytes, DeviceNeed, Fit, Report};

use super::{BOLD, DEATH, FITS, Page, listed, shortened};

const COMMON: [&str; 14] = [
    "RTX 4060",
    "RTX 3060",
    "T4",
    "RTX 4080",
    "RTX 3090",
    "RTX 5090",
    "V100",
    "A100",
    "L40S",
    "H100",
    "RTX PRO 6000",
    "H200",
    "B200",
    "B300",
];
const TEMPORARIES: &str = "its temporaries";
// The JSON has the rest of each.
const MOST_CARDS: usize = 5;
const MOST_ASSUMPTIONS: usize = 10;

pub(super) fn render(page: &mut Page, report: &Report, fit: &Fit) {
    headline(page, report, fit);
    if let Some(reason) = &report.reason {
        page.paragraph(reason);
    }
    let has_verdict = report.fits.is_some() || fit.so_far;
    if let Some(finding) = report.findings.first() {
        if report.fits == Some(false) {
            page.paragraph(&format!("What happened: {}.", finding.summary));
        }
        page.evidence(finding);
    }
    if report.reason.is_some() || !report.findings.is_empty() {
        page.0.push('\n');
    }
    let used = fit.devices.first().filter(|device| device.peak_allocated_bytes > Bytes(0));
    if let Some(device) = used.filter(|_| !fit.only_profiled || report.fits != Some(true)) {
        peak(page, fit, device);
    }
    if let Some(finding) = report.findings.first() {
        page.rows("Fix", &finding.fixes);
    } else {
        page.rows("Fix", &fit.remedies.iter().map(ToString::to_string).collect::<Vec<_>>());
    }
    if fit.needs_at_most_bytes.is_some() {
        page.row("Would do", &cards(fit));
    }
    if used.is_some() || has_verdict {
        let mut assumptions: Vec<_> =
            report.assumptions.iter().map(|text| shortened(text)).collect();
        if let Some(more @ 2..) = assumptions.len().checked_sub(MOST_ASSUMPTIONS) {
            assumptions.truncate(MOST_ASSUMPTIONS);
            assumptions.push(format!("{more} more are in the JSON report (--json)."));
        }
        page.rows("Assumes", &assumptions);
    }
    page.rows("Sandbox", &fit.sandbox.iter().map(|text| shortened(text)).collect::<Vec<_>>());
}

fn headline(page: &mut Page, report: &Report, fit: &Fit) {
    let (label, usable) = (&fit.card.label, fit.card.usable_bytes);
    let card = if fit.gpus > 1 { format!("{} x {label}", fit.gpus) } else { label.clone() };
    let card = if fit.has_kernels { card } else { format!("{card} (given a torch built for it)") };
    let spare = usable - fit.needs_at_most_bytes.unwrap_or(usable);
    match report.fits {
        Some(true) if fit.only_profiled => {
            page.headline(FITS, &format!("made a profile on {card}"))
        }
        Some(true) if report.overflow.is_some() => {
            page.headline(FITS, &format!("fits {card}, but only by spilling into host memory"))
        }
        Some(true) => page.headline(FITS, &format!("fits {card}, with {spare} to spare")),
        None if fit.so_far => {
            page.headline(BOLD, &format!("fits so far on {card}, with {spare} to spare"))
        }
        None => page.headline(BOLD, &format!("could not tell whether it fits {card}")),
        Some(false) => {
            let needs =
                needs(fit).map_or(String::new(), |needs| format!(": it needs {needs} of {usable}"));
            let when = if fit.worst_case { " in the worst case" } else { "" };
            page.headline(DEATH, &format!("does not fit {card}{when}{needs}"));
        }
    }
}

pub fn needs(fit: &Fit) -> Option<String> {
    let least = fit.needs_at_least_bytes?.to_string();
    Some(match fit.needs_at_most_bytes.map(|most| most.to_string()) {
        Some(most) if most == least => most,
        Some(most) => format!("{least} to {most}"),
        None => format!("at least {least}"),
    })
}

fn peak(page: &mut Page, fit: &Fit, device: &DeviceNeed) {
    page.row(
        "Needs",
        &format!(
            "{} of the card's {}: {} allocated, {} reserved, {} outside the allocator",
            needs(fit).unwrap_or_default(),
            fit.card.usable_bytes,
            device.peak_allocated_bytes,
            device.peak_reserved_bytes,
            device.allowance.total(),
        ),
    );
    if fit.devices.len() > 1 {
        page.row("By GPU", &by_gpu(fit));
    }
    let parts = parts(device).into_iter().filter(|(name, size)| size.0 > 0 || *name != TEMPORARIES);
    let parts = parts.map(|(name, size)| format!("{name} {size}"));
    page.row("Peak", &parts.collect::<Vec<_>>().join(", "));
    page.allocations(&device.largest);
}

pub fn by_gpu(fit: &Fit) -> String {
    let mut devices: Vec<_> = fit.devices.iter().collect();
    devices.sort_by_key(|device| device.index);
    let each =
        devices.iter().map(|device| format!("{}: {}", device.index, device.needs_at_most_bytes));
    each.collect::<Vec<_>>().join(", ")
}

/// What a device's peak is made of.
pub fn parts(DeviceNeed { split, .. }: &DeviceNeed) -> [(&'static str, Bytes); 6] {
    [
        ("weights", split.weights_bytes),
        ("gradients", split.gradients_bytes),
        ("optimizer state", split.optimizer_state_bytes),
        (TEMPORARIES, split.optimizer_temporaries_bytes),
        ("activations", split.activations_bytes),
        ("slack", split.slack_bytes),
    ]
}

/// One well-known card of each size as sold, the smallest first.
pub fn cards(fit: &Fit) -> String {
    let size = |label: &String| label.rsplit(' ').next().map(String::from);
    let is_common =
        |label: &&String| label.rsplit_once(' ').is_some_and(|(model, _)| COMMON.contains(&model));
    let all = &fit.cards_that_would_do;
    let mut cards: Vec<_> = all.iter().filter(is_common).cloned().collect();
    if cards.is_empty() {
        cards.clone_from(all);
    }
    cards.dedup_by_key(|label| size(label));
    match cards.len() {
        0 => "no card that oomless knows, without changes".into(),
        1..=MOST_CARDS => listed(&cards),
        _ => format!("{} and others", cards[..MOST_CARDS].join(", ")),
    }
}
