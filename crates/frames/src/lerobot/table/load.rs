//! Reads the tables, on several threads and a little at a time.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::{Mutex, OnceLock};
use std::thread;

use parquet::file::reader::{FileReader, RowGroupReader};
use serde_json::Value;

use super::{Run, Table, number, scratch_failed};
use crate::lerobot::columns::{self, Leaf, Parquet, Reading, leaves, wrong};
use crate::lerobot::store::Store;
use crate::lerobot::{Column, Dataset, Element, Episode, Error, Kind, Result, Source};
use crate::locked;

/// How much of a table one thread converts at once.
const PART_BYTES: usize = 256 << 10;
/// Writers look at a page's size only after this many values.
const ROWS_A_PAGE: usize = 1024;

struct Loading<'a> {
    dataset: &'a Dataset,
    records: Store,
    times: Mutex<Vec<f32>>,
    texts: Mutex<HashMap<String, u32>>,
    runs: Mutex<Vec<Run>>,
    unpacking_bytes: Mutex<usize>,
    failure: OnceLock<Error>,
}

impl Table {
    /// `is_interrupted` is asked now and then, on the calling thread.
    pub fn load(
        dataset: &Dataset,
        in_memory: bool,
        threads: usize,
        is_interrupted: &dyn Fn() -> bool,
    ) -> Result<Self> {
        let mut files = BTreeMap::<&Path, Vec<&Episode>>::new();
        for episode in &dataset.episodes {
            files.entry(&episode.table).or_default().push(episode);
        }
        let record_bytes = dataset.record_bytes();
        // A refused allocation would abort the process.
        let held = dataset.rows() * (size_of::<f32>() + usize::from(in_memory) * record_bytes);
        Vec::<u8>::new().try_reserve_exact(held).map_err(|_| {
            let problem = format!("there is no memory for its {} rows", dataset.rows());
            Error::new(Kind::System, problem).at(dataset.root.display())
        })?;
        let loading = Loading {
            dataset,
            records: match in_memory {
                true => Store::in_memory(record_bytes * dataset.rows()),
                false => Store::on_disk().map_err(scratch_failed)?,
            },
            times: Mutex::new(vec![0.0; dataset.rows()]),
            texts: Mutex::default(),
            runs: Mutex::default(),
            unpacking_bytes: Mutex::default(),
            failure: OnceLock::new(),
        };
        let helpers = threads.min(files.len()) - 1;
        let files = Mutex::new(files.into_iter());
        let work = |is_interrupted: &dyn Fn() -> bool| {
            while loading.failure.get().is_none() {
                let Some((path, episodes)) = locked(&files).next() else { return };
                let place = || format!("episode {}", episodes[0].index);
                let read = columns::with_file(path, |file| loading.file(file, &episodes));
                if let Err(error) = read {
                    let error = if episodes.len() == 1 { error.at(place()) } else { error };
                    loading.failure.get_or_init(|| error);
                } else if is_interrupted() {
                    loading.failure.get_or_init(|| Error::new(Kind::Interrupted, "interrupted"));
                }
            }
        };
        thread::scope(|scope| {
            for _ in 0..helpers {
                // Under a limit on threads, fewer will do.
                thread::Builder::new().spawn_scoped(scope, || work(&|| false)).ok();
            }
            work(is_interrupted);
        });
        if let Some(error) = loading.failure.into_inner() {
            return Err(error);
        }
        let mut texts: Vec<_> = locked(&loading.texts).drain().collect();
        texts.sort_unstable_by_key(|&(_, number)| number);
        let mut runs = std::mem::take(&mut *locked(&loading.runs));
        runs.sort_unstable_by_key(|run| run.rows.start);
        Ok(Self {
            records: loading.records,
            record_bytes,
            times: std::mem::take(&mut locked(&loading.times)),
            texts: texts.into_iter().map(|(text, _)| text).collect(),
            runs,
            unpacking_bytes: *locked(&loading.unpacking_bytes),
        })
    }
}

/// Reads one column of a row group.
enum Reader<'a> {
    Numbers(Box<Leaf>),
    Texts(Box<dyn Iterator<Item = Reading<Value>> + 'a>),
}

