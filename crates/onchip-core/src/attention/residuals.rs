//! What rounding to f32 took from a large log-sum-exp.
//!
//! The backward pass recomputes each weight as `exp(score - lse)`, so an error in `lse` scales a whole
//! row. At 10,000 that is 0.05%; under a bias of `f32::MIN` the number of keys is lost altogether. Adding
//! the weights up once more finds the error. That takes a product, so only such rows pay for it.

use super::rows::Span;
use super::scores::Scorer;
use super::sequence::pieces;
use super::{Block, Sequence, Tiling};
use crate::math::exp;
use crate::simd::Simd;
use crate::tile::Arena;
use crate::{Format, Tensor, TensorMut};

/// Whether rounding a log-sum-exp of this size can show in gradients of `format`.
fn is_coarse(lse: f32, format: Format) -> bool {
    let limit = if format == Format::F32 { 32.0 } else { 2048.0 };
    (limit..f32::INFINITY).contains(&lse.abs())
}

/// Whether any element of `lse` calls for [residuals](crate::Upstream::residuals), given the format of `q`.
pub fn needs_residuals(lse: &Tensor<'_>, format: Format) -> bool {
    let [tokens, heads, columns] = lse.shape();
    let mut rows = (0..tokens).flat_map(|token| (0..heads).map(move |head| (token, head)));
    columns > 0
        && rows.any(|row| (0..columns).any(|column| is_coarse(lse.get(row, column), format)))
}

pub(crate) fn run<S: Simd>(
    s: S,
    (sequence, lse): (&Sequence<'_>, &Tensor<'_>),
    tiling: &Tiling,
    block: &Block,
    residuals: &TensorMut<'_>,
    scratch: &mut [f32],
) {
    // Less than the backward pass takes.
    let arena = &mut Arena::new(scratch);
    let (mut scorer, mut scores) =
        (Scorer::new(tiling, arena), arena.tile(tiling.keys, tiling.strip));
    let (bases, totals) = (arena.floats(tiling.padded_rows()), arena.floats(tiling.padded_rows()));

    let (kv_head, rows) = Span::of_block(sequence, block);
    bases.fill(f32::INFINITY);
    totals.fill(0.0);
    for (base, lse) in bases.iter_mut().zip(rows.rows().map(|row| lse.get(row, 0))) {
        if is_coarse(lse, sequence.q.format()) {
            *base = lse;
        }
    }
    let wanted = |rows: &Span| bases[rows.offset..][..rows.len].iter().any(|base| base.is_finite());
    if wanted(&rows) {
        scorer.load(s, sequence, rows);
        for tile in pieces(sequence.keys_seen(rows.queries(), &(0..sequence.keys())), tiling.keys) {
            for strip in rows.parts(tiling.strip).filter(wanted) {
                let Some(visit) = scorer.visit(s, sequence, strip, kv_head, &tile) else {
                    continue;
                };
                scorer.score(s, sequence, strip, &visit, &mut scores, None);
                s.enter(
                    #[inline(always)]
                    || {
                        for lane in s.steps(strip.len) {
                            let (row, keys) = (strip.offset + lane, visit.keys.len());
                            let (scores, base) = (scores.column(s, lane, keys), s.load(bases, row));
                            let mut total = s.zero();
                            for key in 0..keys {
                                total = s.add(total, exp(s, s.sub(scores.get(key), base)));
                            }
                            s.store(totals, row, s.add(s.load(totals, row), total));
                        }
                    },
                );
            }
        }
    }
    for ((row, &base), &total) in rows.rows().zip(&*bases).zip(&*totals) {
        let sink = sequence.sinks.map_or(0.0, |sinks| libm::expf(sinks.get((0, row.1), 0) - base));
        let residual = libm::logf(total + sink);
        // More than rounding can explain means that `lse` was merged over other keys too, as is allowed.
        let is_rounding = base.is_finite() && residual.abs() <= base.abs() * f32::EPSILON;
        residuals.set(row, 0, if is_rounding { residual } else { 0.0 });
    }
}
