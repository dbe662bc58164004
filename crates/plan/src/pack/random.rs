//! SplitMix64, written out so that no library's upgrade can change an epoch's order.

const GOLDEN: u64 = 0x9E37_79B9_7F4A_7C15;

#[derive(Clone, Copy)]
pub(crate) struct Random(u64);

impl Random {
    /// A stream of its own for each list of `parts`.
    pub fn new(parts: &[u64]) -> Self {
        parts.iter().fold(Self(0), |stream, &part| Self(stream.at(part)))
    }

    /// The number at `position`, without moving on.
    pub fn at(self, position: u64) -> u64 {
        let mut bits = self.0.wrapping_add(position.wrapping_add(1).wrapping_mul(GOLDEN));
        bits = (bits ^ bits >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        bits ^ bits >> 31
    }

    pub fn next(&mut self) -> u64 {
        let bits = self.at(0);
        self.0 = self.0.wrapping_add(GOLDEN);
        bits
    }

    /// A stream that has nothing in common with this one.
    pub fn fork(&mut self) -> Self {
        Self(self.next())
    }

    pub fn below(&mut self, bound: u64) -> u64 {
        scaled(self.next(), bound)
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last as u64 + 1) as usize);
        }
    }
}

/// Random `bits` as a number below `bound`.
pub(super) fn scaled(bits: u64, bound: u64) -> u64 {
    ((u128::from(bits) * u128::from(bound)) >> 64) as u64
}
