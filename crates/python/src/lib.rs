//! `oomless._native`: converts arguments and errors. The logic is in the other crates.

mod loader;
mod profile;
mod profiler;
mod sampler;
mod size;
mod video;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;

    module.add_function(wrap_pyfunction!(size::parse_size, module)?)?;
    module.add_function(wrap_pyfunction!(size::format_size, module)?)?;

    module.add_function(wrap_pyfunction!(video::load_ffmpeg, module)?)?;
    module.add_function(wrap_pyfunction!(video::read_frames, module)?)?;

    module.add_class::<loader::Engine>()?;
    module.add_class::<loader::Order>()?;

    module.add_class::<profile::PyProfile>()?;
    module.add_class::<profiler::PyProfiler>()?;

    sampler::register(module)?;

    Ok(())
}
