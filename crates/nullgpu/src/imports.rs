//! Finds the CUDA functions that loaded libraries import and we lack, and points them at stubs.
//!
//! Left alone they would reach NVIDIA's libraries with our handles, and crash there. Reading the
//! imports, where a list of names would do for one release, covers any torch and any extension.

use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::c::{self, DlInfo, Library, lock};
use crate::{nvrtc, unanswered};

/// NVIDIA's libraries call each other only from functions that we have replaced.
const NVIDIAS: [&str; 4] = ["libcu", "libnv", "libnccl", "libnpp"];

/// `dl_phdr_info`.
#[repr(C)]
struct Loaded {
    base: usize,
    name: *const c_char,
    segments: *const Segment,
    segment_count: u16,
    loads_so_far: u64,
}

/// `Elf64_Phdr`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    offset: usize,
    address: usize,
    physical: usize,
    file_size: usize,
    size: usize,
    alignment: usize,
}

const LOAD: u32 = 1;
const DYNAMIC: u32 = 2;

/// `Elf64_Rela`.
#[repr(C)]
struct Relocation {
    slot: usize,
    info: u64,
    addend: i64,
}

/// `Elf64_Sym`.
#[repr(C)]
struct Symbol {
    name: u32,
    info: [u8; 2],
    /// Zero for an import.
    section: u16,
    value: usize,
    size: u64,
}

// The tags of the dynamic section.
const STRINGS: usize = 5;
const SYMBOLS: usize = 6;
/// The relocations of called functions and of all other symbols: each table's tag and its size's.
const RELOCATIONS: [(usize, usize); 2] = [(23, 2), (7, 8)];
const RELATIVE_COUNT: usize = 0x6fff_fff9;

#[expect(improper_ctypes, reason = "the loader only hands `scan` back")]
unsafe extern "C" {
    fn dl_iterate_phdr(visit: extern "C" fn(&Loaded, usize, &mut Scan) -> c_int, scan: &mut Scan);
    fn dladdr1(at: usize, info: *mut DlInfo, symbol: *mut *mut Symbol, what: c_int) -> c_int;
}

struct Object {
    base: usize,
    name: CString,
    segments: Vec<Segment>,
}

struct Scan(Vec<Object>);

static LOADS_SEEN: AtomicU64 = AtomicU64::new(0);
static DONE: Mutex<Vec<usize>> = Mutex::new(Vec::new());
static TORCH: Mutex<Vec<Range<usize>>> = Mutex::new(Vec::new());

extern "C" fn list(loaded: &Loaded, _size: usize, scan: &mut Scan) -> c_int {
    let loads = loaded.loads_so_far;
    if scan.0.is_empty() && LOADS_SEEN.swap(loads, Ordering::Relaxed) == loads {
        return 1;
    }
    // SAFETY: the loader passes a C string and that many segments.
    let (name, segments) = unsafe {
        let count = loaded.segment_count.into();
        (CStr::from_ptr(loaded.name), std::slice::from_raw_parts(loaded.segments, count))
    };
    scan.0.push(Object { base: loaded.base, name: name.into(), segments: segments.into() });
    0
}

/// Costs almost nothing unless a library has been loaded since the last call.
pub fn guard_new_libraries() {
    let mut scan = Scan(Vec::new());
    // SAFETY: `list` only reads what it is given.
    unsafe { dl_iterate_phdr(list, &mut scan) };
    for object in scan.0 {
        let path = object.name.to_string_lossy();
        let file = path.rsplit('/').next().unwrap_or_default();
        // No lock of ours is held across `Library::loaded`, which takes the loader's.
        let is_done = lock(&DONE).contains(&object.base);
        let is_new = !is_done && path.contains('/');
        let Some(library) = is_new.then(|| Library::loaded(&object.name)).flatten() else {
            continue;
        };
        lock(&DONE).push(object.base);
        if file.starts_with("libtorch_") {
            lock(&TORCH).extend(object.spans(LOAD));
        }
        if file.starts_with("libnvrtc.") {
            nvrtc::FUNCTIONS.iter().for_each(|name| _ = object.redirect_export(&library, name));
        }
        if !NVIDIAS.iter().any(|prefix| file.starts_with(prefix)) {
            // SAFETY: `Library::loaded` waited until it was relocated, and keeps it loaded.
            unsafe { object.guard() };
        }
    }
}

