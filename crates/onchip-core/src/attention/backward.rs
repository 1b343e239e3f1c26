//! The backward pass. A block owns its queries' gradients, and takes turns to add to the keys'.

use core::ops::Range;

use super::rows::Span;
use super::score_gradients::{Of, ScoreGradients};
use super::sequence::{overlap, pieces};
use super::{Block, Sequence, Tiling, Upstream};
use crate::TensorMut;
use crate::product::{Extent, Then, add_transposed, multiply};
use crate::simd::Simd;
use crate::tile::{Arena, Tile};

/// Where a sequence's gradients go.
#[derive(Clone, Copy, Debug)]
pub struct Gradients<'a> {
    /// Shaped as `q` is.
    pub d_q: TensorMut<'a>,
    /// Shaped as `k` is.
    pub d_k: TensorMut<'a>,
    /// Shaped as `v` is.
    pub d_v: TensorMut<'a>,
    /// Room in f32, shaped as `k` and `v` are, for their gradients while more blocks are to come. Without
    /// it `d_k` and `d_v` hold the running sums, which is as accurate if they are f32.
    pub running_sums: Option<[TensorMut<'a>; 2]>,
    /// For a block that has only a share of the keys: f32 `[rows, kv_heads * shares, head_dim]` and its share's
    /// number. That is written in place of `d_q`.
    pub share: Option<(TensorMut<'a>, usize)>,
}

/// Orders the blocks of one KV head at each tile of keys, from the last block to the first. Sums then
/// round in the same way however the blocks are spread over threads.
pub trait Turns {
    /// Returns once `earlier` blocks have passed this tile on.
    fn take(&self, tile: usize, earlier: usize);
    /// Lets the next block have this tile.
    fn pass(&self, tile: usize);
}

/// The turns of one thread that runs the blocks in their order, and so never waits.
#[derive(Clone, Copy, Debug)]
pub struct InOrder;

impl Turns for InOrder {
    fn take(&self, _tile: usize, _earlier: usize) {}
    fn pass(&self, _tile: usize) {}
}

pub(crate) struct Workspace<'a> {
    scores: ScoreGradients<'a>,
    q: Tile<'a>,
    d_out: Tile<'a>,
    d_q: Tile<'a>,
    d_k: Tile<'a>,
    d_v: Tile<'a>,
}

impl<'a> Workspace<'a> {
    pub(super) fn new(tiling: &Tiling, arena: &mut Arena<'a>) -> Self {
        Self {
            scores: ScoreGradients::new(tiling, arena),
            q: arena.tile(tiling.rows, tiling.head_dim),
            d_out: arena.tile(tiling.rows, tiling.value_dim),
            d_q: arena.tile(tiling.rows, tiling.head_dim),
            d_k: arena.tile(tiling.keys, tiling.head_dim),
            d_v: arena.tile(tiling.keys, tiling.value_dim),
        }
    }

    fn load<S: Simd>(
        &mut self,
        s: S,
        sequence: &Sequence<'_>,
        upstream: &Upstream<'_>,
        rows: Span,
    ) {
        self.scores.load(s, sequence, upstream, rows);
        self.q.load(s, &sequence.q, rows.rows());
        self.d_out.load(s, &upstream.d_out, rows.rows());
        self.d_q.fill(0..rows.len, 0.0);
        // Padding may hold anything, and a weight of 0 would not keep NaN from the keys.
        for row in (0..rows.len).filter(|&row| self.scores.saw_nothing(row)) {
            self.q.fill(row..row + 1, 0.0);
            self.d_out.fill(row..row + 1, 0.0);
        }
    }

