//! The sizes in which a kernel works, and the scratch memory that they take.

use super::{backward, bias_gradient, forward, int8};
use crate::integers::BLOCK;
use crate::simd::MAX_LANES;
use crate::tile::Arena;

/// Tile sizes. The keys in a tile and the rows in a strip decide how results are rounded; the rows in a
/// block do so only in the backward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    pub(super) head_dim: usize,
    pub(super) value_dim: usize,
    pub(super) rows: usize,
    pub(super) strip: usize,
    pub(super) keys: usize,
    pub(super) int8: bool,
}

impl Tiling {
    /// The smallest tiles, for heads up to these sizes.
    pub const fn new(head_dim: usize, value_dim: usize) -> Self {
        Self { head_dim, value_dim, rows: MAX_LANES, strip: MAX_LANES, keys: 1, int8: false }
    }

    /// The most rows in a block. Each tile of keys is copied once for so many.
    #[must_use]
    pub const fn rows(self, rows: usize) -> Self {
        Self { rows: if rows == 0 { 1 } else { rows }, ..self }
    }

    /// The rows that meet a tile of keys together, rounded up to a multiple of 16.
    #[must_use]
    pub const fn strip(self, rows: usize) -> Self {
        Self { strip: (rows.saturating_sub(1) / MAX_LANES + 1) * MAX_LANES, ..self }
    }

    /// The keys in a tile.
    #[must_use]
    pub const fn keys(self, keys: usize) -> Self {
        let keys = if keys == 0 { 1 } else { keys };
        Self { keys: if self.int8 { keys.next_multiple_of(BLOCK) } else { keys }, ..self }
    }

    /// For a sequence that has [`int8`](super::Sequence::int8) set. Tiles are rounded up to a multiple of
    /// 32 keys.
    #[must_use]
    pub const fn int8(self) -> Self {
        Self { int8: true, ..self }.keys(self.keys)
    }

    /// The floats of scratch memory that the forward kernels take. It can size an array.
    pub const fn forward_scratch(&self) -> usize {
        let mut arena = Arena::measuring();
        match self.int8 {
            true => _ = int8::Workspace::new(self, &mut arena),
            false => _ = forward::Workspace::new(self, &mut arena),
        }
        arena.used()
    }

    /// The floats of scratch memory that the backward kernels take.
    #[doc(hidden)]
    pub fn backward_scratch(&self) -> usize {
        measure(|arena| _ = backward::Workspace::new(self, arena))
            .max(measure(|arena| _ = bias_gradient::Workspace::new(self, arena)))
    }

    /// The larger of the two head sizes.
    pub(super) const fn widest(&self) -> usize {
        if self.head_dim > self.value_dim { self.head_dim } else { self.value_dim }
    }

    /// A block's rows in whole strips.
    pub(super) const fn padded_rows(&self) -> usize {
        self.rows.next_multiple_of(self.strip)
    }
}

fn measure(lay_out: impl FnOnce(&mut Arena<'_>)) -> usize {
    let mut arena = Arena::measuring();
    lay_out(&mut arena);
    arena.used()
}
