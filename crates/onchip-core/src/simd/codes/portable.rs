//! Plain arrays, for any CPU.

use core::array::from_fn;

use super::{Bits, Dots, WORDS};
use crate::simd::{Portable, Simd};

impl<const LANES: usize, const PANEL: usize> Bits for Portable<LANES, PANEL> {
    type Words = [u32; LANES];

    #[inline(always)]
    unsafe fn read_words(self, from: *const u8) -> [u32; LANES] {
        // SAFETY: the caller vouches for the memory.
        unsafe { from.cast::<[[u8; 4]; LANES]>().read() }.map(u32::from_le_bytes)
    }

    #[inline(always)]
    fn shift_right(self, words: [u32; LANES], bits: u32) -> [u32; LANES] {
        words.map(|word| word >> bits)
    }

    #[inline(always)]
    fn and(self, words: [u32; LANES], mask: u32) -> [u32; LANES] {
        words.map(|word| word & mask)
    }

    #[inline(always)]
    fn to_words(self, floats: [f32; LANES]) -> [u32; LANES] {
        floats.map(f32::to_bits)
    }

    #[inline(always)]
    fn pack_bytes(self, floats: [[f32; LANES]; 4]) -> [u32; LANES] {
        from_fn(|lane| u32::from_le_bytes(from_fn(|byte| floats[byte][lane].to_bits() as u8)))
    }

    #[inline(always)]
    fn or_to_floats(self, words: [u32; LANES], bits: u32) -> [f32; LANES] {
        words.map(|word| f32::from_bits(word | bits))
    }
}

impl<const LANES: usize, const PANEL: usize> Dots for Portable<LANES, PANEL> {
    type Simd = Self;
    type Bytes = [u32; LANES];
    const TAKEN_OFF: f32 = 0.0;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn compile<R>(self, work: impl FnOnce() -> R) -> R {
        self.enter(work)
    }

    #[inline(always)]
    fn bytes(self, codes: [u32; LANES]) -> [u32; LANES] {
        codes
    }

    #[inline]
    fn dot_bytes(self, codes: &[[u32; LANES]; WORDS], x: &[u32; WORDS]) -> [f32; LANES] {
        let mut sums = [0; LANES];
        for (words, x) in codes.iter().zip(x) {
            for (byte, x) in x.to_le_bytes().into_iter().enumerate() {
                for (sum, word) in sums.iter_mut().zip(words) {
                    *sum += (word >> (8 * byte) & 255) as i32 * i32::from(x as i8);
                }
            }
        }
        from_fn(|lane| sums[lane] as f32)
    }

    #[inline(always)]
    fn dot_nibbles(self, codes: &[[u32; LANES]; WORDS], x: &[u32; WORDS]) -> [f32; LANES] {
        self.dot_bytes(codes, x)
    }
}
