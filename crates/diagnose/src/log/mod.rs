//! Finds the clues in a job's output.
//!
//! `scanner` passes over the bytes and picks the places worth reading. `lines` and `excerpt`
//! clean each such place, and `clues` matches the table in `signs` against it.

mod clues;
mod excerpt;
mod figures;
mod lines;
mod scanner;
mod signs;
mod traceback;

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::num::NonZero;
use std::path::Path;
use std::thread;

pub use scanner::Scanner;
pub(crate) use signs::{GPU_ALLOCATOR, SOME_SHORTAGE, meaning};

use crate::Clue;

/// More readers than this only wait for the disk.
const MOST_READERS: u64 = 8;

/// A pattern over bytes, compiled at first use. Unicode classes are off: they are slow to build.
macro_rules! pattern {
    ($source:expr) => {{
        static PATTERN: std::sync::LazyLock<regex::bytes::Regex> =
            std::sync::LazyLock::new(|| $crate::log::compile($source));
        &*PATTERN
    }};
}
pub(crate) use pattern;

/// White space in `source` is ignored, which suits text whose white space was removed.
pub(crate) fn compile(source: &str) -> regex::bytes::Regex {
    regex::bytes::RegexBuilder::new(source)
        .unicode(false)
        .ignore_whitespace(true)
        .build()
        .expect("patterns are constants, and a test compiles each")
}

fn number<T: std::str::FromStr>(digits: regex::bytes::Match<'_>) -> Option<T> {
    str::from_utf8(digits.as_bytes()).ok()?.parse().ok()
}

/// The clues in a log, in order.
pub fn read(reader: impl Read) -> io::Result<Vec<Clue>> {
    let mut scanner = Scanner::default();
    scanner.read_from(reader)?;
    Ok(scanner.clues())
}

/// The same for a large file, with a part for each core.
pub(crate) fn read_in_parts(path: &Path, length: u64) -> io::Result<Vec<Clue>> {
    let readers =
        (thread::available_parallelism().map_or(1, NonZero::get) as u64).min(MOST_READERS);
    let share = length.div_ceil(readers).next_multiple_of(scanner::PAGE as u64);
    let read_part = |part: u64| -> io::Result<Vec<Clue>> {
        let owned = part * share..(part + 1) * share;
        let start = owned.start.saturating_sub(scanner::BEFORE as u64);
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(start))?;
        let mut scanner = Scanner::starting_at(start);
        scanner.read_from(file.take(owned.end + scanner::AFTER as u64 - start))?;
        Ok(scanner.clues().into_iter().filter(|clue| owned.contains(&clue.offset)).collect())
    };
    thread::scope(|scope| {
        let parts: Vec<_> = (0..readers).map(|part| scope.spawn(move || read_part(part))).collect();
        let mut clues = Vec::new();
        for part in parts {
            clues.extend(part.join().expect("a reader does not panic")?);
        }
        Ok(clues)
    })
}
