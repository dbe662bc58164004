//! Reads the job's output without changing what the job sees.
//!
//! The job gets the same kind of thing that it would have had. A file is handed over as it is, and
//! read back. A terminal is replaced by a pseudo-terminal, and anything else by a pipe. Standard
//! input is never touched.

mod terminal;

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, Stdio};
use std::sync::{Arc, Weak, mpsc};
use std::thread::{self, JoinHandle};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::text::Text;
use terminal::Mirror;

const ATTENTIVE_MILLISECONDS: u8 = 15;

/// What the job writes, and where it was meant to go.
pub(crate) struct Stream {
    pub source: File,
    pub sink: File,
}

impl Stream {
    /// Copies until the writers or the reader have gone, or until `stop` closes and all is copied.
    ///
    /// `seen` gets each piece. While it returns true, it is also called when there is none.
    pub fn carry(&self, stop: Option<&PipeReader>, mut seen: impl FnMut(&Self, &[u8]) -> bool) {
        let mut buffer = vec![0; 64 << 10];
        let mut attentive = false;
        loop {
            let ends = [Some(self.source.as_fd()), stop.map(AsFd::as_fd)].into_iter().flatten();
            let mut watched: Vec<_> = ends.map(|end| PollFd::new(end, PollFlags::POLLIN)).collect();
            let count = match poll(&mut watched, attentive.then_some(ATTENTIVE_MILLISECONDS)) {
                Ok(0) | Err(_) => 0,
                Ok(_) if watched[0].any() != Some(true) => break,
                Ok(_) => match (&self.source).read(&mut buffer) {
                    Ok(count @ 1..) => count,
                    _ => break,
                },
            };
            let delivered = self.deliver(&buffer[..count]);
            attentive = seen(self, &buffer[..count]);
            if delivered.is_err() {
                break;
            }
        }
        seen(self, &[]);
    }

    /// The sink is shared with other programs, and one of them may have made it non-blocking.
    fn deliver(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match (&self.sink).write(bytes) {
                Ok(count) => bytes = &bytes[count..],
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                    ) =>
                {
                    poll(
                        &mut [PollFd::new(self.sink.as_fd(), PollFlags::POLLOUT)],
                        PollTimeout::NONE,
                    )
                    .ok();
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// Output that is ready for the job to start.
#[derive(Default)]
pub(crate) struct Output {
    streams: Vec<Stream>,
    /// The thread of each stream, started early: if one cannot start, its stream is not made.
    threads: Vec<(mpsc::Sender<Arc<Stream>>, JoinHandle<()>)>,
    stops: Vec<PipeWriter>,
}

impl Output {
    /// Whatever cannot be set up is left as the job would have had it.
    pub fn attach(command: &mut Command) -> (Self, Vec<Text>) {
        let (mut output, mut texts) = (Self::default(), Vec::new());
        let (stdout, stderr) = (io::stdout(), io::stderr());
        let identity = |end: BorrowedFd<'_>| {
            let metadata = File::from(end.try_clone_to_owned().ok()?).metadata().ok()?;
            Some((metadata.dev(), metadata.ino()))
        };
        let errors = output.stand_in_for(stderr.as_fd(), &mut texts).ok().flatten();
        // One stream for both keeps their order.
        let ordinary = match identity(stdout.as_fd()) == identity(stderr.as_fd()) {
            true => errors.as_ref().and_then(|end| end.try_clone().ok()),
            false => output.stand_in_for(stdout.as_fd(), &mut texts).ok().flatten(),
        };
        if let Some(end) = errors {
            command.stderr(end);
        }
        if let Some(end) = ordinary {
            command.stdout(end);
        }
        (output, texts)
    }

    /// For a job that nobody is to see or type to.
    pub fn discard(command: &mut Command) -> (Self, Vec<Text>) {
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        (Self::default(), Vec::new())
    }

    /// The end for the job to write to, if it is not to have `real` itself.
    fn stand_in_for(
        &mut self,
        real: BorrowedFd<'_>,
        texts: &mut Vec<Text>,
    ) -> io::Result<Option<OwnedFd>> {
        let sink = File::from(real.try_clone_to_owned()?);
        if sink.metadata()?.is_file() {
            texts.push(Text::following(&sink)?);
            return Ok(None);
        }
        let (source, end) = match rustix::termios::isatty(&sink) {
            true => terminal::like(&sink)?,
            false => io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))?,
        };
        let stream = Stream { source: source.into(), sink };
        let mut mirror = Mirror::of(&stream);
        let (stopped, stop) = io::pipe()?;
        let (hand_over, handed) = mpsc::channel::<Arc<Stream>>();
        let text = Text::default();
        let scanner = Arc::clone(&text.scanner);
        let thread = thread::Builder::new().spawn(move || {
            let Ok(stream) = handed.recv() else { return };
            stream.carry(Some(&stopped), |stream, bytes| {
                // A fault in the scanner poisons the lock. The output still flows.
                catch_unwind(AssertUnwindSafe(|| {
                    scanner.lock().map(|mut scanner| scanner.feed(bytes)).is_ok()
                }))
                .ok();
                mirror.as_mut().is_some_and(|mirror| mirror.follow(stream))
            });
        })?;
        texts.push(text);
        self.streams.push(stream);
        self.threads.push((hand_over, thread));
        self.stops.push(stop);
        Ok(Some(end))
    }

    pub fn streams(&self) -> &[Stream] {
        &self.streams
    }

    pub fn start(self) -> Relays {
        let mut relays = Relays { streams: Vec::new(), threads: Vec::new(), stops: self.stops };
        for (stream, (hand_over, thread)) in
            self.streams.into_iter().map(Arc::new).zip(self.threads)
        {
            relays.streams.push(Arc::downgrade(&stream));
            relays.threads.push(thread);
            hand_over.send(stream).ok();
        }
        relays
    }
}

/// Output that is flowing.
pub(crate) struct Relays {
    /// Each thread owns its stream, so that it closes when its reader goes.
    streams: Vec<Weak<Stream>>,
    threads: Vec<JoinHandle<()>>,
    stops: Vec<PipeWriter>,
}

impl Relays {
    /// Gives each pseudo-terminal the size of the real one. Returns whether any changed.
    pub fn resize(&self) -> bool {
        let streams = self.streams.iter().filter_map(Weak::upgrade);
        streams
            .filter(|stream| terminal::copy_size(&stream.sink, &stream.source).unwrap_or(false))
            .count()
            > 0
    }

    /// Delivers what is left.
    pub fn finish(self) {
        drop(self.stops);
        for thread in self.threads {
            thread.join().ok();
        }
    }
}
