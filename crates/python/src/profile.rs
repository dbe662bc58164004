//! `oomless.Profile`.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;

use oomless_plan::profile::{MadeFor, Profile, ProfileError};
use pyo3::exceptions::{PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use crate::size::parse_size;

/// A training step's peak memory, as a function of its batch size and padded lengths.
#[pyclass(name = "Profile", module = "oomless", frozen)]
pub struct PyProfile(pub Profile);

pub fn raise(error: ProfileError) -> PyErr {
    match &error {
        ProfileError::Read { source, .. } | ProfileError::Write { source, .. } => {
            io::Error::new(source.kind(), error.to_string()).into()
        }
        ProfileError::Untrusted(_) => PyRuntimeError::new_err(error.to_string()),
        _ => PyValueError::new_err(error.to_string()),
    }
}

/// A batch size or a length. A fraction, such as seconds times a rate, is rounded up.
fn count(name: &str, value: f64, most: u32) -> PyResult<u32> {
    if (0.0..=f64::from(most)).contains(&value) {
        return Ok(value.ceil() as u32);
    }
    Err(PyValueError::new_err(format!(
        "{name}={value} is outside the profile, which covers 0 to {most}"
    )))
}

impl PyProfile {
    fn lengths(&self, given: Option<&Bound<'_, PyDict>>) -> PyResult<Vec<u32>> {
        let given: HashMap<String, f64> =
            given.map(|given| given.extract()).transpose()?.unwrap_or_default();
        let dims = self.0.dims();
        if given.len() != dims.len() || !dims.iter().all(|dim| given.contains_key(&dim.name)) {
            let wanted: Vec<_> = dims.iter().map(|dim| format!("{}=", dim.name)).collect();
            return Err(PyTypeError::new_err(format!(
                "this profile takes the lengths {}",
                wanted.join(", ")
            )));
        }
        dims.iter().map(|dim| count(&dim.name, given[&dim.name], dim.largest)).collect()
    }
}

#[pymethods]
impl PyProfile {
    #[new]
    fn from_json(json: &str) -> PyResult<Self> {
        Profile::from_json(json).map(Self).map_err(raise)
    }

    fn __getnewargs__(&self) -> (String,) {
        (self.0.to_json(),)
    }

    /// Reads a profile that `save` wrote.
    #[staticmethod]
    fn load(path: PathBuf) -> PyResult<Self> {
        Profile::load(&path).map(Self).map_err(raise)
    }

    /// Writes the profile as JSON.
    fn save(&self, path: PathBuf) -> PyResult<()> {
        self.0.save(&path).map_err(raise)
    }

    /// Each dimension's largest length.
    #[getter]
    fn dims<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.0.dims().iter().map(|dim| (&dim.name, dim.largest)).into_py_dict(py)
    }

    /// What was profiled. With anything else, the profile is wrong.
    #[getter]
    fn made_for<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let MadeFor {
            device,
            device_name,
            torch,
            model,
            optimizer,
            precision,
            accumulates,
            expandable_segments,
        } = self.0.made_for();
        let facts = [
            ("device", device),
            ("device_name", device_name),
            ("torch", torch),
            ("model", model),
            ("optimizer", optimizer),
            ("precision", precision),
        ];
        let facts = facts.into_py_dict(py)?;
        facts.set_item("accumulates", accumulates)?;
        facts.set_item("expandable_segments", expandable_segments)?;
        Ok(facts)
    }

    fn __eq__(&self, other: &Self) -> bool {
        self.0 == other.0
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        Ok(format!("<Profile of {}, dims={}>", self.0.made_for().model, self.dims(py)?))
    }

    /// Bytes of live tensors at the peak of a step on a batch padded to these lengths. It errs high.
    #[pyo3(signature = (batch, **lengths))]
    fn peak(&self, batch: f64, lengths: Option<&Bound<'_, PyDict>>) -> PyResult<u64> {
        Ok(self.0.peak(count("batch", batch, u32::MAX)?, &self.lengths(lengths)?))
    }

    /// The largest batch whose `peak` is within the budget, or 0. Nothing is set aside for fragmentation.
    #[pyo3(signature = (budget, **lengths))]
    fn max_batch(
        &self,
        budget: &Bound<'_, PyAny>,
        lengths: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<u32> {
        Ok(self.0.max_batch(parse_size(budget)?, &self.lengths(lengths)?))
    }
}
