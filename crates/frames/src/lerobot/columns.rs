//! Reads the columns of a Parquet file, a part at a time.

use std::fs::File;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use parquet::basic::{ConvertedType, LogicalType, Type as Physical};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::{ByteArray, DataType};
use parquet::errors::ParquetError;
use parquet::file::metadata::ParquetStatisticsPolicy::SkipAll;
use parquet::file::reader::{FileReader, RowGroupReader, SerializedFileReader};
use parquet::file::serialized_reader::ReadOptionsBuilder;
use parquet::record::Field;
use parquet::schema::types::{ColumnDescPtr, ColumnDescriptor, SchemaDescriptor, Type};
use serde_json::Value;

use super::{Error, Result, info};

pub(super) type Parquet = SerializedFileReader<File>;
pub(super) type Reading<T> = std::result::Result<T, ParquetError>;

/// Whatever goes wrong in `read` is blamed on the file. The library panics on some damage.
pub(super) fn with_file<T>(path: &Path, read: impl FnOnce(&Parquet) -> Reading<T>) -> Result<T> {
    let file = info::open(path)?.into_inner();
    let options = ReadOptionsBuilder::new().with_column_stats_policy(SkipAll);
    let options = options.with_size_stats_policy(SkipAll).build();
    let reading = AssertUnwindSafe(|| read(&Parquet::new_with_options(file, options)?));
    match catch_unwind(reading) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(ParquetError::External(error))) if error.is::<Error>() => {
            Err(Error::in_file(path, error))
        }
        Ok(Err(error)) => {
            Err(Error::in_file(path, format!("it is damaged or cut short ({error})")))
        }
        Err(_) => Err(Error::in_file(path, "it is damaged")),
    }
}

/// For a file that is whole, but holds the wrong thing.
pub(super) fn wrong(problem: String) -> ParquetError {
    ParquetError::External(Box::new(Error::invalid(problem)))
}

pub(super) fn schema(file: &Parquet) -> &SchemaDescriptor {
    file.metadata().file_metadata().schema_descr()
}

/// The stored columns that make up the column `name`, each with its number.
pub(super) fn leaves<'a>(
    schema: &'a SchemaDescriptor,
    name: &'a str,
) -> impl Iterator<Item = (usize, &'a ColumnDescPtr)> {
    schema.columns().iter().enumerate().filter(move |(_, leaf)| leaf.path().parts()[0] == name)
}

pub(super) fn is_float(leaf: &ColumnDescriptor) -> bool {
    matches!(leaf.physical_type(), Physical::FLOAT | Physical::DOUBLE)
        || leaf.logical_type_ref() == Some(&LogicalType::Float16)
}

/// The values of some rows, in the widest type of their kind.
pub(super) enum Numbers {
    Whole(Vec<i64>),
    Real(Vec<f64>),
}

impl Numbers {
    pub fn into_real(self) -> Vec<f64> {
        match self {
            Self::Whole(values) => values.into_iter().map(|value| value as f64).collect(),
            Self::Real(values) => values,
        }
    }

    pub fn into_whole(self) -> Vec<i64> {
        match self {
            Self::Whole(values) => values,
            Self::Real(values) => values.into_iter().map(|value| value as i64).collect(),
        }
    }
}

/// One stored column of a row group.
pub(super) struct Leaf {
    reader: ColumnReader,
    about: ColumnDescPtr,
}

impl Leaf {
    /// Of an image's two parts, the first has its bytes.
    pub fn open(group: &dyn RowGroupReader, name: &str) -> Reading<Self> {
        let all = || leaves(group.metadata().schema_descr(), name);
        let found = all().find(|(_, leaf)| leaf.name() == "bytes").or_else(|| all().next());
        let (number, about) = found.ok_or_else(|| wrong(format!("it has no column {name}")))?;
        Ok(Self { reader: group.get_column_reader(number)?, about: about.clone() })
    }

