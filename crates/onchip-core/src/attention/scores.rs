//! Scores with every option applied. All passes get them here, and so agree to the last bit.

use core::ops::Range;

use super::keys::{KeyTile, Visit};
use super::rows::{Columns, Span};
use super::sequence::FEW_ROWS;
use super::terms::Terms;
use super::{Sequence, Tiling};
use crate::DropoutStream;
use crate::cache::codec;
use crate::lookahead::Lookahead;
use crate::math::tanh;
use crate::product::{Extent, Then, multiply};
use crate::rope::Angles;
use crate::simd::{MAX_LANES, QUAD, Simd};
use crate::sweep::EachHead;
use crate::tile::{Arena, Tile};

/// A block's queries, and what turns them and a tile of keys into scores.
pub(super) struct Scorer<'a> {
    strip: usize,
    pub q: Columns<'a>,
    /// The queries of each strip as they are, when there are few.
    few_q: Tile<'a>,
    pub k: KeyTile<'a>,
    angles: Angles<'a>,
    terms: Terms<'a>,
    pub ahead: Lookahead,
    /// A vector's worth of rows on their way to being transposed.
    pub staging: Tile<'a>,
    /// For each row, how many queries it comes after the first of its strip.
    positions: &'a mut [f32],
    slopes: &'a mut [f32],
    query_words: &'a mut [u32],
    key_salts: &'a mut [u32],
}

impl<'a> Scorer<'a> {
    #[inline]
    pub const fn new(tiling: &Tiling, arena: &mut Arena<'a>) -> Self {
        let rows = tiling.padded_rows();
        // Integer products have keys of their own, and never take rows to be few.
        let float_columns = if tiling.int8 { 0 } else { tiling.head_dim };
        Self {
            strip: tiling.strip,
            q: Columns::new(tiling, tiling.head_dim, arena),
            few_q: arena.tile(rows / tiling.strip * FEW_ROWS, float_columns),
            k: KeyTile::new(tiling, float_columns, arena),
            angles: Angles::new(tiling.head_dim, arena),
            terms: Terms::new(tiling, arena),
            ahead: Lookahead::NONE,
            staging: arena.tile(MAX_LANES, tiling.widest()),
            positions: arena.floats(rows),
            slopes: arena.floats(rows),
            query_words: arena.words(rows),
            key_salts: arena.words(rows),
        }
    }

    pub fn load<S: Simd>(&mut self, s: S, sequence: &Sequence<'_>, block: Span) {
        self.k.clear();
        if sequence.has_few_rows() {
            let tile = &mut self.few_q.below(block.offset / self.strip * FEW_ROWS);
            load_queries(s, sequence, block, &mut self.angles, tile);
        } else {
            for lanes in block.parts(S::LANES) {
                load_queries(s, sequence, lanes, &mut self.angles, &mut self.staging);
                self.q.set(s, lanes, &mut self.staging, sequence.head_dim());
            }
        }
        let spare = block.indices().end..block.indices().end.next_multiple_of(S::LANES);
        self.positions[spare.clone()].fill(0.0);
        for strip in block.parts(self.strip) {
            let first = strip.queries().start;
            for (position, (query, _)) in
                self.positions[strip.offset..].iter_mut().zip(strip.rows())
            {
                *position = (query - first) as f32;
            }
        }
        if let Some(slopes) = &sequence.alibi_slopes {
            self.slopes[spare.clone()].fill(0.0);
            for (slope, (_, head)) in self.slopes[block.offset..].iter_mut().zip(block.rows()) {
                *slope = slopes.get((0, head), 0);
            }
        }
        if let Some((dropout, batch)) = sequence.dropout {
            self.query_words[spare.clone()].fill(0);
            self.key_salts[spare].fill(0);
            for (row, (query, head)) in block.indices().zip(block.rows()) {
                let stream = dropout.stream(batch, head as u32);
                self.query_words[row] = stream.query_word(query as u32);
                self.key_salts[row] = stream.key_salt();
            }
        }
    }

    /// The keys of `tile` that `strip` needs, if any. Must come before each call of `score`.
    pub fn visit<S: Simd>(
        &mut self,
        s: S,
        sequence: &Sequence<'_>,
        strip: Span,
        kv_head: usize,
        tile: &Range<usize>,
    ) -> Option<Visit> {
        let mut keys = sequence.keys_seen(strip.queries(), tile);
        if !keys.is_empty() {
            keys = self.terms.load(s, sequence, strip, keys);
        }
        (!keys.is_empty()).then(|| Visit { kv_head, tile: tile.clone(), keys })
    }

