//! Finds the newest whole checkpoint. Files are only ever opened for reading.

mod file;
mod folder;
mod name;
mod pickle;

use std::cell::OnceCell;
use std::path::{self, Path, PathBuf};
use std::str::FromStr;
use std::time::SystemTime;
use std::{env, fs};

use oomless_diagnose::record::PassedOver;

use name::Place;

#[derive(Clone, Debug, PartialEq)]
enum State {
    Whole,
    /// With the reason.
    Cut(String),
    /// Of no format that we can check.
    Unknown,
}

/// Where a job keeps its checkpoints.
#[derive(Clone, Debug)]
pub struct Glob(String);

impl FromStr for Glob {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() || text.contains("://") {
            return Err("give a pattern of local paths, such as 'out/checkpoint-*'".into());
        }
        // The quotes that keep the pattern from the shell keep the tilde from it too.
        let text = match text.strip_prefix("~/").zip(env::home_dir()) {
            Some((rest, home)) => {
                format!("{}/{rest}", glob::Pattern::escape(&home.to_string_lossy()))
            }
            None => text.to_owned(),
        };
        glob::glob(&text).map_err(|error| error.msg.to_owned())?;
        Ok(Self(text))
    }
}

/// One save: the same path with another time is another.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Checkpoint {
    /// Absolute.
    pub path: PathBuf,
    written: SystemTime,
}

struct Candidate {
    checkpoint: Checkpoint,
    place: Place,
    is_temporary: bool,
    has_likely_name: bool,
    /// What a folder holds, less temporary files.
    files: Vec<PathBuf>,
    state: OnceCell<State>,
}

#[derive(Debug, Default)]
pub(crate) struct Choice {
    pub checkpoint: Option<Checkpoint>,
    /// It was there before this run began.
    pub is_older: bool,
    /// It is of a format that cannot be checked.
    pub is_unchecked: bool,
    pub passed_over: Vec<PassedOver>,
}

pub(crate) struct Checkpoints<'a> {
    glob: &'a Glob,
    /// Known by their own times, since a file server's clock need not agree with ours.
    older: Vec<Checkpoint>,
    unloadable: Vec<Checkpoint>,
}

impl<'a> Checkpoints<'a> {
    /// Call this before the job starts.
    pub fn new(glob: &'a Glob) -> Self {
        let older = glob.matches().into_iter().map(|found| found.checkpoint).collect();
        Self { glob, older, unloadable: Vec::new() }
    }

    pub fn count_older(&self) -> usize {
        self.older.len()
    }

    pub fn distrust(&mut self, checkpoint: Checkpoint) {
        self.unloadable.push(checkpoint);
    }

    pub fn choose(&self) -> Choice {
        let (older, own): (Vec<_>, Vec<_>) = self
            .glob
            .matches()
            .into_iter()
            .partition(|found| self.older.contains(&found.checkpoint));
        // A run that has saved an earlier step than theirs is not the one that they are of.
        let is_foreign = |old: &Candidate| {
            own.iter().any(|new| new.place.series == old.place.series && new.place < old.place)
        };
        let older = older.into_iter().filter(|old| !is_foreign(old)).collect();
        let (own, older) = (newest_first(own), newest_first(older));
        // Beside real checkpoints, a file of an unknown format is a log or the like.
        let any_known = || {
            let mut all = own.iter().chain(&older);
            all.any(|found| !found.is_temporary && *found.state() == State::Whole)
        };

        let mut choice = Choice::default();
        for (group, is_older) in [(&own, false), (&older, true)] {
            for (index, found) in group.iter().enumerate() {
                let why = match found.state() {
                    _ if self.unloadable.contains(&found.checkpoint) => {
                        Some("the job could not load it".into())
                    }
                    State::Cut(why) => Some(why.clone()),
                    State::Unknown if !found.has_likely_name || any_known() => {
                        Some("it is of no known format".into())
                    }
                    _ if found.is_unfinished_by_a_trainer(group) => {
                        Some("it lacks trainer_state.json".into())
                    }
                    _ => found.lacks(&group[index + 1..]),
                };
                let Some(why) = why else {
                    let checkpoint = Some(found.checkpoint.clone());
                    let is_unchecked = *found.state() == State::Unknown;
                    return Choice { checkpoint, is_older, is_unchecked, ..choice };
                };
                let path = found.checkpoint.path.display().to_string();
                choice.passed_over.push(PassedOver { path, why });
            }
        }
        choice
    }
}

