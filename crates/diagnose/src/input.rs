//! Tells a log, a run record and a memory snapshot apart, and refuses what is none of them.

use std::fs::{File, TryLockError};
use std::io::{self, Cursor, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::pickle::{self, PickleError};
use crate::record::{self, Record};
use crate::{Bytes, Clue, Report, Snapshot, explain_log, explain_run, log};

/// How much of the start decides whether input is text.
const HEAD: u64 = 16 << 10;
/// Compressed or random bytes are a tenth control characters. A log has next to none.
const MOST_CONTROL: f64 = 0.03;
/// A file this long is worth reading on several cores.
const LARGE_FILE: u64 = 32 << 20;
/// A history of a million allocations takes about 500 MiB.
const LARGEST_SNAPSHOT: Bytes = Bytes::mib(4 << 10);

/// Each message reads on from the name of the input.
#[derive(Debug, thiserror::Error)]
pub enum InputError {
    #[error("does not exist")]
    Missing,
    #[error("is a folder: name a log file, a memory snapshot or a run record")]
    Folder,
    #[error("is empty: errors go to standard error, so save the log with 2>&1")]
    Empty,
    #[error(
        "is a binary file, not a log, a memory snapshot or a run record (if it is compressed, pipe it through zcat)"
    )]
    Binary,
    #[error("is a run record of version {0}, which needs a newer oomless")]
    NewerRecord(u32),
    #[error("is a run record that is cut off or damaged in its first line")]
    DamagedRecord,
    #[error(transparent)]
    Pickle(#[from] PickleError),
    #[error("is a pickle, but not one that torch.cuda.memory._dump_snapshot wrote")]
    OtherPickle,
    #[error("is a pickle of over {LARGEST_SNAPSHOT}: record with a smaller max_entries")]
    LargeSnapshot,
    #[error("cannot be read: {0}")]
    Io(#[from] io::Error),
}

/// What is known about one death.
#[derive(Debug)]
pub enum Evidence {
    Log(Vec<Clue>),
    Run(Box<Record>),
    Snapshot(Box<Snapshot>),
}

impl Evidence {
    pub fn from_path(path: &Path) -> Result<Self, InputError> {
        if path.is_dir() {
            return Err(InputError::Folder);
        }
        let file = File::open(path).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => InputError::Missing,
            _ => error.into(),
        })?;
        let length = file.metadata()?.len();
        if length >= LARGE_FILE {
            let head = head(&mut File::open(path)?)?;
            if pickle::starts(&head) && length > LARGEST_SNAPSHOT.0 {
                return Err(InputError::LargeSnapshot);
            }
            if !record::starts(&head) && str::from_utf8(&head[..2]).is_ok() && is_text(&head) {
                return Ok(Self::Log(log::read_in_parts(path, length)?));
            }
        }
        let mut evidence = Self::from_reader(&file)?;
        if let Self::Run(record) = &mut evidence {
            record.is_live = record.end.is_none()
                && matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
        }
        Ok(evidence)
    }

    pub fn from_reader(reader: impl Read) -> Result<Self, InputError> {
        let mut reader =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(reader);
        let mut head = head(&mut reader)?;
        if pickle::starts(&head) {
            reader.take(LARGEST_SNAPSHOT.0).read_to_end(&mut head)?;
            if head.len() as u64 > LARGEST_SNAPSHOT.0 {
                return Err(InputError::LargeSnapshot);
            }
            return Ok(Self::Snapshot(Box::new(Snapshot::read(&head)?)));
        }
        pickle::refuse_if_old(&head)?;
        // A log that was rotated in place starts with a hole.
        let mut hole = false;
        while !head.is_empty() && head.iter().all(|&byte| byte == 0) {
            (head, hole) = (self::head(&mut reader)?, true);
        }
        if head.len() < HEAD as usize && head.trim_ascii().is_empty() {
            return Err(if hole { InputError::Binary } else { InputError::Empty });
        }
        if !is_text(&head) {
            return Err(InputError::Binary);
        }
        let is_record = record::starts(&head);
        let whole = Cursor::new(head).chain(reader);
        Ok(if is_record {
            Self::Run(Box::new(Record::read(whole)?))
        } else {
            Self::Log(log::read(whole)?)
        })
    }

    pub fn explain(&self) -> Report {
        match self {
            Self::Log(clues) => explain_log(clues),
            Self::Run(record) => explain_run(record),
            Self::Snapshot(snapshot) => snapshot.explain(),
        }
    }
}

fn head(reader: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    reader.take(HEAD).read_to_end(&mut head)?;
    Ok(head)
}

fn is_text(head: &[u8]) -> bool {
    let is_control = |byte: &&u8| matches!(**byte, 1..=6 | 0x0e..=0x1a | 0x1c..=0x1f);
    // A run of zeros counts once: a crash can leave one in a log.
    let zero_runs = head.windows(2).filter(|pair| pair[0] == 0 && pair[1] != 0).count();
    let filled = head.iter().filter(|&&byte| byte != 0).count();
    let odd = head.iter().filter(is_control).count() + zero_runs;
    filled > 0 && (odd <= 2 || odd as f64 <= filled as f64 * MOST_CONTROL)
}
