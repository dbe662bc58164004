//! `AVFormatContext`: the packets of one open file. FFmpeg is given no name, and can open nothing.

use std::ffi::{CStr, c_int, c_uint};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::{io, ptr, slice};

use super::api::{Api, END_OF_FILE, Owned, Pointer, api, get, set};
use super::{Packet, Parameters};
use crate::video::Fault;

/// Formats that hold their own frames. Playlists and lists of files are left out.
const FORMATS: &CStr = c"mov,matroska,avi,mpegts,mpeg,flv,ivf,ogg,asf,nut,mxf,gif,yuv4mpegpipe,\
    h264,hevc,m4v,mpegvideo,obu,av1";
/// A read that is longer than this goes straight to its packet.
const BUFFER_BYTES: usize = 4096;

const CONTEXT_IO: usize = 32;
const CONTEXT_STREAM_COUNT: usize = 44;
const CONTEXT_STREAMS: usize = 48;
const IO_BUFFER: usize = 8;
const STREAM_PARAMETERS: usize = 16;
const STREAM_TIME_BASE: usize = 32;
const STREAM_DISPOSITION: usize = 64;
const STREAM_DISCARD: usize = 68;

const VIDEO: c_int = 0;
const COVER_ART: c_int = 1 << 10;
const DISCARD_ALL: c_int = 48;
const ASK_SIZE: c_int = 0x10000;
const IO_ERROR: c_int = -5;

/// What FFmpeg reads through. It never moves the descriptor's own position, which a fork shares.
struct Input {
    file: Arc<File>,
    length: u64,
    position: u64,
    /// Ascending ranges that are said to be read, and are not.
    skipped: Vec<Range<u64>>,
    error: Option<io::Error>,
}

unsafe extern "C" fn read(input: Pointer, buffer: *mut u8, size: c_int) -> c_int {
    // SAFETY: FFmpeg passes back the `Input` that it was given, during a call on its demuxer.
    let input = unsafe { &mut *input.cast::<Input>() };
    let next = input.skipped.partition_point(|range| range.end <= input.position);
    let count = match input.skipped.get(next).filter(|range| range.contains(&input.position)) {
        Some(range) => Ok((range.end - input.position).min(size as u64) as usize),
        None => {
            // SAFETY: FFmpeg gives room for `size` bytes, which the kernel only writes.
            let buffer = unsafe { slice::from_raw_parts_mut(buffer, size as usize) };
            input.file.read_at(buffer, input.position)
        }
    };
    match count {
        Ok(0) => END_OF_FILE,
        Ok(count) => {
            input.position += count as u64;
            count as c_int
        }
        Err(error) => {
            input.error = Some(error);
            IO_ERROR
        }
    }
}

unsafe extern "C" fn seek(input: Pointer, offset: i64, whence: c_int) -> i64 {
    // SAFETY: as in `read`.
    let input = unsafe { &mut *input.cast::<Input>() };
    match (whence, u64::try_from(offset)) {
        (ASK_SIZE, _) => input.length as i64,
        (0, Ok(position)) => {
            input.position = position;
            offset
        }
        _ => IO_ERROR.into(),
    }
}

/// An `AVIOContext`, its buffer and its `Input`.
struct Io {
    api: &'static Api,
    context: Pointer,
    input: *mut Input,
}

// SAFETY: it alone owns what it points to, and none of that belongs to a thread.
unsafe impl Send for Io {}

impl Io {
    fn new(api: &'static Api, file: Arc<File>, length: u64) -> Result<Self, Fault> {
        let input = Input { file, length, position: 0, skipped: Vec::new(), error: None };
        let mut io = Self { api, context: ptr::null_mut(), input: Box::into_raw(Box::new(input)) };
        // SAFETY: the context takes over the buffer, and the input outlives the context.
        unsafe {
            let buffer = (api.av_malloc)(BUFFER_BYTES);
            if !buffer.is_null() {
                let (size, input, write) =
                    (BUFFER_BYTES as c_int, io.input.cast(), ptr::null_mut());
                io.context = (api.avio_alloc_context)(buffer, size, 0, input, read, write, seek);
            }
            if io.context.is_null() {
                (api.av_free)(buffer);
                return Err(Fault::NoMemory);
            }
        }
        Ok(io)
    }

    fn input(&mut self) -> &mut Input {
        // SAFETY: FFmpeg uses it only during a call, and none is under way.
        unsafe { &mut *self.input }
    }

    /// A demuxer may take a failed read for the end of the file.
    fn check(&mut self, status: c_int, kind: fn(String) -> Fault) -> Result<c_int, Fault> {
        self.input().error.take().map_or(self.api.check(status, kind), |error| Err(error.into()))
    }
}

