//! NVML, as far as torch and the usual progress logs ask it. Its callers look each function up
//! by name, so one that is missing here fails there, by name.

use std::ffi::c_char;

use crate::c::{In, OK, Out, Status};
use crate::card::{self, CARD, Device};

const INVALID_ARGUMENT: Status = 2;
const NOT_SUPPORTED: Status = 3;
const INSUFFICIENT_SIZE: Status = 7;

/// A card's index plus one.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Handle(usize);

impl Handle {
    fn device(self) -> Device {
        Device(self.0.saturating_sub(1) % CARD.count.max(1))
    }
}

nothing_to_do! { nvmlInit nvmlInit_v2 nvmlInitWithFlags nvmlShutdown }

/// Torch drops the entries of CUDA_VISIBLE_DEVICES that lie past this count.
fn card_count() -> usize {
    let chosen = card::chosen().unwrap_or_default();
    chosen.iter().take(CARD.count).map(|index| index + 1).fold(CARD.count, usize::max)
}

fn count(count: Out<u32>) -> Status {
    count.set(card_count() as u32)
}

fn by_index(index: u32, handle: Out<Handle>) -> Status {
    let index = index as usize;
    if index < card_count() { handle.set(Handle(index + 1)) } else { INVALID_ARGUMENT }
}

known_as!(count(out: Out<u32>): nvmlDeviceGetCount nvmlDeviceGetCount_v2);
known_as!(by_index(index: u32, handle: Out<Handle>):
    nvmlDeviceGetHandleByIndex nvmlDeviceGetHandleByIndex_v2);

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByPciBusId_v2(id: In<c_char>, handle: Out<Handle>) -> Status {
    let bus = id.text().split(':').nth(1).and_then(|bus| u32::from_str_radix(bus, 16).ok());
    bus.map_or(INVALID_ARGUMENT, |bus| by_index(bus, handle))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetName(_card: Handle, name: Out<u8>, room: u32) -> Status {
    name.set_text(&CARD.name, room as usize)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetUUID(card: Handle, text: Out<u8>, room: u32) -> Status {
    text.set_text(&format!("GPU-00000000-0000-0000-0000-{:012x}", card.0), room as usize)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlSystemGetDriverVersion(text: Out<u8>, room: u32) -> Status {
    text.set_text("999.0", room as usize)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCudaComputeCapability(
    _card: Handle,
    major: Out<i32>,
    minor: Out<i32>,
) -> Status {
    major.set(CARD.major);
    minor.set(CARD.minor)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMemoryInfo(card: Handle, out: Out<[u64; 3]>) -> Status {
    let free = card.device().free();
    out.set([CARD.memory, free, CARD.memory - free])
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Holder {
    pid: u32,
    held: u64,
}

/// Torch's out-of-memory message lists these.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetComputeRunningProcesses(
    card: Handle,
    count: &mut u32,
    out: Out<Holder>,
) -> Status {
    let holders: Vec<_> =
        card.device().holders().into_iter().map(|(pid, held)| Holder { pid, held }).collect();
    let room = std::mem::replace(count, holders.len() as u32);
    if *count > room { INSUFFICIENT_SIZE } else { out.set_all(&holders) }
}

/// Load, temperature, power and clock rate all read zero.
fn idle(_card: Handle, value: Out<u32>) -> Status {
    value.set(0)
}

fn idle_sensor(card: Handle, _sensor: i32, value: Out<u32>) -> Status {
    idle(card, value)
}

known_as!(idle(card: Handle, value: Out<u32>): nvmlDeviceGetPowerUsage);
known_as!(idle_sensor(card: Handle, sensor: i32, value: Out<u32>):
    nvmlDeviceGetTemperature nvmlDeviceGetClockInfo);

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetUtilizationRates(_card: Handle, rates: Out<[u32; 2]>) -> Status {
    rates.set([0; 2])
}

fn no_nvlink() -> Status {
    NOT_SUPPORTED
}

known_as!(no_nvlink(): nvmlDeviceGetNvLinkRemoteDeviceType nvmlDeviceGetNvLinkRemotePciInfo_v2);

/// The caller's zeroed answer already says that the card is in no fabric.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGpuFabricInfoV() -> Status {
    OK
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString() -> *const c_char {
    c"not available on the null GPU".as_ptr()
}
