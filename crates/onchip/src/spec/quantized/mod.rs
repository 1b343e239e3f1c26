//! Quantised weights as plain host data, the same for every device.

mod format;
mod ggml;
mod matrix;

pub use format::WeightFormat;
pub use matrix::QuantizedMatrix;
pub(crate) use matrix::zeroed_weights;
