//! What a Python stack shows: whose line it is on, and in which part of training.

use serde::{Deserialize, Serialize};

use crate::log::pattern;
use crate::{Location, Phase};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Frame {
    #[serde(flatten)]
    pub location: Location,
    pub function: String,
}

/// It is neither torch's, Python's nor ours. einops only passes on its caller's operation.
pub(crate) fn is_outside_torch(file: &[u8]) -> bool {
    !pattern!(
        r"[/\\](torch|einops)[/\\] | [/\\]lib(64)?[/\\](python[\d.]+[/\\])?([a-z_]+\.py|multiprocessing|concurrent|importlib) | ^< | \.pyx$ | \.pxi$ | /bin/[^/.]+$ | /oomless-agent-"
    )
    .is_match(file)
}

/// It is in no installed package.
pub(crate) fn is_users(file: &[u8]) -> bool {
    !pattern!(
        r"(site|dist)-packages | [/\\]lib(64)?[/\\](python\d|[a-z_]+\.py|multiprocessing) | ^<(frozen|string) | \.pyx$ | \.pxi$ | /bin/[^/.]+$ | /oomless-agent-"
    )
    .is_match(file)
}

impl Frame {
    pub(crate) fn is_users(&self) -> bool {
        is_users(self.location.file.as_bytes())
    }

    pub(crate) fn is_outside_torch(&self) -> bool {
        is_outside_torch(self.location.file.as_bytes())
    }

    pub(crate) fn is_in(&self, part_of_path: &str) -> bool {
        self.location.file.contains(part_of_path)
    }

    pub(crate) fn calls_a_module(&self) -> bool {
        self.function == "_call_impl"
    }

    /// The part of training that this frame alone shows.
    pub(crate) fn phase(&self) -> Option<Phase> {
        let in_torch = self.is_in("/torch/");
        Some(match self.function.as_str() {
            "_engine_run_backward" => Phase::Backward,
            "cross_entropy" | "log_softmax" | "nll_loss" if in_torch => Phase::Loss,
            "_apply" | "__init__" | "load" | "load_state_dict" if in_torch => Phase::Loading,
            "from_pretrained" | "load_file" => Phase::Loading,
            name if self.calls_a_module() || name.contains("closure") => Phase::Forward,
            _ if ["/torch/optim/", "/amp/grad_scaler.py", "/utils/clip_grad.py"]
                .iter()
                .any(|file| self.is_in(file)) =>
            {
                Phase::Optimizer
            }
            _ => return None,
        })
    }
}

/// From the phases of a stack's frames, innermost first. Recomputing runs a forward pass inside the
/// backward one, and a closure runs both inside the optimizer.
pub(crate) fn phase(mut phases: impl Iterator<Item = Phase>) -> Option<Phase> {
    let innermost = phases.next()?;
    phases.find(|&phase| phase == Phase::Backward).or(Some(innermost))
}

/// The innermost line of the user's own code or, failing that, of a package other than torch.
pub(crate) fn users_line(stack: &[Frame]) -> Option<&Location> {
    let frame = stack.iter().find(|frame| frame.is_users());
    Some(&frame.or_else(|| stack.iter().find(|frame| frame.is_outside_torch()))?.location)
}
