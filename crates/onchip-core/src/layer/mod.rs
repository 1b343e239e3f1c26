//! The rest of a transformer layer: matrix products, norms, softmax, RoPE and elementwise operations.
//!
//! The row-wise kernels number the rows of a `[tokens, heads, columns]` tensor token by token, and touch only
//! those that they are given. They take no scratch memory, but up to 20 KiB of stack.
#![allow(unsafe_code)]

mod elementwise;
mod norm;
mod piece;
mod product;
mod quantize;
mod rotate;
mod softmax;

use core::ops::Range;

pub use self::elementwise::{Elementwise, Function};
pub use self::norm::Norm;
pub use self::product::{Blocking, CodeLayout, Matrix, Method, PackedCodes, Product, RightFactor};
pub use self::quantize::{QuantizedRows, Quantizer};
pub use crate::integers::IntegerDots;
use crate::integers::with_dots;
use crate::kernels::dispatch;
use crate::{Family, Kernels, Rope, Tensor, TensorMut, simd};

#[doc(hidden)]
impl Kernels {
    /// Writes `rows` and `columns` of a product, given [`Blocking::scratch`] floats.
    ///
    /// Neither range may be longer than the blocking's. Over codes, `columns` starts at a whole panel.
    pub fn multiply(
        self,
        product: &Product<'_>,
        blocking: &Blocking,
        (rows, columns): (Range<usize>, Range<usize>),
        scratch: &mut [f32],
    ) {
        let part = product::Part::new(product, blocking, rows, columns);
        match blocking.method {
            Method::Packed { depth, rounded } => {
                dispatch!(self, |s| part.packed(s, depth, rounded, scratch))
            }
            Method::Streamed => dispatch!(self, |s| part.streamed(s, scratch)),
            Method::Integer(dots) => with_dots!(dots, |d| part.integer(d, scratch)),
        }
    }

    /// The largest size in `rows` of `[N, 1, K]` weights, or NaN if they hold one.
    pub fn largest(self, weights: &Tensor<'_>, rows: Range<usize>) -> f32 {
        dispatch!(self, |s| quantize::largest(s, weights, rows))
    }

    /// Quantises `rows` of finite `[N, 1, K]` weights.
    pub fn quantize(
        self,
        quantizer: &Quantizer,
        weights: &Tensor<'_>,
        rows: Range<usize>,
        out: QuantizedRows<'_>,
    ) {
        dispatch!(self, |s| quantizer.run(s, weights, rows, out));
    }

    /// Normalises `rows`.
    pub fn norm(self, norm: &Norm<'_>, rows: Range<usize>) {
        dispatch!(self, |s| norm.run(s, rows));
    }

    /// Writes the softmax of `rows`. One of nothing but -inf gives zeros.
    pub fn softmax(self, x: &Tensor<'_>, out: &TensorMut<'_>, rows: Range<usize>) {
        dispatch!(self, |s| softmax::run(s, x, out, rows));
    }

    /// Writes `columns` of `rows`.
    pub fn elementwise(self, call: &Elementwise<'_>, rows: Range<usize>, columns: Range<usize>) {
        dispatch!(self, |s| call.run(s, rows, columns));
    }

    /// Turns every head of some tokens, each given with its position, by at most 256 pairs.
    ///
    /// Each output receives its input, or is turned in place if it has none.
    pub fn rotate(
        self,
        rope: &Rope<'_>,
        tensors: &[(Option<Tensor<'_>>, TensorMut<'_>)],
        tokens: &mut dyn Iterator<Item = (usize, i64)>,
    ) {
        dispatch!(self, |s| rotate::run(s, rope, tensors, tokens));
    }
}
