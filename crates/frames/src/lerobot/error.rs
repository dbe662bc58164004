//! Why a dataset or a batch cannot be served.

use std::fmt::Display;
use std::io;
use std::path::Path;

/// What a caller can tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A file or a dataset is not there.
    Missing,
    /// The system refused a read, a write, a thread or memory.
    System,
    /// The data or an argument is wrong.
    Invalid,
    /// The caller asked to stop.
    Interrupted,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: Kind,
    pub message: String,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn new(kind: Kind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(Kind::Invalid, message)
    }

    pub fn in_file(path: &Path, problem: impl Display) -> Self {
        Self::invalid(format!("{}: {problem}", path.display()))
    }

    pub fn io(path: &Path, error: &io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => {
                Self::new(Kind::Missing, format!("{} is missing", path.display()))
            }
            _ => Self::new(Kind::System, format!("{}: {error}", path.display())),
        }
    }

    /// Says first where in the dataset it happened.
    pub fn at(self, place: impl Display) -> Self {
        Self::new(self.kind, format!("{place}: {}", self.message))
    }
}