impl Glob {
    fn matches(&self) -> Vec<Candidate> {
        let pattern = Path::new(&self.0);
        // Numbers in the folders that all matches share say nothing of any one.
        let is_fixed = |folder: &&Path| !folder.to_string_lossy().contains(['*', '?', '[']);
        let shared = pattern
            .ancestors()
            .skip(1)
            .find(is_fixed)
            .map_or(0, |folder| folder.iter().filter(|part| *part != ".").count());
        let is_hidden = |path: &Path| name::of(path).starts_with('.');
        let paths = glob::glob(&self.0).into_iter().flatten().flatten();
        let paths: Vec<_> = paths.filter(|path| !is_hidden(path) || is_hidden(pattern)).collect();
        // A link such as `last` adds nothing if what it points to is matched too.
        let real = paths.iter().filter(|path| !is_link(path));
        let real: Vec<_> = real.filter_map(|path| path.canonicalize().ok()).collect();
        let is_alias =
            |path: &Path| is_link(path) && path.canonicalize().is_ok_and(|to| real.contains(&to));
        let paths = paths.iter().filter(|path| !is_alias(path));
        paths.filter_map(|path| Candidate::at(path, shared)).collect()
    }
}

/// A path that ends in a slash would be followed.
fn is_link(path: &Path) -> bool {
    path.components().as_path().is_symlink()
}

impl Candidate {
    fn at(path: &Path, shared: usize) -> Option<Self> {
        // Opening a pipe would never return.
        let metadata = fs::metadata(path).ok().filter(|found| found.is_file() || found.is_dir())?;
        let files = folder::list(path);
        let written = files.values().max().copied().or(metadata.modified().ok())?;
        let own: PathBuf = path.iter().filter(|part| *part != ".").skip(shared).collect();
        Some(Self {
            checkpoint: Checkpoint { path: path::absolute(path.components()).ok()?, written },
            place: Place::of(&own),
            is_temporary: name::is_temporary(name::of(path).as_ref().as_ref()),
            has_likely_name: name::suggests_a_checkpoint(&own),
            files: files.into_keys().filter(|file| !name::is_temporary(file)).collect(),
            state: OnceCell::new(),
        })
    }

    fn state(&self) -> &State {
        let path = &self.checkpoint.path;
        self.state.get_or_init(|| match path {
            _ if self.is_temporary => State::Cut("it is a temporary file".into()),
            _ if path.is_dir() => folder::inspect(path),
            _ if fs::metadata(path).is_ok_and(|file| file.len() == 0) => {
                State::Cut("it is empty".into())
            }
            _ => folder::inspect_file(path),
        })
    }

    /// If another has just the same files, they are all that this job saves.
    fn is_unfinished_by_a_trainer(&self, all: &[Self]) -> bool {
        folder::is_bare_model(&self.checkpoint.path, &self.files)
            && all.iter().filter(|other| other.files == self.files).count() == 1
    }

    /// A folder of any layout was cut off if it has only some of the files of the one before it.
    fn lacks(&self, earlier: &[Self]) -> Option<String> {
        let mut series = earlier.iter().filter(|other| other.place.series == self.place.series);
        let before = series.find(|other| !matches!(other.state(), State::Cut(_)))?;
        let missing = before.files.iter().find(|file| !self.files.contains(file))?;
        self.files.iter().all(|file| before.files.contains(file)).then(|| {
            let other = name::of(&before.checkpoint.path);
            format!("it lacks {}, which {other} has", missing.display())
        })
    }
}

/// By number within a series, and by time between one series and another.
fn newest_first(mut all: Vec<Candidate>) -> Vec<Candidate> {
    all.sort_by_cached_key(|found| (found.place.clone(), found.checkpoint.written));
    let mut series: Vec<Vec<Candidate>> = Vec::new();
    for found in all {
        match series.last_mut().filter(|last| last[0].place.series == found.place.series) {
            Some(last) => last.push(found),
            None => series.push(vec![found]),
        }
    }
    let time = |series: &&mut Vec<Candidate>| series.last().map(|last| last.checkpoint.written);
    std::iter::from_fn(|| series.iter_mut().max_by_key(time)?.pop()).collect()
}
