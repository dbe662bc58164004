//! RNNs, LSTMs and GRUs.

use super::{BAD_PARAM, Tensor, create, destroy, element_size};
use crate::c::{OK, Out, Status};

const LSTM: i32 = 2;
const GRU: i32 = 3;
const TRAINING: i32 = 1;

#[derive(Default)]
struct Rnn {
    data_type: i32,
    gates: u64,
    has_biases: bool,
    directions: u64,
    input: u64,
    hidden: u64,
    /// The same as `hidden` when there is no projection.
    output: u64,
    layers: u64,
}

impl Rnn {
    /// The rows and columns of each matrix in one direction of one layer: the gates' for the
    /// input, the gates' for the state, and the projection.
    fn matrices(&self, pseudo_layer: u64) -> Vec<(u64, u64)> {
        let is_first = pseudo_layer < self.directions;
        let input = if is_first { self.input } else { self.output * self.directions };
        let gates = |columns| (0..self.gates).map(move |_| (self.hidden, columns));
        let projection = (self.output != self.hidden).then_some((self.output, self.hidden));
        gates(input).chain(gates(self.output)).chain(projection).collect()
    }

    fn pseudo_layers(&self) -> u64 {
        self.layers * self.directions
    }

    /// Where a matrix starts, in elements. All matrices come first, and then all biases.
    fn matrix_at(&self, pseudo_layer: u64, index: usize) -> u64 {
        let earlier = (0..pseudo_layer).flat_map(|layer| self.matrices(layer));
        let before = earlier.chain(self.matrices(pseudo_layer).into_iter().take(index));
        before.map(|(rows, columns)| rows * columns).sum()
    }

    fn bias_at(&self, pseudo_layer: u64, index: u64) -> u64 {
        let before = u64::from(self.has_biases) * (pseudo_layer * 2 * self.gates + index);
        self.matrix_at(self.pseudo_layers(), 0) + before * self.hidden
    }
}

#[derive(Default)]
struct Sequences {
    longest: u64,
    batch: u64,
}

known_as!(create(out: Out<Box<Rnn>>): cudnnCreateRNNDescriptor);
known_as!(destroy(rnn: Option<Box<Rnn>>): cudnnDestroyRNNDescriptor);
known_as!(create(out: Out<Box<Sequences>>): cudnnCreateRNNDataDescriptor);
known_as!(destroy(data: Option<Box<Sequences>>): cudnnDestroyRNNDataDescriptor);
nothing_to_do! { cudnnRNNForward cudnnRNNBackwardData_v8 cudnnRNNBackwardWeights_v8 }

#[unsafe(no_mangle)]
extern "C" fn cudnnSetRNNDescriptor_v8(
    rnn: &mut Rnn,
    _algorithm: i32,
    cell: i32,
    biases: i32,
    is_bidirectional: i32,
    _input_mode: i32,
    data_type: i32,
    _precision: i32,
    _math: i32,
    input: u32,
    hidden: u32,
    projection: u32,
    layers: u32,
) -> Status {
    *rnn = Rnn {
        data_type,
        gates: match cell {
            LSTM => 4,
            GRU => 3,
            _ => 1,
        },
        has_biases: biases != 0,
        directions: 1 + u64::from(is_bidirectional != 0),
        input: input.into(),
        hidden: hidden.into(),
        output: if projection == 0 { hidden } else { projection }.into(),
        layers: layers.into(),
    };
    OK
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSetRNNDataDescriptor(
    data: &mut Sequences,
    _data_type: i32,
    _layout: i32,
    longest: u32,
    batch: u32,
) -> Status {
    *data = Sequences { longest: longest.into(), batch: batch.into() };
    OK
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetRNNWeightSpaceSize(_handle: usize, rnn: &Rnn, size: Out<u64>) -> Status {
    size.set(rnn.bias_at(rnn.pseudo_layers(), 0) * element_size(rnn.data_type))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetRNNWeightParams(
    _handle: usize,
    rnn: &Rnn,
    pseudo_layer: u32,
    _size: usize,
    weights: u64,
    index: u32,
    matrix: Option<&mut Tensor>,
    matrix_address: Out<u64>,
    bias: Option<&mut Tensor>,
    bias_address: Out<u64>,
) -> Status {
    let layer = pseudo_layer.into();
    let Some(&(rows, columns)) = rnn.matrices(layer).get(index as usize) else { return BAD_PARAM };
    let address = |element: u64| weights + element * element_size(rnn.data_type);
    let has_bias = rnn.has_biases && u64::from(index) < 2 * rnn.gates;
    if let Some(matrix) = matrix {
        *matrix = Tensor::packed(rnn.data_type, vec![1, rows as i32, columns as i32]);
    }
    if let Some(bias) = bias {
        let sizes = if has_bias { vec![1, rows as i32, 1] } else { Vec::new() };
        *bias = Tensor::packed(rnn.data_type, sizes);
    }
    matrix_address.set(address(rnn.matrix_at(layer, index as usize)));
    bias_address.set(if has_bias { address(rnn.bias_at(layer, index.into())) } else { 0 })
}

/// The reserve keeps each frame's gates, cell and output for the backward pass, in every layer.
/// The workspace holds the gates of two layers, and a copy of the weights.
#[unsafe(no_mangle)]
extern "C" fn cudnnGetRNNTempSpaceSizes(
    _handle: usize,
    rnn: &Rnn,
    mode: i32,
    data: &Sequences,
    workspace: Out<u64>,
    reserve: Out<u64>,
) -> Status {
    let element = element_size(rnn.data_type);
    let states = data.longest * data.batch * rnn.hidden * rnn.directions * element;
    let weights = rnn.bias_at(rnn.pseudo_layers(), 0) * element;
    workspace.set(states * (rnn.gates + 1) * rnn.layers.min(2) + weights);
    reserve.set(if mode == TRAINING { states * (rnn.gates + 2) * rnn.layers } else { 0 })
}
