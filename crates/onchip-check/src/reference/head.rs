//! Attention of one head of one sequence, straight from its definition.

use std::ops::Range;

use ndarray::{Array1, Array2, ArrayView2, s};

use super::arithmetic::{Arithmetic, Real};
use super::dropout::Pattern;
use super::int8;
use super::sums::Sums;
use crate::problem::{Problem, Sequence};
use crate::tensor::Tensor;

/// Queries whose scores are held at once, so that memory does not grow with the square of the length.
const QUERY_BLOCK: usize = 96;

/// One query head of one sequence.
#[derive(Clone, Copy)]
pub(super) struct Head<'p, A> {
    pub problem: &'p Problem,
    pub sequence: &'p Sequence,
    pub head: usize,
    pub arithmetic: A,
}

/// A head's share of each result. Gradients that were not asked for have no rows.
pub(super) struct Shares<T> {
    pub out: Sums<T>,
    pub lse: Sums<T>,
    pub d_q: Sums<T>,
    pub d_k: Sums<T>,
    pub d_v: Sums<T>,
    /// One row for each element of the last two axes of the bias.
    pub d_bias: Sums<T>,
    pub d_sink: Sums<T>,
}

/// The softmax of a block of queries.
struct Softmax<T> {
    queries: Range<usize>,
    weights: Array2<T>,
    /// What dropout multiplies each weight by.
    factors: Array2<T>,
    /// The weights after dropout.
    kept: Array2<T>,
    /// The derivative of each score by its `q.k`.
    slopes: Array2<T>,
    sink_weights: Array1<T>,
}

