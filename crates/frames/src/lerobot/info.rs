//! meta/info.json, and the other metadata that is kept as JSON.

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use serde::de::{DeserializeOwned, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::{Error, Result};

pub(super) const INFO: &str = "meta/info.json";
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const LFS_POINTER: &[u8] = b"version https://git-lfs";
const WIDEST_NUMBER: usize = 32;

#[derive(Clone, Copy, PartialEq, Deserialize)]
pub(super) enum Version {
    /// One table and one video for each episode.
    #[serde(rename = "v2.1", alias = "v2.0")]
    Two,
    /// Episodes are joined in larger files.
    #[serde(rename = "v3.0")]
    Three,
}

#[derive(Deserialize)]
pub(super) struct Info {
    pub codebase_version: Version,
    pub fps: f64,
    pub chunks_size: Option<u64>,
    pub data_path: String,
    pub video_path: Option<String>,
    #[serde(deserialize_with = "in_order")]
    pub features: Vec<(String, Feature)>,
}

#[derive(Deserialize)]
pub(super) struct Feature {
    pub dtype: String,
    #[serde(default)]
    pub shape: Vec<usize>,
    #[serde(default)]
    pub info: Value,
    #[serde(default)]
    video_info: Value,
}

impl Feature {
    pub fn is_depth(&self) -> bool {
        let old = "video.is_depth_map";
        [&self.info["is_depth_map"], &self.info[old], &self.video_info[old]].contains(&&true.into())
    }
}

impl Info {
    pub fn read(root: &Path) -> Result<Self> {
        let path = root.join(INFO);
        let info: Self = serde_json::from_reader(open(&path)?).map_err(|error| {
            Error::in_file(&path, format!("it is not of a LeRobot v3.0 or v2.1 dataset: {error}"))
        })?;
        if info.fps <= 0.0 {
            return Err(Error::in_file(&path, format!("its fps is {}", info.fps)));
        }
        Ok(info)
    }
}

/// Cameras are transformed in the file's order, and that decides the random numbers of each.
fn in_order<'de, D: Deserializer<'de>>(
    from: D,
) -> std::result::Result<Vec<(String, Feature)>, D::Error> {
    struct Pairs;
    impl<'de> Visitor<'de> for Pairs {
        type Value = Vec<(String, Feature)>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a map of features")
        }

        fn visit_map<A: MapAccess<'de>>(
            self,
            mut map: A,
        ) -> std::result::Result<Self::Value, A::Error> {
            std::iter::from_fn(|| map.next_entry().transpose()).collect()
        }
    }
    from.deserialize_map(Pairs)
}

/// Opens one of the dataset's files, past any byte order mark.
pub(super) fn open(path: &Path) -> Result<BufReader<File>> {
    let failed = |error: io::Error| Error::io(path, &error);
    // Opening a pipe would wait for ever.
    if !path.metadata().map_err(failed)?.is_file() {
        return Err(Error::in_file(path, "it is not a file"));
    }
    let mut reader = BufReader::new(File::open(path).map_err(failed)?);
    let start = reader.fill_buf().map_err(failed)?;
    if start.starts_with(LFS_POINTER) {
        return Err(Error::in_file(path, "it is a Git LFS pointer: run `git lfs pull`"));
    }
    if start.starts_with(BYTE_ORDER_MARK) {
        reader.consume(BYTE_ORDER_MARK.len());
    }
    Ok(reader)
}

pub(super) fn json_lines<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>> {
    let values = serde_json::Deserializer::from_reader(open(path)?).into_iter();
    values.map(|value| value.map_err(|error| Error::in_file(path, error))).collect()
}

/// Fills a path such as `videos/{video_key}/file-{file_index:03d}.mp4`.
pub(super) fn fill(template: &str, key: &str, numbers: &[(&str, u64)]) -> Result<PathBuf> {
    let field = |text: &str| {
        let (name, format) = text.split_once(':').unwrap_or((text, ""));
        if name == "video_key" {
            return Some(key.to_owned());
        }
        let (_, number) = numbers.iter().find(|(known, _)| *known == name)?;
        let width = match format.trim_end_matches('d') {
            "" => 0,
            padded => padded.strip_prefix('0')?.parse().ok().filter(|&n| n <= WIDEST_NUMBER)?,
        };
        Some(format!("{number:0width$}"))
    };
    let mut parts = template.split('{');
    let mut path = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let filled = part.split_once('}').and_then(|(text, rest)| Some(field(text)? + rest));
        path += &filled.ok_or_else(|| {
            Error::invalid(format!("{INFO}: the path {template:?} has a field that is not known"))
        })?;
    }
    Ok(path.into())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(7),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_path_is_filled_as_python_would_or_refused(
            number in 0..100_000u64,
            noise in "([{}:é/d0-9]|n|video_key){0,12}",
        ) {
            let filled = fill("a/{video_key}/{n:03d}-{n}.mp4", "up", &[("n", number)]).unwrap();
            prop_assert_eq!(filled, PathBuf::from(format!("a/up/{number:03}-{number}.mp4")));
            if let Ok(path) = fill(&noise, "up", &[("n", number)]) {
                let has_brace = path.to_str().unwrap().contains('{');
                prop_assert!(!has_brace);
            }
        }
    }
}
