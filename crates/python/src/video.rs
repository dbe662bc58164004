//! `read_frames`, and video errors as Python's.

use std::path::PathBuf;

use numpy::{PyArray4, PyArrayMethods};
use oomless_frames::pixels::Size;
use oomless_frames::video::{self, Fault, Request, Stash, VideoError, Which};
use pyo3::exceptions::{PyImportError, PyIndexError, PyMemoryError, PyOSError, PyValueError};
use pyo3::prelude::*;

pub fn to_python(error: VideoError) -> PyErr {
    let text = error.to_string();
    match error.fault {
        // With a number, Python chooses the subclass, such as FileNotFoundError.
        Fault::Io(cause) => match cause.raw_os_error() {
            Some(number) => PyOSError::new_err((number, text)),
            None => PyOSError::new_err(text),
        },
        Fault::NoSuchFrame { .. } | Fault::NoSuchTime { .. } => PyIndexError::new_err(text),
        Fault::NoMemory => PyMemoryError::new_err(text),
        _ => PyValueError::new_err(text),
    }
}

#[pyfunction]
pub fn load_ffmpeg(library: PathBuf) -> PyResult<()> {
    video::load(&library).map_err(|fault| PyImportError::new_err(fault.to_string()))
}

struct Failure(PyErr);

impl From<VideoError> for Failure {
    fn from(error: VideoError) -> Self {
        Self(to_python(error))
    }
}

/// A new NumPy array, which Python has not seen yet. NumPy asks for huge pages for a large one.
struct Array {
    array: Py<PyArray4<u8>>,
    bytes: &'static mut [u8],
}

impl Array {
    fn new(py: Python<'_>, shape: [usize; 4]) -> PyResult<Self> {
        let array = py.import("numpy")?.call_method1("empty", (shape, "uint8"))?;
        let array = array.cast_into::<PyArray4<u8>>()?;
        // SAFETY: the array is contiguous, nothing else refers to it, and it outlives the slice,
        // which is lent only through `as_mut`.
        let bytes = unsafe { std::slice::from_raw_parts_mut(array.data(), shape.iter().product()) };
        Ok(Self { array: array.unbind(), bytes })
    }
}

impl AsMut<[u8]> for Array {
    fn as_mut(&mut self) -> &mut [u8] {
        self.bytes
    }
}

#[pyfunction]
#[allow(clippy::too_many_arguments)]
pub fn read_frames(
    py: Python<'_>,
    path: PathBuf,
    indices: Option<Vec<i64>>,
    timestamps: Option<Vec<f64>>,
    nearest: bool,
    resize: Option<(usize, usize)>,
    threads: Option<usize>,
    channels_last: bool,
) -> PyResult<Py<PyArray4<u8>>> {
    let which = match (indices, timestamps) {
        (Some(indices), None) => Which::Indices(indices),
        (None, Some(times)) if nearest => Which::Nearest(times),
        (None, Some(times)) => Which::PlayingAt(times),
        _ => return Err(PyValueError::new_err("give either indices or timestamps")),
    };
    let resize = resize.map(|(height, width)| Size { height, width });
    let request = Request { path: &path, which, resize, threads, channels_last };
    let allocate = |count, Size { height, width }| {
        let shape =
            if channels_last { [count, height, width, 3] } else { [count, 3, height, width] };
        Python::attach(|py| Array::new(py, shape)).map_err(Failure)
    };
    let stash = Stash::get();
    let result = py.detach(|| video::read_frames(stash, &request, allocate));
    result.map(|filled| filled.array).map_err(|Failure(error)| error)
}
