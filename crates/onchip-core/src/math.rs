//! Vector `exp` and `tanh`. Their error bounds are tested on every instruction set.

use core::f32::consts::LOG2_E;

use crate::simd::Simd;

/// Below this `exp` gives exactly 0. Such weights are under 2^-92 of the largest, and their products
/// would be subnormal, which many CPUs multiply a hundred times more slowly.
pub(crate) const EXP_CUTOFF: f32 = -64.0;

/// Adding this rounds to an integer, and leaves it in the lowest bits with the exponent's bias added.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32 + 127.0;

/// Minimax fits of `(2^r - 1) / r` over `-0.5..=0.5`, highest power first: for the relative error of
/// `2^r`, and for that of `2^r - 1`.
#[allow(clippy::approx_constant)]
const EXP: [f32; 5] = [0.001_326_459_1, 0.009_671_619, 0.055_507_35, 0.240_222_41, 0.693_147];
#[allow(clippy::approx_constant)]
const EXP_MINUS_ONE: [f32; 6] =
    [0.000_154_035_12, 0.001_339_085, 0.009_618_238, 0.055_503_573, 0.240_226_49, 0.693_147_2];

/// Splits `2^(x * factor)` into a power of two and a remaining exponent in `-0.5..=0.5`.
#[inline(always)]
fn split<S: Simd>(s: S, x: S::Vector, factor: f32) -> (S::Vector, S::Vector) {
    let (factor, rounder) = (s.splat(factor), s.splat(ROUNDER));
    let rounded = s.mul_add(x, factor, rounder);
    (s.shift_to_exponent(rounded), s.mul_add(x, factor, s.sub(rounder, rounded)))
}

#[inline(always)]
fn polynomial<S: Simd, const N: usize>(s: S, x: S::Vector, coefficients: [f32; N]) -> S::Vector {
    let mut sum = s.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = s.mul_add(sum, x, s.splat(coefficient));
    }
    sum
}

/// `e^x` for `x` up to 88, with a relative error under `(4 + |x|) * 2^-24`. Exact at 0; keeps NaN.
#[inline(always)]
pub(crate) fn exp<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    let (power, rest) = split(s, x, LOG2_E);
    let fraction = s.mul_add(polynomial(s, rest, EXP), rest, s.splat(1.0));
    s.if_less(x, s.splat(EXP_CUTOFF), s.zero(), s.mul(fraction, power))
}

/// `tanh x` with a relative error under `6 * 2^-24`, near 0 too. Exactly 1 or -1 far out; keeps NaN.
#[inline(always)]
pub(crate) fn tanh<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    let (low, high) = (s.splat(-10.0), s.splat(10.0));
    let x = s.if_less(high, x, high, s.if_less(x, low, low, x));
    let (power, rest) = split(s, x, 2.0 * LOG2_E);
    let fraction = s.mul(polynomial(s, rest, EXP_MINUS_ONE), rest);
    let exp_minus_one = s.mul_add(power, fraction, s.sub(power, s.splat(1.0)));
    s.div(exp_minus_one, s.add(exp_minus_one, s.splat(2.0)))
}
