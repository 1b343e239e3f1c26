//! What can be asked of a device, and what it tells about itself.

use std::collections::BTreeMap;

use super::PowerMode;

/// Limits to open a device with. The default lets it use all that it has.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct DeviceOptions {
    pub(crate) threads: Option<usize>,
    pub(crate) family: Option<String>,
    pub(crate) shared_memory_limit: Option<usize>,
    pub(crate) memory_reuse: bool,
    pub(crate) power: PowerMode,
    pub(crate) measure: bool,
    /// The label of the kernel to use, by what it computes.
    pub(crate) picks: BTreeMap<String, String>,
}

impl Default for DeviceOptions {
    fn default() -> Self {
        Self {
            threads: None,
            family: None,
            shared_memory_limit: None,
            memory_reuse: true,
            power: PowerMode::Balanced,
            measure: false,
            picks: BTreeMap::new(),
        }
    }
}

impl DeviceOptions {
    /// No limits.
    pub fn new() -> Self {
        Self::default()
    }

    /// Caps the CPU threads that a call uses. A GPU uses only the calling thread, except to compile and to
    /// pack quantised weights.
    #[must_use]
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Which cores a CPU uses, and how its threads wait. A GPU refuses any but the default.
    #[must_use]
    pub fn power(self, power: PowerMode) -> Self {
        Self { power, ..self }
    }

    /// Times every call that gives a [`Report`](crate::Report), as [`Device::time`](crate::Device::time)
    /// does. Each then waits for the device, and none can be recorded.
    #[must_use]
    pub fn measure(self, measure: bool) -> Self {
        Self { measure, ..self }
    }

    /// Uses only this one of [`DeviceInfo::families`]. A call that it cannot serve is refused.
    #[must_use]
    pub fn family(self, family: &str) -> Self {
        Self { family: Some(family.into()), ..self }
    }

    /// Plans GPU kernels as if a block could have only this many bytes of shared memory.
    #[must_use]
    pub fn shared_memory_limit(self, bytes: usize) -> Self {
        Self { shared_memory_limit: Some(bytes), ..self }
    }

    /// Whether a GPU kernel's buffers may share memory when their lifetimes allow. On by default;
    /// turning it off rules the planner out as the cause of a fault.
    #[must_use]
    pub fn memory_reuse(self, memory_reuse: bool) -> Self {
        Self { memory_reuse, ..self }
    }

    /// Tries other tiles on a CUDA device: the attention kernel that `computes` these tensors is the one
    /// with this `label`, of those that `cuda::Kernel::choices` lists. A call that has no such choice is
    /// refused. The device adds nothing to the kernel cache; `cuda::remember` makes a pick last.
    #[must_use]
    pub fn pick(mut self, computes: &str, label: &str) -> Self {
        self.picks.insert(computes.into(), label.into());
        self
    }
}

/// What was detected about a device. What could not be read is `None`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The maker's name for it.
    pub name: String,
    /// Its architecture, such as `x86_64` or `sm_90`.
    pub architecture: String,
    /// The kernel families that it can run, best first, such as `avx2` and `portable`.
    pub families: Vec<&'static str>,
    /// The CPU threads, or GPU multiprocessors, that a call spreads over; 0 where that is not told.
    pub units: usize,
    /// The memory of its own that it has.
    pub memory_bytes: Option<usize>,
    /// Its data caches and on-chip memories, as names and bytes.
    pub caches: Vec<(&'static str, usize)>,
    /// The software that runs it, as names and versions.
    pub software: Vec<(&'static str, String)>,
}

/// The most that a device was measured to do.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Ceilings {
    /// Floating-point operations a second in a loop of nothing but multiply-adds.
    pub flops: f64,
    /// Bytes a second through main memory.
    pub bytes_per_second: f64,
}
