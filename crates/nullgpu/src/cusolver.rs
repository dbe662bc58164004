//! cuSOLVER's LU, Cholesky and QR, which inverses and orthogonal weights need. Each workspace is
//! taken to be one more copy of the matrix. SVD and eigenvalues take several, and are not answered.

use crate::c::{self, Out, Status};
use crate::card::Device;
use crate::ledger::Library;

const ALLOC_FAILED: Status = 2;

#[unsafe(no_mangle)]
extern "C" fn cusolverDnCreate(handle: Out<usize>) -> Status {
    let loaded = Device::current().and_then(|device| device.load(Library::Solver));
    loaded.map_or(ALLOC_FAILED, |()| handle.set(c::new_handle()))
}

gives_a_handle! { cusolverDnCreateParams }

nothing_to_do! {
    cusolverDnDestroy cusolverDnDestroyParams cusolverDnSetStream
    cusolverDnSgetrf cusolverDnDgetrf cusolverDnSgetrs cusolverDnDgetrs
    cusolverDnXpotrf cusolverDnXpotrs cusolverDnSpotrfBatched cusolverDnDpotrfBatched
    cusolverDnSpotrsBatched cusolverDnDpotrsBatched
    cusolverDnXgeqrf cusolverDnSorgqr cusolverDnDorgqr
}

fn lu_elements(_: usize, rows: i32, columns: i32, _: usize, _: i32, out: Out<i32>) -> Status {
    out.set(rows.saturating_mul(columns))
}

known_as!(lu_elements(handle: usize, rows: i32, columns: i32, matrix: usize, lda: i32, out: Out<i32>):
    cusolverDnSgetrf_bufferSize cusolverDnDgetrf_bufferSize);

#[expect(clippy::too_many_arguments)]
fn q_elements(
    _: usize,
    rows: i32,
    columns: i32,
    _: i32,
    _: usize,
    _: i32,
    _: usize,
    out: Out<i32>,
) -> Status {
    out.set(rows.saturating_mul(columns))
}

known_as!(q_elements(handle: usize, rows: i32, columns: i32, k: i32, matrix: usize, lda: i32,
    tau: usize, out: Out<i32>): cusolverDnSorgqr_bufferSize cusolverDnDorgqr_bufferSize);

/// By `cudaDataType`.
fn element_size(data_type: i32) -> u64 {
    match data_type {
        0 => 4,
        5 => 16,
        _ => 8,
    }
}

#[unsafe(no_mangle)]
extern "C" fn cusolverDnXpotrf_bufferSize(
    _: usize,
    _: usize,
    _: i32,
    side: u64,
    data_type: i32,
    _: usize,
    _: i64,
    _: i32,
    on_device: Out<u64>,
    on_host: Out<u64>,
) -> Status {
    on_host.set(0);
    on_device.set(side * side * element_size(data_type))
}

#[unsafe(no_mangle)]
extern "C" fn cusolverDnXgeqrf_bufferSize(
    _: usize,
    _: usize,
    rows: u64,
    columns: u64,
    data_type: i32,
    _: usize,
    _: i64,
    _: i32,
    _: usize,
    _: i32,
    on_device: Out<u64>,
    on_host: Out<u64>,
) -> Status {
    on_host.set(0);
    on_device.set(rows * columns * element_size(data_type))
}
