//! Turns a call over a cache into plain attention that means the same.

use std::ops::Range;

use onchip::{Align, Compute, DType};

use super::int8::{self, Basis};
use super::{format, rope};
use crate::problem::{Options, Problem};
use crate::serving::Serving;
use crate::tensor::Tensor;

/// A packed problem in the output's type: keys and values gathered and decoded, queries turned, all scaled.
/// If the call computes in integers, they are rounded as it rounds them.
pub(crate) fn dequantised(problem: &Problem, serving: &Serving) -> Problem {
    let source = Source::new(problem, serving);
    let kv_heads = problem.k.axes()[2];
    let (mut q, mut exact_q, mut kv) = (Vec::new(), Vec::new(), [Vec::new(), Vec::new()]);
    let (mut offsets, mut value_steps) = ([vec![0], vec![0]], Vec::new());
    // With no query at all, the shape may claim any number of empty sequences.
    let batch = if problem.q.values.is_empty() { 0 } else { problem.batch() };
    let width = source.key_width * if source.is_int8 { 2 } else { 1 };
    for sequence in 0..batch {
        let (queries, keys) = (problem.queries_of(sequence), length(problem, serving, sequence));
        for all in [&mut q, &mut exact_q] {
            all.resize(queries.start * problem.heads() * width, 0.0);
        }
        for [used, exact] in source.queries(sequence, keys) {
            q.extend(used);
            exact_q.extend(exact);
        }
        let kept = worth_gathering(problem, queries.len(), keys);
        offsets[0].push(queries.end as i32);
        offsets[1].push(offsets[1][sequence] + kept.len() as i32);
        let heads: Vec<_> = (0..kv_heads).map(|head| source.head(sequence, &kept, head)).collect();
        for token in 0..kept.len() {
            for (head, (lines, steps)) in heads.iter().enumerate() {
                for side in [0, 1] {
                    let factor = serving.factor(1 + side, sequence, head);
                    kv[side].extend(lines[side][token].iter().map(|x| x * factor));
                }
                value_steps.extend(steps.get(token));
            }
        }
    }
    let (dtype, tokens) = (problem.out_dtype(), offsets[1][batch] as usize);
    let shape = [&problem.q.shape[..problem.q.shape.len() - 1], &[width]].concat();
    // Tokens outside every sequence see no key.
    for all in [&mut q, &mut exact_q] {
        all.resize(shape.iter().product(), 0.0);
    }
    let (q, q_rest) = split([&q, &exact_q], dtype, &shape);
    let (k, k_rest) = split([&kv[0]; 2], dtype, &[tokens, kv_heads, width]);
    let (v, v_rest) = split([&kv[1]; 2], dtype, &[tokens, kv_heads, problem.value_dim()]);
    Problem {
        bias: problem.bias.clone(),
        mask: problem.mask.clone(),
        alibi_slopes: problem.alibi_slopes.clone(),
        sinks: problem.sinks.clone(),
        offsets: Some(offsets),
        options: Options { compute: Compute::Float, ..problem.options },
        remainders: [q_rest, k_rest, v_rest],
        head_dim: problem.q.axes()[3],
        value_steps,
        ..Problem::new(q, k, v)
    }
}

struct Source<'a> {
    problem: &'a Problem,
    serving: &'a Serving,
    is_int8: bool,
    /// The basis in which queries meet keys, and their length in it.
    basis: Basis,
    key_width: usize,
}

impl<'a> Source<'a> {
    fn new(problem: &'a Problem, serving: &'a Serving) -> Self {
        let (is_int8, size) = (problem.options.compute == Compute::Int8, problem.q.axes()[3]);
        let basis = Basis(if is_int8 { problem.k.dtype } else { DType::F32 });
        let key_width =
            if basis.is_rotated() { size.next_multiple_of(format::BLOCK) } else { size };
        Self { problem, serving, is_int8, basis, key_width }
    }

    /// Each head of each query of a sequence: as plain attention takes it, and as f64 does.
    fn queries(&self, sequence: usize, keys: usize) -> Vec<[Vec<f64>; 2]> {
        let Self { problem, serving, basis, .. } = *self;
        let (queries, heads) = (problem.queries_of(sequence), problem.heads());
        let line = |index: usize| {
            let (query, head) = (index / heads, index % heads);
            let floats = problem.q.line(queries.start * heads + index);
            let mut line: Vec<f64> = floats.iter().map(|&x| x.into()).collect();
            let position = problem.options.diagonal(query, queries.len(), keys);
            serving.rope.iter().for_each(|rope| rope::turn(&mut line, rope, position));
            let line = basis.query(&line, self.key_width);
            let both = match self.is_int8 {
                false => [line.clone(), line],
                // A kernel turns them in f32, so it may get other codes. Rounding then counts as error.
                true if serving.rope.is_some() || basis.is_rotated() => {
                    [int8::query(&line), line.repeat(2)]
                }
                true => [(); 2].map(|()| int8::query(&line)),
            };
            let factor = serving.factor(0, sequence, head / (heads / problem.k.axes()[2]));
            both.map(|line| line.iter().map(|x| x * factor).collect())
        };
        (0..queries.len() * heads).map(line).collect()
    }

    /// The keys and the values of one KV head, and the values' steps if they are rounded.
    fn head(
        &self,
        sequence: usize,
        kept: &Range<usize>,
        head: usize,
    ) -> ([Vec<Vec<f64>>; 2], Vec<f32>) {
        let Self { problem, serving, basis, .. } = *self;
        let sizes = [problem.q.axes()[3], problem.value_dim()];
        let [mut keys, mut values] = [0, 1].map(|side| {
            let codes = [&problem.k, &problem.v][side];
            let scales = serving.block_scales.as_ref().map(|scales| &scales[side]);
            let read = |position: usize| {
                let slot = match problem.offsets {
                    Some(_) => Some(problem.keys_of(sequence).start + position),
                    None => serving.slot(&problem.k, sequence, position),
                };
                match (slot.map(|slot| slot * problem.k.axes()[2] + head), basis.is_rotated()) {
                    (Some(line), true) => format::stored(codes, scales, line),
                    (Some(line), false) => format::head(codes, scales, line, sizes[side]),
                    (None, _) => vec![0.0; sizes[side]],
                }
            };
            kept.clone().map(read).collect::<Vec<_>>()
        });
        let mut steps = Vec::new();
        if self.is_int8 {
            int8::keys(&mut keys);
            for value in &mut values {
                steps.push(int8::value(value));
                format::rotate(value, basis.0);
                value.truncate(sizes[1]);
            }
        }
        ([keys, values], steps)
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
    let counts_keys = bias.is_some() || mask.is_some() || options.compute == Compute::Int8;
    match !counts_keys && options.align == Align::BottomRight {
        true => options.visible_keys(0, queries, keys).start..keys,
        false => 0..keys,
    }
}

/// The values rounded to a type, and how far each then is from the exact one.
fn split([values, exact]: [&Vec<f64>; 2], dtype: DType, shape: &[usize]) -> (Tensor, Vec<f32>) {
    let rounded = Tensor::from_fn(dtype, shape, |at| values[at] as f32);
    let remainder = |(&exact, &rounded): (&f64, &f32)| match rounded.is_finite() {
        true => (exact - f64::from(rounded)) as f32,
        false => 0.0,
    };
    let remainders = exact.iter().zip(&rounded.values).map(remainder).collect();
    (rounded, remainders)
}
