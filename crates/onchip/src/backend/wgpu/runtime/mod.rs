//! Everything that speaks to wgpu: adapters, memory, pipelines and the queue.

mod adapters;
mod gpu;
mod memory;
mod pipeline;
mod queue;
mod timing;

pub(crate) use adapters::{device_count, first_real_gpu};
pub(super) use gpu::Gpu;
pub(super) use memory::{Allocation, Span};
pub(super) use pipeline::Pipeline;
pub(super) use queue::{PARAMETER_BYTES, Queue};