    /// Writes one row of `scores` for each key, with -inf where it is hidden. Under a softcap,
    /// `cap_slopes` gets the cap's derivative.
    pub fn score<S: Simd>(
        &mut self,
        s: S,
        sequence: &Sequence<'_>,
        strip: Span,
        visit: &Visit,
        scores: &mut Tile<'_>,
        cap_slopes: Option<&mut Tile<'_>>,
    ) {
        let (keys, scale) = (&visit.keys, sequence.scale_of(visit.kv_head));
        let extent = Extent { rows: keys.len(), columns: strip.len, depth: sequence.head_dim() };
        if sequence.has_few_rows() {
            let q = self.few_q.rows_from(strip.offset / self.strip * FEW_ROWS);
            self.k.streamed(s, &sequence.k, visit, |k, skipped| {
                k.score(s, (q, strip.len), scale, &mut scores.below(skipped), &mut self.ahead.keys);
            });
        } else {
            let k = self.k.copied(s, &sequence.k, visit);
            multiply(
                s,
                extent,
                (k, self.q.strip(strip)),
                scores,
                Then::Store(scale),
                &mut self.ahead,
            );
        }
        self.apply_options(s, sequence, strip, keys, scores, cap_slopes);
    }

    /// Turns scaled dot products into scores.
    pub fn apply_options<S: Simd>(
        &mut self,
        s: S,
        sequence: &Sequence<'_>,
        strip: Span,
        keys: &Range<usize>,
        scores: &mut Tile<'_>,
        cap_slopes: Option<&mut Tile<'_>>,
    ) {
        if let Some(softcap) = sequence.softcap {
            let extent = Extent { rows: keys.len(), columns: strip.len, depth: 0 };
            cap(s, softcap, extent, scores, cap_slopes);
        }
        self.terms.apply(s, strip.len, keys, scores);
        let diagonal = sequence.band.diagonal(sequence.queries(), sequence.keys());
        // How far the first key lies after the one on which the strip's first query sits.
        let lead = keys.start as i64 - strip.queries().start as i64 - diagonal;
        if sequence.alibi_slopes.is_some() {
            self.subtract_alibi(s, strip, lead, keys.len(), scores);
        }
        self.hide_outside_band(s, sequence, strip, lead, keys.len(), scores);
    }

    /// As [`score`](Self::score) for up to four of a strip's few `rows`, with a quad of `scores` for each
    /// key. The scores must be plain, and the keys few enough to stream and seen by every row.
    pub fn score_quads<S: Simd>(
        &mut self,
        s: S,
        sequence: &Sequence<'_>,
        (strip, rows): (Span, Range<usize>),
        visit: &Visit,
        scores: &mut [f32],
    ) {
        let q = self.few_q.rows_from(strip.offset / self.strip * FEW_ROWS);
        self.k.streamed(s, &sequence.k, visit, |k, _| {
            let scale = sequence.scale_of(visit.kv_head);
            k.score_quads(s, (q, rows.clone()), scale, scores, &mut self.ahead.keys);
        });
        cap_quads(s, sequence, visit.keys.len(), scores);
    }

