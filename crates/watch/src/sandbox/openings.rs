//! What the user lets through, and where those paths really are.

use std::io;
use std::path::{self, Path, PathBuf};

use super::{SHARED_MEMORY, SandboxError};

#[derive(Clone, Debug, Default)]
pub struct Openings {
    /// Files and folders that the job may really change. They need not exist yet.
    pub paths: Vec<PathBuf>,
    pub network: bool,
}

/// Absolute paths with no links in them.
#[derive(Clone, Default)]
pub(super) struct Opened {
    pub existing: Vec<PathBuf>,
    /// These are not made for the job: each could be a file or a folder, and many scripts refuse an
    /// output folder that is already there.
    pub awaited: Vec<PathBuf>,
}

impl Opened {
    pub fn find<'a>(paths: impl Iterator<Item = &'a Path>) -> Result<Self, SandboxError> {
        let mut opened = Self::default();
        for path in paths {
            opened
                .add(path)
                .map_err(|source| SandboxError::Opening { path: path.into(), source })?;
        }
        opened.existing.sort();
        opened.awaited.sort();
        opened.awaited.dedup_by(|inner, outer| inner.starts_with(outer));
        let Self { existing, awaited } = &mut opened;
        awaited.retain(|path| !existing.iter().any(|folder| path.starts_with(folder)));
        Ok(opened)
    }

    fn add(&mut self, path: &Path) -> io::Result<()> {
        let (real, missing) = existing_part(path)?;
        if real.starts_with("/dev") && !real.starts_with(SHARED_MEMORY) {
            return Err(io::Error::other("devices stay closed"));
        }
        match missing.as_os_str().is_empty() {
            true => self.existing.push(real),
            false => self.awaited.push(real.join(missing)),
        }
        Ok(())
    }

    pub fn all(&self) -> impl Iterator<Item = &PathBuf> {
        self.existing.iter().chain(&self.awaited)
    }

    pub fn contains(&self, path: &Path) -> bool {
        self.all().any(|opened| path.starts_with(opened))
    }
}

/// Splits a path into the real place of as much as exists, and the rest.
pub(super) fn existing_part(path: &Path) -> io::Result<(PathBuf, PathBuf)> {
    let path = path::absolute(path)?;
    let (mut part, mut missing) = (path.as_path(), Vec::new());
    loop {
        match (part.canonicalize(), part.parent(), part.file_name()) {
            (Ok(real), ..) => return Ok((real, missing.iter().rev().collect())),
            (Err(error), Some(parent), Some(name))
                if error.kind() == io::ErrorKind::NotFound && !part.is_symlink() =>
            {
                missing.push(name);
                part = parent;
            }
            (Err(error), ..) => return Err(error),
        }
    }
}
