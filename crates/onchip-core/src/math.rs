//! Vector `exp` and `tanh`. Their error bounds are tested on every instruction set.

use core::f32::consts::LOG2_E;

use crate::simd::Simd;

/// From here down `exp` gives exactly 0. Such weights are under 2^-92 of the largest, and their products
/// would be subnormal, which many CPUs multiply a hundred times more slowly.
const EXP_FLOOR: f32 = -64.25;

/// `exp` moves this power of two from its exponent to its polynomial. The exponent's bits then reach 0 at
/// the floor, so the result does without a comparison.
const EXP_SHIFT: u32 = 34;

/// Adding this rounds a small number to an integer, ties to even, and leaves that in the lowest bits.
pub(crate) const ROUND: f32 = 1.5 * (1 << 23) as f32;

/// Adding this rounds to an integer, and leaves it in the lowest bits with the exponent's bias added.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32 + 127.0;

/// Minimax fits of `(2^r - 1) / r` over `-0.5..=0.5`, highest power first: for the relative error of
/// `2^r`, and for that of `2^r - 1`.
#[allow(clippy::approx_constant)]
const EXP: [f32; 5] = [0.001_326_459_1, 0.009_671_619, 0.055_507_35, 0.240_222_41, 0.693_147];
#[allow(clippy::approx_constant)]
const EXP_MINUS_ONE: [f32; 6] =
    [0.000_154_035_12, 0.001_339_085, 0.009_618_238, 0.055_503_573, 0.240_226_49, 0.693_147_2];

/// Splits `2^(x * factor - shift)` into a power of two and a remaining exponent in `-0.5..=0.5`.
#[inline(always)]
fn split<S: Simd>(s: S, x: S::Vector, factor: f32, shift: u32) -> (S::Vector, S::Vector) {
    let (factor, rounder) = (s.splat(factor), s.splat(ROUNDER - shift as f32));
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

/// `e^x` for `x` from -64 to 88, with a relative error under `(4 + 1.25 |x|) * 2^-24`. Exact at 0; keeps NaN.
#[inline(always)]
pub(crate) fn exp<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    exp_each(s, [x])[0]
}

/// [`exp`] of several vectors in step. One alone is a chain too long for a CPU to overlap with the next.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // Indices keep three arrays in step.
pub(crate) fn exp_each<S: Simd, const N: usize>(s: S, mut x: [S::Vector; N]) -> [S::Vector; N] {
    const GAIN: f32 = (1_u64 << EXP_SHIFT) as f32;
    let (mut parts, mut fractions) = ([(s.zero(), s.zero()); N], [s.splat(EXP[0] * GAIN); N]);
    for n in 0..N {
        parts[n] = split(s, s.max(s.splat(EXP_FLOOR), x[n]), LOG2_E, EXP_SHIFT);
    }
    for coefficient in [EXP[1], EXP[2], EXP[3], EXP[4], 1.0] {
        for n in 0..N {
            fractions[n] = s.mul_add(fractions[n], parts[n].1, s.splat(coefficient * GAIN));
        }
    }
    for n in 0..N {
        x[n] = s.mul(fractions[n], parts[n].0);
    }
    x
}

/// `tanh x` with a relative error under `6 * 2^-24`, near 0 too. Exactly 1 or -1 far out; keeps NaN.
#[inline(always)]
pub(crate) fn tanh<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    let (low, high) = (s.splat(-10.0), s.splat(10.0));
    let x = s.if_less(high, x, high, s.if_less(x, low, low, x));
    let (power, rest) = split(s, x, 2.0 * LOG2_E, 0);
    let fraction = s.mul(polynomial(s, rest, EXP_MINUS_ONE), rest);
    let exp_minus_one = s.mul_add(power, fraction, s.sub(power, s.splat(1.0)));
    s.div(exp_minus_one, s.add(exp_minus_one, s.splat(2.0)))
}

#[cfg(test)]
#[allow(unsafe_code)]
mod tests {
    use super::*;
    use crate::simd::MAX_LANES;
    use crate::simd::tests::on_every_simd;

    const UNIT: f64 = 1.0 / (1 << 24) as f64;

    fn at<S: Simd>(s: S, function: fn(S, S::Vector) -> S::Vector, x: f32) -> f32 {
        let mut lanes = [0.0; MAX_LANES];
        s.store(&mut lanes, 0, function(s, s.splat(x)));
        lanes[S::LANES - 1]
    }

    /// Some 20,000 floats in each power of two from 2^-8, and fewer below, with both signs.
    fn samples(largest: f32) -> impl Iterator<Item = f32> {
        let (tiny, small) = (1e-30_f32.to_bits(), (1.0_f32 / 256.0).to_bits());
        let bits = (tiny..small).step_by(100_003).chain((small..largest.to_bits()).step_by(419));
        bits.map(f32::from_bits).flat_map(|x| [x, -x])
    }

    #[test]
    fn exp_keeps_its_bound() {
        fn test<S: Simd>(s: S) {
            for x in samples(88.0).filter(|&x| x >= -64.0) {
                let error = (f64::from(at(s, exp, x)) / f64::from(x).exp() - 1.0).abs();
                assert!(error < (4.0 + 1.25 * f64::from(x.abs())) * UNIT, "{x}: {}", error / UNIT);
            }
            assert_eq!(at(s, exp, 0.0), 1.0);
            for x in [EXP_FLOOR, EXP_FLOOR.next_down(), -88.0, -1e6, f32::MIN, f32::NEG_INFINITY] {
                assert_eq!(at(s, exp, x).to_bits(), 0);
            }
            assert!(at(s, exp, f32::NAN).is_nan() && at(s, exp, f32::from_bits(!0)).is_nan());
        }
        on_every_simd!(test);
    }

    #[test]
    fn tanh_keeps_its_bound() {
        fn test<S: Simd>(s: S) {
            for x in samples(20.0) {
                let got = at(s, tanh, x);
                let error = (f64::from(got) / f64::from(x).tanh() - 1.0).abs();
                assert!(error < 6.0 * UNIT && got.abs() <= 1.0, "{x}: {}", error / UNIT);
            }
            assert_eq!(at(s, tanh, 0.0), 0.0);
            for x in [10.0, 60.0, f32::MAX, f32::INFINITY] {
                assert_eq!((at(s, tanh, x), at(s, tanh, -x)), (1.0, -1.0));
            }
            assert!(at(s, tanh, f32::NAN).is_nan());
        }
        on_every_simd!(test);
    }
}
