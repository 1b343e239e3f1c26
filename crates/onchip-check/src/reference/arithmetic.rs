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

    /// Stores a value in a tensor of type `dtype`.
    fn store(self, value: Self::Real, dtype: DType) -> Self::Real;

    /// Stores a score.
    fn score(self, value: Self::Real) -> Self::Real;
}

/// f64 throughout.
#[derive(Clone, Copy)]
pub(crate) struct Exact;

impl Arithmetic for Exact {
    type Real = f64;

    fn store(self, value: f64, _: DType) -> f64 {
        value
    }

    fn score(self, value: f64) -> f64 {
        value
    }
}

/// Attention as a framework does it unfused: each step sums in f32 and rounds to the tensors' type.
#[derive(Clone, Copy)]
pub(crate) struct Plain {
    /// Scores keep f32's range, or large ones in f16 would leave no yardstick.
    pub score_bits: u32,
}

impl Plain {
    pub fn new(dtype: DType) -> Self {
        Self { score_bits: precision(dtype) }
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
}
