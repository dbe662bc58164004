//! NeMo's names for many files: `manifest__OP_0..7_CL_.json` or `manifest_{0..7}.json`.

use std::path::{Path, PathBuf};

use super::Fault;

const MOST_SHARDS: usize = 1 << 20;
const BRACKETS: [(&str, &str); 5] =
    [("_OP_", "_CL_"), ("{", "}"), ("(", ")"), ("[", "]"), ("<", ">")];

pub(super) fn expand(name: &Path) -> Result<Vec<PathBuf>, Fault> {
    let Some(pattern) = name.to_str().filter(|_| !name.exists()) else {
        return Ok(vec![name.into()]);
    };
    let mut paths = Vec::new();
    expand_into(pattern, &mut paths)?;
    Ok(paths)
}

fn expand_into(pattern: &str, paths: &mut Vec<PathBuf>) -> Result<(), Fault> {
    let Some((before, first, last, after)) = range(pattern) else {
        paths.push(pattern.into());
        return Ok(());
    };
    let width = if first.starts_with('0') { first.len() } else { 0 };
    let number = |digits: &str| digits.parse().unwrap_or(usize::MAX);
    if number(last).checked_sub(number(first)).is_none_or(|more| more >= MOST_SHARDS - paths.len())
    {
        return Err(Fault::new(format!("must name 1 to {MOST_SHARDS} shards, the lowest first")));
    }
    (number(first)..=number(last))
        .try_for_each(|shard| expand_into(&format!("{before}{shard:0width$}{after}"), paths))
}

/// The text before a range, its two ends, and the text after it.
fn range(pattern: &str) -> Option<(&str, &str, &str, &str)> {
    pattern.match_indices("..").find_map(|(at, _)| {
        let (left, right) = (&pattern[..at], &pattern[at + 2..]);
        let before = left.trim_end_matches(|c: char| c.is_ascii_digit());
        let after = right.trim_start_matches(|c: char| c.is_ascii_digit());
        let (first, last) = (&left[before.len()..], &right[..right.len() - after.len()]);
        let outside = |(open, close)| before.strip_suffix(open).zip(after.strip_prefix(close));
        let (before, after) = BRACKETS.into_iter().find_map(outside)?;
        (!first.is_empty() && !last.is_empty()).then_some((before, first, last, after))
    })
}
