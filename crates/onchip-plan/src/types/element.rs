//! Scalar types.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

macro_rules! elements {
    ($($variant:ident $name:literal $bits:literal $doc:literal,)*) => {
        /// A scalar type of 1 to 64 bits. Types narrower than a byte are packed.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Element {
            $(#[doc = $doc] $variant,)*
        }

        impl Element {
            const ALL: &[Self] = &[$(Self::$variant),*];

            /// The width in bits.
            pub fn bits(self) -> u64 {
                match self {
                    $(Self::$variant => $bits,)*
                }
            }

            /// The name used in descriptions and output, such as `bf16`.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

elements! {
    Bit "bit" 1 "One bit.",
    I2 "i2" 2 "A signed 2-bit integer.",
    U2 "u2" 2 "An unsigned 2-bit integer.",
    I4 "i4" 4 "A signed 4-bit integer.",
    U4 "u4" 4 "An unsigned 4-bit integer.",
    E2m1 "e2m1" 4 "FP4.",
    E2m3 "e2m3" 6 "FP6 with three mantissa bits.",
    E3m2 "e3m2" 6 "FP6 with two mantissa bits.",
    Bool "bool" 8 "A truth value in a byte.",
    I8 "i8" 8 "A signed byte.",
    U8 "u8" 8 "An unsigned byte.",
    E4m3 "e4m3" 8 "FP8 with three mantissa bits.",
    E5m2 "e5m2" 8 "FP8 with two mantissa bits.",
    E8m0 "e8m0" 8 "A power-of-two block scale.",
    I16 "i16" 16 "A signed 16-bit integer.",
    U16 "u16" 16 "An unsigned 16-bit integer.",
    F16 "f16" 16 "IEEE half precision.",
    Bf16 "bf16" 16 "The upper half of an f32.",
    I32 "i32" 32 "A signed 32-bit integer.",
    U32 "u32" 32 "An unsigned 32-bit integer.",
    F32 "f32" 32 "IEEE single precision.",
    Tf32 "tf32" 32 "TensorFloat-32, stored in 32 bits.",
    I64 "i64" 64 "A signed 64-bit integer.",
    U64 "u64" 64 "An unsigned 64-bit integer.",
    F64 "f64" 64 "IEEE double precision.",
}

impl Element {
    /// The alignment in bytes.
    pub fn alignment(self) -> u64 {
        self.bits().div_ceil(8)
    }
}

impl FromStr for Element {
    type Err = Error;

    /// Reads [`name`](Self::name)s, and spellings such as `int4`, `fp8`, `fp8-e5m2`, `float32` and `bfloat16`.
    fn from_str(text: &str) -> Result<Self> {
        let mut name = text.trim().to_ascii_lowercase().replace(['-', '_'], "");
        for (long, short) in [("uint", "u"), ("int", "i"), ("float", "f"), ("fp", "f")] {
            name = name.replace(long, short);
        }
        let name = match name.as_str() {
            "b1" | "i1" | "u1" => "bit",
            "f4" | "f4e2m1" => "e2m1",
            "f6e2m3" => "e2m3",
            "f6e3m2" => "e3m2",
            "f8" | "f8e4m3" | "f8e4m3fn" => "e4m3",
            "f8e5m2" => "e5m2",
            "byte" => "u8",
            "half" => "f16",
            "f" => "f32",
            "double" => "f64",
            other => other,
        };
        Self::ALL.iter().copied().find(|element| element.name() == name).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|element| element.name()).collect();
            Error::invalid(format!(
                "unknown element type {text:?}: use one of {}",
                names.join(", ")
            ))
        })
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
