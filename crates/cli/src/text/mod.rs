//! The report as terminal text: one screen, the answer first.

#[cfg(target_os = "linux")]
pub mod doctor;
pub mod fit;
pub mod overflow;
pub mod plan;
pub mod restarts;
pub mod snapshot;

use std::fmt::Write as _;
use std::io::Write as _;
use std::path::Path;

use anstyle::{AnsiColor, Style};
use oomless_diagnose::record::Allocation;
use oomless_diagnose::{Cause, Confidence, Finding, Location, Report};

const WIDTH: usize = 96;
const LABEL: usize = 10;
/// The JSON has the rest.
const MOST_ALLOCATIONS: usize = 5;
const BOLD: Style = Style::new().bold();
const DEATH: Style = AnsiColor::Red.on_default().bold();
const FITS: Style = AnsiColor::Green.on_default().bold();
const PLACE: Style = AnsiColor::Cyan.on_default();

/// One line on standard error.
pub fn say(message: &str) {
    writeln!(std::io::stderr(), "oomless: {}", inert(message)).ok();
}

/// The job's text must not be able to drive the terminal.
fn inert(text: &str) -> String {
    text.replace(char::is_control, " ")
}

pub fn render(report: &Report) -> String {
    let mut page = Page::default();
    match (&report.fit, &report.snapshot) {
        (Some(fit), _) => fit::render(&mut page, report, fit),
        (_, Some(peak)) => snapshot::render(&mut page, report, peak),
        _ => render_the_end(&mut page, report),
    }
    restarts::render(&mut page, report);
    overflow::render(&mut page, report);
    if let Some(record) = &report.record {
        page.unwrapped("Record", &inert(record));
        page.line(format_args!("\n  More: oomless report{}", inert(&argument_for(record))));
    }
    page.0
}

/// The first line of the text, bare.
pub fn headline(report: &Report) -> String {
    let text = anstream::adapter::strip_str(&render(report)).to_string();
    text.lines().next().unwrap_or_default().trim_start_matches("oomless: ").into()
}

/// What names a record in a command. The newest needs no name.
fn argument_for(record: &str) -> String {
    #[cfg(target_os = "linux")]
    if oomless_watch::newest_record().is_some_and(|newest| newest == Path::new(record)) {
        return String::new();
    }
    format!(" {}", shlex::try_quote(record).unwrap_or_default())
}

fn render_the_end(page: &mut Page, report: &Report) {
    let is_headed = restarts::headline(page, report);
    match report.findings.first() {
        Some(finding) => page.finding(finding),
        None if is_headed => {}
        None => page.headline(BOLD, &nothing_found(report)),
    }
    if !report.findings.is_empty() {
        page.allocations(&report.allocations);
    }
    if !report.ruled_out.is_empty() {
        page.row("It is not", &listed(&report.ruled_out));
    }
    let unsure = report.findings.first().is_some_and(|finding| finding.cause != Cause::NotMemory);
    for note in report.reason.iter().chain(report.assumptions.iter().filter(|_| unsure)) {
        page.row("Note", note);
    }
}

/// A path from this folder, or from the start of its package.
pub fn short(path: &str) -> &str {
    let here = std::env::current_dir().unwrap_or_default();
    let path = path.rsplit_once("-packages/").map_or(path, |(_, in_package)| in_package);
    Path::new(path).strip_prefix(here).ok().and_then(Path::to_str).unwrap_or(path)
}

fn shortened(text: &str) -> String {
    let words = text.split(' ').map(|word| if word.starts_with('/') { short(word) } else { word });
    words.collect::<Vec<_>>().join(" ")
}

/// The line's code is cut so that the whole fits in `room` columns.
fn place(Location { file, line, code }: &Location, room: usize) -> String {
    let mut file = short(file);
    while let Some((_, rest)) = file.split_once('/').filter(|_| file.len() + 6 > room) {
        file = rest;
    }
    let at = format!("{}:{line}", inert(file));
    let room = room.saturating_sub(at.chars().count() + 3);
    let code = match code.as_deref().map(inert) {
        Some(code) if code.chars().count() <= room => format!("   {code}"),
        Some(code) if room > 12 => {
            format!("   {}...", code.chars().take(room - 3).collect::<String>())
        }
        _ => String::new(),
    };
    format!("{PLACE}{at}{PLACE:#}{code}")
}

