//! Facts about the element types.

use onchip::{DType, bf16, f16};

/// Bits in the significand, with the hidden one.
pub(crate) fn precision(dtype: DType) -> u32 {
    match dtype {
        DType::F8E5M2 => 3,
        DType::F8E4M3 => 4,
        DType::BF16 => 8,
        DType::F16 => 11,
        _ => 24,
    }
}

/// The largest finite code of a type in which caches are quantised.
pub(crate) fn largest_code(dtype: DType) -> f32 {
    match dtype {
        DType::F8E4M3 => 448.0,
        DType::F8E5M2 => 57_344.0,
        DType::I16 => 32_767.0,
        DType::I8 => 127.0,
        _ => 255.0,
    }
}

pub(crate) fn is_fp8(dtype: DType) -> bool {
    matches!(dtype, DType::F8E4M3 | DType::F8E5M2)
}

/// The value of an element from its bytes.
#[inline]
pub(crate) fn decode(bytes: &[u8], dtype: DType) -> f32 {
    match (dtype, bytes) {
        (DType::BF16, &[a, b]) => bf16::from_ne_bytes([a, b]).into(),
        (DType::F16, &[a, b]) => f16::from_ne_bytes([a, b]).into(),
        (DType::I16, &[a, b]) => i16::from_ne_bytes([a, b]).into(),
        (DType::I8, &[byte]) => (byte as i8).into(),
        (DType::Bool, &[byte]) => (byte != 0).into(),
        (DType::F8E5M2, &[byte]) => f16::from_bits(u16::from(byte) << 8).into(),
        (DType::F8E4M3, &[0x7f | 0xff]) => f32::NAN,
        (DType::F8E4M3, &[byte]) => {
            let (exponent, fraction) = (u32::from(byte >> 3 & 15), u32::from(byte & 7));
            let steps = if exponent == 0 { fraction } else { (8 + fraction) << (exponent - 1) };
            steps as f32 / if byte < 0x80 { 512.0 } else { -512.0 }
        }
        (_, &[byte]) => byte.into(),
        (DType::F32, &[a, b, c, d]) => f32::from_ne_bytes([a, b, c, d]),
        _ => panic!("a tensor on the host cannot hold {dtype}"),
    }
}

/// The byte of a value that this kind of FP8 holds.
pub(crate) fn encode_fp8(value: f32, dtype: DType) -> u8 {
    // Both are an f16 cut short; E4M3's exponent is offset by 8 less.
    let bits = f16::from_f32(if dtype == DType::F8E4M3 { value / 256.0 } else { value }).to_bits();
    match dtype {
        _ if value.is_nan() => 0x7f,
        DType::F8E4M3 => (bits >> 8 & 0x80 | bits >> 7 & 0x7f) as u8,
        _ => (bits >> 8) as u8,
    }
}

/// The nearest value that `dtype` holds. Codes saturate.
#[inline]
pub(crate) fn round(value: f32, dtype: DType) -> f32 {
    match dtype {
        DType::BF16 => bf16::from_f32(value).to_f32(),
        DType::F16 => f16::from_f32(value).to_f32(),
        DType::F8E4M3 | DType::F8E5M2 => {
            let value = value.clamp(-largest_code(dtype), largest_code(dtype));
            let step = ulp(value.into(), dtype) as f32;
            (value / step).round_ties_even() * step
        }
        DType::I16 => (value.round_ties_even() as i16).into(),
        DType::I8 => (value.round_ties_even() as i8).into(),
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
        DType::F8E4M3 => 1.0 / 64.0,
        DType::F16 | DType::F8E5M2 => f16::MIN_POSITIVE.to_f64(),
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
    fn every_fp8_value_rounds_and_encodes_to_itself() {
        for dtype in [DType::F8E4M3, DType::F8E5M2] {
            let values = (0..=255).map(|byte| (byte, decode(&[byte], dtype)));
            for (byte, value) in values.filter(|(_, value)| value.is_finite()) {
                assert_eq!((round(value, dtype), encode_fp8(value, dtype)), (value, byte));
            }
        }
        let e4m3 = [0x01, 0x38, 0xfe].map(|byte| decode(&[byte], DType::F8E4M3));
        assert_eq!(e4m3, [1.0 / 512.0, 1.0, -448.0]);
        assert_eq!([17.0, 19.0, 1e9].map(|x| round(x, DType::F8E4M3)), [16.0, 20.0, 448.0]);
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
