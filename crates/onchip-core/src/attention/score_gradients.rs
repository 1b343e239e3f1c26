//! The weights and the gradients of the scores, recomputed a strip at a time.

use super::keys::{KeyTile, Visit};
use super::rows::{Columns, Span};
use super::scores::Scorer;
use super::{Sequence, Tiling};
use crate::Tensor;
use crate::math::exp;
use crate::product::{Extent, Then, multiply};
use crate::simd::{MAX_LANES, Simd};
use crate::tile::{Arena, Tile};

/// What the forward pass returned for a sequence, and the gradients that came back.
#[derive(Clone, Copy, Debug)]
pub struct Upstream<'a> {
    /// `[queries, heads, value_dim]`.
    pub out: Tensor<'a>,
    /// `[queries, heads, 1]`.
    pub lse: Tensor<'a>,
    /// Shaped as `out` is.
    pub d_out: Tensor<'a>,
    /// Shaped as `lse` is.
    pub d_lse: Option<Tensor<'a>>,
    /// What rounding took from `lse`, from [`Kernels::residuals`](crate::Kernels::residuals).
    pub residuals: Option<Tensor<'a>>,
}

/// The point in the making of a score at which its gradient is taken.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Of {
    Bias,
    /// `q.k`, before the scale and the cap.
    DotProduct,
}

pub(super) struct ScoreGradients<'a> {
    pub scorer: Scorer<'a>,
    v: KeyTile<'a>,
    d_out: Columns<'a>,
    /// A vector's worth of outputs, transposed.
    out: Tile<'a>,
    /// For each row; +inf stands for -inf, which makes every weight 0.
    lse: &'a mut [f32],
    residuals: &'a mut [f32],
    /// For each row, what the softmax takes off every weight's gradient: `d_out.out - d_lse`.
    deltas: &'a mut [f32],
    cap_slopes: Tile<'a>,
    /// Before dropout.
    pub weights: Tile<'a>,
    pub gradients: Tile<'a>,
}

impl<'a> ScoreGradients<'a> {
    pub fn new(tiling: &Tiling, arena: &mut Arena<'a>) -> Self {
        Self {
            scorer: Scorer::new(tiling, arena),
            v: KeyTile::new(tiling, tiling.value_dim, arena),
            d_out: Columns::new(tiling, tiling.value_dim, arena),
            out: arena.tile(tiling.value_dim.next_multiple_of(MAX_LANES), MAX_LANES),
            lse: arena.floats(tiling.padded_rows()),
            residuals: arena.floats(tiling.padded_rows()),
            deltas: arena.floats(tiling.padded_rows()),
            cap_slopes: arena.tile(tiling.keys, tiling.strip),
            weights: arena.tile(tiling.keys, tiling.strip),
            gradients: arena.tile(tiling.keys, tiling.strip),
        }
    }

    pub fn load<S: Simd>(
        &mut self,
        s: S,
        sequence: &Sequence<'_>,
        upstream: &Upstream<'_>,
        block: Span,
    ) {
        assert!(sequence.int8.is_none(), "integer products have no backward pass");
        let is_plain = sequence.rope.is_none() && sequence.factors.iter().all(Option::is_none);
        assert!(
            is_plain && !sequence.k.format().is_coded() && !sequence.v.format().is_coded(),
            "a cache has no backward pass"
        );
        self.v.clear();
        self.scorer.load(s, sequence, block);
        let (staging, length) = (&mut self.scorer.staging, sequence.value_dim());

        for lanes in block.parts(S::LANES) {
            staging.load(s, &upstream.d_out, lanes.rows());
            self.d_out.set(s, lanes, staging, length);
            staging.load(s, &upstream.out, lanes.rows());
            staging.fill(lanes.len..S::LANES, 0.0);
            self.out.set_columns(s, 0, staging, length);
            let (mut d_out, lane) = self.d_out.around(lanes);
            s.enter(
                #[inline(always)]
                || {
                    // Summed as `d_out.v` is, so that the two cancel exactly when one key has all the weight.
                    let (d_out, out) =
                        (d_out.column(s, lane, length), self.out.column(s, 0, length));
                    let mut sum = s.zero();
                    for index in 0..length {
                        sum = s.mul_add(out.get(index), d_out.get(index), sum);
                    }
                    s.store(self.deltas, lanes.offset, sum);
                },
            );
        }
        self.lse[block.len..].fill(f32::INFINITY);
        self.residuals.fill(0.0);
        for (index, row) in block.rows().enumerate() {
            let lse = upstream.lse.get(row, 0);
            self.lse[index] = if lse == f32::NEG_INFINITY { f32::INFINITY } else { lse };
            if let Some(residuals) = &upstream.residuals {
                self.residuals[index] = residuals.get(row, 0);
            }
            if let Some(d_lse) = &upstream.d_lse {
                self.deltas[index] -= d_lse.get(row, 0);
            }
        }
    }

    /// Whether the forward pass found nothing for this row of the block to attend to.
    pub fn saw_nothing(&self, row: usize) -> bool {
        self.lse[row] == f32::INFINITY
    }

    /// Fills `weights` and `gradients`, one key to a row.
    pub fn compute<S: Simd>(
        &mut self,
        s: S,
        sequence: &Sequence<'_>,
        strip: Span,
        visit: &Visit,
        of: Of,
    ) {
        let capped = of == Of::DotProduct && sequence.softcap.is_some();
        let cap_slopes = capped.then_some(&mut self.cap_slopes);
        self.scorer.score(s, sequence, strip, visit, &mut self.weights, cap_slopes);

        let keys = visit.keys.len();
        let extent = Extent { rows: keys, columns: strip.len, depth: sequence.value_dim() };
        let v = self.v.copied(s, &sequence.v, visit);
        multiply(
            s,
            extent,
            (v, self.d_out.strip(strip)),
            &mut self.gradients,
            Then::Store(1.0),
            &mut self.scorer.ahead,
        );
        self.scorer.drop_out(s, sequence, strip, &visit.keys, &mut self.gradients);

        let scale = if of == Of::DotProduct { sequence.scale } else { 1.0 };
        s.enter(
            #[inline(always)]
            || {
                let (scale, least) = (s.splat(scale), s.splat(f32::MIN_POSITIVE));
                for lane in s.steps(strip.len) {
                    let lse = s.load(self.lse, strip.offset + lane);
                    let residual = s.load(self.residuals, strip.offset + lane);
                    let delta = s.load(self.deltas, strip.offset + lane);
                    let mut weights = self.weights.column(s, lane, keys);
                    let mut gradients = self.gradients.column(s, lane, keys);
                    let cap_slopes = self.cap_slopes.column(s, lane, keys);
                    for key in 0..keys {
                        let weight = exp(s, s.sub(s.sub(weights.get(key), lse), residual));
                        let mut slope = s.mul(s.sub(gradients.get(key), delta), scale);
                        if capped {
                            slope = s.mul(slope, cap_slopes.get(key));
                        }
                        weights.set(key, weight);
                        // A hidden key has no gradient even if its value is NaN.
                        gradients
                            .set(key, s.if_less(weight, least, s.zero(), s.mul(weight, slope)));
                    }
                }
            },
        );
    }
}
