//! The forward pass in 8-bit integers.
//!
//! Both products have a row in each lane, as unsigned bytes that stay in registers: first 32 elements of the
//! queries, then the weights of 32 keys. Keys and values pass by as signed bytes. Everything between the
//! products is the floating-point code of the other passes.
#![allow(clippy::needless_range_loop)] // A loop up to a column's length needs no bounds checks.

mod tile;

use self::tile::CodeTile;
use super::forward::Ending;
use super::keys::Visit;
use super::rows::{Columns, Span};
use super::scores::Scorer;
use super::sequence::pieces;
use super::softmax::State;
use super::{Block, Sequence, Tiling};
use crate::integers::{Activations, BLOCK};
use crate::product::{Extent, Then, multiply};
use crate::simd::Simd;
use crate::simd::codes::{Bits, Dots, VectorOf, WORDS, WordsOf};
use crate::tile::{Arena, Column, Tile};

/// The rows that a block of queries takes: its words, then its step.
const QUERY_ROWS: usize = WORDS + 1;
/// What a query's code has added to make it unsigned.
const QUERY_ZERO: f32 = 128.0;

pub(crate) struct Workspace<'a> {
    scorer: Scorer<'a>,
    state: State<'a>,
    scores: Tile<'a>,
    queries: Columns<'a>,
    tile: CodeTile<'a>,
    /// For each block of a tile, the scores of its keys' mean.
    mean_scores: Tile<'a>,
    /// The weighted values, until they go into the state.
    sums: Columns<'a>,
}

impl<'a> Workspace<'a> {
    pub(super) const fn new(tiling: &Tiling, arena: &mut Arena<'a>) -> Self {
        Self {
            scorer: Scorer::new(tiling, arena),
            state: State::new(tiling, arena),
            scores: arena.tile(tiling.keys, tiling.strip),
            queries: Columns::new(tiling, tiling.head_dim.div_ceil(BLOCK) * QUERY_ROWS, arena),
            tile: CodeTile::new(tiling, arena),
            mean_scores: arena.tile(tiling.keys / BLOCK, tiling.strip),
            sums: Columns::new(tiling, tiling.value_dim, arena),
        }
    }

    /// Rounds the queries that the scorer holds, and clears their sums.
    fn start<S: Bits>(&mut self, s: S, sequence: &Sequence<'_>, strip: Span) {
        let (head_dim, blocks) = (sequence.head_dim(), sequence.head_dim().div_ceil(BLOCK));
        self.sums.around(strip).0.fill(0..sequence.value_dim().next_multiple_of(S::LANES), 0.0);
        let (mut floats, mut codes) = (self.scorer.q.around(strip).0, self.queries.around(strip).0);
        s.enter(
            #[inline(always)]
            || {
                for lane in s.steps(strip.len) {
                    let floats = floats.column(s, lane, head_dim);
                    let mut codes = codes.column(s, lane, blocks * QUERY_ROWS);
                    for block in 0..blocks {
                        let mut values = [s.zero(); BLOCK];
                        for (value, at) in values.iter_mut().zip(block * BLOCK..head_dim) {
                            *value = floats.get(at);
                        }
                        let (words, step) = round_lanes::<S, true>(s, &values);
                        for (index, word) in words.into_iter().enumerate() {
                            codes.set(block * QUERY_ROWS + index, s.or_to_floats(word, 0));
                        }
                        codes.set(block * QUERY_ROWS + WORDS, step);
                    }
                }
            },
        );
    }

