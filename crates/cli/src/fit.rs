//! `oomless fit`.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::value_parser;
use oomless_diagnose::{Card, Report, explain_run};
use oomless_watch::{Finished, Notice, Openings, Plan};

use crate::run::{self, Watched};
use crate::text;

const DOES_NOT_FIT: u8 = 1;
const COULD_NOT_TELL: u8 = 2;
/// The optimizer's state appears after the first, DDP rebuilds its buckets in the second, and two
/// more show whether memory has levelled off.
const STEPS: u64 = 4;
const MOST_GPUS: i64 = 64;

#[derive(clap::Args)]
pub struct Fit {
    /// A card, such as "RTX 3060", a100-80gb or H200, or a size, such as 24GiB.
    #[arg(long, value_name = "NAME|SIZE")]
    gpu: Card,
    /// How many of them the machine has.
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=MOST_GPUS))]
    gpus: u32,
    /// Stop after this many optimizer steps [default: 4, or a few more if memory still moves]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    steps: Option<u64>,
    /// Go through all the data and the first evaluation.
    #[arg(long, conflicts_with = "steps")]
    epoch: bool,
    /// Let the script really write to this file or folder. May be repeated.
    #[arg(long, value_name = "PATH")]
    write: Vec<PathBuf>,
    /// Let the script use the network.
    #[arg(long)]
    network: bool,
    #[command(flatten)]
    watched: Watched,
}

impl Fit {
    pub fn execute(self) -> ExitCode {
        let plan = Plan {
            card: self.gpu,
            gpus: self.gpus,
            steps: (!self.epoch).then(|| self.steps.unwrap_or(STEPS)),
            may_go_on: self.steps.is_none(),
            openings: Openings { paths: self.write, network: self.network },
        };
        let (job, json) = self.watched.into_parts();
        let tell = |notice: Notice<'_>| match notice {
            Notice::MeasuringTheNeed => text::say(&format!(
                "it does not fit the {}. Rehearsing it again, to find how much it needs",
                plan.card.label
            )),
            Notice::Stalled(_) => run::tell(notice, &json),
            // A rehearsal's pace and host memory are not the real job's.
            Notice::Forecast(_) => {}
            // Stopping a script in mid-training leaves both of these, as a matter of course.
            Notice::WaitingForBackground | Notice::EndedLeftovers(_) => {}
        };
        let report = match job.rehearse(&plan, tell) {
            Ok(Finished { record, stored, .. }) => Report {
                record: stored.ok().map(|path| path.display().to_string()),
                ..explain_run(&record)
            },
            Err(error) => {
                let reason = format!("{}: {error}", job.command[0].display());
                text::say(&reason);
                json.write(&Report { reason: Some(reason), ..Report::default() });
                return ExitCode::from(COULD_NOT_TELL);
            }
        };
        run::show(&report);
        match (json.write(&report), report.fits) {
            (true, Some(true)) => ExitCode::SUCCESS,
            (true, Some(false)) => ExitCode::from(DOES_NOT_FIT),
            _ => ExitCode::from(COULD_NOT_TELL),
        }
    }
}
