//! The CUDA runtime: devices, errors, streams and events.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::sync::Mutex;
use std::time::Instant;

use crate::c::{OK, Out, Status, lock};
use crate::card::{self, CURRENT, Device};
use crate::imports;

// The driver uses the same numbers.
pub const INVALID_VALUE: Status = 1;
pub const OUT_OF_MEMORY: Status = 2;
const INVALID_CONFIGURATION: Status = 9;
const INVALID_FUNCTION: Status = 98;
pub const NO_DEVICE: Status = 100;
pub const INVALID_DEVICE: Status = 101;

thread_local! {
    static LAST_ERROR: Cell<Status> = const { Cell::new(OK) };
}

pub fn failed(status: Status) -> Status {
    LAST_ERROR.try_with(|last| last.set(status)).ok();
    status
}

/// Acts on this thread's device, once that has a context.
pub fn started(act: impl FnOnce(Device) -> Status) -> Status {
    match Device::current() {
        Some(device) if device.start().is_some() => act(device),
        Some(_) => failed(OUT_OF_MEMORY),
        None => failed(NO_DEVICE),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetLastError() -> Status {
    LAST_ERROR.replace(OK)
}

#[unsafe(no_mangle)]
extern "C" fn cudaPeekAtLastError() -> Status {
    LAST_ERROR.get()
}

/// Its name and its words.
pub fn describe(status: Status) -> (&'static CStr, &'static CStr) {
    match status {
        OK => (c"cudaSuccess", c"no error"),
        INVALID_VALUE => (c"cudaErrorInvalidValue", c"invalid argument"),
        OUT_OF_MEMORY => (c"cudaErrorMemoryAllocation", c"out of memory"),
        NO_DEVICE => (c"cudaErrorNoDevice", c"no CUDA-capable device is detected"),
        INVALID_DEVICE => (c"cudaErrorInvalidDevice", c"invalid device ordinal"),
        INVALID_CONFIGURATION => (c"cudaErrorInvalidConfiguration", c"invalid configuration"),
        INVALID_FUNCTION => (c"cudaErrorInvalidDeviceFunction", c"invalid device function"),
        _ => (c"cudaErrorNotSupported", c"the null GPU cannot answer this call"),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorName(status: Status) -> *const c_char {
    describe(status).0.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorString(status: Status) -> *const c_char {
    describe(status).1.as_ptr()
}

fn driver_version(version: Out<i32>) -> Status {
    version.set(card::DRIVER_VERSION)
}

known_as!(driver_version(version: Out<i32>):
    cudaDriverGetVersion cuDriverGetVersion nvmlSystemGetCudaDriverVersion
    nvmlSystemGetCudaDriverVersion_v2);

#[unsafe(no_mangle)]
extern "C" fn cudaGetDeviceCount(count: Out<i32>) -> Status {
    imports::guard_new_libraries();
    count.set(card::visible_count());
    if card::visible_count() == 0 { failed(NO_DEVICE) } else { OK }
}

/// Torch calls this around every operation, so it is where new libraries are noticed.
fn get_device(ordinal: Out<i32>) -> Status {
    imports::guard_new_libraries();
    ordinal.set(CURRENT.get())
}

known_as!(get_device(ordinal: Out<i32>): cudaGetDevice cuCtxGetDevice);

#[unsafe(no_mangle)]
pub extern "C" fn cudaSetDevice(ordinal: i32) -> Status {
    if Device::at(ordinal).is_none() {
        return failed(INVALID_DEVICE);
    }
    CURRENT.set(ordinal);
    started(|_| OK)
}

fn bus_id(text: Out<u8>, room: i32, ordinal: i32) -> Status {
    let write = |device: Device| text.set_text(&device.bus_id(), room as usize);
    Device::at(ordinal).map_or_else(|| failed(INVALID_DEVICE), write)
}

fn can_access_peer(can: Out<i32>, device: i32, peer: i32) -> Status {
    can.set((device != peer).into())
}

known_as!(bus_id(text: Out<u8>, room: i32, ordinal: i32): cudaDeviceGetPCIBusId cuDeviceGetPCIBusId);
known_as!(can_access_peer(can: Out<i32>, device: i32, peer: i32):
    cudaDeviceCanAccessPeer cuDeviceCanAccessPeer);

nothing_to_do! {
    cudaDeviceEnablePeerAccess cudaDeviceDisablePeerAccess cudaDeviceSetLimit
    cudaDeviceSetCacheConfig cudaSetDeviceFlags cudaProfilerStart cudaProfilerStop
    cudaDeviceSynchronize
}

// Streams and events. All work is done the moment that it is queued.

gives_a_handle! {
    cudaStreamCreate cudaStreamCreateWithFlags cudaStreamCreateWithPriority
    cudaEventCreate cudaEventCreateWithFlags
}

nothing_to_do! {
    cudaStreamDestroy cudaStreamQuery cudaStreamSynchronize cudaStreamSynchronize_ptsz
    cudaStreamWaitEvent cudaEventQuery cudaEventSynchronize cudaThreadExchangeStreamCaptureMode
}

#[unsafe(no_mangle)]
extern "C" fn cudaDeviceGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) -> Status {
    least.set(0);
    greatest.set(-5)
}

/// A stream's priority, its flags and its capture status are all zero.
fn plain_stream(_stream: usize, value: Out<i32>) -> Status {
    value.set(0)
}

known_as!(plain_stream(stream: usize, value: Out<i32>):
    cudaStreamGetPriority cudaStreamGetFlags cudaStreamIsCapturing cudaStreamGetCaptureInfo
    cudaStreamGetCaptureInfo_v2 cudaStreamGetCaptureInfo_v3 cuStreamIsCapturing);

#[unsafe(no_mangle)]
extern "C" fn cudaLaunchHostFunc(_stream: usize, run: extern "C" fn(usize), data: usize) -> Status {
    run(data);
    OK
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamAddCallback(
    stream: usize,
    run: extern "C" fn(usize, Status, usize),
    data: usize,
) -> Status {
    run(stream, OK, data);
    OK
}

static RECORDED: Mutex<BTreeMap<usize, Instant>> = Mutex::new(BTreeMap::new());

fn record(event: usize) -> Status {
    lock(&RECORDED).insert(event, Instant::now());
    OK
}

#[unsafe(no_mangle)]
extern "C" fn cudaEventDestroy(event: usize) -> Status {
    lock(&RECORDED).remove(&event);
    OK
}

/// Scripts divide by it, so it is never zero.
fn elapsed(milliseconds: Out<f32>, start: usize, end: usize) -> Status {
    let recorded = lock(&RECORDED);
    let time = recorded.get(&start).zip(recorded.get(&end)).map(|(&start, &end)| end - start);
    milliseconds.set((time.unwrap_or_default().as_secs_f32() * 1e3).max(1e-3))
}

known_as!(record(event: usize): cudaEventRecord cudaEventRecordWithFlags);
known_as!(elapsed(milliseconds: Out<f32>, start: usize, end: usize):
    cudaEventElapsedTime cudaEventElapsedTime_v2);
