//! One sequence's inputs, and the blocks that its work is cut into.

use core::ops::Range;

use super::Tiling;
use crate::simd::{QUAD, Simd};
use crate::{Band, Dropout, IntegerDots, Kv, Rope, Tensor, TensorMut};

/// With no more rows than this, lanes run along the head and not across the queries.
pub(super) const FEW_ROWS: usize = 8;

/// The inputs of one batch entry. Kernels panic if the shapes disagree.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Sequence<'a> {
    /// `[queries, heads, head_dim]`.
    pub q: Tensor<'a>,
    /// `[keys, kv_heads, head_dim]`.
    pub k: Kv<'a>,
    /// `[keys, kv_heads, value_dim]`.
    pub v: Kv<'a>,
    /// Multiplies `q.k`.
    pub scale: f32,
    /// The causal mask and the window.
    pub band: Band,
    /// Replaces each scaled score `s` with `softcap * tanh(s / softcap)`.
    pub softcap: Option<f32>,
    /// `[queries, heads, keys]`, added to the scores.
    pub bias: Option<Tensor<'a>>,
    /// Booleans, `[queries, heads, keys]`.
    pub mask: Option<Tensor<'a>>,
    /// `[1, heads, 1]`.
    pub alibi_slopes: Option<Tensor<'a>>,
    /// `[1, heads, 1]`.
    pub sinks: Option<Tensor<'a>>,
    /// The dropout, and this sequence's place in its batch.
    #[doc(hidden)]
    pub dropout: Option<(Dropout, u32)>,
    /// Turns each query by the position of the key on its diagonal. Forward only.
    #[doc(hidden)]
    pub rope: Option<Rope<'a>>,
    /// What `q`, `k` and `v` are multiplied by, each `[1, kv_heads, 1]`. Forward only.
    pub factors: [Option<Tensor<'a>>; 3],
    /// Rounds each row as if it were one of many, so that its bits do not depend on the other queries.
    pub batch_invariant: bool,
    /// Rounds queries, keys, values and weights to 8 bits, and multiplies them with these instructions.
    /// Forward only, with an [`int8`](Tiling::int8) tiling and one KV head in a block.
    pub int8: Option<IntegerDots>,
}

/// What one call of a kernel works on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Block {
    /// One KV head. The forward pass takes several if the tiling has a strip for each and their rows fit
    /// in one, and then reads keys that lie side by side together.
    pub kv_heads: Range<usize>,
    /// With `group` query heads to a KV head, row `r` is query `r / group` of head `r % group`.
    pub rows: Range<usize>,
    /// The keys to visit, as far as the band allows.
    pub keys: Range<usize>,
}

impl Block {
    /// A block cut by hand; [`Sequence::blocks`] cuts them all.
    pub const fn new(kv_heads: Range<usize>, rows: Range<usize>, keys: Range<usize>) -> Self {
        Self { kv_heads, rows, keys }
    }
}

impl<'a> Sequence<'a> {
    /// Every query attends to every key.
    pub fn new(q: Tensor<'a>, k: impl Into<Kv<'a>>, v: impl Into<Kv<'a>>, scale: f32) -> Self {
        Self {
            q,
            k: k.into(),
            v: v.into(),
            scale,
            band: Band::default(),
            softcap: None,
            bias: None,
            mask: None,
            alibi_slopes: None,
            sinks: None,
            dropout: None,
            rope: None,
            factors: [None; 3],
            batch_invariant: false,
            int8: None,
        }
    }

    /// Blocks that cover all the work, in an order that the backward pass accepts.
    pub fn blocks(&self, tiling: &Tiling) -> impl Iterator<Item = Block> + use<> {
        let (rows, keys, height) = (self.rows(), self.keys(), tiling.rows);
        (0..self.k.shape()[1]).flat_map(move |kv_head| {
            (0..rows.div_ceil(height).max(1)).rev().map(move |index| Block {
                kv_heads: kv_head..kv_head + 1,
                rows: index * height..rows.min((index + 1) * height),
                keys: 0..keys,
            })
        })
    }

    pub(super) fn queries(&self) -> usize {
        self.q.shape()[0]
    }

    pub(super) fn keys(&self) -> usize {
        self.k.shape()[0]
    }

    /// With the padding of a quantised head, as is `value_dim`.
    pub(super) fn head_dim(&self) -> usize {
        self.k.width()
    }

    pub(super) fn value_dim(&self) -> usize {
        self.v.width()
    }

    /// The query heads that share a KV head.
    pub(super) fn group(&self) -> usize {
        self.q.shape()[1] / self.k.shape()[1]
    }

    /// The rows of each KV head.
    pub(super) fn rows(&self) -> usize {
        self.queries() * self.group()
    }

    /// Decided for the whole sequence, so that every pass rounds a score in the same way.
    pub(super) fn has_few_rows(&self) -> bool {
        self.rows() <= FEW_ROWS && !self.batch_invariant && self.int8.is_none()
    }

    /// Whether a score depends on nothing but its dot product, and no weight is dropped.
    pub(super) fn has_plain_scores(&self) -> bool {
        let terms = [&self.bias, &self.mask, &self.alibi_slopes];
        terms.iter().all(|term| term.is_none()) && self.dropout.is_none()
    }

    /// Whether keys that all rows see can be taken in a [`Sweep`](crate::sweep::Sweep).
    pub(super) fn can_sweep<S: Simd>(&self) -> bool {
        let has_one_scale = self.factors[..2].iter().all(Option::is_none);
        self.has_few_rows()
            && self.rows() <= QUAD
            && self.has_plain_scores()
            && has_one_scale
            && self.k.can_sweep::<S>()
            && self.v.can_sweep::<S>()
    }

    /// What the dot products of a KV head are multiplied by.
    pub(super) fn scale_of(&self, kv_head: usize) -> f32 {
        self.scale * self.factor(0, kv_head) * self.factor(1, kv_head)
    }

    /// The factor of `q`, `k` or `v`, by its place in `factors`.
    #[inline]
    pub(super) fn factor(&self, tensor: usize, kv_head: usize) -> f32 {
        self.factors[tensor].as_ref().map_or(1.0, |factors| factors.get((0, kv_head), 0))
    }

    /// Where the shares of one KV head lie along the middle axis of `shares`.
    pub(super) fn shares_of(&self, kv_head: usize, shares: &TensorMut<'_>) -> Range<usize> {
        let each = shares.shape()[1] / self.k.shape()[1];
        kv_head * each..(kv_head + 1) * each
    }

    /// The part of `keys` that the band shows to any of `queries`.
    pub(super) fn keys_seen(&self, queries: Range<usize>, keys: &Range<usize>) -> Range<usize> {
        overlap(&self.band.keys_seen(queries, self.queries(), self.keys()), keys)
    }

    /// The part of `keys` that the band shows to all of `queries`.
    pub(super) fn keys_shared(&self, queries: Range<usize>, keys: &Range<usize>) -> Range<usize> {
        let first = queries.start..queries.end.min(queries.start + 1);
        let last = queries.end - first.len()..queries.end;
        self.keys_seen(last, &self.keys_seen(first, keys))
    }
}

pub(super) fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}

/// Cuts `range` at every multiple of `size`.
pub(super) fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let indices =
        if range.is_empty() { 0..0 } else { range.start / size..range.end.div_ceil(size) };
    indices.map(move |index| overlap(&(index * size..(index + 1) * size), &range))
}
