//! The engine of `LeRobotLoader`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use numpy::{PyArray1, PyArrayMethods, PyReadonlyArray1, PyUntypedArrayMethods};
use oomless_frames::cache::{self, Horizon};
use oomless_frames::lerobot::{Choice, Element, Error, Kind};
use oomless_frames::loader::{Buffer, Lease, Loader, Options, Position, Values};
use oomless_frames::pixels::Size;
use pyo3::exceptions::{PyFileNotFoundError, PyIndexError, PyOSError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;

/// Carries a Python exception, such as Ctrl-C's, around the Rust code that it stops.
#[derive(Default)]
struct Raised(OnceLock<PyErr>);

impl Raised {
    fn call<T>(&self, call: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T, Error> {
        Python::attach(call).map_err(|error| {
            self.0.get_or_init(|| error);
            Error::new(Kind::Interrupted, "interrupted")
        })
    }

    fn is_interrupted(&self) -> bool {
        self.call(|py| py.check_signals()).is_err()
    }

    fn or(self, Error { kind, message }: Error) -> PyErr {
        self.0.into_inner().unwrap_or_else(|| match kind {
            Kind::Missing => PyFileNotFoundError::new_err(message),
            Kind::System | Kind::Interrupted => PyOSError::new_err(message),
            Kind::Invalid => PyValueError::new_err(message),
        })
    }
}

#[derive(FromPyObject)]
pub struct Settings {
    root: PathBuf,
    revision: Option<String>,
    episodes: Option<Vec<i64>>,
    exclude: Vec<String>,
    batch_size: usize,
    windows: BTreeMap<String, Vec<f64>>,
    tolerance: f64,
    resize: Option<(usize, usize)>,
    memory: Option<usize>,
    threads: Option<usize>,
    is_pinned: bool,
}

#[pyclass(frozen, module = "oomless._native")]
pub struct Order(Arc<cache::Order>);

#[pymethods]
impl Order {
    fn __len__(&self) -> usize {
        self.0.samples().len()
    }
}

/// A batch's frames as NumPy takes them. The array keeps this alive, and so do its views.
#[pyclass(frozen, module = "oomless._native")]
struct Frames {
    lease: Lease,
    bytes: usize,
}

#[pymethods]
impl Frames {
    #[getter(__array_interface__)]
    fn interface<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("typestr", "|u1")?;
        interface.set_item("shape", (self.bytes,))?;
        interface.set_item("data", (self.lease.buffer().address(), false))?;
        Ok(interface)
    }
}

/// A key, a dtype or "json", a shape, and the bytes or the text.
type Field = (String, &'static str, Vec<usize>, Py<PyAny>);

#[pyclass(frozen, module = "oomless._native")]
pub struct Engine(Loader);

#[pymethods]
impl Engine {
    /// `depths` gives the depth of each code, from the JSON of a depth camera's `info`.
    #[new]
    fn new(py: Python<'_>, settings: Settings, depths: Py<PyAny>) -> PyResult<Self> {
        let Settings { root, revision, episodes, exclude, batch_size, windows, .. } = settings;
        let Settings { tolerance, resize, memory, threads, is_pinned, .. } = settings;
        let choice = Choice { root, revision, episodes, exclude };
        let resize = resize.map(|(height, width)| Size { height, width });
        let raised = Raised::default();
        let depths = &|info: &str| raised.call(|py| depths.call1(py, (info,))?.extract(py));
        let options =
            Options { batch_size, windows, tolerance, resize, memory, threads, is_pinned, depths };
        let opened = py.detach(|| Loader::open(&choice, &options, &|| raised.is_interrupted()));
        opened.map(Self).map_err(|error| raised.or(error))
    }

    #[getter]
    fn root(&self) -> PathBuf {
        self.0.dataset().root.clone()
    }

    #[getter]
    fn frames(&self) -> usize {
        self.0.dataset().rows()
    }

    #[getter]
    fn stretch(&self) -> usize {
        self.0.stretch()
    }

    /// The cameras that are not depth, in the dataset's order.
    #[getter]
    fn cameras(&self) -> Vec<String> {
        let cameras = self.0.dataset().cameras.iter().filter(|camera| camera.depth.is_none());
        cameras.map(|camera| camera.name.clone()).collect()
    }

    fn stats(&self) -> BTreeMap<&'static str, usize> {
        let budget = self.0.budget();
        BTreeMap::from([
            ("memory", budget.memory),
            ("least_memory", budget.least),
            ("cache_frames", budget.slots),
            ("cache_bytes", budget.slots * budget.slot_bytes),
            ("threads", self.0.threads()),
            ("decodes", self.0.decodes() as usize),
        ])
    }

    fn order(&self, py: Python<'_>, indices: PyReadonlyArray1<'_, i64>) -> PyResult<Order> {
        let indices = indices.as_slice()?;
        py.detach(|| self.0.order(indices)).map(|order| Order(order.into())).map_err(|index| {
            let frames = self.frames();
            PyIndexError::new_err(format!(
                "the sampler gave {index}, and there are {frames} frames"
            ))
        })
    }

    /// `pin` gives a pinned tensor of so many bytes, which comes back in place of the frames.
    fn batch(
        &self,
        py: Python<'_>,
        order: &Order,
        turn: usize,
        following: Option<&Order>,
        pin: Py<PyAny>,
    ) -> PyResult<Vec<Field>> {
        let horizon =
            Horizon { current: order.0.clone(), next: following.map(|next| next.0.clone()) };
        let position = Position { horizon, turn };
        let raised = Raised::default();
        let lend = |bytes| raised.call(|py| borrow(pin.bind(py).call1((bytes,))?));
        let batch = py.detach(|| self.0.batch(&position, &lend, &|| raised.is_interrupted()));
        let batch = batch.map_err(|error| raised.or(error))?;
        batch.into_iter().map(|(key, values)| field(py, key, values)).collect()
    }
}

fn borrow(tensor: Bound<'_, PyAny>) -> PyResult<Buffer> {
    let array = tensor.call_method0("numpy")?.cast_into::<PyArray1<u8>>()?;
    let start = NonNull::new(array.data()).filter(|_| array.is_contiguous());
    let start = start.ok_or_else(|| PyValueError::new_err("a lent buffer must be contiguous"))?;
    // SAFETY: the tensor owns these bytes. It is new, and Python sees it again only in a finished batch.
    Ok(unsafe { Buffer::lent(start, array.len(), Box::new(tensor.unbind())) })
}

fn field(py: Python<'_>, key: String, values: Values) -> PyResult<Field> {
    Ok(match values {
        Values::Json(text) => {
            (key, "json", Vec::new(), text.into_pyobject(py)?.into_any().unbind())
        }
        Values::Numbers { element, shape, bytes } => {
            let dtype = match element {
                Element::Float => "float32",
                Element::Integer => "int64",
                Element::Flag | Element::Text => "bool",
            };
            (key, dtype, shape, PyArray1::from_vec(py, bytes).into_any().unbind())
        }
        Values::Frames { is_float, shape, lease } => {
            let (dtype, width) =
                if is_float { ("float32", size_of::<f32>()) } else { ("uint8", 1) };
            let bytes = shape.iter().product::<usize>() * width;
            let frames = match lease.buffer().lender().and_then(|of| of.downcast_ref::<Py<PyAny>>())
            {
                Some(tensor) => tensor.clone_ref(py),
                None => Py::new(py, Frames { lease, bytes })?.into_any(),
            };
            (key, dtype, shape, frames)
        }
    })
}
