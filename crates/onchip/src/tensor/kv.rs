//! Keys and values as a cache stores them.

use std::fmt;
use std::str::FromStr;

use super::{DType, View, ViewMut};
use crate::error::{Error, Result, ensure, error};

/// How a KV cache stores one head of one token.
///
/// The floats are stored as they are. Every other format pads the head with zeros to whole blocks of
/// [`BLOCK`](Self::BLOCK) elements, and keeps *codes* and, in a second tensor, a bf16 *scale* for each block.
/// An element is `code * scale`. [`Int4`](Self::Int4) packs two codes from 0 to 15 in a byte, the first in
/// the low half, and follows each scale with an offset: `code * scale + offset`.
///
/// Where a format [`is_rotated`](Self::is_rotated), what is stored is the block's orthonormal Walsh-Hadamard
/// transform (in natural order, and its own inverse), which spreads an outlier over the block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum KvFormat {
    /// f32.
    F32,
    /// f16.
    F16,
    /// bf16.
    BF16,
    /// E4M3 codes.
    Fp8,
    /// E5M2 codes.
    Fp8E5m2,
    /// 16-bit signed codes.
    Int16,
    /// 8-bit signed codes.
    Int8,
    /// 4-bit unsigned codes.
    Int4,
}

impl KvFormat {
    /// Every format.
    pub const ALL: &[Self] = &[
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::Fp8,
        Self::Fp8E5m2,
        Self::Int16,
        Self::Int8,
        Self::Int4,
    ];
    /// The elements that share a scale.
    pub const BLOCK: usize = 32;

    /// The short name, such as `fp8-e5m2`, which [`FromStr`] reads back.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::Fp8 => "fp8",
            Self::Fp8E5m2 => "fp8-e5m2",
            Self::Int16 => "int16",
            Self::Int8 => "int8",
            Self::Int4 => "int4",
        }
    }

    /// The format whose codes have this type.
    pub fn of(code_dtype: DType) -> Option<Self> {
        Self::ALL.iter().copied().find(|format| format.code_dtype() == code_dtype)
    }

    /// The type of the tensor of codes.
    pub const fn code_dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F16 => DType::F16,
            Self::BF16 => DType::BF16,
            Self::Fp8 => DType::F8E4M3,
            Self::Fp8E5m2 => DType::F8E5M2,
            Self::Int16 => DType::I16,
            Self::Int8 => DType::I8,
            Self::Int4 => DType::U8,
        }
    }

    /// The last axis of the tensor of codes, for a head of `size` elements.
    pub const fn codes_per_head(self, size: usize) -> usize {
        match self {
            Self::F32 | Self::F16 | Self::BF16 => size,
            Self::Int4 => size.div_ceil(Self::BLOCK).saturating_mul(Self::BLOCK / 2),
            _ => size.div_ceil(Self::BLOCK).saturating_mul(Self::BLOCK),
        }
    }

    /// The last axis of the tensor of scales, for a head of `size` elements; 0 if there is no such tensor.
    pub const fn scales_per_head(self, size: usize) -> usize {
        match self {
            Self::F32 | Self::F16 | Self::BF16 => 0,
            Self::Int4 => 2 * size.div_ceil(Self::BLOCK),
            _ => size.div_ceil(Self::BLOCK),
        }
    }

    /// The bytes that a head of `size` elements takes, with its scales.
    pub const fn bytes_per_head(self, size: usize) -> usize {
        self.codes_per_head(size)
            .saturating_mul(self.code_dtype().size())
            .saturating_add(2 * self.scales_per_head(size))
    }

    /// Whether blocks are stored as their Walsh-Hadamard transform.
    pub const fn is_rotated(self) -> bool {
        matches!(self, Self::Int8 | Self::Int4)
    }
}

impl fmt::Display for KvFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for KvFormat {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_ascii_lowercase().replace('_', "-");
        let name = if name == "fp8-e4m3" { "fp8" } else { &name };
        Self::ALL.iter().copied().find(|format| format.name() == name).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|format| format.name()).collect();
            error!(InvalidInput, "unknown KV format {text:?}; use one of {}", names.join(", "))
        })
    }
}

/// The keys or the values of a cache: `[pages, page_size, kv_heads, ...]`, or `[batch, keys, kv_heads, ...]`.
#[derive(Clone, Copy, Debug)]
pub struct Kv<V> {
    pub(crate) codes: V,
    pub(crate) scales: Option<V>,
    /// Absent when it is the last axis of `codes`.
    pub(crate) size: Option<usize>,
}

/// A cache's keys or values, borrowed for reading.
pub type KvView<'a> = Kv<View<'a>>;
/// A cache's keys or values, borrowed for writing.
pub type KvViewMut<'a> = Kv<ViewMut<'a>>;

impl<V> Kv<V> {
    /// Floats with no block scales: f32, f16, bf16 or either kind of FP8.
    pub fn floats(floats: V) -> Self {
        Self { codes: floats, scales: None, size: None }
    }

    /// Heads of `size` elements in the [`KvFormat`] that the type of `codes` names.
    pub fn quantized(codes: V, scales: V, size: usize) -> Self {
        Self { codes, scales: Some(scales), size: Some(size) }
    }

    /// The tensor of codes, or of floats.
    pub fn codes(&self) -> &V {
        &self.codes
    }

    /// The tensor of block scales, if there is one.
    pub fn scales(&self) -> Option<&V> {
        self.scales.as_ref()
    }
}

impl KvViewMut<'_> {
    /// Borrows the same memory for reading.
    pub fn view(&self) -> KvView<'_> {
        Kv {
            codes: self.codes.view(),
            scales: self.scales.as_ref().map(ViewMut::view),
            size: self.size,
        }
    }
}

impl KvView<'_> {
    /// The format and the head size, if the tensors agree with them. `codes` has at least one axis.
    pub(crate) fn check(&self, name: &str) -> Result<(KvFormat, usize)> {
        let (dtype, shape) = (self.codes.dtype(), self.codes.shape());
        let (outer, last) = (&shape[..shape.len() - 1], shape[shape.len() - 1]);
        let format = KvFormat::of(dtype);
        let Some((scales, size)) = self.scales.zip(self.size) else {
            let floats = format.filter(|_| dtype.is_float() || dtype.is_fp8());
            let mend = "convert it to a floating-point type, or give its block scales";
            return Ok((
                floats.ok_or_else(|| error!(WrongType, "{name} is {dtype}; {mend}"))?,
                last,
            ));
        };
        let format = format.filter(|_| !dtype.is_float());
        let format = format.ok_or_else(|| {
            error!(WrongType, "{name} is {dtype}, which takes no block scales; leave them out")
        })?;
        let (codes, blocks) = (format.codes_per_head(size), format.scales_per_head(size));
        ensure!(
            last == codes,
            InvalidInput,
            "{name} has shape {shape:?}, but {format} heads of {size} need a last axis of {codes}"
        );
        ensure!(
            scales.dtype() == DType::BF16,
            WrongType,
            "the scales of {name} are {}; convert them to bf16",
            scales.dtype()
        );
        ensure!(
            scales.shape().split_last() == Some((&blocks, outer)),
            InvalidInput,
            "the scales of {name} have shape {:?}, but must have its first axes {outer:?} and then {blocks}",
            scales.shape()
        );
        Ok((format, size))
    }
}
