//! AArch64's NEON: 32 registers of 4 lanes.

use core::arch::aarch64::*;
use core::arch::asm;

use half::{bf16, f16};

use super::{Simd, leaves};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Neon(());

impl Neon {
    /// # Safety
    /// The CPU must have NEON.
    #[inline(always)]
    pub unsafe fn new() -> Self {
        Self(())
    }
}

impl Simd for Neon {
    type Vector = float32x4_t;
    const LANES: usize = 4;
    const PANEL: usize = 4;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "neon")]
        fn compiled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves that the CPU has NEON.
        unsafe { compiled(work) }
    }

    leaves! {
        add(a, b) => vaddq_f32(a, b);
        sub(a, b) => vsubq_f32(a, b);
        mul(a, b) => vmulq_f32(a, b);
        div(a, b) => vdivq_f32(a, b);
        mul_add(a, b, c) => vfmaq_f32(c, a, b);
        max(a, b) => vmaxq_f32(a, b);
        if_less(a, b, then, otherwise) => vbslq_f32(vcltq_f32(a, b), then, otherwise);
        shift_to_exponent(a) => vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(a)));
    }

    #[inline(always)]
    fn splat(self, value: f32) -> float32x4_t {
        // SAFETY: `self` proves that the CPU has NEON.
        unsafe { vdupq_n_f32(value) }
    }

    #[inline(always)]
    fn sum_lanes(self, vectors: [float32x4_t; 4]) -> [f32; 4] {
        let mut sums = [0.0; 4];
        self.store(&mut sums, 0, self.sum_quads(vectors));
        sums
    }

    #[inline(always)]
    fn splat_quad(self, quad: &[f32; 4]) -> float32x4_t {
        self.load(quad, 0)
    }

    #[inline(always)]
    fn fold_quads(self, vectors: &[float32x4_t]) -> float32x4_t {
        vectors[0]
    }

    #[inline(always)]
    fn sum_quads(self, [a, b, c, d]: [float32x4_t; 4]) -> float32x4_t {
        // SAFETY: `self` proves that the CPU has NEON.
        unsafe { vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults, and changes nothing.
        unsafe {
            asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        }
    }

    #[inline(always)]
    fn prefetch_near(self, address: *const u8) {
        // SAFETY: a prefetch never faults, and changes nothing.
        unsafe {
            asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        }
    }

    #[inline(always)]
    unsafe fn read_f32(self, from: *const f32) -> float32x4_t {
        // SAFETY: the caller vouches for the memory, `self` for the instructions.
        unsafe { vld1q_f32(from) }
    }

    #[inline(always)]
    unsafe fn read_f16(self, from: *const f16) -> float32x4_t {
        let wide;
        // SAFETY: as above. The conversion is in every NEON, but its intrinsic asks for more.
        unsafe {
            let narrow = vld1_u16(from.cast());
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) wide, in(vreg) narrow, options(pure, nomem, nostack));
        }
        wide
    }

    #[inline(always)]
    unsafe fn read_bf16(self, from: *const bf16) -> float32x4_t {
        // SAFETY: as above.
        unsafe { vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(from.cast()))) }
    }

    #[inline(always)]
    unsafe fn read_i8(self, from: *const i8) -> float32x4_t {
        // SAFETY: as above.
        unsafe {
            let bytes = vreinterpret_s8_u32(vdup_n_u32(from.cast::<u32>().read_unaligned()));
            vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))))
        }
    }

    #[inline(always)]
    unsafe fn read_i16(self, from: *const i16) -> float32x4_t {
        // SAFETY: as above.
        unsafe { vcvtq_f32_s32(vmovl_s16(vld1_s16(from))) }
    }

    #[inline(always)]
    unsafe fn read_u4(self, from: *const u8) -> float32x4_t {
        // SAFETY: as above.
        unsafe {
            let word = vdupq_n_u32(from.cast::<u16>().read_unaligned().into());
            let shifted = vshlq_u32(word, vld1q_s32([0, -4, -8, -12].as_ptr()));
            vcvtq_f32_u32(vandq_u32(shifted, vdupq_n_u32(15)))
        }
    }

    #[inline(always)]
    unsafe fn write_f32(self, to: *mut f32, value: float32x4_t) {
        // SAFETY: as above.
        unsafe { vst1q_f32(to, value) }
    }

    #[inline(always)]
    unsafe fn write_f16(self, to: *mut f16, value: float32x4_t) {
        // SAFETY: as above.
        unsafe {
            let narrow: uint16x4_t;
            asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) narrow, in(vreg) value, options(pure, nomem, nostack));
            vst1_u16(to.cast(), narrow);
        }
    }

    #[inline(always)]
    unsafe fn transpose(self, from: *const f32, from_pitch: usize, to: *mut f32, to_pitch: usize) {
        // SAFETY: as above.
        unsafe {
            let ac = vzipq_f32(vld1q_f32(from), vld1q_f32(from.add(2 * from_pitch)));
            let bd =
                vzipq_f32(vld1q_f32(from.add(from_pitch)), vld1q_f32(from.add(3 * from_pitch)));
            let (low, high) = (vzipq_f32(ac.0, bd.0), vzipq_f32(ac.1, bd.1));
            for (index, row) in [low.0, low.1, high.0, high.1].into_iter().enumerate() {
                vst1q_f32(to.add(index * to_pitch), row);
            }
        }
    }
}
