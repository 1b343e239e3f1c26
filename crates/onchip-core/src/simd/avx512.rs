//! AVX-512 as every CPU from Skylake on has it: 32 registers of 16 lanes.

use core::arch::x86_64::*;

use half::{bf16, f16};

use super::{Avx2, Simd, leaves};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512(Avx2);

impl Avx512 {
    /// # Safety
    /// The CPU must have AVX-512 F, VL, BW and DQ, AVX2, FMA and F16C.
    #[inline(always)]
    pub unsafe fn new() -> Self {
        // SAFETY: the caller vouches for these features too.
        Self(unsafe { Avx2::new() })
    }

    #[inline(always)]
    fn add_halves(self, vector: __m512) -> __m256 {
        // SAFETY: both are 16 floats.
        let [low, high] = unsafe { core::mem::transmute::<__m512, [__m256; 2]>(vector) };
        self.0.add(low, high)
    }
}

impl Simd for Avx512 {
    type Vector = __m512;
    const LANES: usize = 16;
    const PANEL: usize = 4;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512vl,avx512bw,avx512dq,avx2,fma,f16c")]
        fn compiled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { compiled(work) }
    }

    leaves! {
        add(a, b) => _mm512_add_ps(a, b);
        sub(a, b) => _mm512_sub_ps(a, b);
        mul(a, b) => _mm512_mul_ps(a, b);
        div(a, b) => _mm512_div_ps(a, b);
        mul_add(a, b, c) => _mm512_fmadd_ps(a, b, c);
        max(a, b) => _mm512_max_ps(a, b);
        if_less(a, b, then, otherwise) =>
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), otherwise, then);
        shift_to_exponent(a) => _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(a)));
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        // SAFETY: `self` proves that the CPU has AVX-512F.
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    fn sum_lanes(self, [a, b, c, d]: [__m512; 4]) -> [f32; 4] {
        let halves =
            [self.add_halves(a), self.add_halves(b), self.add_halves(c), self.add_halves(d)];
        self.0.sum_lanes(halves)
    }

    #[inline(always)]
    fn splat_quad(self, quad: &[f32; 4]) -> __m512 {
        // SAFETY: `self` proves that the CPU has AVX-512F, and the array has four floats.
        unsafe { _mm512_broadcast_f32x4(_mm_loadu_ps(quad.as_ptr())) }
    }

    #[inline(always)]
    fn fold_quads(self, vectors: &[__m512]) -> __m512 {
        let (a, b, c, d) = (vectors[0], vectors[1], vectors[2], vectors[3]);
        // SAFETY: `self` proves that the CPU has AVX-512F.
        unsafe {
            let ab =
                self.add(_mm512_shuffle_f32x4::<0x44>(a, b), _mm512_shuffle_f32x4::<0xee>(a, b));
            let cd =
                self.add(_mm512_shuffle_f32x4::<0x44>(c, d), _mm512_shuffle_f32x4::<0xee>(c, d));
            self.add(_mm512_shuffle_f32x4::<0x88>(ab, cd), _mm512_shuffle_f32x4::<0xdd>(ab, cd))
        }
    }

    #[inline(always)]
    fn sum_quads(self, [a, b, c, d]: [__m512; 4]) -> __m512 {
        // SAFETY: as above.
        unsafe {
            let ab = self.add(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
            let cd = self.add(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
            self.add(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd))
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        self.0.prefetch(address);
    }

    #[inline(always)]
    fn prefetch_near(self, address: *const u8) {
        self.0.prefetch_near(address);
    }

    #[inline(always)]
    unsafe fn read_f32(self, from: *const f32) -> __m512 {
        // SAFETY: the caller vouches for the memory, `self` for the instructions.
        unsafe { _mm512_loadu_ps(from) }
    }

    #[inline(always)]
    unsafe fn read_f16(self, from: *const f16) -> __m512 {
        // SAFETY: as above. Unlike `_mm512_cvtph_ps`, this form takes its operand straight from memory.
        unsafe {
            _mm512_cvt_roundph_ps::<_MM_FROUND_CUR_DIRECTION>(_mm256_loadu_si256(from.cast()))
        }
    }

    #[inline(always)]
    unsafe fn read_bf16(self, from: *const bf16) -> __m512 {
        // SAFETY: as above.
        unsafe {
            let words = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(words))
        }
    }

    #[inline(always)]
    unsafe fn read_i8(self, from: *const i8) -> __m512 {
        // SAFETY: as above.
        unsafe { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast()))) }
    }

    #[inline(always)]
    unsafe fn read_i16(self, from: *const i16) -> __m512 {
        // SAFETY: as above.
        unsafe { _mm512_cvtepi32_ps(_mm512_cvtepi16_epi32(_mm256_loadu_si256(from.cast()))) }
    }

    #[inline(always)]
    unsafe fn read_u4(self, from: *const u8) -> __m512 {
        // SAFETY: as above.
        unsafe {
            let halves = [self.0.read_u4(from), self.0.read_u4(from.add(4))];
            core::mem::transmute::<[__m256; 2], __m512>(halves)
        }
    }

    #[inline(always)]
    unsafe fn write_f32(self, to: *mut f32, value: __m512) {
        // SAFETY: as above.
        unsafe { _mm512_storeu_ps(to, value) }
    }

    #[inline(always)]
    unsafe fn write_f16(self, to: *mut f16, value: __m512) {
        // SAFETY: as above.
        unsafe {
            _mm256_storeu_si256(to.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value));
        }
    }

    #[inline(always)]
    unsafe fn transpose(self, from: *const f32, from_pitch: usize, to: *mut f32, to_pitch: usize) {
        for (row, column) in [(0, 0), (0, 8), (8, 0), (8, 8)] {
            // SAFETY: these are quarters of the caller's squares.
            unsafe {
                let from = from.add(row * from_pitch + column);
                self.0.transpose(from, from_pitch, to.add(column * to_pitch + row), to_pitch);
            }
        }
    }
}
