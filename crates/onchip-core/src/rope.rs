//! Rotary position embeddings.

use core::f64::consts::TAU;

use crate::simd::Simd;
use crate::tile::Arena;

/// How the leading elements of a head turn with a token's position.
#[derive(Clone, Copy, Debug)]
pub struct Rope<'a> {
    /// Each pair's angle a position, in 2^-64 turns, so that whole turns wrap away exactly.
    pub turns: &'a [u64],
    /// Multiplies the elements that turn.
    pub gain: f32,
    /// Pairs neighbours, and not the two halves.
    pub interleaved: bool,
}

/// The cosines and sines of the last position that was asked for, which a token's heads share.
pub(crate) struct Angles<'a> {
    position: Option<i64>,
    table: &'a mut [f32],
}

impl<'a> Angles<'a> {
    #[inline]
    pub const fn new(head_dim: usize, arena: &mut Arena<'a>) -> Self {
        Self { position: None, table: arena.floats(head_dim) }
    }

    /// Turns a head. `rope` must be the same in every call.
    pub fn turn<S: Simd>(&mut self, s: S, rope: &Rope<'_>, position: i64, head: &mut [f32]) {
        let (pairs, is_known) =
            (rope.turns.len(), self.position.replace(position) == Some(position));
        let (cosines, sines) = self.table[..2 * pairs].split_at_mut(pairs);
        s.enter(
            #[inline(always)]
            || {
                if !is_known {
                    for ((cosine, sine), &turns) in
                        cosines.iter_mut().zip(&mut *sines).zip(rope.turns)
                    {
                        let (x, y) = on_circle(turns.wrapping_mul(position as u64));
                        (*cosine, *sine) =
                            ((x * f64::from(rope.gain)) as f32, (y * f64::from(rope.gain)) as f32);
                    }
                }
                let angles = cosines.iter().zip(&*sines);
                if rope.interleaved {
                    for ([x, y], (cos, sin)) in head.as_chunks_mut().0.iter_mut().zip(angles) {
                        (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
                    }
                } else {
                    let (xs, ys) = head.split_at_mut(pairs);
                    let whole = pairs - pairs % S::LANES;
                    for at in s.steps(whole) {
                        let (x, y) = (s.load(xs, at), s.load(ys, at));
                        let (cos, sin) = (s.load(cosines, at), s.load(sines, at));
                        s.store(xs, at, s.sub(s.mul(x, cos), s.mul(y, sin)));
                        s.store(ys, at, s.add(s.mul(y, cos), s.mul(x, sin)));
                    }
                    for ((x, y), (cos, sin)) in xs.iter_mut().zip(ys).zip(angles).skip(whole) {
                        (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
                    }
                }
            },
        );
    }
}

/// The cosine and sine of so many 2^-64 turns, to within 1e-9. It has no branch, so loops of it vectorise.
#[inline(always)]
fn on_circle(turns: u64) -> (f64, f64) {
    let quarter = turns.wrapping_add(1 << 61) >> 62;
    let rest = f64::from((turns << 2 >> 32) as i32) * (TAU / (1_u64 << 34) as f64);
    let (mut cos, mut sin) = (1.0, 1.0);
    for n in [10.0, 8.0, 6.0, 4.0, 2.0] {
        cos = 1.0 - cos * (rest * rest) * (1.0 / (n * (n - 1.0)));
        sin = 1.0 - sin * (rest * rest) * (1.0 / (n * (n + 1.0)));
    }
    let (cos, sin) = if quarter & 1 == 0 { (cos, sin * rest) } else { (-sin * rest, cos) };
    if quarter & 2 == 0 { (cos, sin) } else { (-cos, -sin) }
}

#[test]
fn the_circle_is_exact_enough_for_f32() {
    assert_eq!(on_circle(0), (1.0, 0.0));
    let edges = (0..8).flat_map(|eighth: u64| [eighth << 61, (eighth << 61).wrapping_sub(1)]);
    for turns in (0..10_000_u64).map(|n| n.wrapping_mul(0x9e37_79b9_7f4a_7c15)).chain(edges) {
        let (angle, (cos, sin)) = (turns as f64 / 2_f64.powi(64) * TAU, on_circle(turns));
        assert!((cos - angle.cos()).abs() < 1e-9 && (sin - angle.sin()).abs() < 1e-9, "{turns}");
    }
}
