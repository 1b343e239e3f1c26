//! Joining attention over separate ranges of keys.

use ndarray::{Array2, NdFloat};
use onchip::DType;

use super::Output;
use super::arithmetic::{Arithmetic, Real};
use super::sums::Sums;
use crate::problem::lse_shape;
use crate::tensor::Tensor;

/// `out` and `lse` of all the parts, each an `[out, lse]`, together.
pub(crate) fn merge<T: Real, A: Arithmetic<Real = T>>(
    parts: &[[Tensor; 2]],
    arithmetic: A,
) -> Vec<Output> {
    let first = &parts[0][0];
    let [batch, queries, heads, width] = first.axes();
    let rows = batch * queries * heads;
    let (mut out, mut lse) = (Sums::zeros(rows, width), Sums::zeros(rows, 1));
    for row in 0..rows {
        let (token, head) = (row / heads, row % heads);
        let at = (token / queries * heads + head) * queries + token % queries;
        let seen: Vec<_> =
            parts.iter().filter(|[_, lse]| lse.values[at] != f32::NEG_INFINITY).collect();
        let lses: Vec<T> = seen.iter().map(|[_, lse]| T::of(lse.values[at].into())).collect();
        let (most, sum) = exp_sum(&lses);
        let weights =
            Array2::from_shape_fn((1, seen.len()), |(_, part)| (lses[part] - most).exp() / sum);
        let outs = Array2::from_shape_fn((seen.len(), width), |(part, column)| {
            T::of(seen[part][0].values[row * width + column].into())
        });
        out.add_product(row, [weights.view(); 2], outs.view());
        lse.add(at, most + sum.ln(), most.abs().max(T::one()));
    }
    vec![
        Output::new("out", (first.dtype, first.shape.clone()), out, arithmetic),
        Output::new("lse", (DType::F32, lse_shape(&first.shape)), lse, arithmetic),
    ]
}

/// The largest logit, and the sum of the exponentials with that taken off.
fn exp_sum<T: NdFloat>(logits: &[T]) -> (T, T) {
    let most = logits.iter().fold(T::neg_infinity(), |most, &logit| most.max(logit));
    (most, logits.iter().fold(T::zero(), |sum, &logit| sum + (logit - most).exp()))
}
