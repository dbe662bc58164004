//! The NAL units of H.264 and HEVC packets, as MP4 and Matroska store them.

use std::iter;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Syntax {
    H264,
    /// With the number of its highest temporal layer, if that is stated.
    Hevc(Option<u8>),
}

#[derive(Debug)]
pub(super) struct Units {
    /// The stream's header, with its parameter sets.
    record: Vec<u8>,
    syntax: Syntax,
    /// The bytes of the length before each unit.
    prefix: usize,
}

enum Kind {
    /// Part of a picture. Others may be built on it, unless it is disposable.
    Slice {
        is_disposable: bool,
    },
    /// A delimiter, a message or filler.
    Note,
    /// A parameter set.
    Settings,
    Other,
}

impl Units {
    /// Reads an `avcC` or `hvcC` record. Other streams have no lengths before their units.
    pub fn new(codec: &str, record: &[u8]) -> Option<Self> {
        let (syntax, flags) = match (codec, record.first()?) {
            ("h264", 1) => (Syntax::H264, record.get(4)?),
            ("hevc", 1) => {
                let flags = record.get(21)?;
                (Syntax::Hevc((flags >> 3 & 7).checked_sub(1)), flags)
            }
            _ => return None,
        };
        Some(Self { record: record.to_vec(), syntax, prefix: usize::from(flags & 3) + 1 })
    }

    /// A unit that does not fit is given as an empty one, and is the last.
    fn split<'a>(&self, mut packet: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        iter::from_fn(move || {
            let (length, rest) = packet.split_at_checked(self.prefix)?;
            let length = length.iter().fold(0, |length, &byte| length << 8 | usize::from(byte));
            let unit;
            (unit, packet) = rest.split_at_checked(length).unwrap_or_default();
            Some(unit)
        })
    }

    fn kind(&self, unit: &[u8]) -> Kind {
        match (self.syntax, unit) {
            (Syntax::H264, [header, ..]) => match header & 0x1f {
                1 | 5 => Kind::Slice { is_disposable: header >> 5 == 0 },
                7 | 8 => Kind::Settings,
                6 | 9 | 12 => Kind::Note,
                _ => Kind::Other,
            },
            (Syntax::Hevc(top), [header, layer, ..]) => match header >> 1 {
                // A picture that its own layer does not use may still be used by a higher one.
                kind @ ..32 => Kind::Slice {
                    is_disposable: kind < 16
                        && kind % 2 == 0
                        && top.is_some_and(|top| *layer == top + 1),
                },
                32..=34 => Kind::Settings,
                35 | 38..=40 => Kind::Note,
                _ => Kind::Other,
            },
            _ => Kind::Other,
        }
    }

    /// No other frame needs this packet.
    pub fn is_disposable(&self, packet: &[u8]) -> bool {
        let mut has_slice = false;
        let is_spare = |unit| match self.kind(unit) {
            Kind::Slice { is_disposable } => {
                has_slice = true;
                is_disposable
            }
            Kind::Note => true,
            Kind::Settings | Kind::Other => false,
        };
        self.split(packet).all(is_spare) && has_slice
    }

    /// Whether it has parameter sets that the header lacks. A decoder keeps them past a flush.
    pub fn changes_codec(&self, packet: &[u8]) -> bool {
        let is_known = |unit: &[u8]| self.record.windows(unit.len()).any(|part| part == unit);
        self.split(packet).any(|unit| matches!(self.kind(unit), Kind::Settings) && !is_known(unit))
    }

    /// Whether a slice has a run of zeros, as an unfinished download leaves.
    ///
    /// Both codecs forbid three in a row, and their decoders do not check. Some encoders pad a
    /// slice's end with them.
    pub fn has_hole(&self, packet: &[u8]) -> bool {
        self.split(packet).filter(|unit| matches!(self.kind(unit), Kind::Slice { .. })).any(
            |slice| {
                let end = slice.iter().rposition(|&byte| byte != 0).unwrap_or(0);
                slice[..end].as_chunks().0.contains(&[0; 8])
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packet(units: &[&[u8]]) -> Vec<u8> {
        units.iter().flat_map(|unit| [&(unit.len() as u32).to_be_bytes(), *unit].concat()).collect()
    }

    #[test]
    fn only_a_packet_that_nothing_needs_is_disposable() {
        let h264 = Units::new("h264", &[1, 0, 0, 0, 0xff]).unwrap();
        assert!(h264.is_disposable(&packet(&[&[6, 1], &[0x01, 1]])));
        assert!(!h264.is_disposable(&packet(&[&[0x41, 1]])));
        assert!(!h264.is_disposable(&packet(&[&[0x68, 1], &[0x01, 1]])));
        assert!(!h264.is_disposable(&packet(&[&[0x01, 1]])[..5]));

        let two_layers = Units::new("hevc", &[[1; 21].as_slice(), &[2 << 3 | 3]].concat()).unwrap();
        assert!(two_layers.is_disposable(&packet(&[&[0, 2, 1]])));
        assert!(!two_layers.is_disposable(&packet(&[&[0, 1, 1]])));
    }

    #[test]
    fn padding_is_not_a_hole() {
        let h264 = Units::new("h264", &[1, 0, 0, 0, 0xff]).unwrap();
        let padded = [[0x65, 1].as_slice(), &[0; 40]].concat();
        assert!(!h264.has_hole(&packet(&[&padded])));
        assert!(h264.has_hole(&packet(&[&[padded.as_slice(), &[1]].concat()])));
    }
}
