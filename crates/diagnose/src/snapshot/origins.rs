//! Reduces each recorded stack to the kind of memory that it allocates, and its line.

use std::collections::HashMap;

use crate::pickle::Value;
use crate::stack::{self, Frame};
use crate::{Location, Phase};

/// The origin of a block with no Python stack.
pub(super) const NO_STACK: usize = 0;
/// Deeper than Python's recursion limit, with the C++ frames in between.
const DEEPEST: usize = 4096;
const LONGEST_NAME: usize = 4096;

#[derive(Debug)]
pub(super) struct Origin {
    /// As in `Allocation`, going by the stack alone.
    pub kind: &'static str,
    pub phase: Option<Phase>,
    /// The innermost line outside torch.
    pub location: Option<Location>,
}

/// What one Python frame says.
struct Seen {
    frame: Frame,
    is_outside_torch: bool,
    phase: Option<Phase>,
    kind: Option<&'static str>,
    /// It gives that kind only if no frame outside torch is within it.
    is_wrapper: bool,
}

/// A frame's place among those seen, by its value. C++ frames have none.
#[derive(Clone, Copy)]
enum Known {
    Not,
    Native,
    At(u32),
}

pub(super) struct Origins {
    frames: Vec<Seen>,
    known: Vec<Known>,
    /// By kind, phase and the place of the frame that gives the line.
    numbers: HashMap<(&'static str, Option<Phase>, Option<u32>), usize>,
    list: Vec<Origin>,
}

impl Origins {
    /// `values` is the size of the pickle.
    pub fn new(values: usize) -> Self {
        let none = Origin { kind: "activations", phase: None, location: None };
        let numbers = [((none.kind, None, None), NO_STACK)].into();
        Self { frames: Vec::new(), known: vec![Known::Not; values], numbers, list: vec![none] }
    }

    pub fn into_list(self) -> Vec<Origin> {
        self.list
    }

    pub fn of(&mut self, stack: Option<Value<'_>>) -> usize {
        let Some(stack) = stack else { return NO_STACK };
        if let Known::At(number) = self.known[stack.id] {
            return (number as usize).min(self.list.len() - 1);
        }
        let places: Vec<_> = stack.items().take(DEEPEST).filter_map(|at| self.place(at)).collect();
        let frames = || places.iter().filter_map(|&place| self.frames.get(place as usize));
        let line = frames().position(|seen| seen.is_outside_torch);
        let kind = frames().enumerate().find_map(|(depth, seen)| {
            seen.kind.filter(|_| !seen.is_wrapper || line.is_none_or(|line| depth < line))
        });
        let kind = kind.unwrap_or("activations");
        let phase = stack::phase(frames().filter_map(|seen| seen.phase));
        let key = (kind, phase, line.map(|line| places[line]));
        let number = *self.numbers.entry(key).or_insert_with(|| {
            let location = line.and_then(|line| frames().nth(line));
            self.list.push(Origin {
                kind,
                phase,
                location: location.map(|seen| seen.frame.location.clone()),
            });
            self.list.len() - 1
        });
        self.known[stack.id] = Known::At(number as u32);
        number
    }

    fn place(&mut self, frame: Value<'_>) -> Option<u32> {
        if let Known::Not = self.known[frame.id] {
            self.known[frame.id] = see(frame).map_or(Known::Native, |seen| {
                self.frames.push(seen);
                Known::At(self.frames.len() as u32 - 1)
            });
        }
        if let Known::At(place) = self.known[frame.id] { Some(place) } else { None }
    }
}

fn see(frame: Value<'_>) -> Option<Seen> {
    let text = |field| {
        let bytes = frame.bytes_at(field);
        String::from_utf8_lossy(&bytes[..bytes.len().min(LONGEST_NAME)]).into_owned()
    };
    let (file, function) = (text("filename"), text("name"));
    let is_source = [".c", ".cc", ".cpp", ".cu", ".h", ".hpp", ".S", "??"];
    let line = frame.number_at("line").filter(|&line| line > 0)? as u32;
    if file.is_empty() || is_source.iter().any(|end| file.ends_with(end)) || function.contains("::")
    {
        return None;
    }
    let frame = Frame { location: Location { file, line, code: None }, function };
    let is_fsdp = frame.is_in("/fsdp/");
    let is_wrapper = is_fsdp || frame.is_in("/nn/parallel/distributed.py");
    let named = |word| frame.function.contains(word);
    let kind = if frame.is_in("/_higher_order_ops/flex_attention.py") {
        Some("flex_attention")
    } else if is_wrapper {
        Some(if is_fsdp && !named("reduce") { "gathered_weights" } else { "buckets" })
    } else if frame.is_in("/torch/optim/") {
        Some("update")
    } else {
        let in_a_pass = frame.is_in("/torch/nn/modules/") || named("closure") || named("backward");
        in_a_pass.then_some("activations")
    };
    let (is_outside_torch, phase) = (frame.is_outside_torch(), frame.phase());
    Some(Seen { frame, is_outside_torch, phase, kind, is_wrapper })
}
