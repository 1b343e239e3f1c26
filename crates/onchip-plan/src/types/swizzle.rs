//! XOR swizzles of byte offsets.

use std::fmt;

use crate::{Error, Result};

/// A permutation of byte offsets that spreads a tile's columns over the banks.
///
/// `B32`, `B64` and `B128` are what TMA writes and `wgmma` and `tcgen05.mma` read: the index of each 16-byte
/// chunk within its span is XORed with the low bits of `offset / 128`.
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
    /// Any other, for kernels that compute their own addresses.
    Xor {
        /// How many bits of the byte offset change.
        bits: u8,
        /// The lowest bit that changes.
        base: u8,
        /// How far above them the bits that they are XORed with lie.
        shift: u8,
    },
}

impl Swizzle {
    fn bits_base_shift(self) -> (u32, u32, u32) {
        match self {
            Self::None => (0, 0, 0),
            Self::B32 => (1, 4, 3),
            Self::B64 => (2, 4, 3),
            Self::B128 => (3, 4, 3),
            Self::Xor { bits, base, shift } => (bits.into(), base.into(), shift.into()),
        }
    }

    pub(super) fn check(self) -> Result<()> {
        let (bits, base, shift) = self.bits_base_shift();
        if shift < bits || bits + base + shift > 24 {
            return Err(Error::invalid(format!(
                "{self} needs shift >= bits and bits + base + shift <= 24"
            )));
        }
        Ok(())
    }

    pub(super) fn is_hardware(self) -> bool {
        matches!(self, Self::B32 | Self::B64 | Self::B128)
    }

    /// The bytes within which offsets are permuted; 0 for no swizzle.
    pub fn span(self) -> u64 {
        let (bits, base, _) = self.bits_base_shift();
        if bits == 0 { 0 } else { 2u64.saturating_pow(bits + base) }
    }

    /// The bytes after which the pattern repeats, and so a swizzled tile's alignment.
    pub fn period(self) -> u64 {
        self.span().saturating_mul(2u64.saturating_pow(self.shift())).max(1)
    }

    /// The bits that change: the swizzle is `offset ^ ((offset >> shift) & mask)`.
    pub fn mask(self) -> u64 {
        self.span().saturating_sub(2u64.saturating_pow(self.bits_base_shift().1))
    }

    /// See [`mask`](Self::mask).
    pub fn shift(self) -> u32 {
        self.bits_base_shift().2
    }

    /// Where the byte at `offset` goes. Applying it twice gives `offset` back.
    pub fn apply(self, offset: u64) -> u64 {
        offset ^ (offset.unbounded_shr(self.shift()) & self.mask())
    }
}

impl fmt::Display for Swizzle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("no swizzle"),
            Self::Xor { bits, base, shift } => write!(f, "swizzle<{bits},{base},{shift}>"),
            _ => write!(f, "{}-byte swizzle", self.span()),
        }
    }
}
