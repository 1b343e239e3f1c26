//! What a back end must provide. Only the device module names a concrete one.

pub(crate) mod cpu;
#[cfg_attr(not(feature = "cuda"), path = "no_cuda.rs")]
pub(crate) mod cuda;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub(crate) mod disk;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod lazy;
mod measured;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod type_codes;
#[cfg_attr(not(feature = "wgpu"), path = "no_wgpu.rs")]
pub(crate) mod wgpu;

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use onchip_plan::Target;

pub(crate) use self::measured::Measured;
use crate::error::{Error, Result, error};
use crate::spec::call::{Action, Backward, Forward, Merge, Operand, Step};
use crate::spec::serving::{Append, Transfer};
use crate::spec::{
    AttentionSpec, Ceilings, DeviceInfo, MemoryPlan, QuantizedMatrix, Report, WeightFormat, layer,
};
use crate::tensor::{DType, Location};

/// One device with one ordered queue.
pub(crate) trait Backend: Send + Sync {
    fn location(&self) -> Location;
    fn info(&self) -> &DeviceInfo;
    /// The chip as the planner sees it, if it has on-chip memory to plan.
    fn target(&self) -> Option<Target> {
        None
    }
    /// The same device on a foreign queue, if it has such things.
    fn on_stream(&self, _stream: *mut c_void) -> Option<Arc<dyn Backend>> {
        None
    }
    /// Starts to count the hardware's energy, if that can be read.
    fn energy_counter(&self) -> Option<Box<dyn EnergyCounter>> {
        None
    }

    /// Zeroed memory, aligned to at least 64 bytes.
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>>;
    fn synchronize(&self) -> Result<()>;
    /// How long the device takes over what `work` gives it.
    fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration>;
    fn measure_ceilings(&self, dtype: DType) -> Result<Ceilings>;
    fn can_record(&self) -> bool {
        false
    }
    /// Whether a call from this thread would now be kept for later, by `record` or by the queue's owner.
    fn is_recording(&self) -> Result<bool> {
        Ok(false)
    }
    /// Keeps the calls that `work` makes from this thread, instead of running them.
    fn record(&self, _work: &mut dyn FnMut()) -> Result<Box<dyn Replay>> {
        let location = self.location();
        Err(error!(
            Unsupported,
            "{location} cannot record calls; ask can_record, and just make them"
        ))
    }

    /// Gets the kernels of `spec` ready with no call in hand.
    fn warm(&self, spec: &AttentionSpec) -> Result<Report>;
    fn attention(&self, call: &Forward, action: Action) -> Result<Report>;
    fn attention_backward(&self, call: &Backward, action: Action) -> Result<Report>;
    /// Returns where the next step starts, unless the call is done.
    fn attention_step(&self, _call: &Forward, _step: Step) -> Result<Option<usize>> {
        Err(error!(
            Unsupported,
            "{} queues a call without waiting, so it has no steps; use run_into",
            self.location()
        ))
    }
    fn attention_memory(&self, _call: &Forward) -> Result<MemoryPlan> {
        Err(lacks(self.location(), "a memory budget"))
    }
    fn attention_backward_memory(&self, _call: &Backward) -> Result<MemoryPlan> {
        Err(lacks(self.location(), "a memory budget"))
    }
    fn merge(&self, call: &Merge, action: Action) -> Result<Report>;
    fn append(&self, call: &Append, action: Action) -> Result<Report>;
    fn transfer(&self, call: &Transfer) -> Result<()>;

    fn matmul(&self, call: &layer::MatMul, action: Action) -> Result<Report>;
    fn quantized_linear(&self, call: &layer::QuantizedLinear, action: Action) -> Result<Report>;
    /// Quantises floats `[1, 1, N, K]` that are in host memory. Only the CPU is asked.
    fn quantize(&self, _weights: &Operand, _format: WeightFormat) -> Result<QuantizedMatrix> {
        Err(lacks(self.location(), "quantising weights"))
    }
    /// The matrix's codes, scales and zero points, laid out for `quantized_linear`. The layout may depend on
    /// the location but not on the device's options: weights move freely between devices of one location.
    fn pack_weights(&self, matrix: &QuantizedMatrix) -> Result<Vec<u8>>;
    /// Undoes `pack_weights`, into a matrix of zeros that has the right shape and format.
    fn unpack_weights(&self, packed: &[u8], matrix: &mut QuantizedMatrix) -> Result<()>;
    fn norm(&self, call: &layer::Norm, action: Action) -> Result<Report>;
    fn softmax(&self, call: &layer::Softmax, action: Action) -> Result<Report>;
    fn rotate(&self, call: &layer::Rotate, action: Action) -> Result<Report>;
    fn elementwise(&self, call: &layer::Elementwise, action: Action) -> Result<Report>;
}

fn lacks(location: Location, what: &str) -> Error {
    error!(Unsupported, "{location} has no kernels for {what}; use another device")
}

pub(crate) trait EnergyCounter: Send + Sync {
    /// The joules since the start or the last reading, unless the counter has failed.
    fn read(&mut self) -> Option<f64>;
}

/// Calls that a back end has recorded.
pub(crate) trait Replay: Send + Sync {
    fn replay(&self) -> Result<()>;
}

/// Bytes that a back end owns. Ranges are checked by the caller.
pub(crate) trait Memory: Send + Sync {
    /// May be written through while the memory is borrowed mutably.
    fn address(&self) -> *mut u8;
    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()>;
    /// Waits for the work in the queue first.
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()>;
}
