//! AVX2 and AVX-512, each with and without VNNI.
//!
//! Without VNNI, bytes are multiplied unsigned by signed, and pairs of products saturate at 16 bits. Sixteen
//! products of a 4-bit code stay below that. An 8-bit code gives its sign to `x` first, which leaves a pair
//! at no more than `2 * 128 * 127`.

use core::arch::x86_64::*;

use super::{Bits, Dots, WORDS};
use crate::simd::{Avx2, Avx512};

/// Implements methods that are one expression of intrinsics each.
macro_rules! intrinsics {
    ($($name:ident($($operand:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($operand: $type),*) -> $result {
            // SAFETY: `self` proves that the CPU has these instructions.
            unsafe { $body }
        }
    )*};
}

/// Implements [`Dots::simd`] and [`Dots::compile`].
macro_rules! compiled_for {
    ($simd:ident, $features:literal) => {
        type Simd = $simd;

        intrinsics! { simd() -> $simd = $simd::new(); }

        #[inline(always)]
        fn compile<R>(self, work: impl FnOnce() -> R) -> R {
            #[target_feature(enable = $features)]
            fn compiled<R>(work: impl FnOnce() -> R) -> R {
                work()
            }
            // SAFETY: `self` proves that the CPU has these features.
            unsafe { compiled(work) }
        }
    };
}

macro_rules! tokens {
    ($($name:ident needs $features:literal;)*) => {$(
        #[derive(Clone, Copy, Debug)]
        pub(crate) struct $name(());

        impl $name {
            /// # Safety
            #[doc = concat!("The CPU must have ", $features, ".")]
            #[inline(always)]
            pub unsafe fn new() -> Self {
                Self(())
            }
        }
    )*};
}

tokens! {
    AvxVnni needs "AVX-VNNI, and all that `Avx2` needs";
    Avx512Bw needs "AVX-512BW, and all that `Avx512` needs";
    Avx512Vnni needs "AVX-512 VNNI, and all that `Avx512Bw` needs";
}

/// Folds `$step` over a block's words, from `$start`, with each word of `x` in every lane.
macro_rules! fold {
    ($codes:ident, $x:ident, $splat:ident, $start:expr, |$sum:ident, $code:pat_param, $word:ident| $step:expr) => {{
        let mut $sum = $start;
        for index in 0..WORDS {
            let ($code, $word) = ($codes[index], $splat($x[index] as i32));
            $sum = $step;
        }
        $sum
    }};
}

impl Bits for Avx2 {
    type Words = __m256i;

    #[inline(always)]
    unsafe fn read_words(self, from: *const u8) -> __m256i {
        // SAFETY: the caller vouches for the memory, `self` for the instructions.
        unsafe { _mm256_loadu_si256(from.cast()) }
    }

    intrinsics! {
        shift_right(words: __m256i, bits: u32) -> __m256i =
            _mm256_srlv_epi32(words, _mm256_set1_epi32(bits as i32));
        and(words: __m256i, mask: u32) -> __m256i = _mm256_and_si256(words, _mm256_set1_epi32(mask as i32));
        or_to_floats(words: __m256i, bits: u32) -> __m256 =
            _mm256_castsi256_ps(_mm256_or_si256(words, _mm256_set1_epi32(bits as i32)));
        to_words(floats: __m256) -> __m256i = _mm256_castps_si256(floats);
        pack_bytes(floats: [__m256; 4]) -> __m256i = _mm256_or_si256(
            _mm256_or_si256(
                _mm256_and_si256(_mm256_castps_si256(floats[0]), _mm256_set1_epi32(255)),
                _mm256_slli_epi32::<8>(_mm256_castps_si256(floats[1])),
            ),
            _mm256_or_si256(
                _mm256_slli_epi32::<16>(_mm256_castps_si256(floats[2])),
                _mm256_slli_epi32::<24>(_mm256_castps_si256(floats[3])),
            ),
        );
    }
}

impl Bits for Avx512 {
    type Words = __m512i;

    #[inline(always)]
    unsafe fn read_words(self, from: *const u8) -> __m512i {
        // SAFETY: the caller vouches for the memory, `self` for the instructions.
        unsafe { _mm512_loadu_si512(from.cast()) }
    }

    intrinsics! {
        shift_right(words: __m512i, bits: u32) -> __m512i =
            _mm512_srlv_epi32(words, _mm512_set1_epi32(bits as i32));
        and(words: __m512i, mask: u32) -> __m512i = _mm512_and_si512(words, _mm512_set1_epi32(mask as i32));
        or_to_floats(words: __m512i, bits: u32) -> __m512 =
            _mm512_castsi512_ps(_mm512_or_si512(words, _mm512_set1_epi32(bits as i32)));
        to_words(floats: __m512) -> __m512i = _mm512_castps_si512(floats);
        pack_bytes(floats: [__m512; 4]) -> __m512i = _mm512_or_si512(
            _mm512_or_si512(
                _mm512_and_si512(_mm512_castps_si512(floats[0]), _mm512_set1_epi32(255)),
                _mm512_slli_epi32::<8>(_mm512_castps_si512(floats[1])),
            ),
            _mm512_or_si512(
                _mm512_slli_epi32::<16>(_mm512_castps_si512(floats[2])),
                _mm512_slli_epi32::<24>(_mm512_castps_si512(floats[3])),
            ),
        );
    }
}

impl Dots for Avx2 {
    /// The sizes of the signed codes, and the codes.
    type Bytes = (__m256i, __m256i);
    const TAKEN_OFF: f32 = 128.0;

    compiled_for!(Avx2, "avx2,fma,f16c");

    intrinsics! {
        bytes(codes: __m256i) -> Self::Bytes = {
            let signed = _mm256_xor_si256(codes, _mm256_set1_epi8(i8::MIN));
            (_mm256_abs_epi8(signed), signed)
        };
        dot_bytes(codes: &[Self::Bytes; WORDS], x: &[u32; WORDS]) -> __m256 = _mm256_cvtepi32_ps(
            fold!(codes, x, _mm256_set1_epi32, _mm256_setzero_si256(), |sum, (size, signed), word| {
                let pairs = _mm256_maddubs_epi16(size, _mm256_sign_epi8(word, signed));
                _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
            })
        );
        dot_nibbles(codes: &[__m256i; WORDS], x: &[u32; WORDS]) -> __m256 = {
            let halves = fold!(codes, x, _mm256_set1_epi32, _mm256_setzero_si256(), |sum, code, word| {
                _mm256_add_epi16(sum, _mm256_maddubs_epi16(code, word))
            });
            _mm256_cvtepi32_ps(_mm256_madd_epi16(halves, _mm256_set1_epi16(1)))
        };
    }
}

impl Dots for Avx512Bw {
    /// The low and the high halves of the codes. Two products of nibbles cost no more than moving a sign.
    type Bytes = (__m512i, __m512i);
    const TAKEN_OFF: f32 = 0.0;

    compiled_for!(Avx512, "avx512bw,avx512f,avx2,fma,f16c");

    intrinsics! {
        bytes(codes: __m512i) -> Self::Bytes = {
            let nibble = _mm512_set1_epi8(15);
            (_mm512_and_si512(codes, nibble), _mm512_and_si512(_mm512_srli_epi32::<4>(codes), nibble))
        };
        dot_bytes(codes: &[Self::Bytes; WORDS], x: &[u32; WORDS]) -> __m512 = {
            let zeros = (_mm512_setzero_si512(), _mm512_setzero_si512());
            let (low, high) = fold!(codes, x, _mm512_set1_epi32, zeros, |sums, (low, high), word| (
                _mm512_add_epi16(sums.0, _mm512_maddubs_epi16(low, word)),
                _mm512_add_epi16(sums.1, _mm512_maddubs_epi16(high, word)),
            ));
            let high = _mm512_madd_epi16(high, _mm512_set1_epi16(16));
            _mm512_cvtepi32_ps(_mm512_add_epi32(_mm512_madd_epi16(low, _mm512_set1_epi16(1)), high))
        };
        dot_nibbles(codes: &[__m512i; WORDS], x: &[u32; WORDS]) -> __m512 = {
            let halves = fold!(codes, x, _mm512_set1_epi32, _mm512_setzero_si512(), |sum, code, word| {
                _mm512_add_epi16(sum, _mm512_maddubs_epi16(code, word))
            });
            _mm512_cvtepi32_ps(_mm512_madd_epi16(halves, _mm512_set1_epi16(1)))
        };
    }
}

/// Implements the products of [`Dots`] with an instruction that adds four of them to each lane.
macro_rules! four_at_once {
    ($words:ty, $vector:ty, $splat:ident, $dot:ident, $to_floats:ident) => {
        type Bytes = $words;
        const TAKEN_OFF: f32 = 0.0;

        #[inline(always)]
        fn bytes(self, codes: $words) -> $words {
            codes
        }

        intrinsics! {
            dot_bytes(codes: &[$words; WORDS], x: &[u32; WORDS]) -> $vector =
                $to_floats(fold!(codes, x, $splat, $splat(0), |sum, code, word| $dot(sum, code, word)));
        }

        #[inline(always)]
        fn dot_nibbles(self, codes: &[$words; WORDS], x: &[u32; WORDS]) -> $vector {
            self.dot_bytes(codes, x)
        }
    };
}

impl Dots for AvxVnni {
    compiled_for!(Avx2, "avxvnni,avx2,fma,f16c");
    four_at_once!(__m256i, __m256, _mm256_set1_epi32, _mm256_dpbusd_avx_epi32, _mm256_cvtepi32_ps);
}

impl Dots for Avx512Vnni {
    compiled_for!(Avx512, "avx512vnni,avx512bw,avx512f,avx2,fma,f16c");
    four_at_once!(__m512i, __m512, _mm512_set1_epi32, _mm512_dpbusd_epi32, _mm512_cvtepi32_ps);
}