impl Loading<'_> {
    fn file(&self, file: &Parquet, episodes: &[&Episode]) -> Reading<()> {
        let mut seen = vec![0; episodes.len()];
        for number in columns::groups(file) {
            let group = file.get_row_group(number)?;
            let (mut runs, mut first) = (Vec::new(), 0);
            let indices = columns::scalars(&*group, "episode_index")?.into_whole();
            for same in indices.chunk_by(i64::eq) {
                let found = match self.dataset.is_joined {
                    true => episodes.binary_search_by_key(&same[0], |one| one.index as i64).ok(),
                    // A merge may have left another number in an episode's own file.
                    false => Some(0),
                };
                if let Some(which) = found {
                    let (rows, before) = (&episodes[which].rows, seen[which]);
                    seen[which] += same.len();
                    if seen[which] <= rows.len() {
                        let rows = rows.start + before as u32..rows.start + seen[which] as u32;
                        runs.push(Run { rows, group: number, first });
                    }
                }
                first += same.len();
            }
            if !runs.is_empty() {
                self.group(&*group, &runs)?;
                self.note_images(&*group)?;
                locked(&self.runs).extend(runs);
            }
        }
        match episodes.iter().zip(seen).find(|(episode, seen)| episode.rows.len() != *seen) {
            Some((episode, seen)) => Err(wrong(format!(
                "it has {seen} frames of episode {}, and the metadata says {}",
                episode.index,
                episode.rows.len()
            ))),
            None => Ok(()),
        }
    }

    fn group(&self, group: &dyn RowGroupReader, runs: &[Run]) -> Reading<()> {
        let (columns, width) = (&self.dataset.columns, self.dataset.record_bytes());
        let open = |column: &Column| match column.element.is_number() {
            true => Ok(Reader::Numbers(Box::new(Leaf::open(group, &column.name)?))),
            false => Ok(Reader::Texts(Box::new(columns::values(group, &column.name)?))),
        };
        let mut readers = columns.iter().map(open).collect::<Reading<Vec<_>>>()?;
        let time = self.dataset.column("timestamp").expect("it is checked on opening");
        let at_once = PART_BYTES.div_ceil(width);
        let (mut records, mut done) = (Vec::new(), 0);
        for run in runs {
            while done < run.first {
                let rows = at_once.min(run.first - done);
                readers.iter_mut().try_for_each(|reader| reader.skip(rows))?;
                done += rows;
            }
            for start in run.rows.clone().step_by(at_once) {
                let rows = at_once.min((run.rows.end - start) as usize);
                records.resize(rows * width, 0);
                for (column, reader) in columns.iter().zip(&mut readers) {
                    self.convert(column, reader, start, &mut records)?;
                }
                if let Err(error) = self.records.write(start as usize * width, &records) {
                    self.failure.get_or_init(|| scratch_failed(error));
                }
                let mut times = locked(&self.times);
                for (into, record) in times[start as usize..].iter_mut().zip(records.chunks(width))
                {
                    *into = number(time.element, &record[time.offset..]) as f32;
                }
                done += rows;
            }
        }
        Ok(())
    }

    /// Fills one column of the records, the first of which is the row `start`.
    fn convert(
        &self,
        column: &Column,
        reader: &mut Reader<'_>,
        start: u32,
        records: &mut [u8],
    ) -> Reading<()> {
        let records = records.chunks_mut(self.dataset.record_bytes());
        let fields = records.map(|record| &mut record[column.offset..][..column.bytes()]);
        let leaf = match reader {
            Reader::Numbers(leaf) => leaf,
            Reader::Texts(values) => {
                for (field, value) in fields.zip(values) {
                    let text = value?.to_string();
                    let mut texts = locked(&self.texts);
                    let next = texts.len() as u32;
                    field.copy_from_slice(&texts.entry(text).or_insert(next).to_ne_bytes());
                }
                return Ok(());
            }
        };
        let (numbers, counts) = leaf.numbers(fields.len())?;
        if let Some(odd) = counts.iter().position(|&count| count != column.values()) {
            let row = start + odd as u32;
            let episode = self.dataset.episode_of(row);
            return Err(wrong(format!(
                "{} has {} values in {}, and should have {}",
                column.name,
                counts[odd],
                episode.place(row - episode.rows.start),
                column.values()
            )));
        }
        match column.element {
            Element::Float => spread(fields, &numbers.into_real(), |n| (n as f32).to_ne_bytes()),
            Element::Integer => spread(fields, &numbers.into_whole(), i64::to_ne_bytes),
            _ => spread(fields, &numbers.into_whole(), |n| [u8::from(n != 0)]),
        }
        Ok(())
    }

    /// A page of images is held twice, before and after it is decompressed, beside a dictionary.
    fn note_images(&self, group: &dyn RowGroupReader) -> Reading<()> {
        let (about, rows) = (group.metadata(), columns::rows(group)?);
        for camera in self.dataset.cameras.iter().filter(|one| one.source == Source::Images) {
            for (leaf, _) in leaves(about.schema_descr(), &camera.name) {
                let bytes = usize::try_from(about.column(leaf).uncompressed_size())?;
                let held = if rows > ROWS_A_PAGE { 3 * ROWS_A_PAGE } else { 2 * rows };
                let mut most = locked(&self.unpacking_bytes);
                *most = (*most).max((bytes / rows).saturating_mul(held));
            }
        }
        Ok(())
    }
}

impl Reader<'_> {
    fn skip(&mut self, rows: usize) -> Reading<()> {
        match self {
            Self::Numbers(leaf) => leaf.numbers(rows).map(drop),
            Self::Texts(values) => values.take(rows).try_for_each(|value| value.map(drop)),
        }
    }
}

fn spread<'a, T: Copy, const N: usize>(
    fields: impl Iterator<Item = &'a mut [u8]>,
    values: &[T],
    bytes: impl Fn(T) -> [u8; N],
) {
    let mut values = values.iter();
    for field in fields {
        for (into, &value) in field.as_chunks_mut().0.iter_mut().zip(&mut values) {
            *into = bytes(value);
        }
    }
}
