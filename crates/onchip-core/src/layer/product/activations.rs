//! Rounds the left factor to 8 bits: each block of a row, to the multiples of its largest size over 127.
//!
//! NaN or an infinity leaves a scale that is not finite, and so products that are not.

use super::CodeLayout;
use crate::layer::piece::largest_size;
use crate::math::ROUND;
use crate::simd::Simd;
use crate::simd::codes::WORDS;
use crate::tile::Tile;

const BLOCK: usize = CodeLayout::BLOCK;

/// A rounded block.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Activations {
    pub codes: [u32; WORDS],
    pub scale: f32,
    /// Minus the sum of the codes: what each unit of a zero point adds to the product.
    pub minus_sum: f32,
}

// SAFETY: it is ten words with no padding, and any bits are a value.
unsafe impl bytemuck::Zeroable for Activations {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Activations {}

impl Activations {
    #[inline(always)]
    pub fn new(x: &[f32; BLOCK]) -> Self {
        let ((scale, inverse), mut codes, mut sum) = (scale_of(x), [0_u8; BLOCK], 0_i32);
        for (code, x) in codes.iter_mut().zip(x) {
            let rounded = (x * inverse + ROUND).to_bits().wrapping_sub(ROUND.to_bits()) as i32;
            (*code, sum) = (rounded as u8, sum.wrapping_sub(rounded));
        }
        let codes = bytemuck::cast::<_, [u32; WORDS]>(codes).map(u32::from_le);
        Self { codes, scale, minus_sum: sum as f32 }
    }
}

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

/// A block's scale, and its inverse.
#[inline(always)]
fn scale_of(x: &[f32; BLOCK]) -> (f32, f32) {
    let largest = largest_size(x);
    // The inverse for a smaller number would overflow.
    let largest = if largest < 1e-36 { 1e-36 } else { largest };
    (largest * (1.0 / 127.0), 127.0 / largest)
}
