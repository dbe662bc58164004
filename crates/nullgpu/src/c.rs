//! The boundary with C: pointers that callers pass, and the few calls made to libc.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Every library's status is an integer, and zero means success.
pub type Status = c_int;
pub const OK: Status = 0;

/// Functions whose only effect on a real GPU is on device memory or on the order of work.
macro_rules! nothing_to_do {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $crate::c::Status {
            $crate::c::OK
        }
    )*};
}

/// Functions whose first argument receives a handle to something that needs no state.
macro_rules! gives_a_handle {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(handle: $crate::c::Out<usize>) -> $crate::c::Status {
            handle.set($crate::c::new_handle())
        }
    )*};
}

/// Functions that callers insist on finding, and that fail by name if they are called.
macro_rules! cannot_answer {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $crate::c::Status {
            $crate::unanswered::fail(stringify!($name))
        }
    )*};
}

/// One function under each of the names that CUDA's versions and libraries have for it.
macro_rules! known_as {
    ($function:ident $arguments:tt: $($name:ident)*) => {$(known_as!(@ $function $arguments $name);)*};
    (@ $function:ident ($($argument:ident: $type:ty),*) $name:ident) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> $crate::c::Status {
            $function($($argument),*)
        }
    };
}

/// Where the caller wants a result. Only C makes these, so each is null or valid.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Clone for Out<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Out<T> {}

impl<T> Out<T> {
    pub fn set(self, value: T) -> Status {
        if !self.0.is_null() {
            // SAFETY: the caller gave this pointer for one `T`.
            unsafe { self.0.write_unaligned(value) };
        }
        OK
    }

    /// `values` must be no longer than the caller said its array is.
    pub fn set_all(self, values: &[T]) -> Status
    where
        T: Copy,
    {
        if !self.0.is_null() {
            // SAFETY: as above, for the length that the caller gave.
            unsafe { ptr::copy_nonoverlapping(values.as_ptr(), self.0, values.len()) };
        }
        OK
    }

    pub fn address(self) -> usize {
        self.0 as usize
    }
}

impl Out<u8> {
    /// For an array that the caller has filled with handles to write through.
    pub fn as_input(self) -> In<u8> {
        In(self.0)
    }

    pub fn set_text(self, text: &str, room: usize) -> Status {
        let kept: Vec<_> = text.bytes().take(room.saturating_sub(1)).chain([0]).collect();
        self.set_all(&kept[..kept.len().min(room)])
    }

    pub fn zero(self, length: usize) {
        // SAFETY: the caller asked for `length` bytes to be written here.
        unsafe { self.0.write_bytes(0, length) };
    }
}

/// An array or a string that the caller passed. Only C makes these.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    /// `length` must be the one that the caller gave.
    pub fn items<'call>(self, length: impl TryInto<usize>) -> &'call [T] {
        match length.try_into() {
            // SAFETY: the caller passed this many items, and keeps them for the call.
            Ok(length) if !self.0.is_null() => unsafe {
                std::slice::from_raw_parts(self.0, length)
            },
            _ => &[],
        }
    }

    pub fn address(self) -> usize {
        self.0 as usize
    }
}

impl In<c_char> {
    pub fn text(self) -> String {
        // SAFETY: the caller passed null or a C string.
        unsafe { text_at(self.0) }
    }
}

/// # Safety
/// `text` is null or a C string.
pub unsafe fn text_at(text: *const c_char) -> String {
    match text.is_null() {
        true => String::new(),
        // SAFETY: see above.
        false => unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned(),
    }
}

/// Callers compare handles and keep them in tables, so no two are equal.
pub fn new_handle() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(16, Ordering::Relaxed)
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[repr(C)]
pub struct DlInfo {
    pub file: *const c_char,
    pub base: usize,
    pub symbol: *const c_char,
    pub address: usize,
}

pub const READ_WRITE: c_int = 3;
const PRIVATE_UNRESERVED: c_int = 0x4022;
const SHARED: c_int = 1;
const LAZY_IF_LOADED: c_int = 5;

unsafe extern "C" {
    fn mmap(at: usize, length: usize, access: c_int, flags: c_int, fd: c_int, offset: i64)
    -> usize;
    pub fn munmap(at: usize, length: usize) -> c_int;
    pub fn mprotect(at: usize, length: usize, access: c_int) -> c_int;
    pub safe fn getpagesize() -> c_int;
    safe fn kill(pid: c_int, signal: c_int) -> c_int;
    fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> usize;
    fn dladdr(address: usize, info: *mut DlInfo) -> c_int;
    fn backtrace(addresses: *mut usize, most: c_int) -> c_int;
}

/// Fresh addresses. They take no memory until they are written.
pub fn map_fresh(length: usize, access: c_int) -> Option<usize> {
    // SAFETY: the kernel chooses the place, so nothing is replaced.
    Some(unsafe { mmap(0, length, access, PRIVATE_UNRESERVED, -1, 0) }).filter(|&at| at != !0)
}

pub fn map_shared(fd: c_int, length: usize) -> Option<usize> {
    // SAFETY: as in `map_fresh`.
    Some(unsafe { mmap(0, length, READ_WRITE, SHARED, fd, 0) }).filter(|&at| at != !0)
}

pub fn is_alive(pid: u32) -> bool {
    const NO_SUCH_PROCESS: i32 = 3;
    kill(pid as c_int, 0) == 0
        || std::io::Error::last_os_error().raw_os_error() != Some(NO_SUCH_PROCESS)
}

/// A library that is already loaded. It then stays loaded.
pub struct Library(*mut c_void);

impl Library {
    /// Waits for any loading in another thread to end.
    pub fn loaded(name: &CStr) -> Option<Self> {
        // SAFETY: with RTLD_NOLOAD no new code runs.
        let library = unsafe { dlopen(name.as_ptr(), LAZY_IF_LOADED) };
        (!library.is_null()).then_some(Self(library))
    }

    pub fn function(&self, name: &CStr) -> Option<usize> {
        // SAFETY: the handle came from `dlopen` and is never closed.
        Some(unsafe { dlsym(self.0, name.as_ptr()) }).filter(|&address| address != 0)
    }
}

/// The name of the file that holds an address, and of the exported function there if there is one.
pub fn owner_of(address: usize) -> Option<(String, String)> {
    let mut info = DlInfo { file: ptr::null(), base: 0, symbol: ptr::null(), address: 0 };
    // SAFETY: `dladdr` fills `info` with C strings or nulls.
    unsafe {
        (dladdr(address, &mut info) != 0).then(|| {
            let path = text_at(info.file);
            (path.rsplit('/').next().unwrap_or_default().to_owned(), text_at(info.symbol))
        })
    }
}

/// Return addresses, innermost first.
pub fn callers() -> Vec<usize> {
    let mut addresses = vec![0; 64];
    // SAFETY: it writes at most that many.
    let count = unsafe { backtrace(addresses.as_mut_ptr(), addresses.len() as c_int) };
    addresses.truncate(count as usize);
    addresses
}
