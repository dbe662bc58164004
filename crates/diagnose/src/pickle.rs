//! Reads a pickle of plain data. Nothing in it is run: one that names a global is refused.
//!
//! Values refer to each other by number, so what a pickle shares is stored once.

use crate::log::pattern;

/// A history of a million allocations has about 17 million.
const MOST_VALUES: usize = 100_000_000;
/// Fields are looked for among this many of a dict's first keys.
const MOST_FIELDS: usize = 64;

/// Each message reads on from the name of the input.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum PickleError {
    #[error(
        "is a pickle that names the Python object {0}, so it is no memory snapshot: those hold only \
         plain data. Nothing in it was run"
    )]
    Global(String),
    #[error("is a pickle that is cut off: the job may have died while it was being written")]
    CutOff,
    #[error("is a pickle that is damaged, or holds more than plain data, at byte {0}")]
    Damaged(usize),
    #[error("is a pickle of over {MOST_VALUES} values: record with a smaller max_entries")]
    TooLarge,
    #[error("is a pickle of protocol 0 or 1, which torch does not write its memory snapshots in")]
    Old,
}

/// How many bytes of a number follow an opcode, as in Python's `pickletools`, up to protocol 5.
pub fn argument_width(opcode: u8) -> usize {
    match opcode {
        b'K' | b'h' | b'q' | b'U' | b'C' | 0x80 | 0x82 | 0x8a | 0x8c => 1,
        b'M' | 0x83 => 2,
        b'J' | b'j' | b'r' | b'T' | b'B' | b'X' | 0x84 | 0x8b => 4,
        b'G' | 0x8d | 0x8e | 0x95 | 0x96 => 8,
        _ => 0,
    }
}

/// Whether input that begins so is a pickle.
pub(crate) fn starts(head: &[u8]) -> bool {
    matches!(head, [0x80, 2..=5, ..])
}

/// Refuses a pickle of protocol 0 or 1. These have no mark of their own, and can pass for text.
pub(crate) fn refuse_if_old(head: &[u8]) -> Result<(), PickleError> {
    let global = pattern!(r"c([\w.]+) \n ([\w.]+) \n (p\d+\n | q | \()").captures(head);
    if !pattern!(r"^( \([dl]p0\n | [}\]]q\x00 | \(? c[\w.]+\n[\w.]+\n (p0\n|q\x00|\([SV]) )")
        .is_match(head)
    {
        return Ok(());
    }
    Err(global.map_or(PickleError::Old, |found| named(&[&found[1], &found[2]])))
}

fn named(parts: &[&[u8]]) -> PickleError {
    PickleError::Global(String::from_utf8_lossy(&parts.join(&b'.')).chars().take(80).collect())
}

enum Node<'a> {
    /// None, a float, or a number too large to be a size.
    Other,
    Number(i64),
    Text(&'a [u8]),
    /// A list's, tuple's or set's items, or a dict's keys and values in turn.
    Items(Vec<u32>),
}

pub(crate) struct Pickle<'a> {
    nodes: Vec<Node<'a>>,
    root: u32,
}

struct Machine<'a> {
    bytes: &'a [u8],
    at: usize,
    nodes: Vec<Node<'a>>,
    stack: Vec<u32>,
    marks: Vec<usize>,
    memo: Vec<u32>,
}

impl<'a> Pickle<'a> {
    pub fn read(bytes: &'a [u8]) -> Result<Self, PickleError> {
        let (nodes, stack, marks, memo) = Default::default();
        let mut machine = Machine { bytes, at: 0, nodes, stack, marks, memo };
        loop {
            let (start, opcode) = (machine.at, machine.take(1)?[0]);
            let argument = little_endian(machine.take(argument_width(opcode) as u64)?);
            if let (b'.', Some(&root)) = (opcode, machine.stack.last()) {
                return Ok(Self { nodes: machine.nodes, root });
            }
            match machine.literal(opcode, argument)? {
                Some(node) => machine.push(node),
                None => machine.arrange(opcode, argument).ok_or(PickleError::Damaged(start))?,
            }
            if machine.nodes.len() + machine.marks.len() > MOST_VALUES {
                return Err(PickleError::TooLarge);
            }
        }
    }

    pub fn root(&self) -> Value<'_> {
        Value { nodes: &self.nodes, id: self.root as usize }
    }

    /// How many values it holds.
    pub fn size(&self) -> usize {
        self.nodes.len()
    }
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

