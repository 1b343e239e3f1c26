//! The online softmax of a block's rows.

use core::ops::Range;

use super::rows::Span;
use super::sequence::FEW_ROWS;
use super::{Outputs, Sequence, Tiling};
use crate::Tensor;
use crate::cache::codec;
use crate::math::{exp, exp_each};
use crate::simd::{MAX_LANES, QUAD, Simd};
use crate::sweep::EachHead;
use crate::tile::{Arena, Column, TOKENS_AHEAD, Tile};

/// The softmax so far, for each row of a block.
pub(super) struct State<'a> {
    pub maxima: &'a mut [f32],
    /// The sums of the weights, which are relative to the maxima.
    pub totals: &'a mut [f32],
    /// The sums of the weighted values.
    pub values: Tile<'a>,
    /// What a rise of the maximum has just done to a strip's earlier weights.
    pub decays: &'a mut [f32],
}

impl<'a> State<'a> {
    #[inline]
    pub const fn new(tiling: &Tiling, arena: &mut Arena<'a>) -> Self {
        Self {
            maxima: arena.floats(tiling.padded_rows()),
            totals: arena.floats(tiling.padded_rows()),
            values: arena.tile(tiling.rows.next_multiple_of(MAX_LANES), tiling.value_dim),
            decays: arena.floats(tiling.strip),
        }
    }

    pub fn reset(&mut self, rows: Span) {
        let lanes = rows.offset..rows.indices().end.next_multiple_of(MAX_LANES);
        self.maxima[lanes.clone()].fill(f32::NEG_INFINITY);
        self.totals[lanes].fill(0.0);
        self.values.fill(rows.indices(), 0.0);
    }

    /// Turns a strip's scores into weights, and takes them into the maxima and totals.
    pub fn weigh<S: Simd>(&mut self, s: S, strip: Span, keys: usize, scores: &mut Tile<'_>) {
        s.enter(
            #[inline(always)]
            || {
                for lane in s.steps(strip.len) {
                    let (row, mut scores) = (strip.offset + lane, scores.column(s, lane, keys));
                    let before = s.load(self.maxima, row);
                    let high = highest(s, &scores, before);
                    let base = base_of(s, high);
                    let total = exponentiate(s, &mut scores, base);
                    let decay = exp(s, s.sub(before, base));
                    s.store(self.decays, lane, decay);
                    s.store(self.maxima, row, high);
                    s.store(self.totals, row, s.mul_add(s.load(self.totals, row), decay, total));
                }
            },
        );
    }

    /// As [`weigh`](Self::weigh) for the four rows from `row` on, whose scores fill a quad for each key.
    /// Returns their decays.
    pub fn weigh_quads<S: Simd>(
        &mut self,
        s: S,
        row: usize,
        keys: usize,
        scores: &mut [f32],
    ) -> [f32; QUAD] {
        let vectors = (QUAD * keys).div_ceil(S::LANES);
        scores[QUAD * keys..vectors * S::LANES].fill(f32::NEG_INFINITY);
        let mut scores = Tile { data: scores, pitch: S::LANES };
        let maxima = &mut self.maxima.as_chunks_mut().0[row / QUAD];
        let totals = &mut self.totals.as_chunks_mut().0[row / QUAD];
        s.enter(
            #[inline(always)]
            || {
                let (mut scores, before) = (scores.column(s, 0, vectors), s.splat_quad(maxima));
                let high = highest(s, &scores, before);
                let high = across_quads(
                    s,
                    high,
                    #[inline(always)]
                    |a, b| s.max(a, b),
                );
                let base = base_of(s, high);
                let total = exponentiate(s, &mut scores, base);
                let total = across_quads(
                    s,
                    total,
                    #[inline(always)]
                    |a, b| s.add(a, b),
                );
                let decay = exp(s, s.sub(before, base));
                *maxima = first_quad(s, high);
                *totals = first_quad(s, s.mul_add(s.splat_quad(totals), decay, total));
                first_quad(s, decay)
            },
        )
    }