impl<T: Real, A: Arithmetic<Real = T>> Head<'_, A> {
    pub fn kv_head(&self) -> usize {
        self.head / (self.problem.heads() / self.problem.k.axes()[2])
    }

    pub fn solve(&self) -> Shares<T> {
        let Self { problem, sequence, head, .. } = *self;
        let [q_rest, k_rest, v_rest] = &problem.remainders;
        let q = self.matrix((&problem.q, q_rest), &sequence.queries, head);
        let [k, v] = [(&problem.k, &k_rest[..]), (&problem.v, v_rest)]
            .map(|x| self.matrix(x, &sequence.keys, self.kv_head()));
        let d_out = problem.d_out.as_ref().map(|x| self.matrix((x, &[]), &sequence.queries, head));
        let gradient = |rows, width| Sums::zeros(if d_out.is_some() { rows } else { 0 }, width);
        let bias_plane = problem.bias.as_ref().map_or(0, |bias| bias.axes()[2] * bias.axes()[3]);
        let mut shares = Shares {
            out: Sums::zeros(q.nrows(), v.ncols()),
            lse: Sums::zeros(q.nrows(), 1),
            d_q: gradient(q.nrows(), q.ncols()),
            d_k: gradient(k.nrows(), k.ncols()),
            d_v: gradient(v.nrows(), v.ncols()),
            d_bias: gradient(bias_plane, 1),
            d_sink: gradient(problem.sinks.iter().len(), 1),
        };
        for first in (0..q.nrows()).step_by(QUERY_BLOCK) {
            let queries = first..q.nrows().min(first + QUERY_BLOCK);
            let q = q.slice(s![queries.clone(), ..]);
            let softmax = self.softmax(queries.clone(), q.dot(&k.t()), &mut shares.lse);
            shares.out.add_product(first, [softmax.kept.view(); 2], v.view());
            if let Some(d_out) = &d_out {
                let inputs = [q, k.view(), v.view(), d_out.slice(s![queries, ..])];
                self.backward(&softmax, inputs, &mut shares);
            }
        }
        shares
    }

    fn store(&self, value: T) -> T {
        self.arithmetic.store(value, self.problem.q.dtype)
    }

    /// Turns one query's products `q.k` into its scores, with -inf for a hidden key.
    fn scores(&self, query: usize, products: &mut [T], slopes: &mut [T]) {
        let Self { problem, sequence, head, arithmetic } = *self;
        let options = &problem.options;
        let default_scale = || 1.0 / (problem.head_dim as f64).sqrt();
        let scale = T::of(options.scale.map_or_else(default_scale, f64::from));
        let softcap = options.softcap.map(|softcap| T::of(softcap.into()));
        let (queries, keys) = (sequence.queries.len(), sequence.keys.len());
        let diagonal = options.diagonal(query, queries, keys);
        let visible = options.visible_keys(query, queries, keys);
        let alibi = problem.alibi_slopes.as_ref().map(|x| x.at([0, 0, sequence.index, head]));
        let [bias, mask] = [&problem.bias, &problem.mask]
            .map(|tensor| tensor.as_ref().map(|tensor| tensor.row([sequence.index, head, query])));

        for (key, (score, slope)) in products.iter_mut().zip(slopes).enumerate() {
            let of_key = |row: &[f32]| row[if row.len() == 1 { 0 } else { key }];
            let (bias, ahead) = (bias.map_or(0.0, of_key), key as i64 - diagonal);
            if !visible.contains(&key) || mask.map(of_key) == Some(0.0) || bias == f32::NEG_INFINITY
            {
                *score = T::neg_infinity();
                continue;
            }
            (*score, *slope) = (arithmetic.score(*score * scale), scale);
            if let Some(softcap) = softcap {
                let tanh = (*score / softcap).tanh();
                *score = arithmetic.score(softcap * tanh);
                *slope *= T::one() - tanh * tanh;
            }
            let penalty = T::of(f64::from(alibi.unwrap_or(0.0)) * ahead.abs() as f64);
            *score = arithmetic.score(*score + T::of(bias.into()) - penalty);
        }
    }

    fn softmax(&self, queries: Range<usize>, products: Array2<T>, lse: &mut Sums<T>) -> Softmax<T> {
        let Self { problem, sequence, head, .. } = *self;
        let hidden = T::neg_infinity();
        let sink = problem.sinks.as_ref().map_or(hidden, |sinks| T::of(sinks.values[head].into()));
        let mut weights = products.as_standard_layout().into_owned();
        let mut slopes = Array2::zeros(weights.dim());
        let mut sink_weights = Array1::zeros(queries.len());
        for (row, query) in queries.clone().enumerate() {
            let [scores, slopes] = [&mut weights, &mut slopes]
                .map(|matrix| matrix.row_mut(row).into_slice().expect("rows are contiguous"));
            self.scores(query, scores, slopes);
            let most = scores.iter().fold(sink, |most, &score| most.max(score));
            let exp = |score: T| if score == hidden { T::zero() } else { (score - most).exp() };
            scores.iter_mut().for_each(|score| *score = exp(*score));
            let sum = scores.iter().fold(T::zero(), |sum, &term| sum + term) + exp(sink);
            let share = |term: T| if term == T::zero() { term } else { term / sum };
            let largest = scores.iter().fold(T::zero(), |largest, &term| largest.max(term));
            for term in scores {
                *term = self.store(share(self.arithmetic.term(*term, largest)));
            }
            sink_weights[row] = share(exp(sink));
            lse.add(query, most + sum.ln(), most.abs().max(T::one()));
        }
        let mut factors = Array2::ones(weights.dim());
        if let Some(dropout) = problem.options.dropout {
            let pattern = Pattern::new(dropout, sequence.index, head);
            for ((row, key), factor) in factors.indexed_iter_mut() {
                *factor = T::of(pattern.factor(queries.start + row, key));
            }
        }
        let mut kept = (&weights * &factors).mapv_into(|weight| self.store(weight));
        if A::ROUNDS && !problem.value_steps.is_empty() {
            let step = |key| problem.value_steps[key * problem.k.axes()[2] + self.kv_head()];
            let steps: Vec<_> = sequence.keys.clone().map(step).collect();
            for row in kept.rows_mut() {
                int8::weights(row.into_slice().expect("rows are contiguous"), &steps);
            }
        }
        Softmax { queries, weights, factors, kept, slopes, sink_weights }
    }

    fn backward(
        &self,
        softmax: &Softmax<T>,
        [q, k, v, d_out]: [ArrayView2<'_, T>; 4],
        shares: &mut Shares<T>,
    ) {
        let Self { problem, sequence, head, .. } = *self;
        let Softmax { queries, weights, factors, kept, slopes, sink_weights } = softmax;
        let mut d_weights = d_out.dot(&v.t()) * factors;
        d_weights.zip_mut_with(weights, |d_weight, weight| {
            *d_weight = if weight.is_zero() { T::zero() } else { self.store(*d_weight) };
        });
        let mut d_products = Array2::zeros(weights.dim());
        let mut sizes = Array2::zeros(weights.dim());
        for (row, query) in queries.clone().enumerate() {
            let position = problem.lse_position(sequence.queries.start + query, head);
            let d_lse = T::of(problem.d_lse.as_ref().map_or(0.0, |x| x.values[position].into()));
            let mean = weights.row(row).dot(&d_weights.row(row)) - d_lse;
            // A fused kernel gets this mean from `d_out . out`, so those are its terms.
            let terms = &d_out.row(row) * &shares.out.values.row(query);
            let mean_size = terms.dot(&terms).sqrt() + mean.abs() + d_lse.abs();
            for (key, &weight) in weights.row(row).iter().enumerate() {
                if weight == T::zero() {
                    continue;
                }
                let (d_weight, slope) = (d_weights[[row, key]], slopes[[row, key]]);
                let d_score = self.store(weight * (d_weight - mean));
                let size = weight * (d_weight.abs() + mean_size);
                d_products[[row, key]] = self.store(d_score * slope);
                sizes[[row, key]] = size * slope;
                if let Some(bias) = &problem.bias {
                    shares.d_bias.add(bias.position([0, 0, query, key]), d_score, size);
                }
            }
            if problem.sinks.is_some() {
                shares.d_sink.add(0, -sink_weights[row] * mean, sink_weights[row] * mean_size);
            }
        }
        shares.d_q.add_product(queries.start, [d_products.view(), sizes.view()], k);
        shares.d_k.add_product(0, [d_products.t(), sizes.t()], q);
        shares.d_v.add_product(0, [kept.t(); 2], d_out);
    }

    /// One head of some tokens, as `[tokens, head size]`.
    fn matrix(
        &self,
        (tensor, remainders): (&Tensor, &[f32]),
        tokens: &Range<usize>,
        head: usize,
    ) -> Array2<T> {
        let [.., heads, width] = tensor.axes();
        Array2::from_shape_fn((tokens.len(), width), |(token, column)| {
            let at = ((tokens.start + token) * heads + head) * width + column;
            self.arithmetic.input(tensor.values[at], remainders.get(at).copied().unwrap_or(0.0))
        })
    }
}
