//! The one shape that every command writes and every rendering reads.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::record::{Allocation, Restart};
use crate::{Bytes, Fit, Overflow, Phase, SnapshotPeak};

const REPORT_VERSION: u32 = 1;

/// What ran out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    GpuCapacity,
    GpuFragmentation,
    GpuOtherProcess,
    GpuHugeRequest,
    GpuProcessCap,
    GpuLibraryAlloc,
    HostOomKill,
    HostAllocFailed,
    ShmExhausted,
    FdExhausted,
    ThreadLimit,
    MapLimit,
    DecoderExhaustion,
    AbiMismatch,
    PinnedMemory,
    WorkerDied,
    NotMemory,
}

impl Cause {
    pub(crate) fn headline(self) -> &'static str {
        match self {
            Self::GpuCapacity => "out of GPU memory",
            Self::GpuFragmentation => "GPU memory was too fragmented",
            Self::GpuOtherProcess => "something else held the GPU's memory",
            Self::GpuHugeRequest => "one request was larger than the GPU can serve",
            Self::GpuProcessCap => "the job reached its own cap on GPU memory",
            Self::GpuLibraryAlloc => "a GPU library could not get memory",
            Self::HostOomKill => "out of host memory",
            Self::HostAllocFailed => "a request for host memory was refused",
            Self::ShmExhausted => "out of shared memory (/dev/shm)",
            Self::FdExhausted => "out of file descriptors",
            Self::ThreadLimit => "out of threads",
            Self::MapLimit => "out of memory mappings",
            Self::DecoderExhaustion => "a video decoder could not be opened",
            Self::AbiMismatch => "a native extension does not match this PyTorch",
            Self::PinnedMemory => "out of pinned host memory",
            Self::WorkerDied => "a worker died and left no reason",
            Self::NotMemory => "not a memory failure",
        }
    }
}

/// Why it ran out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Pattern {
    Leak,
    OutlierBatch,
    TooBig,
    LoaderQueue,
    CopyOnWrite,
    EvalWithGrad,
    LargeLogits,
    WrongDevice,
}

impl Pattern {
    pub(crate) fn headline(self) -> &'static str {
        match self {
            Self::Leak => "because of a leak",
            Self::OutlierBatch => "because of one outsized batch",
            Self::TooBig => "because the job is too big",
            Self::LoaderQueue => "because of the DataLoader's queue",
            Self::CopyOnWrite => "because each worker copies the dataset",
            Self::EvalWithGrad => "because evaluation keeps what it computes",
            Self::LargeLogits => "because of large logits",
            Self::WrongDevice => "because tensors went to the wrong device",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Confidence {
    Low,
    Medium,
    High,
}

/// A line of the job's source.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Location {
    pub file: String,
    pub line: u32,
    pub code: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub cause: Cause,
    pub pattern: Option<Pattern>,
    /// The part of training in which a GPU refused the request.
    #[serde(default)]
    pub phase: Option<Phase>,
    pub confidence: Confidence,
    pub summary: String,
    pub location: Option<Location>,
    /// The rank that failed first.
    pub rank: Option<u32>,
    pub figures: BTreeMap<Cow<'static, str>, Option<u64>>,
    pub evidence: Vec<String>,
    pub fixes: Vec<String>,
    /// Those of the fixes that are whole commands for a shell.
    #[serde(default)]
    pub commands: Vec<String>,
    /// Where the evidence is thin: what is missing, and how to get it.
    pub to_settle: Option<String>,
    /// It ended an earlier attempt, and the job was restarted.
    #[serde(default)]
    pub survived: bool,
}

impl Finding {
    pub(crate) fn new(cause: Cause) -> Self {
        Self {
            cause,
            pattern: None,
            phase: None,
            confidence: Confidence::High,
            summary: cause.headline().to_owned(),
            location: None,
            rank: None,
            figures: ["requested_bytes", "capacity_bytes"].map(|name| (name.into(), None)).into(),
            evidence: Vec::new(),
            fixes: Vec::new(),
            commands: Vec::new(),
            to_settle: None,
            survived: false,
        }
    }

