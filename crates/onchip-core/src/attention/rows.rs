//! Which query and head each row of a block is, and rows stored as columns.

use core::ops::Range;

use super::{Block, Sequence, Tiling};
use crate::Tensor;
use crate::lookahead::Run;
use crate::simd::{MAX_LANES, Simd};
use crate::sweep::EachHead;
use crate::tensor::Rows;
use crate::tile::{Arena, Tile};

/// Consecutive rows of some interleaved heads: a block, or a strip of one.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    first_head: usize,
    heads: usize,
    /// The first row, counted in the sequence.
    start: usize,
    /// The first row, counted in the block.
    pub offset: usize,
    pub len: usize,
}

impl Span {
    /// The one KV head of a block, and its rows.
    pub fn of_block(sequence: &Sequence<'_>, block: &Block) -> (usize, Self) {
        assert!(block.kv_heads.len() == 1, "only the forward pass takes several KV heads at once");
        (block.kv_heads.start, Self::of_kv_head(sequence, block, block.kv_heads.start))
    }

    /// Each KV head of a block, and its rows. Several heads get a strip each.
    pub fn of_kv_heads(
        sequence: &Sequence<'_>,
        tiling: &Tiling,
        block: &Block,
    ) -> impl Iterator<Item = (usize, Self)> + Clone + use<> {
        let (strip, first) = (tiling.strip, Self::of_kv_head(sequence, block, 0));
        assert!(block.kv_heads.len() == 1 || block.rows.len() <= strip);
        block.kv_heads.clone().enumerate().map(move |(index, kv_head)| {
            (kv_head, Self { first_head: kv_head * first.heads, offset: index * strip, ..first })
        })
    }

    fn of_kv_head(sequence: &Sequence<'_>, block: &Block, kv_head: usize) -> Self {
        let (heads, start, len) = (sequence.group(), block.rows.start, block.rows.len());
        Self { first_head: kv_head * heads, heads: heads.max(1), start, offset: 0, len }
    }

    pub fn of_head(head: usize, queries: Range<usize>) -> Self {
        Self { first_head: head, heads: 1, start: queries.start, offset: 0, len: queries.len() }
    }

    /// Consecutive parts of `size` rows.
    pub fn parts(self, size: usize) -> impl Iterator<Item = Self> {
        (0..self.len).step_by(size).map(move |skipped| Self {
            start: self.start + skipped,
            offset: self.offset + skipped,
            len: size.min(self.len - skipped),
            ..self
        })
    }

    /// Where the rows lie in their block.
    pub fn indices(self) -> Range<usize> {
        self.offset..self.offset + self.len
    }

    /// The query and head of each row.
    #[inline(always)]
    pub fn rows(self) -> impl Iterator<Item = (usize, usize)> {
        let (mut query, mut head) = (self.start / self.heads, self.start % self.heads);
        (0..self.len).map(move |_| {
            let row = (query, self.first_head + head);
            (query, head) = if head + 1 == self.heads { (query + 1, 0) } else { (query, head + 1) };
            row
        })
    }

    pub fn queries(self) -> Range<usize> {
        match self.len {
            0 => 0..0,
            len => self.start / self.heads..(self.start + len).div_ceil(self.heads),
        }
    }

    /// These rows of `tensor`, for prefetching.
    pub fn run_of(self, tensor: &Tensor<'_>) -> Run {
        tensor.run(self.queries(), self.first_head..self.first_head + self.heads)
    }

    /// Whether all these rows are one and the same row of `tensor`.
    pub fn shares_row_of(self, tensor: &Tensor<'_>) -> bool {
        (self.queries().len() == 1 || tensor.repeats(0)) && (self.heads == 1 || tensor.repeats(1))
    }
}

/// A block's rows of one tensor, transposed strip by strip so that each row lies in a lane.
pub(super) struct Columns<'a> {
    tile: Tile<'a>,
    strip: usize,
    /// The tile's rows for each strip.
    height: usize,
}

impl<'a> Columns<'a> {
    #[inline]
    pub const fn new(tiling: &Tiling, length: usize, arena: &mut Arena<'a>) -> Self {
        let (strip, height) = (tiling.strip, length.next_multiple_of(MAX_LANES));
        Self { tile: arena.tile(tiling.rows.div_ceil(strip) * height, strip), strip, height }
    }

    /// Takes in a vector's worth of rows, `length` long, from the top of `staging`. Spare lanes get zeros.
    pub fn set<S: Simd>(&mut self, s: S, lanes: Span, staging: &mut Tile<'_>, length: usize) {
        staging.fill(lanes.len..S::LANES, 0.0);
        let (mut strip, lane) = self.around(lanes);
        strip.set_columns(s, lane, staging, length);
    }

    pub fn strip(&self, strip: Span) -> Rows<'_, f32> {
        self.tile.rows_from(strip.offset / self.strip * self.height)
    }

    /// Lends each strip's room, from this one on, to a call with few rows, which never transposes them.
    pub fn lend(&mut self, strip: Span) -> EachHead<'_> {
        let apart = self.height * self.tile.pitch;
        EachHead { data: self.around(strip).0.data, apart, pitch: 0 }
    }

    /// The tile that starts with the strip in which `lanes` lie, and their column in it.
    pub fn around(&mut self, lanes: Span) -> (Tile<'_>, usize) {
        (self.tile.below(lanes.offset / self.strip * self.height), lanes.offset % self.strip)
    }
}
