//! The kernels in AVX2.

use std::arch::x86_64::*;

use super::colour::{CHROMA_ZERO, Colours, SAMPLE_SHIFT};
use super::resize::{Columns, FRACTION_BITS, LANES, OUTPUTS, Pair, TAPS, WEIGHT_BITS};

/// Proof that this processor has AVX2.
#[derive(Clone, Copy)]
pub(super) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        is_x86_feature_detected!("avx2").then_some(Self(()))
    }

    pub fn colour(self, colours: &Colours, [y, u, v]: [&[u8]; 3], mut rgb: [&mut [u8]; 3]) {
        let width = y.len();
        assert!(u.len().min(v.len()) >= width / 2 && rgb.iter().all(|row| row.len() == width));
        let done = if width < LANES { 0 } else { width & !1 };
        if done > 0 {
            // SAFETY: the processor has AVX2, and the lengths were checked.
            unsafe { colour(colours, [y, u, v], &mut rgb, done) };
        }
        if done < width {
            let yuv = [&y[done..], &u[done / 2..], &v[done / 2..]];
            colours.row(yuv, rgb.map(|row| &mut row[done..]));
        }
    }

    pub fn blend(self, ring: &[u8], pairs: &[Pair], into: &mut [i16]) {
        assert!(pairs.iter().flat_map(|pair| pair.offsets).all(|at| at + into.len() <= ring.len()));
        // SAFETY: the processor has AVX2, and every row lies in the ring.
        unsafe { blend(ring, pairs, into) }
    }

    /// Gives how many outputs it has written.
    pub fn columns(self, columns: &Columns, rows: [&[i16]; 3], into: &mut [&mut [u8]; 3]) -> usize {
        let done = into[0].len() / OUTPUTS * OUTPUTS;
        assert!(rows.iter().all(|row| row.len() >= columns.span));
        // SAFETY: the processor has AVX2, and every start has its taps within the span.
        unsafe {
            match columns.taps / TAPS {
                1 => along::<1>(columns, rows, into, done),
                2 => along::<2>(columns, rows, into, done),
                3 => along::<3>(columns, rows, into, done),
                _ => along::<0>(columns, rows, into, done),
            }
        }
        done
    }

    pub fn run(self, loops: impl FnOnce()) {
        #[target_feature(enable = "avx2")]
        fn run(loops: impl FnOnce()) {
            loops();
        }
        // SAFETY: the processor has AVX2.
        unsafe { run(loops) }
    }
}

/// # Safety
/// `width` is even and at least `LANES`. Each row has that many samples, or half for chroma.
#[target_feature(enable = "avx2")]
unsafe fn colour(colours: &Colours, [y, u, v]: [&[u8]; 3], rgb: &mut [&mut [u8]; 3], width: usize) {
    let all = |number| _mm256_set1_epi16(number);
    let times = |samples, weight| _mm256_mulhi_epi16(samples, all(weight));
    let centre =
        |samples, zero| _mm256_sub_epi16(_mm256_slli_epi16(samples, SAMPLE_SHIFT), all(zero));
    let &Colours { black, luma, v_red, u_green, v_green, u_blue } = colours;
    // Packing leaves eight even pixels and then eight odd ones in each half.
    let order = _mm_setr_epi8(0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15);
    let order = _mm256_broadcastsi128_si256(order);
    let rgb = [rgb[0].as_mut_ptr(), rgb[1].as_mut_ptr(), rgb[2].as_mut_ptr()];
    for step in 0..width.div_ceil(LANES) {
        // The last step overlaps the one before.
        let x = (step * LANES).min(width - LANES);
        // SAFETY: `x + LANES` is within `width`.
        unsafe {
            let chroma = |row: &[u8]| {
                let bytes = _mm_loadu_si128(row.as_ptr().add(x / 2).cast());
                centre(_mm256_cvtepu8_epi16(bytes), CHROMA_ZERO)
            };
            let (u, v) = (chroma(u), chroma(v));
            let y = _mm256_loadu_si256(y.as_ptr().add(x).cast());
            let even = times(centre(_mm256_and_si256(y, all(0xff)), black), luma);
            let odd = times(centre(_mm256_srli_epi16(y, 8), black), luma);
            let store = |row: *mut u8, chroma| {
                let (even, odd) = (_mm256_add_epi16(even, chroma), _mm256_add_epi16(odd, chroma));
                let levels = _mm256_shuffle_epi8(_mm256_packus_epi16(even, odd), order);
                _mm256_storeu_si256(row.add(x).cast(), levels);
            };
            store(rgb[0], times(v, v_red));
            store(rgb[1], _mm256_add_epi16(times(u, u_green), times(v, v_green)));
            store(rgb[2], times(u, u_blue));
        }
    }
}

