//! Facts about the floating-point types.

use onchip::{DType, bf16, f16};

/// Bits in the significand, with the hidden one.
pub(crate) fn precision(dtype: DType) -> u32 {
    match dtype {
        DType::BF16 => 8,
        DType::F16 => 11,
        _ => 24,
    }
}

/// The nearest value that `dtype` holds.
#[inline]
pub(crate) fn round(value: f32, dtype: DType) -> f32 {
    match dtype {
        DType::BF16 => bf16::from_f32(value).to_f32(),
        DType::F16 => f16::from_f32(value).to_f32(),
        _ => value,
    }
}

/// The nearest value of `bits` significant bits. It keeps f32's range, so it never overflows.
#[inline]
pub(crate) fn round_to_bits(value: f32, bits: u32) -> f32 {
    let step = 1_u32 << (24 - bits);
    let rounded = f32::from_bits(value.to_bits().wrapping_add(step / 2) & !(step - 1));
    if value.is_finite() && rounded.is_finite() { rounded } else { value }
}

/// The unit in the last place of a number of this size.
pub(crate) fn ulp(size: f64, dtype: DType) -> f64 {
    const EXPONENT: u64 = 0x7ff << 52;
    let smallest_normal = match dtype {
        DType::F16 => f16::MIN_POSITIVE.to_f64(),
        _ => f64::from(f32::MIN_POSITIVE),
    };
    let power_of_two = f64::from_bits(size.abs().max(smallest_normal).to_bits() & EXPONENT);
    power_of_two / f64::from(1_u32 << (precision(dtype) - 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_in_the_last_place() {
        assert_eq!(ulp(1.5, DType::F32), f64::from(f32::EPSILON));
        assert_eq!(ulp(-634.5, DType::F16), 0.5);
        assert_eq!(ulp(300.0, DType::BF16), 2.0);
        assert_eq!(ulp(0.0, DType::F16), 2_f64.powi(-24));
    }

    #[test]
    fn rounding_to_bits_keeps_the_range() {
        assert_eq!(round_to_bits(1.003, 8), 1.0);
        assert_eq!(round_to_bits(-1.005, 8), -1.007_812_5);
        assert_eq!(round_to_bits(1e6, 11), 999_936.0);
        assert_eq!(round_to_bits(f32::MIN, 8), f32::MIN);
        assert_eq!(round_to_bits(0.1, 24), 0.1);
    }
}
