//! Chooses the scale, zero point and codes of a group of weights.
//!
//! This is plain f32 arithmetic in a fixed order, so every machine gives the same codes. Sums are kept in
//! several lanes, which lets the compiler use whatever vectors it has.

use half::{bf16, f16};

const LANES: usize = 8;
const LARGEST_GROUP: usize = 128;
/// Adding this, and taking it away again, rounds a small number to the nearest integer.
const ROUNDER: f32 = 12_582_912.0;
/// The largest weight is brought to within a factor of two above this power of two. Dequantised weights then
/// fit f16, and groups a million times smaller still have a normal scale.
const LARGEST_EXPONENT: u32 = 13;

/// How many steps more than the codes have a group's range is tried in. More steps are finer, but clip.
const STRETCHES_4: [f32; 12] = [0.0, -0.2, -0.4, -0.6, -0.8, -1.0, 0.2, 0.4, 0.6, 0.8, 1.0, 1.3];
const STRETCHES_8: [f32; 4] = [0.0, -1.0, -2.0, -3.0];

/// The bits of the largest size among `values`. NaN counts as larger than infinity.
pub fn largest_bits(values: &[f32]) -> u32 {
    values.iter().map(|value| value.abs().to_bits() as i32).fold(0, i32::max) as u32
}

/// Converts as many values as both slices have.
pub fn widen_bf16(values: &[bf16], floats: &mut [f32]) {
    for (float, value) in floats.iter_mut().zip(values) {
        *float = f32::from_bits(u32::from(value.to_bits()) << 16);
    }
}

/// The power of two to divide a matrix by, given the largest size of any weight in it.
pub fn multiplier(largest: f32) -> f32 {
    let exponent = (largest.to_bits() >> 23).saturating_sub(LARGEST_EXPONENT).max(1);
    if largest == 0.0 { 1.0 } else { f32::from_bits(exponent << 23) }
}

/// The codes that a matrix may use.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    lowest: f32,
    highest: f32,
    zero_point: bool,
    stretches: &'static [f32],
    inverse_multiplier: f32,
}

impl Grid {
    /// Signed codes of 4 or 8 bits, for weights that are first divided by the power of two `multiplier`.
    pub fn new(bits: usize, zero_point: bool, multiplier: f32) -> Self {
        let lowest = -((1 << (bits - 1)) as f32);
        let stretches: &[f32] = if bits == 4 { &STRETCHES_4 } else { &STRETCHES_8 };
        let inverse_multiplier = 1.0 / multiplier;
        Self { lowest, highest: -lowest - 1.0, zero_point, stretches, inverse_multiplier }
    }

    /// Fills `codes` for up to 128 finite `weights`, and gives their scale and zero point.
    pub fn quantize(&self, weights: &[f32], codes: &mut [i8]) -> (f16, i8) {
        let mut padded = [0.0; LARGEST_GROUP];
        for (value, weight) in padded.iter_mut().zip(weights) {
            *value = weight * self.inverse_multiplier;
        }
        // Zeros are stored exactly, so padding with them changes no error.
        let values = padded[..weights.len().next_multiple_of(LANES)].as_chunks().0;
        let (scale, zero) = self.search(values);
        let mut scale = f16::from_f32(scale);
        let inverse = if scale.to_f32() == 0.0 { 0.0 } else { 1.0 / scale.to_f32() };
        for (code, value) in codes.iter_mut().zip(padded) {
            // The low bits of the rounded sum are the code.
            *code = (self.steps(value * inverse, zero) + zero + ROUNDER).to_bits() as i8;
        }
        // A weight close to the largest float must not come back as an infinity.
        let ceiling = f32::MAX * self.inverse_multiplier;
        if ceiling < f16::MAX.to_f32_const() {
            let farthest =
                codes.iter().map(|&code| (f32::from(code) - zero).abs()).fold(0.0, larger);
            while scale.to_f32().abs() * farthest > ceiling {
                scale = f16::from_bits(scale.to_bits() - 1);
            }
        }
        (scale, zero as i8)
    }

    /// The scale and the zero point, of those tried, that leave the least squared error.
    fn search(&self, values: &[[f32; LANES]]) -> (f32, f32) {
        let (least, most) = extremes(values);
        if most - least < 1e-12 {
            return (0.0, 0.0);
        }
        // The weight farthest from 0 goes to the lowest code, which has no positive twin.
        let farthest = if most > -least { most } else { least };
        let mut best = (0.0, 0.0, 0.0);
        let mut consider = |inverse: f32, zero: f32| {
            let (along, length) = self.project(values, inverse, zero);
            // With these codes the best scale is `along / length`, which takes this much off the error.
            let gain = along * along / length;
            // Rounding must not be what decides: the first scale tried is exact where any is.
            if gain > best.0 * (1.0 + 5e-7) {
                best = (gain, along / length, zero);
            }
        };
        for stretch in self.stretches {
            consider((self.lowest - stretch) / farthest, 0.0);
            if self.zero_point {
                let inverse = (self.highest - self.lowest + stretch) / (most - least);
                let middle = (self.highest + self.lowest - (most + least) * inverse) / 2.0;
                consider(inverse, self.steps(middle, 0.0));
            }
        }
        (best.1, best.2)
    }

    /// The sums of `value * steps` and of `steps^2`.
    fn project(&self, values: &[[f32; LANES]], inverse: f32, zero: f32) -> (f32, f32) {
        let (mut along, mut length) = ([0.0; LANES], [0.0; LANES]);
        for values in values {
            for lane in 0..LANES {
                let steps = self.steps(values[lane] * inverse, zero);
                along[lane] += values[lane] * steps;
                length[lane] += steps * steps;
            }
        }
        (total(along), total(length))
    }

    /// The nearest whole number of steps from the zero point that is still a code.
    #[inline(always)]
    fn steps(&self, exact: f32, zero: f32) -> f32 {
        (larger(smaller(exact, self.highest - zero), self.lowest - zero) + ROUNDER) - ROUNDER
    }
}

/// The least and the most of the values and 0.
fn extremes(values: &[[f32; LANES]]) -> (f32, f32) {
    let (mut least, mut most) = ([0.0; LANES], [0.0; LANES]);
    for values in values {
        for lane in 0..LANES {
            least[lane] = smaller(values[lane], least[lane]);
            most[lane] = larger(values[lane], most[lane]);
        }
    }
    (least.into_iter().fold(0.0, smaller), most.into_iter().fold(0.0, larger))
}

#[inline(never)]
fn total(lanes: [f32; LANES]) -> f32 {
    let [a, b, c, d, e, f, g, h] = lanes;
    ((a + e) + (c + g)) + ((b + f) + (d + h))
}

// Unlike `f32::min` and `f32::max`, these are one instruction each.
#[inline(always)]
fn smaller(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

#[inline(always)]
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}
