//! Exact FlashAttention, fitted to the chip in hand and compiled at run time.
//!
//! Tensors are borrowed, strided [`View`]s; a [`Buffer`] owns memory on a [`Device`]. An operation
//! such as [`Attention`] is described once and runs on any device with the same meaning.
//!
//! ```no_run
//! use onchip::{Attention, Buffer, Device};
//!
//! let device = Device::auto()?;
//! let shape = [1, 128, 4, 64]; // batch, tokens, heads, head size
//! let data: Vec<f32> = (0..128 * 4 * 64).map(|i| (i as f32).sin()).collect();
//! let x = Buffer::from_slice(&device, &data, &shape)?;
//!
//! let result = Attention::new(x.view(), x.view(), x.view()).causal(true).run(&device)?;
//! let out = result.out.to_vec::<f32>()?;
//! assert!((out[1] - data[1]).abs() < 1e-6); // the first token sees only itself
//! # Ok::<(), onchip::Error>(())
//! ```

mod backend;
mod buffer;
pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod device;
mod energy;
mod error;
mod kv_cache;
mod ops;
mod positional;
mod recording;
mod spec;
mod tensor;
mod weights;

/// Compiled kernels on disk, for every kind of GPU. A missing or damaged one is compiled again.
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub mod kernel_cache {
    pub use crate::backend::disk::{Entry, clear, directory, entries};
}

pub use buffer::Buffer;
pub use device::{Device, DeviceId};
pub use energy::EnergyMeter;
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
#[cfg(feature = "kv-files")]
pub use kv_cache::{
    Codec, SaveOptions, SaveReport, SavedKv, SpillOptions, SpilledAttention, SpillingKvCache,
};
pub use kv_cache::{KvCache, KvCacheOptions, SequenceId};
pub use onchip_core::Align;
pub use onchip_plan::{Plan, Target};
pub use ops::append::KvAppend;
pub use ops::attention::{
    Attention, AttentionBackward, AttentionGradients, AttentionResult, GradientsMut, OutputsMut,
};
pub use ops::layer::{
    Elementwise, LayerNorm, Linear, MatMul, NormResult, RmsNorm, Rotate, Softmax, Weights,
};
pub use ops::merge::{Merge, MergeResult};
pub use recording::Recording;
pub use spec::{
    AttentionSpec, Ceilings, Compute, DeviceInfo, DeviceOptions, MemoryPlan, MemoryStrategy,
    Occupancy, PowerMode, Progress, QuantizedMatrix, RawKvFile, Report, Rope, RopeScaling,
    RopeValue, Tiles, WeightFormat, Yarn,
};
pub use tensor::{DType, Element, Kv, KvFormat, KvView, KvViewMut, Location, View, ViewMut};
pub use weights::QuantizedWeights;
