//! XOR swizzles of byte offsets.

use std::fmt;

/// The hardware's permutations of 16-byte chunks, which TMA writes and `wgmma` and `tcgen05.mma` read.
///
/// The chunk index within each span is XORed with the low bits of `offset / 128`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Swizzle {
    /// Offsets are left as they are.
    #[default]
    None,
    /// Spans of 32 bytes, repeating every 256.
    B32,
    /// Spans of 64 bytes, repeating every 512.
    B64,
    /// Spans of 128 bytes, repeating every 1,024.
    B128,
}

impl Swizzle {
    /// The bytes within which chunks are permuted; 0 for no swizzle.
    pub fn span(self) -> u64 {
        match self {
            Self::None => 0,
            Self::B32 => 32,
            Self::B64 => 64,
            Self::B128 => 128,
        }
    }

    /// The bytes after which the pattern repeats, and so a swizzled tile's alignment.
    pub fn period(self) -> u64 {
        (self.span() * 8).max(1)
    }

    /// Where the byte at `offset` goes. Applying it twice gives `offset` back.
    pub fn apply(self, offset: u64) -> u64 {
        offset ^ ((offset >> 3) & self.span().saturating_sub(16))
    }
}

impl fmt::Display for Swizzle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("no swizzle"),
            _ => write!(f, "{}-byte swizzle", self.span()),
        }
    }
}
