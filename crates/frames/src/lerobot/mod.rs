//! LeRobot datasets, v3.0 and v2.1: their metadata, tables and embedded images.

mod columns;
mod episodes;
mod error;
mod images;
mod info;
mod location;
mod schema;
mod store;
mod table;

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

pub use episodes::Episode;
pub use error::{Error, Kind, Result};
pub(crate) use images::Images;
pub use schema::{Camera, Column, Element, Source};
pub(crate) use table::Table;

use crate::cache::Row;
use info::{INFO, Info, Version};

/// Without these a row has no frame or task.
const ESSENTIAL: [&str; 2] = ["timestamp", "task_index"];
/// What an allocation costs beyond its bytes, with its place in a map.
const BOOKKEEPING: usize = 64;

/// Which dataset, and which part of it.
pub struct Choice {
    /// A folder, or a name on the hub.
    pub root: PathBuf,
    pub revision: Option<String>,
    pub episodes: Option<Vec<i64>>,
    /// Features to leave out.
    pub exclude: Vec<String>,
}

/// A dataset's metadata. Opening it reads none of its rows.
pub struct Dataset {
    pub root: PathBuf,
    pub fps: f64,
    pub episodes: Vec<Episode>,
    pub cameras: Vec<Camera>,
    pub columns: Vec<Column>,
    tasks: HashMap<i64, String>,
    /// Whether a file may hold several episodes.
    is_joined: bool,
}

impl Dataset {
    pub fn open(choice: &Choice) -> Result<Self> {
        let root = location::find(&choice.root, choice.revision.as_deref())?;
        let info = Info::read(&root)?;
        let is_known = |name: &&String| info.features.iter().any(|(key, _)| key == *name);
        if let Some(name) = choice.exclude.iter().find(|name| !is_known(name)) {
            return Err(Error::in_file(&root.join(INFO), format!("it has no {name} to exclude")));
        }
        let is_wanted = |name: &str| !choice.exclude.iter().any(|other| other == name);
        let cameras = schema::cameras(&info, is_wanted)?;
        let videos = cameras.iter().filter(|camera| camera.source != Source::Images);
        let videos: Vec<_> = videos.map(|camera| camera.name.as_str()).collect();
        let episodes = episodes::read(&root, &info, &videos, choice.episodes.as_deref())?;
        let first = &episodes[0];
        let columns =
            columns::with_file(&first.table, |file| schema::columns(&info, file, is_wanted))
                .map_err(|error| error.at(first.place(0)))?;
        let tasks = episodes::tasks(&root, info.codebase_version)?;
        let is_joined = info.codebase_version == Version::Three;
        let dataset = Self { root, fps: info.fps, episodes, cameras, columns, tasks, is_joined };
        let is_number = |column: &Column| column.element.is_number() && column.values() == 1;
        match ESSENTIAL.iter().find(|name| !dataset.column(name).is_some_and(is_number)) {
            Some(name) => Err(Error::in_file(&dataset.root, format!("each row needs its {name}"))),
            None => Ok(dataset),
        }
    }

    pub fn rows(&self) -> usize {
        self.episodes.last().map_or(0, |episode| episode.rows.end as usize)
    }

    pub fn episode_of(&self, row: Row) -> &Episode {
        &self.episodes[self.episodes.partition_point(|episode| episode.rows.end <= row)]
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn record_bytes(&self) -> usize {
        self.columns.iter().map(Column::bytes).sum()
    }

    /// The files of one video camera.
    pub fn videos(&self, clip: usize) -> BTreeSet<&Path> {
        self.episodes.iter().map(|episode| &*episode.clips[clip].file).collect()
    }

    /// The memory that the metadata holds.
    pub fn bytes(&self) -> usize {
        let each = |episode: &Episode| {
            (1 + episode.clips.len()) * (2 * BOOKKEEPING + episode.table.as_os_str().len())
        };
        let tasks = self.tasks.values().map(|task| task.len() + BOOKKEEPING);
        self.episodes.iter().map(each).chain(tasks).sum()
    }
}

impl Episode {
    /// Names a frame in a message.
    pub fn place(&self, frame: Row) -> String {
        format!("episode {}, frame {frame}", self.index)
    }
}
