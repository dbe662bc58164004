//! NCCL. It moves nothing: the agent passes the small values that are known between ranks.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_char;
use std::sync::Mutex;

use crate::c::{self, In, OK, Out, Status, lock};
use crate::card::{CARD, Device};

const CUDA_ERROR: Status = 1;
const INVALID_ARGUMENT: Status = 4;
const NO_COLOR: i32 = -1;

#[derive(Clone, Copy)]
struct Communicator {
    ranks: i32,
    rank: i32,
}

static COMMUNICATORS: Mutex<BTreeMap<usize, Communicator>> = Mutex::new(BTreeMap::new());

/// `ncclUniqueId`, which is passed by value.
#[derive(Clone, Copy)]
#[repr(C)]
struct Id([u8; 128]);

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: Out<Id>) -> Status {
    id.set(Id([1; 128]))
}

fn make(device: Option<Device>, ranks: i32, rank: i32) -> Option<usize> {
    // With no peer there are no buffers to it.
    device?.take_for_nccl(if ranks > 1 { CARD.communicator } else { CARD.communicator / 4 })?;
    let handle = c::new_handle();
    lock(&COMMUNICATORS).insert(handle, Communicator { ranks, rank });
    Some(handle)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankScalable(out: Out<usize>, ranks: i32, rank: i32) -> Status {
    make(Device::current(), ranks, rank).map_or(CUDA_ERROR, |handle| out.set(handle))
}

fn join(out: Out<usize>, ranks: i32, _id: Id, rank: i32) -> Status {
    ncclCommInitRankScalable(out, ranks, rank)
}

known_as!(join(out: Out<usize>, ranks: i32, id: Id, rank: i32):
    ncclCommInitRank ncclCommInitRankConfig);

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitAll(out: Out<usize>, ranks: i32, ordinals: In<i32>) -> Status {
    let ordinal = |rank: i32| ordinals.items(ranks).get(rank as usize).copied().unwrap_or(rank);
    let all: Option<Vec<_>> =
        (0..ranks).map(|rank| make(Device::at(ordinal(rank)), ranks, rank)).collect();
    all.map_or(CUDA_ERROR, |handles| out.set_all(&handles))
}

fn known(handle: usize, answer: impl FnOnce(Communicator) -> Status) -> Status {
    let found = lock(&COMMUNICATORS).get(&handle).copied();
    found.map_or(INVALID_ARGUMENT, answer)
}

/// Torch passes the new rank as the key, and never asks for the new size.
#[unsafe(no_mangle)]
extern "C" fn ncclCommSplit(parent: usize, color: i32, key: i32, out: Out<usize>) -> Status {
    match color {
        NO_COLOR => out.set(0),
        _ => known(parent, |parent| ncclCommInitRankScalable(out, parent.ranks, key)),
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCount(handle: usize, out: Out<i32>) -> Status {
    known(handle, |communicator| out.set(communicator.ranks))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommUserRank(handle: usize, out: Out<i32>) -> Status {
    known(handle, |communicator| out.set(communicator.rank))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(_handle: usize, error: Out<Status>) -> Status {
    error.set(OK)
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError() -> *const c_char {
    c"".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommRegister(_: usize, _: usize, _: usize, registration: Out<usize>) -> Status {
    registration.set(c::new_handle())
}

#[unsafe(no_mangle)]
extern "C" fn ncclRedOpCreatePreMulSum(operation: Out<i32>) -> Status {
    const FIRST_CUSTOM: i32 = 5;
    operation.set(FIRST_CUSTOM)
}

thread_local! {
    /// The `ncclRedOp_t` that this thread last asked for. Older torch does not show it to Python.
    pub static LAST_REDUCTION: Cell<i32> = const { Cell::new(-1) };
}

fn reduce(_from: usize, _to: usize, _count: usize, _data_type: i32, operation: i32) -> Status {
    LAST_REDUCTION.set(operation);
    OK
}

known_as!(reduce(from: usize, to: usize, count: usize, data_type: i32, operation: i32):
    ncclAllReduce ncclReduce ncclReduceScatter
    ncclAllReduceConfig ncclReduceConfig ncclReduceScatterConfig);

nothing_to_do! {
    ncclCommAbort ncclCommDestroy ncclCommFinalize ncclCommDeregister ncclRedOpDestroy
    ncclGroupStart ncclGroupEnd ncclSend ncclRecv ncclBcast
    ncclAllGather ncclAlltoAll ncclBroadcast ncclGather ncclScatter
    ncclAllGatherConfig ncclAlltoAllConfig ncclBroadcastConfig ncclGatherConfig
}
