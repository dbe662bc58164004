//! FFmpeg, from the libraries that PyAV has loaded, behind safe types.

mod api;
mod codec;
mod demuxer;
mod frame;
mod packet;
mod parameters;
mod scaler;

pub use api::load;
pub(super) use codec::{Codec, Received};
pub(super) use demuxer::Demuxer;
pub(super) use frame::Frame;
pub(crate) use frame::format_name;
pub(super) use packet::Packet;
pub(super) use parameters::Parameters;
pub(crate) use scaler::{Scaler, coefficients};
