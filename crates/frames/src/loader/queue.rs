//! The batches being made, their buffers and the caches. All of it is under one lock.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use super::Source;
use super::buffer::{Buffer, Part, Whole};
use super::feed::Slot;
use crate::cache::{Cache, Horizon, Row, Turn, shifted};
use crate::lerobot::Error;

/// Where a batch starts.
#[derive(Clone, PartialEq)]
pub struct Position {
    pub horizon: Horizon,
    pub turn: usize,
}

impl Position {
    pub(super) fn samples(&self, batch_size: usize) -> &[Row] {
        let rest = self.horizon.current.samples().get(self.turn..).unwrap_or_default();
        &rest[..batch_size.min(rest.len())]
    }

    /// The batch after this one, if it is known.
    fn following(&self, batch_size: usize) -> Option<Self> {
        let mut next = Self { horizon: self.horizon.clone(), turn: self.turn + batch_size };
        if next.samples(batch_size).is_empty() {
            next = Self { horizon: Horizon { current: next.horizon.next?, next: None }, turn: 0 };
        }
        (!next.samples(batch_size).is_empty()).then_some(next)
    }
}

/// One sample's frames from one camera.
pub(super) struct Task {
    job: u64,
    /// The sample's place in the batch.
    place: usize,
    pub camera: usize,
    pub rows: Vec<Row>,
    /// For each row, its frame in the cache.
    pub hits: Vec<Option<Arc<Slot>>>,
    pub into: Part,
}

/// One batch.
struct Job {
    id: u64,
    /// None once nobody wants it.
    position: Option<Position>,
    buffers: Vec<Whole>,
    waiting: VecDeque<Task>,
    running: Vec<usize>,
    /// That of the earliest sample, so that it does not depend on the threads.
    error: Option<((usize, usize), Error)>,
}

impl Job {
    fn first_unfinished(&self) -> Option<usize> {
        self.running.iter().copied().chain(self.waiting.front().map(|task| task.place)).min()
    }
}

pub(super) struct Queue {
    pub caches: Vec<Cache<Slot>>,
    /// Each camera's idle buffers.
    shelves: Vec<Vec<Buffer>>,
    jobs: VecDeque<Job>,
    /// The next batch to start.
    cursor: Option<Position>,
    started: u64,
    pub is_closed: bool,
}

impl Queue {
    pub fn new(caches: Vec<Cache<Slot>>) -> Self {
        let shelves = caches.iter().map(|_| Vec::new()).collect();
        Self { caches, shelves, jobs: VecDeque::new(), cursor: None, started: 0, is_closed: false }
    }

    /// How many buffers a camera has, idle or being filled.
    pub fn buffers(&self, camera: usize) -> usize {
        self.shelves[camera].len() + self.jobs.len()
    }

    pub fn shelve(&mut self, camera: usize, buffer: Buffer) {
        self.shelves[camera].push(buffer);
    }

    /// Makes `position` the next batch out. Batches under way are kept if they are the right ones.
    pub fn follow(&mut self, position: &Position, batch_size: usize) {
        let mut cursor = Some(position.clone());
        let mut is_astray = false;
        for job in &mut self.jobs {
            let Some(own) = job.position.take() else { continue };
            is_astray |=
                cursor.as_ref().is_none_or(|at| at.samples(batch_size) != own.samples(batch_size));
            if is_astray {
                job.waiting.clear();
            } else {
                let after = cursor.as_ref().and_then(|at| at.following(batch_size));
                job.position = mem::replace(&mut cursor, after);
            }
        }
        self.cursor = cursor;
        self.drop_unwanted();
    }

    fn drop_unwanted(&mut self) {
        let is_over = |job: &Job| job.position.is_none() && job.running.is_empty();
        while let Some(job) = self.jobs.iter().position(is_over).and_then(|at| self.jobs.remove(at))
        {
            self.shelve_all(job.buffers);
        }
    }

    fn shelve_all(&mut self, buffers: Vec<Whole>) {
        for (shelf, whole) in self.shelves.iter_mut().zip(buffers) {
            shelf.extend(whole.rejoin());
        }
    }

