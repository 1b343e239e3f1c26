//! NEON, with and without the dot product extension.

use core::arch::aarch64::*;
use core::arch::asm;

use super::{Bits, Dots, WORDS};
use crate::simd::{Neon, Simd};

#[derive(Clone, Copy, Debug)]
pub(crate) struct NeonDot(Neon);

impl NeonDot {
    /// # Safety
    /// The CPU must have NEON and its dot product extension.
    #[inline(always)]
    pub unsafe fn new() -> Self {
        // SAFETY: the caller vouches for NEON.
        Self(unsafe { Neon::new() })
    }
}

impl Bits for Neon {
    /// Signed bytes are what both kinds of product take.
    type Words = int8x16_t;

    #[inline(always)]
    unsafe fn read_words(self, from: *const u8) -> int8x16_t {
        // SAFETY: the caller vouches for the memory, `self` for the instructions.
        unsafe { vld1q_s8(from.cast()) }
    }

    #[inline(always)]
    fn shift_right(self, words: int8x16_t, bits: u32) -> int8x16_t {
        // SAFETY: `self` proves that the CPU has NEON.
        unsafe {
            vreinterpretq_s8_u32(vshlq_u32(
                vreinterpretq_u32_s8(words),
                vdupq_n_s32(-(bits as i32)),
            ))
        }
    }

    #[inline(always)]
    fn and(self, words: int8x16_t, mask: u32) -> int8x16_t {
        // SAFETY: as above.
        unsafe { vandq_s8(words, vreinterpretq_s8_u32(vdupq_n_u32(mask))) }
    }

    #[inline(always)]
    fn to_words(self, floats: float32x4_t) -> int8x16_t {
        // SAFETY: as above.
        unsafe { vreinterpretq_s8_f32(floats) }
    }

    #[inline(always)]
    fn pack_bytes(self, [a, b, c, d]: [float32x4_t; 4]) -> int8x16_t {
        // SAFETY: as above.
        unsafe {
            let two = vsliq_n_u32::<8>(vreinterpretq_u32_f32(a), vreinterpretq_u32_f32(b));
            let three = vsliq_n_u32::<16>(two, vreinterpretq_u32_f32(c));
            vreinterpretq_s8_u32(vsliq_n_u32::<24>(three, vreinterpretq_u32_f32(d)))
        }
    }

    #[inline(always)]
    fn or_to_floats(self, words: int8x16_t, bits: u32) -> float32x4_t {
        // SAFETY: as above.
        unsafe { vreinterpretq_f32_u32(vorrq_u32(vreinterpretq_u32_s8(words), vdupq_n_u32(bits))) }
    }
}

impl Dots for Neon {
    type Simd = Self;
    type Bytes = int8x16_t;
    const TAKEN_OFF: f32 = 128.0;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn compile<R>(self, work: impl FnOnce() -> R) -> R {
        self.enter(work)
    }

    #[inline(always)]
    fn bytes(self, codes: int8x16_t) -> int8x16_t {
        // SAFETY: `self` proves that the CPU has NEON.
        unsafe { veorq_s8(codes, vdupq_n_s8(i8::MIN)) }
    }

    /// Two products of up to `128 * 127` fit 16 bits, and are then widened.
    #[inline(always)]
    fn dot_bytes(self, codes: &[int8x16_t; WORDS], x: &[u32; WORDS]) -> float32x4_t {
        // SAFETY: as above.
        unsafe {
            let (mut low, mut high) = (vdupq_n_s32(0), vdupq_n_s32(0));
            for index in 0..WORDS / 2 {
                let (a, b) = (codes[2 * index], codes[2 * index + 1]);
                let x_a = vreinterpretq_s8_u32(vdupq_n_u32(x[2 * index]));
                let x_b = vreinterpretq_s8_u32(vdupq_n_u32(x[2 * index + 1]));
                let products = vmull_s8(vget_low_s8(a), vget_low_s8(x_a));
                low = vpadalq_s16(low, vmlal_s8(products, vget_low_s8(b), vget_low_s8(x_b)));
                high = vpadalq_s16(high, vmlal_high_s8(vmull_high_s8(a, x_a), b, x_b));
            }
            vcvtq_f32_s32(vpaddq_s32(low, high))
        }
    }

    #[inline(always)]
    fn dot_nibbles(self, codes: &[int8x16_t; WORDS], x: &[u32; WORDS]) -> float32x4_t {
        // SAFETY: as above.
        unsafe {
            let (mut low, mut high) = (vdupq_n_s16(0), vdupq_n_s16(0));
            for index in 0..WORDS {
                let word = vreinterpretq_s8_u32(vdupq_n_u32(x[index]));
                low = vmlal_s8(low, vget_low_s8(codes[index]), vget_low_s8(word));
                high = vmlal_high_s8(high, codes[index], word);
            }
            vcvtq_f32_s32(vpaddlq_s16(vpaddq_s16(low, high)))
        }
    }
}

/// Adds to each lane the products of its four codes with word `WORD` of `x`.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn sdot<const WORD: usize>(mut sums: int32x4_t, codes: int8x16_t, x: uint32x4_t) -> int32x4_t {
    // SAFETY: it touches only these registers. Its intrinsic is not stable.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]",
            inout(vreg) sums, in(vreg) codes, in(vreg) x, const WORD,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl Dots for NeonDot {
    type Simd = Neon;
    type Bytes = int8x16_t;
    const TAKEN_OFF: f32 = 128.0;

    #[inline(always)]
    fn simd(self) -> Neon {
        self.0
    }

    #[inline(always)]
    fn compile<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "neon,dotprod")]
        fn compiled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { compiled(work) }
    }

    #[inline(always)]
    fn bytes(self, codes: int8x16_t) -> int8x16_t {
        self.0.bytes(codes)
    }

    #[inline(always)]
    fn dot_bytes(self, codes: &[int8x16_t; WORDS], x: &[u32; WORDS]) -> float32x4_t {
        // SAFETY: `self` proves that the CPU has these instructions, and each load is of four words of `x`.
        unsafe {
            let mut sums = vdupq_n_s32(0);
            for first in [0, 4] {
                let words = vld1q_u32(x[first..].as_ptr());
                sums = sdot::<1>(sdot::<0>(sums, codes[first], words), codes[first + 1], words);
                sums = sdot::<3>(sdot::<2>(sums, codes[first + 2], words), codes[first + 3], words);
            }
            vcvtq_f32_s32(sums)
        }
    }

    #[inline(always)]
    fn dot_nibbles(self, codes: &[int8x16_t; WORDS], x: &[u32; WORDS]) -> float32x4_t {
        self.dot_bytes(codes, x)
    }
}
