//! RoPE over whole tensors. A token's angles are worked out once, for all its heads.

use super::piece::{PIECE, Piece, cut};
use crate::rope::Angles;
use crate::simd::Simd;
use crate::tile::Arena;
use crate::{Rope, Tensor, TensorMut};

const MOST_TURNED: usize = 512;

pub(super) fn run<S: Simd>(
    s: S,
    rope: &Rope<'_>,
    tensors: &[(Option<Tensor<'_>>, TensorMut<'_>)],
    tokens: &mut dyn Iterator<Item = (usize, i64)>,
) {
    let (mut table, mut piece) = ([0.0; MOST_TURNED], Piece::new());
    let mut angles = Angles::new(MOST_TURNED, &mut Arena::new(&mut table));
    for (token, position) in tokens {
        for (from, out) in tensors {
            let [_, heads, size] = out.shape();
            let length = if from.is_some() { size } else { 2 * rope.turns.len() };
            for row in (0..heads).map(|head| (token, head)) {
                for columns in cut(0..length, PIECE) {
                    piece.load(s, from.as_ref().unwrap_or(out.written()), row, &columns);
                    if columns.start == 0 {
                        angles.turn(s, rope, position, piece.elements());
                    }
                    piece.store(s, out, row, columns.start);
                }
            }
        }
    }
}
