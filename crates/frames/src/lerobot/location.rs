//! Finds a dataset from its folder, or from its name on the hub. It never downloads.

use std::path::{Path, PathBuf};
use std::{env, fs};

use super::info::INFO;
use super::{Error, Kind, Result};

/// LeRobot asks the hub for the tag of its format.
const REVISIONS: [&str; 4] = ["v3.0", "v2.1", "v2.0", "main"];

pub fn find(root: &Path, revision: Option<&str>) -> Result<PathBuf> {
    let setting = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let hugging_face = setting("HF_HOME").unwrap_or_else(|| user_cache().join("huggingface"));
    let lerobot = setting("HF_LEROBOT_HOME").unwrap_or_else(|| hugging_face.join("lerobot"));
    let hub = setting("HF_HUB_CACHE").unwrap_or_else(|| hugging_face.join("hub"));

    let mut places = vec![root.to_owned()];
    places.extend(snapshots(root, revision));
    let name = root.to_str().filter(|_| root.is_relative() && root.components().count() <= 2);
    if let Some(name) = name {
        places.extend(revision.is_none().then(|| lerobot.join(name)));
        let folder = format!("datasets--{}", name.replace('/', "--"));
        for cache in [lerobot.join("hub"), hub.clone()] {
            places.extend(snapshots(&cache.join(&folder), revision));
        }
    }
    let found = places.iter().find(|place| place.join(INFO).exists());
    // The job may change its folder later.
    found.and_then(|place| std::path::absolute(place).ok()).ok_or_else(|| {
        let missing = format!("{} is missing", root.join(INFO).display());
        let message = match name {
            Some(name) => format!(
                "{missing}, and no dataset of that name is under {} or {}: give a LeRobot dataset's \
                 folder, or fetch it with `hf download --repo-type dataset {name}`",
                lerobot.display(),
                hub.display()
            ),
            None => format!("{missing}: give the folder that holds a LeRobot dataset's meta/"),
        };
        Error::new(Kind::Missing, message)
    })
}

/// The snapshots of one repository in the hub's cache, best first.
fn snapshots(repository: &Path, revision: Option<&str>) -> Vec<PathBuf> {
    let revisions = revision.map_or(REVISIONS.to_vec(), |revision| vec![revision]);
    let snapshot = |revision: &str| {
        let commit = fs::read_to_string(repository.join("refs").join(revision));
        repository.join("snapshots").join(commit.as_deref().unwrap_or(revision).trim())
    };
    revisions.into_iter().map(snapshot).collect()
}

pub(super) fn user_cache() -> PathBuf {
    let own = env::var_os("XDG_CACHE_HOME").filter(|value| !value.is_empty());
    own.map_or_else(|| env::home_dir().unwrap_or_default().join(".cache"), PathBuf::from)
}
