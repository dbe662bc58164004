//! How a profile leaves a rehearsal's sandbox.
//!
//! `save` adds a line to a file that the job shares with the supervisor. That writes the profile
//! anew from what it parsed, so nothing else can leave this way.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{self, Path, PathBuf};
use std::{env, ffi::OsString};

use super::{Profile, ProfileError};

const MOST_BYTES: u64 = 256 << 20;

/// The last profile that a job saved at each path.
#[derive(Default)]
pub struct Offers(HashMap<PathBuf, Profile>);

/// `None` outside a rehearsal.
pub(super) fn offer(profile: &Profile, path: &Path) -> Option<()> {
    let mut offers = File::options().append(true).open(env::var_os(Offers::VARIABLE)?).ok()?;
    let path = path::absolute(path).ok()?;
    let to_be = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    let real = path.canonicalize().ok().or_else(to_be)?.into_os_string();
    // One write, so that the lines of several ranks do not mix.
    let line = serde_json::to_string(&(real, profile)).ok()? + "\n";
    offers.write_all(line.as_bytes()).ok()
}

impl Offers {
    /// Names the shared file.
    pub const VARIABLE: &str = "OOMLESS_PROFILES";

    pub fn read(file: impl Read) -> Self {
        let parse = |line: String| {
            let (path, profile): (OsString, Profile) = serde_json::from_str(&line).ok()?;
            Some((path.into(), profile.checked().ok()?))
        };
        let lines = BufReader::new(file.take(MOST_BYTES)).lines().map_while(Result::ok);
        Self(lines.filter_map(parse).collect())
    }

    /// Writes the profile that was saved at `path`, if one was. It replaces only another profile.
    pub fn accept(&self, path: &Path) -> Option<Result<(), ProfileError>> {
        let json = self.0.get(path)?.to_json();
        let write = || match path.symlink_metadata() {
            Ok(found) if found.is_file() && Profile::load(path).is_ok() => fs::write(path, &json),
            Ok(_) => Err(io::Error::other("what is there is not a profile, and was left alone")),
            Err(_) => {
                path.parent().map_or(Ok(()), fs::create_dir_all)?;
                File::create_new(path)?.write_all(json.as_bytes())
            }
        };
        Some(write().map_err(|source| ProfileError::Write { path: path.into(), source }))
    }
}
