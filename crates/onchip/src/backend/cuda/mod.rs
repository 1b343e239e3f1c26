//! The CUDA back end. A spec goes through `choose` and `kernels` once; each call goes through `launch`.

mod cache;
pub(crate) mod choose;
pub(crate) mod compiler;
mod hopper;
mod kernels;
mod launch;
mod lazy;
mod mma;
mod parameters;
pub(crate) mod pass;
pub(crate) mod program;
mod runtime;
pub(crate) mod support;

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use onchip_plan::Target;

use self::compiler::Nvrtc;
use self::kernels::Kernels;
pub(crate) use self::runtime::device_count;
use self::runtime::{Gpu, Stream};
use self::support::Support;
use super::{Backend, Memory};
use crate::error::Result;
use crate::spec::call::{Action, Backward, Forward, Merge};
use crate::spec::serving::{Append, Transfer};
use crate::spec::{AttentionSpec, Ceilings, DeviceInfo, DeviceOptions, Report};
use crate::tensor::{DType, Location};

struct Cuda {
    stream: Stream,
    info: Arc<DeviceInfo>,
    kernels: Arc<Kernels>,
}

pub(crate) fn open(ordinal: usize, options: &DeviceOptions) -> Result<Arc<dyn Backend>> {
    let gpu = Gpu::get(ordinal)?;
    let kernels = Kernels::new(gpu, options);
    let families = choose::families(&kernels.target, options)?;
    let (driver, nvrtc) = (runtime::driver_version()?, Nvrtc::get()?);
    let info = DeviceInfo {
        name: gpu.name.clone(),
        architecture: gpu.target.name().into(),
        families,
        units: gpu.multiprocessors,
        memory_bytes: Some(gpu.memory_bytes),
        caches: vec![("shared", kernels.target.bytes_per_block() as usize), ("L2", gpu.l2_bytes)],
        software: vec![
            ("driver", format!("CUDA {}.{}", driver.0, driver.1)),
            (
                "NVRTC",
                format!("{}.{} ({})", nvrtc.version.0, nvrtc.version.1, nvrtc.path.display()),
            ),
        ],
    };
    Ok(Arc::new(Cuda {
        stream: Stream::own(gpu),
        info: Arc::new(info),
        kernels: Arc::new(kernels),
    }))
}

impl Backend for Cuda {
    fn location(&self) -> Location {
        Location::Cuda(self.stream.gpu.ordinal)
    }

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn target(&self) -> Option<Target> {
        Some(self.kernels.target.clone())
    }

    fn on_stream(&self, stream: *mut c_void) -> Option<Arc<dyn Backend>> {
        let stream = Stream::foreign(self.stream.gpu, stream);
        Some(Arc::new(Self {
            stream,
            info: Arc::clone(&self.info),
            kernels: Arc::clone(&self.kernels),
        }))
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        let _entered = self.stream.gpu.enter()?;
        let mut memory = self.stream.allocate(bytes)?;
        memory.zero()?;
        Ok(Box::new(memory))
    }

    fn synchronize(&self) -> Result<()> {
        let _entered = self.stream.gpu.enter()?;
        self.stream.synchronize()
    }

    fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        launch::time(self.stream, work)
    }

    fn measure_ceilings(&self, dtype: DType) -> Result<Ceilings> {
        launch::measure_ceilings(&self.kernels, self.stream, dtype)
    }

    fn warm(&self, spec: &AttentionSpec) -> Result<Report> {
        let variant = self.kernels.variant(spec)?;
        variant.passes.iter().try_for_each(|pass| self.kernels.function(pass).map(drop))?;
        Support::beside(spec).try_for_each(|support| self.kernels.support(support).map(drop))?;
        Ok(Report { kernel: Arc::clone(&variant.info), scratch_bytes: 0 })
    }

    fn attention(&self, call: &Forward, action: Action) -> Result<Report> {
        let variant = self.kernels.variant(&call.inputs.spec)?;
        let scratch_bytes =
            launch::execute(&self.kernels, self.stream, call.scratch, action, |queue| {
                launch::forward(queue, &variant, call)
            })?;
        Ok(Report { kernel: Arc::clone(&variant.info), scratch_bytes })
    }

    fn attention_backward(&self, call: &Backward, action: Action) -> Result<Report> {
        let variant = self.kernels.variant(&call.inputs.spec)?;
        let scratch_bytes =
            launch::execute(&self.kernels, self.stream, call.scratch, action, |queue| {
                launch::backward(queue, &variant, call)
            })?;
        Ok(Report { kernel: Arc::clone(&variant.info), scratch_bytes })
    }

    fn append(&self, call: &Append, action: Action) -> Result<usize> {
        launch::execute(&self.kernels, self.stream, call.scratch, action, |queue| {
            launch::append(queue, call)
        })
    }

    fn transfer(&self, call: &Transfer) -> Result<()> {
        self.stream.transfer(call)
    }

    fn merge(&self, call: &Merge) -> Result<()> {
        launch::execute(&self.kernels, self.stream, None, Action::Run, |queue| {
            launch::merge(queue, call)
        })
        .map(drop)
    }
}
