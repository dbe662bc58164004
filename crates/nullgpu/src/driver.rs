//! The CUDA driver: contexts, modules, and finding functions by name.

use std::ffi::c_char;

use crate::c::{self, In, OK, Out, Status};
use crate::card::{self, CARD, CURRENT, Device};
use crate::runtime::{self, INVALID_DEVICE, NO_DEVICE, OUT_OF_MEMORY};
use crate::{agent, kernels, nvrtc, unanswered};

/// A device's one context is its ordinal plus this.
const FIRST_CONTEXT: usize = 0x100;
/// Marks the modules and kernels that NVRTC made. Torch makes those, inside its own operations.
const FROM_NVRTC: usize = 1;

#[unsafe(no_mangle)]
extern "C" fn cuInit() -> Status {
    if card::visible_count() == 0 { NO_DEVICE } else { OK }
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<i32>) -> Status {
    count.set(card::visible_count())
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<i32>, ordinal: i32) -> Status {
    Device::at(ordinal).map_or(INVALID_DEVICE, |_| device.set(ordinal))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetName(name: Out<u8>, room: i32) -> Status {
    name.set_text(&CARD.name, room as usize)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(total: Out<u64>) -> Status {
    total.set(CARD.memory)
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxGetState(
    ordinal: i32,
    flags: Out<u32>,
    active: Out<i32>,
) -> Status {
    flags.set(0);
    Device::at(ordinal).map_or(INVALID_DEVICE, |device| active.set(device.usage().is_some().into()))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<usize>, ordinal: i32) -> Status {
    let Some(device) = Device::at(ordinal) else { return INVALID_DEVICE };
    device.start().map_or(OUT_OF_MEMORY, |()| context.set(FIRST_CONTEXT + ordinal as usize))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<usize>) -> Status {
    let usage = Device::current().and_then(Device::usage);
    context.set(usage.map_or(0, |_| FIRST_CONTEXT + CURRENT.get() as usize))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: usize) -> Status {
    context.checked_sub(FIRST_CONTEXT).map_or(OK, |ordinal| runtime::cudaSetDevice(ordinal as i32))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetLimit(limit: Out<usize>) -> Status {
    limit.set(8 << 20)
}

fn error_text(status: Status, text: Out<*const c_char>) -> Status {
    text.set(runtime::describe(status).1.as_ptr())
}

known_as!(error_text(status: Status, text: Out<*const c_char>): cuGetErrorString cuGetErrorName);

nothing_to_do! {
    cuDevicePrimaryCtxRelease_v2 cuCtxSynchronize cuCtxSetLimit cuStreamSynchronize cuStreamQuery
    cuStreamWriteValue32_v2 cuModuleUnload cuFuncSetAttribute cuFuncSetCacheConfig
    cuTensorMapEncodeTiled cuLogsUnregisterCallback
}

/// There is never anything to log.
#[unsafe(no_mangle)]
extern "C" fn cuLogsRegisterCallback(_log: usize, _data: usize, handle: Out<usize>) -> Status {
    handle.set(c::new_handle())
}

fn load_module(module: Out<usize>, image: In<u8>) -> Status {
    let is_ours = image.items(nvrtc::IMAGE.len()) == nvrtc::IMAGE;
    module.set(c::new_handle() | if is_ours { FROM_NVRTC } else { 0 })
}

known_as!(load_module(module: Out<usize>, image: In<u8>): cuModuleLoadData cuModuleLoadDataEx);
gives_a_handle! { cuModuleLoad }

#[unsafe(no_mangle)]
extern "C" fn cuModuleGetFunction(kernel: Out<usize>, module: usize) -> Status {
    kernel.set(c::new_handle() | module & FROM_NVRTC)
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncGetAttribute(value: Out<i32>, number: i32, kernel: usize) -> Status {
    value.set(kernels::attribute(kernel, number))
}

fn launch(kernel: usize) -> Status {
    if kernel & FROM_NVRTC == 0 {
        agent::foreign_kernel_ran();
    }
    OK
}

known_as!(launch(kernel: usize): cuLaunchKernel cuLaunchCooperativeKernel);

#[unsafe(no_mangle)]
extern "C" fn cuLaunchKernelEx(_configuration: usize, kernel: usize) -> Status {
    launch(kernel)
}

/// Callers ask for hundreds of functions up front, so one that we lack fails only when called.
fn find(name: In<c_char>, function: Out<usize>, found: Option<Out<i32>>) -> Status {
    let name = name.text();
    let ours =
        unanswered::answer_to(&format!("{name}_v2")).or_else(|| unanswered::answer_to(&name));
    found.map(|found| found.set(0));
    function.set(ours.unwrap_or_else(|| unanswered::stub_for(&name)))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetProcAddress(name: In<c_char>, function: Out<usize>) -> Status {
    find(name, function, None)
}

fn find_by_version(
    name: In<c_char>,
    function: Out<usize>,
    version: i32,
    _flags: u64,
    found: Out<i32>,
) -> Status {
    // Before CUDA 12 this function itself had one argument fewer.
    if version < 12_000 && name.text() == "cuGetProcAddress" {
        found.set(0);
        return function.set(cuGetProcAddress as *const () as usize);
    }
    find(name, function, Some(found))
}

known_as!(find_by_version(name: In<c_char>, function: Out<usize>, version: i32, flags: u64, found: Out<i32>):
    cuGetProcAddress_v2 cudaGetDriverEntryPointByVersion);

#[unsafe(no_mangle)]
extern "C" fn cudaGetDriverEntryPoint(
    name: In<c_char>,
    function: Out<usize>,
    _flags: u64,
    found: Out<i32>,
) -> Status {
    find(name, function, Some(found))
}
