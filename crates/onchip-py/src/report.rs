//! What calls and devices tell about how they ran.

use pyo3::prelude::*;

use crate::device::Device;

/// Which kernel served a call, what it took of the device and, if that was asked for, how long it ran.
#[pyclass(frozen, module = "onchip")]
pub struct Report(onchip::Report, Option<Box<onchip::MemoryPlan>>);

impl Report {
    pub fn new(report: onchip::Report, memory: Option<onchip::MemoryPlan>) -> Self {
        Self(report, memory.map(Box::new))
    }
}

impl From<onchip::Report> for Report {
    fn from(report: onchip::Report) -> Self {
        Self(report, None)
    }
}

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

    /// A block's shared memory, or the tiles that a CPU thread holds in its caches.
    #[getter]
    fn on_chip_bytes(&self) -> usize {
        self.0.on_chip_bytes()
    }

    /// Working memory that the call took beside its results.
    #[getter]
    fn scratch_bytes(&self) -> usize {
        self.0.scratch_bytes()
    }

    /// How much of the device the kernel can keep at work, once it has been loaded there.
    #[getter]
    fn occupancy(&self) -> Option<Occupancy> {
        self.0.occupancy().map(Occupancy)
    }

    /// How long the call ran, under `device_options(measure=True)`.
    #[getter]
    fn seconds(&self) -> Option<f64> {
        self.0.time().map(|time| time.as_secs_f64())
    }

    /// How attention was fitted into `device_options(memory_budget=...)`.
    #[getter]
    fn memory(&self) -> Option<MemoryPlan> {
        self.1.as_deref().cloned().map(MemoryPlan)
    }

    fn __repr__(&self) -> String {
        format!("<onchip.Report {}>", self.0.kernel())
    }
}

/// How much of a device a kernel can keep at work.
#[pyclass(frozen, module = "onchip")]
pub struct Occupancy(onchip::Occupancy);

#[pymethods]
impl Occupancy {
    /// The threads of one block or workgroup. On a CPU, those that the call is spread over.
    #[getter]
    fn threads(&self) -> usize {
        self.0.threads
    }

    /// On CUDA, how many blocks a multiprocessor holds at once.
    #[getter]
    fn blocks(&self) -> Option<usize> {
        self.0.blocks
    }

    /// The share of a multiprocessor's threads, or of a CPU device's. wgpu does not tell it.
    #[getter]
    fn fraction(&self) -> Option<f64> {
        self.0.fraction
    }

    fn __repr__(&self) -> String {
        format!("<onchip.Occupancy {}>", self.0)
    }
}

/// The tiles, threads and working memory of a CPU call. It prints as the choice and its reason.
#[pyclass(frozen, module = "onchip")]
pub struct MemoryPlan(onchip::MemoryPlan);

#[pymethods]
impl MemoryPlan {
    /// `full`, `fitted`, `smallest` or `streamed`.
    #[getter]
    fn strategy(&self) -> &'static str {
        self.0.strategy.name()
    }

    /// The working memory that it takes, beside its inputs and results.
    #[getter]
    fn nbytes(&self) -> usize {
        self.0.bytes
    }

    /// What it would take with no budget.
    #[getter]
    fn full_bytes(&self) -> usize {
        self.0.full_bytes
    }

    /// The smallest budget that would do.
    #[getter]
    fn least_bytes(&self) -> usize {
        self.0.least_bytes
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    fn __repr__(&self) -> String {
        format!("<onchip.MemoryPlan {}>", self.0)
    }
}

/// Reads the energy that a device's hardware uses, for all programs together.
#[pyclass(module = "onchip")]
pub struct EnergyMeter(onchip::EnergyMeter);

#[pymethods]
impl EnergyMeter {
    /// The joules since the start, or None if the counter has failed. It does not wait for queued work.
    fn joules(&mut self) -> Option<f64> {
        self.0.joules()
    }
}

/// Starts to count, unless the device has no counter that this process may read.
#[pyfunction]
pub fn energy_meter(py: Python<'_>, device: &Device) -> Option<EnergyMeter> {
    py.detach(|| onchip::EnergyMeter::start(&device.0)).map(EnergyMeter)
}
