//! The indexes of as many videos as fit.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use crate::locked;
use crate::video::{Video, VideoError};

#[derive(Default)]
struct Kept {
    videos: HashMap<Arc<Path>, Arc<Video>>,
    bytes: usize,
}

pub(super) struct Indexes {
    limit: usize,
    kept: Mutex<Kept>,
}

impl Indexes {
    pub fn new(limit: usize) -> Self {
        Self { limit, kept: Mutex::default() }
    }

    pub fn get(&self, path: &Arc<Path>) -> Result<Arc<Video>, VideoError> {
        if let Some(video) = locked(&self.kept).videos.get(path) {
            return Ok(video.clone());
        }
        let video = Arc::new(Video::open(path)?);
        let Kept { videos, bytes } = &mut *locked(&self.kept);
        if let Some(video) = videos.get(path) {
            return Ok(video.clone());
        }
        *bytes += video.bytes();
        // In a shuffled order, any one is as good to drop as another.
        let mut others = videos.extract_if(|_, _| true);
        while *bytes > self.limit {
            let Some((_, other)) = others.next() else { break };
            *bytes -= other.bytes();
        }
        drop(others);
        videos.insert(path.clone(), video.clone());
        Ok(video)
    }
}
