//! What each operation means, written for clarity and shared with no kernel.

mod arithmetic;
mod cache;
mod dropout;
pub(crate) mod format;
mod head;
mod int8;
pub(crate) mod layer;
mod merge;
pub(crate) mod rope;
mod sums;
#[cfg(test)]
mod tests;

use onchip::DType;
use rayon::prelude::*;

pub(crate) use arithmetic::{Arithmetic, Exact, Plain};
pub(crate) use cache::dequantised;
pub(crate) use merge::merge;

use crate::problem::Problem;
use crate::tensor::Tensor;
use arithmetic::Real;
use head::Head;
use sums::Sums;

/// Heads that are solved side by side before their shares are added up.
const HEAD_BATCH: usize = 32;

/// One result of the reference.
pub(crate) struct Output {
    pub name: &'static str,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
    /// For each run of `values.len() / sizes.len()` values, the root of the summed squares of their terms.
    pub sizes: Vec<f64>,
    /// What an error that plain arithmetic does not make may add: to each run, to each value, or to none.
    pub slack: Vec<f64>,
}

impl Output {
    fn new<A: Arithmetic>(
        name: &'static str,
        (dtype, shape): (DType, Vec<usize>),
        sums: Sums<A::Real>,
        arithmetic: A,
    ) -> Self {
        let values = sums.values.iter().map(|&sum| arithmetic.store(sum, dtype).into()).collect();
        let sizes = sums.squares.iter().map(|squares| squares.sqrt()).collect();
        Self { name, dtype, shape, values, sizes, slack: Vec::new() }
    }
}

/// `out` and `lse`; with a `d_out`, also the gradient of q, k, v, and of any bias and sinks.
pub(crate) fn attention<A: Arithmetic>(problem: &Problem, arithmetic: A) -> Vec<Output> {
    let Problem { q, k, v, bias, sinks, .. } = problem;
    let backward = problem.d_out.is_some();
    let gradient =
        |count: usize, width| Sums::zeros(if backward { count / width } else { 0 }, width);
    let (heads, kv_heads, rows) = (problem.heads(), k.axes()[2], q.values.len() / q.axes()[3]);
    let (mut out, mut lse) = (Sums::zeros(rows, v.axes()[3]), Sums::zeros(rows, 1));
    let [mut d_q, mut d_k, mut d_v] = [q, k, v].map(|x| gradient(x.values.len(), x.axes()[3]));
    let [mut d_bias, mut d_sinks] =
        [bias, sinks].map(|x| gradient(x.as_ref().map_or(0, |x| x.values.len()), 1));
    // Tokens outside every sequence see no key.
    lse.values.fill(Real::of(f64::NEG_INFINITY));

    let sequences = problem.sequences();
    let all: Vec<_> = sequences
        .iter()
        .flat_map(|sequence| {
            (0..heads).map(move |head| Head { problem, sequence, head, arithmetic })
        })
        .collect();
    for batch in all.chunks(HEAD_BATCH) {
        let solved: Vec<_> = batch.par_iter().map(Head::solve).collect();
        for (part, shares) in batch.iter().zip(solved) {
            let Head { sequence, head, .. } = *part;
            let query_row = |query| (sequence.queries.start + query) * heads + head;
            let key_row = |key| (sequence.keys.start + key) * kv_heads + part.kv_head();
            let lse_row = |query| problem.lse_position(sequence.queries.start + query, head);
            (0..sequence.queries.len()).for_each(|i| lse.values[[lse_row(i), 0]] = Real::of(0.0));
            lse.scatter(&shares.lse, lse_row);
            out.scatter(&shares.out, query_row);
            d_q.scatter(&shares.d_q, query_row);
            d_k.scatter(&shares.d_k, key_row);
            d_v.scatter(&shares.d_v, key_row);
            d_sinks.scatter(&shares.d_sink, |_| head);
            let plane = bias.as_ref().map_or(0, |bias| bias.position([sequence.index, head, 0, 0]));
            d_bias.scatter(&shares.d_bias, |element| plane + element);
        }
    }

    let like =
        |tensor: Option<&Tensor>| tensor.filter(|_| backward).map(|x| (x.dtype, x.shape.clone()));
    [
        ("out", Some((q.dtype, problem.out_shape())), out),
        ("lse", Some((DType::F32, problem.lse_shape())), lse),
        ("d_q", like(Some(q)), d_q),
        ("d_k", like(Some(k)), d_k),
        ("d_v", like(Some(v)), d_v),
        ("d_bias", like(bias.as_ref()), d_bias),
        ("d_sinks", like(sinks.as_ref()), d_sinks),
    ]
    .into_iter()
    .filter_map(|(name, form, sums)| Some(Output::new(name, form?, sums, arithmetic)))
    .collect()
}
