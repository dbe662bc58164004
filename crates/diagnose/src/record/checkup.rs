//! What `doctor` measures. A run's record has the part about packages if its death called for it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Limits;
use crate::{Bytes, Clue};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Checkup {
    pub python: Python,
    /// The major version of the CUDA that torch was built with.
    pub cuda: Option<u32>,
    /// torch, PyAV, and whatever links libtorch.
    pub packages: Vec<Package>,
}

impl Checkup {
    pub fn package(&self, name: &str) -> Option<&Package> {
        self.packages.iter().find(|package| package.name == name)
    }
}

/// How a job's Python finds its packages. This is never stored.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Interpreter {
    pub executable: String,
    pub folder: Option<String>,
    /// `sys.path`. If empty, the interpreter's own.
    pub path: Vec<String>,
    pub variables: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Python {
    pub executable: String,
    pub version: String,
    pub has_pip: bool,
    /// The prefix, if it is a conda environment.
    pub conda: Option<String>,
    /// The installers that are on the PATH.
    pub tools: Vec<String>,
    pub is_root: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Package {
    /// In lower case, with underscores.
    pub name: String,
    /// The top-level modules that hold its native code.
    pub modules: Vec<String>,
    /// By its metadata.
    pub version: Option<String>,
    /// The torch that its metadata asks for, such as `==2.8.0`.
    pub requires_torch: Option<String>,
    pub installer: Option<String>,
    /// The folder or repository that it was built from.
    pub source: Option<String>,
    pub is_editable: bool,
    /// The folder that it is in, if that hides the environment's own.
    pub target: Option<String>,
    /// Those that link libtorch.
    pub libraries: Vec<Library>,
    /// Of the package as a whole, where oomless knows how to use it.
    pub trial: Option<Trial>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Library {
    pub path: String,
    /// The shared libraries that it names.
    pub needs: Vec<String>,
    pub trial: Option<Trial>,
}

/// How far a trial got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    #[default]
    Load,
    /// An operator was called, or a frame decoded.
    Call,
    /// The same, in a forked DataLoader worker.
    Worker,
    /// torch looked for a GPU.
    Gpu,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ending {
    Passed,
    Raised,
    /// By a signal, or by a call of `exit`.
    #[default]
    Crashed,
    Hung,
}

/// One use of a package or library, in a process of its own.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Trial {
    pub stage: Stage,
    pub ending: Ending,
    pub signal: Option<i32>,
    /// The first line of the exception.
    pub error: Option<String>,
    /// In what a trial that failed printed.
    pub clues: Vec<Clue>,
    /// `__version__`.
    pub version: Option<String>,
    /// What torch has kernels for, such as `sm_80`.
    pub architectures: Vec<String>,
    pub sees_gpu: Option<bool>,
    /// The major versions of FFmpeg's libavutil that can be loaded.
    pub avutil: Vec<u32>,
    pub threads: Option<DecoderThreads>,
}

/// The threads of one AV1 decoder.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DecoderThreads {
    pub started: u64,
    /// Still there after its file was closed.
    pub left: u64,
}

/// What a job started now would run on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Machine {
    pub limits: Limits,
    /// What counts against the memory limit and against `pids.max` already.
    pub used: Bytes,
    pub tasks: u64,
    /// The kernel's own limit on threads and process ids.
    pub kernel_tasks: Option<u64>,
    /// Those that it may run on, which is what FFmpeg and OpenMP count.
    pub cores: u64,
    /// `OMP_NUM_THREADS`.
    pub pool: Option<u64>,
    pub is_root: bool,
    pub shm_used: Bytes,
    /// Why no file can be made in /dev/shm.
    pub shm_error: Option<String>,
    /// `CUDA_VISIBLE_DEVICES`.
    pub visible: Option<String>,
    pub driver: Driver,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Driver {
    #[default]
    Absent,
    /// Why NVML gave no answer.
    Failed(String),
    Answered {
        /// The newest major version of CUDA that it runs.
        cuda: Option<u32>,
        gpus: Vec<Gpu>,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gpu {
    pub index: u32,
    pub name: Option<String>,
    pub uuid: Option<String>,
    pub capability: Option<(u32, u32)>,
    pub capacity: Bytes,
    pub used: Bytes,
    /// Each one's id, name and memory, the largest first.
    pub processes: Vec<(u32, Option<String>, Bytes)>,
}
