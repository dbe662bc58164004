//! Expandable segments, which PyTorch builds from pages that it gets from the driver.
//!
//! It keeps the driver's functions in a table of its own, out of reach of preloading. The agent
//! hands that table over.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::mem::transmute;
use std::sync::{Mutex, OnceLock, PoisonError};

use crate::account::{self, REQUEST, Request, account};
use crate::cuda::{self, OK, OUT_OF_MEMORY, Status};

/// Ours are among the first this many of the table's functions, in every version.
const SEARCHED: usize = 12;
const HOST_NUMA_NODE: i32 = 3;

/// `CUmemAllocationProp`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Properties {
    kind: i32,
    shareable_as: i32,
    place: i32,
    place_id: i32,
    rest: [usize; 2],
}

#[repr(C)]
struct Driver {
    create: extern "C" fn(&mut u64, usize, &Properties, u64) -> Status,
    map: extern "C" fn(usize, usize, usize, u64, u64) -> Status,
    release: extern "C" fn(u64) -> Status,
}

static DRIVER: OnceLock<Driver> = OnceLock::new();

/// Acts on the size and the address of each host page, by its handle.
fn with_pages<T>(act: impl FnOnce(&mut BTreeMap<u64, (usize, usize)>) -> T) -> T {
    static PAGES: Mutex<BTreeMap<u64, (usize, usize)>> = Mutex::new(BTreeMap::new());
    act(&mut PAGES.lock().unwrap_or_else(PoisonError::into_inner))
}

extern "C" fn create(page: &mut u64, size: usize, asked: &Properties, flags: u64) -> Status {
    let driver = DRIVER.wait();
    let leaves_headroom = account::leaves_headroom(size);
    let status =
        if leaves_headroom { (driver.create)(page, size, asked, flags) } else { OUT_OF_MEMORY };
    if status != OUT_OF_MEMORY {
        return status;
    }
    let on_host = Properties { kind: asked.kind, place: HOST_NUMA_NODE, ..Properties::default() };
    if account::spill(size, || (driver.create)(page, size, &on_host, flags) == OK) {
        with_pages(|pages| pages.insert(*page, (size, 0)));
        OK
    } else if !leaves_headroom && REQUEST.get() == Request::New {
        // A job must not die of the headroom.
        (driver.create)(page, size, asked, flags)
    } else {
        OUT_OF_MEMORY
    }
}

extern "C" fn map(address: usize, size: usize, offset: usize, page: u64, flags: u64) -> Status {
    if REQUEST.get() == Request::Retried {
        REQUEST.set(Request::Mapping);
    }
    if with_pages(|pages| pages.get_mut(&page).map(|page| page.1 = address)).is_some() {
        account().ranges.insert(address, size);
    }
    (DRIVER.wait().map)(address, size, offset, page, flags)
}

extern "C" fn release(page: u64) -> Status {
    if let Some((size, address)) = with_pages(|pages| pages.remove(&page)) {
        let mut account = account();
        account.ranges.remove(&address);
        account.give_back(size);
    }
    (DRIVER.wait().release)(page)
}

/// The addresses that the driver gives for a function: by its symbol, and when it is asked.
fn addresses_of(name: &CStr) -> [Option<usize>; 2] {
    const DRIVER_FILE: &CStr = c"libcuda.so.1";
    type Ask = extern "C" fn(*const c_char, &mut usize, i32, u64) -> Status;
    let asked = cuda::find_in(DRIVER_FILE, c"cuGetProcAddress").and_then(|ask| {
        let mut address = 0;
        // SAFETY: this is its signature in cuda.h, under the name with no version.
        let ask = unsafe { transmute::<usize, Ask>(ask) };
        (ask(name.as_ptr(), &mut address, 12_000, 0) == OK).then_some(address)
    });
    [cuda::find_in(DRIVER_FILE, name), asked]
}

/// Puts our functions in `c10::cuda::DriverAPI`. If it is not as expected, it is left alone.
#[unsafe(no_mangle)]
extern "C" fn overflow_adopt(table: &mut [usize; SEARCHED]) -> bool {
    let slot = |name| {
        let addresses = addresses_of(name);
        table.iter().position(|&entry| addresses.contains(&Some(entry)))
    };
    let [Some(creates), Some(maps), Some(releases)] =
        [c"cuMemCreate", c"cuMemMap", c"cuMemRelease"].map(slot)
    else {
        return DRIVER.get().is_some();
    };
    // SAFETY: each is the driver's function of that name, with its signature in cuda.h.
    DRIVER.get_or_init(|| unsafe {
        transmute::<[usize; 3], Driver>([table[creates], table[maps], table[releases]])
    });
    table[releases] = release as *const () as usize;
    table[maps] = map as *const () as usize;
    table[creates] = create as *const () as usize;
    true
}
