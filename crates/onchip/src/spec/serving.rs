//! Checked calls on a KV cache. All that `call` says of its types holds here too.

use super::Rope;
use super::call::{Operand, Scratch};
use crate::tensor::KvFormat;

/// Where each sequence's tokens are. Each of these is i32, and in host memory or on the device.
///
/// What is in host memory has been checked; a table only if its lengths are there too. The rest must be
/// made harmless: lengths are clamped, and a page number out of range touches no memory outside the cache.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Addressing {
    /// `[1, 1, batch, pages a sequence]`. With it, the cache's first two axes are pages and their slots, a
    /// power of two of them. Without, they are sequences and their keys.
    pub page_table: Option<Operand>,
    /// `[1, 1, 1, batch]`, the new tokens included. Always present with a table.
    pub lengths: Option<Operand>,
    /// `[1, 1, 1, batch + 1]`: where each sequence's new tokens start, if they are packed end to end.
    pub token_offsets: Option<Operand>,
}

/// What a forward call has beyond plain tensors of one type.
///
/// The inputs' `k` and `v` are then codes, `q` may be E4M3, there is no dropout, and `sizes.keys` is the most
/// that a sequence can have. The inputs' `offsets` are never combined with any of `addressing`.
#[derive(Clone, Debug)]
pub(crate) struct Serving {
    pub format: KvFormat,
    /// Those of `k`, then of `v`. Absent for floats, which FP8 may be too.
    pub block_scales: Option<[Operand; 2]>,
    pub addressing: Addressing,
    /// What `q`, `k` and `v` are multiplied by: f32 `[1, 1, batch or 1, kv_heads or 1]`.
    pub factors: [Option<Operand>; 3],
    /// Turns each query by the position of its diagonal.
    pub rope: Option<Rope>,
}

/// New token `i` of a sequence's `n` goes to position `length - n + i`; with no lengths, to position `i`.
/// One whose position is negative or beyond the cache is left out.
#[derive(Clone, Debug)]
pub(crate) struct Append {
    pub format: KvFormat,
    pub batch: usize,
    /// The new keys, then values: floats `[batch, tokens, kv_heads, size]`; the first axis is 1 when packed.
    pub new: [Operand; 2],
    /// The cache's keys, then values.
    pub codes: [Operand; 2],
    /// Absent for floats. FP8 without them saturates.
    pub block_scales: Option<[Operand; 2]>,
    pub addressing: Addressing,
    /// What the keys, then values, are divided by; shaped as in [`Serving`].
    pub factors: [Option<Operand>; 2],
    /// Turns each key by its position.
    pub rope: Option<Rope>,
    pub scratch: Option<Scratch>,
}

/// Bytes to the device, from it or from the host. The two ranges do not overlap, and are not empty.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    pub from: *const u8,
    /// If so, the memory may be freed as soon as the call returns.
    #[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), expect(dead_code))]
    pub from_host: bool,
    pub to: *mut u8,
    pub bytes: usize,
}
