//! A profile as JSON.

use std::fs::{self, File};
use std::io::ErrorKind::PermissionDenied;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Profile, ProfileError, offers};

const VERSION: u64 = 1;
/// A profile is some tens of KiB.
const MOST_BYTES: u64 = 8 << 20;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    oomless_profile: u64,
    #[serde(flatten)]
    rest: T,
}

fn parse(json: &[u8]) -> Result<Profile, String> {
    // Editors on Windows add a byte order mark.
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
    let head: Versioned<()> = serde_json::from_slice(json).map_err(|error| {
        format!("not a profile ({error}). Give a file that Profile.save wrote, as it wrote it")
    })?;
    if head.oomless_profile != VERSION {
        return Err(format!(
            "a profile of version {}, and this oomless reads version {VERSION}. \
             Upgrade oomless, or profile again",
            head.oomless_profile
        ));
    }
    let damaged = |why: String| format!("a damaged profile ({why}). Profile again");
    let profile: Profile = serde_json::from_slice(json).map_err(|why| damaged(why.to_string()))?;
    profile.checked().map_err(|why| damaged(why.to_string()))
}

impl Profile {
    pub fn from_json(text: &str) -> Result<Self, ProfileError> {
        parse(text.as_bytes()).map_err(|why| ProfileError::Invalid(format!("this is {why}")))
    }

    pub fn to_json(&self) -> String {
        let versioned = Versioned { oomless_profile: VERSION, rest: self };
        serde_json::to_string(&versioned).expect("a profile is plain data") + "\n"
    }

    pub fn load(path: &Path) -> Result<Self, ProfileError> {
        let mut json = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut json))
            .map_err(|source| ProfileError::Read { path: path.into(), source })?;
        let parsed = match json.len() as u64 {
            ..=MOST_BYTES => parse(&json),
            _ => Err("too large to be a profile. Give a file that Profile.save wrote".into()),
        };
        parsed.map_err(|why| ProfileError::Invalid(format!("{} is {why}", path.display())))
    }

    /// In a rehearsal's sandbox, the file is also written outside, when the rehearsal ends.
    pub fn save(&self, path: &Path) -> Result<(), ProfileError> {
        let written = fs::write(path, self.to_json());
        // A sandbox with no scratch layer denies every write.
        let may_leave = written.as_ref().err().is_none_or(|why| why.kind() == PermissionDenied);
        match may_leave && offers::offer(self, path).is_some() {
            true => Ok(()),
            false => written.map_err(|source| ProfileError::Write { path: path.into(), source }),
        }
    }
}