    /// Starts as many batches as there are buffers for.
    pub fn start(&mut self, source: &Source) {
        let batch_size = source.batch_size;
        while self.jobs.len() < source.budget.ahead && self.shelves.iter().all(|of| !of.is_empty())
        {
            let Some(position) = self.cursor.take() else { return };
            self.cursor = position.following(batch_size);
            self.started += 1;
            let samples = position.samples(batch_size);
            let (mut buffers, mut waiting) = (Vec::new(), Vec::new());
            for (camera, (feed, shelf)) in source.feeds.iter().zip(&mut self.shelves).enumerate() {
                let buffer = shelf.pop().expect("no shelf is empty");
                let (whole, parts) = buffer.split(feed.sample_bytes(), samples.len());
                buffers.push(whole);
                for (place, (into, &sample)) in parts.into_iter().zip(samples).enumerate() {
                    let episode = &source.dataset.episode_of(sample).rows;
                    let rows =
                        feed.window.iter().map(|&by| shifted(sample, by, episode).0).collect();
                    waiting.push(Task {
                        job: self.started,
                        place,
                        camera,
                        rows,
                        hits: Vec::new(),
                        into,
                    });
                }
            }
            waiting.sort_by_key(|task| task.place);
            self.jobs.push_back(Job {
                id: self.started,
                position: Some(position),
                buffers,
                waiting: waiting.into(),
                running: Vec::new(),
                error: None,
            });
        }
    }

    /// The first task that needs no frame which another thread is decoding.
    pub fn claim(&mut self) -> Option<Task> {
        let caches = &self.caches;
        let mut task = self.jobs.iter_mut().find_map(|job| {
            let at = job.waiting.iter().position(|task| !is_blocked(caches, task))?;
            let task = job.waiting.remove(at)?;
            job.running.push(task.place);
            Some(task)
        })?;
        self.look_up(&mut task);
        Some(task)
    }

    /// Finds a task's frames in the cache. False if it should be put back, to wait for one.
    pub fn look_up(&mut self, task: &mut Task) -> bool {
        task.hits = task.rows.iter().map(|&row| self.caches[task.camera].get(row)).collect();
        !is_blocked(&self.caches, task)
    }

    /// Brings a task's cache up to date, and gives the task's turn.
    pub fn advance(&mut self, task: &Task) -> Turn {
        let unfinished = |job: &'_ Job| Some(job.position.as_ref()?.turn + job.first_unfinished()?);
        if let Some((job, now)) = self.jobs.iter().find_map(|job| Some((job, unfinished(job)?)))
            && let Some(position) = &job.position
        {
            self.caches[task.camera].advance(&position.horizon, now as Turn);
        }
        let own =
            self.jobs.iter().find(|job| job.id == task.job).and_then(|job| job.position.as_ref());
        own.map_or(Turn::MAX, |position| (position.turn + task.place) as Turn)
    }

    /// Ends a thread's hold on a task, which waits again if it has no outcome.
    /// True if that finishes a batch or frees its buffers.
    pub fn settle(&mut self, mut task: Task, outcome: Option<Result<(), Error>>) -> bool {
        let Some(job) = self.jobs.iter_mut().find(|job| job.id == task.job) else { return false };
        if let Some(at) = job.running.iter().position(|&place| place == task.place) {
            job.running.swap_remove(at);
        }
        let key = (task.place, task.camera);
        match outcome {
            None if job.position.is_some() => {
                task.hits.clear();
                let at = job.waiting.partition_point(|other| other.place < task.place);
                job.waiting.insert(at, task);
                return false;
            }
            Some(Err(error)) if job.error.as_ref().is_none_or(|(other, _)| key < *other) => {
                job.waiting.retain(|other| (other.place, other.camera) < key);
                job.error = Some((key, error));
            }
            _ => {}
        }
        drop(task);
        let is_finished = job.first_unfinished().is_none();
        self.drop_unwanted();
        is_finished
    }

    /// The next batch's buffers, if it is finished.
    pub fn finish(&mut self) -> Option<Result<Vec<Buffer>, Error>> {
        let at = self.jobs.iter().position(|job| job.position.is_some())?;
        if self.jobs[at].first_unfinished().is_some() {
            return None;
        }
        let Job { buffers, error, .. } = self.jobs.remove(at)?;
        if let Some((_, error)) = error {
            self.shelve_all(buffers);
            return Some(Err(error));
        }
        Some(Ok(buffers
            .into_iter()
            .map(|whole| whole.rejoin().expect("no task is left"))
            .collect()))
    }
}

fn is_blocked(caches: &[Cache<Slot>], task: &Task) -> bool {
    task.rows.iter().any(|&row| caches[task.camera].is_being_filled(row))
}
