//! The gradient of the bias, in a pass of its own.
//!
//! A call owns a patch of `d_bias` and recomputes every score that the patch was added to. That costs
//! two more products than fusing it would, but needs no f32 copy of `d_bias` and no turns.

use core::ops::Range;

use super::rows::Span;
use super::score_gradients::{Of, ScoreGradients};
use super::sequence::{overlap, pieces};
use super::{Sequence, Tiling, Upstream};
use crate::TensorMut;
use crate::simd::Simd;
use crate::tile::{Arena, Tile};

/// A patch of one matrix of a bias's gradient: at most a block's rows by a tile's keys, starting at a
/// multiple of each.
#[derive(Clone, Debug)]
pub struct BiasPatch<'a> {
    /// `[queries, 1, keys]`. An axis of size 1 is one that the bias broadcasts along.
    pub d_bias: TensorMut<'a>,
    /// The queries of the patch.
    pub queries: Range<usize>,
    /// The keys of the patch.
    pub keys: Range<usize>,
    /// The heads that the matrix is added to.
    pub heads: Range<usize>,
}

pub(crate) struct Workspace<'a> {
    scores: ScoreGradients<'a>,
    /// For each strip of a block, a tile laid out as its scores are.
    sums: Tile<'a>,
    row: Tile<'a>,
}

impl<'a> Workspace<'a> {
    pub(super) fn new(tiling: &Tiling, arena: &mut Arena<'a>) -> Self {
        Self {
            scores: ScoreGradients::new(tiling, arena),
            sums: arena.tile(tiling.rows.div_ceil(tiling.strip) * tiling.keys, tiling.strip),
            row: arena.tile(1, tiling.keys),
        }
    }

    /// Adds the gradients of one head's scores; those of different blocks and tiles land on each other.
    fn add<S: Simd>(
        &mut self,
        s: S,
        (sequence, upstream): (&Sequence<'_>, &Upstream<'_>),
        tiling: &Tiling,
        head: usize,
        (queries, keys): (Range<usize>, Range<usize>),
    ) {
        let kv_head = head / sequence.group();
        for queries in pieces(queries, tiling.rows) {
            let seen = sequence.keys_seen(queries.clone(), &keys);
            if seen.is_empty() {
                continue;
            }
            let rows = Span::of_head(head, queries);
            self.scores.load(s, sequence, upstream, rows);
            for tile in pieces(seen, tiling.keys) {
                for (index, strip) in rows.parts(tiling.strip).enumerate() {
                    if let Some(visit) =
                        self.scores.scorer.visit(s, sequence, strip, kv_head, &tile)
                    {
                        self.scores.compute(s, sequence, strip, &visit, Of::Bias);
                        let keys = visit.keys;
                        let mut sums =
                            self.sums.below(index * tiling.keys + keys.start % tiling.keys);
                        for key in 0..keys.len() {
                            let spare = strip.len..strip.len.next_multiple_of(S::LANES);
                            self.scores.gradients.row_mut(key)[spare].fill(0.0);
                        }
                        sums.add(s, &self.scores.gradients, keys.len(), strip.len);
                    }
                }
            }
        }
    }
}

pub(crate) fn run<'a, S: Simd>(
    s: S,
    sequences: &mut dyn Iterator<Item = (Sequence<'a>, Upstream<'a>)>,
    tiling: &Tiling,
    patch: &BiasPatch<'_>,
    scratch: &mut [f32],
) {
    let mut workspace = Workspace::new(tiling, &mut Arena::new(scratch));
    let [over_queries, _, over_keys] = patch.d_bias.shape().map(|size| size == 1);
    workspace.sums.data.fill(0.0);
    for (sequence, upstream) in sequences {
        let reach = |all: Range<usize>, summed, own| if summed { all } else { overlap(&all, own) };
        let queries = reach(0..sequence.queries(), over_queries, &patch.queries);
        let keys = reach(0..sequence.keys(), over_keys, &patch.keys);
        for head in patch.heads.clone() {
            workspace.add(s, (&sequence, &upstream), tiling, head, (queries.clone(), keys.clone()));
        }
    }

    let Workspace { sums, mut row, .. } = workspace;
    let at = |query: usize, key: usize| {
        sums.row(query / tiling.strip * tiling.keys + key)[query % tiling.strip]
    };
    for (index, query) in patch.queries.clone().enumerate() {
        let first = (index / tiling.strip * tiling.keys) * sums.pitch + index % tiling.strip;
        for (key, value) in row.data[..patch.keys.len()].iter_mut().enumerate() {
            *value = if over_queries || over_keys {
                let queries = if over_queries { 0..tiling.rows } else { index..index + 1 };
                let keys = if over_keys { 0..tiling.keys } else { key..key + 1 };
                let terms = queries.flat_map(|query| keys.clone().map(move |key| at(query, key)));
                terms.map(f64::from).sum::<f64>() as f32
            } else {
                sums.data[first + key * sums.pitch]
            };
        }
        let values = &row.row_mut(0)[..patch.keys.len()];
        s.enter(
            #[inline(always)]
            || patch.d_bias.write(s, (query, 0), patch.keys.start, values),
        );
    }
}
