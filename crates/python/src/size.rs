//! Sizes as Python users write them.

use oomless_diagnose::Bytes;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// The bytes in a string such as "2GiB", or in a number.
#[pyfunction]
pub fn parse_size(size: &Bound<'_, PyAny>) -> PyResult<u64> {
    if let Ok(text) = size.extract::<String>() {
        let parsed = text.parse::<Bytes>();
        return parsed
            .map(|bytes| bytes.0)
            .map_err(|error| PyValueError::new_err(error.to_string()));
    }
    match size.extract::<f64>() {
        Ok(number) if number.is_finite() && number >= 0.0 => Ok(number as u64),
        _ => Err(PyValueError::new_err(format!(
            "{} is not a size: give a number of bytes, or a string such as \"2GiB\"",
            size.repr()?
        ))),
    }
}

#[pyfunction]
pub fn format_size(bytes: u64) -> String {
    Bytes(bytes).to_string()
}
