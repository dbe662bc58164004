//! A thread that decodes frames, keeps those that the cache wants, and writes them into batches.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::PoisonError;
use std::sync::atomic::Ordering::Relaxed;

use super::Shared;
use super::feed::{Easel, Feed, Slot};
use super::queue::Task;
use crate::cache::{Group, Row};
use crate::lerobot::{Episode, Error, Kind, Result, Source};
use crate::locked;
use crate::pixels::Picture;
use crate::video::{Decoder, Fault, Video, VideoError};

/// A longer group is treated in parts of this many frames.
const LONGEST_GROUP: usize = 256;

/// A slot that the cache has given out, and must get back.
struct Loan {
    row: Row,
    slot: Slot,
    is_filled: bool,
}

pub(super) fn work(shared: &Shared) {
    let mut worker = Worker::new(shared);
    let mut queue = locked(&shared.queue);
    while !queue.is_closed {
        let Some(mut task) = queue.claim() else {
            queue = shared.has_work.wait(queue).unwrap_or_else(PoisonError::into_inner);
            continue;
        };
        drop(queue);
        let mut loans = Vec::new();
        let serving = catch_unwind(AssertUnwindSafe(|| worker.serve(&mut task, &mut loans)));
        let outcome = serving.unwrap_or_else(|_| {
            worker = Worker::new(shared);
            Err(worker.blame(&task, task.rows[0], Error::invalid("oomless failed to decode it")))
        });

        queue = locked(&shared.queue);
        let mut may_unblock = !loans.is_empty();
        for Loan { row, slot, is_filled } in loans {
            let cache = &mut queue.caches[task.camera];
            if is_filled { cache.fill(row, slot) } else { cache.abandon(row, slot) }
        }
        if queue.settle(task, outcome.map(|is_done| is_done.then_some(())).transpose()) {
            queue.start(&shared.source);
            shared.has_batch.notify_all();
            may_unblock = true;
        }
        if may_unblock {
            shared.has_work.notify_all();
        }
    }
}

struct Worker<'a> {
    shared: &'a Shared,
    decoder: Decoder,
    easel: Easel,
}

impl<'a> Worker<'a> {
    fn new(shared: &'a Shared) -> Self {
        Self { shared, decoder: Decoder::new(), easel: Easel::default() }
    }

    /// False if another thread has meanwhile begun to decode one of its frames.
    fn serve(&mut self, task: &mut Task, loans: &mut Vec<Loan>) -> Result<bool> {
        let source = &self.shared.source;
        let feed = &source.feeds[task.camera];
        if !missed(task).is_empty() {
            let episode = source.dataset.episode_of(task.rows[0]);
            let is_served = match feed.source {
                Source::Video(clip) => self.decode_video(task, loans, episode, clip)?,
                Source::Images => self.decode_images(task, loans, episode)?,
            };
            if !is_served {
                return Ok(false);
            }
        }
        let length = task.into.len() / task.rows.len();
        for (step, hit) in task.hits.iter().enumerate() {
            let Some(slot) = hit else { continue };
            let painted =
                feed.paint_kept(&mut self.easel, slot, &mut task.into[step * length..][..length]);
            painted.map_err(|error| self.blame(task, task.rows[step], error))?;
        }
        Ok(true)
    }

    /// Asks the cache for slots in the groups that must still be decoded.
    fn borrow(&self, task: &mut Task, groups: &[Group], loans: &mut Vec<Loan>) -> bool {
        let mut queue = locked(&self.shared.queue);
        if queue.is_closed || !queue.look_up(task) {
            return false;
        }
        let (turn, missed) = (queue.advance(task), missed(task));
        for group in groups.iter().filter(|group| missed.iter().any(|row| group.rows.contains(row)))
        {
            let admitted = queue.caches[task.camera].admit(group, turn).into_iter();
            loans.extend(admitted.map(|(row, slot)| Loan { row, slot, is_filled: false }));
            self.shared.decodes.fetch_add(1, Relaxed);
        }
        true
    }

    fn decode_video(
        &mut self,
        task: &mut Task,
        loans: &mut Vec<Loan>,
        episode: &Episode,
        clip: usize,
    ) -> Result<bool> {
        let source = &self.shared.source;
        let place = |row: Row| episode.place(row - episode.rows.start);
        let rows = missed(task);
        let video = source.indexes.get(&episode.clips[clip].file);
        let video = video.map_err(|error| Error::from(error).at(place(rows[0])))?;
        let times = Times { video: &video, start: episode.clips[clip].start, source };
        let mut groups: Vec<Group> = Vec::new();
        for row in rows {
            let frame = times.frame(row).ok_or_else(|| self.blame(task, row, times.error(row)))?;
            if groups.last().is_none_or(|group| !group.rows.contains(&row)) {
                let rows = times.group(row, frame, &episode.rows);
                groups.push(Group { rows, episode: episode.rows.clone() });
            }
        }
        if !self.borrow(task, &groups, loans) {
            return Ok(false);
        }

        let feed = &source.feeds[task.camera];
        let with_frame = |row: Row| Some((times.frame(row)?, row));
        let mut owed: Vec<_> = missed(task).into_iter().filter_map(with_frame).collect();
        let mut extra: Vec<_> = loans.iter().filter_map(|loan| with_frame(loan.row)).collect();
        loop {
            let mut all = [&owed[..], &extra[..]].concat();
            all.sort_unstable();
            all.dedup();
            let mut wanted: Vec<_> = all.iter().map(|&(frame, _)| frame).collect();
            wanted.dedup();
            let decoded = self.decoder.decode(&source.files, &video, &wanted, |frame, picture| {
                for &(_, row) in all.iter().filter(|(other, _)| *other == frame) {
                    deliver(feed, &mut self.easel, picture, row, task, loans)
                        .map_err(|error| error.at(video.path().display()))?;
                    owed.retain(|&(_, other)| other != row);
                }
                Ok::<_, Error>(())
            });
            // Damage to a frame that only the cache wanted belongs to another batch.
            match (decoded, owed.iter().min()) {
                (Err(error), Some(&(_, row))) if extra.is_empty() => {
                    return Err(error.at(place(row)));
                }
                (Err(_), Some(_)) => extra.clear(),
                _ => return Ok(true),
            }
        }
    }

