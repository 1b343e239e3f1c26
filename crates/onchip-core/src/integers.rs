//! The choice of instructions that multiply bytes, and the blocks of bytes that they take.
#![allow(unsafe_code)]

use crate::simd::codes::WORDS;
use crate::tile::Arena;

/// The numbers that share a scale.
pub(crate) const BLOCK: usize = 4 * WORDS;

/// The instructions that multiply bytes, on a CPU that has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct IntegerDots(pub(crate) Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni,
    #[cfg(target_arch = "x86_64")]
    Avx512Bw,
    #[cfg(target_arch = "x86_64")]
    AvxVnni,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    NeonDot,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

impl IntegerDots {
    /// Plain arithmetic, which runs anywhere.
    pub const fn portable() -> Self {
        Self(Kind::Portable)
    }

    /// The best for `kernels`. `has` is asked about `avx512bw`, `avx512vnni`, `avxvnni` and `dotprod`.
    ///
    /// # Safety
    /// `has` may say yes only to features that the CPU has.
    pub unsafe fn new(kernels: crate::Kernels, has: impl Fn(&str) -> bool) -> Self {
        use crate::Family;
        // Other architectures have nothing to ask about.
        let _ = &has;
        Self(match kernels.family() {
            #[cfg(target_arch = "x86_64")]
            Family::Avx512 if has("avx512bw") && has("avx512vnni") => Kind::Avx512Vnni,
            #[cfg(target_arch = "x86_64")]
            Family::Avx512 if has("avx512bw") => Kind::Avx512Bw,
            #[cfg(target_arch = "x86_64")]
            Family::Avx2 if has("avxvnni") => Kind::AvxVnni,
            #[cfg(target_arch = "x86_64")]
            Family::Avx512 | Family::Avx2 => Kind::Avx2,
            #[cfg(target_arch = "aarch64")]
            Family::Neon if has("dotprod") => Kind::NeonDot,
            #[cfg(target_arch = "aarch64")]
            Family::Neon => Kind::Neon,
            Family::Portable => Kind::Portable,
        })
    }

    /// Whether many rows are multiplied by codes of so many bits sooner as floats. Without VNNI, 64 products
    /// of 8 bits take four AVX-512 instructions either way, and as floats they need no scaling.
    #[doc(hidden)]
    pub fn trails_floats(self, bits: usize) -> bool {
        match (self.0, bits) {
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx512Bw, 8) => true,
            _ => false,
        }
    }

    /// The name of the instruction that multiplies, such as `vnni`.
    pub const fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512Vnni | Kind::AvxVnni => "vnni",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512Bw | Kind::Avx2 => "maddubs",
            #[cfg(target_arch = "aarch64")]
            Kind::NeonDot => "sdot",
            #[cfg(target_arch = "aarch64")]
            Kind::Neon => "smlal",
            Kind::Portable => "integer",
        }
    }
}

/// Evaluates an expression with `$d` as the [`Dots`](crate::simd::codes::Dots) of some [`IntegerDots`].
macro_rules! with_dots {
    ($dots:expr, |$d:ident| $body:expr) => {
        $crate::integers::with_dots!($dots, $d, $body,
            "x86_64" Avx512Vnni codes::Avx512Vnni, "x86_64" Avx512Bw codes::Avx512Bw,
            "x86_64" AvxVnni codes::AvxVnni, "x86_64" Avx2 Avx2,
            "aarch64" NeonDot codes::NeonDot, "aarch64" Neon Neon)
    };
    ($dots:expr, $d:ident, $body:expr, $($arch:literal $kind:ident $($token:ident)::+),*) => {
        match $dots.0 {
            $(#[cfg(target_arch = $arch)]
            $crate::integers::Kind::$kind => {
                // SAFETY: whoever made the `IntegerDots` vouched for the CPU.
                let $d = unsafe { $crate::simd::$($token)::+::new() };
                $body
            })*
            $crate::integers::Kind::Portable => {
                let $d: $crate::simd::Portable = $crate::simd::Portable;
                $body
            }
        }
    };
}
pub(crate) use with_dots;

/// 32 numbers as signed bytes with one scale: the side of a product that all lanes share.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Activations {
    pub codes: [u32; WORDS],
    pub scale: f32,
    /// Minus the sum of the codes: what each unit of a zero point adds to the product.
    pub minus_sum: f32,
}

impl Activations {
    /// Room for so many.
    pub const fn take<'a>(count: usize, arena: &mut Arena<'a>) -> &'a mut [Self] {
        const FLOATS: usize = size_of::<Activations>() / 4;
        let floats = arena.floats(count * FLOATS);
        // SAFETY: it has the alignment of a float, no padding, and any bits are a value.
        unsafe {
            core::slice::from_raw_parts_mut(floats.as_mut_ptr().cast(), floats.len() / FLOATS)
        }
    }

    /// NaN or an infinity leaves a scale that is not finite, and so products that are not.
    #[inline(always)]
    pub fn new(x: &[f32; BLOCK]) -> Self {
        let (scale, inverse) = scale_of(x);
        Self::rounded(x, inverse, scale)
    }

    /// Each code is the integer nearest to `x * inverse`, which must lie within 127 of 0.
    #[inline(always)]
    pub fn rounded(x: &[f32; BLOCK], inverse: f32, scale: f32) -> Self {
        const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
        let (mut codes, mut sum) = ([0_u8; BLOCK], 0_i32);
        for (code, x) in codes.iter_mut().zip(x) {
            let rounded = (x * inverse + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
            (*code, sum) = (rounded as u8, sum.wrapping_sub(rounded));
        }
        let codes = bytemuck::cast::<_, [u32; WORDS]>(codes).map(u32::from_le);
        Self { codes, scale, minus_sum: sum as f32 }
    }
}

/// The largest size among some numbers: NaN if one is.
#[inline(always)]
pub(crate) fn largest_size(x: &[f32]) -> f32 {
    f32::from_bits(x.iter().map(|x| x.abs().to_bits() as i32).fold(0, i32::max) as u32)
}

/// A block's scale, and its inverse.
#[inline(always)]
pub(crate) fn scale_of(x: &[f32; BLOCK]) -> (f32, f32) {
    let largest = largest_size(x);
    // The inverse for a smaller number would overflow.
    let largest = if largest < 1e-36 { 1e-36 } else { largest };
    (largest * (1.0 / 127.0), 127.0 / largest)
}
