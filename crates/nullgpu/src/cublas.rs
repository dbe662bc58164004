//! cuBLAS and cuBLASLt. Torch allocates their workspaces itself, so those are counted exactly.

use crate::c::{self, OK, Out, Status};
use crate::card::Device;
use crate::ledger::Library;

const ALLOC_FAILED: Status = 3;

fn create(handle: Out<usize>) -> Status {
    let loaded = Device::current().and_then(|device| device.load(Library::Blas));
    loaded.map_or(ALLOC_FAILED, |()| handle.set(c::new_handle()))
}

known_as!(create(handle: Out<usize>): cublasCreate_v2 cublasLtCreate);

/// Callers read a mode only to put it back later.
fn default_mode(_handle: usize, mode: Out<i32>) -> Status {
    mode.set(0)
}

known_as!(default_mode(handle: usize, mode: Out<i32>): cublasGetMathMode cublasGetPointerMode_v2);

nothing_to_do! {
    cublasDestroy_v2 cublasSetStream_v2 cublasSetWorkspace_v2 cublasSetMathMode
    cublasSetPointerMode_v2 cublasSetSmCountTarget
    cublasGemmEx cublasSgemmEx cublasGemmBatchedEx cublasGemmStridedBatchedEx
    cublasGemmGroupedBatchedEx cublasDotEx
    cublasHgemm cublasSgemm_v2 cublasDgemm_v2 cublasCgemm_v2 cublasZgemm_v2
    cublasSgemmBatched cublasDgemmBatched cublasCgemmBatched cublasZgemmBatched
    cublasHgemmStridedBatched cublasSgemmStridedBatched cublasDgemmStridedBatched
    cublasCgemmStridedBatched cublasZgemmStridedBatched
    cublasSgemv_v2 cublasDgemv_v2 cublasCgemv_v2 cublasZgemv_v2
    cublasSdot_v2 cublasDdot_v2 cublasCdotc_v2 cublasCdotu_v2 cublasZdotc_v2 cublasZdotu_v2
    cublasSaxpy_v2 cublasDaxpy_v2 cublasSscal_v2 cublasDscal_v2 cublasScopy_v2 cublasDcopy_v2
    cublasStrsm_v2 cublasDtrsm_v2 cublasCtrsm_v2 cublasZtrsm_v2
    cublasStrsmBatched cublasDtrsmBatched cublasCtrsmBatched cublasZtrsmBatched
    cublasSgetrfBatched cublasDgetrfBatched cublasCgetrfBatched cublasZgetrfBatched
}

/// These also report a bad argument through a pointer to the host.
#[expect(clippy::too_many_arguments)]
fn solve(
    _: usize,
    _: i32,
    _: i32,
    _: i32,
    _: usize,
    _: i32,
    _: usize,
    _: usize,
    _: i32,
    bad_argument: Out<i32>,
) -> Status {
    bad_argument.set(0)
}

known_as!(solve(handle: usize, transpose: i32, n: i32, count: i32, a: usize, lda: i32,
    pivots: usize, b: usize, ldb: i32, bad_argument: Out<i32>):
    cublasSgetrsBatched cublasDgetrsBatched cublasCgetrsBatched cublasZgetrsBatched);

gives_a_handle! {
    cublasLtMatmulDescCreate cublasLtMatmulPreferenceCreate cublasLtMatrixLayoutCreate
}

nothing_to_do! {
    cublasLtDestroy cublasLtMatmul cublasLtMatmulDescDestroy cublasLtMatmulDescSetAttribute
    cublasLtMatmulPreferenceDestroy cublasLtMatmulPreferenceSetAttribute
    cublasLtMatrixLayoutDestroy cublasLtMatrixLayoutSetAttribute
}

/// `cublasLtMatmulHeuristicResult_t`. All zeros is an algorithm that works and needs no workspace.
type Algorithm = [u64; 12];

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulAlgoGetHeuristic(
    _: usize,
    _: usize,
    _: usize,
    _: usize,
    _: usize,
    _: usize,
    _: usize,
    _most: i32,
    algorithms: Out<Algorithm>,
    count: Out<i32>,
) -> Status {
    algorithms.set(Algorithm::default());
    count.set(1);
    OK
}
