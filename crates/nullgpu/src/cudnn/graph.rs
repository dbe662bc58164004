//! The graph API, which torch uses for convolutions and attention.
//!
//! A descriptor is a table of attributes. The caller builds a graph from them, asks for engines
//! that can run it, and asks each engine's plan for its workspace.

use std::collections::BTreeMap;

use super::{BAD_PARAM, destroy, element_size};
use crate::c::{In, OK, Out, Status};
use crate::card::CARD;
use crate::unanswered;

// `cudnnBackendAttributeName_t`.
const HEURISTICS_GRAPH: i32 = 201;
const HEURISTICS_RESULTS: i32 = 202;
const CONFIG_ENGINE: i32 = 300;
const CONFIG_KNOBS: i32 = 302;
const CONFIG_WORKSPACE: i32 = 303;
const CONFIG_SHARED_MEMORY: i32 = 304;
const PLAN_CONFIG: i32 = 401;
const PLAN_WORKSPACE: i32 = 402;
const PLAN_JSON: i32 = 405;
/// The input, weights and output of a convolution: forward, and for each of its two gradients.
const CONVOLVED: [[i32; 3]; 3] = [[704, 703, 705], [710, 709, 711], [716, 715, 717]];
const GRAPH_OPERATIONS: i32 = 801;
const GRAPH_ENGINE_COUNT: i32 = 802;
const TENSOR_DATA_TYPE: i32 = 901;
const TENSOR_SIZES: i32 = 902;
const TENSOR_STRIDES: i32 = 903;
const TENSOR_IS_VIRTUAL: i32 = 907;
const ENGINE_GRAPH: i32 = 1300;
const ENGINE_INDEX: i32 = 1301;
const ENGINE_KNOBS: i32 = 1302;
const ENGINE_NUMERICAL_NOTES: i32 = 1303;
const ENGINE_BEHAVIOR_NOTES: i32 = 1305;

// `cudnnBackendAttributeType_t`.
const DESCRIPTOR: i32 = 15;

fn width(attribute_type: i32) -> usize {
    match attribute_type {
        2 | 24 => 1,        // bool and char
        0 | 3 | 5 | 6 => 8, // a handle, int64, double and a pointer
        26 => 16,           // a fraction
        _ => 4,             // float, int32 and every enum
    }
}

/// The first engine is the fast one. As in cuDNN, there is a slow one with no workspace for torch
/// to fall back on when the card is nearly full.
const ENGINES: i64 = 2;

#[derive(Clone)]
enum Value {
    Plain(Vec<u8>),
    /// Copies, since the caller may destroy its own.
    Descriptors(Vec<Descriptor>),
}

#[derive(Clone, Default)]
struct Descriptor(BTreeMap<i32, std::sync::Arc<Value>>);

impl Descriptor {
    fn with(mut self, name: i32, value: Value) -> Self {
        self.0.insert(name, value.into());
        self
    }

    fn children(&self, name: i32) -> &[Self] {
        match self.0.get(&name).map(AsRef::as_ref) {
            Some(Value::Descriptors(children)) => children,
            _ => &[],
        }
    }

    fn child(&self, name: i32) -> Option<&Self> {
        self.children(name).first()
    }

    fn bytes(&self, name: i32) -> &[u8] {
        match self.0.get(&name).map(AsRef::as_ref) {
            Some(Value::Plain(bytes)) => bytes,
            _ => &[],
        }
    }

    fn numbers(&self, name: i32) -> Vec<u64> {
        self.bytes(name).as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect()
    }

    fn element_size(&self) -> u64 {
        self.bytes(TENSOR_DATA_TYPE)
            .try_into()
            .map_or(0, |bytes| element_size(i32::from_ne_bytes(bytes)))
    }

    fn elements(&self) -> u64 {
        self.numbers(TENSOR_SIZES).iter().product()
    }

    fn engine_configs(&self) -> Option<Vec<Self>> {
        let graph = self.0.get(&HEURISTICS_GRAPH)?.as_ref();
        let engine = |index: i64| {
            Self::default().with(ENGINE_GRAPH, graph.clone()).with(ENGINE_INDEX, number(index))
        };
        let config =
            |index| Self::default().with(CONFIG_ENGINE, Value::Descriptors(vec![engine(index)]));
        Some((0..ENGINES).map(config).collect())
    }

    /// The workspace of an engine's configuration.
    fn workspace(&self) -> Option<u64> {
        let engine = self.child(CONFIG_ENGINE)?;
        let operations = engine.child(ENGINE_GRAPH)?.children(GRAPH_OPERATIONS);
        let convolution = operations.iter().find_map(|operation| {
            CONVOLVED.iter().find_map(|names| {
                let [input, weights, output] = names.map(|name| operation.child(name));
                Some([input?, weights?, output?])
            })
        });
        Some(match convolution {
            Some(tensors) if engine.numbers(ENGINE_INDEX) == [0] => convolution_workspace(tensors),
            Some(_) => 0,
            None => attention_workspace(operations),
        })
    }

