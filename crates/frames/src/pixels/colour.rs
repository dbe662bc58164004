//! YUV to RGB, in the 16-bit arithmetic that gives the bytes of swscale, and so of torchcodec.

/// Samples are multiplied by 8 and weights by 8,192, so a product's upper half is in levels.
pub(super) const SAMPLE_SHIFT: i32 = 3;
pub(super) const CHROMA_ZERO: i16 = 128 << SAMPLE_SHIFT;

#[derive(Clone, Copy, Debug)]
pub(super) struct Colours {
    pub black: i16,
    pub luma: i16,
    pub v_red: i16,
    pub u_green: i16,
    pub v_green: i16,
    pub u_blue: i16,
}

impl Colours {
    /// Takes FFmpeg's table for a matrix, which is in 65,536ths and for the limited range.
    pub fn new([v_red, u_blue, u_green, v_green]: [i32; 4], is_full_range: bool) -> Self {
        let narrow = |weight: i32| ((weight + 4) >> 3) as i16;
        let chroma = |weight: i32| narrow(if is_full_range { weight * 224 / 255 } else { weight });
        Self {
            black: if is_full_range { 0 } else { 16 << SAMPLE_SHIFT },
            luma: narrow(if is_full_range { 1 << 16 } else { (255 << 16) / 219 }),
            v_red: chroma(v_red),
            u_green: chroma(-u_green),
            v_green: chroma(-v_green),
            u_blue: chroma(u_blue),
        }
    }

    /// One row, with a chroma sample for every two pixels.
    pub fn row(&self, [y, u, v]: [&[u8]; 3], rgb: [&mut [u8]; 3]) {
        let times =
            |sample: i16, weight: i16| ((i32::from(sample) * i32::from(weight)) >> 16) as i16;
        let widen = |sample: u8| i16::from(sample) << SAMPLE_SHIFT;
        let weights = [(0, self.v_red), (self.u_green, self.v_green), (self.u_blue, 0)];
        for (into, (u_weight, v_weight)) in rgb.into_iter().zip(weights) {
            let level = |y: u8, u: u8, v: u8| {
                let chroma = times(widen(u) - CHROMA_ZERO, u_weight)
                    + times(widen(v) - CHROMA_ZERO, v_weight);
                (times(widen(y) - self.black, self.luma) + chroma).clamp(0, 255) as u8
            };
            let ((pairs, odd), (into, last)) = (y.as_chunks::<2>(), into.as_chunks_mut::<2>());
            for (((into, pair), &u), &v) in into.iter_mut().zip(pairs).zip(u).zip(v) {
                *into = [level(pair[0], u, v), level(pair[1], u, v)];
            }
            if let ([y], [last]) = (odd, last) {
                *last = level(*y, u[pairs.len()], v[pairs.len()]);
            }
        }
    }
}
