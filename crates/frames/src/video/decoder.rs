//! Decodes chosen frames of any video, and still images.

use std::ffi::CStr;
use std::fs::File;
use std::mem;
use std::sync::Arc;

use super::ffmpeg::{Codec, Frame, Received};
use super::run::{Aim, Run};
use super::scan::Access;
use super::source::Source;
use super::{Fault, Files, Video, VideoError};
use crate::pixels::Picture;

/// Codecs that are kept open, for cameras that differ.
const CODECS: usize = 3;
/// Some keyframes are not whole pictures. Earlier ones are tried, up to this many packets back.
const RETRY_PACKETS: usize = 600;
/// How many groups back each attempt starts.
const ATTEMPTS: [usize; 4] = [0, 1, 8, RETRY_PACKETS];
const IMAGE_FORMATS: [(&[u8], &CStr); 2] = [(b"\x89PNG", c"png"), (b"\xff\xd8\xff", c"mjpeg")];

/// What a codec can be used for.
#[derive(PartialEq)]
enum Purpose {
    Streams(Vec<u8>),
    Video(u64),
    Images(&'static CStr),
}

/// A decoder for one thread. It starts none of its own.
#[derive(Default)]
pub struct Decoder {
    run: Run,
    /// The first is the one in use.
    codecs: Vec<(Purpose, Codec)>,
    source: Source,
    /// The video and the frame that were wanted last.
    last: Option<(u64, usize)>,
    image: Option<Frame>,
}

impl Decoder {
    pub fn new() -> Self {
        Self::default()
    }

    /// Calls `each` in ascending order: for every wanted frame, and for others that had to be decoded.
    ///
    /// `wanted` must ascend strictly.
    pub fn decode<E: From<VideoError>>(
        &mut self,
        files: &Files,
        video: &Video,
        wanted: &[usize],
        mut each: impl FnMut(usize, &Picture<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        assert!(wanted.is_sorted_by(|a, b| a < b), "the wanted frames must ascend");
        let (Some(&first), Some(&last)) = (wanted.first(), wanted.last()) else { return Ok(()) };
        let frames = video.frames();
        if last >= frames {
            let fault = Fault::NoSuchFrame { index: last as i64, frames };
            return Err(fault.at(video.path(), Some(last)).into());
        }
        let file = files.get(video).map_err(|fault| fault.at(video.path(), Some(first)))?;
        // A caller that has moved forward within a group will probably do so again.
        let is_playing = self.last.replace((video.id, last)).is_some_and(|(id, before)| {
            id == video.id && before < first && video.group(first).start <= before + 1
        });

        let mut unseen = 0;
        for (n, &target) in wanted.iter().enumerate() {
            let afterwards = Some(last + 1).filter(|&next| is_playing && next < frames);
            let aim = Aim { target, then: wanted.get(n + 1).copied().or(afterwards) };
            let mut attempts = attempts(video, target);
            let mut start = if self.run.reaches(video, target) { None } else { attempts.next() };
            let mut first_fault = None;
            loop {
                match self.next(video, &file, start.take(), aim) {
                    Ok((number, picture)) => {
                        if number >= unseen {
                            unseen = number + 1;
                            each(number, &picture)?;
                        }
                        if number == target {
                            break;
                        }
                        self.run.pop();
                    }
                    Err(fault) => {
                        self.run.stop();
                        start = attempts.next().filter(|_| matches!(fault, Fault::Corrupt(_)));
                        // Damage may stay in a codec, and this fault may be an earlier file's.
                        self.run.has_changed_codec |= first_fault.is_none() || start.is_none();
                        let fault = first_fault.get_or_insert(fault);
                        if start.is_none() {
                            return Err(fault.clone().at(video.path(), Some(target)).into());
                        }
                    }
                }
            }
        }
        Ok(())
    }

    /// The run's next sound frame, up to the target. `start` begins a new run at that group.
    fn next(
        &mut self,
        video: &Video,
        file: &Arc<File>,
        start: Option<usize>,
        aim: Aim,
    ) -> Result<(usize, Picture<'_>), Fault> {
        if let Some(group) = start {
            let parameters = &video.parameters;
            let purpose = match (&parameters.signature, video.access) {
                (Some(signature), Access::Direct) => Purpose::Streams(signature.clone()),
                _ => Purpose::Video(video.id),
            };
            self.choose(purpose, || Codec::for_stream(parameters))?;
            self.run.start(video, group);
        }
        while self.run.front(video).is_none() {
            let source = &mut self.source;
            self.run
                .advance(video, &mut self.codecs[0].1, aim, |n| source.fetch(video, file, n))?;
        }
        match self.run.front(video) {
            Some((number, frame)) if number <= aim.target => {
                Ok((number, frame.picture(video.parameters.turns, false)?))
            }
            _ => Err(self.run.missing(video, aim.target)),
        }
    }

    /// Ends the run, and puts first a codec that is ready for a new one.
    fn choose(
        &mut self,
        purpose: Purpose,
        open: impl FnOnce() -> Result<Codec, Fault>,
    ) -> Result<(), Fault> {
        self.run.stop();
        if mem::take(&mut self.run.has_changed_codec) && !self.codecs.is_empty() {
            self.codecs.remove(0);
        }
        // One at rest keeps its pool of frames, but no references into it.
        if let Some((_, codec)) = self.codecs.first_mut() {
            codec.flush();
        }
        match self.codecs.iter().position(|(other, _)| *other == purpose) {
            Some(found) => self.codecs[..=found].rotate_right(1),
            None => {
                self.codecs.truncate(CODECS - 1);
                self.codecs.insert(0, (purpose, open()?));
            }
        }
        Ok(())
    }

    /// Decodes a PNG or a JPEG.
    pub fn image(&mut self, bytes: &[u8]) -> Result<Picture<'_>, Fault> {
        let format = IMAGE_FORMATS.iter().find(|(start, _)| bytes.starts_with(start));
        let &(_, name) = format.ok_or(Fault::NotImage)?;
        self.choose(Purpose::Images(name), || Codec::for_images(name))?;
        let (codec, packet) = (&mut self.codecs[0].1, self.source.copy(bytes)?);
        let frame = self.image.take().map_or_else(Frame::new, Ok)?;
        let frame = self.image.insert(frame);
        frame.clear();
        codec.send(Some(packet))?;
        match codec.receive(frame)? {
            Received::Frame if !frame.is_concealed() => frame.picture(0, true),
            _ => Err(Fault::Corrupt("it gives no picture".into())),
        }
    }
}

/// The groups to start from for a frame, in turn. One may come twice, because a codec
/// learns how far frames are reordered by dropping one.
fn attempts(video: &Video, frame: usize) -> impl Iterator<Item = usize> {
    let (groups, own) = (&video.tables.groups, video.tables.group_of(frame));
    let earliest = (groups[own].packet as usize).saturating_sub(RETRY_PACKETS);
    let limit = groups.partition_point(|group| (group.packet as usize) < earliest);
    ATTEMPTS.into_iter().map(move |back| own.saturating_sub(back).max(limit))
}
