//! What `oomless.profile` asks for shapes, and hands its traces to.

use std::collections::HashMap;

use oomless_plan::profile::{Event, Gpu, Lengths, MadeFor, Outcome, Profiler, Trace};
use pyo3::prelude::*;

use crate::profile::{PyProfile, raise};

#[pyclass(name = "Profiler", module = "oomless._native")]
pub struct PyProfiler(Profiler);

#[pymethods]
impl PyProfiler {
    /// Each dimension is its name, smallest length, largest length and step. A GPU is its room for
    /// tensors, and whether it has expandable segments.
    #[new]
    fn new(dims: Vec<(String, u32, u32, u32)>, gpu: Option<(u64, bool)>) -> PyResult<Self> {
        let lengths = |(name, smallest, largest, step)| Lengths { name, smallest, largest, step };
        let gpu = gpu.map(|(room, expandable_segments)| Gpu { room, expandable_segments });
        Profiler::new(dims.into_iter().map(lengths).collect(), gpu).map(Self).map_err(raise)
    }

    /// The batch size and lengths to run now, and the same in words.
    fn shape(&self) -> Option<(u32, Vec<u32>, String)> {
        let shape = self.0.shape()?;
        let lengths = shape.lengths.into_iter().take_while(|&length| length > 0);
        Some((shape.batch, lengths.collect(), self.0.describe(shape)))
    }

    fn is_warm(&self) -> bool {
        self.0.is_warm()
    }

    fn progress(&self) -> (usize, usize) {
        self.0.progress()
    }

    fn allow_for(&mut self, sizes: Vec<u64>) {
        self.0.allow_for(sizes);
    }

    /// Each event is its label, call, address and size.
    fn ran(&mut self, py: Python<'_>, floor: u64, events: Vec<(u32, u32, u64, u64)>) {
        let event = |(label, call, address, size)| Event { label, call, address, size };
        let trace = Trace { floor, events: events.into_iter().map(event).collect() };
        py.detach(|| self.0.record(Outcome::Ran(trace)));
    }

    /// Returns whether profiling can go on.
    fn failed(&mut self, out_of_memory: bool) -> bool {
        self.0.record(if out_of_memory { Outcome::OutOfMemory } else { Outcome::Refused })
    }

    fn finish(
        &self,
        mut made_for: HashMap<String, String>,
        accumulates: bool,
    ) -> PyResult<(PyProfile, Vec<String>)> {
        let names = ["device", "device_name", "torch", "model", "optimizer", "precision"];
        let [device, device_name, torch, model, optimizer, precision] =
            names.map(|name| made_for.remove(name).unwrap_or_default());
        let made_for = MadeFor {
            device,
            device_name,
            torch,
            model,
            optimizer,
            precision,
            accumulates,
            ..MadeFor::default()
        };
        self.0.finish(made_for).map(|(profile, notes)| (PyProfile(profile), notes)).map_err(raise)
    }
}
