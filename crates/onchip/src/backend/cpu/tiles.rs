//! Tile sizes, from the sizes of the caches.

use onchip_core::Tiling;

use super::Engine;
use super::tensors::format;
use crate::spec::{AttentionSpec, Compute};

/// Assumed where the system does not tell; nearly every CPU has at least these.
const SMALL_CACHES: [usize; 2] = [32 << 10, 256 << 10];
/// Every size is a multiple of this, the widest vector.
pub(super) const STEP: usize = 16;
/// Keys are rounded to integers in blocks of this many.
pub(super) const INT8_STEP: usize = 32;

/// See [`Tiling`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Tiles {
    pub rows: usize,
    pub strip: usize,
    pub keys: usize,
}

/// The sizes of a key and of a value, with the padding of a quantised head.
pub(super) fn widths(spec: &AttentionSpec) -> [usize; 2] {
    let stored = format(spec.kv_format.map_or(spec.dtype, |format| format.code_dtype()));
    [spec.head_dim, spec.value_dim].map(|size| stored.padded(size))
}

impl Tiles {
    /// The tiles of a large call. A strip's scores stay in L1 and a tile's keys in L2. A block's rows
    /// may spill from L2: they are read in order, which costs less than copying the keys more often.
    pub fn largest(engine: Engine, spec: &AttentionSpec) -> Self {
        Self::for_chip(engine.machine.caches, engine.kernels.register_width(), spec)
    }

    /// As [`largest`](Self::largest), for any caches and any width of register tile.
    pub fn for_chip(caches: [Option<usize>; 3], width: usize, spec: &AttentionSpec) -> Self {
        let [l1, l2] = [0, 1].map(|level| caches[level].unwrap_or(SMALL_CACHES[level]));
        // Some systems report an L2 that a whole cluster of cores shares.
        let l2 = l2.min(2 << 20);
        let token = 4 * (spec.head_dim + spec.value_dim);
        let fit = |bytes: usize, each: usize, most: usize| {
            (bytes / each / STEP * STEP).clamp(2 * STEP, most)
        };
        let width = width.max(STEP);
        let (strip, keys) = match spec.backward {
            // A strip's rows are the depth of two of the backward products.
            true => (64, fit(l2 / 4, token, 128)),
            false => (width, fit(l2 / 4, token, fit(l1 / 2, 4 * width, 256))),
        };
        let keys = if spec.compute == Compute::Int8 { keys / INT8_STEP * INT8_STEP } else { keys };
        let rows = fit(l2, token, 512);
        Self { rows: (rows / strip).max(1) * strip, strip, keys }
    }

    /// Shrinks them to the longest sequence, which changes no result, and to blocks of at most `most_rows`.
    pub fn fitted(self, (rows, keys): (usize, usize), most_rows: usize) -> Self {
        let whole = |size: usize| size.max(1).next_multiple_of(STEP);
        let strip = self.strip.min(whole(rows));
        let height = self.rows.min((most_rows / strip).max(1) * strip);
        // Blocks of equal height finish together.
        let blocks = rows.div_ceil(height).max(1);
        let height = rows.div_ceil(blocks).max(1).next_multiple_of(strip);
        Self { rows: height, strip, keys: self.keys.min(whole(keys)) }
    }

    pub fn tiling(self, spec: &AttentionSpec) -> Tiling {
        let [head_dim, value_dim] = widths(spec);
        let tiling =
            Tiling::new(head_dim, value_dim).rows(self.rows).strip(self.strip).keys(self.keys);
        if spec.compute == Compute::Int8 { tiling.int8() } else { tiling }
    }

    /// What each thread needs.
    pub fn scratch_floats(self, spec: &AttentionSpec) -> usize {
        let tiling = self.tiling(spec);
        if spec.backward { tiling.backward_scratch() } else { tiling.forward_scratch() }
    }
}