    /// Adds to `d_q`, and sets `d_k` and `d_v` to the block's part of the gradients of `tile`.
    fn meet<S: Simd>(
        &mut self,
        s: S,
        sequence: &Sequence<'_>,
        tiling: &Tiling,
        block: &Block,
        tile: &Range<usize>,
    ) {
        let (head_dim, value_dim) = (sequence.head_dim(), sequence.value_dim());
        let ((kv_head, rows), scores) = (Span::of_block(sequence, block), &mut self.scores);
        let seen = sequence.keys_seen(rows.queries(), tile);
        self.d_k.fill(0..tile.len(), 0.0);
        self.d_v.fill(0..tile.len(), 0.0);
        for strip in rows.parts(tiling.strip) {
            let Some(visit) = scores.scorer.visit(s, sequence, strip, kv_head, &seen) else {
                continue;
            };
            scores.compute(s, sequence, strip, &visit, Of::DotProduct);
            scores.scorer.drop_out(s, sequence, strip, &visit.keys, &mut scores.weights);

            let (weights, gradients) = (scores.weights.rows_from(0), scores.gradients.rows_from(0));
            let (keys, first_key) = (visit.keys.len(), visit.keys.start - tile.start);
            let ahead = &mut scores.scorer.ahead;
            let per_key = |columns| Extent { rows: keys, columns, depth: strip.len };
            let (d_out, d_v) = (self.d_out.rows_from(strip.offset), &mut self.d_v.below(first_key));
            multiply(s, per_key(value_dim), (weights, d_out), d_v, Then::Add(1.0), ahead);
            let (q, d_k) = (self.q.rows_from(strip.offset), &mut self.d_k.below(first_key));
            multiply(s, per_key(head_dim), (gradients, q), d_k, Then::Add(1.0), ahead);
            let k = scores.scorer.k.copied(s, &sequence.k, &visit);
            let per_query = Extent { rows: strip.len, columns: head_dim, depth: keys };
            add_transposed(
                s,
                per_query,
                (gradients, k),
                &mut self.d_q.below(strip.offset),
                None,
                ahead,
            );
        }
    }
}

