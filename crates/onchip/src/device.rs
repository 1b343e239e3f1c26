//! Finding and opening devices.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use onchip_plan::Target;

use crate::backend::{Backend, Measured, cpu, cuda, wgpu};
use crate::error::{Error, Result, ensure, error};
use crate::spec::serving::Transfer;
use crate::spec::{AttentionSpec, Ceilings, DeviceInfo, DeviceOptions, PowerMode, Report};
use crate::tensor::{DType, Location, View, ViewMut};

/// Which device to open. Reads and prints as `auto`, `cpu`, `cuda:N` and `wgpu:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceId {
    /// The first CUDA device if it can run kernels, then the best wgpu adapter that is not software, then the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The CUDA device with this number.
    Cuda(usize),
    /// The Metal, Vulkan or DirectX 12 adapter with this number. Real GPUs come first.
    Wgpu(usize),
}

impl DeviceId {
    /// The CPU and every GPU that a driver reports. [`Device::open`] tells why one cannot be used.
    pub fn detect() -> Vec<Self> {
        let cuda = (0..cuda::device_count()).map(Self::Cuda);
        [Self::Cpu]
            .into_iter()
            .chain(cuda)
            .chain((0..wgpu::device_count()).map(Self::Wgpu))
            .collect()
    }
}

impl From<Location> for DeviceId {
    fn from(location: Location) -> Self {
        match location {
            Location::Host => Self::Cpu,
            Location::Cuda(ordinal) => Self::Cuda(ordinal),
            Location::Wgpu(ordinal) => Self::Wgpu(ordinal),
        }
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.pad("auto"),
            Self::Cpu => f.pad("cpu"),
            Self::Cuda(ordinal) => f.pad(&format!("cuda:{ordinal}")),
            Self::Wgpu(ordinal) => f.pad(&format!("wgpu:{ordinal}")),
        }
    }
}

impl FromStr for DeviceId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let (kind, number) = lower.split_once(':').unwrap_or((&lower, "0"));
        match (kind, number.parse()) {
            ("auto", Ok(0)) => Ok(Self::Auto),
            ("cpu", Ok(0)) => Ok(Self::Cpu),
            ("cuda", Ok(ordinal)) => Ok(Self::Cuda(ordinal)),
            ("wgpu", Ok(ordinal)) => Ok(Self::Wgpu(ordinal)),
            _ => Err(error!(
                InvalidInput,
                "unknown device {text:?}; use auto, cpu, cuda, cuda:N, wgpu or wgpu:N"
            )),
        }
    }
}

/// A processor with one ordered queue of work. Cheap to clone, and safe to share between threads.
///
/// A GPU returns from a call before the work is done; reading a [`Buffer`](crate::Buffer) waits for it.
#[derive(Clone)]
pub struct Device {
    backend: Arc<dyn Backend>,
}

impl Device {
    /// Opens the best device that works here.
    pub fn auto() -> Result<Self> {
        Self::open(DeviceId::Auto, &DeviceOptions::new())
    }

    /// Opens the CPU, with all its cores.
    pub fn cpu() -> Result<Self> {
        Self::open(DeviceId::Cpu, &DeviceOptions::new())
    }

