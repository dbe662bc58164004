//! Whether one file was written to its end, by its content. Tensors are never read.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{State, pickle};

const ZIP_START: &[u8] = b"PK\x03\x04";
const ZIP_END: &[u8] = b"PK\x05\x06";
const ZIP64_END: &[u8] = b"PK\x06\x06";
/// The zip64 end record and its locator, which come just before the plain end record.
const ZIP64_LENGTH: usize = 56 + 20;
const ZIP_END_LENGTH: usize = 22;
/// The limit that safetensors itself sets.
const LONGEST_HEADER: u64 = 100_000_000;
/// A file that is cut before its first bytes can be known by nothing but its name.
const EXTENSIONS: [&str; 8] = ["bin", "ckpt", "metadata", "npz", "pkl", "pt", "pth", "safetensors"];

pub(super) fn inspect(path: &Path) -> State {
    let extension = path.extension().and_then(|extension| extension.to_str()).unwrap_or_default();
    File::open(path)
        .and_then(|file| inspect_content(file, extension))
        .unwrap_or_else(|error| State::Cut(format!("it cannot be read: {error}")))
}

fn inspect_content(mut file: impl Read + Seek, extension: &str) -> io::Result<State> {
    let length = file.seek(SeekFrom::End(0))?;
    let head = read_at(&mut file, 0, 32)?;
    file.rewind()?;
    let whole_if = |whole, what: &str| match whole {
        true => State::Whole,
        false => State::Cut(format!("it is {what} that was cut off")),
    };
    Ok(match head[..] {
        // Its first bytes are a length, which can look like the start of any other format.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => whole_if(
            safetensors_ends(file, little_endian(&head[..8]), length),
            "a safetensors file",
        ),
        _ if head.starts_with(ZIP_START) => {
            whole_if(zip_ends(file, length, extension == "distcp")?, "a zip file")
        }
        [0x80, 2..=5, _, ..] if !matches!(head[2..], [0, ..]) => {
            match pickle::walk(file, &head, length).map_err(|error| error.kind()) {
                Err(io::ErrorKind::InvalidData) => State::Unknown,
                walked => whole_if(walked.is_ok(), "a pickle"),
            }
        }
        _ if extension == "json" => {
            // Python writes NaN, which is no JSON. Only the text's end tells of a cut.
            match serde_json::from_reader::<_, IgnoredAny>(BufReader::new(&mut file)) {
                Err(error) if error.is_eof() || !json_closes(file)? => whole_if(false, "JSON"),
                _ => State::Unknown,
            }
        }
        _ if length <= 8 && EXTENSIONS.contains(&extension) || is_a_stub(&head) => {
            State::Cut("it was cut off in its first bytes".into())
        }
        // A file that was given its size and never filled.
        [0, 0, 0, 0, 0, 0, 0, 0, ..] if extension != "bin" && EXTENSIONS.contains(&extension) => {
            State::Cut("it starts with zeros".into())
        }
        _ => State::Unknown,
    })
}

/// Too little of a binary format to tell which.
fn is_a_stub(head: &[u8]) -> bool {
    let is_binary = !head.iter().all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace());
    head.len() <= 8 && (is_binary || !head.is_empty() && ZIP_START.starts_with(head))
}

fn read_at(file: &mut (impl Read + Seek), start: u64, most: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(start))?;
    file.take(most).read_to_end(&mut bytes).map(|_| bytes)
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte))
}

/// Every bracket outside a string is closed.
fn json_closes(mut file: impl Read + Seek) -> io::Result<bool> {
    file.rewind()?;
    let (mut depth, mut quoted, mut escaped) = (0i64, false, false);
    for byte in BufReader::new(file).bytes() {
        match byte? {
            _ if escaped => escaped = false,
            b'\\' => escaped = true,
            b'"' => quoted = !quoted,
            b'{' | b'[' if !quoted => depth += 1,
            b'}' | b']' if !quoted => depth -= 1,
            _ => {}
        }
    }
    Ok(depth == 0)
}

