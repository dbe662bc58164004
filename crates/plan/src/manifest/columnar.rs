//! Parquet. Only the wanted columns are read, a batch of rows at a time.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parquet::basic::Repetition;
use parquet::column::reader::{ColumnReader, ColumnReaderImpl, get_column_reader};
use parquet::data_type::{ByteArray, DataType};
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader, RowGroupMetaData};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::{ColumnDescriptor, Type};

use super::{Cell, Fault, NAME_COLUMNS, Rows};

const BATCH: usize = 1024;

impl From<ParquetError> for Fault {
    fn from(error: ParquetError) -> Self {
        Self::new(format!("cannot be read as Parquet: {error}"))
    }
}

pub(super) struct Parquet {
    path: PathBuf,
    metadata: ParquetMetaData,
    leaves: Vec<Leaf>,
}

struct Leaf {
    /// As in JSON: `audio.path`, without the levels that Parquet adds for a list.
    name: String,
    /// For a list of plain values, the definition level from which there is an item.
    item_level: Option<i16>,
}

impl Leaf {
    fn new(column: &ColumnDescriptor, root: &Type) -> Self {
        let parts = column.path().parts();
        let (mut names, mut node, mut level, mut item_level) = (Vec::new(), root, 0, None);
        let mut is_element = false;
        for part in parts {
            let Some(child) = node.get_fields().iter().find(|child| child.name() == part) else {
                break;
            };
            node = child;
            let repetition = node.get_basic_info().repetition();
            level += i16::from(repetition != Repetition::REQUIRED);
            let is_list = repetition == Repetition::REPEATED;
            if names.is_empty() || !(is_list || is_element) {
                names.push(part.as_str());
                item_level = None;
            }
            if is_list {
                item_level = item_level.or(Some(level));
            }
            is_element = is_list && node.is_group() && node.get_fields().len() == 1;
        }
        Self { name: names.join("."), item_level }
    }
}

impl Parquet {
    pub(super) fn open(path: &Path) -> Result<Self, Fault> {
        if !path.is_file() {
            return Err(Fault::new("is Parquet, which cannot be read from a pipe: name the file"));
        }
        let metadata = ParquetMetaDataReader::new().parse_and_finish(&File::open(path)?)?;
        let schema = metadata.file_metadata().schema_descr();
        let leaves = schema.columns().iter().map(|leaf| Leaf::new(leaf, schema.root_schema()));
        Ok(Self { path: path.into(), leaves: leaves.collect(), metadata })
    }

    pub(super) fn row_groups(&self) -> usize {
        self.metadata.num_row_groups()
    }

    pub(super) fn read(&self, group: usize, rows: &mut impl Rows) -> Result<(), Fault> {
        if rows.has_enough() {
            return Ok(());
        }
        // Clones of a file share their position, so each thread opens its own.
        let file = Arc::new(File::open(&self.path)?);
        let groups = self.metadata.row_groups();
        let open =
            |leaf: usize| Column::open(&file, &groups[group], leaf, self.leaves[leaf].item_level);
        let mut wanted = Vec::new();
        for (index, leaf) in self.leaves.iter().enumerate() {
            // Audio and images are stored as bytes, and are no length.
            if !leaf.name.ends_with(".bytes")
                && let Some(column) = rows.column(leaf.name.as_bytes())
            {
                wanted.push((column, open(index)?));
            }
        }
        let naming = NAME_COLUMNS.iter().find_map(|naming| {
            self.leaves.iter().position(|leaf| leaf.name.eq_ignore_ascii_case(naming))
        });
        let mut names = naming.map(open).transpose()?;
        let before: i64 = groups[..group].iter().map(|group| group.num_rows()).sum();
        for row in 0..groups[group].num_rows() {
            for (column, values) in &mut wanted {
                values.next_row(|cell| rows.put(*column, cell))?;
            }
            rows.end((before + row + 1) as u64, || names.as_mut()?.name(row as usize))?;
            if rows.has_enough() {
                break;
            }
        }
        Ok(())
    }
}

struct Column {
    reader: ColumnReader,
    item_level: Option<i16>,
    /// The definition level of a value that is not null.
    value_level: i16,
    /// What a stored decimal is divided by.
    unit: f64,
    is_decimal: bool,
    definitions: Vec<i16>,
    repetitions: Vec<i16>,
    numbers: Vec<f64>,
    texts: Vec<ByteArray>,
    /// The levels in this batch, and the levels and values that have been used.
    levels: usize,
    used: (usize, usize),
    /// Rows that have been read or skipped.
    passed: usize,
}

