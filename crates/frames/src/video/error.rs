//! What can be wrong with a video.

use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, io};

use thiserror::Error;

/// A fault, with the file and the frame that was asked for.
#[derive(Clone, Debug, Error)]
pub struct VideoError {
    pub path: PathBuf,
    pub frame: Option<usize>,
    pub fault: Fault,
}

impl fmt::Display for VideoError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let frame = self.frame.map(|frame| format!("frame {frame} of ")).unwrap_or_default();
        write!(f, "cannot read {frame}{}: {}", self.path.display(), self.fault)
    }
}

#[derive(Clone, Debug, Error)]
pub enum Fault {
    #[error("FFmpeg has not been loaded")]
    NotLoaded,
    #[error("{0}")]
    Library(String),
    #[error("{0}")]
    Io(Arc<io::Error>),
    #[error("it is a URL, and only local files are read. Download it first")]
    Url,
    #[error("it is a folder, pipe or device. Give the path of a video file")]
    NotAFile,
    #[error("it is a Git LFS pointer, not the video. Run `git lfs pull`")]
    LfsPointer,
    #[error("it is not a video, or its header is corrupt or was never finished ({0})")]
    NotVideo(String),
    #[error("it is truncated: it has {has} of at least {needs} bytes. Copy or download it again")]
    Truncated { has: u64, needs: u64 },
    #[error("it is corrupt ({0}). Copy, download or encode it again")]
    Corrupt(String),
    #[error("it changed on disk while it was being read")]
    Changed,
    #[error("this build of PyAV cannot decode {0}. Install PyAV's own wheel, or encode it again")]
    NoDecoder(String),
    #[error("its pixel format, {0}, cannot be converted to RGB")]
    NoConversion(String),
    #[error("its pixel format, {0}, does not hold depth codes. They need gray12le or the like")]
    NotDepth(String),
    #[error("it is not a PNG or a JPEG")]
    NotImage,
    #[error("index {index} is out of range, because it has {frames} frames")]
    NoSuchFrame { index: i64, frames: usize },
    #[error("it has no frame at {seconds} s: its {frames} frames play from {start} s to {end} s")]
    NoSuchTime { seconds: f64, frames: usize, start: f64, end: f64 },
    #[error("there is not enough memory")]
    NoMemory,
}

impl Fault {
    /// Without a number, the frame is one that an edit list hides.
    pub(super) fn damaged(frame: Option<usize>, how: &str) -> Self {
        let which = frame.map_or("a hidden frame".into(), |frame| format!("frame {frame}"));
        Self::Corrupt(format!("{which} is {how}"))
    }

    pub(super) fn at(self, path: impl Into<PathBuf>, frame: Option<usize>) -> VideoError {
        VideoError { path: path.into(), frame, fault: self }
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Io(Arc::new(error))
    }
}
