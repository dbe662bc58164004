//! Frames of video files, by number.
//!
//! A [`Video`] is a file's index: where each packet lies, and which frame it holds. A [`Decoder`]
//! reads packets by that index, so no demuxer stays open and nothing seeks by guesswork.

mod container;
mod decoder;
mod error;
pub(crate) mod ffmpeg;
mod files;
mod index;
mod read;
mod run;
mod scan;
mod source;
mod stash;
mod units;

pub use decoder::Decoder;
pub use error::{Fault, VideoError};
pub use ffmpeg::load;
pub use files::Files;
pub use index::Video;
pub use read::{Request, Which, read_frames};
pub use stash::Stash;
