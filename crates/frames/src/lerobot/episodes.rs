//! Which episodes and tasks there are, and which files hold them.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parquet::file::reader::FileReader;
use serde::Deserialize;

use super::columns::{self, groups, leaves, scalars, schema, with_file};
use super::info::{self, INFO, Info, Version, fill};
use super::{Error, Kind, Result};
use crate::cache::Row;

const USUAL_CHUNK: u64 = 1000;
const MOST_LISTED: usize = 20;

pub struct Episode {
    pub index: u64,
    pub rows: Range<Row>,
    pub table: Arc<Path>,
    /// One for each camera that is kept as video.
    pub clips: Vec<Clip>,
}

pub struct Clip {
    pub file: Arc<Path>,
    /// The episode's start in the file, in seconds.
    pub start: f64,
}

/// An episode as the metadata lists it. A place is a chunk and a file.
#[derive(Deserialize)]
struct Listed {
    episode_index: u64,
    length: u64,
    #[serde(skip)]
    table: (u64, u64),
    #[serde(skip)]
    clips: Vec<((u64, u64), f64)>,
}

/// The chosen episodes, in the dataset's order.
pub(super) fn read(
    root: &Path,
    info: &Info,
    videos: &[&str],
    chosen: Option<&[i64]>,
) -> Result<Vec<Episode>> {
    let mut listed = match info.codebase_version {
        Version::Two => info::json_lines(&root.join("meta/episodes.jsonl"))?,
        Version::Three => joined(root, videos)?,
    };
    listed.sort_by_key(|episode| episode.episode_index);
    if let Some(pair) =
        listed.windows(2).find(|pair| pair[0].episode_index == pair[1].episode_index)
    {
        return Err(Error::in_file(
            root,
            format!("episode {} is listed twice", pair[0].episode_index),
        ));
    }
    if let Some(chosen) = chosen {
        let mut unknown: BTreeSet<_> = chosen.iter().copied().collect();
        let total = listed.len();
        listed.retain(|episode| unknown.remove(&(episode.episode_index as i64)));
        if let Some(index) = unknown.first() {
            let problem = format!("it has no episode {index}: there are {total}, counted from 0");
            return Err(Error::in_file(root, problem));
        }
    }

    let mut files = BTreeSet::<Arc<Path>>::new();
    let mut episodes = Vec::with_capacity(listed.len());
    let mut end: Row = 0;
    for Listed { episode_index, length, table, clips } in listed {
        let mut path = |template: &str, key: &str, (chunk, file)| {
            let own_chunk = episode_index / info.chunks_size.unwrap_or(USUAL_CHUNK).max(1);
            let numbers = [
                ("episode_index", episode_index),
                ("episode_chunk", own_chunk),
                ("chunk_index", chunk),
                ("file_index", file),
            ];
            let path: Arc<Path> = root.join(fill(template, key, &numbers)?).into();
            let shared = files.get(&path).cloned().unwrap_or(path);
            files.insert(shared.clone());
            Ok::<_, Error>(shared)
        };
        let table = path(&info.data_path, "", table)?;
        let clip = |(camera, key): (usize, &&str)| {
            let lacking = || Error::in_file(&root.join(INFO), "it has videos and no video_path");
            let (place, start) = clips.get(camera).copied().unwrap_or_default();
            let file = path(info.video_path.as_ref().ok_or_else(lacking)?, key, place)?;
            Ok(Clip { file, start })
        };
        let clips = videos.iter().enumerate().map(clip).collect::<Result<_>>()?;
        let start = end;
        end = (Row::try_from(length).ok().and_then(|length| start.checked_add(length)))
            .ok_or_else(|| Error::in_file(root, format!("it has over {} frames", Row::MAX)))?;
        if length > 0 {
            episodes.push(Episode { index: episode_index, rows: start..end, table, clips });
        }
    }
    if episodes.is_empty() {
        return Err(Error::in_file(root, "it has no frames in the episodes that were asked for"));
    }
    all_present(&episodes)?;
    Ok(episodes)
}

