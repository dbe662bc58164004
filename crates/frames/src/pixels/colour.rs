//! YUV to RGB, in the 16-bit arithmetic that gives the bytes of swscale, and so of torchcodec.

/// Samples are multiplied by 8 and weights by 8,192, so a product's upper half is in levels.
pub(super) const SAMPLE_SHIFT: i32 = 3;
pub(super) const CHROMA_ZERO: i16 = 128 << SAMPLE_SHIFT;

/// Two neighbouring samples.
type Two = [u8; 2];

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
    pub fn row(&self, [y, u, v]: [&[u8]; 3], [red, green, blue]: [&mut [u8]; 3]) {
        let (pairs, odd) = y.as_chunks();
        if let [y] = *odd {
            let (last, half) = (2 * pairs.len(), pairs.len());
            [[red[last], _], [green[last], _], [blue[last], _]] =
                self.pair([y; 2], u[half], v[half]);
        }
        self.pairs(
            pairs,
            u,
            v,
            red.as_chunks_mut().0,
            green.as_chunks_mut().0,
            blue.as_chunks_mut().0,
        );
    }

    /// As separate arguments, the rows are known not to overlap, so the compiler vectorises this.
    fn pairs(
        &self,
        y: &[Two],
        u: &[u8],
        v: &[u8],
        red: &mut [Two],
        green: &mut [Two],
        blue: &mut [Two],
    ) {
        let (yuv, rgb) = (y.iter().zip(u).zip(v), red.iter_mut().zip(green).zip(blue));
        for (((&y, &u), &v), ((red, green), blue)) in yuv.zip(rgb) {
            [*red, *green, *blue] = self.pair(y, u, v);
        }
    }

    #[inline(always)]
    fn pair(&self, y: Two, u: u8, v: u8) -> [Two; 3] {
        let times =
            |sample: i16, weight: i16| ((i32::from(sample) * i32::from(weight)) >> 16) as i16;
        let centre = |sample: u16, zero: i16| ((sample as i16) << SAMPLE_SHIFT) - zero;
        let (u, v) = (centre(u.into(), CHROMA_ZERO), centre(v.into(), CHROMA_ZERO));
        let y = u16::from_le_bytes(y);
        let even = times(centre(y & 0xff, self.black), self.luma);
        let odd = times(centre(y >> 8, self.black), self.luma);
        let levels = |chroma: i16| {
            let level = |luma: i16| (luma + chroma).clamp(0, 255) as u16;
            (level(even) | level(odd) << 8).to_le_bytes()
        };
        [
            levels(times(v, self.v_red)),
            levels(times(u, self.u_green) + times(v, self.v_green)),
            levels(times(u, self.u_blue)),
        ]
    }
}
