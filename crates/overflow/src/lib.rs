//! A preloaded library that serves from pinned host memory what the GPU cannot.
//!
//! It stands between a job and whichever CUDA is there. PyTorch answers a refusal by emptying its
//! cache and asking again, so its first request is refused, and only its second one spills.

#![cfg(target_os = "linux")]
#![allow(non_snake_case)]

mod account;
mod cuda;
mod pages;
mod segments;
