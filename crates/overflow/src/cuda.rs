//! The CUDA runtime that lies behind this library.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

/// The runtime and the driver use the same numbers.
pub type Status = c_int;
pub const OK: Status = 0;
pub const OUT_OF_MEMORY: Status = 2;
const NOT_INITIALISED: Status = 3;

const NEXT: *mut c_void = ptr::without_provenance_mut(usize::MAX);
const LAZY_IF_LOADED: c_int = 5;
const RUNTIMES: [&CStr; 3] = [c"libcudart.so.13", c"libcudart.so.12", c"libcudart.so.11.0"];

unsafe extern "C" {
    fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> usize;
    /// Its answer begins with the file's name.
    fn dladdr(address: usize, answer: &mut [*const c_char; 4]) -> c_int;
    fn backtrace(addresses: *mut usize, most: c_int) -> c_int;
}

pub fn find_in(library: &CStr, name: &CStr) -> Option<usize> {
    // SAFETY: with RTLD_NOLOAD no new code runs, and the handle is never closed.
    unsafe {
        let library = Some(dlopen(library.as_ptr(), LAZY_IF_LOADED)).filter(|it| !it.is_null())?;
        Some(dlsym(library, name.as_ptr())).filter(|&address| address != 0)
    }
}

/// A runtime that only an extension has loaded is not among the global symbols.
fn find(name: &CStr) -> Option<usize> {
    // SAFETY: it only looks.
    let next = Some(unsafe { dlsym(NEXT, name.as_ptr()) }).filter(|&address| address != 0);
    next.or_else(|| RUNTIMES.iter().find_map(|runtime| find_in(runtime, name)))
}

macro_rules! behind {
    ($($function:ident = $name:literal($($argument:ident: $type:ty),*);)*) => {$(
        pub fn $function($($argument: $type),*) -> Status {
            static ADDRESS: OnceLock<usize> = OnceLock::new();
            let Some(address) = ADDRESS.get().copied().or_else(|| find($name)) else {
                return NOT_INITIALISED;
            };
            ADDRESS.get_or_init(|| address);
            // SAFETY: this is the function's signature in cuda_runtime_api.h.
            unsafe { std::mem::transmute::<usize, extern "C" fn($($type),*) -> Status>(address)($($argument),*) }
        }
    )*};
}

behind! {
    malloc = c"cudaMalloc"(address: Option<&mut usize>, size: usize);
    free = c"cudaFree"(address: usize);
    host_alloc = c"cudaHostAlloc"(address: &mut usize, size: usize, flags: u32);
    free_host = c"cudaFreeHost"(address: usize);
    synchronize = c"cudaDeviceSynchronize"();
    free_and_total = c"cudaMemGetInfo"(free: &mut usize, total: &mut usize);
    get_device = c"cudaGetDevice"(device: Option<&mut c_int>);
    take_last_error = c"cudaGetLastError"();
}

/// Whether PyTorch's caching allocator is the caller. Others do not ask twice.
pub fn called_by_torch() -> bool {
    let mut addresses = [0; 8];
    // SAFETY: `backtrace` writes at most that many, and `dladdr` gives a C string if it succeeds.
    unsafe {
        let count = backtrace(addresses.as_mut_ptr(), addresses.len() as c_int) as usize;
        addresses[..count].iter().any(|&address| {
            let mut answer = [ptr::null(); 4];
            dladdr(address, &mut answer) != 0
                && CStr::from_ptr(answer[0]).to_string_lossy().contains("libc10_cuda")
        })
    }
}