pub fn is_in_torch(address: usize) -> bool {
    lock(&TORCH).iter().any(|span| span.contains(&address))
}

impl Object {
    fn span(&self, segment: &Segment) -> Range<usize> {
        let start = self.base + segment.address;
        start..start + segment.size
    }

    fn spans(&self, kind: u32) -> impl Iterator<Item = Range<usize>> {
        let segments = self.segments.iter().filter(move |segment| segment.kind == kind);
        segments.map(|segment| self.span(segment))
    }

    /// Makes a look-up in this very library, which preloading does not affect, find our function.
    fn redirect_export(&self, library: &Library, name: &CStr) -> Option<()> {
        const SYMBOL_ENTRY: c_int = 1;
        let ours = unanswered::answer_to(name.to_str().ok()?)?;
        let (mut info, mut symbol) = (MaybeUninit::uninit(), std::ptr::null_mut());
        // SAFETY: `dladdr1` points `symbol` at the entry in this object's table. Ours has the same
        // signature, and the loader adds the base to whatever the entry holds.
        unsafe {
            dladdr1(library.function(name)?, info.as_mut_ptr(), &mut symbol, SYMBOL_ENTRY);
            self.write(&raw const symbol.as_ref()?.value as usize, ours.wrapping_sub(self.base));
        }
        Some(())
    }

    /// # Safety
    /// The object is loaded and relocated, and stays so.
    unsafe fn guard(&self) -> Option<()> {
        let dynamic = self.spans(DYNAMIC).next()?;
        // SAFETY: the dynamic section is pairs of words. The tables that it points to are as the
        // ELF specification lays them out, and a relocation's slot is one word of this object.
        unsafe {
            let tags = std::slice::from_raw_parts(
                dynamic.start as *const [usize; 2],
                dynamic.len() / size_of::<[usize; 2]>(),
            );
            let value = |tag| tags.iter().find(|pair| pair[0] == tag).map(|pair| pair[1]);
            // glibc has added the base to these, unless the section is read-only.
            let address =
                |tag| value(tag).map(|at| if at < self.base { at + self.base } else { at });
            let (strings, symbols) = (address(STRINGS)?, address(SYMBOLS)? as *const Symbol);
            for (table, size) in RELOCATIONS {
                let (Some(at), Some(size)) = (address(table), value(size)) else { continue };
                let count = size / size_of::<Relocation>();
                let nameless = value(RELATIVE_COUNT).filter(|_| table == RELOCATIONS[1].0);
                let all = std::slice::from_raw_parts(at as *const Relocation, count);
                for relocation in all.iter().skip(nameless.unwrap_or(0)) {
                    let symbol = &*symbols.add((relocation.info >> 32) as usize);
                    let name = (strings + symbol.name as usize) as *const c_char;
                    if symbol.section != 0 || !matches!(*name as u8, b'c' | b'n') {
                        continue;
                    }
                    let name = c::text_at(name);
                    if unanswered::needs_a_gpu(&name) && unanswered::answer_to(&name).is_none() {
                        self.write(self.base + relocation.slot, unanswered::stub_for(&name));
                    }
                }
            }
        }
        Some(())
    }

    /// # Safety
    /// `slot` is where this object keeps the address of a function.
    unsafe fn write(&self, slot: usize, function: usize) {
        const EXECUTE: c_int = 4;
        let page = c::getpagesize() as usize;
        let mut loaded = self.segments.iter().filter(|segment| segment.kind == LOAD);
        let is_code =
            loaded.any(|segment| segment.flags & 1 == 1 && self.span(segment).contains(&slot));
        let access = c::READ_WRITE | if is_code { EXECUTE } else { 0 };
        // SAFETY: see above. The page loses no right that it had.
        unsafe {
            if c::mprotect(slot / page * page, page, access) == 0 {
                (slot as *mut usize).write_unaligned(function);
            }
        }
    }
}
