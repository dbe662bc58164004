//! The `oomless` command.

#[cfg(target_os = "linux")]
mod doctor;
mod explain;
#[cfg(target_os = "linux")]
mod fit;
mod json;
#[cfg(unix)]
mod lerobot_train;
mod page;
mod plan;
mod report;
#[cfg(target_os = "linux")]
mod run;
mod text;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Keeps PyTorch training from dying of memory, and says why when it does.
#[derive(Parser)]
#[command(name = "oomless", version)]
struct Cli {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    /// Watch a job, and explain its death. Exits as the job did.
    #[cfg(target_os = "linux")]
    Run(run::Run),
    /// Rehearse a job on a GPU that is not there. Exits 0 if it fits, 1 if not, 2 if unsure.
    #[cfg(target_os = "linux")]
    Fit(fit::Fit),
    /// Explain a death after the fact, from a log, a memory snapshot or a run record.
    Explain(explain::Explain),
    /// Check this machine and Python environment. Exits 0 if sound, 1 if not, 2 if unsure.
    #[cfg(target_os = "linux")]
    Doctor(doctor::Doctor),
    /// Draw a run as one HTML page that needs no network.
    Report(report::Report),
    /// Plan batches that fit from manifests, or write or audit a NeMo bucket table.
    Plan(plan::Plan),
    /// Run lerobot-train, with batches from LeRobotLoader.
    #[cfg(unix)]
    LerobotTrain(lerobot_train::LerobotTrain),
}

fn main() -> ExitCode {
    #[cfg(target_os = "linux")]
    oomless_watch::become_helper_if_asked();
    match Cli::parse().verb {
        #[cfg(target_os = "linux")]
        Verb::Run(run) => run.execute(),
        #[cfg(target_os = "linux")]
        Verb::Fit(fit) => fit.execute(),
        Verb::Explain(explain) => explain.execute(),
        #[cfg(target_os = "linux")]
        Verb::Doctor(doctor) => doctor.execute(),
        Verb::Report(report) => report.execute(),
        Verb::Plan(plan) => plan.execute(),
        #[cfg(unix)]
        Verb::LerobotTrain(train) => train.execute(),
    }
}
