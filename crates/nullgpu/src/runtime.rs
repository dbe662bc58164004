//! The CUDA runtime: devices, errors, streams, events and kernel launches.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Instant;

use crate::c::{self, OK, Out, Status, lock};
use crate::card::{self, CARD, CURRENT, Device};
use crate::{agent, imports};

// The driver uses the same numbers.
pub const INVALID_VALUE: Status = 1;
pub const OUT_OF_MEMORY: Status = 2;
pub const NO_DEVICE: Status = 100;
pub const INVALID_DEVICE: Status = 101;

thread_local! {
    static LAST_ERROR: Cell<Status> = const { Cell::new(OK) };
    /// What `<<<...>>>` hands to a kernel's stub.
    static LAUNCHES: RefCell<Vec<(Dim3, Dim3, usize, usize)>> = const { RefCell::new(Vec::new()) };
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

// Kernels. nvcc writes the calls that begin with underscores.

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinary() -> usize {
    imports::guard_new_libraries();
    c::new_handle()
}

nothing_to_do! {
    __cudaRegisterFatBinaryEnd __cudaUnregisterFatBinary __cudaRegisterFunction __cudaRegisterVar
    __cudaInitModule cudaFuncSetAttribute cudaFuncSetCacheConfig cudaKernelSetAttributeForDevice
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Dim3([u32; 3]);

#[unsafe(no_mangle)]
extern "C" fn __cudaPushCallConfiguration(
    grid: Dim3,
    block: Dim3,
    shared: usize,
    stream: usize,
) -> Status {
    LAUNCHES.with_borrow_mut(|launches| launches.push((grid, block, shared, stream)));
    OK
}

#[unsafe(no_mangle)]
extern "C" fn __cudaPopCallConfiguration(
    grid: Out<Dim3>,
    block: Out<Dim3>,
    shared: Out<usize>,
    stream: Out<usize>,
) -> Status {
    let launch = LAUNCHES.with_borrow_mut(Vec::pop).unwrap_or_default();
    grid.set(launch.0);
    block.set(launch.1);
    shared.set(launch.2);
    stream.set(launch.3)
}

fn get_kernel(kernel: Out<usize>, function: usize) -> Status {
    kernel.set(function)
}

fn launch(function: usize) -> Status {
    agent::kernel_ran(function);
    OK
}

fn launch_configured(_configuration: usize, function: usize) -> Status {
    launch(function)
}

known_as!(get_kernel(kernel: Out<usize>, function: usize): __cudaGetKernel cudaGetKernel);
known_as!(launch(function: usize):
    cudaLaunchKernel cudaLaunchKernel_ptsz __cudaLaunchKernel __cudaLaunchKernel_ptsz
    cudaLaunchCooperativeKernel);
known_as!(launch_configured(configuration: usize, function: usize):
    cudaLaunchKernelExC cudaLaunchKernelExC_ptsz);

/// By its number in `CUfunction_attribute`.
pub fn kernel_attribute(number: i32) -> i32 {
    match number {
        0 => 1024,                             // threads in a block
        4 => 32,                               // registers
        5 | 6 => CARD.major * 10 + CARD.minor, // the architecture that it was built for
        8 => 48 << 10,                         // dynamic shared memory
        _ => 0,
    }
}

/// The start of `cudaFuncAttributes`.
#[repr(C)]
struct KernelAttributes {
    static_sizes: [usize; 3],
    figures: [i32; 7],
}

#[unsafe(no_mangle)]
extern "C" fn cudaFuncGetAttributes(out: Out<KernelAttributes>) -> Status {
    let figures = [0, 4, 5, 6, 7, 8, 9].map(kernel_attribute);
    out.set(KernelAttributes { static_sizes: [0; 3], figures })
}

fn occupancy(blocks: Out<i32>, _kernel: usize, threads: i32) -> Status {
    blocks.set((1024 / threads.max(1)).clamp(1, 16))
}

known_as!(occupancy(blocks: Out<i32>, kernel: usize, threads: i32):
    cudaOccupancyMaxActiveBlocksPerMultiprocessor
    cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags
    cuOccupancyMaxActiveBlocksPerMultiprocessor);
