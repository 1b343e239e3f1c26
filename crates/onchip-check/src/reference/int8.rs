//! What `Compute::Int8` makes of its inputs, and of the weights.
//!
//! A code depends on f32's last bit, so these follow the documented steps in f32.

use onchip::{DType, KvFormat};

use super::arithmetic::Real;
use super::format::{self, BLOCK};

/// Rounds to steps of 1/127 of the largest size, and returns the step.
fn round(values: &mut [f64]) -> f32 {
    let largest = largest(values.iter().map(|&x| x as f32));
    let (inverse, step) = (127.0 / largest, largest * (1.0 / 127.0));
    for x in values {
        let code = if inverse.is_finite() { (*x as f32 * inverse).round_ties_even() } else { 0.0 };
        *x = f64::from(code) * f64::from(step);
    }
    step
}

/// NaN if one is.
fn largest(values: impl Iterator<Item = f32>) -> f32 {
    values.map(f32::abs).max_by(f32::total_cmp).unwrap_or(0.0)
}

/// The basis in which a cache's format stores its heads, which is the one that they are rounded in.
#[derive(Clone, Copy)]
pub(super) struct Basis(pub DType);

impl Basis {
    pub fn is_rotated(self) -> bool {
        KvFormat::of(self.0).is_some_and(KvFormat::is_rotated)
    }

    /// A query in this basis, padded to `width`.
    pub fn query(self, query: &[f64], width: usize) -> Vec<f64> {
        let mut query = query.to_vec();
        query.resize(width, 0.0);
        format::rotate(&mut query, self.0);
        query
    }
}

/// A query that is twice as long: rounded in blocks, then as it is, to meet [`keys`].
pub(super) fn query(query: &[f64]) -> Vec<f64> {
    let mut both = query.repeat(2);
    both[..query.len()].chunks_mut(BLOCK).for_each(|block| _ = round(block));
    both
}

/// Makes the keys of one head twice as long: what is left of each, rounded in blocks, then what was taken
/// off. That is the mean of its block of tokens, if the key is smaller without it.
pub(super) fn keys(keys: &mut [Vec<f64>]) {
    for block in keys.chunks_mut(BLOCK) {
        let sum = |at: usize| block.iter().fold(0.0, |sum, key| sum + key[at] as f32);
        let mean: Vec<_> = (0..block[0].len()).map(|at| sum(at) / block.len() as f32).collect();
        for key in block {
            let centred: Vec<_> = key.iter().zip(&mean).map(|(&x, mean)| x as f32 - mean).collect();
            match largest(centred.iter().copied()) < largest(key.iter().map(|&x| x as f32)) {
                true => *key = centred.iter().chain(&mean).map(|&x| x.into()).collect(),
                false => key.resize(2 * mean.len(), 0.0),
            }
            key[..mean.len()].chunks_mut(BLOCK).for_each(|block| _ = round(block));
        }
    }
}

/// Rounds a value as a whole, and returns its step.
pub(super) fn value(value: &mut [f64]) -> f32 {
    round(value)
}

/// Rounds one query's weights: each times its value's step, to 1/255 of the largest in its block of keys.
pub(super) fn weights<T: Real>(weights: &mut [T], steps: &[f32]) {
    for (weights, steps) in weights.chunks_mut(BLOCK).zip(steps.chunks(BLOCK)) {
        let folded = |weight: T, step: f32| Into::<f64>::into(weight) * f64::from(step);
        let all = weights.iter().zip(steps).map(|(&weight, &step)| folded(weight, step));
        let unit = all.fold(0.0, f64::max) / 255.0;
        for (weight, &step) in weights.iter_mut().zip(steps) {
            if folded(*weight, step) > 0.0 {
                *weight = T::of((folded(*weight, step) / unit).round() * unit / f64::from(step));
            }
        }
    }
}
