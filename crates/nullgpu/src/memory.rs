//! Allocation and copying. Device memory is a range of addresses with nothing behind it.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::c::{self, In, OK, Out, Status, lock};
use crate::card::{CARD, Device};
use crate::runtime::{INVALID_VALUE, OUT_OF_MEMORY, failed, started};
use crate::{agent, unanswered};

/// The driver hands out memory in pieces of this size, and packs only small requests together.
const GRANULE: usize = 2 << 20;
const SMALL_ALIGNMENT: usize = 512;
const NO_ACCESS: i32 = 0;
// `cudaMemcpyKind`.
const TO_DEVICE: i32 = 1;
const TO_HOST: i32 = 2;
const ON_DEVICE: i32 = 3;

#[derive(Clone, Copy)]
enum Kind {
    Device(Device),
    /// Addresses that physical pieces are mapped into. Expandable segments are made of these.
    Reserved(Device),
    Pinned,
    /// The caller's own host memory, which it has pinned.
    Registered,
}

#[derive(Clone, Copy)]
struct Range {
    start: usize,
    length: usize,
    kind: Kind,
    /// What to unmap.
    mapping: (usize, usize),
}

static RANGES: Mutex<BTreeMap<usize, Range>> = Mutex::new(BTreeMap::new());
/// What `cuMemCreate` made, by handle.
static PIECES: Mutex<BTreeMap<usize, (Option<Device>, u64)>> = Mutex::new(BTreeMap::new());

fn range_at(address: usize) -> Option<Range> {
    let last = lock(&RANGES).range(..=address).next_back().map(|(_, range)| *range);
    last.filter(|range| address - range.start < range.length)
}

fn device_at(address: usize) -> Option<Device> {
    match range_at(address)?.kind {
        Kind::Device(device) | Kind::Reserved(device) => Some(device),
        Kind::Pinned | Kind::Registered => None,
    }
}

fn make_range(length: usize, kind: Kind) -> Option<usize> {
    let (padded, access) = match kind {
        Kind::Pinned => (length, c::READ_WRITE),
        _ => (length.checked_add(GRANULE)?, NO_ACCESS),
    };
    let at = c::map_fresh(padded, access)?;
    let start = if padded > length { at.next_multiple_of(GRANULE) } else { at };
    lock(&RANGES).insert(start, Range { start, length, kind, mapping: (at, padded) });
    Some(start)
}

fn allocate(pointer: Out<usize>, size: usize) -> Status {
    pointer.set(0);
    started(|device| {
        let unit = if size < GRANULE / 2 { SMALL_ALIGNMENT } else { GRANULE };
        let taken = size.checked_next_multiple_of(unit).and_then(|length| {
            device.take(length as u64)?;
            let start =
                if length == 0 { Some(0) } else { make_range(length, Kind::Device(device)) };
            start.or_else(|| {
                device.give_back(length as u64);
                None
            })
        });
        taken.map_or_else(|| failed(OUT_OF_MEMORY), |start| pointer.set(start))
    })
}

fn allocate_pinned(pointer: Out<usize>, size: usize) -> Status {
    let start = make_range(size.max(1), Kind::Pinned);
    start.map_or_else(|| failed(OUT_OF_MEMORY), |start| pointer.set(start))
}

fn release(address: usize) -> Status {
    // Freeing null is the usual way to make a context.
    if address == 0 {
        return started(|_| OK);
    }
    let Some(Range { length, kind, mapping, .. }) = lock(&RANGES).remove(&address) else {
        return failed(INVALID_VALUE);
    };
    if let Kind::Device(device) = kind {
        device.give_back(length as u64);
    }
    if !matches!(kind, Kind::Registered) {
        // SAFETY: `make_range` mapped this, and the caller has given it up.
        unsafe { c::munmap(mapping.0, mapping.1) };
    }
    OK
}

fn free_and_total(free: Out<u64>, total: Out<u64>) -> Status {
    total.set(CARD.memory);
    started(|device| free.set(device.free()))
}

known_as!(allocate(pointer: Out<usize>, size: usize):
    cudaMalloc cudaMallocAsync cuMemAlloc_v2 ncclMemAlloc);
known_as!(allocate_pinned(pointer: Out<usize>, size: usize):
    cudaHostAlloc cudaMallocHost cuMemHostAlloc cuMemAllocHost_v2);
known_as!(release(address: usize):
    cudaFree cudaFreeAsync cudaFreeHost cudaHostUnregister cuMemFree_v2 cuMemFreeHost
    cuMemAddressFree ncclMemFree);
known_as!(free_and_total(free: Out<u64>, total: Out<u64>): cudaMemGetInfo cuMemGetInfo_v2);

#[unsafe(no_mangle)]
extern "C" fn cudaHostRegister(start: usize, length: usize) -> Status {
    lock(&RANGES).insert(start, Range { start, length, kind: Kind::Registered, mapping: (0, 0) });
    OK
}

#[unsafe(no_mangle)]
extern "C" fn cudaHostGetDevicePointer(pointer: Out<usize>, host: usize) -> Status {
    range_at(host).map_or_else(|| failed(INVALID_VALUE), |_| pointer.set(host))
}

