//! `read_frames`: chosen frames of one file, as one array.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::thread;

use super::stash::Worker;
use super::{Fault, Files, Stash, Video, VideoError};
use crate::pixels::Size;

/// Starting a thread costs about as much as decoding a tenth of this.
const PIXELS_FOR_A_THREAD: usize = 200_000;
/// A thread takes its work in about this many pieces, so that all end together.
const PIECES_FOR_A_THREAD: usize = 8;

pub enum Which {
    /// A negative one counts from the end.
    Indices(Vec<i64>),
    /// The frame on screen at each of these seconds.
    PlayingAt(Vec<f64>),
    /// The frame that starts nearest to each.
    Nearest(Vec<f64>),
}

pub struct Request<'a> {
    pub path: &'a Path,
    pub which: Which,
    pub resize: Option<Size>,
    pub threads: Option<usize>,
    /// Height x width x 3, in place of 3 x height x width.
    pub channels_last: bool,
}

/// Fills what `allocate` gives for a number of frames of a size, and returns it.
pub fn read_frames<B: AsMut<[u8]>, E: From<VideoError>>(
    stash: &Stash,
    request: &Request<'_>,
    mut allocate: impl FnMut(usize, Size) -> Result<B, E>,
) -> Result<B, E> {
    let video = stash.video(request.path).map_err(|error| {
        let first = match &request.which {
            Which::Indices(indices) => indices.first().and_then(|&index| index.try_into().ok()),
            _ => None,
        };
        VideoError { frame: first, ..error }
    })?;
    let frames = choose(&video, &request.which).map_err(|fault| fault.at(request.path, None))?;
    let mut job = Job {
        stash,
        video: &video,
        files: Files::new(1),
        size: request.resize.unwrap_or(video.size()),
        threads: request.threads.unwrap_or(stash.threads).max(1),
        channels_last: request.channels_last,
        may_resize: request.resize.is_some(),
        has_misfit: AtomicBool::new(false),
    };
    let mut array = allocate(frames.len(), job.size)?;
    job.fill(&frames, array.as_mut())?;
    // A container can be wrong about the size. The first frame has the true one.
    if *job.has_misfit.get_mut() {
        stash.with_worker(job.threads, |worker| {
            worker.decoder.decode(&job.files, &video, &[0], |_, picture| {
                job.size = picture.layout().size();
                Ok::<_, VideoError>(())
            })
        })?;
        job.may_resize = true;
        drop(array);
        array = allocate(frames.len(), job.size)?;
        job.fill(&frames, array.as_mut())?;
    }
    Ok(array)
}

fn choose(video: &Video, which: &Which) -> Result<Vec<usize>, Fault> {
    let (frames, start, end) = (video.frames(), video.time(0), video.end());
    let outside = |seconds| Fault::NoSuchTime { seconds, frames, start, end };
    // Datasets store times in 32 bits, which may round one to just before its frame.
    let slack = |seconds: f64| seconds.abs() * f64::from(f32::EPSILON);
    let by_index = |&index: &i64| {
        let frame = usize::try_from(if index < 0 { index + frames as i64 } else { index });
        frame.ok().filter(|&frame| frame < frames).ok_or(Fault::NoSuchFrame { index, frames })
    };
    let playing_at = |&seconds: &f64| {
        let late = seconds + slack(seconds);
        (start <= late && seconds < end).then(|| video.playing_at(late)).ok_or(outside(seconds))
    };
    let nearest = |&seconds: &f64| {
        let early = start - (end - start) / frames as f64;
        let is_near = (early..=end + slack(end)).contains(&seconds);
        is_near.then(|| video.nearest(seconds)).ok_or(outside(seconds))
    };
    match which {
        Which::Indices(indices) => indices.iter().map(by_index).collect(),
        Which::PlayingAt(times) => times.iter().map(playing_at).collect(),
        Which::Nearest(times) => times.iter().map(nearest).collect(),
    }
}

