//! Reads a table from a NeMo config, from OOMptimizer's output or from Hydra's arguments.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::{Yaml, YamlLoader};

use super::{Axes, Bin, Filter, Layout, Measure, Table};

const BINS: &str = "bucket_duration_bins";
const SIZES: &str = "bucket_batch_size";
const LARGEST_FILE: u64 = 16 << 20;
/// Each alias is a copy, so a few lines of them can fill any memory.
const MOST_NODES: usize = 1 << 20;
const DEEPEST: usize = 64;
/// Whole bins that go beyond this are taken for tokens, where the profile has a total.
const LONGEST_SECONDS: f64 = 120.0;
type MakeFilter = fn(f64) -> Filter;
const FILTERS: [(&str, MakeFilter); 6] = [
    ("min_duration", Filter::MinDuration),
    ("max_duration", Filter::MaxDuration),
    ("min_tokens", Filter::MinTokens),
    ("max_tokens", Filter::MaxTokens),
    ("min_tps", Filter::MinTps),
    ("max_tps", Filter::MaxTps),
];

#[derive(Debug, thiserror::Error)]
#[error("{path} {problem}")]
pub struct ConfigError {
    path: String,
    problem: String,
}

/// The settings that stand beside a table.
pub struct Config {
    path: String,
    settings: BTreeMap<String, Yaml>,
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| {
            let mut text = DecodeReaderBytesBuilder::new().strip_bom(true).build(file);
            text.by_ref().take(LARGEST_FILE + 1).read_to_end(&mut bytes)
        });
        let settings = match read {
            Err(error) => Err(format!("cannot be read: {error}")),
            Ok(size) if size as u64 > LARGEST_FILE => {
                Err("is over 16 MiB: give its last lines".into())
            }
            Ok(_) => settings(&String::from_utf8_lossy(&bytes)),
        };
        let path = path.display().to_string();
        match settings {
            Ok(settings) => Ok(Self { path, settings }),
            Err(problem) => Err(ConfigError { path, problem }),
        }
    }

    fn get(&self, name: &str) -> Option<&Yaml> {
        self.settings.get(name).filter(|value| !value.is_null())
    }

    fn flag(&self, name: &str) -> Option<bool> {
        let value = self.get(name)?;
        value.as_bool().or_else(|| number(value).map(|number| number != 0.0))
    }

    pub fn token_seconds(&self) -> Option<f64> {
        self.get("token_equivalent_duration").and_then(number).filter(|&seconds| seconds > 0.0)
    }

    pub fn table(&self, axes: &Axes) -> Result<Table, ConfigError> {
        self.read(axes).map_err(|problem| ConfigError { path: self.path.clone(), problem })
    }

    fn list<T>(&self, name: &str, item: impl Fn(&Yaml) -> Option<T>) -> Result<Vec<T>, String> {
        let value = self.get(name).ok_or_else(|| format!("has no {name}"))?;
        let items =
            value.as_vec().and_then(|items| items.iter().map(item).collect::<Option<Vec<_>>>());
        items
            .filter(|items| !items.is_empty())
            .ok_or_else(|| unread(name, value, "a list of numbers above 0"))
    }

    fn read(&self, axes: &Axes) -> Result<Table, String> {
        let length = |value: &Yaml| number(value).filter(|&length| length >= 0.0);
        let bins = self.list(BINS, |bin| match bin.as_vec().map(Vec::as_slice) {
            Some([first, text]) => Some(Bin { first: length(first)?, text: Some(length(text)?) }),
            _ => Some(Bin { first: length(bin)?, text: None }),
        })?;
        let sizes =
            self.list(SIZES, |size| u32::try_from(size.as_i64()?).ok().filter(|&n| n > 0))?;
        let is_2d = bins[0].text.is_some();
        if bins.len() != sizes.len() {
            let (bins, sizes) = (bins.len(), sizes.len());
            return Err(format!(
                "has {bins} bins and {sizes} batch sizes: NeMo needs one for each"
            ));
        }
        if !bins.is_sorted() || bins.iter().any(|bin| bin.text.is_some() != is_2d) {
            return Err(format!("has {BINS} that do not rise, or mix numbers and pairs"));
        }
        // SpeechLM2's OOMptimizer prints its bins with nothing to say that they are tokens.
        let is_likely_tokens = axes.layout == Layout::TotalTokens
            && !is_2d
            && self.list(BINS, Yaml::as_i64).is_ok()
            && (axes.are_conversations
                || !axes.is_in_seconds
                || bins[bins.len() - 1].first > LONGEST_SECONDS);
        let measure = match self.flag("use_multimodal_sampling").unwrap_or(is_likely_tokens) {
            false if axes.is_in_seconds => Measure::Seconds,
            false => Measure::Length,
            true if is_2d || self.flag("measure_total_length") == Some(false) => {
                Measure::AudioTokens
            }
            true => Measure::TotalTokens,
        };
        if measure == Measure::AudioTokens && axes.are_conversations {
            return Err("measures a conversation's prompt apart from its answer, \
                and only a table of total lengths can be audited"
                .into());
        }
        if is_2d && !axes.has_text() {
            return Err(
                "has bins of duration and text, and the profile has no dimension of text".into()
            );
        }
        let is_strict = self.flag("bucketing_2d_strict_mode").unwrap_or(true);
        let ratio = if measure == Measure::AudioTokens { "max_tpt" } else { "max_tps" };
        let has_ratios = is_2d && is_strict && self.get(ratio).is_some_and(Yaml::is_array);
        let mut filters = Vec::new();
        for (name, filter) in FILTERS {
            let applies = match &name[4..] {
                "tokens" => measure == Measure::TotalTokens,
                "tps" => axes.is_in_seconds && axes.has_text() && measure != Measure::TotalTokens,
                _ => axes.is_in_seconds,
            };
            if let Some(value) = self.get(name).filter(|value| applies && !value.is_array()) {
                filters.push(filter(number(value).ok_or_else(|| unread(name, value, "a number"))?));
            }
        }
        Ok(Table {
            measure,
            bins,
            sizes,
            token_seconds: axes.token_seconds,
            is_strict,
            filters,
            ratios: if has_ratios { self.list(ratio, length)? } else { Vec::new() },
        })
    }
}

