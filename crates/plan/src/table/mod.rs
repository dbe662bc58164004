//! NeMo's bucket tables: where they put an example, and how they are made, read and judged.

mod audit;
mod axes;
mod config;
mod grid;
mod search;

use std::fmt::Write as _;

use serde::Serialize;

use crate::manifest::Key;
pub use audit::Audit;
pub use axes::{Axes, Layout};
pub use config::{Config, ConfigError};
pub(crate) use grid::Capacity;

/// What the first number of a bin measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Measure {
    Seconds,
    /// A column that is not known to be in seconds.
    Length,
    AudioTokens,
    TotalTokens,
}

/// The greatest lengths that a bucket takes.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Bin {
    pub first: f64,
    pub text: Option<f64>,
}

/// A setting that drops examples before they reach a bucket.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Filter {
    MinDuration(f64),
    MaxDuration(f64),
    MinTokens(f64),
    MaxTokens(f64),
    MinTps(f64),
    MaxTps(f64),
}

impl Filter {
    /// The setting's name, if it drops the example.
    fn drops(self, key: Key) -> Option<&'static str> {
        // A conversation with no audio passes the filters of audio.
        let (seconds, has_audio, total) = (key.first, key.first > 0.0, f64::from(key.total));
        let rate = f64::from(key.text) / seconds;
        match self {
            Self::MinDuration(least) if has_audio && seconds < least => Some("min_duration"),
            Self::MaxDuration(most) if seconds > most => Some("max_duration"),
            Self::MinTokens(least) if total < least => Some("min_tokens"),
            Self::MaxTokens(most) if total > most => Some("max_tokens"),
            Self::MinTps(least) if has_audio && rate < least => Some("min_tps"),
            Self::MaxTps(most) if has_audio && rate > most => Some("max_tps"),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    pub measure: Measure,
    /// In rising order.
    pub bins: Vec<Bin>,
    pub sizes: Vec<u32>,
    /// `token_equivalent_duration`.
    pub token_seconds: Option<f64>,
    /// Whether an example with too much text for its duration's buckets is dropped, not moved on.
    is_strict: bool,
    filters: Vec<Filter>,
    /// Each bucket's greatest ratio of text to the first measure, or none.
    ratios: Vec<f64>,
}

impl Table {
    pub fn is_2d(&self) -> bool {
        self.bins[0].text.is_some()
    }

    /// The bucket that NeMo gives an example, or the setting by which it silently drops it.
    pub fn place(&self, key: Key) -> Result<usize, &'static str> {
        if let Some(setting) = self.filters.iter().find_map(|filter| filter.drops(key)) {
            return Err(setting);
        }
        let first = match self.measure {
            Measure::Seconds | Measure::Length => key.first,
            Measure::AudioTokens => (key.first / self.token_seconds.unwrap_or(1.0)).ceil(),
            Measure::TotalTokens => key.total.into(),
        };
        let (start, text) =
            (self.bins.partition_point(|bin| bin.first < first), f64::from(key.text));
        let is_near = |bin: &&Bin| !self.is_strict || bin.first == self.bins[start].first;
        let mut near = self.bins[start..].iter().take_while(is_near);
        let found = near.position(|bin| bin.text.is_none_or(|most| text <= most));
        let bucket = start + found.ok_or("bucket_duration_bins")?;
        match self.ratios.get(bucket) {
            Some(&most) if text / first > most && self.measure == Measure::Seconds => {
                Err("max_tps")
            }
            Some(&most) if text / first > most => Err("max_tpt"),
            _ => Ok(bucket),
        }
    }

    /// As `bucket_duration_bins` has them.
    pub fn bins_as_json(&self) -> serde_json::Value {
        let number = |number: f64, is_whole: bool| match is_whole && number.fract() == 0.0 {
            true => serde_json::json!(number as u64),
            false => serde_json::json!(number),
        };
        let bin = |bin: &Bin| {
            let first = number(bin.first, self.measure != Measure::Seconds);
            bin.text.map_or(first.clone(), |text| [first, number(text, true)].into())
        };
        self.bins.iter().map(bin).collect()
    }

    /// The lines for a config's `train_ds`.
    pub fn to_yaml(&self) -> String {
        let mut yaml = String::new();
        let mut set = |name: &str, value: &dyn std::fmt::Display| {
            writeln!(yaml, "{name}: {value}").expect("a string takes any write");
        };
        set("use_bucketing", &true);
        set("num_buckets", &self.bins.len());
        set("bucket_duration_bins", &self.bins_as_json());
        set("bucket_batch_size", &serde_json::json!(self.sizes));
        if self.is_2d() {
            set("bucketing_2d_strict_mode", &self.is_strict);
        }
        if self.measure == Measure::TotalTokens {
            set("use_multimodal_sampling", &true);
            set("measure_total_length", &true);
            self.token_seconds.inspect(|seconds| set("token_equivalent_duration", seconds));
        }
        for filter in &self.filters {
            match filter {
                Filter::MaxDuration(most) => set("max_duration", &serde_json::json!(most)),
                Filter::MaxTokens(most) => set("max_tokens", most),
                _ => {}
            }
        }
        yaml
    }
}

#[cfg(test)]
mod tests;
