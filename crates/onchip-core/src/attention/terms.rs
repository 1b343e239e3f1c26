//! The bias and the boolean mask, read together as one term for each score.

use core::ops::Range;

use super::rows::Span;
use super::{Sequence, Tiling};
use crate::Tensor;
use crate::simd::{MAX_LANES, Simd};
use crate::tile::{Arena, Tile};

/// What the terms of a strip turned out to be.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// Nothing to add and nothing hidden.
    Zero,
    /// The same for every row, as with padding: one term for each key.
    Shared,
    Full,
}

/// The terms of one strip and one tile of keys. A term of -inf hides its key.
pub(super) struct Terms<'a> {
    kind: Kind,
    first_key: usize,
    /// Laid out as the scores are.
    full: Tile<'a>,
    /// The rows that are on their way into `full`; a shared row stays in the first.
    rows: Tile<'a>,
    mask: &'a mut [f32],
    /// Not zero for each key that some row sees.
    seen: &'a mut [f32],
}

impl<'a> Terms<'a> {
    #[inline]
    pub const fn new(tiling: &Tiling, arena: &mut Arena<'a>) -> Self {
        Self {
            kind: Kind::Zero,
            first_key: 0,
            full: arena.tile(tiling.keys.next_multiple_of(MAX_LANES), tiling.strip),
            rows: arena.tile(MAX_LANES, tiling.keys),
            mask: arena.floats(tiling.keys),
            seen: arena.floats(tiling.keys),
        }
    }

    /// Reads the terms, and returns `keys` without those at either end that every row has hidden.
    pub fn load<S: Simd>(
        &mut self,
        s: S,
        sequence: &Sequence<'_>,
        strip: Span,
        keys: Range<usize>,
    ) -> Range<usize> {
        self.kind = Kind::Zero;
        let (first, second) = match (&sequence.bias, &sequence.mask) {
            (Some(bias), mask) => (bias, mask.as_ref()),
            (None, Some(mask)) => (mask, None),
            (None, None) => return keys,
        };
        let shared = strip.shares_row_of(first) && second.is_none_or(|m| strip.shares_row_of(m));
        let (count, padded) = (keys.len(), keys.len().next_multiple_of(S::LANES));
        self.first_key = keys.start;
        self.seen[..padded].fill(0.0);
        self.mask[count..padded].fill(0.0);
        for (index, lanes) in strip.parts(if shared { 1 } else { S::LANES }).enumerate() {
            let all_zero = self.read_rows(s, (first, second), lanes, &keys);
            if shared {
                self.kind = if all_zero { Kind::Zero } else { Kind::Shared };
                break;
            }
            if !all_zero && self.kind == Kind::Zero {
                self.kind = Kind::Full;
                (0..count).for_each(|key| self.full.row_mut(key)[..index * S::LANES].fill(0.0));
            }
            if self.kind == Kind::Full {
                self.rows.fill(lanes.len..S::LANES, 0.0);
                self.full.set_columns(s, index * S::LANES, &self.rows, count);
            }
        }
        let seen = &self.seen[..count];
        let start = seen.iter().position(|&seen| seen != 0.0).unwrap_or(count);
        let end = seen[start..].iter().rposition(|&seen| seen != 0.0).map_or(0, |last| last + 1);
        keys.start + start..keys.start + start + end
    }

    /// Reads a vector's worth of rows and notes the keys that they see. Tells whether all terms are 0.
    fn read_rows<S: Simd>(
        &mut self,
        s: S,
        (first, second): (&Tensor<'_>, Option<&Tensor<'_>>),
        lanes: Span,
        keys: &Range<usize>,
    ) -> bool {
        let count = keys.len();
        s.enter(
            #[inline(always)]
            || {
                for (index, (query, head)) in lanes.rows().enumerate() {
                    let row = self.rows.row_mut(index);
                    if !count.is_multiple_of(S::LANES) {
                        s.store(row, count - count % S::LANES, s.zero());
                    }
                    first.prefetch(s, (query + S::LANES, head), keys.clone());
                    first.read(s, (query, head), keys.start, &mut row[..count]);
                    if let Some(mask) = second {
                        mask.read(s, (query, head), keys.start, &mut self.mask[..count]);
                        for at in s.steps(count) {
                            s.store(row, at, add_term(s, s.load(row, at), s.load(self.mask, at)));
                        }
                    }
                }
                // The size of all terms together: NaN if one is.
                let mut size = s.zero();
                for at in s.steps(count) {
                    let (terms, mut seen) =
                        (self.rows.column(s, at, lanes.len), s.load(self.seen, at));
                    let mut sum = s.zero();
                    for row in 0..lanes.len {
                        let term = terms.get(row);
                        seen = s.if_less(term, s.splat(f32::MIN), seen, s.splat(1.0));
                        sum = s.add(sum, s.max(term, s.sub(s.zero(), term)));
                    }
                    size = s.add(size, sum);
                    s.store(self.seen, at, seen);
                }
                s.sum_lanes([size; 4])[0] == 0.0
            },
        )
    }

    /// Adds the terms of `keys`, a part of those that were loaded, to their scores.
    pub fn apply<S: Simd>(
        &mut self,
        s: S,
        rows: usize,
        keys: &Range<usize>,
        scores: &mut Tile<'_>,
    ) {
        if self.kind == Kind::Zero {
            return;
        }
        let (skipped, count) = (keys.start - self.first_key, keys.len());
        s.enter(
            #[inline(always)]
            || {
                for lane in s.steps(rows) {
                    let mut scores = scores.column(s, lane, count);
                    if self.kind == Kind::Shared {
                        for (key, &term) in self.rows.row(0)[skipped..][..count].iter().enumerate()
                        {
                            scores.set(key, add_term(s, scores.get(key), s.splat(term)));
                        }
                    } else {
                        let mut terms = self.full.below(skipped);
                        let terms = terms.column(s, lane, count);
                        for key in 0..count {
                            scores.set(key, add_term(s, scores.get(key), terms.get(key)));
                        }
                    }
                }
            },
        );
    }
}

/// A term of -inf hides even a score that is NaN.
#[inline(always)]
fn add_term<S: Simd>(s: S, score: S::Vector, term: S::Vector) -> S::Vector {
    s.if_less(term, s.splat(f32::MIN), term, s.add(score, term))
}
