//! The forward pass: an online softmax over tiles of keys.

use core::ops::Range;

use super::keys::{KeyTile, Visit};
use super::rows::Span;
use super::scores::Scorer;
use super::sequence::pieces;
use super::softmax::State;
use super::{Block, Sequence, Tiling};
use crate::lookahead::{Lookahead, Run};
use crate::product::{self, Extent, add_transposed};
use crate::simd::{MAX_LANES, QUAD, Simd};
use crate::stream::{self, STREAMED_KEYS};
use crate::sweep::GROUP;
use crate::tensor::Rows;
use crate::tile::{Arena, Tile};
use crate::{Kv, TensorMut};

/// The keys in a tile that only one vector of rows meets.
const SHORT_TILE: usize = 32;

/// Where a sequence's results go.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Outputs<'a> {
    /// `[queries, heads, value_dim]`.
    pub out: TensorMut<'a>,
    /// The natural log-sum-exp, `[queries, heads, 1]`.
    pub lse: Option<TensorMut<'a>>,
}

impl<'a> Outputs<'a> {
    /// The output and, if it is wanted, the log-sum-exp.
    pub const fn new(out: TensorMut<'a>, lse: Option<TensorMut<'a>>) -> Self {
        Self { out, lse }
    }
}

/// What becomes of a block's softmax.
#[derive(Clone, Copy)]
pub(crate) enum Ending<'a> {
    Outputs(&'a Outputs<'a>),
    /// A share holds a row's weighted values, then its maximum and its total. Keeping those two apart, and
    /// not as a log-sum-exp, loses nothing when the scores are large.
    Share {
        shares: &'a TensorMut<'a>,
        share: usize,
        extends: bool,
    },
}

pub(crate) struct Workspace<'a> {
    scorer: Scorer<'a>,
    v: KeyTile<'a>,
    scores: Tile<'a>,
    state: State<'a>,
}

