//! Turns a call over a cache into plain attention that means the same.

use std::ops::Range;

use onchip::{Align, DType};

use super::{format, rope};
use crate::problem::Problem;
use crate::serving::Serving;
use crate::tensor::Tensor;

/// A packed problem in the output's type: keys and values gathered and decoded, queries turned, all scaled.
pub(crate) fn dequantised(problem: &Problem, serving: &Serving) -> Problem {
    let ([.., heads, head_dim], kv_heads) = (problem.q.axes(), problem.k.axes()[2]);
    let sizes = [head_dim, problem.value_dim()];
    let mut q: Vec<f64> = problem.q.values.iter().map(|&x| x.into()).collect();
    let (mut kv, mut offsets) = ([Vec::new(), Vec::new()], [vec![0], vec![0]]);
    // With no query at all, the shape may claim any number of empty sequences.
    let batch = if q.is_empty() { 0 } else { problem.batch() };
    for sequence in 0..batch {
        let (queries, keys) = (problem.queries_of(sequence), length(problem, serving, sequence));
        for (query, token) in queries.clone().enumerate() {
            let lines = q[token * heads * head_dim..].chunks_mut(head_dim).take(heads);
            for (head, line) in lines.enumerate() {
                let factor = serving.factor(0, sequence, head / (heads / kv_heads));
                line.iter_mut().for_each(|x| *x *= factor);
                let position = problem.options.diagonal(query, queries.len(), keys);
                serving.rope.iter().for_each(|rope| rope::turn(line, rope, position));
            }
        }
        let kept = worth_gathering(problem, queries.len(), keys);
        offsets[0].push(queries.end as i32);
        offsets[1].push(offsets[1][sequence] + kept.len() as i32);
        for position in kept {
            let slot = match problem.offsets {
                Some(_) => Some(problem.keys_of(sequence).start + position),
                None => serving.slot(&problem.k, sequence, position),
            };
            for (side, codes) in [&problem.k, &problem.v].into_iter().enumerate() {
                let scales = serving.block_scales.as_ref().map(|scales| &scales[side]);
                for head in 0..kv_heads {
                    let read =
                        |slot| format::head(codes, scales, slot * kv_heads + head, sizes[side]);
                    let line = slot.map_or_else(|| vec![0.0; sizes[side]], read);
                    let factor = serving.factor(1 + side, sequence, head);
                    kv[side].extend(line.iter().map(|x| x * factor));
                }
            }
        }
    }
    let (dtype, tokens) = (problem.out_dtype(), offsets[1][batch] as usize);
    let (q, q_rest) = split(&q, dtype, &problem.q.shape);
    let [(k, k_rest), (v, v_rest)] =
        [0, 1].map(|side| split(&kv[side], dtype, &[tokens, kv_heads, sizes[side]]));
    Problem {
        bias: problem.bias.clone(),
        mask: problem.mask.clone(),
        alibi_slopes: problem.alibi_slopes.clone(),
        sinks: problem.sinks.clone(),
        offsets: Some(offsets),
        options: problem.options,
        remainders: [q_rest, k_rest, v_rest],
        ..Problem::new(q, k, v)
    }
}

fn length(problem: &Problem, serving: &Serving, sequence: usize) -> usize {
    match &serving.kv_lengths {
        Some(lengths) => (lengths[sequence].max(0) as usize).min(serving.capacity(&problem.k)),
        None => problem.keys_of(sequence).len(),
    }
}

/// Leaves out the keys before every query's window, where nothing else counts keys from the start.
fn worth_gathering(problem: &Problem, queries: usize, keys: usize) -> Range<usize> {
    let Problem { bias, mask, options, .. } = problem;
    match bias.is_none() && mask.is_none() && options.align == Align::BottomRight {
        true => options.visible_keys(0, queries, keys).start..keys,
        false => 0..keys,
    }
}

/// The values rounded to a type, and what that took from each.
fn split(values: &[f64], dtype: DType, shape: &[usize]) -> (Tensor, Vec<f32>) {
    let rounded = Tensor::from_fn(dtype, shape, |at| values[at] as f32);
    let remainder = |(&exact, &rounded): (&f64, &f32)| match rounded.is_finite() {
        true => (exact - f64::from(rounded)) as f32,
        false => 0.0,
    };
    let remainders = values.iter().zip(&rounded.values).map(remainder).collect();
    (rounded, remainders)
}
