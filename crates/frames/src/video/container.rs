//! Checks a file's outer structure.
//!
//! FFmpeg reads what it can of a damaged file, and says nothing. Frames would then be missing, and
//! every later frame would have the wrong number.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;

use super::Fault;

const LFS_POINTER: &[u8] = b"version https://git-lfs";
const FIRST_BOXES: [&[u8]; 6] = [b"ftyp", b"moov", b"mdat", b"free", b"wide", b"styp"];
const EBML: u64 = 0x1a45_dfa3;
const SEGMENT: u64 = 0x1853_8067;
const CLUSTER: u64 = 0x1f43_b675;
/// Headers are short and far apart.
const BUFFER_BYTES: usize = 64;

#[derive(Debug, PartialEq)]
pub(super) enum Container {
    /// With the ranges that hold only packets.
    Mp4(Vec<Range<u64>>),
    /// It gives no display times.
    Avi,
    Other,
}

pub(super) fn check(file: &File, length: u64) -> Result<Container, Fault> {
    Walker { reader: BufReader::with_capacity(BUFFER_BYTES, file), length }.check()
}

struct Walker<R> {
    reader: R,
    length: u64,
}

impl<R: Read + Seek> Walker<R> {
    fn check(&mut self) -> Result<Container, Fault> {
        let start: [u8; 32] = self.read(0)?;
        if self.length == 0 {
            Err(Fault::NotVideo("it is empty".into()))
        } else if start.starts_with(LFS_POINTER) {
            Err(Fault::LfsPointer)
        } else if FIRST_BOXES.contains(&&start[4..8]) {
            self.mp4().map(Container::Mp4)
        } else if start.starts_with(b"RIFF") {
            self.avi().map(|()| Container::Avi)
        } else if number(&start[..4]) == EBML {
            self.matroska().map(|()| Container::Other)
        } else {
            Ok(Container::Other)
        }
    }

    /// Zeros stand for what lies past the end.
    fn read<const N: usize>(&mut self, position: u64) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        let count = self.length.saturating_sub(position).min(N as u64) as usize;
        self.reader.seek(SeekFrom::Start(position))?;
        self.reader.read_exact(&mut bytes[..count])?;
        Ok(bytes)
    }

    fn require(&self, needs: u64) -> Result<(), Fault> {
        if needs > self.length { Err(Fault::Truncated { has: self.length, needs }) } else { Ok(()) }
    }

    fn mp4(&mut self) -> Result<Vec<Range<u64>>, Fault> {
        let (mut position, mut packets, mut has_fragments) = (0, Vec::new(), false);
        while position < self.length {
            let header: [u8; 16] = self.read(position)?;
            let (size, header_size) = match number(&header[..4]) {
                0 => (self.length - position, 8),
                1 => (number(&header[8..]), 16),
                size => (size, 8),
            };
            let (kind, end) = (&header[4..8], position.saturating_add(size));
            if matches!(kind, b"mdat" | b"moov" | b"moof") {
                self.require(end)?;
            }
            if size < header_size || end > self.length || !kind.iter().all(|&byte| byte >= b' ') {
                // Phones append their own data to a whole file. Among fragments, it is a hole.
                if has_fragments {
                    return Err(broken_at(position));
                }
                break;
            }
            has_fragments |= kind == b"moof";
            if kind == b"mdat" {
                packets.push(position + header_size..end);
            }
            position = end;
        }
        Ok(packets)
    }

    /// A large AVI is several RIFF chunks.
    fn avi(&mut self) -> Result<(), Fault> {
        let mut position = 0;
        while let [b'R', b'I', b'F', b'F', size @ ..] = self.read::<8>(position)? {
            // A file that was written to a pipe has no size.
            if size == [u8::MAX; 4] {
                break;
            }
            position += 8 + u64::from(u32::from_le_bytes(size));
            self.require(position)?;
        }
        Ok(())
    }

    /// Each element must start where the last one ends.
    fn matroska(&mut self) -> Result<(), Fault> {
        let (mut position, mut end) = (0, self.length);
        while position < end {
            let header: [u8; 12] = self.read(position)?;
            let width = |first: u8| first.leading_zeros() as usize + 1;
            let id_width = width(header[0]);
            self.require(position + id_width.min(4) as u64 + 1)?;
            if id_width > 4 || header[id_width] == 0 {
                return Err(broken_at(position));
            }
            let size_width = width(header[id_width]);
            let unknown = (1 << (7 * size_width)) - 1;
            let size = number(&header[id_width..][..size_width]) & unknown;
            position += (id_width + size_width) as u64;
            let id = number(&header[..id_width]);
            if size != unknown {
                self.require(position + size)?;
                if id == SEGMENT {
                    end = position + size;
                }
            }
            if id != SEGMENT && id != CLUSTER {
                position += size;
            }
        }
        Ok(())
    }
}

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

fn broken_at(position: u64) -> Fault {
    Fault::Corrupt(format!("its structure breaks off at byte {position}"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MP4: &[u8] = b"\0\0\0\x0cftypisom\0\0\0\x0cmdat1234\0\0\0\x08moov";

    fn check(bytes: &[u8]) -> Result<Container, Fault> {
        Walker { reader: io::Cursor::new(bytes), length: bytes.len() as u64 }.check()
    }

    #[test]
    fn data_after_a_whole_mp4_is_not_damage() {
        let Ok(Container::Mp4(packets)) = check(&[MP4, b"a phone's own notes"].concat()) else {
            panic!("refused");
        };
        assert_eq!(packets.first(), Some(&(20..24)));
        assert!(matches!(check(&MP4[..22]), Err(Fault::Truncated { has: 22, needs: 24 })));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_bytes_get_an_answer_within_the_file(
            start in prop::sample::select(vec![MP4, b"RIFF", b"\x1a\x45\xdf\xa3"]),
            rest in prop::collection::vec(prop_oneof![0..2u8, any::<u8>()], 0..64),
        ) {
            let bytes = [start, &rest].concat();
            if let Ok(Container::Mp4(ranges)) = check(&bytes) {
                prop_assert!(ranges.iter().all(|range| range.end <= bytes.len() as u64));
            }
        }
    }
}
