//! The forward pass: an online softmax over tiles of keys.

use super::keys::{KeyTile, Visit};
use super::rows::Span;
use super::scores::Scorer;
use super::sequence::pieces;
use super::{Block, Sequence, Tiling};
use crate::cache::codec;
use crate::lookahead::{Lookahead, Run};
use crate::math::exp;
use crate::product::{self, Extent, add_transposed};
use crate::simd::{MAX_LANES, Simd};
use crate::stream::{self, STREAMED_KEYS};
use crate::tile::{Arena, Tile};
use crate::{Kv, TensorMut};

/// Where a sequence's results go.
#[derive(Clone, Copy, Debug)]
pub struct Outputs<'a> {
    /// `[queries, heads, value_dim]`.
    pub out: TensorMut<'a>,
    /// The natural log-sum-exp, `[queries, heads, 1]`.
    pub lse: Option<TensorMut<'a>>,
}

pub(crate) struct Workspace<'a> {
    scorer: Scorer<'a>,
    v: KeyTile<'a>,
    scores: Tile<'a>,
    state: State<'a>,
}

/// The softmax so far, for each row of a block.
struct State<'a> {
    maxima: &'a mut [f32],
    /// The sums of the weights, which are relative to the maxima.
    totals: &'a mut [f32],
    /// The sums of the weighted values.
    values: Tile<'a>,
    /// What a rise of the maximum has just done to a strip's earlier weights.
    decays: &'a mut [f32],
}

impl<'a> Workspace<'a> {
    #[inline]
    pub(super) fn new(tiling: &Tiling, arena: &mut Arena<'a>) -> Self {
        Self {
            scorer: Scorer::new(tiling, arena),
            v: KeyTile::new(tiling, tiling.value_dim, arena),
            scores: arena.tile(tiling.keys, tiling.strip),
            state: State::new(tiling, arena),
        }
    }

    /// Takes the block's keys into the state. `out` is where the results will go.
    fn attend<S: Simd>(
        &mut self,
        s: S,
        sequence: &Sequence<'_>,
        tiling: &Tiling,
        block: &Block,
        out: Run,
    ) {
        let heads = Span::of_kv_heads(sequence, tiling, block);
        let mut queries = 0..0;
        for (_, rows) in heads.clone() {
            self.state.reset(rows);
            self.scorer.load(s, sequence, rows);
            queries = rows.queries();
        }
        // With few rows, reading is most of the work.
        let tile_keys = tiling.keys.min(if sequence.has_few_rows() {
            stream::tile_keys(sequence.head_dim() * sequence.k.format().bits() / 8)
        } else if sequence.rows() <= MAX_LANES && !sequence.batch_invariant {
            STREAMED_KEYS
        } else {
            usize::MAX
        });
        let rows = block.rows.len();
        let products = product::blocks::<S>(tile_keys, rows)
            + product::blocks::<S>(rows, sequence.value_dim());
        // Heads that lie side by side are fetched together, in the order in which they lie.
        let side_by_side =
            sequence.k.has_heads_side_by_side() && sequence.v.has_heads_side_by_side();
        let fetched = if side_by_side { block.kv_heads.len() } else { 1 };

        let seen = sequence.keys_seen(queries, &block.keys);
        for tile in pieces(seen.clone(), tile_keys) {
            let next = tile.end..seen.end.min(tile.end + tile_keys);
            for (kv_head, rows) in heads.clone() {
                if !side_by_side || kv_head == block.kv_heads.start {
                    let run = |kv: &Kv<'_>| kv.run(s, next.clone(), kv_head..kv_head + fetched);
                    let values = if next.is_empty() { out } else { run(&sequence.v) };
                    self.scorer.ahead =
                        Lookahead::new(run(&sequence.k), values, products * fetched);
                }
                for strip in rows.parts(tiling.strip) {
                    if let Some(visit) = self.scorer.visit(s, sequence, strip, kv_head, &tile) {
                        self.meet(s, sequence, strip, &visit);
                    }
                }
            }
        }
    }

    fn meet<S: Simd>(&mut self, s: S, sequence: &Sequence<'_>, strip: Span, visit: &Visit) {
        self.scorer.score(s, sequence, strip, visit, &mut self.scores, None);
        self.state.weigh(s, strip, visit.keys.len(), &mut self.scores);
        self.scorer.drop_out(s, sequence, strip, &visit.keys, &mut self.scores);

        let (weights, decays) = (&self.scores, &mut self.state.decays[..strip.len]);
        let (out, ahead) = (&mut self.state.values.below(strip.offset), &mut self.scorer.ahead);
        if sequence.has_few_rows() {
            self.v.streamed(s, &sequence.v, visit, |v, skipped| {
                v.add_weighted(s, weights.rows_from(skipped), decays, out, &mut ahead.values);
                decays.fill(1.0);
            });
        } else {
            let extent =
                Extent { rows: strip.len, columns: sequence.value_dim(), depth: visit.keys.len() };
            let v = self.v.copied(s, &sequence.v, visit);
            add_transposed(s, extent, (weights.rows_from(0), v), out, Some(decays), ahead);
        }
    }
}

impl<'a> State<'a> {
    #[inline]
    fn new(tiling: &Tiling, arena: &mut Arena<'a>) -> Self {
        Self {
            maxima: arena.floats(tiling.padded_rows()),
            totals: arena.floats(tiling.padded_rows()),
            values: arena.tile(tiling.rows, tiling.value_dim),
            decays: arena.floats(tiling.strip),
        }
    }

    fn reset(&mut self, rows: Span) {
        let lanes = rows.offset..rows.indices().end.next_multiple_of(MAX_LANES);
        self.maxima[lanes.clone()].fill(f32::NEG_INFINITY);
        self.totals[lanes].fill(0.0);
        self.values.fill(rows.indices(), 0.0);
    }

