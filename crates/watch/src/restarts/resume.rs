//! The arguments that tell a job where to resume from.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::str::FromStr;

const SHELLS: [&str; 4] = ["bash", "dash", "sh", "zsh"];

/// Words, some with `{}` in them. They are split before the path goes in, and no shell sees them.
#[derive(Clone, Debug)]
pub struct ResumeWith(Vec<String>);

impl FromStr for ResumeWith {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let words = shlex::split(text).ok_or("a quote is not closed")?;
        match words.iter().any(|word| word.contains("{}")) {
            true => Ok(Self(words)),
            false => Err("it has no {} for the checkpoint's path, as in '--resume {}'"),
        }
    }
}

impl ResumeWith {
    pub(super) fn arguments(&self, checkpoint: &Path) -> impl Iterator<Item = OsString> {
        self.0.iter().map(move |word| {
            word.split("{}").map(OsStr::new).collect::<Vec<_>>().join(checkpoint.as_os_str())
        })
    }

    /// `sh -c SCRIPT` takes the first added word for its own name, and the script never sees it.
    pub fn would_be_lost_on(command: &[OsString]) -> bool {
        let [shell, .., option, _script] = command else { return false };
        let option = option.to_string_lossy();
        SHELLS.iter().any(|name| Path::new(shell).ends_with(name))
            && command[1..command.len() - 1]
                .iter()
                .all(|word| word.as_encoded_bytes().starts_with(b"-"))
            && !option.starts_with("--")
            && option.contains('c')
    }
}
