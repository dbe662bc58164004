//! Finds where a pickle ends by stepping over its opcodes. Nothing in it is built or run.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Seek};

use oomless_diagnose::pickle::argument_width;

/// The first pickle of a file that torch wrote before 1.6, or without its zip format.
const TORCH_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
/// No name that we look for is longer.
const LONGEST_TEXT: u64 = 64;
const ELEMENT_SIZES: [(&str, u64); 13] = [
    ("ComplexDouble", 16),
    ("ComplexFloat", 8),
    ("Double", 8),
    ("Long", 8),
    ("Float", 4),
    ("Int", 4),
    ("Half", 2),
    ("BFloat16", 2),
    ("Short", 2),
    ("Char", 1),
    ("Byte", 1),
    ("Bool", 1),
    ("Untyped", 1),
];

/// What an opcode puts on the stack, as far as the size of a legacy file depends on it.
#[derive(Clone)]
enum Item {
    Text(String),
    /// A storage class, with the size of its elements.
    Storage(u64),
    Other,
}

/// Fails with `UnexpectedEof` if it is cut off, and `InvalidData` if it is no pickle after all.
pub(super) fn walk(file: impl Read + Seek, head: &[u8], length: u64) -> io::Result<()> {
    let mut file = BufReader::new(file);
    step_over(&mut file, length, |_| ())?;
    match head.windows(TORCH_MAGIC.len()).any(|window| window == TORCH_MAGIC) {
        true => walk_torch(&mut file, length),
        false => Ok(()),
    }
}

/// After the magic come a version, a description of the machine, the object, the keys of its
/// storages, and then each storage as a count of elements and their bytes.
fn walk_torch(file: &mut BufReader<impl Read + Seek>, length: u64) -> io::Result<()> {
    (0..2).try_for_each(|_| step_over(file, length, |_| ()))?;
    // The object names each storage's class, and then its key.
    let (mut sizes, mut class) = (HashMap::new(), None);
    step_over(file, length, |item| match (item, class.take()) {
        (Item::Storage(size), _) => class = Some(*size),
        (Item::Text(key), Some(size)) => drop(sizes.insert(key.clone(), size)),
        _ => {}
    })?;
    let mut keys = Vec::new();
    step_over(file, length, |item| {
        if let Item::Text(key) = item {
            keys.push(key.clone());
        }
    })?;
    keys.iter().try_for_each(|key| {
        let size = sizes.get(key).ok_or(io::ErrorKind::InvalidData)?;
        let bytes = number(file, 8)?.saturating_mul(*size);
        skip(file, bytes, length)
    })
}

fn number(file: &mut impl Read, width: usize) -> io::Result<u64> {
    let mut bytes = [0; 8];
    file.read_exact(&mut bytes[..width]).map(|()| u64::from_le_bytes(bytes))
}

fn skip(file: &mut BufReader<impl Read + Seek>, count: u64, length: u64) -> io::Result<()> {
    // Asking for the position is a system call, and most skips stay inside the buffer.
    if count > file.buffer().len() as u64 && count > length.saturating_sub(file.stream_position()?)
    {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    file.seek_relative(count as i64)
}

fn text(bytes: impl BufRead) -> io::Result<String> {
    let mut text = Vec::new();
    bytes.take(1 << 16).read_until(b'\n', &mut text)?;
    Ok(String::from_utf8_lossy(text.trim_ascii_end()).into_owned())
}

fn class(name: &str) -> Item {
    let element = name.strip_suffix("Storage");
    let size = ELEMENT_SIZES.iter().find(|(name, _)| Some(*name) == element);
    size.map_or(Item::Other, |(_, size)| Item::Storage(*size))
}

/// Reads one pickle. The opcodes are those of Python's `pickletools`, up to protocol 5.
fn step_over(
    file: &mut BufReader<impl Read + Seek>,
    length: u64,
    mut seen: impl FnMut(&Item),
) -> io::Result<()> {
    let (mut memo, mut top) = (HashMap::new(), Item::Other);
    let mut memoized = 0;
    loop {
        let opcode = number(file, 1)? as u8;
        let width = argument_width(opcode);
        let argument = number(file, width)?;
        top = match opcode {
            b'.' => return Ok(()),
            b'q' | b'r' | 0x94 => {
                if !matches!(top, Item::Other) {
                    memo.insert(if opcode == 0x94 { memoized } else { argument }, top.clone());
                }
                memoized += 1;
                continue;
            }
            // A frame can start anywhere, and leaves the stack as it is.
            0x95 => continue,
            b'h' | b'j' => memo.get(&argument).cloned().unwrap_or(Item::Other),
            b'U' | b'X' | 0x8c if argument <= LONGEST_TEXT => {
                let mut bytes = vec![0; argument as usize];
                file.read_exact(&mut bytes)?;
                Item::Text(String::from_utf8_lossy(&bytes).into_owned())
            }
            b'U' | b'C' | b'T' | b'B' | b'X' | 0x8a..=0x8e | 0x96 => {
                skip(file, argument, length).map(|()| Item::Other)?
            }
            b'c' | b'i' => text(&mut *file).and(text(&mut *file)).map(|name| class(&name))?,
            0x93 => match &top {
                Item::Text(name) => class(name),
                _ => Item::Other,
            },
            b'F' | b'I' | b'L' | b'P' | b'S' | b'V' | b'g' | b'p' => {
                file.skip_until(b'\n').map(|_| Item::Other)?
            }
            0x81..=0x98 => Item::Other,
            _ if width > 0 || b"()012NQR]abdelostu}".contains(&opcode) => Item::Other,
            _ => return Err(io::ErrorKind::InvalidData.into()),
        };
        seen(&top);
    }
}