    fn get(&self, name: i32) -> Option<Value> {
        let workspace = |config: &Self| Some(number(config.workspace()? as i64));
        match name {
            _ if self.0.contains_key(&name) => Some(self.0[&name].as_ref().clone()),
            HEURISTICS_RESULTS => self.engine_configs().map(Value::Descriptors),
            GRAPH_ENGINE_COUNT => Some(number(ENGINES)),
            CONFIG_WORKSPACE => workspace(self),
            PLAN_WORKSPACE => workspace(self.child(PLAN_CONFIG)?),
            CONFIG_SHARED_MEMORY => Some(Value::Plain(0i32.to_ne_bytes().into())),
            PLAN_JSON => Some(Value::Plain(b"{}\0".into())),
            CONFIG_KNOBS | ENGINE_KNOBS | ENGINE_NUMERICAL_NOTES | ENGINE_BEHAVIOR_NOTES => {
                Some(Value::Plain(Vec::new()))
            }
            _ => None,
        }
    }
}

fn number(value: i64) -> Value {
    Value::Plain(value.to_ne_bytes().into())
}

/// Tensor cores want channels last. For other layouts cuDNN transposes all three tensors into the
/// workspace, unless the convolution is pointwise or depthwise.
fn convolution_workspace([input, weights, output]: [&Descriptor; 3]) -> u64 {
    let size = |tensor: &Descriptor| tensor.elements() * tensor.element_size();
    let has_tensor_cores = match input.element_size() {
        2 => CARD.major >= 7,
        4 => CARD.major >= 8,
        _ => false,
    };
    let is_channels_last = input.numbers(TENSOR_STRIDES).get(1) == Some(&1);
    let is_simple = match &weights.numbers(TENSOR_SIZES)[..] {
        [_, channels, window @ ..] => *channels == 1 || window.iter().all(|&size| size == 1),
        _ => true,
    };
    match has_tensor_cores && !is_channels_last && !is_simple {
        true => size(input) + size(weights) + size(output),
        false => size(weights),
    }
}

/// The forward pass needs none. The backward pass, which has more real tensors of the queries'
/// shape, sums their gradient in float32.
fn attention_workspace(operations: &[Descriptor]) -> u64 {
    const TENSOR_ID: i32 = 906;
    /// Queries, keys, values, the output and a bias.
    const MOST_IN_FORWARD: usize = 5;
    let tensors = operations
        .iter()
        .flat_map(|operation| operation.0.keys().flat_map(|&name| operation.children(name)));
    let real: BTreeMap<_, _> = tensors
        .filter(|tensor| tensor.element_size() == 2 && tensor.bytes(TENSOR_IS_VIRTUAL) != [1])
        .map(|tensor| (tensor.numbers(TENSOR_ID), tensor.elements()))
        .collect();
    let mut sizes: Vec<_> = real.into_values().collect();
    sizes.sort_unstable();
    // A bias and its gradient may be larger than the queries.
    match sizes.len() > MOST_IN_FORWARD {
        true => sizes[sizes.len() - 3] * 4,
        false => 0,
    }
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendCreateDescriptor(_kind: i32, out: Out<Box<Descriptor>>) -> Status {
    out.set(Box::default())
}

known_as!(destroy(descriptor: Option<Box<Descriptor>>): cudnnBackendDestroyDescriptor);
nothing_to_do! { cudnnBackendFinalize cudnnBackendExecute }

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendSetAttribute(
    descriptor: Option<&mut Descriptor>,
    name: i32,
    attribute_type: i32,
    count: usize,
    items: In<u8>,
) -> Status {
    let Some(descriptor) = descriptor else { return BAD_PARAM };
    let value = match attribute_type {
        DESCRIPTOR => Value::Descriptors(given(items, count).map(|child| child.clone()).collect()),
        _ => Value::Plain(items.items(count * width(attribute_type)).into()),
    };
    descriptor.0.insert(name, value.into());
    OK
}

/// The caller's array of descriptors.
fn given<'call>(items: In<u8>, count: usize) -> impl Iterator<Item = &'call mut Descriptor> {
    let addresses = items.items(count * size_of::<usize>()).as_chunks().0.iter();
    // SAFETY: each is null or came from `cudnnBackendCreateDescriptor`, and is used one at a time.
    addresses.filter_map(|&at| unsafe { (usize::from_ne_bytes(at) as *mut Descriptor).as_mut() })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendGetAttribute(
    descriptor: Option<&Descriptor>,
    name: i32,
    attribute_type: i32,
    room: usize,
    count: Out<usize>,
    items: Out<u8>,
) -> Status {
    let Some(descriptor) = descriptor else { return BAD_PARAM };
    // With no room, the caller is asking how many there are.
    let shown = |all: usize| if room == 0 { all } else { all.min(room) };
    match descriptor.get(name) {
        Some(Value::Plain(bytes)) => {
            let width = width(attribute_type);
            items.set_all(&bytes[..bytes.len().min(room * width)]);
            count.set(shown(bytes.len() / width))
        }
        Some(Value::Descriptors(children)) => {
            count.set(shown(children.len()));
            given(items.as_input(), room).zip(children).for_each(|(out, child)| *out = child);
            OK
        }
        None => unanswered::fail(&format!("cudnnBackendGetAttribute({name})")),
    }
}
