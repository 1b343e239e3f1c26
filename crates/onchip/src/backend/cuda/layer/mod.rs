//! The kernels of a transformer layer other than attention.

pub(crate) mod packing;
mod product;
mod product_shapes;
mod streaming;

pub(crate) use product::{Product, ProductKernel, Right};
pub(crate) use streaming::Streaming;

#[cfg(test)]
mod tests;
