//! FFmpeg's functions, and the places of the few fields that have no accessor.
//!
//! The offsets are those of the headers of FFmpeg 6.1, 7, 8 and 9 on 64-bit Linux.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::ptr::NonNull;
use std::sync::OnceLock;

use libloading::Library;

use super::{frame, packet, parameters};
use crate::video::Fault;

/// libavcodec's version in FFmpeg 6.1, which the wheels of av 12 hold.
const OLDEST: (u32, u32) = (60, 31);
pub const NO_TIME: i64 = i64::MIN;
pub const END_OF_FILE: c_int = -0x2046_4f45;
pub const TRY_AGAIN: c_int = -11;
const NO_MEMORY: c_int = -12;

pub type Pointer = *mut c_void;
pub type ReadFn = unsafe extern "C" fn(Pointer, *mut u8, c_int) -> c_int;
pub type SeekFn = unsafe extern "C" fn(Pointer, i64, c_int) -> i64;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        #[allow(non_snake_case)]
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            pub major: u32,
            _library: Library,
        }

        impl Api {
            fn find(library: Library, major: u32) -> Result<Self, libloading::Error> {
                // SAFETY: each type is the function's own in FFmpeg's headers, and the library is
                // kept beside the pointers.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name).as_bytes())?,)*
                        major,
                        _library: library,
                    })
                }
            }
        }
    };
}

functions! {
    av_display_rotation_get(*const i32) -> f64;
    av_find_best_stream(Pointer, c_int, c_int, c_int, Pointer, c_int) -> c_int;
    av_find_input_format(*const c_char) -> Pointer;
    av_frame_alloc() -> Pointer;
    av_frame_free(*mut Pointer);
    av_frame_unref(Pointer);
    av_free(Pointer);
    av_get_pix_fmt_name(c_int) -> *const c_char;
    av_image_fill_linesizes(*mut [c_int; 4], c_int, c_int) -> c_int;
    av_image_fill_plane_sizes(*mut [usize; 4], c_int, c_int, *const [isize; 4]) -> c_int;
    av_malloc(usize) -> Pointer;
    av_new_packet(Pointer, c_int) -> c_int;
    av_opt_set(Pointer, *const c_char, *const c_char, c_int) -> c_int;
    av_packet_alloc() -> Pointer;
    av_packet_free(*mut Pointer);
    av_packet_get_side_data(Pointer, c_int, *mut usize) -> Pointer;
    av_packet_side_data_get(Pointer, c_int, c_int) -> Pointer;
    av_packet_unref(Pointer);
    av_read_frame(Pointer, Pointer) -> c_int;
    av_strerror(c_int, *mut c_char, usize) -> c_int;
    avcodec_alloc_context3(Pointer) -> Pointer;
    avcodec_descriptor_get(c_int) -> Pointer;
    avcodec_find_decoder(c_int) -> Pointer;
    avcodec_find_decoder_by_name(*const c_char) -> Pointer;
    avcodec_flush_buffers(Pointer);
    avcodec_free_context(*mut Pointer);
    avcodec_get_name(c_int) -> *const c_char;
    avcodec_open2(Pointer, Pointer, Pointer) -> c_int;
    avcodec_parameters_alloc() -> Pointer;
    avcodec_parameters_copy(Pointer, Pointer) -> c_int;
    avcodec_parameters_free(*mut Pointer);
    avcodec_parameters_to_context(Pointer, Pointer) -> c_int;
    avcodec_receive_frame(Pointer, Pointer) -> c_int;
    avcodec_send_packet(Pointer, Pointer) -> c_int;
    avformat_alloc_context() -> Pointer;
    avformat_close_input(*mut Pointer);
    avformat_find_stream_info(Pointer, Pointer) -> c_int;
    avformat_index_get_entries_count(Pointer) -> c_int;
    avformat_open_input(*mut Pointer, *const c_char, Pointer, Pointer) -> c_int;
    avio_alloc_context(Pointer, c_int, c_int, Pointer, ReadFn, Pointer, SeekFn) -> Pointer;
    avio_context_free(*mut Pointer);
    sws_freeContext(Pointer);
    sws_getCoefficients(c_int) -> *const [c_int; 4];
    sws_getContext(c_int, c_int, c_int, c_int, c_int, c_int, c_int, Pointer, Pointer, Pointer)
        -> Pointer;
    sws_scale(Pointer, *const *const u8, *const c_int, c_int, c_int, *const *mut u8, *const c_int)
        -> c_int;
    sws_setColorspaceDetails(
        Pointer, *const c_int, c_int, *const c_int, c_int, c_int, c_int, c_int
    ) -> c_int;
}

