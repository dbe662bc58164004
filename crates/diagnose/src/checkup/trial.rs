//! What the end of one trial means.

use crate::record::{Ending, Stage, Trial};
use crate::rules::first_failure;
use crate::{Cause, Clue, Weight};

const SIGKILL: i32 = 9;
/// How the symbols of torch's libraries start, once a C++ name's prefix is off.
const TORCH_SYMBOLS: [&str; 7] =
    ["2at", "3c10", "4c10d", "5torch", "6caffe2", "aoti_torch", "torch_"];

/// The symbol that the loader's message names.
pub(super) fn undefined_symbol(message: &str) -> Option<&str> {
    message.split_once("undefined symbol: ")?.1.split([' ', ',']).next()
}

impl Trial {
    pub(super) fn passed(&self) -> bool {
        self.ending == Ending::Passed
    }

    pub(crate) fn clue(&self) -> Option<&Clue> {
        first_failure::find(&self.clues)
    }

    /// Why its failure says nothing of the package: it ran into a limit of the machine.
    pub(super) fn hindrance(&self) -> Option<&'static str> {
        let shortage = self.clue().filter(|clue| {
            clue.weight == Weight::Direct
                && !matches!(clue.cause, Cause::AbiMismatch | Cause::NotMemory)
        });
        let killed = (self.signal == Some(SIGKILL)).then_some("it was killed");
        killed.or(shortage.map(|clue| clue.cause.headline()))
    }

    /// The shared library that the loader could not find.
    pub(super) fn missing_library(&self) -> Option<&str> {
        let (before, _) = self.error.as_ref()?.split_once(": cannot open shared object")?;
        before.rsplit(' ').next()
    }

    /// Loading one library went wrong in a way that only another torch or CUDA explains.
    ///
    /// Much else can fail outside the package that would have prepared for it.
    pub(super) fn shows_a_mismatch(&self) -> bool {
        let of_torch = self.error.as_deref().and_then(undefined_symbol).is_some_and(|symbol| {
            let name = symbol.trim_start_matches(|c: char| c == '_' || c.is_ascii_uppercase());
            TORCH_SYMBOLS.iter().any(|start| name.starts_with(start))
        });
        let absent = self.missing_library().is_some_and(|library| {
            ["libtorch.", "libtorch_cu", "libtorch_hip", "libc10", "libcudart."]
                .iter()
                .any(|start| library.starts_with(start))
        });
        of_torch || absent || self.ending == Ending::Crashed && self.hindrance().is_none()
    }

    /// A sentence on how it failed. `what` is the package or the library.
    pub(super) fn failure(&self, what: &str) -> String {
        let work = if what == "torchcodec" || what == "av" { "Decoding a frame" } else { "A call" };
        let doing = match self.stage {
            Stage::Load => format!("Loading {what}"),
            Stage::Call => work.to_owned(),
            Stage::Worker => format!("{work} worked in the parent. In a DataLoader worker it"),
            Stage::Gpu => "Looking for a GPU".to_owned(),
        };
        let clue = self.clue();
        let telling = clue.filter(|clue| clue.cause != Cause::WorkerDied && self.error.is_none());
        // For a worker's crash, the exception is only an echo.
        let of_worker =
            clue.filter(|clue| self.stage == Stage::Worker && clue.sign.starts_with("bad-alloc"));
        let said = telling.or(of_worker).map(|clue| &clue.quote).or(self.error.as_ref());
        let said = said.map_or(".".into(), |said| format!(": {said}"));
        match (self.ending, self.signal) {
            (Ending::Hung, _) => format!("{doing} did not end within the time limit."),
            (Ending::Crashed, Some(signal)) => {
                format!("{doing} crashed with signal {signal}{said}")
            }
            (Ending::Crashed, None) => format!("{doing} ended the process{said}"),
            _ => format!("{doing} failed{said}"),
        }
    }
}