/// The header says where the last tensor ends.
fn safetensors_ends(mut file: impl Read + Seek, header: u64, length: u64) -> bool {
    #[derive(Deserialize)]
    struct Entry {
        #[serde(default)]
        data_offsets: (u64, u64),
    }
    let entries = read_at(&mut file, 8, header.min(LONGEST_HEADER))
        .ok()
        .and_then(|text| serde_json::from_slice::<HashMap<String, Entry>>(&text).ok());
    entries.is_some_and(|entries| {
        let data = entries.values().map(|entry| entry.data_offsets.1).max().unwrap_or(0);
        data.saturating_add(8 + header) <= length
    })
}

/// A zip's directory is written last. A distributed shard is several zips, one after another.
fn zip_ends(mut file: impl Read + Seek, length: u64, is_joined: bool) -> io::Result<bool> {
    let most = (ZIP64_LENGTH + ZIP_END_LENGTH + usize::from(u16::MAX)) as u64;
    let start = length.saturating_sub(most);
    let tail = read_at(&mut file, start, most)?;
    let mut records = tail.windows(ZIP_END_LENGTH).enumerate().rev();
    Ok(records.any(|(at, record)| {
        let comment = || little_endian(&record[20..]) as usize;
        if !record.starts_with(ZIP_END) || at + ZIP_END_LENGTH + comment() != tail.len() {
            return false;
        }
        let wide = at.checked_sub(ZIP64_LENGTH).filter(|&at| tail[at..].starts_with(ZIP64_END));
        let (at, size, offset) = match wide {
            Some(at) => (at, &tail[at + 40..at + 48], &tail[at + 48..at + 56]),
            None => (at, &record[12..16], &record[16..20]),
        };
        // A zip that is stored inside this one has an end too, but counts from its own start.
        is_joined
            || little_endian(size).checked_add(little_endian(offset)) == Some(start + at as u64)
    }))
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Written by torch and safetensors: see `make.py` beside them.
    const SAVED: [&[u8]; 5] = [
        include_bytes!("../../tests/checkpoints/zip"),
        include_bytes!("../../tests/checkpoints/legacy"),
        include_bytes!("../../tests/checkpoints/legacy-protocol-4"),
        include_bytes!("../../tests/checkpoints/safetensors"),
        include_bytes!("../../tests/checkpoints/pickle"),
    ];

    fn state(bytes: &[u8], extension: &str) -> State {
        inspect_content(Cursor::new(bytes), extension).unwrap()
    }

    #[test]
    fn a_file_cut_at_any_byte_is_never_whole() {
        for saved in SAVED {
            assert_eq!(state(saved, ""), State::Whole);
            for length in 0..saved.len() {
                assert_ne!(state(&saved[..length], ""), State::Whole, "{length}");
                assert!(matches!(state(&saved[..length], "pt"), State::Cut(_)), "{length}");
            }
        }
    }

    #[test]
    fn json_with_a_nan_is_cut_only_if_it_does_not_close() {
        let text = br#"{"log": [{"loss": NaN, "note": "}]\"}"}], "step": 3}"#;
        assert_eq!(state(text, "json"), State::Unknown);
        for length in 0..text.len() {
            assert!(matches!(state(&text[..length], "json"), State::Cut(_)), "{length}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn safetensors_of_any_size_are_whole_only_at_their_end(
            padding in 0..1200usize, data in 0..300usize, cut: prop::sample::Index,
        ) {
            let header = format!(r#"{{"a":{{"data_offsets":[0,{data}]}}}}{:padding$}"#, "");
            let length = (header.len() as u64).to_le_bytes();
            let bytes = [&length, header.as_bytes(), &vec![b'.'; data]].concat();
            prop_assert_eq!(state(&bytes, ""), State::Whole);
            prop_assert_ne!(state(&bytes[..cut.index(bytes.len())], ""), State::Whole);
        }

        #[test]
        fn a_damaged_file_gets_an_answer(
            which in 0..SAVED.len(), damage: Vec<(prop::sample::Index, u8)>,
        ) {
            let mut bytes = SAVED[which].to_vec();
            damage.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
            state(&bytes, "");
        }
    }
}
