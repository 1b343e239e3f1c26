//! One block of a quantised head, to and from f32.
#![allow(unsafe_code)]

use crate::Format;
use crate::simd::{MAX_LANES, Simd};

/// The elements that share a scale.
pub(crate) const BLOCK: usize = 32;
/// The most bytes that a block's codes take.
pub(crate) const MOST_BYTES: usize = 2 * BLOCK;

/// The bytes of a block's codes.
pub(crate) const fn block_bytes(format: Format) -> usize {
    match format {
        Format::U4 => BLOCK / 2,
        other => BLOCK * other.size(),
    }
}

/// Whether blocks are stored [rotated](rotate).
pub(crate) const fn is_rotated(format: Format) -> bool {
    matches!(format, Format::I8 | Format::U4)
}

/// The orthonormal Walsh-Hadamard transform of each block, which is its own inverse.
///
/// It keeps dot products, so attention turns the queries and the output, and never the cache.
#[inline(always)]
pub(crate) fn rotate(row: &mut [f32]) {
    #[inline(always)]
    fn butterflies<const APART: usize>(from: [f32; BLOCK]) -> [f32; BLOCK] {
        let mut to = from;
        for (index, to) in to.iter_mut().enumerate() {
            let sign = if index & APART == 0 { 1.0 } else { -1.0 };
            *to = from[index ^ APART] + sign * from[index];
        }
        to
    }
    for block in row.as_chunks_mut::<BLOCK>().0 {
        let near = butterflies::<4>(butterflies::<2>(butterflies::<1>(*block)));
        *block = butterflies::<16>(butterflies::<8>(near));
        block.iter_mut().for_each(|x| *x *= core::f32::consts::FRAC_1_SQRT_2 / 4.0);
    }
}

/// The bits of an f16 that is 1/256 of an E4M3 code.
#[inline(always)]
pub(crate) fn e4m3_to_small_f16(code: u8) -> u16 {
    let bits = (i16::from(code as i8) << 7) as u16 & 0xbfff;
    // Only NaN's seven ones carry into the top bit of the exponent.
    bits | bits.wrapping_add(0x80) & 0x4000
}

/// How a format's vectors are read.
pub(crate) trait Codec {
    const FORMAT: Format;

    /// The elements of `row` from `at` on: `code * scale + offset`, given what [`read_fit`] read.
    ///
    /// # Safety
    /// They must be readable, and `at` a multiple of the lanes.
    unsafe fn read<S: Simd>(s: S, row: *const u8, at: usize, fit: [S::Vector; 2]) -> S::Vector;
}

macro_rules! codecs {
    ($($format:ident: |$s:ident, $from:ident, $fit:pat_param| $value:expr;)*) => {$(
        pub(crate) struct $format;

        impl Codec for $format {
            const FORMAT: Format = Format::$format;

            #[inline(always)]
            unsafe fn read<S: Simd>($s: S, row: *const u8, at: usize, $fit: [S::Vector; 2]) -> S::Vector {
                let $from = row.wrapping_add(if const { Self::FORMAT.bits() == 4 } { at / 2 } else { at * Self::FORMAT.size() });
                // SAFETY: the caller vouches for the elements.
                unsafe { $value }
            }
        }
    )*};
}

codecs! {
    F32: |s, from, _| s.read_f32(from.cast());
    F16: |s, from, _| s.read_f16(from.cast());
    BF16: |s, from, _| s.read_bf16(from.cast());
    E4M3: |s, from, [scale, _]| s.mul(read_as_f16(s, from, e4m3_to_small_f16), scale);
    E5M2: |s, from, [scale, _]| s.mul(read_as_f16(s, from, |code| u16::from(code) << 8), scale);
    I8: |s, from, [scale, _]| s.mul(s.read_i8(from.cast()), scale);
    I16: |s, from, [scale, _]| s.mul(s.read_i16(from.cast()), scale);
    U4: |s, from, [scale, offset]| s.mul_add(s.read_u4(from), scale, offset);
}

/// Evaluates an expression with `$codec` as the [`Codec`] of a format, which must meet a condition.
macro_rules! with_codec {
    ($format:expr, $codec:ident if $condition:expr => $body:expr) => {
        with_codec!($format, $codec, $condition, $body, F32 F16 BF16 E4M3 E5M2 I8 I16 U4)
    };
    ($format:expr, $codec:ident, $condition:expr, $body:expr, $($name:ident)*) => {
        match $format {
            $(Format::$name => {
                type $codec = $crate::cache::codec::$name;
                if $condition { $body } else { unreachable!("this format is read another way") }
            })*
            Format::Mask => unreachable!("keys and values are not masks"),
        }
    };
}
pub(crate) use with_codec;

/// # Safety
/// `LANES` bytes at `from` must be readable.
#[inline(always)]
unsafe fn read_as_f16<S: Simd>(s: S, from: *const u8, widen: impl Fn(u8) -> u16) -> S::Vector {
    let mut halves = [0; MAX_LANES];
    // SAFETY: the caller vouches for the bytes, and `halves` holds any vector.
    unsafe {
        for (lane, half) in halves[..S::LANES].iter_mut().enumerate() {
            *half = widen(*from.wrapping_add(lane));
        }
        s.read_f16(halves.as_ptr().cast())
    }
}