    /// As [`score_quads`](Self::score_quads) for all of several heads' rows, which fill a quad at most.
    /// `strip` is the first head's.
    pub fn sweep_quads<S: Simd>(
        &mut self,
        s: S,
        sequence: &Sequence<'_>,
        strip: Span,
        (keys, kv_heads): (&Range<usize>, &Range<usize>),
    ) -> EachHead<'_> {
        let Tile { data, pitch } = self.few_q.below(strip.offset / self.strip * FEW_ROWS);
        let q = &mut EachHead { data, apart: FEW_ROWS * pitch, pitch };
        let k = sequence.k.sweep::<S>((keys, kv_heads), (&sequence.v, keys.start, kv_heads.start));
        let mut scores = self.q.lend(strip);
        k.score(s, (q, strip.len), sequence.scale, &mut scores);
        (0..kv_heads.len()).for_each(|head| cap_quads(s, sequence, keys.len(), scores.of(head)));
        scores
    }

    fn subtract_alibi<S: Simd>(
        &self,
        s: S,
        strip: Span,
        lead: i64,
        keys: usize,
        scores: &mut Tile<'_>,
    ) {
        s.enter(
            #[inline(always)]
            || {
                for lane in s.steps(strip.len) {
                    let position = s.load(self.positions, strip.offset + lane);
                    let slope = s.load(self.slopes, strip.offset + lane);
                    let mut scores = scores.column(s, lane, keys);
                    for key in 0..keys {
                        let ahead = s.sub(s.splat((lead + key as i64) as f32), position);
                        let distance = s.max(ahead, s.sub(s.zero(), ahead));
                        scores.set(key, s.sub(scores.get(key), s.mul(slope, distance)));
                    }
                }
            },
        );
    }

    /// Touches only the keys that lie on an edge of the band.
    fn hide_outside_band<S: Simd>(
        &self,
        s: S,
        sequence: &Sequence<'_>,
        strip: Span,
        lead: i64,
        keys: usize,
        scores: &mut Tile<'_>,
    ) {
        let side = |keys: usize| keys.min(i32::MAX as usize) as i64;
        let within = |key: i64| key.clamp(0, keys as i64) as usize;
        let last_position = strip.queries().len() as i64 - 1;
        // Key `n` is seen from the positions `earliest + n` to `latest + n`.
        let earliest = sequence.band.right.map_or(i64::MIN / 2, |right| lead - side(right));
        let latest = sequence.band.left.map_or(i64::MAX / 2, |left| lead + side(left));
        let (left_edge, right_edge) =
            (0..within(last_position - latest), within(1 - earliest)..keys);
        if left_edge.is_empty() && right_edge.is_empty() {
            return;
        }
        s.enter(
            #[inline(always)]
            || {
                let hidden = s.splat(f32::NEG_INFINITY);
                for lane in s.steps(strip.len) {
                    let position = s.load(self.positions, strip.offset + lane);
                    let mut scores = scores.column(s, lane, keys);
                    for key in left_edge.clone() {
                        let latest = s.splat((latest + key as i64) as f32);
                        scores.set(key, s.if_less(latest, position, hidden, scores.get(key)));
                    }
                    for key in right_edge.clone() {
                        let earliest = s.splat((earliest + key as i64) as f32);
                        scores.set(key, s.if_less(position, earliest, hidden, scores.get(key)));
                    }
                }
            },
        );
    }

    /// Multiplies each weight by what dropout makes of it: 0 or the gain.
    pub fn drop_out<S: Simd>(
        &self,
        s: S,
        sequence: &Sequence<'_>,
        strip: Span,
        keys: &Range<usize>,
        weights: &mut Tile<'_>,
    ) {
        /// The weights that are decided in one flat loop. The compiler vectorises that, so the generator
        /// keeps its one definition.
        const FLAT: usize = 256;
        let Some((dropout, _)) = sequence.dropout else { return };
        s.enter(
            #[inline(always)]
            || {
                // Captured, these would be loaded on a branch, which stops the vectoriser.
                let (threshold, gain, start) = (dropout.threshold(), dropout.gain(), keys.start);
                for lane in s.steps(strip.len) {
                    let (mut words, mut salts) = ([0; FLAT], [0; FLAT]);
                    let (lanes, at_once) =
                        (strip.offset + lane..strip.offset + lane + S::LANES, FLAT / S::LANES);
                    for at in s.steps(FLAT) {
                        words[at..at + S::LANES].copy_from_slice(&self.query_words[lanes.clone()]);
                        salts[at..at + S::LANES].copy_from_slice(&self.key_salts[lanes.clone()]);
                    }
                    let (mut weights, mut factors) =
                        (weights.column(s, lane, keys.len()), [0.0; FLAT]);
                    for first in (0..keys.len()).step_by(at_once) {
                        let count = at_once.min(keys.len() - first);
                        for index in 0..count * S::LANES {
                            let key = ((start + first) as u32)
                                .wrapping_add(index as u32 / S::LANES as u32);
                            let stream = DropoutStream::from_key_salt(salts[index], threshold);
                            factors[index] = if stream.keeps(words[index], stream.key_word(key)) {
                                gain
                            } else {
                                0.0
                            };
                        }
                        for row in 0..count {
                            weights.set(
                                first + row,
                                s.mul(weights.get(first + row), s.load(&factors, row * S::LANES)),
                            );
                        }
                    }
                }
            },
        );
    }
}

/// Copies queries in, turned as the keys were before they were stored.
fn load_queries<S: Simd>(
    s: S,
    sequence: &Sequence<'_>,
    rows: Span,
    angles: &mut Angles<'_>,
    tile: &mut Tile<'_>,
) {
    tile.load(s, &sequence.q, rows.rows());
    if sequence.rope.is_none() && !sequence.k.format().is_coded() {
        return;
    }
    let diagonal = sequence.band.diagonal(sequence.queries(), sequence.keys());
    for (index, (query, _)) in rows.rows().enumerate() {
        let row = &mut tile.row_mut(index)[..sequence.head_dim()];
        row[sequence.q.shape()[2]..].fill(0.0);
        if let Some(rope) = &sequence.rope {
            angles.turn(s, rope, query as i64 + diagonal, row);
        }
        if sequence.k.is_rotated() {
            s.enter(
                #[inline(always)]
                || codec::rotate(row),
            );
        }
    }
}

#[inline]
fn cap_quads<S: Simd>(s: S, sequence: &Sequence<'_>, keys: usize, scores: &mut [f32]) {
    if let Some(softcap) = sequence.softcap {
        let extent = Extent { rows: (QUAD * keys).div_ceil(S::LANES), columns: S::LANES, depth: 0 };
        cap(s, softcap, extent, &mut Tile { data: scores, pitch: S::LANES }, None);
    }
}

fn cap<S: Simd>(
    s: S,
    softcap: f32,
    extent: Extent,
    scores: &mut Tile<'_>,
    mut slopes: Option<&mut Tile<'_>>,
) {
    s.enter(
        #[inline(always)]
        || {
            let (cap, inverse, one) = (s.splat(softcap), s.splat(softcap.recip()), s.splat(1.0));
            for lane in s.steps(extent.columns) {
                let mut scores = scores.column(s, lane, extent.rows);
                let mut slopes = slopes.as_mut().map(|slopes| slopes.column(s, lane, extent.rows));
                for key in 0..extent.rows {
                    let share = tanh(s, s.mul(scores.get(key), inverse));
                    scores.set(key, s.mul(share, cap));
                    if let Some(slopes) = &mut slopes {
                        slopes.set(key, s.mul(s.sub(one, share), s.add(one, share)));
                    }
                }
            }
        },
    );
}
