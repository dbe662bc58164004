//! One camera's way into a batch: its size and type there, and the form in which it is cached.

use super::Options;
use super::buffer::Part;
use crate::lerobot::{Dataset, Episode, Error, Images, Result, Source, Table};
use crate::pixels::{Converter, Layout, Picture, Size};
use crate::video::{Decoder, Files, Video};

/// How many episodes are tried for a picture that shows the camera's format.
const PROBES: usize = 8;
const COLOURS: usize = 3;
/// An image is held encoded, decoded, as RGB and in a converter.
const IMAGE_WORK_A_PIXEL: usize = 16;
const LARGEST_PICTURE: usize = 1 << 28;

enum Pixels {
    Bytes,
    /// LeRobot gives images from 0 to 1, even when it gives video as bytes.
    Fractions {
        channels: usize,
    },
    /// The depth of each code.
    Depths(Vec<f32>),
}

/// Room for a frame in the cache.
pub(super) struct Slot {
    pub bytes: Part,
    /// Of a frame that is kept as it was decoded. Otherwise it is RGB, of the batch's size.
    pub layout: Option<Layout>,
}

/// What the first picture showed.
struct Probe {
    size: Size,
    packed_bytes: usize,
    index_bytes: usize,
    decoder_bytes: usize,
}

pub(super) struct Feed {
    pub name: String,
    pub source: Source,
    pub window: Vec<i64>,
    /// One sample's, in the batch.
    pub shape: Vec<usize>,
    size: Size,
    takes_any_size: bool,
    keeps_rgb: bool,
    pixels: Pixels,
    pub slot_bytes: usize,
    pub index_bytes: usize,
    pub decoder_bytes: usize,
}

/// One thread's working memory for conversion.
#[derive(Default)]
pub(super) struct Easel {
    converter: Converter,
    rgb: Vec<u8>,
    codes: Vec<u16>,
}

impl Feed {
    pub fn new(
        (dataset, table, images): (&Dataset, &Table, Option<&Images>),
        number: usize,
        window: Option<&Vec<i64>>,
        options: &Options,
    ) -> Result<Self> {
        let camera = &dataset.cameras[number];
        let name = &camera.name;
        let look = |episode: &Episode| match (camera.source, images) {
            (Source::Video(clip), _) => Probe::of_video(episode, clip),
            (_, images) => {
                Probe::of_image(&images?.get(dataset, table, number, episode.rows.start).ok()?)
            }
        };
        // A file that is damaged, or of another size, is reported at the batch that needs it.
        let mut first = None;
        let mut probes = dataset.episodes.iter().take(PROBES).filter_map(look);
        let agreed = probes.find_map(|probe| match camera.size {
            Some(size) if size != probe.size => {
                first.get_or_insert(probe);
                None
            }
            _ => Some(probe),
        });
        let probe = agreed.or(first).or(camera.size.map(Probe::assumed));
        let probe = probe
            .ok_or_else(|| Error::invalid(format!("{name} cannot be read, and has no shape")))?;

        let size = options.resize.unwrap_or(probe.size);
        if size.height.checked_mul(size.width).is_none_or(|all| all == 0 || all > LARGEST_PICTURE) {
            return Err(Error::invalid(format!("{name} cannot be served at {}", words(size))));
        }
        let (pixels, channels) = match (&camera.depth, camera.source) {
            (Some(_), _) if size != probe.size => {
                let advice = format!("leave it out with exclude=[{name:?}]");
                return Err(Error::invalid(format!(
                    "{name} is depth, which is never resized: {advice}"
                )));
            }
            (Some(info), _) => (Pixels::Depths((options.depths)(&info.to_string())?), 1),
            (_, Source::Images) if camera.is_grey => (Pixels::Fractions { channels: 1 }, 1),
            (_, Source::Images) => (Pixels::Fractions { channels: COLOURS }, COLOURS),
            _ => (Pixels::Bytes, COLOURS),
        };
        // LeRobot drops the time axis of a video's window of one frame.
        let steps =
            window.map(Vec::len).filter(|&steps| steps > 1 || camera.source == Source::Images);
        let keeps_rgb = size != probe.size || camera.source == Source::Images;
        Ok(Self {
            name: name.clone(),
            source: camera.source,
            window: window.cloned().unwrap_or(vec![0]),
            shape: steps.into_iter().chain([channels, size.height, size.width]).collect(),
            size,
            takes_any_size: options.resize.is_some() && camera.depth.is_none(),
            keeps_rgb,
            pixels,
            slot_bytes: if keeps_rgb { COLOURS * size.pixels() } else { probe.packed_bytes },
            index_bytes: probe.index_bytes,
            decoder_bytes: probe.decoder_bytes,
        })
    }

