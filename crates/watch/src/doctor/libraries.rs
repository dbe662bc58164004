//! Finds the shared libraries that link libtorch, by their ELF headers.

use std::fs::File;

use elf::ElfStream;
use elf::abi::{DT_NEEDED, SHT_DYNAMIC};
use elf::endian::AnyEndian;
use oomless_diagnose::record::Library;

const OF_TORCH: [&str; 4] = ["libtorch.so", "libtorch_cpu.so", "libtorch_python.so", "libc10.so"];
/// Some packages have a library for each of thousands of kernels.
const MOST_LIBRARIES: usize = 32;

/// The names of the libraries that one needs. `None` if it is no shared library.
fn needs(path: &str) -> Option<Vec<String>> {
    let mut file = ElfStream::<AnyEndian, _>::open_stream(File::open(path).ok()?).ok()?;
    let headers = file.section_headers();
    let dynamic = headers.iter().find(|header| header.sh_type == SHT_DYNAMIC)?;
    let strings = *headers.get(dynamic.sh_link as usize)?;
    let needed = file.dynamic().ok()??.iter().filter(|entry| entry.d_tag == DT_NEEDED);
    let offsets: Vec<_> = needed.map(|entry| entry.d_val() as usize).collect();
    let strings = file.section_data_as_strtab(&strings).ok()?;
    Some(offsets.into_iter().filter_map(|at| Some(strings.get(at).ok()?.to_owned())).collect())
}

pub(super) fn linking_torch(files: &[String]) -> Vec<Library> {
    let libraries = files
        .iter()
        .filter_map(|path| Some(Library { path: path.clone(), needs: needs(path)?, trial: None }));
    let links_torch = |library: &Library| library.needs.iter().any(|it| OF_TORCH.contains(&&**it));
    libraries.filter(links_torch).take(MOST_LIBRARIES).collect()
}

/// The paths to load, in order: those of its package that it needs, and then itself.
pub(super) fn with_siblings<'a>(library: &'a Library, package: &'a [Library]) -> Vec<&'a str> {
    let mut order = vec![library];
    let mut next = 0;
    while let Some(&needing) = order.get(next) {
        for name in &needing.needs {
            let sibling = package.iter().find(|it| it.path.rsplit('/').next() == Some(name));
            order.extend(sibling.filter(|sibling| !order.contains(sibling)));
        }
        next += 1;
    }
    order.into_iter().rev().map(|library| library.path.as_str()).collect()
}
