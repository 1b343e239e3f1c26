//! Element types.

use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};

use crate::error::{Error, Result, error};

/// The element type of a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    BF16,
    /// 8-bit floats with 4 bits of exponent, up to 448, with NaN and no infinity.
    F8E4M3,
    /// 8-bit floats with 5 bits of exponent: the high byte of an f16.
    F8E5M2,
    /// Quantised codes.
    I8,
    /// Quantised codes.
    I16,
    /// Offsets and indices.
    I32,
    /// Seeds.
    I64,
    /// Raw bytes, such as scratch memory.
    U8,
    /// One byte; anything but 0 is true.
    Bool,
}

impl DType {
    const ALL: [Self; 11] = [
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::F8E4M3,
        Self::F8E5M2,
        Self::I8,
        Self::I16,
        Self::I32,
        Self::I64,
        Self::U8,
        Self::Bool,
    ];

    /// Bits in one element.
    pub const fn bits(self) -> usize {
        8 * self.size()
    }

    pub(crate) const fn size(self) -> usize {
        match self {
            Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::BF16 | Self::I16 => 2,
            Self::F8E4M3 | Self::F8E5M2 | Self::I8 | Self::U8 | Self::Bool => 1,
        }
    }

    /// The short name, such as `bf16`, which [`FromStr`] reads back.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::F8E4M3 => "fp8",
            Self::F8E5M2 => "fp8-e5m2",
            Self::I8 => "i8",
            Self::I16 => "i16",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::U8 => "u8",
            Self::Bool => "bool",
        }
    }

    pub(crate) const fn is_fp8(self) -> bool {
        matches!(self, Self::F8E4M3 | Self::F8E5M2)
    }

    /// Whether it is a type that results can have.
    pub(crate) const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let name = match lower.as_str() {
            "float32" | "fp32" => "f32",
            "float16" | "fp16" | "half" => "f16",
            "bfloat16" => "bf16",
            "fp8-e4m3" | "float8_e4m3fn" => "fp8",
            "float8_e5m2" => "fp8-e5m2",
            other => other,
        };
        Self::ALL
            .into_iter()
            .find(|dtype| dtype.name() == name)
            .ok_or_else(|| error!(InvalidInput, "unknown type {text:?}; use f32, f16 or bf16"))
    }
}

/// A Rust type that tensors can hold.
pub trait Element: sealed::Plain + Send + Sync {
    /// The matching run-time type.
    const DTYPE: DType;
}

mod sealed {
    pub trait Plain: bytemuck::NoUninit {
        fn from_bytes(bytes: &[u8]) -> Self;
    }
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::Plain for $type {
            #[inline]
            fn from_bytes(bytes: &[u8]) -> Self {
                bytemuck::pod_read_unaligned(bytes)
            }
        }
    )*};
}

elements!(f32 => F32, f16 => F16, bf16 => BF16, i8 => I8, i16 => I16, i32 => I32, i64 => I64, u8 => U8);

impl Element for bool {
    const DTYPE: DType = DType::Bool;
}

impl sealed::Plain for bool {
    fn from_bytes(bytes: &[u8]) -> Self {
        bytes[0] != 0
    }
}
