//! Keeps the run record in memory and on disk. If the disk fails, it goes on in memory.

use std::env;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process;

use oomless_diagnose::record::{self, End, Event, Header, Record, Sample};
use serde::Serialize;

use crate::job::Job;
use crate::secrets::{self, Secrets};

/// When this much has been added to the file, it is written again without what was superseded.
const MOST_APPENDED: usize = 4 << 20;

fn runs_folder() -> Option<PathBuf> {
    let state =
        env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|state| state.is_absolute());
    Some(state.or_else(|| Some(env::home_dir()?.join(".local/state")))?.join("oomless/runs"))
}

/// The record of the run that started last, of those in the user's state folder.
pub fn newest_record() -> Option<PathBuf> {
    let paths = fs::read_dir(runs_folder()?).ok()?.flatten().map(|entry| entry.path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "jsonl")).max()
}

pub(crate) struct Recorder {
    record: Record,
    file: io::Result<(File, PathBuf)>,
    appended: usize,
    secrets: Secrets,
    /// The newest sample, if it was too like the one before to keep.
    skipped: Option<Sample>,
}

impl Recorder {
    pub fn start(job: &Job) -> Self {
        let now = jiff::Timestamp::now();
        let host = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
        let name = format!("{}-{}.jsonl", now.strftime("%Y%m%d-%H%M%S%.3f"), process::id());
        let header = job.attempt.header.clone().unwrap_or_else(|| Header {
            oomless_record: record::VERSION,
            started: now.strftime("%Y-%m-%dT%H:%M:%SZ").to_string(),
            host,
            command: secrets::outline(&job.command),
        });
        let path = match &job.record {
            Some(folder)
                if folder.is_dir() || folder.as_os_str().as_encoded_bytes().ends_with(b"/") =>
            {
                Some(folder.join(name))
            }
            Some(file) => Some(file.clone()),
            None => runs_folder().map(|folder| folder.join(name)),
        };
        let file =
            path.ok_or_else(|| io::Error::other("there is no home folder")).and_then(|path| {
                path.parent().map(fs::create_dir_all).transpose()?;
                let mut file = File::options()
                    .write(true)
                    .create(true)
                    .truncate(true)
                    .mode(0o600)
                    .open(&path)?;
                // The lock tells a reader that the job is still running.
                file.try_lock().ok();
                write_line(&mut file, &header)?;
                Ok((file, path))
            });
        let secrets = Secrets::of(env::vars_os(), &job.command);
        let mut recorder = Self {
            record: Record { header, ..Record::default() },
            file,
            appended: 0,
            secrets,
            skipped: None,
        };
        recorder.update(Event::Restarts(job.attempt.restarts.clone()));
        recorder
    }

    pub fn record(&self) -> &Record {
        &self.record
    }

    /// Keeps a sample that differs from the last, with the one before it, or that comes long after.
    pub fn sample(&mut self, sample: Sample, is_last: bool) {
        let last = self.record.samples.last();
        let differs = last.is_none_or(|last| differ(last, &sample));
        let is_due = last
            .is_some_and(|last| sample.seconds - last.seconds >= (sample.seconds / 100.0).min(5.0));
        let skipped = self.skipped.take();
        if differs || is_due || is_last {
            for sample in skipped.filter(|_| differs).into_iter().chain([sample]) {
                self.append(Event::Sample(sample));
            }
        } else {
            self.skipped = Some(sample);
        }
    }

    /// Records a part, less any secrets, if it has changed.
    pub fn update(&mut self, mut event: Event) {
        self.secrets.remove_from(&mut event);
        let record = &self.record;
        let is_known = match &event {
            Event::Limits(limits) => *limits == record.limits,
            Event::Process(process) => record.processes.get(&process.pid) == Some(process),
            Event::Inventory(inventory) => *inventory == record.inventory,
            Event::Output(clues) => *clues == record.output,
            Event::Crashes(clues) => *clues == record.crashes,
            Event::Restarts(restarts) => *restarts == record.restarts,
            Event::Sample(_)
            | Event::Timeline(_)
            | Event::End(_)
            | Event::Rehearsal(_)
            | Event::Checkup(_) => false,
        };
        if !is_known {
            self.append(event);
        }
    }

