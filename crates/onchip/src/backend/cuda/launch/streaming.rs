//! The one step of a norm, a softmax, an elementwise function or RoPE: its kernel, its work and its parameters.

use super::cache::rotation;
use super::operands::{is_aligned, strided};
use crate::backend::cuda::layer::Streaming;
use crate::backend::cuda::parameters::{ElementwiseCall, RotateCall, RowCall, Strided};
use crate::backend::cuda::pass::CHUNK_BYTES;
use crate::spec::call::Operand;
use crate::spec::layer::{Elementwise, Norm, Rotate, Softmax, Turned};
use crate::tensor::DType;

pub(crate) struct Step<Parameters> {
    pub kernel: Streaming,
    /// See [`Streaming::items_per_block`].
    pub items: usize,
    pub parameters: Parameters,
}

/// The elements that one access can move in every one of these operands, the first of which sets the type.
fn chunk<const N: usize>(first: &Operand, others: [Option<Operand>; N]) -> usize {
    let chunk = CHUNK_BYTES / first.dtype.size();
    let allows =
        |operand: &Operand| is_aligned(operand, (chunk * operand.dtype.size()).min(CHUNK_BYTES));
    let whole = first.shape[3].is_multiple_of(chunk);
    if whole && allows(first) && others.iter().flatten().all(allows) { chunk } else { 1 }
}

fn or_null(operand: Option<Operand>) -> Strided {
    operand.as_ref().map(strided).unwrap_or_default()
}

fn row_call(x: &Operand, out: &Operand) -> RowCall {
    RowCall {
        x: strided(x),
        out: strided(out),
        sizes: x.shape.map(|size| size as u64),
        rows: (x.count() / x.shape[3].max(1)) as u64,
        ..RowCall::default()
    }
}

pub(crate) fn norm(call: &Norm) -> Step<RowCall> {
    let Norm { kind, x, residual, sum, weight, bias, eps, out } = *call;
    let chunk = chunk(&x, [residual, sum, Some(weight), bias, Some(out)]);
    let parameters = RowCall {
        residual: or_null(residual),
        sum: or_null(sum),
        weight: strided(&weight),
        bias: or_null(bias),
        eps,
        ..row_call(&x, &out)
    };
    let norm = Some((kind, weight.dtype, bias.map(|bias| bias.dtype), residual.is_some()));
    let row_threads = Streaming::row_threads(x.shape[3], chunk);
    let kernel = Streaming::Rows { dtype: x.dtype, chunk, row_threads, norm };
    Step { kernel, items: parameters.rows as usize, parameters }
}

pub(crate) fn softmax(Softmax { x, out }: &Softmax) -> Step<RowCall> {
    let (chunk, parameters) = (chunk(x, [Some(*out)]), row_call(x, out));
    let row_threads = Streaming::row_threads(x.shape[3], chunk);
    let kernel = Streaming::Rows { dtype: x.dtype, chunk, row_threads, norm: None };
    Step { kernel, items: parameters.rows as usize, parameters }
}

pub(crate) fn elementwise(
    &Elementwise { function, a, b, out }: &Elementwise,
) -> Step<ElementwiseCall> {
    let chunk = chunk(&out, [Some(a), b]);
    let items = out.count() / chunk;
    let parameters = ElementwiseCall {
        a: strided(&a),
        b: or_null(b),
        out: strided(&out),
        sizes: out.shape.map(|size| size as u64),
        chunks: items as u64,
    };
    Step { kernel: Streaming::Elementwise { dtype: out.dtype, chunk, function }, items, parameters }
}

pub(crate) fn rotate(call: &Rotate) -> Step<RotateCall> {
    let (first, second) = (call.first, call.second);
    let groups_of = |turned: Turned| turned.x.shape[2].div_ceil(Streaming::ROTATED_HEADS);
    let groups = groups_of(first) + second.map_or(0, groups_of);
    let (other_x, other_out) = second.map(|second| (second.x, second.out)).unzip();
    let (pairs, widest) =
        (call.rope.turns.len(), chunk(&first.x, [Some(first.out), other_x, other_out]));
    let chunk = if pairs.is_multiple_of(widest) { widest } else { 1 };
    let sizes = [first.x.shape[0], first.x.shape[1], groups, pairs / chunk];
    let items = sizes.into_iter().fold(1, usize::saturating_mul);
    let parameters = RotateCall {
        x: [strided(&first.x), or_null(other_x)],
        out: [strided(&first.out), or_null(other_out)],
        positions: strided(&call.positions),
        items: items as u64,
        sizes: sizes.map(|size| size as u64),
        wide_positions: (call.positions.dtype == DType::I64).into(),
        rope: rotation(Some(&call.rope)),
    };
    let kernel =
        Streaming::Rotate { dtype: first.x.dtype, chunk, interleaved: call.rope.interleaved };
    Step { kernel, items, parameters }
}