    pub(crate) fn headed(mut self, summary: impl Into<String>) -> Self {
        self.summary = summary.into();
        self
    }

    pub(crate) fn caused_by(self, cause: Cause) -> Self {
        let summary = self.summary.replace(self.cause.headline(), cause.headline());
        Self { cause, summary, ..self }
    }

    pub(crate) fn pattern(mut self, pattern: Pattern) -> Self {
        self.pattern = Some(pattern);
        self
    }

    /// Takes sentences. An `Option` that is `None` adds nothing.
    pub(crate) fn because(mut self, evidence: impl Into<Option<String>>) -> Self {
        self.evidence.extend(evidence.into());
        self
    }

    pub(crate) fn fix(self, fix: impl Into<String>) -> Self {
        self.fix_if(Some(fix.into()))
    }

    pub(crate) fn fix_if(mut self, fix: Option<String>) -> Self {
        self.fixes.extend(fix);
        self
    }

    pub(crate) fn mend(mut self, command: impl Into<String>) -> Self {
        let command = command.into();
        self.commands.push(command.clone());
        self.fix(command)
    }

    /// Adds the fixes of another.
    pub(crate) fn fix_all(mut self, other: Self) -> Self {
        self.fixes.extend(other.fixes);
        self.commands.extend(other.commands);
        self
    }

    /// The first location given stands.
    pub(crate) fn at(mut self, location: Option<&Location>) -> Self {
        self.location = self.location.or_else(|| location.cloned());
        self
    }

    pub(crate) fn figure(mut self, name: &'static str, value: impl Into<Option<u64>>) -> Self {
        if let Some(value) = value.into() {
            self.figures.insert(name.into(), Some(value));
        }
        self
    }

    pub(crate) fn size(self, name: &'static str, size: impl Into<Option<Bytes>>) -> Self {
        self.figure(name, size.into().map(|size| size.0))
    }

    /// Lowers the confidence, and says what would raise it.
    pub(crate) fn unsure(mut self, confidence: Confidence, to_settle: impl Into<String>) -> Self {
        self.confidence = self.confidence.min(confidence);
        self.to_settle.get_or_insert(to_settle.into());
        self
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuPeaks {
    pub peak_allocated_bytes: Option<Bytes>,
    pub peak_reserved_bytes: Option<Bytes>,
}

/// Unknown values are `None`, and null in JSON.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Report {
    pub version: u32,
    pub exit_code: Option<i32>,
    pub steps: Option<u64>,
    pub restarts: Option<u32>,
    /// Oldest first.
    pub restart_history: Vec<Restart>,
    /// Why a job that failed under `--restarts` was not started again.
    pub not_restarted: Option<String>,
    pub overflow_steps: Option<u64>,
    pub overflow: Option<Overflow>,
    pub peak_host_bytes: Option<Bytes>,
    pub gpu: GpuPeaks,
    /// What held the most GPU memory at the peak or the death, largest first.
    pub allocations: Vec<Allocation>,
    pub snapshot: Option<SnapshotPeak>,
    pub fits: Option<bool>,
    pub fit: Option<Fit>,
    /// Why there is no verdict.
    pub reason: Option<String>,
    pub assumptions: Vec<String>,
    /// Best first.
    pub findings: Vec<Finding>,
    pub ruled_out: Vec<String>,
    /// What `doctor` found no fault in, and what was not there for it to check.
    pub checked: Vec<String>,
    pub not_there: Vec<String>,
    /// Where the run record is.
    pub record: Option<String>,
}

impl Default for Report {
    fn default() -> Self {
        Self {
            version: REPORT_VERSION,
            exit_code: None,
            steps: None,
            restarts: None,
            restart_history: Vec::new(),
            not_restarted: None,
            overflow_steps: None,
            overflow: None,
            peak_host_bytes: None,
            gpu: GpuPeaks::default(),
            allocations: Vec::new(),
            snapshot: None,
            fits: None,
            fit: None,
            reason: None,
            assumptions: Vec::new(),
            findings: Vec::new(),
            ruled_out: Vec::new(),
            checked: Vec::new(),
            not_there: Vec::new(),
            record: None,
        }
    }
}
