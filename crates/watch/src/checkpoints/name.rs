//! What a checkpoint's name says of how far training had got.

use std::borrow::Cow;
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;

pub(super) fn compile(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is a constant")
}

static TEMPORARY: LazyLock<Regex> = LazyLock::new(|| {
    compile(r"^\.tmp|^\.?te?mp[-_.]|[-_.]te?mp($|[-_.])|\.(part|partial|incomplete)$|~$")
});
static LOG: LazyLock<Regex> =
    LazyLock::new(|| compile(r"tfevents|config|\.(log|out|err|csv|jsonl|ya?ml|png|jpg|wav|py)$"));
static SAVE: LazyLock<Regex> =
    LazyLock::new(|| compile(r"(?i)[0-9]|last|latest|ckpt|checkpoint|model|state|weights"));
/// The most significant first: steps may be counted anew in each epoch.
static COUNTERS: LazyLock<[Regex; 2]> = LazyLock::new(|| {
    ["epochs?|ep", "(?:global)?steps?|iter(?:ation)?s?|it|updates?"]
        .map(|label| compile(&format!(r"(?i)(?:^|[^a-z])(?:{label})[-_=.]?([0-9]+)")))
});
/// A whole number is the one group. The rest are metrics: fractions, or numbers with such a label.
static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    compile(
        r"(?ix) (?:loss|acc(?:uracy)?|score|[wc]er|bleu|ppl|fid|psnr|reward|map|iou|f1) [-_=]{0,2} [0-9]+ (?:\.[0-9]+)?
        | -? [0-9]+ \. [0-9]+ (?:e[-+]?[0-9]+)? | ([0-9]+)",
    )
});

pub(super) fn of(path: &Path) -> Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}

/// Its writer meant to rename it.
pub(super) fn is_temporary(path: &Path) -> bool {
    path.iter().any(|part| TEMPORARY.is_match(&part.to_string_lossy()))
}

/// For a match whose content tells nothing.
pub(super) fn suggests_a_checkpoint(path: &Path) -> bool {
    SAVE.is_match(&path.to_string_lossy()) && !LOG.is_match(&of(path))
}

/// A place in a series. Only places in one series can be compared.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    /// The path without its numbers.
    pub series: String,
    pub counts: Vec<u128>,
}

impl Place {
    pub fn of(path: &Path) -> Self {
        let parts: Vec<_> = path.iter().map(|part| part.to_string_lossy()).collect();
        let find = |read: fn(&str) -> Self| {
            let mut places = parts.iter().map(|part| read(part)).enumerate();
            places.rfind(|(_, place)| !place.counts.is_empty())
        };
        let Some((index, place)) = find(Self::labelled).or_else(|| find(Self::numbered)) else {
            return Self { series: parts.join("/"), counts: Vec::new() };
        };
        let series = [parts[..index].join("/"), place.series, parts[index + 1..].join("/")];
        Self { series: series.join("/"), ..place }
    }

    /// By epoch and step, whatever else the name holds.
    fn labelled(name: &str) -> Self {
        let counts = COUNTERS.each_ref().map(|label| label.captures(name)?[1].parse().ok());
        let kind = name.chars().take_while(|letter| letter.is_alphabetic());
        let extension = name.rsplit('.').next().filter(|end| end.chars().all(char::is_alphabetic));
        let labels = counts.map(|count: Option<u128>| count.is_some());
        let series = format!("{}{labels:?}{extension:?}", kind.collect::<String>());
        Self { series, counts: counts.into_iter().flatten().collect() }
    }

    fn numbered(name: &str) -> Self {
        let numbers = NUMBER.captures_iter(name);
        let counts = numbers.filter_map(|number| number.get(1)?.as_str().parse().ok()).collect();
        Self { series: NUMBER.replace_all(name, "#").into_owned(), counts }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_training_comes_later_whatever_its_metric() {
        for (earlier, later) in [
            ("step-9", "step-10"),
            ("009000", "010000"),
            ("G_900.pth", "G_1000.pth"),
            ("model.9.pt", "model.10.pt"),
            ("step-9/rank0.pt", "step-10/rank0.pt"),
            ("epoch=1-step=900.ckpt", "epoch=2-step=100.ckpt"),
            ("val_loss=0.91-epoch=9.ckpt", "val_loss=0.35-epoch=10.ckpt"),
            ("model-2.5-9.pt", "model-1.25-10.pt"),
            ("acc93_9.pt", "acc91_10.pt"),
            ("ckpt-9-0.9.pt", "ckpt-10-0.1.pt"),
        ] {
            let (first, second) = (Place::of(earlier.as_ref()), Place::of(later.as_ref()));
            assert_eq!(first.series, second.series);
            assert!(first < second, "{first:?} {second:?}");
        }
    }

    #[test]
    fn a_name_with_only_a_metric_has_no_place() {
        for name in ["last.ckpt", "best-0.93.pt", "loss=12.pt", "val_acc_0.5"] {
            assert!(Place::of(name.as_ref()).counts.is_empty(), "{name}");
        }
    }

    #[test]
    fn temporary_names_are_told_from_lookalikes() {
        for name in ["a.pt.tmp", "tmp-checkpoint-5", ".tmpX7a2", "a.tmp.pt", "a.part", "a.tmp/b"] {
            assert!(is_temporary(name.as_ref()), "{name}");
        }
        for name in ["chat_template.jinja", "temporal.pt", "attempt-1", "part-1.pt"] {
            assert!(!is_temporary(name.as_ref()), "{name}");
        }
    }
}
