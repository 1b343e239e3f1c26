//! A tile of keys and values as signed bytes.
//!
//! Tokens are rounded in blocks of 32 that start at multiples of 32, so no code depends on the tiling.

use core::ops::Range;

use crate::attention::keys::Visit;
use crate::attention::sequence::pieces;
use crate::attention::{Sequence, Tiling};
use crate::integers::{Activations, BLOCK, largest_size};
use crate::simd::{MAX_LANES, Simd};
use crate::tile::{Arena, Tile};

pub(super) struct CodeTile<'a> {
    /// The tokens that it holds, in whole blocks as far as the sequence goes.
    held: Range<usize>,
    capacity: usize,
    /// `[blocks of the head, tokens]`.
    keys: &'a mut [Activations],
    /// The mean key of each block of tokens.
    pub means: Tile<'a>,
    /// For each key, all ones if the mean was taken off it, and otherwise 0.
    pub centred_masks: &'a mut [u32],
    /// `[blocks of tokens, head]`, with scales of 1.
    values: &'a mut [Activations],
    /// What one code of each value is worth.
    pub value_steps: &'a mut [f32],
    /// A block of tokens as f32, and one spare row.
    rows: Tile<'a>,
    /// A block of values, transposed.
    columns: Tile<'a>,
}

impl<'a> CodeTile<'a> {
    pub const fn new(tiling: &Tiling, arena: &mut Arena<'a>) -> Self {
        let (tokens, head_dim) = (tiling.keys, tiling.head_dim.next_multiple_of(BLOCK));
        Self {
            held: 0..0,
            capacity: tokens,
            keys: Activations::take(head_dim / BLOCK * tokens, arena),
            means: arena.tile(tokens / BLOCK, head_dim),
            centred_masks: arena.words(tokens),
            values: Activations::take(tokens / BLOCK * tiling.value_dim, arena),
            value_steps: arena.floats(tokens),
            rows: arena.tile(BLOCK + 1, tiling.widest().next_multiple_of(BLOCK)),
            columns: arena.tile(tiling.value_dim.next_multiple_of(MAX_LANES), BLOCK),
        }
    }

    /// Where some of the sequence's tokens lie in the tile.
    pub fn within(&self, tokens: &Range<usize>) -> Range<usize> {
        tokens.start - self.held.start..tokens.end - self.held.start
    }

    /// One block of the head, for each token.
    #[inline(always)]
    pub fn keys(&self, block: usize) -> &[Activations] {
        &self.keys[block * self.capacity..][..self.capacity]
    }

    /// One block of tokens, for each element of the head.
    #[inline(always)]
    pub fn values(&self, block: usize, value_dim: usize) -> &[Activations] {
        &self.values[block * value_dim..][..value_dim]
    }

    /// Rounds the visit's tile, unless it holds that already. It serves one KV head.
    pub fn load<S: Simd>(&mut self, s: S, sequence: &Sequence<'_>, visit: &Visit) {
        let end = visit.tile.end.next_multiple_of(BLOCK).min(sequence.keys());
        let tokens = visit.tile.start / BLOCK * BLOCK..end;
        if self.held == tokens {
            return;
        }
        for (block, tokens) in pieces(tokens.clone(), BLOCK).enumerate() {
            sequence.k.load(s, tokens.clone(), visit.kv_head, &mut self.rows);
            self.round_keys(s, block, tokens.len(), sequence.head_dim());
            sequence.v.load(s, tokens.clone(), visit.kv_head, &mut self.rows);
            self.round_values(s, block, tokens.len(), sequence.value_dim());
        }
        self.held = tokens;
    }

    /// Keys share much, and what they share would take most of the codes' range. A key gives up the mean
    /// only if that makes it smaller, so padding that is wild or NaN does its neighbours no harm.
    fn round_keys<S: Simd>(&mut self, s: S, block: usize, count: usize, head_dim: usize) {
        let (width, pitch) = (head_dim.next_multiple_of(BLOCK), self.rows.pitch);
        let (rows, spare) = self.rows.data.split_at_mut(BLOCK * pitch);
        let (mean, centred) = (&mut self.means.row_mut(block)[..width], &mut spare[..width]);
        s.enter(
            #[inline(always)]
            || {
                mean.fill(0.0);
                for row in rows.chunks_exact_mut(pitch).take(count) {
                    row[head_dim..width].fill(0.0);
                    for at in s.steps(width) {
                        s.store(mean, at, s.add(s.load(mean, at), s.load(row, at)));
                    }
                }
                for at in s.steps(width) {
                    s.store(mean, at, s.div(s.load(mean, at), s.splat(count as f32)));
                }
                for (token, row) in (block * BLOCK..).zip(rows.chunks_exact(pitch).take(count)) {
                    for at in s.steps(width) {
                        s.store(centred, at, s.sub(s.load(row, at), s.load(mean, at)));
                    }
                    let is_smaller = largest_size(centred) < largest_size(&row[..width]);
                    self.centred_masks[token] = if is_smaller { !0 } else { 0 };
                    let key = if is_smaller { &*centred } else { &row[..width] };
                    for (index, part) in key.as_chunks().0.iter().enumerate() {
                        self.keys[index * self.capacity + token] = Activations::new(part);
                    }
                }
            },
        );
    }

    fn round_values<S: Simd>(&mut self, s: S, block: usize, count: usize, value_dim: usize) {
        self.rows.fill(count..BLOCK, 0.0);
        s.enter(
            #[inline(always)]
            || {
                for index in 0..count {
                    let row = self.rows.row_mut(index);
                    let largest = largest_size(&row[..value_dim]);
                    let inverse = 127.0 / largest;
                    // A step that is not finite spoils a result by itself, and only if its token is met.
                    let has_codes = largest.is_finite() && inverse.is_finite();
                    for at in s.steps(value_dim) {
                        let codes = s.mul(s.load(row, at), s.splat(inverse));
                        s.store(row, at, if has_codes { codes } else { s.zero() });
                    }
                    self.value_steps[block * BLOCK + index] = largest * (1.0 / 127.0);
                }
            },
        );
        for first in s.steps(BLOCK) {
            self.columns.set_columns(s, first, &self.rows.below(first), value_dim);
        }
        s.enter(
            #[inline(always)]
            || {
                let values = &mut self.values[block * value_dim..][..value_dim];
                for (column, codes) in values.iter_mut().enumerate() {
                    *codes =
                        Activations::rounded(&self.columns.row(column).as_chunks().0[0], 1.0, 1.0);
                }
            },
        );
    }
}
