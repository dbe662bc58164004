//! The measuring loop. It samples often while something rises and seldom while nothing does.

use std::io;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use oomless_diagnose::record::{End, Event, Record, Sample};
use oomless_diagnose::{Forecaster, is_stalled};

use crate::agent::Agent;
use crate::job::{Job, Notice};
use crate::probe::{Pace, Sampler};
use crate::recorder::Recorder;
use crate::text::{Text, merged_clues};

const FAST: Duration = Duration::from_millis(50);
const SLOW: Duration = Duration::from_millis(250);
/// For a job that has been level for a while, with half of its memory free.
const IDLE: Duration = Duration::from_millis(600);
const LEVEL_SECONDS: f64 = 2.0;
/// Sampling stays fast this long after a new peak.
const ALERT_SECONDS: f64 = 0.5;
/// A job with very many processes is sampled less often, to keep within a twentieth of a core.
const FOR_EACH_PROCESS: Duration = Duration::from_millis(1);

pub(crate) struct Watcher<'a> {
    job: &'a Job,
    started: Instant,
    sampler: Sampler,
    agent: Option<Agent>,
    /// Standard error, and standard output if that goes elsewhere.
    output: Vec<Text>,
    urgent_pace: Pace,
    /// The steps and batches of the process that is furthest on.
    progress: (u64, u64),
    peaks: [u64; 5],
    last_peak: f64,
    processes_recorded: f64,
}

impl<'a> Watcher<'a> {
    /// Call this before the job starts.
    pub fn new(job: &'a Job, sampler: Sampler, agent: Option<Agent>, output: Vec<Text>) -> Self {
        Self {
            job,
            started: Instant::now(),
            sampler,
            agent,
            output,
            urgent_pace: Pace::default(),
            progress: (0, 0),
            peaks: [0; 5],
            last_peak: 0.0,
            processes_recorded: 0.0,
        }
    }

    pub fn watch(
        mut self,
        end: Receiver<End>,
        notify: &impl Fn(Notice<'_>),
    ) -> (Record, io::Result<PathBuf>) {
        let mut recorder = Recorder::start(self.job);
        let mut was_stalled = false;
        let mut forecaster = Forecaster::default();
        let end = loop {
            match end.recv_timeout(self.pause(recorder.record())) {
                Ok(end) => break Some(end),
                Err(RecvTimeoutError::Disconnected) => break None,
                Err(RecvTimeoutError::Timeout) => self.look(&mut recorder, None),
            };
            for line in forecaster.news(recorder.record()) {
                notify(Notice::Forecast(&line));
            }
            if !was_stalled && is_stalled(recorder.record()) {
                was_stalled = true;
                notify(Notice::Stalled(recorder.record()));
            }
        };
        self.look(&mut recorder, end.as_ref());
        recorder.finish(end)
    }

    fn pause(&self, record: &Record) -> Duration {
        let Some(last) = record.samples.last() else { return FAST };
        let pause = match self.started.elapsed().as_secs_f64() - self.last_peak {
            ..ALERT_SECONDS => FAST,
            LEVEL_SECONDS.. if last.used.of(record.limits.memory()) < 0.5 => IDLE,
            _ => SLOW,
        };
        pause.max(FOR_EACH_PROCESS * last.processes as u32)
    }

    fn look(&mut self, recorder: &mut Recorder, end: Option<&End>) {
        let seconds = (self.started.elapsed().as_secs_f64() * 1e3).round() / 1e3;
        let mut stirred = false;
        if let Some(agent) = &mut self.agent {
            stirred = agent.read(seconds, self.progress.0);
            let trainers = agent
                .channels
                .values()
                .map(|channel| &channel.process)
                .filter(|process| process.has_trained());
            let counts = trainers.map(|process| (process.steps, process.batches.count));
            self.progress = counts.max().unwrap_or(self.progress);
        }
        let (steps, batches) = self.progress;
        for text in &mut self.output {
            stirred |= text.advance(steps);
        }

        // An error has just been printed. What the process holds now is what it failed with.
        let urgent = stirred
            .then(|| self.urgent_pace.one_part_in(100, || self.sampler.sample(seconds, true)));
        let sample = urgent.flatten().unwrap_or_else(|| self.sampler.sample(seconds, false));
        let channels = self.agent.iter().flat_map(|agent| agent.channels.values());
        let allocators = channels.filter_map(|channel| channel.allocator);
        let allocator = allocators.min_by_key(|card| card.capacity - card.floor);
        let sample = Sample { steps, batches, allocator, ..sample };
        self.note_peaks(&sample);
        recorder.update(Event::Limits(self.sampler.limits.clone()));
        recorder.update(Event::Inventory(self.sampler.inventory.clone()));
        self.record_processes(recorder, &sample, end.is_some());
        recorder.sample(sample, end.is_some());

        if let Some(agent) = &mut self.agent {
            recorder.update(Event::Crashes(agent.crashes.clues(end.is_some()).to_vec()));
        }
        let failed = end.is_some_and(|end| end.exit_code != 0);
        recorder.update(Event::Output(merged_clues(&mut self.output, failed)));
    }

    fn note_peaks(&mut self, sample: &Sample) {
        let now =
            [sample.total().0, sample.data.0, sample.descriptors, sample.threads, sample.mappings];

        for (peak, now) in self
            .peaks
            .iter_mut()
            .zip(now)
            .filter(|(peak, now)| *now > **peak + (**peak / 100).max(4))
        {
            (*peak, self.last_peak) = (now, sample.seconds);
        }
    }

    fn record_processes(&mut self, recorder: &mut Recorder, sample: &Sample, now: bool) {
        let Some(agent) = &mut self.agent else { return };
        let seconds = sample.seconds;
        let due = now || seconds - self.processes_recorded >= (seconds / 20.0).clamp(1.0, 30.0);
        if due {
            self.processes_recorded = seconds;
        }
        let room = self.sampler.limits.memory() - sample.used;
        agent.channels.retain(|_, channel| {
            let usage = self.sampler.usage(channel.process.pid);
            match usage {
                Some(usage) => {
                    channel.process.ended = None;
                    channel.consider_census(usage, room, seconds);
                    let (held, steps) = match channel.process.has_trained() {
                        true => (usage.memory, channel.process.steps),
                        false => (usage.own, sample.steps),
                    };
                    channel.unrecorded.add_host(held, steps, seconds);
                }
                // It may have written since it was read, so it is read once more.
                None if channel.process.ended.is_none() => channel.process.ended = Some(seconds),
                None => {}
            }
            if std::mem::take(&mut channel.has_news) || due || usage.is_none() {
                recorder.update(Event::Process(Box::new(channel.process.clone())));
            }
            let is_last = now || usage.is_none();
            if let Some(new) = channel.unrecorded.take(channel.process.pid, seconds, is_last) {
                recorder.update(Event::Timeline(new));
            }
            channel.process.ended.is_none_or(|ended| ended == seconds)
        });
    }
}
