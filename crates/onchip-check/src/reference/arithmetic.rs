//! The two ways in which the reference computes.

use ndarray::NdFloat;
use onchip::DType;

use crate::number::{precision, round, round_to_bits};

/// The type that sums are kept in.
pub(crate) trait Real: NdFloat + Into<f64> {
    fn of(value: f64) -> Self;
}

impl Real for f32 {
    fn of(value: f64) -> Self {
        value as Self
    }
}

impl Real for f64 {
    fn of(value: f64) -> Self {
        value
    }
}

/// What happens to a result between one step and the next.
pub(crate) trait Arithmetic: Copy + Sync {
    type Real: Real;
    /// Whether it rounds at all.
    const ROUNDS: bool = true;

    /// Stores a value in a tensor of type `dtype`.
    fn store(self, value: Self::Real, dtype: DType) -> Self::Real;

    /// Stores a score.
    fn score(self, value: Self::Real) -> Self::Real;

    /// Reads an input, given what rounding to its type took from it.
    fn input(self, rounded: f32, remainder: f32) -> Self::Real;

    /// Stores a term of the softmax, before it is divided by the sum, given the largest in its row.
    fn term(self, term: Self::Real, _largest: Self::Real) -> Self::Real {
        term
    }
}

/// f64 throughout.
#[derive(Clone, Copy)]
pub(crate) struct Exact;

impl Arithmetic for Exact {
    type Real = f64;
    const ROUNDS: bool = false;

    fn store(self, value: f64, _: DType) -> f64 {
        value
    }

    fn score(self, value: f64) -> f64 {
        value
    }

    fn input(self, rounded: f32, remainder: f32) -> f64 {
        f64::from(rounded) + f64::from(remainder)
    }
}

/// An operation as a framework does it unfused: each step sums in f32 and rounds to the tensors' type.
#[derive(Clone, Copy)]
pub(crate) struct Plain {
    /// Scores keep f32's range, or large ones in f16 would leave no yardstick.
    pub score_bits: u32,
    /// Weights are rounded to E4M3, scaled so that the largest in a row is 256.
    pub fp8_weights: bool,
}

impl Plain {
    pub fn new(dtype: DType) -> Self {
        Self { score_bits: precision(dtype), fp8_weights: false }
    }
}

impl Arithmetic for Plain {
    type Real = f32;

    fn store(self, value: f32, dtype: DType) -> f32 {
        round(value, dtype)
    }

    fn score(self, value: f32) -> f32 {
        round_to_bits(value, self.score_bits)
    }

    fn input(self, rounded: f32, _: f32) -> f32 {
        rounded
    }

    fn term(self, term: f32, largest: f32) -> f32 {
        match self.fp8_weights && largest > 0.0 {
            true => round(term / largest * 256.0, DType::F8E4M3) / 256.0 * largest,
            false => term,
        }
    }
}