fn unread(name: &str, value: &Yaml, wanted: &str) -> String {
    match value.as_str().filter(|text| text.contains("${")) {
        Some(text) => format!("has {name}: {text}, which only Hydra can work out: write its value"),
        None => format!("has a {name} that is not {wanted}"),
    }
}

fn number(value: &Yaml) -> Option<f64> {
    let whole = || value.as_i64().map(|whole| whole as f64);
    value.as_f64().or_else(whole).or_else(|| value.as_str()?.parse().ok()).filter(|n| !n.is_nan())
}

fn settings(text: &str) -> Result<BTreeMap<String, Yaml>, String> {
    let documents = yaml(text);
    let mut found = Vec::new();
    for root in documents.iter().flatten() {
        collect(root, root, false, &mut found);
    }
    if found.iter().any(|(is_training, _)| *is_training) {
        found.retain(|(is_training, _)| *is_training);
    }
    if found.len() > 1 {
        return Err(format!("has {} tables: copy the one to audit into a file", found.len()));
    }
    let settings = found.pop().map_or_else(|| assignments(text), |(_, settings)| settings);
    match documents {
        _ if settings.contains_key(SIZES) => Ok(settings),
        Err(why) if text.contains(SIZES) => Err(format!("is not valid YAML: {why}")),
        _ => Err(format!("has no {SIZES}: give a NeMo config with one, or OOMptimizer's output")),
    }
}

/// Sizes the document before it is built.
fn yaml(text: &str) -> Result<Vec<Yaml>, String> {
    let (mut parser, mut nodes) = (Parser::new_from_str(text), 0);
    let (mut open, mut anchors) = (Vec::new(), BTreeMap::new());
    while nodes < MOST_NODES && open.len() < DEEPEST {
        match parser.next_token().map_err(|error| error.to_string())?.0 {
            Event::StreamEnd => return YamlLoader::load_from_str(text).map_err(|e| e.to_string()),
            Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _) => {
                open.push((anchor, nodes))
            }
            Event::SequenceEnd | Event::MappingEnd => {
                anchors.extend(open.pop().map(|(anchor, before)| (anchor, nodes - before)));
            }
            Event::Alias(anchor) => nodes += anchors.get(&anchor).unwrap_or(&0),
            _ => {}
        }
        nodes += 1;
    }
    Err("it is too large or too deep".into())
}

/// Finds each mapping that has batch sizes, and whether it is for training.
fn collect(
    root: &Yaml,
    node: &Yaml,
    is_training: bool,
    found: &mut Vec<(bool, BTreeMap<String, Yaml>)>,
) {
    let Some(mapping) = node.as_hash() else { return };
    let merged = node["<<"].as_hash().into_iter().flatten();
    let entries = merged.chain(mapping).filter_map(|(key, value)| Some((key.as_str()?, value)));
    if entries.clone().any(|(key, value)| key == SIZES && !value.is_null()) {
        let settings = entries.map(|(key, value)| (key.into(), interpolated(root, value).clone()));
        return found.push((is_training, settings.collect()));
    }
    for (key, value) in entries {
        collect(root, value, is_training || key.contains("train"), found);
    }
}

/// The value that `${model.train_ds.max_duration}` stands for.
fn interpolated<'a>(root: &'a Yaml, value: &'a Yaml) -> &'a Yaml {
    let next = |value: &&'a Yaml| {
        let path = value.as_str()?.strip_prefix("${")?.strip_suffix('}')?;
        Some(path.split('.').fold(root, |node, key| &node[key])).filter(|node| !node.is_badvalue())
    };
    std::iter::successors(Some(value), next).take(DEEPEST).last().unwrap_or(value)
}

/// Each `name=value`, as OOMptimizer prints it and Hydra takes it. The last of a name counts.
fn assignments(text: &str) -> BTreeMap<String, Yaml> {
    let is_word = |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '.' | '-');
    let assignment = |(at, _)| {
        let path = &text[text[..at].trim_end_matches(is_word).len()..at];
        let name = path
            .rsplit('.')
            .next()
            .filter(|_| !path.contains("valid") && !path.contains("test_"))?;
        let rest = text[at + 1..].trim_start_matches(['"', '\'']);
        let end = match rest.starts_with('[') {
            true => rest.find(|c: char| !is_word(c) && !c.is_whitespace() && !"[],".contains(c)),
            false => rest.find(|c| !is_word(c)),
        };
        let value = &rest[..end.unwrap_or(rest.len())];
        let value = value.rfind(']').map_or(value, |end| &value[..=end]);
        Some((name.into(), yaml(value).ok()?.pop()?))
    };
    text.match_indices('=').filter_map(assignment).collect()
}
