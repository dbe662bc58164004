//! `oomless plan`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::ValueEnum;
use clap::builder::RangedU64ValueParser;
use oomless_diagnose::Bytes;
use oomless_plan::manifest::RecipeError;
use oomless_plan::pack::{Allocator, Budget, OnOutlier, Settings};
use oomless_plan::profile::Profile;
use oomless_plan::survey::{Request, Survey, SurveyError, Task};
use oomless_plan::table::Layout;

use crate::json::Json;
use crate::text;

const DOES_NOT_FIT: u8 = 1;
const BAD_INPUT: u8 = 2;
const ALLOCATOR_VARIABLES: [&str; 2] = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"];

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    /// Whichever of the others suits the profile and the manifest
    Nemo,
    /// Buckets of duration
    #[value(name = "nemo-1d")]
    Nemo1d,
    /// Buckets of duration and tokens
    #[value(name = "nemo-2d")]
    Nemo2d,
    /// Buckets of audio and text tokens together
    Speechlm2,
}

#[derive(Clone, Copy, ValueEnum)]
enum Segments {
    Default,
    Expandable,
}

#[derive(Clone, Copy, ValueEnum)]
enum Outliers {
    Error,
    Skip,
    Alone,
}

fn positive() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=u32::MAX.into())
}

fn seconds(text: &str) -> Result<f64, &'static str> {
    let seconds = text.parse().ok().filter(|&seconds: &f64| seconds > 0.0 && seconds.is_finite());
    seconds.ok_or("write a number of seconds, such as 0.08")
}

#[derive(clap::Args)]
pub struct Plan {
    /// JSON Lines from NeMo or Lhotse, CSV or Parquet. - is standard input.
    #[arg(value_name = "MANIFEST", required = true)]
    manifests: Vec<PathBuf>,
    /// A file that oomless.profile saved.
    #[arg(long, value_name = "FILE")]
    profile: PathBuf,
    /// The memory that PyTorch may reserve on each GPU, such as 78GiB.
    #[arg(long, value_name = "SIZE")]
    budget: Bytes,
    /// Where a dimension's length comes from, as in audio=duration*100, text=transcript or
    /// total=audio/8+text. The default is the column of its name.
    #[arg(short, long, value_name = "DIM=FORMULA")]
    length: Vec<String>,
    /// Counts the tokens of text: a tokenizer.json, its folder, or a model in the hub's cache.
    #[arg(long, value_name = "NAME")]
    tokenizer: Option<PathBuf>,
    /// Write a bucket table to standard output. The report then goes to standard error.
    #[arg(long)]
    format: Option<Format>,
    /// Write the table to this file instead.
    #[arg(short, long, value_name = "FILE", requires = "format")]
    output: Option<PathBuf>,
    /// The most buckets that the table may have. The default is 30, or 60 in 2-D.
    #[arg(long, value_name = "N", requires = "format", value_parser = positive())]
    buckets: Option<usize>,
    /// Judge the table in a NeMo config, or in OOMptimizer's output.
    #[arg(long, value_name = "FILE", conflicts_with = "format")]
    audit: Option<PathBuf>,
    /// SpeechLM2's token_equivalent_duration. The default follows from the total's formula.
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    token_seconds: Option<f64>,
    /// The number of GPUs that share an epoch.
    #[arg(long, alias = "gpus", value_name = "N", default_value_t = 1, value_parser = positive())]
    ranks: usize,
    /// The job's allocator. The default is what PYTORCH_CUDA_ALLOC_CONF says here.
    #[arg(long)]
    allocator: Option<Segments>,
    /// What becomes of an example that does not fit alone, or lies beyond the profile.
    #[arg(long, default_value = "error")]
    outliers: Outliers,
    /// The most examples in a batch.
    #[arg(long, value_name = "N", value_parser = positive())]
    max_batch_size: Option<usize>,
    /// As BudgetSampler's.
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    json: Json,
}

