//! The operations that work along the last axis.

use ndarray::NdFloat;
use onchip::{DType, Rope};

use super::Solved;
use crate::layer::Layer;
use crate::number::ulp;
use crate::reference::arithmetic::{Arithmetic, Real};
use crate::reference::rope::pair_of;
use crate::tensor::Tensor;

/// What a norm is taken of. The sum with a residual is rounded by definition.
pub(super) fn stream(layer: &Layer) -> Tensor {
    let x = layer.require("x");
    match layer.input("residual") {
        Some(residual) => {
            Tensor::from_fn(x.dtype, &x.shape, |at| x.values[at] + residual.values[at])
        }
        None => x.clone(),
    }
}

/// RMSNorm or, if `centred`, LayerNorm.
pub(super) fn normalise<A: Arithmetic>(
    layer: &Layer,
    eps: f32,
    centred: bool,
    arithmetic: A,
) -> Solved {
    let (x, weight) = (stream(layer), read::<A::Real>(&layer.require("weight").values));
    let bias = layer.input("bias").map(|bias| read::<A::Real>(&bias.values));
    let largest_weight = weight.iter().fold(0.0, |most, &x| f64::abs(x.into()).max(most));
    let (store, width) =
        (|value| arithmetic.store(value, x.dtype), A::Real::of(weight.len() as f64));
    let mut solved = Solved::default();
    for row in x.values.chunks(weight.len()).map(read::<A::Real>) {
        let mean = if centred { sum(row.iter().copied()) / width } else { Real::of(0.0) };
        let variance = sum(row.iter().map(|&x| (x - mean) * (x - mean))) / width;
        let spread = root(variance + Real::of(eps.into()));
        solved.values.extend(row.iter().zip(&weight).enumerate().map(|(at, (&x, &weight))| {
            let scaled = store(store((x - mean) / spread) * weight);
            bias.as_ref().map_or(scaled, |bias| store(scaled + bias[at])).into()
        }));
        // No mean in f32 is better than its last bits, though the plain one may happen to be.
        let slack = 2.0 * ulp(mean.into(), DType::F32) / spread.into() * largest_weight;
        solved.slack.push(if slack.is_finite() { slack } else { 0.0 });
    }
    solved
}

/// A row of nothing but -inf gives zeros.
pub(super) fn softmax<A: Arithmetic>(x: &Tensor, arithmetic: A) -> Vec<f64> {
    fn weights<T: Real>(row: &[f32]) -> Vec<T> {
        if row.iter().all(|&x| x == f32::NEG_INFINITY) {
            return vec![T::zero(); row.len()];
        }
        let largest = T::of(row.iter().copied().fold(f32::NEG_INFINITY, f32::max).into());
        let terms: Vec<_> = read::<T>(row).into_iter().map(|x| (x - largest).exp()).collect();
        let total = sum(terms.iter().copied());
        terms.into_iter().map(|term| term / total).collect()
    }
    let weights = x.values.chunks(x.axes()[3]).flat_map(weights::<A::Real>);
    weights.map(|weight| arithmetic.store(weight, x.dtype).into()).collect()
}

/// Angles are always formed in f64. Their sines and cosines are a table in x's type.
pub(super) fn rotate<A: Arithmetic>(
    x: &Tensor,
    positions: &Tensor,
    rope: &Rope,
    arithmetic: A,
) -> Vec<f64> {
    let ([_, tokens, heads, size], gain) = (x.axes(), f64::from(rope.gain()));
    let store = |value| arithmetic.store(value, x.dtype);
    let mut values = read::<A::Real>(&x.values);
    for (token, heads) in values.chunks_mut(heads * size).enumerate() {
        let position = f64::from(positions.at([0, 0, token / tokens, token % tokens]));
        for (pair, frequency) in rope.frequencies().iter().enumerate() {
            let ((sin, cos), (first, second)) =
                ((position * frequency).sin_cos(), pair_of(rope, pair));
            let [sin, cos] = [sin, cos].map(|value| store(Real::of(gain * value)));
            for head in heads.chunks_mut(size) {
                let (x, y) = (head[first], head[second]);
                head[first] = store(store(x * cos) - store(y * sin));
                head[second] = store(store(y * cos) + store(x * sin));
            }
        }
    }
    values.into_iter().map(Into::into).collect()
}

fn read<T: Real>(values: &[f32]) -> Vec<T> {
    values.iter().map(|&value| T::of(value.into())).collect()
}

fn sum<T: NdFloat>(terms: impl Iterator<Item = T>) -> T {
    terms.fold(T::zero(), |sum, term| sum + term)
}

fn root<T: NdFloat>(value: T) -> T {
    value.sqrt()
}
