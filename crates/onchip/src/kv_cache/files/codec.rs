//! The ways to pack bytes.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result, error};

/// Keys and values have few repeats to find, so higher levels only take longer.
#[cfg(feature = "zstd")]
const ZSTD_LEVEL: i32 = 1;

/// How a cache is packed on disk. All are lossless. Reads and prints in lower case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Codec {
    /// Not at all.
    None,
    /// LZ4, which unpacks the fastest.
    #[default]
    Lz4,
    /// Snappy.
    Snappy,
    /// Zstandard, which packs the tightest. It needs the `zstd` feature.
    Zstd,
}

impl Codec {
    /// Every codec.
    pub const ALL: &[Self] = &[Self::None, Self::Lz4, Self::Snappy, Self::Zstd];

    /// Its name in lower case.
    pub const fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Lz4 => "lz4",
            Self::Snappy => "snappy",
            Self::Zstd => "zstd",
        }
    }

    /// Its number in a file.
    pub(super) fn code(self) -> u8 {
        match self {
            Self::None => 0,
            Self::Lz4 => 1,
            Self::Snappy => 2,
            Self::Zstd => 3,
        }
    }

    pub(crate) fn check(self) -> Result<Self> {
        if self == Self::Zstd && !cfg!(feature = "zstd") {
            return Err(error!(
                Unsupported,
                "this build has no zstd; turn on onchip's zstd feature, or use lz4"
            ));
        }
        Ok(self)
    }

    /// Adds the packed bytes to `out` if they are fewer, and tells whether they were.
    pub(super) fn pack(self, bytes: &[u8], out: &mut Vec<u8>) -> bool {
        let start = out.len();
        let mut room = |size: usize| {
            out.reserve_exact(size);
            out.resize(start + size, 0);
        };
        let length = match self {
            Self::Lz4 => {
                room(lz4_flex::block::get_maximum_output_size(bytes.len()));
                lz4_flex::block::compress_into(bytes, &mut out[start..]).ok()
            }
            Self::Snappy => {
                room(snap::raw::max_compress_len(bytes.len()));
                snap::raw::Encoder::new().compress(bytes, &mut out[start..]).ok()
            }
            #[cfg(feature = "zstd")]
            Self::Zstd => {
                room(bytes.len());
                zstd_safe::compress(&mut out[start..], bytes, ZSTD_LEVEL).ok()
            }
            _ => None,
        };
        let length = length.filter(|&length| length < bytes.len());
        out.truncate(start + length.unwrap_or(0));
        length.is_some()
    }

    /// Whether `packed` is sound, and fills `out` exactly.
    pub(super) fn unpack(self, packed: &[u8], out: &mut [u8]) -> bool {
        let length = match self {
            Self::None if packed.len() == out.len() => {
                out.copy_from_slice(packed);
                Some(out.len())
            }
            Self::Lz4 => lz4_flex::block::decompress_into(packed, out).ok(),
            Self::Snappy => snap::raw::Decoder::new().decompress(packed, out).ok(),
            #[cfg(feature = "zstd")]
            Self::Zstd => zstd_safe::decompress(out, packed).ok(),
            _ => None,
        };
        length == Some(out.len())
    }
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Codec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::ALL.iter().find(|codec| codec.name().eq_ignore_ascii_case(text.trim()));
        found.copied().ok_or_else(|| {
            error!(InvalidInput, "unknown codec {text:?}; use none, lz4, snappy or zstd")
        })
    }
}
