//! Products of many rows: both factors are copied to f32, and multiplied in register tiles.
//!
//! For each step along K, the block's rows of the left factor are copied once. The right factor is copied a
//! strip at a time, just before it is used, while the strip after it is prefetched.

use core::ops::Range;

use super::{Blocking, CodeLayout, Part, RightFactor, activations};
use crate::layer::piece::cut;
use crate::lookahead::{Lookahead, Run};
use crate::product::{self, Extent, Then};
use crate::simd::MAX_LANES;
use crate::simd::codes::Bits;
use crate::tile::{Arena, Tile};

/// The columns of the widest register tile.
const STRIP: usize = 64;

pub(super) struct Memory<'a> {
    left: Tile<'a>,
    right: Tile<'a>,
    staging: Tile<'a>,
    /// A tile for each strip, one after another.
    sums: Tile<'a>,
}

impl<'a> Memory<'a> {
    pub fn new(blocking: &Blocking, depth: usize, arena: &mut Arena<'a>) -> Self {
        let Blocking { rows, columns, .. } = *blocking;
        let whole_blocks = depth.next_multiple_of(CodeLayout::BLOCK);
        Self {
            left: arena.tile(rows.next_multiple_of(MAX_LANES), whole_blocks),
            right: arena.tile(whole_blocks, STRIP),
            staging: arena.tile(MAX_LANES, depth.max(rows)),
            sums: Tile { data: arena.floats(rows * columns.next_multiple_of(STRIP)), pitch: STRIP },
        }
    }
}

impl Part<'_, '_> {
    pub(in crate::layer) fn packed<S: Bits>(
        &self,
        s: S,
        step: usize,
        rounded: bool,
        scratch: &mut [f32],
    ) {
        let Memory { mut left, mut right, mut staging, mut sums } =
            Memory::new(self.blocking, step, &mut Arena::new(scratch));
        let rows = self.rows.len();
        // An empty sum still takes a step, which stores its zeros.
        for start in (0..self.depth.max(1)).step_by(step) {
            let inputs = start..self.depth.min(start + step);
            self.product.left.copy(s, (self.rows.clone(), inputs.clone()), &mut left, &mut staging);
            if rounded {
                activations::round(s, &mut left, rows, inputs.len());
            }
            for (index, strip) in cut(self.columns.clone(), STRIP).enumerate() {
                match &self.product.right {
                    RightFactor::Floats(floats) => {
                        floats.copy(s, (inputs.clone(), strip.clone()), &mut right, &mut staging)
                    }
                    RightFactor::Codes(codes) => {
                        codes.copy(s, blocks(&inputs), strip.clone(), &mut right)
                    }
                }
                let next = self.strip_after(&inputs, &strip, step);
                let mut ahead =
                    Lookahead::new(next, Run::EMPTY, product::blocks::<S>(rows, strip.len()));
                let extent = Extent { rows, columns: strip.len(), depth: inputs.len() };
                let then = if start == 0 { Then::Store(1.0) } else { Then::Add(1.0) };
                let sums = &mut sums.below(index * rows);
                product::multiply(
                    s,
                    extent,
                    (left.rows_from(0), right.rows_from(0)),
                    sums,
                    then,
                    &mut ahead,
                );
                if inputs.end == self.depth {
                    self.finish(s, sums, strip);
                }
            }
        }
    }

    fn strip_after(&self, inputs: &Range<usize>, strip: &Range<usize>, step: usize) -> Run {
        let (input, column) = match strip.end == self.columns.end {
            true => (inputs.end, self.columns.start),
            false => (inputs.start, strip.end),
        };
        let inputs = input..self.depth.min(input + step);
        match &self.product.right {
            _ if inputs.is_empty() => Run::EMPTY,
            RightFactor::Floats(floats) => {
                floats.run(inputs, column..self.columns.end.min(column + STRIP))
            }
            RightFactor::Codes(codes) => codes.run(column, blocks(&inputs)),
        }
    }
}

fn blocks(inputs: &Range<usize>) -> Range<usize> {
    assert!(inputs.start.is_multiple_of(CodeLayout::BLOCK));
    inputs.start / CodeLayout::BLOCK..inputs.end.div_ceil(CodeLayout::BLOCK)
}
