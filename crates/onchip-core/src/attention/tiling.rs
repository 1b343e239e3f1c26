//! The sizes in which a kernel works, and the scratch memory that they take.

use super::{backward, bias_gradient, forward};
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
}

impl Tiling {
    /// The smallest tiles, for heads up to these sizes.
    pub const fn new(head_dim: usize, value_dim: usize) -> Self {
        Self { head_dim, value_dim, rows: MAX_LANES, strip: MAX_LANES, keys: 1 }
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
        Self { keys: if keys == 0 { 1 } else { keys }, ..self }
    }

    /// The floats of scratch memory that the forward kernels take.
    pub fn forward_scratch(&self) -> usize {
        measure(|arena| _ = forward::Workspace::new(self, arena))
    }

    /// The floats of scratch memory that the backward kernels take.
    pub fn backward_scratch(&self) -> usize {
        measure(|arena| _ = backward::Workspace::new(self, arena))
            .max(measure(|arena| _ = bias_gradient::Workspace::new(self, arena)))
    }

    /// A block's rows in whole strips.
    pub(super) fn padded_rows(&self) -> usize {
        self.rows.next_multiple_of(self.strip)
    }
}

fn measure(lay_out: impl FnOnce(&mut Arena<'_>)) -> usize {
    let mut arena = Arena::measuring();
    lay_out(&mut arena);
    arena.used()
}
