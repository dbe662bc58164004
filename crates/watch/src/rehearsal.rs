//! A run on the null GPU, in the sandbox.

use std::ffi::OsString;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;
use std::{env, fs, io};

use oomless_diagnose::record::{Event, Isolation, Rehearsal, Unlimited};
use oomless_diagnose::{Bytes, Card, Overheads, ran_out_of_gpu_memory};
use oomless_plan::profile::Offers;

use crate::job::{Finished, Job, Notice, StartError, prepend};
use crate::recorder;
use crate::sandbox::{Openings, Sandbox};

const NULL_GPU: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libcuda.so.1"));
const DRIVER: &str = "libcuda.so.1";
/// Other names that the driver's libraries are opened or linked by.
const ALIASES: [&str; 3] = ["libcuda.so", "libnvidia-ml.so.1", "libnvidia-ml.so"];
/// A card that never fills still has an end, for scripts that allocate until it does.
const UNLIMITED: Bytes = Bytes::mib(16 << 20);
const MOST_UNANSWERED: usize = 8;

const SETTINGS: [(&str, &str); 4] = [
    // Compiling takes minutes, and tunes kernels by running them.
    ("TORCH_COMPILE_DISABLE", "1"),
    ("TORCH_DISABLE_NATIVE_JIT", "1"),
    // Otherwise torch would keep the null GPU's empty kernels, and a real run would load them.
    ("USE_PYTORCH_KERNEL_CACHE", "0"),
    ("TORCH_NCCL_ENABLE_MONITORING", "0"),
];
/// With these, libraries use their caches at once, and do not retry for minutes first.
const OFFLINE: [(&str, &str); 2] = [("HF_HUB_OFFLINE", "1"), ("WANDB_MODE", "offline")];

/// What to rehearse on, and how far.
#[derive(Clone, Debug)]
pub struct Plan {
    pub card: Card,
    pub gpus: u32,
    /// `None` for an epoch and the first evaluation.
    pub steps: Option<u64>,
    /// It may take a few more, to see another optimizer step or memory level off.
    pub may_go_on: bool,
    pub openings: Openings,
}

impl Job {
    /// As `run`. If the card fills, the job is rehearsed again, unseen, on one that never does.
    pub fn rehearse(
        &self,
        plan: &Plan,
        notify: impl Fn(Notice<'_>) + Sync,
    ) -> Result<Finished, StartError> {
        let mut stage = Stage::new(plan.clone(), plan.card.usable_bytes);
        let mut finished = self.supervise(Some(&mut stage), &notify)?;
        let mut unlimited = None;
        if stage.unanswered.is_empty() && ran_out_of_gpu_memory(&finished.record) {
            notify(Notice::MeasuringTheNeed);
            let mut plan = plan.clone();
            // What it was allowed to write is written once.
            plan.openings.paths.retain(|_| stage.isolation.writes_denied);
            let mut again = Stage::new(plan, UNLIMITED);
            let job = Self { record: Some("/dev/null".into()), overflow: None, ..self.clone() };
            unlimited = job.supervise(Some(&mut again), &|_| ()).ok().map(|run| Unlimited {
                ended_well: run.status.success() && again.unanswered.is_empty(),
                processes: run.record.processes.into_values().collect(),
            });
        }
        let Stage { unanswered, isolation, .. } = stage;
        let rehearsal = Rehearsal {
            card: plan.card.clone(),
            gpus: plan.gpus,
            unanswered,
            isolation,
            unlimited,
        };
        let event = Event::Rehearsal(Box::new(rehearsal));
        finished.stored = finished.stored.and_then(|path| recorder::add_to(path, &event));
        finished.record.apply(event);
        Ok(finished)
    }
}

/// One run of a rehearsal, and what was learnt from outside it.
pub(crate) struct Stage {
    plan: Plan,
    limit: Bytes,
    /// The lists of unanswered calls and of saved profiles are held open, since they must outlast
    /// the agent's folder.
    running: Option<(Sandbox, fs::File, fs::File)>,
    unanswered: Vec<String>,
    isolation: Isolation,
}

impl Stage {
    fn new(plan: Plan, limit: Bytes) -> Self {
        Self { plan, limit, running: None, unanswered: Vec::new(), isolation: Isolation::default() }
    }

