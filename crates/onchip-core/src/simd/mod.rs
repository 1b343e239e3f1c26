//! The few vector operations that every kernel is written in, and each instruction set's version.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub(crate) mod codes;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
pub(crate) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(crate) use {avx2::Avx2, avx512::Avx512};

use half::{bf16, f16};

/// No instruction set has more lanes than this.
pub(crate) const MAX_LANES: usize = 16;

/// Four neighbouring lanes. Every vector is a whole number of quads.
pub(crate) const QUAD: usize = 4;

/// An instruction set. Holding a value proves that the CPU has it.
///
/// Vector code must be inlined into a call of [`enter`](Self::enter), closures included. Elsewhere it
/// is still correct, but each operation becomes a function call.
pub(crate) trait Simd: Copy {
    type Vector: Copy;
    const LANES: usize;
    /// Vectors across a register tile of six rows: 2 with 16 registers, 4 with 32.
    const PANEL: usize;

    /// Runs `work` in a function of its own that is compiled for this instruction set.
    fn enter<R>(self, work: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`, fused where the instruction set can.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// NaN where `b` is, and either operand where only `a` is.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `then` where `a < b`; `otherwise` elsewhere, and so where either is NaN.
    fn if_less(
        self,
        a: Self::Vector,
        b: Self::Vector,
        then: Self::Vector,
        otherwise: Self::Vector,
    ) -> Self::Vector;
    /// Shifts the bits left by 23, which makes the lowest ones the exponent.
    fn shift_to_exponent(self, a: Self::Vector) -> Self::Vector;
    /// The sum of the lanes of each of four vectors.
    fn sum_lanes(self, vectors: [Self::Vector; 4]) -> [f32; 4];
    /// These four numbers in every quad.
    fn splat_quad(self, quad: &[f32; QUAD]) -> Self::Vector;
    /// Quad `n` is the sum of all the quads of vector `n`. Vectors beyond the last quad are ignored.
    fn fold_quads(self, vectors: &[Self::Vector]) -> Self::Vector;
    /// In each quad, lane `n` is the sum of the lanes of that quad of vector `n`.
    fn sum_quads(self, vectors: [Self::Vector; QUAD]) -> Self::Vector;

    /// Asks for the cache line at `address`, which need not be valid.
    fn prefetch(self, address: *const u8);
    /// As [`prefetch`](Self::prefetch), but all the way into L1.
    fn prefetch_near(self, address: *const u8);

    /// # Safety
    /// `LANES` elements at `from` must be readable.
    unsafe fn read_f32(self, from: *const f32) -> Self::Vector;
    /// # Safety
    /// As for [`read_f32`](Self::read_f32).
    unsafe fn read_f16(self, from: *const f16) -> Self::Vector;
    /// # Safety
    /// As for [`read_f32`](Self::read_f32).
    unsafe fn read_bf16(self, from: *const bf16) -> Self::Vector;
    /// # Safety
    /// As for [`read_f32`](Self::read_f32).
    unsafe fn read_i8(self, from: *const i8) -> Self::Vector;
    /// # Safety
    /// As for [`read_f32`](Self::read_f32).
    unsafe fn read_i16(self, from: *const i16) -> Self::Vector;
    /// Two codes to a byte, the first in its low half.
    ///
    /// # Safety
    /// As for [`read_f32`](Self::read_f32).
    unsafe fn read_u4(self, from: *const u8) -> Self::Vector;
    /// # Safety
    /// `LANES` elements at `to` must be writable.
    unsafe fn write_f32(self, to: *mut f32, value: Self::Vector);
    /// Rounds to the nearest, ties to even.
    ///
    /// # Safety
    /// As for [`write_f32`](Self::write_f32).
    unsafe fn write_f16(self, to: *mut f16, value: Self::Vector);
    /// Transposes a square of `LANES` rows.
    ///
    /// # Safety
    /// Both squares must be valid, and apart.
    unsafe fn transpose(self, from: *const f32, from_pitch: usize, to: *mut f32, to_pitch: usize);

    #[inline(always)]
    fn zero(self) -> Self::Vector {
        self.splat(0.0)
    }

    /// The vector that starts at `from[at]`.
    #[inline(always)]
    fn load(self, from: &[f32], at: usize) -> Self::Vector {
        // SAFETY: the slice has `LANES` elements.
        unsafe { self.read_f32(from[at..at + Self::LANES].as_ptr()) }
    }

    #[inline(always)]
    fn store(self, to: &mut [f32], at: usize, value: Self::Vector) {
        // SAFETY: the slice has `LANES` elements.
        unsafe { self.write_f32(to[at..at + Self::LANES].as_mut_ptr(), value) }
    }

    /// The start of each vector in `0..length`; the last may reach past the end.
    #[inline(always)]
    fn steps(self, length: usize) -> impl Iterator<Item = usize> {
        (0..length.div_ceil(Self::LANES)).map(|step| step * Self::LANES)
    }
}

/// Implements safe methods of [`Simd`] that are one expression of intrinsics each.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! leaves {
    ($($name:ident($($operand:ident),*) => $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($operand: Self::Vector),*) -> Self::Vector {
            // SAFETY: `self` proves that the CPU has these instructions.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use leaves;

#[cfg(test)]
pub(crate) mod tests;