static API: OnceLock<Api> = OnceLock::new();

/// Takes FFmpeg from a library that links it, such as PyAV's `_core` extension.
pub fn load(library: &Path) -> Result<(), Fault> {
    if API.get().is_some() {
        return Ok(());
    }
    let broken = |error| Fault::Library(format!("PyAV's FFmpeg cannot be loaded: {error}"));
    // SAFETY: the caller has loaded this library already, so no initialiser runs. The version
    // function has had this type in every release.
    let (library, version) = unsafe {
        let library = Library::new(library).map_err(broken)?;
        let version = library.get::<unsafe extern "C" fn() -> c_uint>(b"avcodec_version");
        let version = version.map_err(broken)?();
        (library, version)
    };
    let (major, minor) = (version >> 16, (version >> 8) & 0xff);
    let refuse = |why: &str| {
        Fault::Library(format!(
            "PyAV's libavcodec {major}.{minor} is {why}. Install a wheel of av 12.3 to 19"
        ))
    };
    if (major, minor) < OLDEST {
        return Err(refuse("too old"));
    }
    let api = Api::find(library, major).map_err(broken)?;
    // A later major is taken only if its new structures hold their defaults where we look.
    if !(frame::is_as_known(&api) && packet::is_as_known(&api) && parameters::is_as_known(&api)) {
        return Err(refuse("laid out in a way that this oomless does not know"));
    }
    API.get_or_init(|| api);
    Ok(())
}

pub fn api() -> Result<&'static Api, Fault> {
    API.get().ok_or(Fault::NotLoaded)
}

impl Api {
    /// Turns a negative status into a fault of the given kind, in FFmpeg's words.
    pub fn check(&self, status: c_int, kind: fn(String) -> Fault) -> Result<c_int, Fault> {
        match status {
            0.. => Ok(status),
            NO_MEMORY => Err(Fault::NoMemory),
            _ => {
                let mut words = [0; 128];
                // SAFETY: it writes a terminated string within the given length.
                Err(kind(unsafe {
                    (self.av_strerror)(status, words.as_mut_ptr(), words.len());
                    text(words.as_ptr())
                }))
            }
        }
    }
}

/// # Safety
/// `string` is null or a terminated string.
pub unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return "unknown".into();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}

/// # Safety
/// `structure` is live, and has a `T` at `offset`.
pub unsafe fn get<T>(structure: Pointer, offset: usize) -> T {
    // SAFETY: the caller's promise.
    unsafe { structure.byte_add(offset).cast::<T>().read() }
}

/// # Safety
/// As for [`get`], and nothing else is using the structure.
pub unsafe fn set<T>(structure: Pointer, offset: usize, value: T) {
    // SAFETY: the caller's promise.
    unsafe { structure.byte_add(offset).cast::<T>().write(value) }
}

/// One of FFmpeg's structures, with the function that frees it.
pub struct Owned {
    pointer: NonNull<c_void>,
    free: unsafe extern "C" fn(*mut Pointer),
}

// SAFETY: FFmpeg's structures belong to no thread, and their wrappers change them only by `&mut`.
unsafe impl Send for Owned {}
// SAFETY: as above.
unsafe impl Sync for Owned {}

impl Owned {
    /// # Safety
    /// `pointer` is null or a structure that `free` frees, and that nothing else owns.
    pub unsafe fn new(
        pointer: Pointer,
        free: unsafe extern "C" fn(*mut Pointer),
    ) -> Result<Self, Fault> {
        Ok(Self { pointer: NonNull::new(pointer).ok_or(Fault::NoMemory)?, free })
    }

    pub fn pointer(&self) -> Pointer {
        self.pointer.as_ptr()
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the promise made to `new`.
        unsafe { (self.free)(&mut self.pointer()) }
    }
}