/// A frame's number, and a place that it goes to.
type Slot<'a> = (usize, &'a mut [u8]);

struct Job<'a> {
    stash: &'a Stash,
    video: &'a Video,
    files: Files,
    size: Size,
    threads: usize,
    channels_last: bool,
    may_resize: bool,
    /// A frame of another size was left out.
    has_misfit: AtomicBool,
}

impl Job<'_> {
    fn fill(&self, frames: &[usize], array: &mut [u8]) -> Result<(), VideoError> {
        let places = array.chunks_exact_mut(3 * self.size.pixels());
        let mut slots: Vec<Slot<'_>> = frames.iter().copied().zip(places).collect();
        slots.sort_by_key(|slot| slot.0);
        let (pieces, decodes) = self.divide(&mut slots);
        let worthwhile = decodes * self.video.size().pixels() / PIXELS_FOR_A_THREAD;
        let wanted = pieces.len().min(worthwhile).saturating_sub(1);
        let helpers = self.stash.helpers(wanted, self.threads - 1);

        let queue = Mutex::new(pieces.into_iter());
        let lock = || queue.lock().unwrap_or_else(PoisonError::into_inner);
        let next = || lock().next();
        let work = || {
            self.stash.with_worker(self.threads, |worker| {
                while let Some(piece) = next() {
                    self.decode(worker, piece).inspect_err(|_| lock().by_ref().for_each(drop))?;
                }
                Ok(())
            })
        };
        thread::scope(|scope| {
            // At a limit on threads, this one does all the work.
            let start = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
            let started: Vec<_> = (0..helpers.count).map_while(start).collect();
            let own: Result<(), VideoError> = work();
            let theirs = started.into_iter().map(|helper| {
                helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            });
            let errors = theirs.chain([own]).filter_map(Result::err);
            errors.min_by_key(|error| error.frame).map_or(Ok(()), Err)
        })
    }

    /// Cuts sorted slots into pieces of whole groups, and counts the frames to decode.
    fn divide<'s, 'a>(&self, mut slots: &'s mut [Slot<'a>]) -> (Vec<&'s mut [Slot<'a>]>, usize) {
        let start = |slot: &Slot<'_>| self.video.group(slot.0).start;
        let groups: Vec<_> = slots
            .chunk_by(|a, b| start(a) == start(b))
            .map(|group| (group.len(), group[group.len() - 1].0 + 1 - start(&group[0])))
            .collect();
        let count = if self.threads == 1 { 1 } else { self.threads * PIECES_FOR_A_THREAD };
        let pieces = groups.chunks(groups.len().div_ceil(count).max(1)).filter_map(|piece| {
            slots.split_off_mut(..piece.iter().map(|(slots, _)| slots).sum::<usize>())
        });
        (pieces.collect(), groups.iter().map(|(_, decodes)| decodes).sum())
    }

    fn decode(&self, worker: &mut Worker, piece: &mut [Slot<'_>]) -> Result<(), VideoError> {
        let mut wanted: Vec<_> = piece.iter().map(|slot| slot.0).collect();
        wanted.dedup();
        let mut repeats = piece.chunk_by_mut(|a, b| a.0 == b.0).peekable();
        worker.decoder.decode(&self.files, self.video, &wanted, |frame, picture| {
            let Some([(_, first), others @ ..]) = repeats.next_if(|slots| slots[0].0 == frame)
            else {
                return Ok(());
            };
            if picture.layout().size() != self.size && !self.may_resize {
                self.has_misfit.store(true, Ordering::Relaxed);
                return Ok(());
            }
            let converted = match self.channels_last {
                true => worker.converter.convert_interleaved(picture, self.size, first),
                false => worker.converter.convert(picture, self.size, first),
            };
            converted.map_err(|fault| fault.at(self.video.path(), Some(frame)))?;
            others.iter_mut().for_each(|(_, other)| other.copy_from_slice(first));
            Ok(())
        })
    }
}