impl Plan {
    pub fn execute(self) -> ExitCode {
        let request = self.request();
        let profile =
            Profile::load(&self.profile).inspect_err(|error| text::say(&error.to_string()));
        let survey =
            profile.ok().and_then(|profile| request.survey(&profile).inspect_err(refuse).ok());
        match survey {
            Some(survey) if self.show(&request, &survey) => {
                if survey.fits {
                    ExitCode::SUCCESS
                } else {
                    ExitCode::from(DOES_NOT_FIT)
                }
            }
            _ => ExitCode::from(BAD_INPUT),
        }
    }

    fn request(&self) -> Request {
        let allocator = match self.allocator {
            Some(Segments::Default) => Allocator::Default,
            Some(Segments::Expandable) => Allocator::Expandable,
            None => allocator_here(),
        };
        let layout = match self.format {
            Some(Format::Nemo1d) => Some(Layout::Durations),
            Some(Format::Nemo2d) => Some(Layout::DurationsAndTokens),
            Some(Format::Speechlm2) => Some(Layout::TotalTokens),
            Some(Format::Nemo) | None => None,
        };
        Request {
            manifests: self.manifests.clone(),
            lengths: self.length.clone(),
            tokenizer: self.tokenizer.clone(),
            token_seconds: self.token_seconds,
            budget: Budget::new(self.budget.0, allocator),
            settings: Settings {
                seed: self.seed,
                ranks: self.ranks,
                max_batch: self.max_batch_size.map(|most| most as u32),
                outliers: match self.outliers {
                    Outliers::Error => OnOutlier::Error,
                    Outliers::Skip => OnOutlier::Skip,
                    Outliers::Alone => OnOutlier::Alone,
                },
            },
            task: match &self.audit {
                Some(path) => Task::Audit(path.clone()),
                None if self.format.is_some() => Task::Export { layout, buckets: self.buckets },
                None => Task::Pack,
            },
        }
    }

    /// Returns whether all was written. A reader that has gone, such as `head`, has all it wanted.
    fn show(&self, request: &Request, survey: &Survey) -> bool {
        let yaml = survey.table.as_ref().and_then(|table| table.yaml.as_deref());
        if let Some((path, yaml)) = self.output.as_ref().zip(yaml)
            && let Err(error) = std::fs::write(path, yaml)
        {
            text::say(&format!("cannot write {}: {error}", path.display()));
            return false;
        }
        if !self.json.is_standard_output() {
            let report = text::plan::render(request, survey);
            if self.format.is_some() && self.output.is_none() {
                write!(anstream::stderr(), "{report}").ok();
                write!(std::io::stdout(), "{}", yaml.unwrap_or_default()).ok();
            } else {
                write!(anstream::stdout(), "{report}").ok();
            }
        }
        self.json.write(survey)
    }
}

/// Which variable wins depends on torch's version, so all that are set must agree.
fn allocator_here() -> Allocator {
    let set = ALLOCATOR_VARIABLES.into_iter().filter_map(|name| std::env::var(name).ok());
    let each = set.filter(|text| !text.is_empty()).map(|text| Allocator::from_settings(&text));
    each.reduce(|a, b| if a == b { a } else { Allocator::Default }).unwrap_or_default()
}

fn refuse(error: &SurveyError) {
    match error {
        SurveyError::Recipe(error) => {
            write!(anstream::stderr(), "{}", text::plan::mismatch(error, corrected(error))).ok();
        }
        _ => text::say(&error.to_string()),
    }
}

/// This command, with lengths that would work.
fn corrected(error: &RecipeError) -> Option<String> {
    let mut words = vec!["oomless".to_owned()];
    let mut typed = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
    while let Some(word) = typed.next() {
        match word.as_str() {
            "--length" | "-l" => _ = typed.next(),
            _ if word.starts_with("--length=") || word.starts_with("-l") => {}
            _ => words.push(word),
        }
    }
    for length in error.lengths.as_ref()? {
        words.extend(["--length".into(), length.clone()]);
    }
    words.extend(
        ["--tokenizer", "NAME"].map(String::from).into_iter().filter(|_| error.needs_tokenizer),
    );
    shlex::try_join(words.iter().map(String::as_str)).ok()
}