pub(crate) fn run<S: Simd>(
    s: S,
    (sequence, upstream): (&Sequence<'_>, &Upstream<'_>),
    tiling: &Tiling,
    block: &Block,
    (gradients, turns): (&Gradients<'_>, &dyn Turns),
    scratch: &mut [f32],
) {
    let mut workspace = Workspace::new(tiling, &mut Arena::new(scratch));
    let (head, rows) = Span::of_block(sequence, block);
    let results = [gradients.d_k, gradients.d_v];
    let running = gradients.running_sums.unwrap_or(results);
    // The tiles that these queries reach, whole, so that each tile has one extent for every block.
    let tiles = |queries: Range<usize>| match sequence.keys_seen(queries, &block.keys) {
        seen if seen.is_empty() => block.keys.start..block.keys.start,
        seen => {
            let start = seen.start - seen.start % tiling.keys;
            overlap(&(start..seen.end.next_multiple_of(tiling.keys)), &block.keys)
        }
    };

    workspace.load(s, sequence, upstream, rows);
    for tile in pieces(tiles(rows.queries()), tiling.keys) {
        let queries =
            sequence.band.queries_seeing(tile.clone(), sequence.queries(), sequence.keys());
        let block_of = |row: usize| row / tiling.rows;
        let earlier = block_of(queries.end * sequence.group() - 1) - block_of(block.rows.start);
        let is_last = block_of(queries.start * sequence.group()) == block_of(block.rows.start);
        workspace.meet(s, sequence, tiling, block, &tile);
        turns.take(tile.start / tiling.keys, earlier);
        for (index, part) in [&mut workspace.d_k, &mut workspace.d_v].into_iter().enumerate() {
            let to = if is_last { &results[index] } else { &running[index] };
            let from = (earlier > 0).then_some(&running[index]);
            let spare = &mut *workspace.scores.scorer.staging.data;
            add_rows(s, part, tile.clone().map(|key| (key, head)), from, to, spare);
        }
        turns.pass(tile.start / tiling.keys);
    }

    for row in (0..rows.len).filter(|&row| workspace.scores.saw_nothing(row)) {
        workspace.d_q.fill(row..row + 1, 0.0);
    }
    let (d_q, head_dim) = (&workspace.d_q, sequence.head_dim());
    match &gradients.share {
        Some((shares, share)) => {
            let share = sequence.shares_of(head, shares).start + share;
            d_q.store(s, shares, block.rows.clone().map(|row| (row, share)), head_dim);
        }
        None => d_q.store(s, &gradients.d_q, rows.rows(), head_dim),
    }

    if block.rows.start == 0 {
        let reached = tiles(if rows.len == 0 { 0..0 } else { 0..sequence.queries() });
        for unseen in [block.keys.start..reached.start, reached.end..block.keys.end] {
            for (result, zeros) in results.iter().zip([&mut workspace.d_k, &mut workspace.d_v]) {
                for tile in pieces(unseen.clone(), tiling.keys) {
                    zeros.fill(0..tile.len(), 0.0);
                    zeros.store(s, result, tile.map(|key| (key, head)), result.shape()[2]);
                }
            }
        }
    }
}

/// Writes `part` plus the same rows of `from` to `to`.
fn add_rows<S: Simd>(
    s: S,
    part: &mut Tile<'_>,
    rows: impl Iterator<Item = (usize, usize)>,
    from: Option<&TensorMut<'_>>,
    to: &TensorMut<'_>,
    spare: &mut [f32],
) {
    let (from, to, columns) = (from.map(|from| *from.written()), *to, to.shape()[2]);
    spare[columns..columns.next_multiple_of(S::LANES)].fill(0.0);
    s.enter(
        #[inline(always)]
        || {
            for (index, (token, head)) in rows.enumerate() {
                let sums = part.row_mut(index);
                to.written().prefetch(s, (token + 4, head), 0..columns);
                if let Some(from) = &from {
                    from.read(s, (token, head), 0, &mut spare[..columns]);
                    for at in s.steps(columns) {
                        s.store(sums, at, s.add(s.load(sums, at), s.load(spare, at)));
                    }
                }
                to.write(s, (token, head), 0, &sums[..columns]);
            }
        },
    );
}

/// Adds up the shares of `d_q`, in their order.
pub(crate) fn join_shares<S: Simd>(
    s: S,
    sequence: &Sequence<'_>,
    tiling: &Tiling,
    block: &Block,
    (shares, d_q): (&TensorMut<'_>, &TensorMut<'_>),
    scratch: &mut [f32],
) {
    let Workspace { q: mut share, d_q: mut sums, .. } =
        Workspace::new(tiling, &mut Arena::new(scratch));
    let ((kv_head, rows), columns) = (Span::of_block(sequence, block), sequence.head_dim());
    sums.fill(0..rows.len, 0.0);
    for index in sequence.shares_of(kv_head, shares) {
        share.load(s, shares.written(), block.rows.clone().map(|row| (row, index)));
        sums.add(s, &share, rows.len, columns);
    }
    sums.store(s, d_q, rows.rows(), columns);
}

/// One sequence's part of the gradient of a head's sink.
pub(crate) fn sink_gradient<S: Simd>(
    s: S,
    (sequence, upstream): (&Sequence<'_>, &Upstream<'_>),
    head: usize,
    scratch: &mut [f32],
) -> f64 {
    let Some(sink) = sequence.sinks.map(|sinks| sinks.get((0, head), 0)) else { return 0.0 };
    let mut arena = Arena::new(scratch);
    let columns = sequence.value_dim();
    let (mut out, mut d_out) = (arena.tile(1, columns), arena.tile(1, columns));
    let mut sum = 0.0;
    for row in (0..sequence.queries()).map(|query| (query, head)) {
        let lse = upstream.lse.get(row, 0);
        if lse != f32::NEG_INFINITY {
            out.load(s, &upstream.out, [row].into_iter());
            d_out.load(s, &upstream.d_out, [row].into_iter());
            let products = out.data[..columns].iter().zip(&d_out.data[..columns]);
            let delta: f64 = products.map(|(&a, &b)| f64::from(a) * f64::from(b)).sum();
            let d_lse = upstream.d_lse.map_or(0.0, |d_lse| d_lse.get(row, 0));
            let residual = upstream.residuals.map_or(0.0, |residuals| residuals.get(row, 0));
            sum += libm::exp(f64::from(sink) - f64::from(lse) - f64::from(residual))
                * (f64::from(d_lse) - delta);
        }
    }
    sum
}