    pub fn finish(mut self, end: Option<End>) -> (Record, io::Result<PathBuf>) {
        let written = end.map(|end| self.append(Event::End(end)));
        let stored = match (self.file, written) {
            (Ok(_), Some(Some(error))) => Err(error),
            (file, _) => file.map(|(_, path)| path),
        };
        (self.record, stored)
    }

    /// Returns the error, if the file now lacks something.
    fn append(&mut self, event: Event) -> Option<io::Error> {
        let written = self.file.as_mut().ok().map(|(file, _)| write_line(file, &event));
        self.record.apply(event);
        // A failed write counts as a full file, so it is all written again once there is room.
        self.appended = self.appended.saturating_add(written?.unwrap_or(usize::MAX));
        let (file, path) = self.file.as_mut().ok().filter(|_| self.appended > MOST_APPENDED)?;
        match rewrite(&self.record, path) {
            Ok(new) => (*file, self.appended) = (new, 0),
            Err(error) => return Some(error),
        }
        None
    }
}

/// Adds to a record that is finished.
pub(crate) fn add_to(path: PathBuf, event: &Event) -> io::Result<PathBuf> {
    write_line(&mut File::options().append(true).open(&path)?, event).map(|_| path)
}

fn write_line(file: &mut impl Write, value: &impl Serialize) -> io::Result<usize> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    file.write_all(&line).map(|()| line.len())
}

/// Replaces the file in one step, so that a reader or a crash never finds it half written.
fn rewrite(record: &Record, path: &Path) -> io::Result<File> {
    let path = fs::canonicalize(path)?;
    let folder = path
        .parent()
        .filter(|_| path.is_file())
        .ok_or_else(|| io::Error::other("it is not a plain file"))?;
    let mut new = BufWriter::new(tempfile::NamedTempFile::new_in(folder)?);
    new.get_ref().as_file().try_lock().ok();
    write_line(&mut new, &record.header)?;
    for event in record.events() {
        write_line(&mut new, &event)?;
    }
    Ok(new.into_inner()?.persist(path)?)
}

fn differ(a: &Sample, b: &Sample) -> bool {
    let measures = |sample: &Sample| {
        let Sample { used, data, shm, descriptors, threads, mappings, .. } = *sample;
        let gpus = sample.gpus.iter().map(|gpu| gpu.used.0).sum();
        [sample.total().0, used.0, data.0, shm.0, descriptors, threads, mappings, gpus]
    };
    let counters = |sample: &Sample| {
        (sample.processes, sample.oom_kills, sample.refused_tasks, sample.steps > 0)
    };
    counters(a) != counters(b)
        || measures(a).into_iter().zip(measures(b)).any(|(a, b)| a.abs_diff(b) > a / 200)
}

#[cfg(test)]
mod tests {
    use oomless_diagnose::Bytes;

    use super::*;

    #[test]
    fn a_month_of_samples_stays_small_and_keeps_its_spike() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("run.jsonl");
        let mut recorder = Recorder::start(&Job {
            command: vec!["true".into()],
            record: Some(path.clone()),
            ..Job::default()
        });
        let mut largest = 0;
        for index in 0..60_000 {
            let memory = Bytes::mib(if index == 777 { 9000 } else { 100 + index % 50 });
            recorder.sample(
                Sample { seconds: index as f64 * 45.0, memory, ..Sample::default() },
                false,
            );
            largest = largest.max(fs::metadata(&path).unwrap().len());
        }
        let (kept, stored) = recorder.finish(Some(End::default()));
        assert!(largest < 8 << 20, "{largest}");
        let read = Record::read(File::open(stored.unwrap()).unwrap()).unwrap();
        assert_eq!(read, kept);
        assert_eq!(read.samples.iter().map(Sample::total).max(), Some(Bytes::mib(9000)));
    }
}