    pub fn gpus(&self) -> u64 {
        self.plan.gpus.into()
    }

    /// The user has seen the job's output once already.
    pub fn is_unseen(&self) -> bool {
        self.limit == UNLIMITED
    }

    /// The command, confined and on the null GPU. `folder` is the agent's.
    pub fn command(&mut self, argv: &[OsString], folder: &Path) -> Result<Command, StartError> {
        let unanswered = self.unpack(folder).map_err(StartError::NoFolder)?;
        let offers = folder.join("profiles");
        let profiles = fs::File::create_new(&offers).map_err(StartError::NoFolder)?;
        let sandbox = Sandbox::new(&self.plan.openings, folder)?;
        let mut command = sandbox.command(argv);
        self.running = Some((sandbox, unanswered, profiles));
        command.env(Offers::VARIABLE, offers);

        let libraries = folder.join("nullgpu");
        prepend(&mut command, "LD_PRELOAD", libraries.join(DRIVER));
        prepend(&mut command, "LD_LIBRARY_PATH", libraries.clone());
        command.env("TRITON_LIBCUDA_PATH", &libraries).env("OOMLESS_NULLGPU", &libraries);
        // It names this machine's cards.
        command.env_remove("CUDA_VISIBLE_DEVICES").envs(SETTINGS);
        if env::var_os("PYTHONWARNINGS").is_none() {
            // A script that is stopped in mid-step has not released its semaphores.
            command.env("PYTHONWARNINGS", "ignore:resource_tracker");
        }
        if !self.plan.openings.network {
            command.envs(OFFLINE.into_iter().filter(|(name, _)| env::var_os(name).is_none()));
        }
        Ok(command)
    }

    /// Returns the file that the null GPU lists unanswered calls in.
    fn unpack(&self, folder: &Path) -> io::Result<fs::File> {
        let Plan { card, gpus, steps, may_go_on, .. } = &self.plan;
        let plan = serde_json::json!({ "steps": steps, "may_go_on": may_go_on, "gpus": gpus });
        fs::write(folder.join("plan.json"), plan.to_string())?;

        let libraries = folder.join("nullgpu");
        fs::create_dir(&libraries)?;
        fs::write(libraries.join(DRIVER), NULL_GPU)?;
        ALIASES.iter().try_for_each(|alias| symlink(DRIVER, libraries.join(alias)))?;
        let overheads = Overheads::of(card);
        let figures = [
            ("count", u64::from(*gpus)),
            ("memory", card.usable_bytes.0),
            ("limit", self.limit.0),
            ("major", card.capability.0.into()),
            ("minor", card.capability.1.into()),
            ("multiprocessors", card.multiprocessors.into()),
            ("context", overheads.context.0),
            ("library", overheads.library.0),
            ("communicator", overheads.communicator.0),
        ];
        let figures = figures.map(|(name, figure)| format!("{name}={figure}\n")).concat();
        fs::write(libraries.join("card"), format!("name={}\n{figures}", card.name))?;
        fs::File::create_new(libraries.join("unanswered"))
    }

    /// Call this when all of the job's processes have gone.
    pub fn finish(&mut self) {
        let Some((sandbox, unanswered, profiles)) = self.running.take() else { return };
        let profiles = if self.is_unseen() { Offers::default() } else { Offers::read(profiles) };
        self.isolation = sandbox.outcome(profiles);
        for name in io::read_to_string(unanswered).unwrap_or_default().lines() {
            if self.unanswered.len() < MOST_UNANSWERED && !self.unanswered.iter().any(|x| x == name)
            {
                self.unanswered.push(name.into());
            }
        }
    }
}
