//! cuFFT.

use crate::c::{self, In, Out, Status};
use crate::card::Device;
use crate::ledger::Library;

const ALLOC_FAILED: Status = 2;
/// Up to this length, a transform made of small factors is one kernel with no workspace.
const LONGEST_IN_ONE_PASS: u64 = 4096;
const LARGEST_SMALL_FACTOR: u64 = 127;

#[unsafe(no_mangle)]
extern "C" fn cufftCreate(plan: Out<i32>) -> Status {
    let loaded = Device::current().and_then(|device| device.load(Library::Fft));
    loaded.map_or(ALLOC_FAILED, |()| plan.set(c::new_handle() as i32))
}

nothing_to_do! { cufftDestroy cufftSetAutoAllocation cufftSetStream cufftSetWorkArea cufftXtExec }

fn has_only_small_factors(mut length: u64) -> bool {
    for factor in 2..=LARGEST_SMALL_FACTOR {
        while length > 1 && length.is_multiple_of(factor) {
            length /= factor;
        }
    }
    length <= 1
}

/// The workspace is an estimate, as a number of complex copies of the data.
#[unsafe(no_mangle)]
extern "C" fn cufftXtMakePlanMany(
    _plan: i32,
    rank: i32,
    lengths: In<u64>,
    _: usize,
    _: i64,
    _: i64,
    _: i32,
    _: usize,
    _: i64,
    _: i64,
    _: i32,
    batch: u64,
    workspace: Out<u64>,
    precision: i32,
) -> Status {
    const COMPLEX_DOUBLE: i32 = 5;
    let lengths = lengths.items(rank);
    let copies = match lengths {
        // Bluestein's algorithm pads to a power of two, at least twice as long.
        _ if !lengths.iter().copied().all(has_only_small_factors) => 4,
        [..=LONGEST_IN_ONE_PASS] => 0,
        _ => 1,
    };
    let element = if precision == COMPLEX_DOUBLE { 16 } else { 8 };
    workspace.set(copies * element * batch * lengths.iter().product::<u64>())
}