    /// Writes the scaled dot products. What was taken off a key is multiplied in f32.
    fn score<D: Dots>(&mut self, d: D, sequence: &Sequence<'_>, strip: Span, visit: &Visit) {
        let (s, scale, head_dim) =
            (d.simd(), sequence.scale_of(visit.kv_head), sequence.head_dim());
        let (keys, tile) = (self.tile.within(&visit.keys), &self.tile);
        let extent = Extent { rows: keys.end.div_ceil(BLOCK), columns: strip.len, depth: head_dim };
        let factors = (tile.means.rows_from(0), self.scorer.q.strip(strip));
        multiply(
            s,
            extent,
            factors,
            &mut self.mean_scores,
            Then::Store(scale),
            &mut self.scorer.ahead,
        );

        let (mut queries, blocks) = (self.queries.around(strip).0, head_dim.div_ceil(BLOCK));
        d.compile(
            #[inline(always)]
            || {
                for lane in s.steps(strip.len) {
                    let mut scores = self.scores.column(s, lane, keys.len());
                    let means = self.mean_scores.column(s, lane, extent.rows);
                    for part in pieces(keys.clone(), BLOCK) {
                        let mean = s.to_words(means.get(part.start / BLOCK));
                        let mut scores = scores.part(part.start - keys.start, part.len());
                        for (row, &mask) in
                            tile.centred_masks[part][..scores.len()].iter().enumerate()
                        {
                            scores.set(row, s.or_to_floats(s.and(mean, mask), 0));
                        }
                    }
                    let queries = queries.column(s, lane, blocks * QUERY_ROWS);
                    for block in 0..blocks {
                        let mut words = [s.to_words(s.zero()); WORDS];
                        for (index, word) in words.iter_mut().enumerate() {
                            *word = s.to_words(queries.get(block * QUERY_ROWS + index));
                        }
                        let step = s.mul(queries.get(block * QUERY_ROWS + WORDS), s.splat(scale));
                        let keys = &tile.keys(block)[keys.clone()];
                        add_products::<D, true>(d, (words, step), keys, &mut scores);
                    }
                }
            },
        );
    }

    /// Adds the values by their weights. Each weight takes over its value's step, and is then rounded.
    fn add_weighted<D: Dots>(&mut self, d: D, columns: usize, strip: Span, visit: &Visit) {
        let (s, keys, tile) = (d.simd(), self.tile.within(&visit.keys), &self.tile);
        let mut sums = self.sums.around(strip).0;
        d.compile(
            #[inline(always)]
            || {
                for lane in s.steps(strip.len) {
                    let mut weights = self.scores.column(s, lane, keys.len());
                    let mut sums = sums.column(s, lane, columns);
                    let decay = s.load(self.state.decays, lane);
                    for row in 0..sums.len() {
                        sums.set(row, s.mul(sums.get(row), decay));
                    }
                    let mut folded = [s.zero(); BLOCK];
                    for part in pieces(keys.clone(), BLOCK) {
                        let weights = weights.part(part.start - keys.start, part.len());
                        let steps = &tile.value_steps[part.clone()][..weights.len()];
                        if part.len() < BLOCK {
                            folded = [s.zero(); BLOCK];
                        }
                        let seen = &mut folded[part.start % BLOCK..][..weights.len()];
                        for row in 0..weights.len() {
                            seen[row] = s.mul(weights.get(row), s.splat(steps[row]));
                        }
                        let (words, step) = round_lanes::<_, false>(s, &folded);
                        let values = tile.values(part.start / BLOCK, columns);
                        add_products::<D, false>(d, (words, step), values, &mut sums);
                    }
                }
            },
        );
    }

    /// Moves a strip's sums into the state's rows.
    fn finish<S: Simd>(&mut self, s: S, columns: usize, strip: Span) {
        let (mut sums, mut rows) =
            (self.sums.around(strip).0, self.state.values.below(strip.offset));
        for column in s.steps(columns) {
            rows.set_columns(s, column, &sums.below(column), strip.len);
        }
    }
}

