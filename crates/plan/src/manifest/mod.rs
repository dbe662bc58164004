//! Reads each example's lengths from manifests, as a stream and on all cores.

mod columnar;
mod columns;
mod delimited;
mod formula;
mod gather;
mod json;
mod notable;
mod recipe;
mod shards;
mod source;
mod tokens;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::prelude::*;

pub use columns::{Columns, Kind};
pub(crate) use formula::{Count, Formula, Input, Term};
use gather::{Gatherer, Part};
use notable::Notable;
pub use notable::{MOST_FLAGGED, Named};
pub(crate) use recipe::KeyRecipe;
pub use recipe::{Recipe, RecipeError};
use source::Source;
pub use tokens::{TokenCounter, TokenizerError};

/// What is wrong with a file. The text reads on from the file's name.
#[derive(Debug)]
struct Fault {
    line: Option<u64>,
    text: String,
}

impl Fault {
    fn new(text: impl Into<String>) -> Self {
        Self { line: None, text: text.into() }
    }

    fn at(line: u64, text: impl Into<String>) -> Self {
        Self { line: Some(line), text: text.into() }
    }

    fn within(self, path: &Path) -> ManifestError {
        let place = self.line.map_or(String::new(), |line| format!(":{line}:"));
        ManifestError(format!("{}{place} {}", path.display(), self.text))
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ManifestError(String);

#[derive(Clone, Copy)]
enum Cell<'a> {
    Number(f64),
    Text(&'a [u8]),
    /// Text from a file that writes one and a half as 1,5.
    CommaText(&'a [u8]),
    /// A list of this many items.
    List(usize),
}

/// Where a reader puts the cells of each row. A row may have several cells of one column.
trait Rows {
    /// The number that `put` takes for this column, if it is wanted.
    fn column(&mut self, name: &[u8]) -> Option<usize>;
    /// Whether a column below `parent`, as in `parent.child`, may be wanted.
    fn enters(&self, parent: &[u8]) -> bool;
    fn put(&mut self, column: usize, cell: Cell<'_>);
    fn end(&mut self, line: u64, name: impl FnOnce() -> Option<String>) -> Result<(), Fault>;
    /// Ends a row that the manifest itself marks as unused.
    fn skip(&mut self);
    fn has_enough(&self) -> bool {
        false
    }
    fn saw_conversation(&mut self) {}
}

/// The columns that may name an example, the best first.
const NAME_COLUMNS: [&str; 14] = [
    "id",
    "key",
    "audio_filepath",
    "utt_id",
    "uid",
    "path",
    "file_name",
    "filename",
    "file",
    "audio.path",
    "audio_path",
    "wav",
    "name",
    "column1",
];

/// What NeMo sorts an example into a bucket by.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Key {
    /// The duration, or else the first length.
    pub first: f64,
    pub text: u32,
    /// Audio and text together, in tokens.
    pub total: u32,
}

#[derive(Debug)]
pub struct Examples {
    /// One column for each of the profile's dimensions.
    pub lengths: Vec<Vec<u32>>,
    /// Empty unless the recipe asks for them.
    pub keys: Vec<Key>,
    /// Rows marked `_skipme`.
    pub unused: usize,
    pub files: usize,
    /// The longest few in each dimension.
    pub longest: Vec<Named>,
    /// The first `MOST_FLAGGED` of those that the caller picked out.
    pub flagged: Vec<Named>,
}

impl Examples {
    pub fn count(&self) -> usize {
        self.lengths[0].len()
    }
}

/// Picks out examples to be named, by their lengths and key.
pub type Flag<'a> = &'a (dyn Fn(&[u32], Key) -> bool + Sync);

pub struct Manifests {
    paths: Vec<PathBuf>,
    /// The first file with a row stays open, since it may be a pipe. Those before it have none.
    first: (usize, Source),
    columns: Columns,
}

impl Manifests {
    /// Finds the files, and looks at the first rows.
    pub fn open(names: &[PathBuf]) -> Result<Self, ManifestError> {
        let mut paths = Vec::new();
        for name in names {
            paths.extend(shards::expand(name).map_err(|fault| fault.within(name))?);
        }
        for (index, path) in paths.iter().enumerate() {
            let mut columns = Columns::default();
            let open = |columns| Source::open(path)?.sampled(columns);
            let source = open(&mut columns).map_err(|fault| fault.within(path))?;
            if !columns.is_empty() {
                return Ok(Self { paths, first: (index, source), columns });
            }
        }
        Err(match paths.as_slice() {
            [path] => Fault::new("has no examples").within(path),
            _ => ManifestError("the manifests have no examples".into()),
        })
    }

    pub fn columns(&self) -> &Columns {
        &self.columns
    }

    pub fn read(self, recipe: &Recipe, flag: Flag<'_>) -> Result<Examples, ManifestError> {
        let Self { paths, first: (start, source), .. } = self;
        let notable = Notable::new(&paths, recipe.dims.len());
        // Reading stops at a fault, but what comes before it is finished, so the first is told.
        let faulty = AtomicUsize::new(usize::MAX);
        let read_file = |file: usize, source: Option<Source>| {
            let is_wanted = || faulty.load(Ordering::Relaxed) > file;
            let note = |_: &Fault| _ = faulty.fetch_min(file, Ordering::Relaxed);
            let source = source.map_or_else(|| Source::open(&paths[file]), Ok).inspect_err(note)?;
            let pieces = source.take_while(|_| is_wanted()).enumerate().par_bridge();
            let parts = pieces.map(|(order, piece)| {
                let mut rows = Gatherer::new(recipe, flag, &notable, file);
                let read = piece.and_then(|piece| piece.read(&mut rows)).inspect_err(note);
                (order, read.map(|()| rows.finish()))
            });
            let mut parts: Vec<_> = parts.collect();
            parts.sort_by_key(|(order, _)| *order);
            parts.into_iter().map(|(_, part)| part).collect::<Result<Vec<_>, Fault>>()
        };
        let mut sources: Vec<_> = (start..paths.len()).map(|file| (file, None)).collect();
        sources[0].1 = Some(source);
        let files = sources.into_par_iter().map(|(file, source)| {
            read_file(file, source).map_err(|fault| fault.within(&paths[file]))
        });
        let files = files.collect::<Vec<_>>().into_iter().collect::<Result<Vec<_>, _>>()?;
        let Part { lengths, keys, unused } = Part::joined(files.into_iter().flatten().collect());
        if lengths.first().is_none_or(Vec::is_empty) {
            return Err(ManifestError("every example is marked _skipme".into()));
        }
        let (longest, flagged) = notable.finish();
        Ok(Examples { lengths, keys, unused, files: paths.len(), longest, flagged })
    }
}

#[cfg(test)]
mod tests;