/// # Safety
/// The ring has `into.len()` bytes at each of the pairs' offsets.
#[target_feature(enable = "avx2")]
unsafe fn blend(ring: &[u8], pairs: &[Pair], into: &mut [i16]) {
    const SHIFT: i32 = WEIGHT_BITS - FRACTION_BITS;
    let zero = _mm256_setzero_si256();
    for (n, into) in into.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
        let mut sums = [_mm256_set1_epi32(1 << (SHIFT - 1)); 4];
        // SAFETY: the loads are within the caller's promise, the two weights are four bytes, and
        // the stores fill this chunk.
        unsafe {
            for pair in pairs {
                let load = |row| _mm256_loadu_si256(ring.as_ptr().add(row + n * LANES).cast());
                let (a, b) = (load(pair.offsets[0]), load(pair.offsets[1]));
                let weights =
                    _mm256_set1_epi32(pair.weights.as_ptr().cast::<i32>().read_unaligned());
                let add = |sum, samples| _mm256_add_epi32(sum, _mm256_madd_epi16(samples, weights));
                let (low, high) = (_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b));
                sums = [
                    add(sums[0], _mm256_unpacklo_epi8(low, zero)),
                    add(sums[1], _mm256_unpackhi_epi8(low, zero)),
                    add(sums[2], _mm256_unpacklo_epi8(high, zero)),
                    add(sums[3], _mm256_unpackhi_epi8(high, zero)),
                ];
            }
            let pack =
                |a, b| _mm256_packs_epi32(_mm256_srai_epi32(a, SHIFT), _mm256_srai_epi32(b, SHIFT));
            let (low, high) = (pack(sums[0], sums[1]), pack(sums[2], sums[3]));
            let into = into.as_mut_ptr().cast::<__m256i>();
            _mm256_storeu_si256(into, _mm256_permute2x128_si256(low, high, 0x20));
            _mm256_storeu_si256(into.add(1), _mm256_permute2x128_si256(low, high, 0x31));
        }
    }
}

/// `STEPS` is the number of taps over `TAPS`, so that the loop unrolls, or else 0.
///
/// # Safety
/// Each row has `columns.span` samples.
#[target_feature(enable = "avx2")]
unsafe fn along<const STEPS: usize>(
    columns: &Columns,
    rows: [&[i16]; 3],
    into: &mut [&mut [u8]; 3],
    outputs: usize,
) {
    const SHIFT: i32 = WEIGHT_BITS + FRACTION_BITS;
    const HALF: usize = OUTPUTS / 2;
    let taps = if STEPS == 0 { columns.taps } else { STEPS * TAPS };
    let starts = columns.starts[..outputs].as_chunks::<OUTPUTS>().0;
    let sets = starts.iter().zip(columns.weights.chunks_exact(OUTPUTS * taps));
    let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    for (n, (starts, weights)) in sets.enumerate() {
        let mut sums = [_mm256_set1_epi32(1 << (SHIFT - 1)); 3];
        for tap in (0..taps / TAPS).map(|step| step * TAPS) {
            // SAFETY: each output has `taps` weights, and as many samples from its start.
            let load = |from: &[i16], low: usize, high: usize| unsafe {
                let from = from.as_ptr().add(tap);
                _mm256_loadu2_m128i(from.add(high).cast(), from.add(low).cast())
            };
            // A vector holds outputs `k` and `k + HALF`, so that adding across leaves them in order.
            let weights_of = |k: usize| load(weights, k * taps, (k + HALF) * taps);
            let weights = [weights_of(0), weights_of(1), weights_of(2), weights_of(3)];
            for (sum, row) in sums.iter_mut().zip(rows) {
                let products = |k: usize| {
                    let samples = load(row, starts[k] as usize, starts[k + HALF] as usize);
                    _mm256_madd_epi16(samples, weights[k])
                };
                let first = _mm256_hadd_epi32(products(0), products(1));
                let second = _mm256_hadd_epi32(products(2), products(3));
                *sum = _mm256_add_epi32(*sum, _mm256_hadd_epi32(first, second));
            }
        }
        let level = |colour: usize| _mm256_srai_epi32(sums[colour], SHIFT);
        let (red_green, blue) = (_mm256_packs_epi32(level(0), level(1)), level(2));
        let bytes = _mm256_packus_epi16(red_green, _mm256_packs_epi32(blue, blue));
        let bytes = _mm256_permutevar8x32_epi32(bytes, order);
        let colours = [
            _mm256_extract_epi64(bytes, 0),
            _mm256_extract_epi64(bytes, 1),
            _mm256_extract_epi64(bytes, 2),
        ];
        for (into, colour) in into.iter_mut().zip(colours) {
            into[n * OUTPUTS..][..OUTPUTS].copy_from_slice(&colour.to_le_bytes());
        }
    }
}
