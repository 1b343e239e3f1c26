//! The wgpu back end, for Metal, Vulkan and DirectX 12.
//!
//! Imports run down this list: `attention` and `layer` (kernels, and the steps of each call), `launch`, `kernels`,
//! `runtime` (all that speaks to wgpu), `shader`, `unroll`, `tier`.

mod attention;
mod ceilings;
mod kernels;
mod launch;
mod layer;
mod runtime;
mod shader;
#[cfg(test)]
mod tests;
mod tier;
mod transfer;
mod unroll;

use std::sync::Arc;
use std::time::Duration;

use onchip_plan::Target;

use self::kernels::Kernels;
use self::launch::{Steps, execute};
use self::runtime::{Gpu, Pipeline};
pub(crate) use self::runtime::{device_count, first_real_gpu};
use self::tier::Tier;
use self::transfer::DeviceMemory;
use super::{Backend, Memory};
use crate::error::Result;
use crate::spec::call::{Action, Backward, Forward, Merge, Scratch};
use crate::spec::layer::{Elementwise, MatMul, Norm, QuantizedLinear, Rotate, Softmax};
use crate::spec::serving::{Append, Transfer};
use crate::spec::{AttentionSpec, Ceilings, DeviceInfo, DeviceOptions, QuantizedMatrix, Report};
use crate::tensor::{DType, Location};

struct Wgpu {
    info: DeviceInfo,
    kernels: Arc<Kernels>,
}

pub(crate) fn open(ordinal: usize, options: &DeviceOptions) -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(Wgpu::new(Gpu::get(ordinal)?, options)?))
}

impl Wgpu {
    fn new(gpu: Arc<Gpu>, options: &DeviceOptions) -> Result<Self> {
        let (tier, adapter) = (Tier::choose(&gpu.offer, options)?, &gpu.info);
        let info = DeviceInfo {
            name: adapter.name.clone(),
            architecture: format!("{}, {:?}", adapter.backend, gpu.offer.class).to_lowercase(),
            families: options
                .family
                .as_ref()
                .map_or_else(|| gpu.offer.tiers(), |_| vec![tier.name]),
            units: 0,
            memory_bytes: None,
            caches: vec![("workgroup", tier.workgroup_bytes), ("binding", gpu.binding_bytes)],
            software: vec![
                ("driver", format!("{} {}", adapter.driver, adapter.driver_info).trim().into()),
                ("best tier", gpu.offer.reason()),
            ],
        };
        Ok(Self { info, kernels: Arc::new(Kernels::new(gpu, tier)) })
    }

    /// Runs steps that give the pipeline to name in the report.
    fn report(
        &self,
        scratch: Option<Scratch>,
        action: Action,
        steps: impl Fn(&mut Steps<'_, '_>) -> Result<Arc<Pipeline>>,
    ) -> Result<Report> {
        let (pipeline, scratch_bytes) = execute(&self.kernels, scratch, action, steps)?;
        Ok(pipeline.report(scratch_bytes))
    }
}

impl Backend for Wgpu {
    fn location(&self) -> Location {
        Location::Wgpu(self.kernels.gpu.ordinal)
    }

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn target(&self) -> Option<Target> {
        Some(self.kernels.tier.target())
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(DeviceMemory::new(&self.kernels, bytes)?))
    }

    fn synchronize(&self) -> Result<()> {
        self.kernels.gpu.queue()?.synchronize()
    }

    fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        self.kernels.gpu.time(work)
    }

    fn measure_ceilings(&self, dtype: DType) -> Result<Ceilings> {
        ceilings::measure(&self.kernels, dtype)
    }

    fn warm(&self, spec: &AttentionSpec) -> Result<Report> {
        Ok(attention::warm(&self.kernels, spec)?.report(0))
    }

    fn attention(&self, call: &Forward, action: Action) -> Result<Report> {
        self.report(call.scratch, action, |steps| attention::forward(steps, call))
    }

    fn attention_backward(&self, call: &Backward, action: Action) -> Result<Report> {
        self.report(call.scratch, action, |steps| attention::backward(steps, call))
    }

    fn merge(&self, call: &Merge, action: Action) -> Result<Report> {
        self.report(None, action, |steps| attention::merge(steps, call))
    }

    fn append(&self, call: &Append, action: Action) -> Result<Report> {
        self.report(call.scratch, action, |steps| attention::append(steps, call))
    }

    #[allow(unsafe_code)]
    fn transfer(&self, &Transfer { from, from_host, to, bytes }: &Transfer) -> Result<()> {
        if !from_host {
            return transfer::copy(&self.kernels, from.addr(), to.addr(), bytes);
        }
        // SAFETY: these are the bytes of a row-major view in host memory, which is alive during the call.
        transfer::upload(
            &self.kernels,
            unsafe { std::slice::from_raw_parts(from, bytes) },
            to.addr(),
        )
    }

    fn matmul(&self, call: &MatMul, action: Action) -> Result<Report> {
        self.report(call.scratch, action, |steps| layer::matmul(steps, call))
    }

    fn quantized_linear(&self, call: &QuantizedLinear, action: Action) -> Result<Report> {
        self.report(call.scratch, action, |steps| layer::quantized_linear(steps, call))
    }

    fn pack_weights(&self, matrix: &QuantizedMatrix) -> Result<Vec<u8>> {
        layer::pack(matrix)
    }

    fn unpack_weights(&self, packed: &[u8], matrix: &mut QuantizedMatrix) -> Result<()> {
        layer::unpack(packed, matrix);
        Ok(())
    }

    fn norm(&self, call: &Norm, action: Action) -> Result<Report> {
        self.report(None, action, |steps| layer::norm(steps, call))
    }

    fn softmax(&self, call: &Softmax, action: Action) -> Result<Report> {
        self.report(None, action, |steps| layer::softmax(steps, call))
    }

    fn rotate(&self, call: &Rotate, action: Action) -> Result<Report> {
        self.report(None, action, |steps| layer::rotate(steps, call))
    }

    fn elementwise(&self, call: &Elementwise, action: Action) -> Result<Report> {
        self.report(None, action, |steps| layer::elementwise(steps, call))
    }
}
