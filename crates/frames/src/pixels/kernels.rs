//! Chooses between the vector code and the portable code, which give the same bytes.

#[cfg(target_arch = "x86_64")]
use super::avx2::Avx2;
use super::colour::Colours;
use super::resize::{self, Columns, Pair};

#[derive(Clone, Copy)]
pub(super) enum Kernels {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
}

impl Default for Kernels {
    fn default() -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = Avx2::detect() {
            return Self::Avx2(avx2);
        }
        Self::Portable
    }
}

impl Kernels {
    pub fn colour(self, colours: &Colours, yuv: [&[u8]; 3], rgb: [&mut [u8]; 3]) {
        match self {
            Self::Portable => colours.row(yuv, rgb),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(avx2) => avx2.colour(colours, yuv, rgb),
        }
    }

    pub fn blend(self, ring: &[u8], pairs: &[Pair], into: &mut [i16]) {
        match self {
            Self::Portable => resize::blend(ring, pairs, into),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(avx2) => avx2.blend(ring, pairs, into),
        }
    }

    pub fn columns(self, columns: &Columns, rows: [&[i16]; 3], mut into: [&mut [u8]; 3]) {
        let done = match self {
            Self::Portable => 0,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(avx2) => avx2.columns(columns, rows, &mut into),
        };
        for (row, into) in rows.into_iter().zip(&mut into) {
            columns.apply(row, done, into);
        }
    }

    /// Runs plain loops, which the compiler may then vectorise for this processor.
    pub fn run(self, loops: impl FnOnce()) {
        match self {
            Self::Portable => loops(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(avx2) => avx2.run(loops),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::pixels::Size;
    use crate::pixels::resize::{Resizer, thirds};

    const BT_601: [i32; 4] = [104_597, 132_201, 25_675, 53_279];

    fn resized(kernels: Kernels, from: Size, to: Size, level: impl Fn(usize) -> u8) -> Vec<u8> {
        let mut into = vec![0; 3 * to.pixels()];
        let source = |row: usize, rgb: [&mut [u8]; 3]| {
            for (n, sample) in rgb.into_iter().flatten().enumerate() {
                *sample = level(row * 3 * from.width + n);
            }
        };
        Resizer::new(from, to).resize(kernels, source, &mut into);
        into
    }

    fn sizes() -> impl Strategy<Value = Size> {
        (1..24usize, 1..80usize).prop_map(|(height, width)| Size { height, width })
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64,
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn colours_do_not_depend_on_the_processor(
            bytes in prop::collection::vec(any::<u8>(), 400),
            width in 1..200usize,
            is_full_range: bool,
        ) {
            let half = width.div_ceil(2);
            let yuv = [&bytes[..width], &bytes[200..][..half], &bytes[300..][..half]];
            let [portable, best] = [Kernels::Portable, Kernels::default()].map(|kernels| {
                let mut rgb = vec![0; 3 * width];
                kernels.colour(&Colours::new(BT_601, is_full_range), yuv, thirds(&mut rgb));
                rgb
            });
            prop_assert_eq!(portable, best);
        }

        #[test]
        fn resizing_does_not_depend_on_the_processor(
            from in sizes(),
            to in sizes(),
            bytes in prop::collection::vec(any::<u8>(), 251),
        ) {
            let level = |n: usize| bytes[n % bytes.len()];
            let portable = resized(Kernels::Portable, from, to, level);
            prop_assert_eq!(portable, resized(Kernels::default(), from, to, level));
        }

        #[test]
        fn a_flat_picture_stays_flat(from in sizes(), to in sizes(), level: u8) {
            let result = resized(Kernels::default(), from, to, |_| level);
            prop_assert!(result.iter().all(|&sample| sample == level));
        }
    }
}