    /// Room for the weighted values of some keys alone, in the rows that each strip of few leaves unused.
    pub fn spare_rows(&mut self, strip: Span, height: usize) -> EachHead<'_> {
        let Tile { data, pitch } = self.values.below(strip.offset + FEW_ROWS);
        EachHead { data, apart: height * pitch, pitch }
    }

    /// Keeps the decays of the strip at `row` beside its spare rows.
    pub fn keep_decays(&mut self, row: usize, decays: [f32; QUAD]) {
        self.totals[row + FEW_ROWS..][..QUAD].copy_from_slice(&decays);
    }

    /// Multiplies each of a strip's rows by its kept decay, and adds its [spare row](Self::spare_rows).
    pub fn add_spare_rows<S: Simd>(&mut self, s: S, strip: Range<usize>, columns: usize) {
        let Tile { data, pitch } = self.values.below(strip.start);
        let (rows, spare) = data.split_at_mut(FEW_ROWS * pitch);
        let decays = &self.totals[strip.start + FEW_ROWS..][..strip.len()];
        s.enter(
            #[inline(always)]
            || {
                for (row, &decay) in decays.iter().enumerate() {
                    let sums = &mut rows[row * pitch..][..columns];
                    let added = &spare[row * pitch..][..columns];
                    for (sum, added) in
                        sums.chunks_exact_mut(S::LANES).zip(added.chunks_exact(S::LANES))
                    {
                        s.store(
                            sum,
                            0,
                            s.mul_add(s.load(sum, 0), s.splat(decay), s.load(added, 0)),
                        );
                    }
                }
            },
        );
    }

    /// Takes a row of a share, which is a softmax over other keys, into one of its own.
    pub fn absorb<S: Simd>(
        &mut self,
        s: S,
        row: usize,
        shares: &Tensor<'_>,
        place: (usize, usize),
    ) {
        const PIECE: usize = 4 * MAX_LANES;
        let columns = shares.shape()[2] - 2;
        let (mine, theirs) =
            self.raise(row, shares.get(place, columns), shares.get(place, columns + 1));
        let sums = self.values.row_mut(row);
        s.enter(
            #[inline(always)]
            || {
                for start in (0..columns).step_by(PIECE) {
                    let (mut values, length) = ([0.0; PIECE], PIECE.min(columns - start));
                    shares.read(s, place, start, &mut values[..length]);
                    for at in s.steps(length) {
                        let added = s.mul(s.load(&values, at), s.splat(theirs));
                        s.store(
                            sums,
                            start + at,
                            s.mul_add(s.load(sums, start + at), s.splat(mine), added),
                        );
                    }
                }
            },
        );
    }

    /// Joins another maximum and total into a row's, and tells what that does to the weights of each side.
    fn raise(&mut self, row: usize, maximum: f32, total: f32) -> (f32, f32) {
        let high = self.maxima[row].max(maximum);
        let base = if high == f32::NEG_INFINITY { 0.0 } else { high };
        let (mine, theirs) = (libm::expf(self.maxima[row] - base), libm::expf(maximum - base));
        self.maxima[row] = high;
        self.totals[row] = self.totals[row] * mine + total * theirs;
        (mine, theirs)
    }

    pub fn finish<S: Simd>(
        &mut self,
        s: S,
        sequence: &Sequence<'_>,
        rows: Span,
        outputs: &Outputs<'_>,
    ) {
        let (columns, size) = (sequence.value_dim(), sequence.v.shape()[2]);
        let factor =
            rows.rows().next().map_or(1.0, |(_, head)| sequence.factor(2, head / sequence.group()));
        s.enter(
            #[inline(always)]
            || {
                for (index, row) in rows.indices().zip(rows.rows()) {
                    outputs.out.written().prefetch(s, (row.0 + TOKENS_AHEAD, row.1), 0..size);
                    let saw_nothing = self.totals[index] == 0.0;
                    let decay = match &sequence.sinks {
                        Some(sinks) => self.raise(index, sinks.get((0, row.1), 0), 1.0).0,
                        None => 1.0,
                    };
                    let (total, values) = (self.totals[index], self.values.row_mut(index));
                    let divisor = s.splat(total / decay);
                    for at in s.steps(columns) {
                        let mean = s.mul(s.div(s.load(values, at), divisor), s.splat(factor));
                        s.store(values, at, if saw_nothing { s.zero() } else { mean });
                    }
                    if sequence.v.is_rotated() {
                        codec::rotate(&mut values[..columns]);
                    }
                    outputs.out.write(s, row, 0, &values[..size]);
                    if let Some(lse) = &outputs.lse {
                        lse.set(row, 0, self.maxima[index] + libm::logf(total));
                    }
                }
            },
        );
    }
}

