//! JSON Lines: flat rows, Lhotse's cuts and NeMo's conversations.
//!
//! A cut and a conversation are shown as a flat row would be, with a `duration` and a `text`.

use jiter::{Jiter, JiterError, JsonValue, Peek};

use super::{Cell, Fault, NAME_COLUMNS, Rows};

const BOM: &[u8] = b"\xef\xbb\xbf";
const REMARKS: usize = 4;
/// Where a ShareGPT turn has audio.
const PLACEHOLDERS: [&str; 2] = ["<sound>", "<speech>"];

type Parsed<T = ()> = Result<T, JiterError>;

pub(super) fn starts(head: &[u8]) -> bool {
    let first = head.iter().find(|&&byte| !byte.is_ascii_whitespace() && byte != b'[');
    // A remark above the rows is then an error of its own, and not a heading of CSV.
    let mut lines = head.split(|&byte| byte == b'\n').take(REMARKS);
    matches!(first, None | Some(b'{')) || lines.any(|line| line.starts_with(b"{\""))
}

pub(super) fn read(bytes: &[u8], first_line: u64, rows: &mut impl Rows) -> Result<(), Fault> {
    let mut walk = Walk { rows, path: Vec::new(), is_unused: false, is_whole: true };
    let mut start = 0;
    for (end, line) in memchr::memchr_iter(b'\n', bytes).chain([bytes.len()]).zip(first_line..) {
        // Files that were joined with `cat` keep their marks.
        let text = bytes[start..end].strip_prefix(BOM).unwrap_or(&bytes[start..end]).trim_ascii();
        start = end + 1;
        if text.is_empty() {
            continue;
        }
        walk.row(text).map_err(|error| Fault::at(line, explained(text, &error)))?;
        match walk.is_unused {
            true => walk.rows.skip(),
            false if walk.is_whole => walk.rows.end(line, || name(text))?,
            false => return Err(Fault::at(line, "a track or an audio turn has no valid duration")),
        }
        if walk.rows.has_enough() {
            break;
        }
    }
    Ok(())
}

fn explained(text: &[u8], error: &JiterError) -> String {
    if text.starts_with(b"[") {
        "this is a JSON list, not JSON Lines: convert it with jq -c '.[]'".into()
    } else if text == b"{" {
        "this object spans lines, and JSON Lines has one a line: convert it with jq -c .".into()
    } else if text.contains(&b'\r') {
        "lines end in a carriage return alone: convert them with tr '\\r' '\\n'".into()
    } else {
        format!("the line is not a JSON object: {} at column {}", error.error_type, error.index + 1)
    }
}

fn parser(text: &[u8]) -> Jiter<'_> {
    // Python writes NaN into JSON.
    Jiter::new(text).with_allow_inf_nan()
}

fn name(text: &[u8]) -> Option<String> {
    let JsonValue::Object(fields) = JsonValue::parse(text, true).ok()? else { return None };
    NAME_COLUMNS.iter().find_map(|wanted| {
        match &fields.iter().find(|(key, _)| key.eq_ignore_ascii_case(wanted))?.1 {
            JsonValue::Str(name) => Some(name.to_string()),
            JsonValue::Int(number) => Some(number.to_string()),
            _ => None,
        }
    })
}

/// Calls `visit` at each value of an object, with its key.
fn each_field<'j>(
    json: &mut Jiter<'j>,
    mut visit: impl FnMut(&[u8], &mut Jiter<'j>) -> Parsed,
) -> Parsed {
    let mut key = Vec::new();
    let mut more = json.next_object()?.map(|name| key.extend(name.bytes())).is_some();
    while more {
        visit(&key, json)?;
        key.clear();
        more = json.next_key()?.map(|name| key.extend(name.bytes())).is_some();
    }
    Ok(())
}

fn each_item<'j>(
    json: &mut Jiter<'j>,
    mut visit: impl FnMut(Peek, &mut Jiter<'j>) -> Parsed,
) -> Parsed {
    let mut next = json.next_array()?;
    while let Some(peek) = next {
        visit(peek, json)?;
        next = json.array_step()?;
    }
    Ok(())
}

