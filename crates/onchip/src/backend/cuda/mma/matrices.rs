//! The tiles of `matrices.cuh`, as the planner sees them.

use onchip_plan::{Buffer, Tensor};

use crate::backend::cuda::pass::{CHUNK_BYTES, element};
use crate::spec::AttentionSpec;

pub(crate) const WARP_THREADS: usize = 32;
pub(crate) const MAX_REGISTERS: usize = 255;

/// The width of a tile that holds `size` elements a row.
pub(crate) fn width(size: usize) -> usize {
    size.next_multiple_of(32)
}

/// Stages of `swizzled.cuh` start on a line of shared memory.
pub(crate) const LINE_BYTES: u64 = 128;

pub(crate) fn matrix(name: &str, spec: &AttentionSpec, height: usize, width: usize) -> Buffer {
    let spare = (CHUNK_BYTES / spec.dtype.size()) as u64;
    Buffer::new(name, Tensor::new(element(spec.dtype), [height as u64, width as u64]).pad(spare))
        .align(CHUNK_BYTES as u64)
}
