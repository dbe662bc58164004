//! Memory that goes straight back to the system, and that several threads fill at once.

use std::any::Any;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{io, slice};

pub struct Buffer {
    start: NonNull<u8>,
    length: usize,
    /// What keeps lent memory alive. Without one, the memory is a mapping of our own.
    lender: Option<Box<dyn Any + Send + Sync>>,
}

// SAFETY: a buffer is plain bytes, which are reached only through parts that do not overlap.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// No page is taken before it is written.
    pub(super) fn new(length: usize) -> io::Result<Self> {
        let (access, kind) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
        // SAFETY: the system chooses an unused address.
        let start = unsafe { libc::mmap(ptr::null_mut(), length, access, kind, -1, 0) };
        let start = NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED);
        let buffer =
            Self { start: start.ok_or_else(io::Error::last_os_error)?, length, lender: None };
        #[cfg(target_os = "linux")]
        buffer.advise(libc::MADV_HUGEPAGE);
        Ok(buffer)
    }

    /// # Safety
    /// The bytes stay valid while `lender` lives, and nothing else uses them meanwhile.
    pub unsafe fn lent(
        start: NonNull<u8>,
        length: usize,
        lender: Box<dyn Any + Send + Sync>,
    ) -> Self {
        Self { start, length, lender: Some(lender) }
    }

    pub fn lender(&self) -> Option<&(dyn Any + Send + Sync)> {
        self.lender.as_deref()
    }

    pub fn address(&self) -> usize {
        self.start.as_ptr() as usize
    }

    /// A forked child would otherwise keep a copy of every page that is written afterwards.
    pub(super) fn hide_from_forks(&self) {
        #[cfg(target_os = "linux")]
        self.advise(libc::MADV_WIPEONFORK);
    }

    #[cfg(target_os = "linux")]
    fn advise(&self, advice: libc::c_int) {
        // SAFETY: the range is our own mapping, and neither advice changes what this process sees.
        unsafe { libc::madvise(self.start.as_ptr().cast(), self.length, advice) };
    }

    /// Its first `count` parts of `length` bytes. It is whole again once they have been dropped.
    pub(super) fn split(self, length: usize, count: usize) -> (Whole, Vec<Part>) {
        assert!(length.checked_mul(count).is_some_and(|all| all <= self.length));
        let whole = Arc::new(self);
        let part = |number| Part { whole: whole.clone(), offset: number * length, length };
        let parts = (0..count).map(part).collect();
        (Whole(whole), parts)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.lender.is_none() {
            // SAFETY: the range is our own mapping, and no part of it is left.
            unsafe { libc::munmap(self.start.as_ptr().cast(), self.length) };
        }
    }
}

pub(super) struct Whole(Arc<Buffer>);

impl Whole {
    pub fn rejoin(self) -> Option<Buffer> {
        Arc::into_inner(self.0)
    }
}

pub(super) struct Part {
    whole: Arc<Buffer>,
    offset: usize,
    length: usize,
}

impl Deref for Part {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range lies in the buffer, and no other part has any of it.
        unsafe { slice::from_raw_parts(self.whole.start.as_ptr().add(self.offset), self.length) }
    }
}

impl DerefMut for Part {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe {
            slice::from_raw_parts_mut(self.whole.start.as_ptr().add(self.offset), self.length)
        }
    }
}
