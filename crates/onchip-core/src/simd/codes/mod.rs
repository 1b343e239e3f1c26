//! The vector operations on quantised weights: taking words apart, and integer dot products.

#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

#[cfg(target_arch = "aarch64")]
pub(crate) use neon::NeonDot;
#[cfg(target_arch = "x86_64")]
pub(crate) use x86::{Avx512Bw, Avx512Vnni, AvxVnni};

use super::Simd;

/// The words of four bytes in a block of 32 codes.
pub(crate) const WORDS: usize = 8;

/// An instruction set's vectors, read as a 32-bit word in each lane.
pub(crate) trait Bits: Simd {
    type Words: Copy;

    /// # Safety
    /// `LANES` little-endian words at `from`, in any alignment, must be readable.
    unsafe fn read_words(self, from: *const u8) -> Self::Words;
    fn shift_right(self, words: Self::Words, bits: u32) -> Self::Words;
    fn and(self, words: Self::Words, mask: u32) -> Self::Words;
    /// The floats whose bits are `words | bits`.
    fn or_to_floats(self, words: Self::Words, bits: u32) -> Self::Vector;
    /// The bits of each float.
    fn to_words(self, floats: Self::Vector) -> Self::Words;
    /// The lowest byte of each of four floats, first to last. The two bytes above it must be 0.
    fn pack_bytes(self, floats: [Self::Vector; 4]) -> Self::Words;
}

/// A way to multiply bytes. Holding a value proves that the CPU has it.
///
/// Each lane has 32 unsigned codes of its own, four to a word, and all lanes share 32 signed bytes `x` from
/// -127 to 127. Every sum is exact.
pub(crate) trait Dots: Copy {
    type Simd: Bits;
    /// Four 8-bit codes in each lane, in the form that is quickest to multiply by.
    type Bytes: Copy;
    /// What [`dot_bytes`](Self::dot_bytes) takes off each code.
    const TAKEN_OFF: f32;

    fn simd(self) -> Self::Simd;
    /// As [`Simd::enter`], with these instructions too.
    fn compile<R>(self, work: impl FnOnce() -> R) -> R;
    fn bytes(self, codes: WordsOf<Self>) -> Self::Bytes;
    /// The sum of `(code - TAKEN_OFF) * x`.
    fn dot_bytes(self, codes: &[Self::Bytes; WORDS], x: &[u32; WORDS]) -> VectorOf<Self>;
    /// The sum of `code * x`, for codes below 16.
    fn dot_nibbles(self, codes: &[WordsOf<Self>; WORDS], x: &[u32; WORDS]) -> VectorOf<Self>;
}

pub(crate) type WordsOf<D> = <<D as Dots>::Simd as Bits>::Words;
pub(crate) type VectorOf<D> = <<D as Dots>::Simd as Simd>::Vector;
