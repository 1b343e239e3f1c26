//! One attention call, held on the host.

use std::ops::Range;

use onchip::{Align, Attention, Compute, DType};

use crate::number::is_fp8;
use crate::serving::Serving;
use crate::tensor::Tensor;

/// The options of attention that are not tensors. Each means what its method of [`Attention`] does.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Options {
    /// Hides the keys after the diagonal.
    pub causal: bool,
    /// Where the diagonal lies.
    pub align: Align,
    /// The keys kept before and after the diagonal.
    pub window: (Option<usize>, Option<usize>),
    /// Multiplies `q.k`.
    pub scale: Option<f32>,
    /// Caps the scores.
    pub softcap: Option<f32>,
    /// A probability and a seed.
    pub dropout: Option<(f32, u64)>,
    /// Asks the backward pass for the same bits every time.
    pub deterministic: bool,
    /// Asks for the same bits in any batch.
    pub batch_invariant: bool,
    /// How the products are computed.
    pub compute: Compute,
}

impl Options {
    /// Sets these options on a call.
    pub fn apply<'a>(&self, call: Attention<'a>) -> Attention<'a> {
        let call = call
            .causal(self.causal)
            .align(self.align)
            .window(self.window.0, self.window.1)
            .batch_invariant(self.batch_invariant)
            .compute(self.compute)
            .deterministic(self.deterministic);
        let call = self.scale.map_or(call, |scale| call.scale(scale));
        let call = self.softcap.map_or(call, |softcap| call.softcap(softcap));
        self.dropout.map_or(call, |(probability, seed)| call.dropout(probability, seed))
    }

    /// The key on the diagonal of a query, which may lie outside the sequence.
    pub(crate) fn diagonal(&self, query: usize, queries: usize, keys: usize) -> i64 {
        match self.align == Align::TopLeft {
            true => query as i64,
            false => query as i64 + keys as i64 - queries as i64,
        }
    }

    /// The keys that the causal mask and the window leave to one query of a sequence with these lengths.
    pub fn visible_keys(&self, query: usize, queries: usize, keys: usize) -> Range<usize> {
        let diagonal = i128::from(self.diagonal(query, queries, keys));
        let first = self.window.0.map_or(0, |left| diagonal - left as i128);
        let limits = [self.window.1, self.causal.then_some(0)];
        let last = limits.into_iter().flatten().map(|right| diagonal + right as i128).min();
        let inside = |key: i128| key.clamp(0, keys as i128) as usize;
        inside(first)..last.map_or(keys, |last| inside(last + 1))
    }
}

/// The tensors and options of a call that [`Attention`] accepts; the reference may panic on any other.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Problem {
    /// The queries.
    pub q: Tensor,
    /// The keys.
    pub k: Tensor,
    /// The values.
    pub v: Tensor,
    /// Added to the scores.
    pub bias: Option<Tensor>,
    /// Keeps the scores where it is true.
    pub mask: Option<Tensor>,
    /// `[heads]` or `[batch, heads]`.
    pub alibi_slopes: Option<Tensor>,
    /// `[heads]`.
    pub sinks: Option<Tensor>,
    /// `cu_seqlens_q` and `cu_seqlens_k` of a packed batch.
    pub offsets: Option<[Vec<i32>; 2]>,
    /// The gradient of the output. With it, the gradients are computed too.
    pub d_out: Option<Tensor>,
    /// The gradient of the log-sum-exp.
    pub d_lse: Option<Tensor>,
    /// What a call over a KV cache, or in FP8, has besides. Such a call has no gradients.
    pub serving: Option<Serving>,
    /// The rest.
    pub options: Options,
    /// What rounding to their type took from dequantised q, k and v. Only f64 arithmetic adds it back.
    pub(crate) remainders: [Vec<f32>; 3],
    /// Of the call's own queries, which those of a dequantised problem may outgrow.
    pub(crate) head_dim: usize,
    /// If the values were rounded to integers, the step of each head of each token.
    pub(crate) value_steps: Vec<f32>,
}

/// A batch entry or packed sequence. Its tokens count through all of q, and all of k.
#[derive(Clone, Debug)]
pub(crate) struct Sequence {
    pub index: usize,
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

impl Problem {
    /// Plain forward attention.
    pub fn new(q: Tensor, k: Tensor, v: Tensor) -> Self {
        Self {
            head_dim: q.axes()[3],
            value_steps: Vec::new(),
            q,
            k,
            v,
            bias: None,
            mask: None,
            alibi_slopes: None,
            sinks: None,
            offsets: None,
            d_out: None,
            d_lse: None,
            serving: None,
            options: Options::default(),
            remainders: Default::default(),
        }
    }

    pub(crate) fn heads(&self) -> usize {
        self.q.axes()[2]
    }

    /// None if there is no query at all, however many empty ones the shape claims.
    pub(crate) fn sequences(&self) -> Vec<Sequence> {
        let sequence =
            |index| Sequence { index, queries: self.queries_of(index), keys: self.keys_of(index) };
        (0..if self.q.values.is_empty() { 0 } else { self.batch() }).map(sequence).collect()
    }

    pub(crate) fn out_shape(&self) -> Vec<usize> {
        [&self.q.shape[..self.q.shape.len() - 1], &[self.value_dim()]].concat()
    }

    pub(crate) fn value_dim(&self) -> usize {
        self.serving.as_ref().and_then(|serving| serving.value_dim).unwrap_or(self.v.axes()[3])
    }

    pub(crate) fn out_dtype(&self) -> DType {
        let chosen = self.serving.as_ref().and_then(|serving| serving.out_dtype);
        chosen.unwrap_or(if is_fp8(self.q.dtype) { DType::BF16 } else { self.q.dtype })
    }

    /// Batch entries, or packed sequences.
    pub(crate) fn batch(&self) -> usize {
        self.query_offsets().map_or(self.q.axes()[0], |starts| starts.len() - 1)
    }

    /// A sequence's tokens, counting through all of q.
    pub(crate) fn queries_of(&self, sequence: usize) -> Range<usize> {
        tokens(self.query_offsets(), sequence, self.q.axes()[1])
    }

    /// A sequence's tokens, counting through all of k, when k has no pages and no spare slots.
    pub(crate) fn keys_of(&self, sequence: usize) -> Range<usize> {
        tokens(self.offsets.as_ref().map(|[_, keys]| keys), sequence, self.k.axes()[1])
    }

    fn query_offsets(&self) -> Option<&Vec<i32>> {
        let alone = self.serving.as_ref().and_then(|serving| serving.cu_seqlens_q.as_ref());
        self.offsets.as_ref().map(|[queries, _]| queries).or(alone)
    }

    pub(crate) fn lse_shape(&self) -> Vec<usize> {
        lse_shape(&self.q.shape)
    }

    /// Where `lse` holds this head of this token of q.
    pub(crate) fn lse_position(&self, token: usize, head: usize) -> usize {
        let [_, queries, heads, _] = self.q.axes();
        (token / queries * heads + head) * queries + token % queries
    }
}

fn tokens(offsets: Option<&Vec<i32>>, index: usize, length: usize) -> Range<usize> {
    match offsets {
        Some(offsets) => offsets[index] as usize..offsets[index + 1] as usize,
        None => index * length..(index + 1) * length,
    }
}

/// The shape of `lse` for queries, or an output, of this shape.
pub(crate) fn lse_shape(shape: &[usize]) -> Vec<usize> {
    let mut shape = shape[..shape.len() - 1].to_vec();
    let rank = shape.len();
    shape.swap(rank - 2, rank - 1);
    shape
}
