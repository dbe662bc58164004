//! Keeps what the environment and the command line hold out of the run record.
//!
//! Neither is recorded. But the job's own messages are quoted, and those can repeat either.

use std::cmp::Reverse;
use std::ffi::OsString;
use std::path::Path;
use std::sync::LazyLock;

use oomless_diagnose::Location;
use oomless_diagnose::record::Event;
use regex::bytes::{Regex, RegexBuilder};

const HIDDEN: &str = "***";
const SECRET_NAME: &str =
    r"(?:token|secret|passw(?:or)?d|pass|pwd|key|credentials?|auth|cookie|dsn|signature)";
const SHORTEST_NAMED: usize = 4;
/// A value this long is hidden whatever its name, unless it is a plain word, a number or a path.
const SHORTEST_UNNAMED: usize = 8;

fn compile(pattern: &str) -> Regex {
    RegexBuilder::new(pattern)
        .unicode(false)
        .case_insensitive(true)
        .build()
        .expect("the pattern is a constant")
}

static NAME: LazyLock<Regex> = LazyLock::new(|| compile(&format!(r"{SECRET_NAME}(?:$|[^a-z])")));
/// Secrets that show by their form. The one group that matches is the secret.
static FORMS: LazyLock<Regex> = LazyLock::new(|| {
    compile(&format!(
        r#"://[^/\s:@]*:([^/\s@]+)@|(?:{SECRET_NAME}["']?\s?=\s?["']|{SECRET_NAME}=|--[\w-]*{SECRET_NAME}["',]*\s["']?|bearer\s)([^\s"',;&()]{{4,}})|\b((?:hf_|sk-|gh[pos]_|AKIA|xox[bp]-)[\w-]{{16,}})"#
    ))
});

fn by_form(text: &str) -> Vec<String> {
    let found = FORMS
        .captures_iter(text.as_bytes())
        .filter_map(|groups| groups.iter().skip(1).flatten().next());
    found.map(|secret| String::from_utf8_lossy(secret.as_bytes()).into_owned()).collect()
}

/// The program, its scripts and the names of its long options. Every other word is hidden.
pub(crate) fn outline(command: &[OsString]) -> Vec<String> {
    let word = |(index, word): (usize, &OsString)| {
        let text = word.to_string_lossy();
        let name = text.split('=').next().unwrap_or_default();
        let is_option = name.starts_with("--")
            && name.bytes().all(|byte| byte.is_ascii_alphabetic() || b"-_.".contains(&byte));
        let is_script =
            (text.ends_with(".py") || text.ends_with(".sh")) && Path::new(word).is_file();
        match index == 0 || is_script {
            true => text.into_owned(),
            false if is_option || name.len() == 2 && name.starts_with('-') => name.to_owned(),
            false => HIDDEN.to_owned(),
        }
    };
    command.iter().enumerate().map(word).take(200).collect()
}

pub(crate) struct Secrets {
    /// Each name with its value, until `values` is needed. Most runs quote nothing.
    given: Vec<(String, String)>,
    /// Longest first.
    values: Option<Vec<String>>,
}

impl Secrets {
    pub fn of(
        environment: impl Iterator<Item = (OsString, OsString)>,
        command: &[OsString],
    ) -> Self {
        let text = |word: &OsString| word.to_string_lossy().into_owned();
        let mut given: Vec<_> =
            environment.map(|(name, value)| (text(&name), text(&value))).collect();
        for pair in command.windows(2) {
            let (before, word) = (text(&pair[0]), text(&pair[1]));
            given.push(match word.split_once('=').filter(|(name, _)| !name.contains(' ')) {
                Some((name, value)) if !before.starts_with('-') || name.starts_with('-') => {
                    (name.into(), value.into())
                }
                _ => (if before.starts_with('-') { before } else { String::new() }, word),
            });
        }
        Self { given, values: None }
    }

    fn values(&mut self) -> &[String] {
        self.values.get_or_insert_with(|| {
            let mut values = Vec::new();
            for (name, value) in &self.given {
                let named = NAME.is_match(name.as_bytes()) && value.len() >= SHORTEST_NAMED;
                let is_plain = |word: &str| {
                    word.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_')
                        || word.parse::<f64>().is_ok()
                };
                let unnamed = value.len() >= SHORTEST_UNNAMED
                    && !is_plain(value)
                    && !name.ends_with("ALLOC_CONF");
                if (named || unnamed) && !Path::new(value).exists() {
                    values.push(value.clone());
                    values.extend(
                        value
                            .lines()
                            .filter(|line| named && line.len() >= SHORTEST_UNNAMED)
                            .map(str::to_owned),
                    );
                }
                values.extend(by_form(value));
            }
            values.sort_by_key(|value| Reverse(value.len()));
            values
        })
    }

    fn hide(&mut self, text: &mut String) {
        let formed = by_form(text);
        for secret in self.values().iter().chain(&formed) {
            if text.contains(secret) {
                *text = text.replace(secret, HIDDEN);
            }
        }
    }

    /// Cleans every field that holds the job's text.
    pub fn remove_from(&mut self, event: &mut Event) {
        fn code(location: &mut Option<Location>) -> Option<&mut String> {
            location.as_mut()?.code.as_mut()
        }
        let mut texts = Vec::new();
        match event {
            Event::Output(clues) | Event::Crashes(clues) => {
                for clue in clues {
                    texts.push(&mut clue.quote);
                    texts.extend(code(&mut clue.location));
                }
            }
            Event::Process(process) => texts = process.quotes(),
            Event::Checkup(checkup) => {
                for package in &mut checkup.packages {
                    let loads = package.libraries.iter_mut().flat_map(|library| &mut library.trial);
                    for trial in loads.chain(&mut package.trial) {
                        texts.extend(&mut trial.error);
                        for clue in &mut trial.clues {
                            clue.location = None;
                            texts.push(&mut clue.quote);
                        }
                    }
                }
            }
            Event::Limits(_)
            | Event::Sample(_)
            | Event::Timeline(_)
            | Event::Inventory(_)
            | Event::End(_)
            | Event::Rehearsal(_) => {}
            // Its findings were made from a record that had been cleaned.
            Event::Restarts(_) => {}
        }
        texts.into_iter().for_each(|text| self.hide(text));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<OsString> {
        line.split('|').map(OsString::from).collect()
    }

    #[test]
    fn the_outline_keeps_option_names_and_no_values() {
        let command = words("python|-m|train|--token=abc|--lr|0.1|-phunter2|key=value");
        assert_eq!(outline(&command).join(" "), "python -m *** --token --lr *** *** ***");
    }

    #[test]
    fn a_message_that_repeats_a_secret_loses_it_and_nothing_else() {
        let environment = [
            ("WANDB_API_KEY", "abcd"),
            ("DB", "pg://me:pw99@db/x"),
            ("ODD", "Zq81xx0Lm"),
            ("USER", "alexander"),
        ];
        let environment = environment.into_iter().map(|(name, value)| (name.into(), value.into()));
        let mut secrets = Secrets::of(
            environment,
            &words("sh|-c|run --hub-token swordfish|--password|opensesame"),
        );
        let mut text =
            "alexander abcd pw99 Zq81xx0Lm swordfish opensesame login(token='inline') 2 GiB"
                .to_owned();
        secrets.hide(&mut text);
        assert_eq!(text, "alexander *** *** *** *** *** login(token='***') 2 GiB");
    }
}
