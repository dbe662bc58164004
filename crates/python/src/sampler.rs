//! What `oomless.BudgetSampler` packs with.

use std::sync::Arc;

use numpy::{Element, PyReadonlyArray1};
use oomless_plan::pack::{
    self, Allocator, Budget, Epoch, OnOutlier, PackError, Packer, Settings, whole_length,
};
use oomless_plan::profile::Profile;
use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;

use crate::profile::PyProfile;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(live_bytes, module)?)?;
    module.add_function(wrap_pyfunction!(card_budget, module)?)?;
    module.add_class::<Lengths>()?;
    module.add_class::<PyPacker>()?;
    module.add_class::<PyEpoch>()
}

fn raise(error: PackError) -> PyErr {
    PyValueError::new_err(error.to_string())
}

/// What live tensors may take of `budget`, under these allocator settings.
#[pyfunction]
fn live_bytes(profile: &PyProfile, budget: u64, settings: &str, lengths: Option<&Lengths>) -> u64 {
    let budget = Budget::new(budget, Allocator::from_settings(settings));
    match lengths {
        Some(lengths) => budget.live_for(&profile.0, &lengths.columns),
        None => budget.live(&profile.0),
    }
}

/// What is left of a card's total beside the CUDA context.
#[pyfunction]
fn card_budget(total: u64) -> u64 {
    Budget::of_card(total, Allocator::Default).bytes
}

/// The seed, the number of ranks, the largest batch, and whether outliers go alone or are skipped.
#[derive(FromPyObject)]
struct PySettings(u64, usize, Option<u32>, bool);

impl From<PySettings> for Settings {
    fn from(PySettings(seed, ranks, max_batch, alone): PySettings) -> Self {
        let outliers = if alone { OnOutlier::Alone } else { OnOutlier::Skip };
        Self { seed, ranks, max_batch, outliers }
    }
}

/// Every example's lengths, in the order of the profile's dimensions.
#[pyclass(module = "oomless._native", frozen)]
struct Lengths {
    /// For its dimensions' names. The ranks may go on to agree on another.
    profile: Profile,
    columns: Arc<[Vec<u32>]>,
}

/// The position of a value that is no length, and how it prints.
type Refused = (usize, String);

fn from_array<T: Element + Copy + ToString>(
    array: PyReadonlyArray1<T>,
    number: impl Fn(T) -> f64,
) -> Result<Vec<u32>, Refused> {
    let array = array.as_array();
    let mut lengths = Vec::with_capacity(array.len());
    for &value in array {
        lengths
            .push(whole_length(number(value)).ok_or_else(|| (lengths.len(), value.to_string()))?);
    }
    Ok(lengths)
}

fn column(values: &Bound<'_, PyAny>) -> PyResult<Result<Vec<u32>, Refused>> {
    // NumPy need not be installed, and to look for an array would import it.
    if values.hasattr("__array_interface__")? {
        if let Ok(array) = values.extract::<PyReadonlyArray1<i64>>() {
            return Ok(from_array(array, |value| value as f64));
        }
        if let Ok(array) = values.extract::<PyReadonlyArray1<f64>>() {
            return Ok(from_array(array, |value| value));
        }
    }
    let mut lengths = Vec::new();
    for value in values.try_iter()? {
        let value = value?;
        match value.extract().ok().and_then(whole_length) {
            Some(length) => lengths.push(length),
            None => return Ok(Err((lengths.len(), format!("{:.60}", value.repr()?.to_string())))),
        }
    }
    Ok(Ok(lengths))
}

#[pymethods]
impl Lengths {
    /// An error names an example by `names`, or else by its index.
    #[new]
    #[pyo3(signature = (profile, columns, names=None))]
    fn new(
        profile: &PyProfile,
        columns: &Bound<'_, PyAny>,
        names: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let read = columns.try_iter()?.zip(profile.0.dims()).map(|(values, dim)| {
            column(&values?)?.or_else(|(at, value)| {
                let name = names.map(|names| names.get_item(at)?.repr()).transpose()?;
                Err(PyValueError::new_err(format!(
                    "the {:?} length of example {} is {value}: give a number, 0 or more",
                    dim.name,
                    name.map_or(at.to_string(), |name| name.to_string()),
                )))
            })
        });
        let columns = read.collect::<PyResult<Arc<[_]>>>()?;
        pack::check_columns(&profile.0, &columns).map_err(raise)?;
        Ok(Self { profile: profile.0.clone(), columns })
    }

    fn __getnewargs__(&self) -> (PyProfile, Vec<Vec<u32>>) {
        (PyProfile(self.profile.clone()), self.columns.to_vec())
    }

    fn __len__(&self) -> usize {
        self.columns[0].len()
    }

    fn fingerprint(&self) -> u64 {
        pack::fingerprint(&self.columns)
    }

    /// Their indices, and what is wrong with the first few.
    fn outliers(
        &self,
        profile: &PyProfile,
        live: u64,
        described: usize,
    ) -> (Vec<u32>, Vec<String>) {
        let found = pack::outliers(&profile.0, &self.columns, live);
        let words = found.iter().take(described).map(|o| o.describe(&profile.0, &self.columns));
        (found.iter().map(|outlier| outlier.index).collect(), words.collect())
    }

    /// A packer, and its epoch 0.
    fn pack(
        &self,
        py: Python,
        profile: &PyProfile,
        live: u64,
        settings: PySettings,
    ) -> PyResult<(PyPacker, PyEpoch)> {
        let (profile, columns) = (profile.0.clone(), self.columns.clone());
        let packed =
            py.detach(|| Packer::with_first_epoch(profile, columns, live, settings.into()));
        packed.map(|(packer, first)| (PyPacker(packer), PyEpoch(first))).map_err(raise)
    }

    /// Whole steps, and the examples that must join the next window.
    fn window(
        &self,
        py: Python,
        profile: &PyProfile,
        live: u64,
        settings: PySettings,
    ) -> PyResult<(PyEpoch, Vec<u32>)> {
        let (profile, columns) = (profile.0.clone(), self.columns.clone());
        let packed = py.detach(|| Packer::window(profile, columns, live, settings.into()));
        packed.map(|(steps, held)| (PyEpoch(steps), held)).map_err(raise)
    }
}

#[pyclass(name = "Packer", module = "oomless._native", frozen)]
struct PyPacker(Packer);

#[pymethods]
impl PyPacker {
    fn epoch(&self, py: Python, epoch: u64) -> PyEpoch {
        PyEpoch(py.detach(|| self.0.epoch(epoch)))
    }
}

#[pyclass(name = "Epoch", module = "oomless._native", frozen)]
struct PyEpoch(Epoch);

#[pymethods]
impl PyEpoch {
    fn __len__(&self) -> usize {
        self.0.steps()
    }

    fn batch(&self, step: usize, rank: usize) -> PyResult<&[u32]> {
        let batch = self.0.batch(step, rank).map(|batch| batch.indices);
        batch.ok_or_else(|| PyIndexError::new_err(format!("rank {rank} has no step {step}")))
    }
}