impl Column {
    fn open(
        file: &Arc<File>,
        group: &RowGroupMetaData,
        leaf: usize,
        item_level: Option<i16>,
    ) -> Result<Self, Fault> {
        let (chunk, rows) = (group.column(leaf), group.num_rows() as usize);
        let pages = SerializedPageReader::new(file.clone(), chunk, rows, None)?;
        let descriptor = chunk.column_descr();
        Ok(Self {
            reader: get_column_reader(chunk.column_descr_ptr(), Box::new(pages)),
            item_level,
            value_level: descriptor.max_def_level(),
            unit: 10f64.powi(descriptor.type_scale().max(0)),
            is_decimal: descriptor.type_precision() > 0,
            definitions: Vec::new(),
            repetitions: Vec::new(),
            numbers: Vec::new(),
            texts: Vec::new(),
            levels: 0,
            used: (0, 0),
            passed: 0,
        })
    }

    /// Skips some rows, and reads the batch after them.
    fn load(&mut self, skipped: usize, count: usize) -> Result<(), ParquetError> {
        fn read<T: DataType>(
            reader: &mut ColumnReaderImpl<T>,
            (skipped, count): (usize, usize),
            (definitions, repetitions): (&mut Vec<i16>, &mut Vec<i16>),
            read: &mut (usize, usize),
        ) -> Result<impl Iterator<Item = T::T> + use<T>, ParquetError> {
            let mut values = Vec::new();
            definitions.clear();
            repetitions.clear();
            reader.skip_records(skipped)?;
            let (rows, _, levels) =
                reader.read_records(count, Some(definitions), Some(repetitions), &mut values)?;
            *read = (rows, levels);
            Ok(values.into_iter())
        }
        let (rows, levels) = ((skipped, count), (&mut self.definitions, &mut self.repetitions));
        let (mut got, unit) = ((0, 0), self.unit);
        self.numbers = match &mut self.reader {
            ColumnReader::Int32ColumnReader(reader) => {
                read(reader, rows, levels, &mut got)?.map(|n| f64::from(n) / unit).collect()
            }
            ColumnReader::Int64ColumnReader(reader) => {
                read(reader, rows, levels, &mut got)?.map(|n| n as f64 / unit).collect()
            }
            ColumnReader::FloatColumnReader(reader) => {
                read(reader, rows, levels, &mut got)?.map(f64::from).collect()
            }
            ColumnReader::DoubleColumnReader(reader) => {
                read(reader, rows, levels, &mut got)?.collect()
            }
            ColumnReader::FixedLenByteArrayColumnReader(reader) if self.is_decimal => {
                read(reader, rows, levels, &mut got)?.map(|n| big_endian(n.data()) / unit).collect()
            }
            ColumnReader::ByteArrayColumnReader(reader) => {
                self.texts = read(reader, rows, levels, &mut got)?.collect();
                Vec::new()
            }
            // Booleans and the like are shown as nulls.
            _ => {
                (self.definitions, self.item_level) = (vec![-1; count], None);
                got = (count, count);
                Vec::new()
            }
        };
        (self.passed, self.levels, self.used) = (self.passed + skipped + got.0, got.1, (0, 0));
        match self.levels {
            0 => Err(ParquetError::EOF("a column has too few rows".into())),
            _ => Ok(()),
        }
    }

    fn next_row(&mut self, mut put: impl FnMut(Cell<'_>)) -> Result<(), ParquetError> {
        if self.used.0 == self.levels {
            self.load(0, BATCH)?;
        }
        let (mut items, mut is_list) = (0, false);
        loop {
            let level = self.definitions.get(self.used.0).copied().unwrap_or(self.value_level);
            if let Some(item_level) = self.item_level {
                is_list |= level + 1 >= item_level;
                let depth = self.repetitions.get(self.used.0).copied().unwrap_or(0);
                items += usize::from(level >= item_level && depth <= 1);
            } else if level == self.value_level {
                let number = self.numbers.get(self.used.1).map(|&number| Cell::Number(number));
                let text = || self.texts.get(self.used.1).map(|text| Cell::Text(text.data()));
                number.or_else(text).into_iter().for_each(&mut put);
                self.used.1 += 1;
            }
            self.used.0 += 1;
            if self.repetitions.get(self.used.0).is_none_or(|&depth| depth == 0) {
                break;
            }
        }
        if is_list {
            put(Cell::List(items));
        }
        Ok(())
    }

    /// Rows must be asked for in order.
    fn name(&mut self, row: usize) -> Option<String> {
        self.load(row.checked_sub(self.passed)?, 1).ok()?;
        let text = self.texts.first().map(|text| String::from_utf8_lossy(text.data()).into());
        text.or_else(|| self.numbers.first().map(f64::to_string))
    }
}

/// A signed whole number of any width.
fn big_endian(bytes: &[u8]) -> f64 {
    let sign = if bytes.first().is_some_and(|&byte| byte >= 0x80) { -1.0 } else { 0.0 };
    bytes.iter().fold(sign, |number, &byte| number * 256.0 + f64::from(byte))
}
