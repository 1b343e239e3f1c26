//! Devices, and what they report.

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

/// Reads the fields of the Python half's `Limits`.
pub fn options(
    threads: Option<usize>,
    family: Option<&str>,
    shared_memory_limit: Option<usize>,
    memory_reuse: bool,
) -> DeviceOptions {
    let mut options = DeviceOptions::new().memory_reuse(memory_reuse);
    if let Some(threads) = threads {
        options = options.threads(threads);
    }
    if let Some(family) = family {
        options = options.family(family);
    }
    if let Some(bytes) = shared_memory_limit {
        options = options.shared_memory_limit(bytes);
    }
    options
}

/// An open device.
#[pyclass(frozen, module = "onchip._native")]
pub struct Device(pub onchip::Device);

#[pymethods]
impl Device {
    #[new]
    fn open(
        py: Python<'_>,
        name: &str,
        threads: Option<usize>,
        family: Option<&str>,
        shared_memory_limit: Option<usize>,
        memory_reuse: bool,
    ) -> Result<Self> {
        let options = options(threads, family, shared_memory_limit, memory_reuse);
        let id = name.parse()?;
        Ok(Self(py.detach(|| onchip::Device::open(id, &options))?))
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

/// Which kernel served a call, and the memory that it took.
#[pyclass(frozen, module = "onchip")]
pub struct Report(pub onchip::Report);

#[pymethods]
impl Report {
    /// The kernel's name, with its tiles. It is for people to read, and may change between releases.
    #[getter]
    fn kernel(&self) -> &str {
        self.0.kernel()
    }

    /// The kernel's family: one of `DeviceInfo.families`.
    #[getter]
    fn family(&self) -> &str {
        self.0.family()
    }

    /// Shared memory that one block uses, on devices that have it.
    #[getter]
    fn shared_bytes(&self) -> Option<usize> {
        self.0.shared_bytes()
    }

    /// Working memory that the call took beside its results.
    #[getter]
    fn scratch_bytes(&self) -> usize {
        self.0.scratch_bytes()
    }

    fn __repr__(&self) -> String {
        format!("<onchip.Report {}>", self.0.kernel())
    }
}
