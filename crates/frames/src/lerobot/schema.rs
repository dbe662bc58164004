//! What a dataset's features become in a batch.

use parquet::basic::Type as Physical;
use parquet::file::reader::FileReader;
use serde_json::Value;

use super::columns::{Leaf, Parquet, Reading, groups, is_float, leaves, rows, schema, wrong};
use super::info::{Feature, INFO, Info, Version};
use super::{Error, Result};
use crate::pixels::Size;

const DEPTH_FORMAT: &str = "gray12le";

/// LeRobot's numbers pass through Python's, so every float is 32 bits and every integer 64.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Element {
    Float,
    Integer,
    Flag,
    /// A string or anything nested, such as the language columns. It is served as JSON.
    Text,
}

impl Element {
    /// A text is kept as its number in the table's list of texts.
    pub fn bytes(self) -> usize {
        match self {
            Self::Float | Self::Text => 4,
            Self::Integer => 8,
            Self::Flag => 1,
        }
    }

    pub fn is_number(self) -> bool {
        self != Self::Text
    }
}

pub struct Column {
    pub name: String,
    pub element: Element,
    /// Empty for a single value.
    pub shape: Vec<usize>,
    /// Its place in a row's record.
    pub(super) offset: usize,
}

impl Column {
    pub fn values(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.values() * self.element.bytes()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    /// Its number among each episode's clips.
    Video(usize),
    /// Pictures in the tables.
    Images,
}

pub struct Camera {
    pub name: String,
    pub source: Source,
    /// What info.json says, which the pictures themselves overrule.
    pub size: Option<Size>,
    pub is_grey: bool,
    /// For depth, how it was quantised.
    pub depth: Option<Value>,
}

fn is_camera(feature: &Feature) -> bool {
    matches!(feature.dtype.as_str(), "video" | "image")
}

pub(super) fn cameras(info: &Info, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<Camera>> {
    let mut cameras = Vec::new();
    let mut videos = 0..;
    for (name, feature) in &info.features {
        if !is_camera(feature) || !is_wanted(name) {
            continue;
        }
        let is_video = feature.dtype == "video";
        let (channels, size) = match feature.shape[..] {
            [height, width, channels @ 1..=4] | [channels @ 1..=4, height, width] => {
                (channels, Some(Size { height, width }))
            }
            _ => (3, None),
        };
        let refuse = |what: String| {
            let advice = format!("leave it out with exclude=[{name:?}]");
            Err(Error::invalid(format!("{name} is {what}, which is not served: {advice}")))
        };
        let format = feature.info["video.pix_fmt"].as_str().unwrap_or(DEPTH_FORMAT);
        match (is_video, feature.is_depth()) {
            (false, true) => return refuse("depth kept as images".into()),
            (true, true) if format != DEPTH_FORMAT => return refuse(format!("depth in {format}")),
            (false, _) if channels % 2 == 0 => return refuse(format!("of {channels} channels")),
            _ => {}
        }
        cameras.push(Camera {
            name: name.clone(),
            source: is_video.then(|| videos.next()).flatten().map_or(Source::Images, Source::Video),
            size,
            is_grey: !is_video && channels == 1,
            depth: feature.is_depth().then(|| feature.info.clone()),
        });
    }
    Ok(cameras)
}

/// The columns of one of the dataset's tables. In v3.0 info.json says which, and in v2 the table.
pub(super) fn columns(
    info: &Info,
    file: &Parquet,
    is_wanted: impl Fn(&str) -> bool,
) -> Reading<Vec<Column>> {
    let feature =
        |name: &str| info.features.iter().find(|(key, _)| key == name).map(|pair| &pair.1);
    let names: Vec<&str> = match info.codebase_version {
        Version::Three => info.features.iter().map(|(name, _)| name.as_str()).collect(),
        Version::Two => {
            schema(file).root_schema().get_fields().iter().map(|of| of.name()).collect()
        }
    };
    let mut columns = Vec::new();
    let mut offset = 0;
    for name in names {
        let feature = feature(name);
        if feature.is_some_and(is_camera) || !is_wanted(name) {
            continue;
        }
        let stored: Vec<_> = leaves(schema(file), name).map(|(_, leaf)| leaf).collect();
        let declared = feature.filter(|_| info.codebase_version == Version::Three);
        let dtype = declared.map_or("", |feature| &feature.dtype);
        let element = match stored[..] {
            [] => return Err(wrong(format!("it has no column {name}, which {INFO} lists"))),
            [leaf] if leaf.physical_type() == Physical::BYTE_ARRAY => Element::Text,
            [_] if dtype.starts_with("float") => Element::Float,
            [_] if dtype.contains("int") => Element::Integer,
            [leaf] if dtype == "bool" || leaf.physical_type() == Physical::BOOLEAN => Element::Flag,
            [leaf] if is_float(leaf) => Element::Float,
            [_] => Element::Integer,
            _ => Element::Text,
        };
        let mut shape = Vec::new();
        if element.is_number() && stored[0].max_rep_level() > 0 {
            let count = first_count(file, name)?;
            let product = |shape: &[usize]| shape.iter().try_fold(1, |all, n| n.checked_mul(all));
            shape = match feature.map(|feature| &feature.shape) {
                Some(shape) if shape == &[1] && count == 1 && declared.is_some() => Vec::new(),
                Some(shape) if product(shape) == Some(count) => shape.clone(),
                _ => vec![count],
            };
        }
        let column = Column { name: name.into(), element, shape, offset };
        offset += column.bytes();
        columns.push(column);
    }
    Ok(columns)
}

fn first_count(file: &Parquet, name: &str) -> Reading<usize> {
    for number in groups(file) {
        let group = file.get_row_group(number)?;
        if rows(&*group)? > 0 {
            return Ok(Leaf::open(&*group, name)?.numbers(1)?.1[0]);
        }
    }
    Err(wrong("it has no rows".into()))
}
