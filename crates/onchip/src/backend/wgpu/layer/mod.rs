//! The rest of a transformer layer: products, norms, softmax, RoPE and elementwise functions.

pub(super) mod pointwise;
mod product;
pub(super) mod product_kernels;
pub(super) mod rows;
mod weights;

pub(super) use pointwise::{elementwise, rotate};
pub(super) use product::{matmul, quantized_linear};
pub(super) use rows::{norm, softmax};
pub(super) use weights::{pack, unpack};