fn nothing_found(report: &Report) -> String {
    if report.exit_code != Some(0) {
        return "no sign of a death".into();
    }
    let steps = report.steps.map_or(String::new(), |steps| format!(" after {steps} steps"));
    let peak = report
        .peak_host_bytes
        .map_or(String::new(), |peak| format!(", with a peak of {peak} of host memory"));
    format!("the job ended well{steps}{peak}")
}

pub fn listed(items: &[String]) -> String {
    match items {
        [rest @ .., last] if !rest.is_empty() => format!("{} or {last}", rest.join(", ")),
        _ => items.concat(),
    }
}

#[derive(Default)]
struct Page(String);

impl Page {
    fn line(&mut self, text: std::fmt::Arguments<'_>) {
        writeln!(self.0, "{text}").expect("a string takes any write");
    }

    fn headline(&mut self, style: Style, text: &str) {
        self.line(format_args!("{style}oomless: {}{style:#}\n", inert(text)));
    }

    /// Wraps between words only, so that a command or a path can be copied.
    fn wrap(text: &str, width: usize) -> Vec<String> {
        let options = textwrap::Options::new(width)
            .break_words(false)
            .word_splitter(textwrap::WordSplitter::NoHyphenation);
        // No line ends between a size and its unit. `inert` has left no control character.
        let units = ["KiB", "MiB", "GiB", "TiB"].iter();
        let text = units.fold(inert(text), |text, unit| {
            text.replace(&format!(" {unit}"), &format!("\0{unit}"))
        });
        textwrap::wrap(&text, options).into_iter().map(|line| line.replace('\0', " ")).collect()
    }

    /// `text` must already be inert.
    fn unwrapped(&mut self, label: &str, text: &str) {
        self.line(format_args!("  {BOLD}{label:LABEL$}{BOLD:#}{text}"));
    }

    fn row(&mut self, mut label: &str, text: &str) {
        for line in Self::wrap(text, WIDTH - LABEL - 2) {
            self.unwrapped(std::mem::take(&mut label), &line);
        }
    }

    fn rows(&mut self, mut label: &str, texts: &[String]) {
        for text in texts {
            self.row(std::mem::take(&mut label), text);
        }
    }

    fn paragraph(&mut self, text: &str) {
        for line in Self::wrap(text, WIDTH - 2) {
            self.line(format_args!("  {line}"));
        }
    }

    fn allocations(&mut self, lines: &[Allocation]) {
        for (index, line) in lines.iter().take(MOST_ALLOCATIONS).enumerate() {
            let name =
                line.name.as_ref().map_or(String::new(), |name| format!("`{}`  ", inert(name)));
            let room = (WIDTH - 36).saturating_sub(name.chars().count());
            let at = line.location.as_ref().map(|at| name + &place(at, room));
            let at = at.unwrap_or_else(|| inert(line.source()));
            let row = format!("{:>9}  {:11}  {at}", line.bytes.to_string(), inert(line.what()));
            self.unwrapped(if index == 0 { "Largest" } else { "" }, &row);
        }
    }

    fn evidence(&mut self, finding: &Finding) {
        finding.evidence.iter().for_each(|sentence| self.paragraph(sentence));
        if let Some(location) = &finding.location {
            self.line(format_args!("    {}", place(location, usize::MAX)));
        }
    }

    fn finding(&mut self, finding: &Finding) {
        let hedge = match (finding.confidence, finding.cause) {
            (Confidence::High, _) | (_, Cause::WorkerDied) => "",
            (Confidence::Medium, _) => " (likely)",
            (Confidence::Low, _) => " (a guess)",
        };
        let style = if finding.cause == Cause::NotMemory { BOLD } else { DEATH };
        self.headline(style, &format!("{}{hedge}", finding.summary));
        self.evidence(finding);
        self.0.push('\n');
        let mut label = "Fix";
        for fix in &finding.fixes {
            // A command stays on one line, so that it can be copied.
            match finding.commands.contains(fix) {
                true => self.unwrapped(std::mem::take(&mut label), &inert(fix)),
                false => self.row(std::mem::take(&mut label), fix),
            }
        }
        if let Some(to_settle) = &finding.to_settle {
            self.row("Unknown", to_settle);
        }
    }
}
