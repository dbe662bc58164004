//! Makes a call that has no answer fail, and writes its name down for the verdict.
//!
//! A stub that claimed success would leave its outputs as garbage, and sizes are among those.

use std::ffi::{CString, c_char};
use std::fs::File;
use std::io::Write;
use std::sync::Mutex;

use crate::c::{self, Library, Out, Status, lock};
use crate::card::CARD;
use crate::runtime;

/// Each family of functions, with its status for "not supported". Longer prefixes come first.
const FAMILIES: [(&str, Status); 11] = [
    ("cublas", 15),
    ("cudnn", 3000),
    ("cufft", 16),
    ("cupti", 15),
    ("curand", 204),
    ("cusolver", 9),
    ("cusparse", 10),
    ("cuda", 801),
    ("cu", 801),
    ("nccl", 5),
    ("nvrtc", 11),
];

/// The real libraries answer these with no GPU.
const HARMLESS_ENDINGS: [&str; 8] = [
    "GetVersion",
    "GetCudartVersion",
    "GetProperty",
    "ErrorString",
    "ErrorName",
    "StatusString",
    "StatusName",
    "nvrtcVersion",
];

fn refusal(name: &str) -> Option<Status> {
    let is_in =
        |prefix| name.strip_prefix(prefix).is_some_and(|rest| rest.starts_with(char::is_uppercase));
    FAMILIES.iter().find(|(prefix, _)| is_in(*prefix)).map(|(_, status)| *status)
}

pub fn fail(name: &str) -> Status {
    let file = File::options().create(true).append(true).open(CARD.folder.join("unanswered"));
    let mut told = lock(&TOLD);
    // The profiler goes on without the GPU's side, and that changes no allocation.
    if !name.starts_with("cupti") && !told.iter().any(|told| told == name) {
        told.push(name.to_owned());
        file.and_then(|mut file| file.write_all(format!("{name}\n").as_bytes())).ok();
    }
    let status = refusal(name).unwrap_or(801);
    if name.starts_with("cuda") { runtime::failed(status) } else { status }
}

static TOLD: Mutex<Vec<String>> = Mutex::new(Vec::new());

// Without the driver's tables, even these two overflow the stack in the real profiler.
cannot_answer! { cuptiGetVersion }

#[unsafe(no_mangle)]
extern "C" fn cuptiGetResultString(_status: Status, text: Out<*const c_char>) -> Status {
    text.set(c"the null GPU has nothing to profile".as_ptr())
}

/// A library with a copy of the CUDA runtime inside it asks for the driver's private tables.
#[unsafe(no_mangle)]
extern "C" fn cuGetExportTable() -> Status {
    let owners: Vec<_> = c::callers().into_iter().filter_map(c::owner_of).collect();
    let mut outside = owners.iter().skip_while(|(file, _)| *file == owners[0].0).peekable();
    let file = outside.peek().map(|(file, _)| file.clone()).unwrap_or_default();
    // The profiler and the compiler go on without.
    if file.starts_with("libcupti") || file.starts_with("libnvrtc") {
        return 801;
    }
    match outside.filter(|(_, function)| refusal(function).is_some()).last() {
        Some((_, function)) if !needs_a_gpu(function) => 801,
        Some((_, function)) => fail(function),
        None => fail(&format!("the copy of the CUDA runtime that is linked into {file}")),
    };
    801
}

/// Our function of that name, if we have one.
pub fn answer_to(name: &str) -> Option<usize> {
    Library::loaded(c"libcuda.so.1")?.function(&CString::new(name).ok()?)
}

/// Whether a call of this function needs a GPU.
pub fn needs_a_gpu(name: &str) -> bool {
    refusal(name).is_some() && !HARMLESS_ENDINGS.iter().any(|ending| name.ends_with(ending))
}

/// A function cannot know the name that it was called by, so each name gets one of these.
static NAMES: Mutex<Vec<String>> = Mutex::new(Vec::new());

extern "C" fn stub<const ROW: usize, const COLUMN: usize>() -> Status {
    fail_numbered(ROW * STUBS.len() + COLUMN)
}

#[inline(never)]
fn fail_numbered(number: usize) -> Status {
    let name = lock(&NAMES)[number].clone();
    fail(&name)
}

extern "C" fn nameless() -> Status {
    fail("one of many CUDA functions")
}

macro_rules! square {
    ($($number:literal)*) => { square!(@ [$($number)*] $($number)*) };
    (@ $columns:tt $($row:literal)*) => { [$(square!(# $row $columns)),*] };
    (# $row:literal [$($column:literal)*]) => { [$(stub::<$row, $column>),*] };
}

static STUBS: [[extern "C" fn() -> Status; 40]; 40] = square!(
    0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19
    20 21 22 23 24 25 26 27 28 29 30 31 32 33 34 35 36 37 38 39
);

/// The address of a function that fails by this name.
pub fn stub_for(name: &str) -> usize {
    let mut names = lock(&NAMES);
    let number = names.iter().position(|known| known == name).unwrap_or_else(|| {
        names.push(name.to_owned());
        names.len() - 1
    });
    STUBS.as_flattened().get(number).copied().unwrap_or(nameless) as usize
}