/// The scale of FP8 that has none: 1 in bf16.
pub(crate) static UNIT_SCALE: u16 = 0x3f80;

/// A block's scale and offset, as [`Codec::read`] takes them, from a row of bf16s that are `step` bytes apart.
///
/// # Safety
/// If the format is coded, the row must have them.
#[inline(always)]
pub(crate) unsafe fn read_fit<S: Simd, C: Codec>(
    s: S,
    row: *const u8,
    step: isize,
    block: usize,
) -> [S::Vector; 2] {
    let at = |index: usize| {
        // SAFETY: the caller vouches for the row.
        let bits = unsafe { *row.wrapping_offset(index as isize * step).cast::<u16>() };
        f32::from_bits(u32::from(bits) << 16)
    };
    match C::FORMAT {
        Format::U4 => [s.splat(at(2 * block)), s.splat(at(2 * block + 1))],
        Format::E4M3 => [s.splat(256.0 * at(block)); 2],
        Format::E5M2 | Format::I8 | Format::I16 => [s.splat(at(block)); 2],
        _ => [s.zero(); 2],
    }
}

/// The scale and the offset, both exact in bf16, with which a block's codes cover all its values.
#[inline(always)]
pub(crate) fn fit(format: Format, block: &[f32; BLOCK]) -> (f32, f32) {
    /// Integers that are ordered as the floats are, whose maximum vectorises. Its own inverse.
    #[inline(always)]
    fn ordered(bits: i32) -> i32 {
        bits ^ (bits >> 31) & i32::MAX
    }
    let (mut low, mut high) = (i32::MAX, i32::MIN);
    for x in block {
        let key = ordered(x.to_bits() as i32);
        (low, high) = (low.min(key), high.max(key));
    }
    let [low, high] = [low, high].map(|key| f32::from_bits(ordered(key) as u32));
    if !(low.is_finite() && high.is_finite()) {
        return (f32::NAN, 0.0);
    }
    let away_from_zero = |x: f32| f32::from_bits((x.to_bits() + 0xffff) & 0xffff_0000);
    if format == Format::U4 {
        let offset = if low < 0.0 {
            away_from_zero(low)
        } else {
            f32::from_bits(low.to_bits() & 0xffff_0000)
        };
        return (away_from_zero((high - offset) / largest_code(format)), offset);
    }
    (away_from_zero(low.abs().max(high.abs()) / largest_code(format)), 0.0)
}

const fn largest_code(format: Format) -> f32 {
    match format {
        Format::U4 => 15.0,
        Format::I8 => 127.0,
        Format::I16 => 32767.0,
        Format::E4M3 => 448.0,
        _ => 57344.0,
    }
}

/// The nearest codes, ties to even. All are 0 if the scale is 0 or not finite.
#[inline(always)]
pub(crate) fn encode(
    format: Format,
    block: &[f32; BLOCK],
    (scale, offset): (f32, f32),
) -> [u8; MOST_BYTES] {
    /// Adding this rounds to an integer, and leaves it in the lowest bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    let mut bytes = [0; MOST_BYTES];
    if scale == 0.0 || !scale.is_finite() {
        return bytes;
    }
    let (most, mut codes) = (largest_code(format), *block);
    codes.iter_mut().for_each(|x| *x = ((*x - offset) / scale).clamp(-most, most));
    let integer = |x: f32| (x + ROUNDER).to_bits();
    match format {
        Format::I8 => bytes.iter_mut().zip(codes).for_each(|(byte, x)| *byte = integer(x) as u8),
        Format::E4M3 => bytes.iter_mut().zip(codes).for_each(|(byte, x)| *byte = to_fp8::<3, 7>(x)),
        Format::E5M2 => {
            bytes.iter_mut().zip(codes).for_each(|(byte, x)| *byte = to_fp8::<2, 15>(x))
        }
        Format::U4 => {
            for (byte, &[first, second]) in bytes.iter_mut().zip(codes.as_chunks().0) {
                *byte = (integer(first) & 15 | integer(second) << 4) as u8;
            }
        }
        _ => {
            for (pair, x) in bytes.as_chunks_mut().0.iter_mut().zip(codes) {
                *pair = (integer(x) as u16).to_ne_bytes();
            }
        }
    }
    bytes
}

