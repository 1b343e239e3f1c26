//! AVX2 with FMA and F16C: 16 registers of 8 lanes.

use core::arch::x86_64::*;

use half::{bf16, f16};

use super::{Simd, leaves};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2(());

impl Avx2 {
    /// # Safety
    /// The CPU must have AVX2, FMA and F16C.
    #[inline(always)]
    pub unsafe fn new() -> Self {
        Self(())
    }
}

impl Simd for Avx2 {
    type Vector = __m256;
    const LANES: usize = 8;
    const PANEL: usize = 2;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn compiled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { compiled(work) }
    }

    leaves! {
        add(a, b) => _mm256_add_ps(a, b);
        sub(a, b) => _mm256_sub_ps(a, b);
        mul(a, b) => _mm256_mul_ps(a, b);
        div(a, b) => _mm256_div_ps(a, b);
        mul_add(a, b, c) => _mm256_fmadd_ps(a, b, c);
        max(a, b) => _mm256_max_ps(a, b);
        if_less(a, b, then, otherwise) =>
            _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps::<_CMP_LT_OQ>(a, b));
        shift_to_exponent(a) => _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(a)));
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m256 {
        // SAFETY: `self` proves that the CPU has AVX.
        unsafe { _mm256_set1_ps(value) }
    }

    #[inline(always)]
    fn sum_lanes(self, vectors: [__m256; 4]) -> [f32; 4] {
        let halves = self.sum_quads(vectors);
        // SAFETY: `self` proves that the CPU has AVX, and any four floats are an array of them.
        unsafe {
            let sums =
                _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves));
            core::mem::transmute::<__m128, [f32; 4]>(sums)
        }
    }

    #[inline(always)]
    fn splat_quad(self, quad: &[f32; 4]) -> __m256 {
        // SAFETY: `self` proves that the CPU has AVX, and the array has four floats.
        unsafe { _mm256_loadu2_m128(quad.as_ptr(), quad.as_ptr()) }
    }

    #[inline(always)]
    fn fold_quads(self, vectors: &[__m256]) -> __m256 {
        let (a, b) = (vectors[0], vectors[1]);
        // SAFETY: `self` proves that the CPU has AVX.
        unsafe {
            _mm256_add_ps(_mm256_blend_ps::<0xf0>(a, b), _mm256_permute2f128_ps::<0x21>(a, b))
        }
    }

    #[inline(always)]
    fn sum_quads(self, [a, b, c, d]: [__m256; 4]) -> __m256 {
        // SAFETY: as above.
        unsafe {
            let ab = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let cd = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            _mm256_add_ps(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xee>(ab, cd))
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }

    #[inline(always)]
    fn prefetch_near(self, address: *const u8) {
        // SAFETY: as above.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }

    #[inline(always)]
    unsafe fn read_f32(self, from: *const f32) -> __m256 {
        // SAFETY: the caller vouches for the memory, `self` for the instructions.
        unsafe { _mm256_loadu_ps(from) }
    }

    #[inline(always)]
    unsafe fn read_f16(self, from: *const f16) -> __m256 {
        // SAFETY: as above.
        unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
    }

    #[inline(always)]
    unsafe fn read_bf16(self, from: *const bf16) -> __m256 {
        // SAFETY: as above.
        unsafe {
            let words = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words))
        }
    }

    #[inline(always)]
    unsafe fn read_i8(self, from: *const i8) -> __m256 {
        // SAFETY: as above.
        unsafe { _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast()))) }
    }

    #[inline(always)]
    unsafe fn read_i16(self, from: *const i16) -> __m256 {
        // SAFETY: as above.
        unsafe { _mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(_mm_loadu_si128(from.cast()))) }
    }

    #[inline(always)]
    unsafe fn read_u4(self, from: *const u8) -> __m256 {
        // SAFETY: as above.
        unsafe {
            let word = _mm256_set1_epi32(from.cast::<i32>().read_unaligned());
            let shifted = _mm256_srlv_epi32(word, _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
            _mm256_cvtepi32_ps(_mm256_and_si256(shifted, _mm256_set1_epi32(15)))
        }
    }

    #[inline(always)]
    unsafe fn write_f32(self, to: *mut f32, value: __m256) {
        // SAFETY: as above.
        unsafe { _mm256_storeu_ps(to, value) }
    }

    #[inline(always)]
    unsafe fn write_f16(self, to: *mut f16, value: __m256) {
        // SAFETY: as above.
        unsafe { _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value)) }
    }

    #[inline(always)]
    unsafe fn transpose(self, from: *const f32, from_pitch: usize, to: *mut f32, to_pitch: usize) {
        // Loading rows four apart into one register leaves no shuffle to cross its halves.
        for column in [0, 4] {
            // SAFETY: as above.
            unsafe {
                let mut rows = [self.zero(); 4];
                for (index, row) in rows.iter_mut().enumerate() {
                    let low = from.add(index * from_pitch + column);
                    *row = _mm256_loadu2_m128(low.add(4 * from_pitch), low);
                }
                let [a, b, c, d] = rows;
                let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
                let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
                let to = to.add(column * to_pitch);
                self.write_f32(to, _mm256_shuffle_ps::<0x44>(ab_low, cd_low));
                self.write_f32(to.add(to_pitch), _mm256_shuffle_ps::<0xee>(ab_low, cd_low));
                self.write_f32(to.add(2 * to_pitch), _mm256_shuffle_ps::<0x44>(ab_high, cd_high));
                self.write_f32(to.add(3 * to_pitch), _mm256_shuffle_ps::<0xee>(ab_high, cd_high));
            }
        }
    }
}