impl<'a> Machine<'a> {
    fn take(&mut self, count: u64) -> Result<&'a [u8], PickleError> {
        let taken = self.bytes[self.at..].get(..count as usize).ok_or(PickleError::CutOff)?;
        self.at += taken.len();
        Ok(taken)
    }

    fn push(&mut self, node: Node<'a>) {
        self.stack.push(self.nodes.len() as u32);
        self.nodes.push(node);
    }

    /// The value that an opcode spells out, if it is of that kind.
    fn literal(&mut self, opcode: u8, argument: u64) -> Result<Option<Node<'a>>, PickleError> {
        let global = |parts: Vec<&[u8]>| Err(named(&parts));
        Ok(Some(match opcode {
            b'K' | b'M' => Node::Number(argument as i64),
            b'J' => Node::Number((argument as i32).into()),
            0x88 | 0x89 => Node::Number((opcode == 0x88).into()),
            0x8a | 0x8b => match self.take(argument)? {
                digits @ [.., last] if digits.len() <= 8 && *last < 0x80 => {
                    Node::Number(little_endian(digits) as i64)
                }
                _ => Node::Other,
            },
            b'N' | b'G' => Node::Other,
            b'U' | b'C' | b'T' | b'B' | b'X' | 0x8c..=0x8e => Node::Text(self.take(argument)?),
            b']' | b'}' | b')' | 0x8f => Node::Items(Vec::new()),
            b'c' | b'i' => {
                return global(self.bytes[self.at..].split(|&b| b == b'\n').take(2).collect());
            }
            0x93 => {
                let names = &self.stack[self.stack.len().saturating_sub(2)..];
                let text = |&id: &u32| match self.nodes[id as usize] {
                    Node::Text(text) => text,
                    _ => b"?",
                };
                return global(names.iter().map(text).collect());
            }
            _ => return Ok(None),
        }))
    }

    /// Carries out an opcode that moves values. `None` for any other, or one that cannot be.
    fn arrange(&mut self, opcode: u8, argument: u64) -> Option<()> {
        let from = match opcode {
            b'e' | b'u' | b't' | 0x90 | 0x91 => self.marks.pop()?,
            b'a' | 0x85 => self.stack.len().checked_sub(1)?,
            b's' | 0x86 => self.stack.len().checked_sub(2)?,
            0x87 => self.stack.len().checked_sub(3)?,
            _ => self.stack.len(),
        };
        self.stack.get(from..)?;
        match opcode {
            0x80 | 0x95 => {}
            b'(' => self.marks.push(from),
            b'h' | b'j' => self.stack.push(*self.memo.get(argument as usize)?),
            0x94 => self.memo.push(*self.stack.last()?),
            b'q' | b'r' if argument as usize == self.memo.len() => {
                self.memo.push(*self.stack.last()?)
            }
            b't' | 0x85..=0x87 | 0x91 => {
                let items = self.stack.split_off(from);
                self.push(Node::Items(items));
            }
            b'a' | b'e' | b's' | b'u' | 0x90 => {
                let container = self.stack[from.checked_sub(1)?] as usize;
                let Node::Items(items) = &mut self.nodes[container] else { return None };
                items.extend(self.stack.drain(from..));
            }
            _ => return None,
        }
        Some(())
    }
}

/// A value of the wrong type reads as an empty one.
#[derive(Clone, Copy)]
pub(crate) struct Value<'a> {
    nodes: &'a [Node<'a>],
    /// The same for each use of a shared value, and below `Pickle::size`.
    pub id: usize,
}

impl<'a> Value<'a> {
    pub fn number(self) -> Option<u64> {
        let Node::Number(number) = self.nodes[self.id] else { return None };
        number.try_into().ok()
    }

    pub fn bytes(self) -> &'a [u8] {
        if let Node::Text(text) = self.nodes[self.id] { text } else { &[] }
    }

    fn ids(self) -> &'a [u32] {
        if let Node::Items(items) = &self.nodes[self.id] { items } else { &[] }
    }

    fn sibling(self, id: u32) -> Self {
        Self { id: id as usize, ..self }
    }

    pub fn items(self) -> impl ExactSizeIterator<Item = Self> {
        self.ids().iter().map(move |&id| self.sibling(id))
    }

    pub fn pairs(self) -> impl Iterator<Item = [Self; 2]> {
        self.ids().as_chunks().0.iter().map(move |pair| pair.map(|id| self.sibling(id)))
    }

    pub fn get(self, field: &str) -> Option<Self> {
        let mut fields = self.pairs().take(MOST_FIELDS);
        fields.find(|[key, _]| key.bytes() == field.as_bytes()).map(|[_, value]| value)
    }

    pub fn number_at(self, field: &str) -> Option<u64> {
        self.get(field)?.number()
    }

    pub fn bytes_at(self, field: &str) -> &'a [u8] {
        self.get(field).map_or(&[], Self::bytes)
    }

    pub fn items_at(self, field: &str) -> impl Iterator<Item = Self> + use<'a> {
        self.get(field).into_iter().flat_map(Self::items)
    }
}
