//! Rounds the left factor to 8 bits: each block of a row, to the multiples of its largest size over 127.
//!
//! NaN or an infinity leaves a scale that is not finite, and so products that are not.

use super::CodeLayout;
use crate::integers::scale_of;
use crate::math::ROUND;
use crate::simd::Simd;
use crate::tile::Tile;

const BLOCK: usize = CodeLayout::BLOCK;

/// Replaces the start of each row with the floats that its codes would stand for.
pub(super) fn round<S: Simd>(s: S, x: &mut Tile<'_>, rows: usize, length: usize) {
    s.enter(
        #[inline(always)]
        || {
            for row in 0..rows {
                let row = &mut x.row_mut(row)[..length.next_multiple_of(BLOCK)];
                row[length..].fill(0.0);
                for block in row.as_chunks_mut().0 {
                    let (scale, inverse) = scale_of(block);
                    block.iter_mut().for_each(|x| *x = (*x * inverse + ROUND - ROUND) * scale);
                }
            }
        },
    );
}
