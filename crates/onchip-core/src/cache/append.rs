//! Turning, quantising and storing new keys or values.

use core::ops::Range;

use super::KvMut;
use crate::rope::Angles;
use crate::simd::Simd;
use crate::tile::Arena;
use crate::{Rope, Tensor};

/// A sequence's new keys, or its new values. They become the last tokens of the cache that they go to.
#[derive(Clone, Copy, Debug)]
pub struct NewTokens<'a> {
    /// Floats, `[tokens, kv_heads, size]`.
    pub floats: Tensor<'a>,
    /// Turns each by its position.
    pub rope: Option<Rope<'a>>,
    /// `[1, kv_heads, 1]`: what they are then divided by.
    pub factors: Option<Tensor<'a>>,
}

impl NewTokens<'_> {
    /// The floats of scratch memory that appending heads of `size` elements takes.
    pub const fn scratch(size: usize) -> usize {
        2 * size.next_multiple_of(super::codec::BLOCK)
    }
}

pub(crate) fn run<S: Simd>(
    s: S,
    new: &NewTokens<'_>,
    heads: Range<usize>,
    cache: &KvMut<'_>,
    scratch: &mut [f32],
) {
    let ([count, _, size], width) = (new.floats.shape(), cache.kv().width());
    let [length, _, cached_size] = cache.kv().shape();
    assert!(count <= length && size == cached_size);
    let arena = &mut Arena::new(scratch);
    let (row, mut angles) = (&mut arena.floats(width)[..width], Angles::new(size, arena));
    s.enter(
        #[inline(always)]
        || {
            for (token, position) in (length - count..length).enumerate() {
                for head in heads.clone() {
                    new.floats.read(s, (token, head), 0, &mut row[..size]);
                    row[size..].fill(0.0);
                    if let Some(rope) = &new.rope {
                        angles.turn(s, rope, position as i64, row);
                    }
                    if let Some(factor) = new.factors.map(|factors| factors.get((0, head), 0)) {
                        row[..size].iter_mut().for_each(|x| *x /= factor);
                    }
                    cache.write(s, (position, head), row);
                }
            }
        },
    );
}