/// What a row's scores are taken relative to. While it has seen no key, -inf minus itself must not make NaN.
#[inline(always)]
fn base_of<S: Simd>(s: S, high: S::Vector) -> S::Vector {
    s.if_less(high, s.splat(f32::MIN), s.zero(), high)
}

/// The largest of `start` and of a column's vectors.
#[inline(always)]
fn highest<S: Simd>(s: S, scores: &Column<'_, S>, start: S::Vector) -> S::Vector {
    let (mut highs, groups) = ([start; 4], scores.len() / 4);
    for group in 0..groups {
        for (high, score) in highs.iter_mut().zip(scores.get_group::<4>(group)) {
            *high = s.max(*high, score);
        }
    }
    let mut high = s.max(s.max(highs[0], highs[1]), s.max(highs[2], highs[3]));
    for row in 4 * groups..scores.len() {
        high = s.max(high, scores.get(row));
    }
    high
}

/// Replaces each score with its weight, and adds those up in order.
#[inline(always)]
fn exponentiate<S: Simd>(s: S, scores: &mut Column<'_, S>, base: S::Vector) -> S::Vector {
    #[inline(always)]
    fn groups<S: Simd, const N: usize>(
        s: S,
        scores: &mut Column<'_, S>,
        (first, base): (usize, S::Vector),
        total: &mut S::Vector,
    ) -> usize {
        for group in first / N..scores.len() / N {
            let mut weights = scores.get_group::<N>(group);
            for weight in &mut weights {
                *weight = s.sub(*weight, base);
            }
            weights = exp_each(s, weights);
            for weight in weights {
                *total = s.add(*total, weight);
            }
            scores.set_group(group, weights);
        }
        scores.len() / N * N
    }
    let mut total = s.zero();
    let done = match const { S::PANEL } {
        4 => groups::<S, 4>(s, scores, (0, base), &mut total),
        _ => groups::<S, 2>(s, scores, (0, base), &mut total),
    };
    groups::<S, 1>(s, scores, (done, base), &mut total);
    total
}

/// Joins all the quads of a vector, and leaves the result in each.
#[inline(always)]
fn across_quads<S: Simd>(
    s: S,
    vector: S::Vector,
    join: impl Fn(S::Vector, S::Vector) -> S::Vector,
) -> S::Vector {
    let mut quads = [[0.0; QUAD]; MAX_LANES / QUAD];
    s.store(quads.as_flattened_mut(), 0, vector);
    let mut joined = s.splat_quad(&quads[0]);
    for quad in &quads[1..S::LANES / QUAD] {
        joined = join(joined, s.splat_quad(quad));
    }
    joined
}

#[inline(always)]
fn first_quad<S: Simd>(s: S, vector: S::Vector) -> [f32; QUAD] {
    let mut quads = [[0.0; QUAD]; MAX_LANES / QUAD];
    s.store(quads.as_flattened_mut(), 0, vector);
    quads[0]
}