/// Rounds NaN, or a number within the format's range, to 8 bits with this many of mantissa and this bias.
#[inline(always)]
fn to_fp8<const MANTISSA: u32, const BIAS: u32>(x: f32) -> u8 {
    let (sign, size, dropped) = (x.to_bits() >> 24 & 0x80, x.abs().to_bits(), 23 - MANTISSA);
    let rebased = size.wrapping_sub((127 - BIAS) << 23);
    let normal = rebased.wrapping_add((1 << (dropped - 1)) - 1 + (size >> dropped & 1)) >> dropped;
    // The last bit of this number is worth the smallest code.
    let rounder = f32::from_bits((127 - BIAS + 1 + dropped) << 23);
    let subnormal = (x.abs() + rounder).to_bits().wrapping_sub(rounder.to_bits());
    let code = if size < (127 - BIAS + 1) << 23 { subnormal } else { normal };
    (if x.is_nan() { 0x7f } else { sign | code }) as u8
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::tests::on_every_simd;

    /// From the formats' definitions.
    fn fp8_value(format: Format, code: u8) -> f32 {
        let (mantissa_bits, bias) = if format == Format::E4M3 { (3, 7) } else { (2, 15) };
        let (exponent, mantissa) =
            (i32::from(code & 0x7f) >> mantissa_bits, code & ((1 << mantissa_bits) - 1));
        let fraction = f32::from(mantissa) / (1 << mantissa_bits) as f32;
        let size = match (format, exponent, mantissa) {
            (Format::E4M3, 15, 7) | (Format::E5M2, 31, 1..) => f32::NAN,
            (Format::E5M2, 31, 0) => f32::INFINITY,
            (_, 0, _) => fraction * 2_f32.powi(1 - bias),
            _ => (1.0 + fraction) * 2_f32.powi(exponent - bias),
        };
        if code < 0x80 { size } else { -size }
    }

    fn decoded<S: Simd>(
        s: S,
        format: Format,
        bytes: [u8; MOST_BYTES],
        fit: (f32, f32),
    ) -> [f32; BLOCK] {
        let (mut values, aligned) = ([0.0; BLOCK], bytemuck::cast::<_, [u16; BLOCK]>(bytes));
        let fit = [fit.0, fit.1].map(half::bf16::from_f32);
        for at in s.steps(BLOCK) {
            // SAFETY: no block is longer than this, and its scale and offset are here.
            let vector = with_codec!(format, C if true => unsafe {
                C::read(s, aligned.as_ptr().cast(), at, read_fit::<S, C>(s, fit.as_ptr().cast(), 2, 0))
            });
            s.store(&mut values, at, vector);
        }
        values
    }

    #[test]
    fn every_fp8_code_is_read_exactly() {
        fn test<S: Simd>(s: S) {
            for format in [Format::E4M3, Format::E5M2] {
                for code in 0..=255 {
                    let (got, expected) = (
                        decoded(s, format, [code; MOST_BYTES], (1.0, 0.0))[31],
                        fp8_value(format, code),
                    );
                    assert!(
                        got.to_bits() == expected.to_bits() || (got.is_nan() && expected.is_nan()),
                        "{format:?} {code}"
                    );
                }
            }
        }
        on_every_simd!(test);
    }

    #[test]
    fn fp8_rounds_to_nearest_even_and_saturates() {
        for (format, last) in [(Format::E4M3, 0x7e), (Format::E5M2, 0x7b)] {
            let code_of = |x: f32| encode(format, &[x; BLOCK], (1.0, 0.0))[0];
            for code in 0..last {
                let tie = (fp8_value(format, code) + fp8_value(format, code + 1)) / 2.0;
                let got = [tie.next_down(), tie, tie.next_up(), -tie].map(code_of);
                assert_eq!(got, [code, code + code % 2, code + 1, 0x80 | (code + code % 2)]);
            }
            assert_eq!([1e9, f32::NEG_INFINITY, f32::NAN].map(code_of), [last, 0x80 | last, 0x7f]);
        }
    }

    #[test]
    fn integer_codes_come_back_within_half_a_step() {
        fn test<S: Simd>(s: S) {
            let wave = core::array::from_fn(|index| (index as f32).sin() - 0.3);
            for format in [Format::I8, Format::I16, Format::U4] {
                for block in [wave, [0.001; BLOCK], [-7.0; BLOCK], [0.0; BLOCK]] {
                    let fit = fit(format, &block);
                    let back = decoded(s, format, encode(format, &block, fit), fit);
                    assert!(
                        block.iter().zip(back).all(|(x, y)| (x - y).abs() <= 0.505 * fit.0),
                        "{format:?} {block:?}"
                    );
                }
                for bad in [f32::NAN, -f32::NAN, f32::INFINITY] {
                    assert!(
                        fit(format, &core::array::from_fn(|i| if i == 9 { bad } else { 1.0 }))
                            .0
                            .is_nan()
                    );
                }
            }
        }
        on_every_simd!(test);
    }

    #[test]
    fn the_rotation_is_hadamards_in_natural_order() {
        for one in 0..BLOCK {
            let mut block: [f32; BLOCK] = core::array::from_fn(|index| f32::from(index == one));
            rotate(&mut block);
            for (index, got) in block.into_iter().enumerate() {
                let expected = (-1_f32).powi((index & one).count_ones() as i32) / 32_f32.sqrt();
                assert!((got - expected).abs() < 1e-7);
            }
        }
    }
}
