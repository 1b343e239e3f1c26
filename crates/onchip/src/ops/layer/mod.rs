//! The rest of a transformer layer: products, norms, softmax, RoPE and elementwise operations.

mod axes;
mod elementwise;
mod linear;
mod matmul;
mod norm;
mod product;
mod quantize;
mod rotate;
mod softmax;

pub use elementwise::Elementwise;
pub use linear::{Linear, Weights};
pub use matmul::MatMul;
pub use norm::{LayerNorm, NormResult, RmsNorm};
pub use rotate::Rotate;
pub use softmax::Softmax;