#[repr(C)]
struct PointerAttributes {
    /// 0 for unregistered, 1 for host and 2 for device.
    kind: i32,
    device: i32,
    on_device: usize,
    on_host: usize,
}

fn attributes(address: usize) -> PointerAttributes {
    let (kind, device, on_device, on_host) = match (device_at(address), range_at(address)) {
        (Some(device), _) => (2, device.ordinal(), address, 0),
        (None, Some(_)) => (1, 0, address, address),
        (None, None) => (0, -2, 0, address),
    };
    PointerAttributes { kind, device, on_device, on_host }
}

#[unsafe(no_mangle)]
extern "C" fn cudaPointerGetAttributes(out: Out<PointerAttributes>, address: usize) -> Status {
    out.set(attributes(address))
}

#[unsafe(no_mangle)]
extern "C" fn cuPointerGetAttribute(out: Out<u8>, attribute: i32, address: usize) -> Status {
    match (attribute, attributes(address)) {
        (_, PointerAttributes { kind: 0, .. }) => INVALID_VALUE,
        (2, found) => out.set_all(&found.kind.to_ne_bytes()),
        (3, found) => out.set_all(&found.on_device.to_ne_bytes()),
        (9, found) => out.set_all(&found.device.to_ne_bytes()),
        _ => unanswered::fail(&format!("cuPointerGetAttribute({attribute})")),
    }
}

/// The addresses tell the direction.
fn copy(to: Out<u8>, from: In<u8>, length: usize) -> Status {
    match (device_at(to.address()), device_at(from.address())) {
        _ if length == 0 || from.address() == 0 || to.address() == 0 => OK,
        (Some(_), _) => OK,
        (None, None) => to.set_all(from.items(length)),
        (None, Some(_)) => read(to, length),
    }
}

/// Kernels can use pinned memory as they do the card's, so the caller's word comes first.
fn copy_as_told(to: Out<u8>, from: In<u8>, length: usize, direction: i32) -> Status {
    match direction {
        TO_DEVICE | ON_DEVICE => OK,
        TO_HOST if length > 0 && device_at(to.address()).is_none() => read(to, length),
        _ => copy(to, from, length),
    }
}

fn read(to: Out<u8>, length: usize) -> Status {
    to.zero(length);
    agent::device_was_read(to, length);
    OK
}

known_as!(copy_as_told(to: Out<u8>, from: In<u8>, length: usize, direction: i32):
    cudaMemcpy cudaMemcpyAsync cudaMemcpy_ptds cudaMemcpyAsync_ptsz);
known_as!(copy(to: Out<u8>, from: In<u8>, length: usize):
    cuMemcpy cuMemcpyAsync cuMemcpyDtoH_v2 cuMemcpyDtoHAsync_v2);

#[unsafe(no_mangle)]
extern "C" fn cudaMemcpy2DAsync(to: usize) -> Status {
    device_at(to).map_or_else(|| unanswered::fail("cudaMemcpy2DAsync to the host"), |_| OK)
}

nothing_to_do! {
    cudaMemset cudaMemsetAsync cudaMemset_ptds cudaMemsetAsync_ptsz cudaMemset2DAsync
    cudaMemcpyPeer cudaMemcpyPeerAsync cudaMemcpyToSymbol cudaMemcpyToSymbolAsync
    cuMemcpyHtoD_v2 cuMemcpyHtoDAsync_v2 cuMemcpyDtoD_v2 cuMemcpyDtoDAsync_v2
    cuMemsetD8_v2 cuMemsetD8Async cuMemsetD32_v2 cuMemsetD32Async
    cuMemUnmap cuMemSetAccess
}

cannot_answer! {
    cuMemExportToShareableHandle cuMemImportFromShareableHandle
    cuMulticastAddDevice cuMulticastBindMem cuMulticastCreate
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressReserve(pointer: Out<usize>, length: usize) -> Status {
    let start = Device::current().and_then(|device| make_range(length, Kind::Reserved(device)));
    start.map_or(OUT_OF_MEMORY, |start| pointer.set(start))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAllocationGranularity(granularity: Out<usize>) -> Status {
    granularity.set(GRANULE)
}

/// `properties` begins with the kind, the kinds of handle, the kind of place and its number.
#[unsafe(no_mangle)]
extern "C" fn cuMemCreate(handle: Out<usize>, size: u64, properties: In<i32>) -> Status {
    let device = match *properties.items(4) {
        [.., 1, ordinal] if Device::at(ordinal).is_some() => Device::at(ordinal),
        // On the host, or on one of its NUMA nodes.
        [.., 2 | 3, _] => None,
        _ => return INVALID_VALUE,
    };
    if device.is_some_and(|device| device.take(size).is_none()) {
        return OUT_OF_MEMORY;
    }
    let piece = c::new_handle();
    lock(&PIECES).insert(piece, (device, size));
    handle.set(piece)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemMap(address: usize, _size: usize, _offset: usize, piece: usize) -> Status {
    let is_valid = range_at(address).is_some() && lock(&PIECES).contains_key(&piece);
    if is_valid { OK } else { INVALID_VALUE }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRelease(piece: usize) -> Status {
    let Some((device, size)) = lock(&PIECES).remove(&piece) else { return INVALID_VALUE };
    device.inspect(|device| device.give_back(size));
    OK
}
