//! What a card says about itself. Libraries size their launches and some buffers by these.

use crate::c::{Library, Out, Status};
use crate::card::{CARD, Device};
use crate::runtime::{INVALID_DEVICE, failed};
use crate::unanswered;

const KIB: i32 = 1024;
/// The attributes up to this one are known. Those not named below are features that it lacks.
const LAST_ATTRIBUTE: i32 = 160;

/// Threads, blocks and KiB of shared memory on one multiprocessor, and KiB reserved in a block.
fn multiprocessor() -> (i32, i32, i32, i32) {
    match (CARD.major, CARD.minor) {
        (..=6, 0) => (2048, 32, 64, 0),
        (..=6, _) | (7, 0) => (2048, 32, 96, 0),
        (7, _) => (1024, 16, 64, 0),
        (8, 0) => (2048, 32, 164, 1),
        (8, 6) => (1536, 16, 100, 1),
        (9 | 10, _) => (2048, 32, 228, 1),
        _ => (1536, 24, 100, 1),
    }
}

/// By its number in `cudaDeviceAttr`, which `CUdevice_attribute` shares.
fn attribute(device: Device, number: i32) -> i32 {
    let (threads, blocks, shared, reserved) = multiprocessor();
    match number {
        1..=3 => 1024,           // threads in a block: in all, in x and in y
        4 => 64,                 // in z
        5 | 11 => i32::MAX,      // blocks in x, and pitch
        6 | 7 => 65_535,         // blocks in y and z
        8 => 48 * KIB,           // shared memory in a block
        9 | 12 | 82 => 64 * KIB, // constant memory, and registers
        10 | 51 => 32,           // warp size, and texture pitch alignment
        13 | 36 => 1_500_000,    // clock rates in kHz
        14 | 30 => 512,          // texture and surface alignment
        16 => CARD.multiprocessors,
        33 => device.0 as i32, // PCI bus
        37 => 384,             // memory bus width
        38 => 6 * KIB * KIB,   // L2 cache
        39 => threads,
        40 => 2, // copy engines
        75 => CARD.major,
        76 => CARD.minor,
        81 => shared * KIB,
        97 if CARD.major < 7 => 48 * KIB,
        97 => (shared - reserved) * KIB, // shared memory in a block that asks for more
        106 => blocks,
        111 => reserved * KIB,
        120 => (CARD.major >= 9).into(), // clusters
        // Overlap, mapped host memory, concurrent kernels, unified addresses, stream priorities,
        // both L1 caches, preemption, host pointers, cooperative launch, pinning, virtual memory.
        15 | 19 | 31 | 41 | 78..=80 | 90 | 91 | 95 | 99 | 102 | 103 => 1,
        _ => 0,
    }
}

fn get_attribute(value: Out<i32>, number: i32, ordinal: i32) -> Status {
    match Device::at(ordinal) {
        Some(_) if number > LAST_ATTRIBUTE => {
            unanswered::fail(&format!("cudaDeviceGetAttribute({number})"))
        }
        Some(device) => value.set(attribute(device, number)),
        None => failed(INVALID_DEVICE),
    }
}

known_as!(get_attribute(value: Out<i32>, number: i32, ordinal: i32):
    cudaDeviceGetAttribute cuDeviceGetAttribute);

#[derive(Clone, Copy)]
enum Field {
    /// An `int` and a `size_t`, each holding the attribute of that number.
    Int(i32),
    Size(i32),
    /// An `int` that CUDA 13 dropped.
    Old(i32),
    /// This many `int`s that stay zero.
    Zeros(usize),
}

use Field::{Int, Old, Size, Zeros};

/// `cudaDeviceProp`, from after `totalGlobalMem` up to `clusterLaunch`.
#[rustfmt::skip]
const FIELDS: &[Field] = &[
    Size(8), Int(12), Int(10), Size(11), Int(1), Int(2), Int(3), Int(4), Int(5), Int(6), Int(7),
    Old(13), Size(9), Int(75), Int(76), Size(14), Size(51), Old(15), Int(16), Old(17), Int(18),
    Int(19), Old(20),
    // The limits of textures and surfaces.
    Zeros(2), Old(69), Zeros(37),
    Size(30), Int(31), Int(32), Int(33), Int(34), Int(50), Int(35), Int(40), Int(41), Old(36),
    Int(37), Int(38), Int(108), Int(39), Int(78), Int(79), Int(80), Size(81), Int(82), Int(83),
    Int(84), Int(85), Int(86), Old(87), Int(88), Int(89), Int(90), Int(91), Int(95), Old(96),
    Size(97), Int(100), Int(101), Int(106), Int(109), Size(111), Int(99), Zeros(10), Int(120),
];
const SIZE_IN_12: usize = 1032;
const SIZE_IN_13: usize = 1008;

fn properties(out: Out<u8>, ordinal: i32, is_13: bool) -> Status {
    let Some(device) = Device::at(ordinal) else { return failed(INVALID_DEVICE) };
    let mut bytes: Vec<u8> = CARD.name.bytes().take(255).collect();
    bytes.resize(256, 0);
    bytes.extend(device.uuid());
    // The LUID, which only Windows has.
    bytes.extend([0; 16]);
    bytes.extend(CARD.memory.to_ne_bytes());
    for &field in FIELDS {
        match field {
            Old(_) if is_13 => {}
            Int(number) | Old(number) => bytes.extend(attribute(device, number).to_ne_bytes()),
            Size(number) => {
                bytes.resize(bytes.len().next_multiple_of(8), 0);
                bytes.extend((attribute(device, number) as u64).to_ne_bytes());
            }
            Zeros(count) => bytes.resize(bytes.len() + 4 * count, 0),
        }
    }
    bytes.resize(if is_13 { SIZE_IN_13 } else { SIZE_IN_12 }, 0);
    out.set_all(&bytes)
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetDeviceProperties_v2(out: Out<u8>, ordinal: i32) -> Status {
    properties(out, ordinal, false)
}

/// CUDA 13 took this name back from CUDA 11, with another layout.
#[unsafe(no_mangle)]
extern "C" fn cudaGetDeviceProperties(out: Out<u8>, ordinal: i32) -> Status {
    match Library::loaded(c"libcudart.so.13") {
        Some(_) => properties(out, ordinal, true),
        None => unanswered::fail("cudaGetDeviceProperties from a CUDA other than 12 or 13"),
    }
}
