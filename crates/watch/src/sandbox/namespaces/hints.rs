//! Guesses where the job will write, without a search.
//!
//! A wrong guess is safe: a place that gets no scratch layer is read-only.

use std::env;
use std::path::PathBuf;

use crate::sandbox::openings::existing_part;

const VARIABLE_ENDINGS: [&str; 7] = ["HOME", "DIR", "CACHE", "ROOT", "SCRATCH", "WORK", "OUTPUT"];
const MOST_WORDS: usize = 256;

/// Real folders. Finding them also has the automounter mount them, which it cannot do later.
pub(super) fn gather(awaited: &[PathBuf]) -> Vec<PathBuf> {
    let usual = [".", "/tmp", "/var/tmp"].map(PathBuf::from);
    let variables = env::vars_os().filter_map(|(name, value)| {
        let name = name.to_str()?;
        VARIABLE_ENDINGS.iter().any(|ending| name.ends_with(ending)).then(|| value.into())
    });
    // Our command line ends with the job's.
    let arguments: Vec<_> = env::args_os().skip(1).filter_map(|it| it.into_string().ok()).collect();
    let values = arguments.iter().filter_map(|argument| argument.rsplit('=').next());
    let words = values.take(MOST_WORDS).map(PathBuf::from);

    let paths = usual.into_iter().chain(awaited.iter().cloned()).chain(variables).chain(words);
    let mut folders: Vec<_> = paths
        .filter_map(|path| {
            let (real, _) = existing_part(&path).ok()?;
            // With the dot, a folder that is itself an automount point is entered.
            if real.join(".").is_dir() { Some(real) } else { real.parent().map(PathBuf::from) }
        })
        .collect();
    folders.sort();
    folders.dedup();
    folders
}
