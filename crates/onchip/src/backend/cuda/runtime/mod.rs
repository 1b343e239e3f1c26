//! The CUDA driver, behind calls that report errors.

mod counters;
mod driver;
mod energy;
mod gpu;
mod graph;
mod memory;
mod occupancy;
mod pins;
mod stream;
mod tensor_map;

pub(crate) use driver::device_count;
pub(super) use driver::version as driver_version;
pub(super) use gpu::{Function, Gpu};
pub(super) use graph::Graph;
pub(super) use stream::Stream;
pub(super) use tensor_map::{TiledTensor, encode as encode_tensor_map};