    pub fn is_float(&self) -> bool {
        !matches!(self.pixels, Pixels::Bytes)
    }

    pub fn sample_bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * if self.is_float() { size_of::<f32>() } else { 1 }
    }

    /// Keeps a picture in a slot, if it fits.
    pub fn keep(&self, easel: &mut Easel, picture: &Picture<'_>, slot: &mut Slot) -> bool {
        let layout = picture.layout();
        slot.layout = Some(layout).filter(|_| !self.keeps_rgb);
        if self.check(layout).is_err() {
            false
        } else if self.keeps_rgb {
            easel.converter.convert(picture, self.size, &mut slot.bytes).is_ok()
        } else {
            slot.bytes.get_mut(..layout.packed_bytes()).map(|into| picture.pack(into)).is_some()
        }
    }

    pub fn paint_kept(&self, easel: &mut Easel, slot: &Slot, into: &mut [u8]) -> Result<()> {
        match slot.layout {
            Some(layout) => return self.paint(easel, &Picture::unpack(layout, &slot.bytes), into),
            None if self.is_float() => floats(&slot.bytes, into, fraction),
            None => into.copy_from_slice(&slot.bytes),
        }
        Ok(())
    }

    /// The error does not name the file.
    pub fn paint(&self, easel: &mut Easel, picture: &Picture<'_>, into: &mut [u8]) -> Result<()> {
        self.check(picture.layout())?;
        let Easel { converter, rgb, codes } = easel;
        match &self.pixels {
            Pixels::Bytes => converter.convert(picture, self.size, into).map_err(Error::invalid)?,
            Pixels::Fractions { .. } => {
                rgb.resize(COLOURS * self.size.pixels(), 0);
                converter.convert(picture, self.size, rgb).map_err(Error::invalid)?;
                floats(rgb, into, fraction);
            }
            Pixels::Depths(depths) => {
                codes.resize(self.size.pixels(), 0);
                picture.depth(codes).map_err(Error::invalid)?;
                if codes.iter().max().is_some_and(|&code| usize::from(code) >= depths.len()) {
                    return Err(Error::invalid("its depth codes have more than 12 bits"));
                }
                floats(codes, into, |code| depths[usize::from(code)]);
            }
        }
        Ok(())
    }

    fn check(&self, layout: Layout) -> Result<()> {
        let size = layout.size();
        let is_grey = matches!(self.pixels, Pixels::Fractions { channels: 1 });
        if is_grey && layout.packed_bytes() != size.pixels() {
            let advice = format!("leave it out with exclude=[{:?}]", self.name);
            return Err(Error::invalid(format!("its one channel is not of 8 bits: {advice}")));
        }
        if size != self.size && !self.takes_any_size {
            let (own, others) = (words(size), words(self.size));
            let problem = format!("it is {own}, and the rest of {} is {others}", self.name);
            return Err(Error::invalid(format!("{problem}: pass resize= to make them alike")));
        }
        Ok(())
    }
}

impl Probe {
    fn of_video(episode: &Episode, clip: usize) -> Option<Self> {
        let video = Video::open(&episode.clips[clip].file).ok()?;
        let mut layout = None;
        let note = |_, picture: &Picture<'_>| {
            layout = Some(picture.layout());
            Ok::<_, Error>(())
        };
        Decoder::new().decode(&Files::new(1), &video, &[0], note).ok()?;
        Some(Self {
            size: layout?.size(),
            packed_bytes: layout?.packed_bytes(),
            index_bytes: video.bytes(),
            decoder_bytes: video.decoder_bytes(),
        })
    }

    fn of_image(bytes: &[u8]) -> Option<Self> {
        Some(Self::assumed(Decoder::new().image(bytes).ok()?.layout().size()))
    }

    fn assumed(size: Size) -> Self {
        let pixels = size.height.saturating_mul(size.width).min(LARGEST_PICTURE);
        let (packed_bytes, decoder_bytes) = ((3 * pixels).div_ceil(2), IMAGE_WORK_A_PIXEL * pixels);
        Self { size, packed_bytes, index_bytes: 0, decoder_bytes }
    }
}

fn words(size: Size) -> String {
    format!("{} x {}", size.height, size.width)
}

fn fraction(level: u8) -> f32 {
    f32::from(level) / f32::from(u8::MAX)
}

/// Fills `into`, from the start of `values`.
fn floats<T: Copy>(values: &[T], into: &mut [u8], convert: impl Fn(T) -> f32) {
    for (into, &value) in into.as_chunks_mut().0.iter_mut().zip(values) {
        *into = convert(value).to_ne_bytes();
    }
}
