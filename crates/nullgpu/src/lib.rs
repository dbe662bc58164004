//! A preloaded library that stands in for CUDA. It counts memory and computes nothing.
//!
//! Each module answers one of NVIDIA's libraries. A function declares only the leading arguments
//! that it reads, which the C calling convention allows. A call that no module answers fails by
//! name (`unanswered`).

#![cfg(target_os = "linux")]
#![allow(non_snake_case)]

#[macro_use]
mod c;

mod agent;
mod card;
mod cublas;
mod cudnn;
mod cufft;
mod cusolver;
mod driver;
mod imports;
mod kernels;
mod ledger;
mod memory;
mod nccl;
mod nvml;
mod nvrtc;
mod properties;
mod runtime;
mod unanswered;
