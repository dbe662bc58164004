//! Bytes that are written once and read at random, in memory or on disk.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{PoisonError, RwLock};

use super::location::user_cache;

pub(super) enum Store {
    Memory(RwLock<Vec<u8>>),
    /// It has no name, so it goes when the process does.
    Disk(File),
}

impl Store {
    pub fn in_memory(bytes: usize) -> Self {
        Self::Memory(RwLock::new(vec![0; bytes]))
    }

    /// The temporary folder comes second, since it is often memory itself.
    pub fn on_disk() -> io::Result<Self> {
        let folder = user_cache();
        let file = fs::create_dir_all(&folder).and_then(|()| tempfile::tempfile_in(&folder));
        file.or_else(|_| tempfile::tempfile()).map(Self::Disk)
    }

    pub fn write(&self, at: usize, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Memory(all) => {
                let mut all = all.write().unwrap_or_else(PoisonError::into_inner);
                all[at..][..bytes.len()].copy_from_slice(bytes);
                Ok(())
            }
            Self::Disk(file) => file.write_all_at(bytes, at as u64),
        }
    }

    pub fn read(&self, at: usize, into: &mut [u8]) -> io::Result<()> {
        match self {
            Self::Memory(all) => {
                let all = all.read().unwrap_or_else(PoisonError::into_inner);
                into.copy_from_slice(&all[at..][..into.len()]);
                Ok(())
            }
            Self::Disk(file) => file.read_exact_at(into, at as u64),
        }
    }
}