impl<'a> Workspace<'a> {
    #[inline]
    pub(super) const fn new(tiling: &Tiling, arena: &mut Arena<'a>) -> Self {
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
        let can_sweep = sequence.can_sweep::<S>();
        let tile_keys = tiling.keys.min(if can_sweep {
            STREAMED_KEYS
        } else if sequence.has_few_rows() {
            stream::tile_keys::<S>(sequence.head_dim() * sequence.k.format().bits() / 8)
        } else if sequence.rows() <= MAX_LANES && !sequence.batch_invariant {
            SHORT_TILE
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

        let seen = sequence.keys_seen(queries.clone(), &block.keys);
        let plain = match sequence.has_few_rows() && sequence.has_plain_scores() {
            true => sequence.keys_shared(queries, &seen),
            false => 0..0,
        };
        if sequence.has_few_rows() && side_by_side && !can_sweep {
            let first = seen.start..seen.end.min(seen.start + tile_keys);
            sequence.k.run(s, first.clone(), block.kv_heads.clone()).finish(s);
            sequence.v.run(s, first, block.kv_heads.clone()).finish(s);
        }
        for tile in pieces(seen.clone(), tile_keys) {
            let is_plain = plain.start <= tile.start && tile.end <= plain.end;
            if can_sweep && is_plain && tile.len().is_multiple_of(GROUP) {
                if let Some((_, strip)) = heads.clone().next() {
                    self.sweep(s, (sequence, tiling), strip, (&tile, &block.kv_heads));
                }
                continue;
            }
            let next = tile.end..seen.end.min(tile.end + tile_keys);
            for (kv_head, rows) in heads.clone() {
                if !side_by_side || kv_head == block.kv_heads.start {
                    let run = |kv: &Kv<'_>| kv.run(s, next.clone(), kv_head..kv_head + fetched);
                    let values = if next.is_empty() { out } else { run(&sequence.v) };
                    self.scorer.ahead =
                        Lookahead::new(run(&sequence.k), values, products * fetched);
                }
                if is_plain {
                    let visit = Visit { kv_head, tile: tile.clone(), keys: tile.clone() };
                    self.meet_in_quads(s, sequence, rows, &visit);
                    continue;
                }
                for strip in rows.parts(tiling.strip) {
                    if let Some(visit) = self.scorer.visit(s, sequence, strip, kv_head, &tile) {
                        self.meet(s, sequence, strip, &visit);
                    }
                }
            }
        }
    }

    /// [`meet`](Self::meet) for few rows that see every key plainly. With several keys in each vector of
    /// scores, the softmax wastes few lanes.
    fn meet_in_quads<S: Simd>(
        &mut self,
        s: S,
        sequence: &Sequence<'_>,
        strip: Span,
        visit: &Visit,
    ) {
        for first in (0..strip.len).step_by(QUAD) {
            let (rows, row) = (first..strip.len.min(first + QUAD), strip.offset + first);
            let (count, scores) = (rows.len(), &mut *self.scores.data);
            self.scorer.score_quads(s, sequence, (strip, rows), visit, scores);
            let decays = self.state.weigh_quads(s, row, visit.keys.len(), scores);
            let (out, ahead) = (&mut self.state.values.below(row), &mut self.scorer.ahead.values);
            self.v.streamed(s, &sequence.v, visit, |v, _| {
                v.add_weighted(s, Rows::over(scores, QUAD), &decays[..count], out, ahead);
            });
        }
    }

    /// [`meet_in_quads`](Self::meet_in_quads) for several KV heads at once. `strip` is the first one's.
    fn sweep<S: Simd>(
        &mut self,
        s: S,
        (sequence, tiling): (&Sequence<'_>, &Tiling),
        strip: Span,
        (keys, kv_heads): (&Range<usize>, &Range<usize>),
    ) {
        let rows = (0..kv_heads.len()).map(|head| strip.offset + head * tiling.strip);
        let mut scores = self.scorer.sweep_quads(s, sequence, strip, (keys, kv_heads));
        for (head, row) in rows.clone().enumerate() {
            let decays = self.state.weigh_quads(s, row, keys.len(), scores.of(head));
            self.state.keep_decays(row, decays);
        }
        let v = sequence.v.sweep::<S>((keys, kv_heads), (&sequence.k, keys.end, kv_heads.start));
        v.weigh(s, (&mut scores, strip.len), &mut self.state.spare_rows(strip, tiling.strip));
        rows.for_each(|row| {
            self.state.add_spare_rows(s, row..row + strip.len, sequence.value_dim())
        });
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

impl Ending<'_> {
    pub(super) fn write<S: Simd>(
        self,
        s: S,
        (sequence, tiling, block): (&Sequence<'_>, &Tiling, &Block),
        state: &mut State<'_>,
    ) {
        for (kv_head, rows) in Span::of_kv_heads(sequence, tiling, block) {
            match self {
                Self::Outputs(outputs) => state.finish(s, sequence, rows, outputs),
                Self::Share { shares, share, extends } => {
                    let share = sequence.shares_of(kv_head, shares).start + share;
                    let places = block.rows.clone().map(|row| (row, share));
                    let columns = sequence.value_dim();
                    for (index, place) in rows.indices().zip(places.clone()).filter(|_| extends) {
                        state.absorb(s, index, shares.written(), place);
                    }
                    state.values.below(rows.offset).store(s, shares, places.clone(), columns);
                    for (index, place) in rows.indices().zip(places) {
                        shares.set(place, columns, state.maxima[index]);
                        shares.set(place, columns + 1, state.totals[index]);
                    }
                }
            }
        }
    }
}

pub(crate) fn run<S: Simd>(
    s: S,
    (sequence, tiling, block): (&Sequence<'_>, &Tiling, &Block),
    ending: Ending<'_>,
    scratch: &mut [f32],
) {
    assert!(!tiling.int8, "an int8 tiling needs a sequence with int8 set");
    let mut workspace = Workspace::new(tiling, &mut Arena::new(scratch));
    let out = match (ending, Span::of_kv_heads(sequence, tiling, block).next()) {
        (Ending::Outputs(outputs), Some((_, rows))) => rows.run_of(outputs.out.written()),
        _ => Run::EMPTY,
    };
    workspace.attend(s, sequence, tiling, block, out);
    ending.write(s, (sequence, tiling, block), &mut workspace.state);
}

/// Joins all the block's shares, in their order.
pub(crate) fn join_shares<S: Simd>(
    s: S,
    (sequence, tiling, block): (&Sequence<'_>, &Tiling, &Block),
    shares: &TensorMut<'_>,
    ending: Ending<'_>,
    scratch: &mut [f32],
) {
    let mut state = State::new(tiling, &mut Arena::new(scratch));
    let (kv_head, rows) = Span::of_block(sequence, block);
    state.reset(rows);
    for (index, row) in block.rows.clone().enumerate() {
        for share in sequence.shares_of(kv_head, shares) {
            state.absorb(s, index, shares.written(), (row, share));
        }
    }
    ending.write(s, (sequence, tiling, block), &mut state);
}
