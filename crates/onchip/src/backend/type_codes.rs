//! The numbers by which GPU kernels know element types.

use crate::tensor::DType;

/// With their names in a kernel's source. A type's number is its place here.
pub(crate) const TYPES: [(DType, &str); 8] = [
    (DType::F32, "F32"),
    (DType::F16, "F16"),
    (DType::BF16, "BF16"),
    (DType::F8E4M3, "E4M3"),
    (DType::F8E5M2, "E5M2"),
    (DType::I8, "I8"),
    (DType::I16, "I16"),
    (DType::U8, "U8"),
];

/// Types that are not listed share a number, since they are only moved, or tested for zero.
pub(crate) fn type_code(dtype: DType) -> u8 {
    TYPES.iter().position(|known| known.0 == dtype).unwrap_or(TYPES.len()) as u8
}