    /// Turns a strip's scores into weights, and takes them into the maxima and totals.
    fn weigh<S: Simd>(&mut self, s: S, strip: Span, keys: usize, scores: &mut Tile<'_>) {
        s.enter(
            #[inline(always)]
            || {
                for lane in s.steps(strip.len) {
                    let (row, mut scores) = (strip.offset + lane, scores.column(s, lane, keys));
                    let before = s.load(self.maxima, row);
                    let mut highs = [before; 4];
                    for key in (0..keys / 4).map(|index| 4 * index) {
                        for (step, high) in highs.iter_mut().enumerate() {
                            *high = s.max(*high, scores.get(key + step));
                        }
                    }
                    let mut high = s.max(s.max(highs[0], highs[1]), s.max(highs[2], highs[3]));
                    for key in keys - keys % 4..keys {
                        high = s.max(high, scores.get(key));
                    }
                    // While a row has seen no key, -inf minus itself must not make NaN.
                    let base = s.if_less(high, s.splat(f32::MIN), s.zero(), high);
                    let mut total = s.zero();
                    for key in 0..keys {
                        let weight = exp(s, s.sub(scores.get(key), base));
                        total = s.add(total, weight);
                        scores.set(key, weight);
                    }
                    let decay = exp(s, s.sub(before, base));
                    s.store(self.decays, lane, decay);
                    s.store(self.maxima, row, high);
                    s.store(self.totals, row, s.mul_add(s.load(self.totals, row), decay, total));
                }
            },
        );
    }

    /// Takes in a row's softmax over other keys; `values` has been read into whole vectors.
    #[inline(always)]
    fn absorb<S: Simd>(&mut self, s: S, row: usize, (maximum, total): (f32, f32), values: &[f32]) {
        let (mine, theirs) = self.raise(row, maximum, total);
        let sums = self.values.row_mut(row);
        for at in s.steps(values.len()) {
            let added = s.mul(s.load(values, at), s.splat(theirs));
            s.store(sums, at, s.mul_add(s.load(sums, at), s.splat(mine), added));
        }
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

    fn finish<S: Simd>(
        &mut self,
        s: S,
        sequence: &Sequence<'_>,
        rows: Span,
        outputs: &Outputs<'_>,
    ) {
        let columns = sequence.value_dim();
        let factor =
            rows.rows().next().map_or(1.0, |(_, head)| sequence.factor(2, head / sequence.group()));
        s.enter(
            #[inline(always)]
            || {
                for (index, row) in rows.indices().zip(rows.rows()) {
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
                    outputs.out.write(s, row, 0, &values[..sequence.v.shape()[2]]);
                    if let Some(lse) = &outputs.lse {
                        lse.set(row, 0, self.maxima[index] + libm::logf(total));
                    }
                }
            },
        );
    }
}

pub(crate) fn run<S: Simd>(
    s: S,
    sequence: &Sequence<'_>,
    tiling: &Tiling,
    block: &Block,
    outputs: &Outputs<'_>,
    scratch: &mut [f32],
) {
    let mut workspace = Workspace::new(tiling, &mut Arena::new(scratch));
    let heads = Span::of_kv_heads(sequence, tiling, block);
    let out =
        heads.clone().next().map_or(Run::EMPTY, |(_, rows)| rows.run_of(outputs.out.written()));
    workspace.attend(s, sequence, tiling, block, out);
    heads.for_each(|(_, rows)| workspace.state.finish(s, sequence, rows, outputs));
}

/// A share holds a row's weighted values, then its maximum and its total. Keeping those two apart, and
/// not as a log-sum-exp, loses nothing when the scores are large.
pub(crate) fn run_share<S: Simd>(
    s: S,
    sequence: &Sequence<'_>,
    tiling: &Tiling,
    block: &Block,
    (shares, share): (&TensorMut<'_>, usize),
    scratch: &mut [f32],
) {
    let mut workspace = Workspace::new(tiling, &mut Arena::new(scratch));
    workspace.attend(s, sequence, tiling, block, Run::EMPTY);
    let (mut state, columns) = (workspace.state, sequence.value_dim());
    for (kv_head, rows) in Span::of_kv_heads(sequence, tiling, block) {
        let share = sequence.shares_of(kv_head, shares).start + share;
        let places = block.rows.clone().map(|row| (row, share));
        state.values.below(rows.offset).store(s, shares, places.clone(), columns);
        for (index, place) in rows.indices().zip(places) {
            shares.set(place, columns, state.maxima[index]);
            shares.set(place, columns + 1, state.totals[index]);
        }
    }
}

pub(crate) fn join_shares<S: Simd>(
    s: S,
    sequence: &Sequence<'_>,
    tiling: &Tiling,
    block: &Block,
    (shares, outputs): (&TensorMut<'_>, &Outputs<'_>),
    scratch: &mut [f32],
) {
    let Workspace { mut state, scorer, .. } = Workspace::new(tiling, &mut Arena::new(scratch));
    let (kv_head, rows) = Span::of_block(sequence, block);
    let (own, shares, columns) =
        (sequence.shares_of(kv_head, shares), shares.written(), sequence.value_dim());
    let values = &mut scorer.staging.data[..columns.next_multiple_of(S::LANES)];
    values.fill(0.0);
    state.reset(rows);
    s.enter(
        #[inline(always)]
        || {
            for (index, row) in block.rows.clone().enumerate() {
                for at in own.clone().map(|share| (row, share)) {
                    shares.read(s, at, 0, &mut values[..columns]);
                    let softmax = (shares.get(at, columns), shares.get(at, columns + 1));
                    state.absorb(s, index, softmax, values);
                }
            }
        },
    );
    state.finish(s, sequence, rows, outputs);
}
