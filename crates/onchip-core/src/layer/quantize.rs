//! Chooses the scale, zero point and codes of each group of weights.
//!
//! Each lane of a vector searches for one group, in a fixed order and with no fused operation, so every
//! instruction set gives the same codes.

use core::ops::Range;

use half::f16;

use super::piece::{self, PIECE, Piece, cut};
use crate::Tensor;
use crate::integers::largest_size;
use crate::math::ROUND;
use crate::simd::{MAX_LANES, Simd};

const LARGEST_GROUP: usize = 128;
/// The largest weight is brought to within a factor of two above this power of two. Dequantised weights then
/// fit f16, and groups a million times smaller still have a normal scale.
const LARGEST_EXPONENT: u32 = 13;

/// How many steps more than the codes have a group's range is tried in. More steps are finer, but clip.
const STRETCHES_4: [f32; 12] = [0.0, -0.2, -0.4, -0.6, -0.8, -1.0, 0.2, 0.4, 0.6, 0.8, 1.0, 1.3];
const STRETCHES_8: [f32; 4] = [0.0, -1.0, -2.0, -3.0];

/// The codes that a matrix may use.
#[derive(Clone, Copy, Debug)]
pub struct Quantizer {
    lowest: f32,
    highest: f32,
    group: usize,
    zero_points: bool,
    stretches: &'static [f32],
    multiplier: f32,
}

/// Where the results for some rows go, each row-major.
#[derive(Debug)]
pub struct QuantizedRows<'a> {
    /// Signed, one to a byte.
    pub codes: &'a mut [i8],
    /// One for each group. A row's last group may be short.
    pub scales: &'a mut [f16],
    /// One for each group, or none if the format has none.
    pub zero_points: &'a mut [i8],
}

impl Quantizer {
    /// Codes of 4 or 8 bits, in groups of 32, 64 or 128, for weights of sizes up to the finite `largest`.
    pub fn new(bits: usize, group: usize, zero_points: bool, largest: f32) -> Self {
        assert!(matches!(bits, 4 | 8) && matches!(group, 32 | 64 | 128));
        let lowest = -((1 << (bits - 1)) as f32);
        let stretches: &[f32] = if bits == 4 { &STRETCHES_4 } else { &STRETCHES_8 };
        let exponent = (largest.to_bits() >> 23).saturating_sub(LARGEST_EXPONENT).max(1);
        let multiplier = if largest == 0.0 { 1.0 } else { f32::from_bits(exponent << 23) };
        Self { lowest, highest: -lowest - 1.0, group, zero_points, stretches, multiplier }
    }

    /// The power of two that the weights are divided by first.
    pub fn multiplier(&self) -> f32 {
        self.multiplier
    }

    pub(super) fn run<S: Simd>(
        &self,
        s: S,
        weights: &Tensor<'_>,
        rows: Range<usize>,
        out: QuantizedRows<'_>,
    ) {
        let (depth, QuantizedRows { mut codes, scales, zero_points }) = (weights.shape()[2], out);
        let mut groups =
            rows.flat_map(|row| cut(0..depth, self.group).map(move |columns| (row, columns)));
        // Zeros are stored exactly, so padding a short group with them changes no error.
        let mut values = [[0.0; LARGEST_GROUP]; MAX_LANES];
        let mut side_by_side = [s.zero(); LARGEST_GROUP];
        let (mut lengths, mut found) = ([0; MAX_LANES], [[0.0; MAX_LANES]; 2]);
        s.enter(
            #[inline(always)]
            || {
                for (batch, scales) in scales.chunks_mut(S::LANES).enumerate() {
                    for (lane, (row, columns)) in groups.by_ref().take(S::LANES).enumerate() {
                        lengths[lane] = columns.len();
                        values[lane][columns.len()..self.group].fill(0.0);
                        piece::read(
                            s,
                            weights,
                            (row, 0),
                            columns.start,
                            &mut values[lane][..columns.len()],
                        );
                    }
                    let side_by_side = &mut side_by_side[..self.group];
                    for at in s.steps(self.group) {
                        let (from, to) =
                            (values.as_flattened()[at..].as_ptr(), side_by_side[at..].as_mut_ptr());
                        // SAFETY: a group is whole vectors, and a vector is `LANES` floats.
                        unsafe { s.transpose(from, LARGEST_GROUP, to.cast(), S::LANES) };
                    }
                    for value in side_by_side.iter_mut() {
                        *value = s.mul(*value, s.splat(1.0 / self.multiplier));
                    }
                    let best = self.search(s, side_by_side);
                    s.store(&mut found[0], 0, best.scale);
                    s.store(&mut found[1], 0, best.zero);
                    for (lane, scale) in scales.iter_mut().enumerate() {
                        let codes =
                            codes.split_off_mut(..lengths[lane]).expect("a code for each weight");
                        *scale =
                            self.encode(&values[lane], (found[0][lane], found[1][lane]), codes);
                        if self.zero_points {
                            zero_points[batch * S::LANES + lane] = found[1][lane] as i8;
                        }
                    }
                }
            },
        );
    }

