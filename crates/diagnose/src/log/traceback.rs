//! Reads the stack that goes with a message: Python's, faulthandler's, rich's and IPython's.

use std::ops::Range;

use super::excerpt::Excerpt;
use super::{number, pattern};
use crate::{Location, Phase, stack};

/// The farthest that a message stands from its traceback's last frame, in dense bytes.
const NEAR: usize = 700;
/// How much of what precedes a message is its context, when no traceback does.
const CONTEXT: usize = 600;

struct Frame {
    span: Range<usize>,
    file: Range<usize>,
    line: u32,
}

/// All the frames in an excerpt.
pub(super) struct Frames<'a> {
    excerpt: &'a Excerpt,
    frames: Vec<Frame>,
    /// Where each traceback starts.
    starts: Vec<usize>,
}

/// The frames behind one message.
pub(super) struct Stack<'a> {
    excerpt: &'a Excerpt,
    /// Innermost first.
    frames: Vec<&'a Frame>,
    /// The dense text of the frames and the message.
    pub text: &'a [u8],
    /// The same for the innermost few frames.
    pub top: &'a [u8],
}

impl<'a> Frames<'a> {
    pub fn new(excerpt: &'a Excerpt) -> Self {
        let dense = &excerpt.dense;
        let quoted = pattern!(r#"file \\?"([^"]+?)\\?", line (\d+)"#).captures_iter(dense);
        let mut frames: Vec<_> = quoted
            .filter_map(|found| {
                let (span, file) = (found.get(0)?.range(), found.get(1)?.range());
                Some(Frame { span, file, line: line_number(excerpt, found.get(2)?.range())? })
            })
            .collect();
        for span in excerpt.find_spaced(pattern!(r"(?m)((?u:│)|^File)\ [^\ ]+\ \n?i\n?n\s")) {
            let parts = pattern!(r"^(?:file)?(.+\.py):(\d+),?in$").captures(&dense[span.clone()]);
            frames.extend(parts.and_then(|parts| {
                let file = parts.get(1)?;
                let file = span.start + file.start()..span.start + file.end();
                Some(Frame { span, file, line: number(parts.get(2)?)? })
            }));
        }
        frames.sort_by_key(|frame| frame.span.start);
        let starts =
            pattern!(r"(original)? traceback \(most recent call last | fatal python error")
                .find_iter(dense)
                .filter(|found| !found.as_bytes().starts_with(b"original"))
                .map(|found| found.start())
                .collect();
        Self { excerpt, frames, starts }
    }

    /// The stack of the message that spans `message` of the dense text.
    pub fn behind(&'a self, message: &Range<usize>) -> Stack<'a> {
        let (excerpt, dense) = (self.excerpt, &self.excerpt.dense);
        let next = self.starts.partition_point(|&start| start <= message.start);
        let start = next.checked_sub(1).map_or(0, |last| self.starts[last]);
        let from = |at| self.frames.partition_point(|frame| frame.span.start < at);
        let speaker = |at| excerpt.lines[excerpt.line_at(at)].speaker;

        // faulthandler prints its stack after the message, innermost first.
        let after = &dense[message.start..(message.start + CONTEXT).min(dense.len())];
        if pattern!(r"^fatal python error .* most recent call first").is_match(after) {
            let end = self.starts.get(next).copied().unwrap_or(dense.len());
            let current = pattern!(r"current thread 0x").find(&dense[message.start..end]);
            let first = message.start + current.map_or(0, |found| found.start());
            let frames: Vec<_> = self.frames[from(first)..from(end)].iter().collect();
            let text = &dense[first..frames.last().map_or(first, |frame| frame.span.end)];
            return Stack { excerpt, frames, text, top: text };
        }

        let own = |frame: &&Frame| speaker(frame.span.start) == speaker(message.start);
        let mut frames: Vec<_> =
            self.frames[from(start)..from(message.start)].iter().rev().take_while(own).collect();
        if frames.first().is_some_and(|frame| frame.span.end + NEAR < message.start) {
            frames.clear();
        }
        let since = |frame: Option<&&Frame>| {
            let start =
                frame.map_or(message.start.saturating_sub(CONTEXT), |frame| frame.span.start);
            &dense[start..message.end]
        };
        let (text, top) = (since(frames.last()), since(frames.iter().take(3).next_back()));
        Stack { excerpt, frames, text, top }
    }
}

/// Digits that follow on the next line are not part of the number, unless a comma ends them.
fn line_number(excerpt: &Excerpt, digits: Range<usize>) -> Option<u32> {
    if excerpt.dense.get(digits.end) == Some(&b',') {
        return str::from_utf8(&excerpt.dense[digits]).ok()?.parse().ok();
    }
    number(pattern!(r"^\d+").find(excerpt.around(digits.start).1.as_bytes())?)
}

impl Stack<'_> {
    /// The innermost line of the user's own code or, failing that, of a package other than torch.
    pub fn location(&self) -> Option<Location> {
        let first = |suits: fn(&[u8]) -> bool| {
            self.frames.iter().find(|frame| suits(&self.excerpt.dense[frame.file.clone()]))
        };
        let frame = first(stack::is_users).or_else(|| first(stack::is_outside_torch))?;
        Some(Location {
            file: self.excerpt.original(frame.file.clone()),
            line: frame.line,
            code: self.code(frame),
        })
    }

    fn code(&self, frame: &Frame) -> Option<String> {
        let excerpt = self.excerpt;
        let next = excerpt.line_at(frame.span.end - 1) + 1;
        let marked = format!("❱ {} ", frame.line);
        let rich = (next..excerpt.lines.len().min(next + 6))
            .find_map(|index| Some(excerpt.line_text(index).split_once(&marked)?.1));
        let plain =
            || excerpt.lines.get(next).filter(|line| line.is_code).map(|_| excerpt.line_text(next));
        Some(rich.or_else(plain)?.trim_matches([' ', '│']).to_owned())
    }

    pub fn phase(&self) -> Option<Phase> {
        let phases = [
            (Phase::Backward, pattern!(r"run_backward | \.backward\("), self.text),
            (Phase::Loss, pattern!(r"cross_entropy | log_softmax | logits\.float\(\)"), self.top),
            (Phase::Forward, pattern!(r"in _call_impl | in forward | forward_call"), self.text),
            (
                Phase::Optimizer,
                pattern!(r"torch[/\\]optim[/\\] | exp_avg | optimizer\.step\("),
                self.text,
            ),
            (
                Phase::Loading,
                pattern!(
                    r"in _apply | from_pretrained | load_state_dict | torch\.load\( | (model|net)\.(to|cuda)\("
                ),
                self.text,
            ),
        ];
        phases.iter().find(|(_, pattern, text)| pattern.is_match(text)).map(|found| found.0)
    }
}
