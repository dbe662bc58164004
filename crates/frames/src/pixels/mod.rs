//! Decoded pictures, and their way into a batch: colour, size and rotation.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod colour;
mod converter;
mod kernels;
mod picture;
mod resize;

pub use converter::Converter;
pub(crate) use picture::{Encoding, PLANES, Plane};
pub use picture::{Layout, Picture, Size};