    /// The scale and the zero point, of those tried, that leave the least squared error.
    #[inline(always)]
    fn search<S: Simd>(&self, s: S, values: &[S::Vector]) -> Candidate<S> {
        let (mut least, mut most) = (s.zero(), s.zero());
        for &value in values {
            (least, most) =
                (s.if_less(value, least, value, least), s.if_less(most, value, value, most));
        }
        // The weight farthest from 0 goes to the lowest code, which has no positive twin.
        let farthest = s.if_less(s.sub(s.zero(), least), most, most, least);
        let mut best = Candidate { gain: s.zero(), scale: s.zero(), zero: s.zero() };
        for stretch in self.stretches {
            let inverse = s.div(s.splat(self.lowest - stretch), farthest);
            best.keep_better(s, self.fit(s, values, inverse, s.zero()));
            if self.zero_points {
                let inverse =
                    s.div(s.splat(self.highest - self.lowest + stretch), s.sub(most, least));
                let centre = s.mul(s.mul(s.add(most, least), inverse), s.splat(0.5));
                let zero = self.steps(s, s.sub(s.splat(-0.5), centre), s.zero());
                best.keep_better(s, self.fit(s, values, inverse, zero));
            }
        }
        best
    }

    /// Rounds the values times `inverse`, and finds the best scale for those codes.
    #[inline(always)]
    fn fit<S: Simd>(
        &self,
        s: S,
        values: &[S::Vector],
        inverse: S::Vector,
        zero: S::Vector,
    ) -> Candidate<S> {
        let (mut along, mut length) = (s.zero(), s.zero());
        for &value in values {
            let steps = self.steps(s, s.mul(value, inverse), zero);
            along = s.add(along, s.mul(value, steps));
            length = s.add(length, s.mul(steps, steps));
        }
        let scale = s.div(along, length);
        Candidate { gain: s.mul(along, scale), scale, zero }
    }

    /// The nearest whole number of steps from the zero point that is still a code.
    #[inline(always)]
    fn steps<S: Simd>(&self, s: S, exact: S::Vector, zero: S::Vector) -> S::Vector {
        let (low, high) = (s.sub(s.splat(self.lowest), zero), s.sub(s.splat(self.highest), zero));
        let within = s.if_less(exact, high, exact, high);
        s.sub(s.add(s.if_less(low, within, within, low), s.splat(ROUND)), s.splat(ROUND))
    }

    /// Rounds the scale to f16, and the weights to the codes that are nearest with it.
    #[inline(always)]
    fn encode(
        &self,
        weights: &[f32; LARGEST_GROUP],
        (scale, zero): (f32, f32),
        codes: &mut [i8],
    ) -> f16 {
        let mut scale = f16::from_f32_const(scale);
        let step = scale.to_f32_const();
        let (shrink, inverse) = (1.0 / self.multiplier, if step == 0.0 { 0.0 } else { 1.0 / step });
        for (codes, weights) in codes.chunks_mut(32).zip(weights.as_chunks::<32>().0) {
            let mut block = [0; 32];
            for (code, weight) in block.iter_mut().zip(weights) {
                // The low bits of the rounded sum are the code.
                let exact = weight * shrink * inverse + zero;
                *code = (exact.max(self.lowest).min(self.highest) + ROUND).to_bits() as i8;
            }
            codes.copy_from_slice(&block[..codes.len()]);
        }
        // A weight close to the largest float must not come back as an infinity.
        let ceiling = f32::MAX * shrink;
        if ceiling < f16::MAX.to_f32_const() {
            let farthest =
                codes.iter().map(|&code| (f32::from(code) - zero).abs()).fold(0.0, f32::max);
            while scale.to_f32_const().abs() * farthest > ceiling {
                scale = f16::from_bits(scale.to_bits() - 1);
            }
        }
        scale
    }
}

/// A scale and a zero point for each lane's group.
struct Candidate<S: Simd> {
    /// What they take off the error of storing zeros. It may be NaN for a group of zeros.
    gain: S::Vector,
    scale: S::Vector,
    zero: S::Vector,
}

impl<S: Simd> Candidate<S> {
    #[inline(always)]
    fn keep_better(&mut self, s: S, other: Self) {
        // Rounding must not be what decides: weights that are already on a grid stay on it.
        let bar = s.mul(self.gain, s.splat(1.0 + 5e-7));
        self.scale = s.if_less(bar, other.gain, other.scale, self.scale);
        self.zero = s.if_less(bar, other.gain, other.zero, self.zero);
        self.gain = s.if_less(bar, other.gain, other.gain, self.gain);
    }
}

pub(super) fn largest<S: Simd>(s: S, weights: &Tensor<'_>, rows: Range<usize>) -> f32 {
    let (mut piece, mut largest) = (Piece::new(), 0);
    s.enter(
        #[inline(always)]
        || {
            for row in rows {
                for columns in cut(0..weights.shape()[2], PIECE) {
                    piece.load(s, weights, (row, 0), &columns);
                    largest = largest.max(largest_size(piece.elements()).to_bits());
                }
            }
        },
    );
    f32::from_bits(largest)
}

#[test]
fn every_instruction_set_gives_the_same_codes() {
    use crate::simd::tests::on_every_simd;

    type Results = (Vec<i8>, Vec<f16>, Vec<i8>);
    fn quantized<S: Simd>(s: S, quantizer: &Quantizer) -> Results {
        let weights: Vec<_> = (0..7 * 150).map(|index| (index as f32).powi(2).sin()).collect();
        let groups = 7 * 150_usize.div_ceil(quantizer.group);
        let mut results = (vec![0; weights.len()], vec![f16::NAN; groups], vec![0; groups]);
        let (codes, scales, zero_points) = &mut results;
        let weights = Tensor::new(&weights, [7, 1, 150]).unwrap();
        quantizer.run(s, &weights, 0..7, QuantizedRows { codes, scales, zero_points });
        results
    }
    fn test<S: Simd>(s: S, quantizer: &Quantizer) {
        assert_eq!(quantized(s, quantizer), quantized(crate::simd::Portable::<4, 2>, quantizer));
    }
    on_every_simd!(test, &Quantizer::new(4, 32, true, 1.0));
    on_every_simd!(test, &Quantizer::new(8, 128, false, 1.0));
}