    fn decode_images(
        &mut self,
        task: &mut Task,
        loans: &mut Vec<Loan>,
        episode: &Episode,
    ) -> Result<bool> {
        let alone = |row| Group { rows: row..row + 1, episode: episode.rows.clone() };
        let groups: Vec<_> = missed(task).into_iter().map(alone).collect();
        if !self.borrow(task, &groups, loans) {
            return Ok(false);
        }
        let source = &self.shared.source;
        let images = source.images.as_ref().expect("a camera has images");
        for row in missed(task) {
            let encoded = images.get(&source.dataset, &source.table, task.camera, row);
            let encoded =
                encoded.map_err(|error| error.at(episode.place(row - episode.rows.start)))?;
            let feed = &source.feeds[task.camera];
            let picture = self.decoder.image(&encoded).map_err(Error::invalid);
            picture
                .and_then(|picture| deliver(feed, &mut self.easel, &picture, row, task, loans))
                .map_err(|error| self.blame(task, row, error.at(&feed.name)))?;
        }
        Ok(true)
    }

    /// Names the episode, the frame and the file.
    fn blame(&self, task: &Task, row: Row, error: Error) -> Error {
        let source = &self.shared.source;
        let episode = source.dataset.episode_of(row);
        let file = match source.feeds[task.camera].source {
            Source::Video(clip) => &episode.clips[clip].file,
            Source::Images => &episode.table,
        };
        error.at(file.display()).at(episode.place(row - episode.rows.start))
    }
}

/// The rows that the cache lacks, ascending.
fn missed(task: &Task) -> Vec<Row> {
    let missed = task.rows.iter().zip(&task.hits).filter(|(_, hit)| hit.is_none());
    let mut rows: Vec<_> = missed.map(|(&row, _)| row).collect();
    rows.sort_unstable();
    rows.dedup();
    rows
}

/// Puts a row's picture in the cache and in the batch, wherever it is wanted.
fn deliver(
    feed: &Feed,
    easel: &mut Easel,
    picture: &Picture<'_>,
    row: Row,
    task: &mut Task,
    loans: &mut [Loan],
) -> Result<()> {
    let mut resized = None;
    if let Some(loan) = loans.iter_mut().find(|loan| loan.row == row) {
        loan.is_filled = feed.keep(easel, picture, &mut loan.slot);
        resized = Some(&loan.slot).filter(|slot| loan.is_filled && slot.layout.is_none());
    }
    let length = task.into.len() / task.rows.len();
    for ((into, &own), hit) in task.into.chunks_mut(length).zip(&task.rows).zip(&task.hits) {
        match resized {
            _ if own != row || hit.is_some() => {}
            Some(slot) => feed.paint_kept(easel, slot, into)?,
            None => feed.paint(easel, picture, into)?,
        }
    }
    Ok(())
}

/// Matches an episode's rows to a video's frames.
struct Times<'a> {
    video: &'a Video,
    start: f64,
    source: &'a super::Source,
}

impl Times<'_> {
    fn of(&self, row: Row) -> f64 {
        self.start + f64::from(self.source.table.times[row as usize])
    }

    fn frame(&self, row: Row) -> Option<usize> {
        let frame = self.video.nearest(self.of(row));
        ((self.video.time(frame) - self.of(row)).abs() <= self.source.tolerance).then_some(frame)
    }

    fn error(&self, row: Row) -> Error {
        let (video, time) = (self.video, self.of(row));
        Error::invalid(format!(
            "it has no frame within tolerance_s={} of {time:.4} s. The nearest of its {} frames is \
             at {:.4} s: the video is cut short, or out of step with the table",
            self.source.tolerance,
            video.frames(),
            video.time(video.nearest(time)),
        ))
    }

    /// The rows around `row` whose frames are decoded from the same keyframe as its own.
    fn group(&self, row: Row, frame: usize, episode: &Range<Row>) -> Range<Row> {
        let whole = self.video.group(frame);
        let start = frame - (frame - whole.start) % LONGEST_GROUP;
        let frames = start..whole.end.min(start + LONGEST_GROUP);
        let is_in = |row: &Row| self.frame(*row).is_some_and(|frame| frames.contains(&frame));
        let before = (episode.start..row).rev().take(LONGEST_GROUP).take_while(is_in).count();
        let after = (row + 1..episode.end).take(LONGEST_GROUP).take_while(is_in).count();
        row - before as Row..row + 1 + after as Row
    }
}

impl From<VideoError> for Error {
    fn from(error: VideoError) -> Self {
        let kind = match &error.fault {
            Fault::Io(cause) if cause.kind() == std::io::ErrorKind::NotFound => Kind::Missing,
            Fault::Io(_) | Fault::NoMemory => Kind::System,
            _ => Kind::Invalid,
        };
        Self::new(kind, error)
    }
}