    /// The next rows' numbers, and how many of them each row has. A null is none.
    pub fn numbers(&mut self, rows: usize) -> Reading<(Numbers, Vec<usize>)> {
        use Numbers::{Real, Whole};
        let about = &*self.about;
        let is_unsigned = about.converted_type() == ConvertedType::UINT_32;
        match &mut self.reader {
            ColumnReader::BoolColumnReader(from) => read(from, about, rows, i64::from, Whole),
            ColumnReader::Int32ColumnReader(from) if is_unsigned => {
                read(from, about, rows, |value| i64::from(value as u32), Whole)
            }
            ColumnReader::Int32ColumnReader(from) => read(from, about, rows, i64::from, Whole),
            ColumnReader::Int64ColumnReader(from) => read(from, about, rows, i64::from, Whole),
            ColumnReader::FloatColumnReader(from) => read(from, about, rows, f64::from, Real),
            ColumnReader::DoubleColumnReader(from) => read(from, about, rows, f64::from, Real),
            ColumnReader::FixedLenByteArrayColumnReader(from) if is_float(about) => {
                let half = |bytes: parquet::data_type::FixedLenByteArray| {
                    half::f16::from_le_bytes([bytes.data()[0], bytes.data()[1]]).to_f64()
                };
                read(from, about, rows, half, Real)
            }
            _ => {
                Err(wrong(format!("its column {} does not hold numbers", about.path().parts()[0])))
            }
        }
    }

    /// The next row's bytes, unless it has none.
    pub fn bytes(&mut self) -> Reading<Option<ByteArray>> {
        let ColumnReader::ByteArrayColumnReader(from) = &mut self.reader else {
            return Err(wrong(format!(
                "its column {} holds no bytes",
                self.about.path().parts()[0]
            )));
        };
        Ok(read(from, &self.about, 1, |bytes| bytes, |mut values| values.pop())?.0)
    }
}

fn read<T: DataType, One, All>(
    from: &mut ColumnReaderImpl<T>,
    about: &ColumnDescriptor,
    rows: usize,
    convert: impl Fn(T::T) -> One,
    wrap: impl Fn(Vec<One>) -> All,
) -> Reading<(All, Vec<usize>)> {
    let (mut defined, mut repeated, mut values) = (Vec::new(), Vec::new(), Vec::new());
    let (read, _, levels) =
        from.read_records(rows, Some(&mut defined), Some(&mut repeated), &mut values)?;
    let mut counts = Vec::with_capacity(read);
    for level in 0..levels {
        let has_value = defined.get(level).is_none_or(|&depth| depth == about.max_def_level());
        match counts.last_mut() {
            Some(count) if repeated.get(level).is_some_and(|&depth| depth > 0) => {
                *count += usize::from(has_value);
            }
            _ => counts.push(usize::from(has_value)),
        }
    }
    if counts.len() != rows {
        return Err(ParquetError::EOF(format!("{} ends early", about.path())));
    }
    Ok((wrap(values.into_iter().map(convert).collect()), counts))
}

/// The column's one number in each row of a row group.
pub(super) fn scalars(group: &dyn RowGroupReader, name: &str) -> Reading<Numbers> {
    let (values, counts) = Leaf::open(group, name)?.numbers(rows(group)?)?;
    match counts.iter().position(|&count| count != 1) {
        Some(row) => Err(wrong(format!("its column {name} is not one number in row {row}"))),
        None => Ok(values),
    }
}

pub(super) fn rows(group: &dyn RowGroupReader) -> Reading<usize> {
    Ok(group.metadata().num_rows().try_into()?)
}

pub(super) fn groups(file: &Parquet) -> Range<usize> {
    0..file.num_row_groups()
}

/// Each row of a column of any shape, as JSON.
pub(super) fn values<'a>(
    group: &'a dyn RowGroupReader,
    name: &str,
) -> Reading<impl Iterator<Item = Reading<Value>> + 'a> {
    let root = group.metadata().schema_descr().root_schema();
    let field = root.get_fields().iter().find(|field| field.name() == name);
    let field = field.ok_or_else(|| wrong(format!("it has no column {name}")))?;
    let only = Type::group_type_builder(root.name()).with_fields(vec![field.clone()]).build()?;
    let rows = group.get_row_iter(Some(only))?;
    Ok(rows.map(|row| Ok(row?.get_column_iter().next().map_or(Value::Null, |(_, one)| json(one)))))
}

fn json(field: &Field) -> Value {
    match field {
        Field::Null => Value::Null,
        Field::Bool(value) => (*value).into(),
        Field::Int(value) => (*value).into(),
        Field::Long(value) => (*value).into(),
        Field::Float(value) => f64::from(*value).into(),
        Field::Double(value) => (*value).into(),
        Field::Str(text) => text.as_str().into(),
        Field::Group(row) => {
            row.get_column_iter().map(|(name, field)| (name.clone(), json(field))).collect()
        }
        Field::ListInternal(list) => list.elements().iter().map(json).collect(),
        other => other.to_string().into(),
    }
}
