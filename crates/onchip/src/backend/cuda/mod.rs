//! The CUDA back end. A spec goes through `choose` and `kernels` once; each call goes through `launch`.

mod cache;
pub(crate) mod choose;
pub(crate) mod compiler;
mod hopper;
mod kernels;
mod launch;
mod layer;
mod mma;
mod parameters;
pub(crate) mod pass;
pub(crate) mod program;
mod runtime;
pub(crate) mod support;
pub(crate) mod tuning;

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use onchip_plan::Target;

use self::compiler::Nvrtc;
use self::kernels::Kernels;
use self::launch::streaming::{self, Step};
use self::launch::{ProductCall, Queue};
use self::layer::packing;
use self::parameters::Shared;
pub(crate) use self::runtime::device_count;
use self::runtime::{Gpu, Graph, Stream};
use self::support::Support;
use super::{Backend, EnergyCounter, Memory, Replay};
use crate::error::{Result, ensure};
use crate::spec::call::{Action, Backward, Forward, Merge, Scratch};
use crate::spec::layer::{Elementwise, MatMul, Norm, QuantizedLinear, Rotate, Softmax};
use crate::spec::serving::{Append, Transfer};
use crate::spec::{
    AttentionSpec, Ceilings, DeviceInfo, DeviceOptions, KernelInfo, QuantizedMatrix, Report,
};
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

impl Cuda {
    /// Runs steps, and names `kernel` in the report.
    fn report(
        &self,
        kernel: Arc<KernelInfo>,
        scratch: Option<Scratch>,
        action: Action,
        steps: impl Fn(&mut Queue<'_>) -> Result<()>,
    ) -> Result<Report> {
        let scratch_bytes = launch::execute(&self.kernels, self.stream, scratch, action, steps)?;
        Ok(Report { kernel, scratch_bytes })
    }

    fn product(
        &self,
        call: &ProductCall,
        scratch: Option<Scratch>,
        action: Action,
    ) -> Result<Report> {
        let kernels = self.kernels.products(call.spec())?;
        let (sizes, multiprocessors) = (call.sizes(), self.stream.gpu.multiprocessors);
        let costs = kernels.iter().map(|entry| (entry.0.cost(sizes, multiprocessors), entry));
        let cheapest = costs.min_by(|a, b| a.0.total_cmp(&b.0));
        let (kernel, loadable) = cheapest.map_or(&kernels[0], |(_, entry)| entry);
        self.report(Arc::clone(&loadable.info), scratch, action, |queue| {
            call.launch(queue, kernel, loadable)
        })
    }

    fn stream_through(&self, step: &Step<impl Shared>, action: Action) -> Result<Report> {
        let (kernel, function) = self.kernels.streaming(step.kernel)?;
        let blocks = step.items.div_ceil(step.kernel.items_per_block());
        self.report(kernel, None, action, |queue| {
            queue.launch(function, [blocks, 1], &step.parameters)
        })
    }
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

    fn energy_counter(&self) -> Option<Box<dyn EnergyCounter>> {
        self.stream.gpu.energy_counter()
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

    fn can_record(&self) -> bool {
        true
    }

    fn is_recording(&self) -> Result<bool> {
        let _entered = self.stream.gpu.enter()?;
        self.stream.current().is_capturing()
    }

    fn record(&self, work: &mut dyn FnMut()) -> Result<Box<dyn Replay>> {
        Ok(Box::new(Graph::record(self.stream, work)?))
    }

    fn warm(&self, spec: &AttentionSpec) -> Result<Report> {
        let variant = self.kernels.variant(spec)?;
        variant.passes.iter().try_for_each(|pass| self.kernels.function(pass).map(drop))?;
        Support::beside(spec).try_for_each(|support| self.kernels.support(support).map(drop))?;
        Ok(Report { kernel: Arc::clone(&variant.info), scratch_bytes: 0 })
    }

    fn attention(&self, call: &Forward, action: Action) -> Result<Report> {
        let variant = self.kernels.variant(&call.inputs.spec)?;
        self.report(Arc::clone(&variant.info), call.scratch, action, |queue| {
            launch::forward(queue, &variant, call)
        })
    }

    fn attention_backward(&self, call: &Backward, action: Action) -> Result<Report> {
        let variant = self.kernels.variant(&call.inputs.spec)?;
        self.report(Arc::clone(&variant.info), call.scratch, action, |queue| {
            launch::backward(queue, &variant, call)
        })
    }

    fn append(&self, call: &Append, action: Action) -> Result<Report> {
        let (kernel, function) = self.kernels.alone(Support::Append)?;
        self.report(kernel, call.scratch, action, |queue| launch::append(queue, function, call))
    }

    fn transfer(&self, call: &Transfer) -> Result<()> {
        self.stream.current().transfer(call)
    }

    fn merge(&self, call: &Merge, action: Action) -> Result<Report> {
        let (kernel, function) = self.kernels.alone(Support::Merge)?;
        self.report(kernel, None, action, |queue| launch::merge(queue, function, call))
    }

    fn matmul(&self, call: &MatMul, action: Action) -> Result<Report> {
        self.product(&ProductCall::dense(call), call.scratch, action)
    }

    fn quantized_linear(&self, call: &QuantizedLinear, action: Action) -> Result<Report> {
        ensure!(
            !call.int8_activations,
            Unsupported,
            "CUDA multiplies quantised weights by the activations as they are; turn int8_activations off"
        );
        self.product(&ProductCall::quantized(call), call.scratch, action)
    }

    fn pack_weights(&self, matrix: &QuantizedMatrix) -> Result<Vec<u8>> {
        packing::pack(matrix, self.kernels.options.threads)
    }

    fn unpack_weights(&self, packed: &[u8], matrix: &mut QuantizedMatrix) -> Result<()> {
        packing::unpack(packed, matrix);
        Ok(())
    }

    fn norm(&self, call: &Norm, action: Action) -> Result<Report> {
        self.stream_through(&streaming::norm(call), action)
    }

    fn softmax(&self, call: &Softmax, action: Action) -> Result<Report> {
        self.stream_through(&streaming::softmax(call), action)
    }

    fn rotate(&self, call: &Rotate, action: Action) -> Result<Report> {
        self.stream_through(&streaming::rotate(call), action)
    }

    fn elementwise(&self, call: &Elementwise, action: Action) -> Result<Report> {
        self.stream_through(&streaming::elementwise(call), action)
    }
}