    /// Opens the CUDA device with this number.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Self::open(DeviceId::Cuda(ordinal), &DeviceOptions::new())
    }

    /// Opens the Metal, Vulkan or DirectX 12 adapter with this number.
    pub fn wgpu(ordinal: usize) -> Result<Self> {
        Self::open(DeviceId::Wgpu(ordinal), &DeviceOptions::new())
    }

    /// Opens a device with limits.
    pub fn open(id: DeviceId, options: &DeviceOptions) -> Result<Self> {
        ensure!(options.threads != Some(0), InvalidInput, "threads is 0; give at least 1");
        let backend: Arc<dyn Backend> = match id {
            DeviceId::Auto => {
                let usable = |&id: &DeviceId| Self::open(id, &DeviceOptions::new()).is_ok();
                let adapter = || wgpu::first_real_gpu().map(DeviceId::Wgpu).filter(usable);
                let gpu = Some(DeviceId::Cuda(0)).filter(usable).or_else(adapter);
                return Self::open(gpu.unwrap_or(DeviceId::Cpu), options);
            }
            DeviceId::Cpu => Arc::new(cpu::Cpu::open(options)?),
            DeviceId::Cuda(ordinal) => cuda::open(ordinal, options)?,
            DeviceId::Wgpu(ordinal) => wgpu::open(ordinal, options)?,
        };
        ensure!(
            options.power == PowerMode::default() || backend.location() == Location::Host,
            Unsupported,
            "a power mode sets a CPU's threads, and {} uses none; leave it out, or use the cpu device",
            backend.location()
        );
        ensure!(
            options.picks.is_empty() || matches!(backend.location(), Location::Cuda(_)),
            Unsupported,
            "only a CUDA device has kernels to pick from; leave the pick out for {}",
            backend.location()
        );
        Ok(Self { backend: if options.measure { Arc::new(Measured(backend)) } else { backend } })
    }

    /// The same CUDA device, with its work queued on a stream of the caller's (a `CUstream`).
    ///
    /// # Safety
    /// `stream` must belong to this device's primary context and outlive the result, its clones, their
    /// buffers and any recording that uses those. The caller orders it against any other stream that touches the same memory, the one that
    /// frees a [`Buffer`](crate::Buffer) included.
    #[allow(unsafe_code)]
    pub unsafe fn on_cuda_stream(&self, stream: *mut std::ffi::c_void) -> Result<Self> {
        let backend = self.backend.on_stream(stream);
        let backend =
            backend.ok_or_else(|| error!(InvalidInput, "{} has no CUDA streams", self.id()))?;
        Ok(Self { backend })
    }

    /// Which device this is; never [`DeviceId::Auto`].
    pub fn id(&self) -> DeviceId {
        self.location().into()
    }

    /// Where the tensors that it works on must live.
    pub fn location(&self) -> Location {
        self.backend.location()
    }

    /// What was detected about it.
    pub fn info(&self) -> &DeviceInfo {
        self.backend.info()
    }

    /// The chip as the planner sees it, or `None` for a CPU.
    pub fn target(&self) -> Option<Target> {
        self.backend.target()
    }

    /// Chooses the kernels of `spec` and compiles them if need be, so that the first call does not wait.
    pub fn warm(&self, spec: &AttentionSpec) -> Result<Report> {
        spec.check_on(self.location())?;
        self.backend.warm(spec)
    }

    /// Queues a copy to this device, from it or from the host, between row-major tensors of one type and shape.
    ///
    /// It does not wait for earlier work, unless a large copy from the host makes the driver do so.
    pub fn copy(&self, from: View<'_>, to: ViewMut<'_>) -> Result<()> {
        let (to, location) = (to.view(), self.location());
        let (dtype, shape) = (from.dtype(), from.shape());
        ensure!(
            dtype == to.dtype() && dtype != DType::Bool,
            WrongType,
            "cannot copy {dtype} to {}; give numbers of one type",
            to.dtype()
        );
        ensure!(
            shape == to.shape() && from.is_dense() && to.is_dense(),
            InvalidInput,
            "cannot copy shape {shape:?} to {:?}; give row-major tensors of one shape",
            to.shape()
        );
        let from_host = from.location() == Location::Host;
        ensure!(
            to.location() == location && (from_host || from.location() == location),
            InvalidInput,
            "{location} cannot copy from {} to {}; ask the device that is copied to",
            from.location(),
            to.location()
        );
        match shape.iter().product::<usize>() * dtype.size() {
            0 => Ok(()),
            bytes => self.backend.transfer(&Transfer {
                from: from.as_ptr(),
                from_host,
                to: to.as_ptr().cast_mut(),
                bytes,
            }),
        }
    }

    /// Waits until all queued work is done.
    pub fn synchronize(&self) -> Result<()> {
        self.backend.synchronize()
    }

    /// Measures how long the device takes over the calls that `work` makes, and waits for them.
    ///
    /// A GPU has its L2 cache flushed first, and is timed by its own clock.
    pub fn time(&self, mut work: impl FnMut() -> Result<()>) -> Result<Duration> {
        self.backend.time(&mut work)
    }

    /// Measures the arithmetic rate that kernels of `dtype` can reach, and the memory bandwidth.
    pub fn measure_ceilings(&self, dtype: DType) -> Result<Ceilings> {
        ensure!(dtype.is_float(), WrongType, "no kernel computes in {dtype}; use f32, f16 or bf16");
        self.backend.measure_ceilings(dtype)
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.backend
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({}, {})", self.id(), self.info().name)
    }
}
