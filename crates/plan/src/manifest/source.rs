//! Opens a manifest, tells its format from its bytes, and cuts it into pieces of whole rows.

use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::Path;
use std::sync::Arc;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use super::columnar::Parquet;
use super::delimited::Layout;
use super::{Columns, Fault, Rows, json};

/// Small enough to be parsed while it is still in the processor's cache.
const PIECE: usize = if cfg!(test) { 2 << 10 } else { 256 << 10 };
const LONGEST_ROW: usize = 64 << 20;
/// In the first KiB of a text file.
const STRAY_CONTROLS: usize = 8;
const GZIP: &[u8] = b"\x1f\x8b";
const UNREAD: [(&[u8], &str); 8] = [
    (b"\x28\xb5\x2f\xfd", "is compressed with zstd: pipe it through zstdcat, and name it as -"),
    (b"\xfd7zXZ", "is compressed with xz: pipe it through xzcat, and name it as -"),
    (b"BZh9", "is compressed with bzip2: pipe it through bzcat, and name it as -"),
    (b"PK\x03\x04", "is a zip archive or a spreadsheet: unpack it, or save it as CSV"),
    (b"\xd0\xcf\x11\xe0", "is a spreadsheet: save it as CSV"),
    (b"ARROW1", "is an Arrow file: save it as Parquet"),
    (b"\xff\xff\xff\xff", "is an Arrow file: save it as Parquet"),
    (b"version https://git-lfs", "is a Git LFS pointer: fetch the file with git lfs pull"),
];

type Stream = Box<dyn Read + Send>;

pub(super) enum Source {
    Text(Text),
    /// With the next row group.
    Parquet(Arc<Parquet>, usize),
}

/// A text file, or with no layout, JSON Lines.
pub(super) struct Text {
    stream: Option<Stream>,
    layout: Option<Arc<Layout>>,
    waiting: Vec<u8>,
    line: u64,
}

pub(super) enum Piece {
    Text { bytes: Vec<u8>, line: u64, layout: Option<Arc<Layout>> },
    RowGroup(Arc<Parquet>, usize),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::new(match error.kind() {
            io::ErrorKind::NotFound => "does not exist".into(),
            io::ErrorKind::IsADirectory => "is a folder: name the manifests in it".into(),
            io::ErrorKind::UnexpectedEof => "is cut off: copy it again".into(),
            _ => format!("cannot be read: {error}"),
        })
    }
}

impl Source {
    pub(super) fn open(path: &Path) -> Result<Self, Fault> {
        let mut stream: Stream = match path.as_os_str() == "-" {
            true => Box::new(io::stdin()),
            false => Box::new(File::open(path)?),
        };
        let mut start = Vec::new();
        stream.by_ref().take(32).read_to_end(&mut start)?;
        if let Some((_, why)) = UNREAD.iter().find(|(magic, _)| start.starts_with(magic)) {
            return Err(Fault::new(*why));
        }
        if start.starts_with(b"PAR1") {
            return Ok(Self::Parquet(Arc::new(Parquet::open(path)?), 0));
        }
        let is_gzip = start.starts_with(GZIP);
        stream = Box::new(Cursor::new(start).chain(stream));
        if is_gzip {
            stream = Box::new(MultiGzDecoder::new(stream));
        }
        let stream =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(stream);
        Text::new(Box::new(stream)).map(Self::Text)
    }

    /// Shows `columns` the first rows, and keeps them to be read.
    pub(super) fn sampled(mut self, columns: &mut Columns) -> Result<Self, Fault> {
        match &mut self {
            Self::Text(text) => {
                let end = text.fill()?;
                read_text(&text.waiting[..end], text.line, text.layout.as_deref(), columns)?;
            }
            Self::Parquet(file, _) => {
                (0..file.row_groups()).try_for_each(|group| file.read(group, columns))?
            }
        }
        Ok(self)
    }
}

impl Iterator for Source {
    type Item = Result<Piece, Fault>;

    fn next(&mut self) -> Option<Self::Item> {
        match self {
            Self::Text(text) => text.piece().transpose(),
            Self::Parquet(file, next) => (*next < file.row_groups()).then(|| {
                *next += 1;
                Ok(Piece::RowGroup(file.clone(), *next - 1))
            }),
        }
    }
}

impl Text {
    fn new(stream: Stream) -> Result<Self, Fault> {
        let mut text = Self { stream: Some(stream), layout: None, waiting: Vec::new(), line: 1 };
        text.fill()?;
        let head = &text.waiting;
        if head.iter().take(1024).filter(|&&byte| byte < b'\t').count() > STRAY_CONTROLS {
            return Err(Fault::new("is a binary file, not JSON Lines, CSV or Parquet"));
        }
        if !json::starts(head) {
            let (layout, start) = Layout::find(head, text.stream.is_none())?;
            text.line += layout.lines(&head[..start]);
            text.waiting.drain(..start);
            text.layout = Some(Arc::new(layout));
        }
        Ok(text)
    }

    /// Reads until whole rows are waiting, and returns where the last of them ends.
    fn fill(&mut self) -> Result<usize, Fault> {
        let mut wanted = PIECE;
        loop {
            let missing = wanted.saturating_sub(self.waiting.len());
            if let Some(stream) = &mut self.stream {
                self.waiting.reserve(missing);
                if stream.take(missing as u64).read_to_end(&mut self.waiting)? < missing {
                    self.stream = None;
                }
            }
            let (bytes, is_all) = (&self.waiting, self.stream.is_none());
            let end = match &self.layout {
                Some(layout) => layout
                    .end_of_rows(bytes, is_all)
                    .map_err(|(at, why)| Fault::at(self.line + layout.lines(&bytes[..at]), why))?,
                None => memchr::memrchr2(b'\n', b'\r', bytes).map(|at| at + 1),
            };
            match end {
                _ if is_all => return Ok(bytes.len()),
                Some(end) => return Ok(end),
                None if wanted < LONGEST_ROW => wanted *= 2,
                None => {
                    let why = "the row is over 64 MiB long: give each example its own line";
                    return Err(Fault::at(self.line, why));
                }
            }
        }
    }

    fn piece(&mut self) -> Result<Option<Piece>, Fault> {
        let end = self.fill().inspect_err(|_| (self.stream, self.waiting) = (None, Vec::new()))?;
        let rest = self.waiting.split_off(end);
        let (bytes, line) = (std::mem::replace(&mut self.waiting, rest), self.line);
        self.line += match &self.layout {
            Some(layout) => layout.lines(&bytes),
            None => memchr::memchr_iter(b'\n', &bytes).count() as u64,
        };
        Ok((end > 0).then(|| Piece::Text { bytes, line, layout: self.layout.clone() }))
    }
}

impl Piece {
    pub(super) fn read(&self, rows: &mut impl Rows) -> Result<(), Fault> {
        match self {
            Self::Text { bytes, line, layout } => read_text(bytes, *line, layout.as_deref(), rows),
            Self::RowGroup(file, group) => file.read(*group, rows),
        }
    }
}

fn read_text(
    bytes: &[u8],
    line: u64,
    layout: Option<&Layout>,
    rows: &mut impl Rows,
) -> Result<(), Fault> {
    match layout {
        Some(layout) => layout.read(bytes, line, rows),
        None => json::read(bytes, line, rows),
    }
}