/// A value's text, to be read once the keys after it are known.
fn set_aside<'j>(json: &mut Jiter<'j>) -> Parsed<&'j [u8]> {
    json.peek()?;
    let start = json.current_index();
    json.next_skip()?;
    Ok(json.slice_to_current(start))
}

/// A number of seconds. Anything else is NaN.
fn seconds(json: &mut Jiter<'_>) -> Parsed<f64> {
    Ok(match json.next_value()? {
        JsonValue::Float(number) => number,
        JsonValue::Int(number) => number as f64,
        JsonValue::Str(text) => text.trim().parse().unwrap_or(f64::NAN),
        _ => f64::NAN,
    })
}

/// Whether Python would take the value as true.
fn is_set(json: &mut Jiter<'_>) -> Parsed<bool> {
    Ok(!matches!(set_aside(json)?, b"false" | b"null" | b"0" | b"0.0" | b"\"\"" | b"[]" | b"{}"))
}

struct Walk<'a, R> {
    rows: &'a mut R,
    /// The column that is being read, such as `custom.speaker`.
    path: Vec<u8>,
    is_unused: bool,
    is_whole: bool,
}

impl<R: Rows> Walk<'_, R> {
    fn row(&mut self, text: &[u8]) -> Parsed {
        (self.is_unused, self.is_whole) = (false, true);
        self.path.clear();
        let mut json = parser(text);
        let mut derived = None;
        let mut has_duration = false;
        self.object(&mut json, |walk, json| {
            has_duration |= walk.path == b"duration";
            match (walk.path.as_slice(), json.peek()?) {
                (b"tracks", Peek::Array) => derived = Some(vec![walk.tracks(json)?]),
                (b"conversations", Peek::Array) => derived = Some(walk.turns(json)?),
                _ => walk.cut_field(json)?,
            }
            Ok(())
        })?;
        for seconds in derived.into_iter().flatten().filter(|_| !has_duration) {
            self.put(b"duration", Cell::Number(seconds));
        }
        json.finish()
    }

    /// Calls `visit` at each value, with its key added to the path.
    fn object<'j>(
        &mut self,
        json: &mut Jiter<'j>,
        mut visit: impl FnMut(&mut Self, &mut Jiter<'j>) -> Parsed,
    ) -> Parsed {
        let parent = self.path.len();
        let mut key = json.next_object()?;
        while let Some(name) = key {
            if parent > 0 {
                self.path.push(b'.');
            }
            self.path.extend_from_slice(name.as_bytes());
            visit(self, json)?;
            self.path.truncate(parent);
            key = json.next_key()?;
        }
        Ok(())
    }

    fn put(&mut self, column: &[u8], cell: Cell<'_>) {
        if let Some(column) = self.rows.column(column) {
            self.rows.put(column, cell);
        }
    }

    fn cut_field(&mut self, json: &mut Jiter<'_>) -> Parsed {
        match (self.path.as_slice(), json.peek()?) {
            (b"supervisions", Peek::Array) => self.supervisions(json),
            (b"type", Peek::String) => {
                if json.known_bytes()? == b"PaddingCut" {
                    self.put(b"text", Cell::Text(b""));
                }
                Ok(())
            }
            (b"custom", Peek::Object) => self.object(json, Self::value),
            _ => self.value(json),
        }
    }

    fn value(&mut self, json: &mut Jiter<'_>) -> Parsed {
        if matches!(self.path.as_slice(), b"_skipme" | b"custom._skipme") {
            self.is_unused |= is_set(json)?;
            return Ok(());
        }
        let peek = json.peek()?;
        if matches!(peek, Peek::Object | Peek::Array) && self.rows.enters(&self.path) {
            if peek == Peek::Object {
                return self.object(json, Self::value);
            }
            if json.clone().known_array()? == Some(Peek::Object) {
                return each_item(json, |_, json| self.value(json));
            }
        }
        match self.rows.column(&self.path) {
            Some(column) => self.cell(column, json),
            None => json.known_skip(peek),
        }
    }

    fn cell(&mut self, column: usize, json: &mut Jiter<'_>) -> Parsed {
        let cell = match json.peek()? {
            Peek::String => Cell::Text(json.known_str()?.as_bytes()),
            Peek::Array => {
                let mut items = 0;
                each_item(json, |peek, json| json.known_skip(peek).map(|()| items += 1))?;
                Cell::List(items)
            }
            peek if peek.is_num() => Cell::Number(json.known_float(peek)?),
            peek => return json.known_skip(peek),
        };
        self.rows.put(column, cell);
        Ok(())
    }

    fn supervisions(&mut self, json: &mut Jiter<'_>) -> Parsed {
        let text = self.rows.column(b"text");
        let mut is_silent = true;
        each_item(json, |_, json| {
            is_silent = false;
            self.object(json, |walk, json| match text {
                Some(column) if walk.path == b"supervisions.text" => walk.cell(column, json),
                _ => walk.value(json),
            })
        })?;
        if is_silent {
            self.put(b"text", Cell::Text(b""));
        }
        Ok(())
    }

    /// A mixed cut stores no duration. It lasts until the last track that is heard ends.
    fn tracks(&mut self, json: &mut Jiter<'_>) -> Parsed<f64> {
        let mut tracks = Vec::new();
        each_item(json, |_, json| {
            let (mut cut, mut offset, mut is_mute) = (&b"{}"[..], 0.0, false);
            each_field(json, |key, json| match key {
                b"cut" => set_aside(json).map(|text| cut = text),
                b"offset" => seconds(json).map(|seconds| offset = seconds),
                b"mute" => is_set(json).map(|is_set| is_mute = is_set),
                _ => json.next_skip(),
            })?;
            tracks.push((cut, offset, is_mute));
            Ok(())
        })?;
        if tracks.iter().any(|&(.., is_mute)| !is_mute) {
            tracks.retain(|&(.., is_mute)| !is_mute);
        }
        let outer = std::mem::take(&mut self.path);
        let mut end = f64::NAN;
        for (cut, offset, _) in tracks {
            let mut duration = f64::NAN;
            self.object(&mut parser(cut), |walk, json| match walk.path.as_slice() {
                b"duration" => seconds(json).map(|seconds| duration = seconds),
                b"tracks" => walk.tracks(json).map(|seconds| duration = seconds),
                b"supervisions" | b"type" => walk.cut_field(json),
                _ => json.next_skip(),
            })?;
            self.is_whole &= duration >= 0.0 && offset >= 0.0;
            end = end.max(offset + duration);
        }
        self.path = outer;
        // Lhotse rounds the sum so.
        Ok((end * 1e8).round() / 1e8)
    }

    /// Returns the duration of each audio turn: NeMo rounds each up to whole tokens.
    fn turns(&mut self, json: &mut Jiter<'_>) -> Parsed<Vec<f64>> {
        self.rows.saw_conversation();
        let text = self.rows.column(b"text");
        let needs_audio = self.rows.column(b"duration").is_some();
        self.put(b"text", Cell::Text(b""));
        let mut durations = vec![0.0];
        each_item(json, |_, json| {
            let (mut value, mut kind, mut duration) = (&b"null"[..], &b""[..], f64::NAN);
            each_field(json, |key, json| match key {
                b"value" | b"content" => set_aside(json).map(|text| value = text),
                b"type" => set_aside(json).map(|text| kind = text),
                b"duration" => seconds(json).map(|seconds| duration = seconds),
                _ => json.next_skip(),
            })?;
            let has = |mark: &&str| memchr::memmem::find(value, mark.as_bytes()).is_some();
            let is_audio = kind == b"\"audio\"";
            if is_audio || (kind.is_empty() && PLACEHOLDERS.iter().any(has)) {
                self.is_whole &= duration >= 0.0 || !needs_audio;
                durations.push(duration);
            }
            match text {
                Some(column) if !is_audio => self.cell(column, &mut parser(value)),
                _ => Ok(()),
            }
        })?;
        Ok(durations)
    }
}
