//! A bounded set of open files.

use std::collections::VecDeque;
use std::fs::{self, File, Metadata};
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use super::{Fault, Video};

/// Looks at a path without opening it, because opening a pipe can wait for ever.
pub(super) fn inspect(path: &Path) -> Result<Metadata, Fault> {
    match fs::metadata(path) {
        Ok(metadata) if metadata.is_file() => Ok(metadata),
        Ok(_) => Err(Fault::NotAFile),
        Err(_) if path.to_string_lossy().contains("://") => Err(Fault::Url),
        Err(error) => Err(error.into()),
    }
}

/// The files that were used last. Each decode that is under way may hold one more.
pub struct Files {
    limit: usize,
    /// By the video's identity, most recent first.
    open: Mutex<VecDeque<(u64, Arc<File>)>>,
}

impl Files {
    pub fn new(limit: usize) -> Self {
        Self { limit, open: Mutex::default() }
    }

    /// The video's file, if it is still the one that was indexed.
    pub(super) fn get(&self, video: &Video) -> Result<Arc<File>, Fault> {
        let lock = || self.open.lock().unwrap_or_else(PoisonError::into_inner);
        let known = lock().iter().find(|(id, _)| *id == video.id).map(|(_, file)| file.clone());
        let file = known.map_or_else(|| File::open(video.path()).map(Arc::new), io::Result::Ok)?;
        let now = file.metadata()?;
        if (now.len(), now.modified()?) != (video.length, video.modified) {
            return Err(Fault::Changed);
        }
        let mut open = lock();
        open.retain(|(id, _)| *id != video.id);
        open.push_front((video.id, file.clone()));
        open.truncate(self.limit);
        Ok(file)
    }
}