impl Drop for Io {
    fn drop(&mut self) {
        // SAFETY: all three are ours. FFmpeg may have replaced the buffer, so it is looked up.
        unsafe {
            if !self.context.is_null() {
                (self.api.av_free)(get(self.context, IO_BUFFER));
                (self.api.avio_context_free)(&mut self.context);
            }
            drop(Box::from_raw(self.input));
        }
    }
}

/// The best video stream of a file.
pub struct Demuxer {
    // The context is closed before the I/O that it uses.
    context: Owned,
    io: Io,
    stream: c_int,
}

impl Demuxer {
    /// An MP4's tables say all that is needed, unless they lack the frame size, as for MPEG-4.
    pub fn open(file: Arc<File>, length: u64, is_mp4: bool) -> Result<Self, Fault> {
        let api = api()?;
        let mut io = Io::new(api, file, length)?;
        let none = ptr::null_mut();
        // SAFETY: the context is set up before it is opened, and a failed opening frees it. The
        // offsets are those of its fields and of its streams', of which it has `count`.
        unsafe {
            let mut context = (api.avformat_alloc_context)();
            if context.is_null() {
                return Err(Fault::NoMemory);
            }
            set(context, CONTEXT_IO, io.context);
            let flags = if is_mp4 { c"+noparse+nofillin" } else { c"0" };
            let options = [
                (c"format_whitelist", FORMATS),
                (c"protocol_whitelist", c"none"),
                (c"fflags", flags),
            ];
            for (option, value) in options {
                let status = (api.av_opt_set)(context, option.as_ptr(), value.as_ptr(), 0);
                api.check(status, Fault::Library)
                    .inspect_err(|_| (api.avformat_close_input)(&mut context))?;
            }
            let format = if is_mp4 { (api.av_find_input_format)(c"mov".as_ptr()) } else { none };
            let status = (api.avformat_open_input)(&mut context, c"".as_ptr(), format, none);
            let owned = Owned::new(context, api.avformat_close_input);
            io.check(status, Fault::NotVideo)?;
            let mut demuxer = Self { context: owned?, io, stream: 0 };
            let best = || (api.av_find_best_stream)(context, VIDEO, -1, -1, none, 0);
            demuxer.stream = best();
            if !is_mp4 || demuxer.stream >= 0 && demuxer.parameters()?.size.pixels() == 0 {
                let status = (api.avformat_find_stream_info)(context, none);
                demuxer.io.check(status, Fault::NotVideo)?;
                demuxer.stream = best();
            }
            if demuxer.stream < 0
                || get::<c_int>(demuxer.stream(), STREAM_DISPOSITION) & COVER_ART != 0
            {
                return Err(Fault::NotVideo("it has no video stream".into()));
            }
            let count = get::<c_uint>(context, CONTEXT_STREAM_COUNT) as usize;
            let streams = slice::from_raw_parts::<Pointer>(get(context, CONTEXT_STREAMS), count);
            for &other in streams.iter().filter(|&&stream| stream != demuxer.stream()) {
                set(other, STREAM_DISCARD, DISCARD_ALL);
            }
            Ok(demuxer)
        }
    }

    fn stream(&self) -> Pointer {
        // SAFETY: the context is open, and has a stream of this number.
        unsafe {
            *get::<*const Pointer>(self.context.pointer(), CONTEXT_STREAMS).add(self.stream as _)
        }
    }

    pub fn parameters(&self) -> Result<Parameters, Fault> {
        // SAFETY: the stream is live, and so are its parameters.
        unsafe { Parameters::copy(get(self.stream(), STREAM_PARAMETERS)) }
    }

    /// The seconds in one tick, as a numerator and a denominator.
    pub fn time_base(&self) -> [c_int; 2] {
        // SAFETY: the stream is live, and this is its field.
        unsafe { get(self.stream(), STREAM_TIME_BASE) }
    }

    /// How many packets the file's own index lists. It need not list them all.
    pub fn listed(&self) -> usize {
        // SAFETY: the stream is live.
        unsafe { (self.io.api.avformat_index_get_entries_count)(self.stream()) as usize }
    }

    /// From now on a packet in these ranges has a true header, and bytes that must not be read.
    pub fn skip(&mut self, ranges: Vec<Range<u64>>) {
        self.io.input().skipped = ranges;
    }

    /// Reads the stream's next packet that is not empty. Gives false at the end.
    pub fn next(&mut self, packet: &mut Packet) -> Result<bool, Fault> {
        let api = self.io.api;
        loop {
            // SAFETY: the context is open, and both are ours.
            let status = unsafe {
                (api.av_packet_unref)(packet.pointer());
                (api.av_read_frame)(self.context.pointer(), packet.pointer())
            };
            if status == END_OF_FILE {
                return self.io.check(0, Fault::Corrupt).map(|_| false);
            }
            self.io.check(status, Fault::Corrupt)?;
            let header = packet.header();
            if header.stream == self.stream && header.size > 0 {
                return Ok(true);
            }
        }
    }
}
