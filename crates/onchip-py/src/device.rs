//! Devices, and the limits that they are opened with.

use std::path::PathBuf;

use onchip::{DeviceId, DeviceOptions, Location};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use crate::error::Result;

/// The names of the CPU and of every GPU that a driver reports.
#[pyfunction]
pub fn detect(py: Python<'_>) -> Vec<String> {
    py.detach(DeviceId::detect).iter().map(DeviceId::to_string).collect()
}

/// Adds a folder of Python packages in which to look for NVIDIA's NVRTC wheel.
#[pyfunction]
pub fn add_search_root(root: PathBuf) {
    onchip::cuda::add_search_root(root);
}

/// The Python half's `Limits`: threads, family, shared memory, its reuse, power, memory budget and measuring.
pub type Limits = (Option<usize>, Option<String>, Option<usize>, bool, String, Option<usize>, bool);

pub fn options(limits: &Limits) -> Result<DeviceOptions> {
    let &(threads, ref family, shared_memory_limit, memory_reuse, ref power, _, measure) = limits;
    let mut options =
        DeviceOptions::new().memory_reuse(memory_reuse).power(power.parse()?).measure(measure);
    if let Some(threads) = threads {
        options = options.threads(threads);
    }
    if let Some(family) = family {
        options = options.family(family);
    }
    if let Some(bytes) = shared_memory_limit {
        options = options.shared_memory_limit(bytes);
    }
    Ok(options)
}

/// An open device, and the memory budget of its attention calls.
#[pyclass(frozen, module = "onchip._native")]
pub struct Device(pub onchip::Device, pub Option<usize>);

#[pymethods]
impl Device {
    #[new]
    fn open(py: Python<'_>, name: &str, limits: Limits) -> Result<Self> {
        let (id, options) = (name.parse()?, options(&limits)?);
        Ok(Self(py.detach(|| onchip::Device::open(id, &options))?, limits.5))
    }

    /// The CUDA device's number, -1 for the host, or -2 - N for `wgpu:N`.
    #[getter]
    fn location(&self) -> isize {
        match self.0.location() {
            Location::Cuda(ordinal) => ordinal as isize,
            Location::Wgpu(ordinal) => -2 - ordinal as isize,
            _ => -1,
        }
    }

    /// Waits for the work on onchip's own stream.
    fn synchronize(&self, py: Python<'_>) -> Result<()> {
        Ok(py.detach(|| self.0.synchronize())?)
    }

    /// What was detected, by the field names of Python's `DeviceInfo`.
    fn info<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (info, fields) = (self.0.info(), PyDict::new(py));
        fields.set_item("name", &info.name)?;
        fields.set_item("architecture", &info.architecture)?;
        fields.set_item("families", &info.families)?;
        fields.set_item("units", info.units)?;
        fields.set_item("memory_bytes", info.memory_bytes)?;
        fields.set_item("caches", info.caches.clone().into_py_dict(py)?)?;
        fields.set_item("software", info.software.clone().into_py_dict(py)?)?;
        Ok(fields)
    }
}