/// Rounds 32 vectors to unsigned bytes with one step for each lane, which is NaN if a value is not finite.
#[inline(always)]
fn round_lanes<S: Bits, const SIGNED: bool>(
    s: S,
    values: &[S::Vector; BLOCK],
) -> ([S::Words; WORDS], S::Vector) {
    /// Smaller blocks count as 0, since their steps would make slow, subnormal products.
    const LEAST: f32 = 1e-33;
    /// Adding this rounds to an integer, and leaves it alone in the lowest bytes.
    const ROUNDER: f32 = (1 << 23) as f32;
    let (top, zero) = if SIGNED { (127.0, QUERY_ZERO) } else { (255.0, 0.0) };
    let (mut highs, mut sums) = ([s.splat(LEAST); 4], [s.zero(); 4]);
    for four in values.as_chunks::<4>().0 {
        for (index, &x) in four.iter().enumerate() {
            highs[index] =
                s.max(highs[index], if SIGNED { s.max(x, s.sub(s.zero(), x)) } else { x });
            sums[index] = s.add(sums[index], x);
        }
    }
    let high = s.max(s.max(highs[0], highs[1]), s.max(highs[2], highs[3]));
    let sum = s.add(s.add(sums[0], sums[1]), s.add(sums[2], sums[3]));
    let (inverse, mut words) = (s.div(s.splat(top), high), [s.to_words(s.zero()); WORDS]);
    for (word, four) in words.iter_mut().zip(values.as_chunks::<4>().0) {
        let mut codes = *four;
        for x in &mut codes {
            *x = s.add(s.mul(*x, inverse), s.splat(ROUNDER + zero));
        }
        *word = s.pack_bytes(codes);
    }
    let step = s.if_less(s.splat(LEAST), high, s.mul(high, s.splat(1.0 / top)), s.zero());
    (words, s.mul_add(sum, s.zero(), step))
}

/// Adds the product of each of `x` with the lanes to its sum. The lanes are queries that meet keys if
/// `SIGNED`, and otherwise weights that meet values, whose scales are 1.
#[inline(always)]
fn add_products<D: Dots, const SIGNED: bool>(
    d: D,
    (words, step): ([WordsOf<D>; WORDS], VectorOf<D>),
    x: &[Activations],
    sums: &mut Column<'_, D::Simd>,
) {
    let (s, mut bytes) = (d.simd(), [d.bytes(words[0]); WORDS]);
    for (bytes, word) in bytes.iter_mut().zip(words) {
        *bytes = d.bytes(word);
    }
    let (x, zero) = (&x[..sums.len()], if SIGNED { QUERY_ZERO } else { 0.0 } - D::TAKEN_OFF);
    for row in 0..sums.len() {
        let (x, mut step) = (&x[row], step);
        let mut dot = d.dot_bytes(&bytes, &x.codes);
        if zero != 0.0 {
            // Both terms are integers below 2^24, so this is exact.
            dot = s.mul_add(s.splat(zero), s.splat(x.minus_sum), dot);
        }
        if SIGNED {
            step = s.mul(step, s.splat(x.scale));
        }
        sums.set(row, s.mul_add(dot, step, sums.get(row)));
    }
}

pub(crate) fn run<D: Dots>(
    d: D,
    (sequence, tiling, block): (&Sequence<'_>, &Tiling, &Block),
    ending: Ending<'_>,
    scratch: &mut [f32],
) {
    assert!(tiling.int8, "a sequence with int8 set needs an int8 tiling");
    let (s, mut work) = (d.simd(), Workspace::new(tiling, &mut Arena::new(scratch)));
    let ((kv_head, rows), columns) = (Span::of_block(sequence, block), sequence.value_dim());
    work.state.reset(rows);
    work.scorer.load(s, sequence, rows);
    rows.parts(tiling.strip).for_each(|strip| work.start(s, sequence, strip));
    for tile in pieces(sequence.keys_seen(rows.queries(), &block.keys), tiling.keys) {
        for strip in rows.parts(tiling.strip) {
            let Some(visit) = work.scorer.visit(s, sequence, strip, kv_head, &tile) else {
                continue;
            };
            work.tile.load(s, sequence, &visit);
            work.score(d, sequence, strip, &visit);
            work.scorer.apply_options(s, sequence, strip, &visit.keys, &mut work.scores, None);
            work.state.weigh(s, strip, visit.keys.len(), &mut work.scores);
            work.scorer.drop_out(s, sequence, strip, &visit.keys, &mut work.scores);
            work.add_weighted(d, columns, strip, &visit);
        }
    }
    rows.parts(tiling.strip).for_each(|strip| work.finish(s, columns, strip));
    ending.write(s, (sequence, tiling, block), &mut work.state);
}