/// Training on what happens to be there would silently drop the rest.
fn all_present(episodes: &[Episode]) -> Result<()> {
    let Some(lacking) = episodes.iter().find(|episode| !episode.table.exists()) else {
        return Ok(());
    };
    let present = episodes.iter().filter(|episode| episode.table.exists());
    let present: Vec<_> = present.map(|episode| episode.index.to_string()).collect();
    let mut message = format!(
        "episode {}, from frame 0: {} is missing. Only {} of {} episodes are there: download the rest",
        lacking.index,
        lacking.table.display(),
        present.len(),
        episodes.len()
    );
    if !present.is_empty() {
        let more = if present.len() > MOST_LISTED { ", ..." } else { "" };
        let shown = present[..present.len().min(MOST_LISTED)].join(", ");
        message += &format!(", or pass episodes=[{shown}{more}]");
    }
    Err(Error::new(Kind::Missing, message))
}

fn joined(root: &Path, videos: &[&str]) -> Result<Vec<Listed>> {
    let mut listed = Vec::new();
    let chunks = children(&root.join("meta/episodes"))?.into_iter().filter(|path| path.is_dir());
    let files = chunks.map(|chunk| children(&chunk)).collect::<Result<Vec<_>>>()?.concat();
    for path in files.iter().filter(|path| path.extension().is_some_and(|end| end == "parquet")) {
        with_file(path, |file| {
            for number in groups(file) {
                let group = file.get_row_group(number)?;
                let column = |name: &str| scalars(&*group, name).map(columns::Numbers::into_real);
                let places = |of: &str| -> columns::Reading<Vec<_>> {
                    let chunks = column(&format!("{of}/chunk_index"))?;
                    let files = column(&format!("{of}/file_index"))?;
                    Ok(chunks.iter().zip(files).map(|(&a, b)| (a as u64, b as u64)).collect())
                };
                let cameras = videos.iter().map(|key| {
                    let of = format!("videos/{key}");
                    Ok((places(&of)?, column(&format!("{of}/from_timestamp"))?))
                });
                let cameras = cameras.collect::<columns::Reading<Vec<_>>>()?;
                let (from, to) = (column("dataset_from_index")?, column("dataset_to_index")?);
                let tables = places("data")?;
                listed.extend(column("episode_index")?.iter().enumerate().map(|(row, &index)| {
                    Listed {
                        episode_index: index as u64,
                        length: (to[row] - from[row]) as u64,
                        table: tables[row],
                        clips: cameras
                            .iter()
                            .map(|(places, starts)| (places[row], starts[row]))
                            .collect(),
                    }
                }));
            }
            Ok(())
        })?;
    }
    Ok(listed)
}

/// Hidden files are not the dataset's: archives from macOS have one beside each real file.
fn children(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = folder.read_dir().map_err(|error| Error::io(folder, &error))?.flatten();
    let shown = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    Ok(shown.map(|entry| entry.path()).collect())
}

pub(super) fn tasks(root: &Path, version: Version) -> Result<HashMap<i64, String>> {
    #[derive(Deserialize)]
    struct Task {
        task_index: i64,
        task: String,
    }
    if version == Version::Two {
        let tasks = info::json_lines::<Task>(&root.join("meta/tasks.jsonl"))?;
        return Ok(tasks.into_iter().map(|task| (task.task_index, task.task)).collect());
    }
    with_file(&root.join("meta/tasks.parquet"), |file| {
        // The text is a pandas index, which older writers left without a name.
        let is_named = leaves(schema(file), "task").next().is_some();
        let name = if is_named { "task" } else { "__index_level_0__" };
        let mut tasks = HashMap::new();
        for number in groups(file) {
            for value in columns::values(&*file.get_row_group(number)?, name)? {
                let value = value?;
                let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
                // LeRobot goes by the row, and not by its task_index.
                tasks.insert(tasks.len() as i64, text);
            }
        }
        Ok(tasks)
    })
}
