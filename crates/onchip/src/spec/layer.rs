//! Checked calls for the rest of a transformer layer. All that `call` says of its types holds here too.
//!
//! Every operand is on the device. Floats are f32, f16 or bf16; sums and intermediate values are f32, and a
//! result is rounded once. Every element of an output is to be written, and an output overlaps nothing else
//! unless its call says so. Sizes that are not bounded here may need 64 bits.
//!
//! Where a call says that no size is 0, that holds when it is to be run; an empty one may still be prepared.
//! Preparing a call also prepares those that differ from it only in `Norm::sum`, in `Rotate::second` or in
//! working in place, so none of these may need a kernel of its own.

use super::call::{Operand, Scratch};
use super::{Rope, Tiles, WeightFormat};

/// `out = a b + bias`, for each index of the first two axes.
///
/// Any size may be 0, and none is above 2^29. With `K = 0` the result is the bias, or zeros.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MatMul {
    /// Floats `[outer or 1, inner or 1, M, K]`.
    pub a: Operand,
    /// `[outer or 1, inner or 1, K, N]`, in the type of `a`, or in any float type if that is f32.
    pub b: Operand,
    /// `[1, 1, 1, N]`, in any float type.
    pub bias: Option<Operand>,
    /// `[outer, inner, M, N]`, in the type of `a` or f32.
    pub out: Operand,
    /// What is set is from 1 to 2^16, and is to be honoured or refused.
    pub tiles: Tiles,
    pub scratch: Option<Scratch>,
}

/// What this back end's `pack_weights` gave, in its own memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PackedWeights {
    /// u8 `[1, 1, 1, bytes]`: a whole allocation.
    pub bytes: Operand,
    pub format: WeightFormat,
    /// `[N, K]`.
    pub shape: [usize; 2],
    /// A power of two, and a normal number.
    pub multiplier: f32,
}

/// `out[.., n] = multiplier * sum over k of x[.., k] * scale * (code - zero) + bias[n]`.
///
/// Sizes are as in [`MatMul`]. Rows have been joined as far as their strides allow, so `outer` and `inner` are
/// nearly always 1.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QuantizedLinear {
    /// Floats `[outer, inner, M, K]`.
    pub x: Operand,
    pub weights: PackedWeights,
    /// `[1, 1, 1, N]`, in any float type.
    pub bias: Option<Operand>,
    /// `[outer, inner, M, N]`, in the type of `x` or f32.
    pub out: Operand,
    /// Each 32 elements along a row of `x` are first rounded to the nearest multiples of their largest size
    /// over 127. To be honoured or refused.
    pub int8_activations: bool,
    pub tiles: Tiles,
    pub scratch: Option<Scratch>,
}

/// What a norm divides by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum NormKind {
    /// `x / sqrt(mean(x^2) + eps) * weight`.
    Rms,
    /// `(x - mean) / sqrt(mean((x - mean)^2) + eps) * weight + bias`.
    Layer,
}

/// A norm along the last axis, which is at most 2^29 long. No size is 0.
///
/// The first three axes count rows. They have been joined as far as the strides allow, into the third first.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Norm {
    pub kind: NormKind,
    pub x: Operand,
    /// Has the type and shape of `x`. The norm is then of `x + residual`, rounded to that type.
    pub residual: Option<Operand>,
    /// Receives that rounded sum. Only present with `residual`, whose very elements it may be.
    pub sum: Option<Operand>,
    /// `[1, 1, 1, columns]`, in any float type.
    pub weight: Operand,
    /// As `weight`, in a type of its own. Only present for [`NormKind::Layer`].
    pub bias: Option<Operand>,
    /// Finite, and not below 0.
    pub eps: f32,
    /// Has the type and shape of `x`.
    pub out: Operand,
}

/// A softmax along the last axis, with axes as in [`Norm`].
///
/// A row of nothing but -inf gives zeros. One that holds NaN or +inf gives NaN throughout.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Softmax {
    pub x: Operand,
    /// Has the type and shape of `x`.
    pub out: Operand,
}

/// Floats `[batch, tokens, heads, size]`, and where they go once turned.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Turned {
    pub x: Operand,
    /// Has the type and shape of `x`, whose very elements it may be. If not, it also gets the elements that
    /// do not turn.
    pub out: Operand,
}

/// Turns every head by its token's position. No size is 0 or above 2^29.
#[derive(Clone, Debug)]
pub(crate) struct Rotate {
    /// Turns no more elements than a head has.
    pub rope: Rope,
    /// i32 or i64 `[1, 1, batch or 1, tokens]`. Any value, negative too.
    pub positions: Operand,
    pub first: Turned,
    /// Differs from `first` in nothing but its memory and its number of heads.
    pub second: Option<Turned>,
}

/// What is done to each element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Function {
    /// `a / (1 + exp(-a))`.
    Silu,
    /// `silu(a) * b`.
    SwiGlu,
    /// `a + b`.
    Add,
    /// `a * b`.
    Mul,
}

/// Floats of one type and one shape; an input that broadcasts has stride 0. No size is 0.
///
/// All four axes have been joined as far as the strides allow, into the last first.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Elementwise {
    pub function: Function,
    pub a: Operand,
    /// Absent for [`Function::Silu`] alone.
    pub b: Option<Operand>,
    pub out: Operand,
}
