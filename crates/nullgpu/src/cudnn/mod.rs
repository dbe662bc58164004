//! cuDNN. Torch allocates what cuDNN asks for, so each answer here that is a size matters.
//!
//! The layout of RNN weights is exact. Workspaces and reserves are estimates, since the real ones
//! come from tables inside cuDNN.

mod graph;
mod rnn;

use std::ffi::c_char;

use crate::c::{self, In, OK, Out, Status};
use crate::card::{CARD, Device};
use crate::ledger::Library;

const BAD_PARAM: Status = 2000;
const ALLOC_FAILED: Status = 4004;

/// By `cudnnDataType_t`.
fn element_size(data_type: i32) -> u64 {
    match data_type {
        1 | 10 => 8,
        0 | 4 => 4,
        2 | 9 => 2,
        _ => 1,
    }
}

#[unsafe(no_mangle)]
extern "C" fn cudnnCreate(handle: Out<usize>) -> Status {
    let loaded = Device::current().and_then(|device| device.load(Library::Dnn));
    loaded.map_or(ALLOC_FAILED, |()| handle.set(c::new_handle()))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetStream(_handle: usize, stream: Out<usize>) -> Status {
    stream.set(0)
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetLastErrorString(text: Out<u8>, room: usize) {
    text.set_text("", room);
}

/// The real one would load the rest of cuDNN. Torch knows a full card by the last two words.
#[unsafe(no_mangle)]
extern "C" fn cudnnGetErrorString(status: Status) -> *const c_char {
    match status {
        OK => c"CUDNN_STATUS_SUCCESS",
        BAD_PARAM => c"CUDNN_STATUS_BAD_PARAM",
        ALLOC_FAILED => c"CUDNN_STATUS_ALLOC_FAILED",
        _ => c"CUDNN_STATUS_NOT_SUPPORTED",
    }
    .as_ptr()
}

fn create<T: Default>(out: Out<Box<T>>) -> Status {
    out.set(Box::default())
}

fn destroy<T>(_descriptor: Option<Box<T>>) -> Status {
    OK
}

#[derive(Default)]
struct Tensor {
    data_type: i32,
    sizes: Vec<i32>,
    strides: Vec<i32>,
}

impl Tensor {
    fn packed(data_type: i32, sizes: Vec<i32>) -> Self {
        let strides = (1..=sizes.len()).map(|rest| sizes[rest..].iter().product()).collect();
        Self { data_type, sizes, strides }
    }

    fn bytes(&self) -> u64 {
        self.sizes.iter().map(|&size| size as u64).product::<u64>() * element_size(self.data_type)
    }
}

known_as!(create(out: Out<Box<Tensor>>): cudnnCreateTensorDescriptor);
known_as!(destroy(tensor: Option<Box<Tensor>>): cudnnDestroyTensorDescriptor);

#[unsafe(no_mangle)]
extern "C" fn cudnnSetTensorNdDescriptor(
    tensor: &mut Tensor,
    data_type: i32,
    rank: i32,
    sizes: In<i32>,
    strides: In<i32>,
) -> Status {
    *tensor =
        Tensor { data_type, sizes: sizes.items(rank).into(), strides: strides.items(rank).into() };
    OK
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetTensorNdDescriptor(
    tensor: &Tensor,
    room: i32,
    data_type: Out<i32>,
    rank: Out<i32>,
    sizes: Out<i32>,
    strides: Out<i32>,
) -> Status {
    let shown = tensor.sizes.len().min(room as usize);
    data_type.set(tensor.data_type);
    rank.set(tensor.sizes.len() as i32);
    sizes.set_all(&tensor.sizes[..shown]);
    strides.set_all(&tensor.strides[..shown])
}

gives_a_handle! {
    cudnnCreateActivationDescriptor cudnnCreateConvolutionDescriptor cudnnCreateCTCLossDescriptor
    cudnnCreateDropoutDescriptor cudnnCreateFilterDescriptor cudnnCreateSpatialTransformerDescriptor
}

nothing_to_do! {
    cudnnDestroy cudnnSetStream
    cudnnSetActivationDescriptor cudnnDestroyActivationDescriptor
    cudnnSetConvolutionNdDescriptor cudnnSetConvolutionGroupCount cudnnSetConvolutionMathType
    cudnnDestroyConvolutionDescriptor cudnnSetFilterNdDescriptor cudnnDestroyFilterDescriptor
    cudnnSetDropoutDescriptor cudnnRestoreDropoutDescriptor cudnnDestroyDropoutDescriptor
    cudnnSetCTCLossDescriptorEx cudnnSetCTCLossDescriptor_v9 cudnnDestroyCTCLossDescriptor
    cudnnCTCLoss cudnnCTCLoss_v8
    cudnnSetSpatialTransformerNdDescriptor cudnnDestroySpatialTransformerDescriptor
    cudnnSpatialTfGridGeneratorForward cudnnSpatialTfGridGeneratorBackward
    cudnnSpatialTfSamplerForward cudnnSpatialTfSamplerBackward
    cudnnBatchNormalizationForwardInference cudnnBatchNormalizationForwardTrainingEx
    cudnnBatchNormalizationBackwardEx
}

/// One generator's state for each thread that the card runs.
#[unsafe(no_mangle)]
extern "C" fn cudnnDropoutGetStatesSize(_handle: usize, size: Out<u64>) -> Status {
    size.set(CARD.multiprocessors as u64 * 768 * 48)
}

// Batch norm needs a reserve only when it is fused with an activation, which torch never asks for.
// Its workspace is a few sums for each channel.

#[unsafe(no_mangle)]
extern "C" fn cudnnGetBatchNormalizationTrainingExReserveSpaceSize(
    _: usize,
    _: i32,
    _: i32,
    _: usize,
    _: usize,
    size: Out<u64>,
) -> Status {
    size.set(0)
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
    _: usize,
    _: i32,
    _: i32,
    _: usize,
    _: usize,
    _: usize,
    scales: &Tensor,
    _: usize,
    size: Out<u64>,
) -> Status {
    size.set(scales.bytes() * 4)
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetBatchNormalizationBackwardExWorkspaceSize(
    _: usize,
    _: i32,
    _: i32,
    _: usize,
    _: usize,
    _: usize,
    _: usize,
    _: usize,
    scales: &Tensor,
    _: usize,
    size: Out<u64>,
) -> Status {
    size.set(scales.bytes() * 4)
}

/// cuDNN's CTC takes no label longer than this.
const LONGEST_LABEL: i32 = 256;

/// The softmax, and the forward and backward sums over each frame and each state of the label.
fn ctc_workspace(probabilities: &Tensor, longest_label: i32) -> u64 {
    let frames: u64 = probabilities.sizes.iter().take(2).map(|&size| size as u64).product();
    probabilities.bytes() + 2 * frames * (2 * longest_label as u64 + 1) * 4
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetCTCLossWorkspaceSize(
    _handle: usize,
    probabilities: &Tensor,
    _: usize,
    _: usize,
    label_lengths: In<i32>,
    _: usize,
    _: i32,
    _: usize,
    size: Out<u64>,
) -> Status {
    let Some(&batch) = probabilities.sizes.get(1) else { return BAD_PARAM };
    let longest = label_lengths.items(batch).iter().copied().max();
    size.set(ctc_workspace(probabilities, longest.unwrap_or(LONGEST_LABEL)))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetCTCLossWorkspaceSize_v8(
    _: usize,
    _: i32,
    _: usize,
    probabilities: &Tensor,
    _: usize,
    size: Out<u64>,
) -> Status {
    size.set(ctc_workspace(probabilities, LONGEST_LABEL))
}
