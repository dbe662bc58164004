//! `cudaMalloc`, which PyTorch's ordinary segments and extensions' own buffers come from.

use std::ffi::c_int;

use crate::account::{self, REQUEST, Request, account};
use crate::cuda::{self, OK, OUT_OF_MEMORY, Status};

/// With unified addresses, every device then reaches it by its address on the host.
const PORTABLE_AND_MAPPED: u32 = 3;

#[unsafe(no_mangle)]
extern "C" fn cudaMalloc(address: Option<&mut usize>, size: usize) -> Status {
    let Some(address) = address else { return cuda::malloc(None, size) };
    let on_card = |address: &mut usize| cuda::malloc(Some(address), size);
    let leaves_headroom = size == 0 || account::leaves_headroom(size);
    let mut status = if leaves_headroom { on_card(address) } else { OUT_OF_MEMORY };
    if status == OUT_OF_MEMORY {
        let pinned = || cuda::host_alloc(address, size, PORTABLE_AND_MAPPED) == OK;
        if account::spill(size, pinned) {
            account().ranges.insert(*address, size);
            cuda::take_last_error();
            status = OK;
        } else if !leaves_headroom && REQUEST.get() == Request::New {
            // A job must not die of the headroom.
            cuda::take_last_error();
            status = on_card(address);
        }
    }
    if status == OK {
        REQUEST.set(Request::New);
    }
    status
}

#[unsafe(no_mangle)]
extern "C" fn cudaFree(address: usize) -> Status {
    let Some(size) = account().ranges.remove(&address) else { return cuda::free(address) };
    account().give_back(size);
    // Callers count on `cudaFree` to wait for the kernels that still use the memory.
    cuda::synchronize();
    cuda::free_host(address)
}

/// Each of PyTorch's requests begins with this.
#[unsafe(no_mangle)]
extern "C" fn cudaGetDevice(device: Option<&mut c_int>) -> Status {
    if REQUEST.get() == Request::Mapping {
        REQUEST.set(Request::New);
    }
    cuda::get_device(device)
}
