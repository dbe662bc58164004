//! Kernel launches. nvcc writes the calls that begin with underscores.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::c::{OK, Out, Status, lock};
use crate::card::CARD;
use crate::{agent, imports};

thread_local! {
    /// What `<<<...>>>` hands to a kernel's stub.
    static LAUNCHES: RefCell<Vec<(Dim3, Dim3, usize, usize)>> = const { RefCell::new(Vec::new()) };
}

/// What nvcc bundles for one source file: its code for each architecture.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Bundle(usize);

impl Bundle {
    fn architectures(self) -> Option<Vec<i32>> {
        const MAGIC: u32 = 0xba55_ed50;
        // SAFETY: nvcc's wrapper is two integers and a pointer to the bundle. That has a header
        // with its own size and the size of its entries, and so has each entry.
        unsafe {
            let word = |at: usize| (at as *const u32).read_unaligned();
            let long = |at: usize| (at as *const usize).read_unaligned();
            let start =
                Some(long(self.0 + 8)).filter(|&start| start != 0 && word(start) == MAGIC)?;
            let mut at = start + (word(start + 4) >> 16) as usize;
            let (end, mut found) = (at + long(start + 8), Vec::new());
            while at + 32 <= end && word(at + 4) > 0 {
                found.push(word(at + 28) as i32);
                at += word(at + 4) as usize + long(at + 8);
            }
            Some(found)
        }
    }
}

/// Each kernel's stub on the host, with its bundle. Torch has tens of thousands, and few are asked for.
static KERNELS: Mutex<Vec<(usize, Bundle)>> = Mutex::new(Vec::new());

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinary(bundle: Bundle) -> Bundle {
    imports::guard_new_libraries();
    bundle
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFunction(bundle: Bundle, function: usize) {
    lock(&KERNELS).push((function, bundle));
}

nothing_to_do! {
    __cudaRegisterFatBinaryEnd __cudaUnregisterFatBinary __cudaRegisterVar __cudaInitModule
    cudaFuncSetAttribute cudaFuncSetCacheConfig cudaKernelSetAttributeForDevice
}

fn cards_architecture() -> i32 {
    CARD.major * 10 + CARD.minor
}

/// The build that the card would run, or the oldest if it could run none. CUB refuses any other.
fn architecture_of(function: usize) -> i32 {
    static FOUND: Mutex<BTreeMap<usize, i32>> = Mutex::new(BTreeMap::new());
    *lock(&FOUND).entry(function).or_insert_with(|| {
        let bundle =
            lock(&KERNELS).iter().find(|kernel| kernel.0 == function).map(|kernel| kernel.1);
        let built = bundle.and_then(Bundle::architectures).unwrap_or_default();
        let runs = built.iter().filter(|&&built| built <= cards_architecture());
        runs.max().or(built.iter().min()).copied().unwrap_or_else(cards_architecture)
    })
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
pub fn attribute(kernel: usize, number: i32) -> i32 {
    match number {
        0 => 1024,                        // threads in a block
        4 => 32,                          // registers
        5 | 6 => architecture_of(kernel), // the architecture that it was built for
        8 => 48 << 10,                    // dynamic shared memory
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
extern "C" fn cudaFuncGetAttributes(out: Out<KernelAttributes>, kernel: usize) -> Status {
    let figures = [0, 4, 5, 6, 7, 8, 9].map(|number| attribute(kernel, number));
    out.set(KernelAttributes { static_sizes: [0; 3], figures })
}

fn occupancy(blocks: Out<i32>, _kernel: usize, threads: i32) -> Status {
    blocks.set((1024 / threads.max(1)).clamp(1, 16))
}

known_as!(occupancy(blocks: Out<i32>, kernel: usize, threads: i32):
    cudaOccupancyMaxActiveBlocksPerMultiprocessor
    cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags
    cuOccupancyMaxActiveBlocksPerMultiprocessor);
