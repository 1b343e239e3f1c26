//! Turns codes into floats in registers, to multiply by at once or to fill a tile.

use core::ops::Range;

use super::codes::{Block, CodeLayout, PackedCodes};
use crate::simd::codes::Bits;
use crate::tile::Tile;

const PANEL: usize = CodeLayout::PANEL;
const BLOCK: usize = CodeLayout::BLOCK;

/// Gives `take` each input of a block, with `code - zero` for the vector of outputs at `lane`.
///
/// A code is masked where it lies in its half of the word, under an exponent that makes its lowest bit worth
/// 1. Taking that power of two away, and the zero point with it, leaves the exact difference.
#[inline(always)]
fn differences<S: Bits, const BITS: usize>(
    s: S,
    block: &Block<BITS>,
    lane: usize,
    mut take: impl FnMut(usize, usize, S::Vector),
) {
    let power = |field: usize| (1 << (23 - field * BITS)) as f32;
    let mut zeros = [block.zeros(s, lane); 4];
    for (field, zero) in zeros.iter_mut().enumerate().take(16 / BITS) {
        *zero = s.add(*zero, s.splat(power(field)));
    }
    for line in 0..BITS {
        let words = block.line(s, line, lane);
        for (half, words) in [words, s.shift_right(words, 16)].into_iter().enumerate() {
            for (field, &zero) in zeros.iter().enumerate().take(16 / BITS) {
                let code = s.and(words, ((1 << BITS) - 1) << (field * BITS));
                let (byte, nibble) = (2 * half + field * BITS / 8, field * BITS % 8 / 4);
                let input = line * BLOCK / BITS + 4 * nibble + byte;
                take(input, byte, s.sub(s.or_to_floats(code, power(field).to_bits()), zero));
            }
        }
    }
}

impl PackedCodes<'_> {
    /// Fills a row of `to` for each input of `blocks`, with the weights of whole panels of `outputs`.
    pub(super) fn copy<S: Bits>(
        &self,
        s: S,
        blocks: Range<usize>,
        outputs: Range<usize>,
        to: &mut Tile<'_>,
    ) {
        match self.layout.bits {
            4 => self.copy_as::<S, 4>(s, blocks, outputs, to),
            _ => self.copy_as::<S, 8>(s, blocks, outputs, to),
        }
    }

    fn copy_as<S: Bits, const BITS: usize>(
        &self,
        s: S,
        blocks: Range<usize>,
        outputs: Range<usize>,
        to: &mut Tile<'_>,
    ) {
        s.enter(
            #[inline(always)]
            || {
                self.for_each_block::<BITS>(
                    outputs.clone(),
                    blocks.clone(),
                    #[inline(always)]
                    |block, number, output| {
                        let mut rows = to.below((number - blocks.start) * BLOCK);
                        for lane in s.steps(PANEL) {
                            let scales = block.scales(s, lane);
                            let mut column = rows.column(s, output - outputs.start + lane, BLOCK);
                            differences(
                                s,
                                &block,
                                lane,
                                #[inline(always)]
                                |input, _, difference| {
                                    column.set(input, s.mul(difference, scales));
                                },
                            );
                        }
                    },
                );
            },
        );
    }

    /// Adds to `sums` the products of the rows of `x`, which are whole blocks, with the weights of `outputs`.
    pub(super) fn add_dots<S: Bits>(
        &self,
        s: S,
        x: (&Tile<'_>, usize),
        outputs: Range<usize>,
        sums: &mut Tile<'_>,
    ) {
        match self.layout.bits {
            4 => self.add_dots_as::<S, 4>(s, x, outputs, sums),
            _ => self.add_dots_as::<S, 8>(s, x, outputs, sums),
        }
    }

    fn add_dots_as<S: Bits, const BITS: usize>(
        &self,
        s: S,
        (x, rows): (&Tile<'_>, usize),
        outputs: Range<usize>,
        sums: &mut Tile<'_>,
    ) {
        let (x, x_pitch, mut sums) = (&*x.data, x.pitch, sums.below(0));
        s.enter(
            #[inline(always)]
            move || {
                let first = outputs.start;
                self.for_each_block::<BITS>(
                    outputs,
                    0..self.layout.blocks(),
                    #[inline(always)]
                    |block, number, output| {
                        block.prefetch(s);
                        for row in 0..rows {
                            let x = &x[row * x_pitch + number * BLOCK..][..BLOCK];
                            let sums = &mut sums.row_mut(row)[output - first..][..PANEL];
                            for lane in s.steps(PANEL) {
                                let mut parts = [s.zero(); 4];
                                differences(
                                    s,
                                    &block,
                                    lane,
                                    #[inline(always)]
                                    |input, byte, difference| {
                                        parts[byte] =
                                            s.mul_add(difference, s.splat(x[input]), parts[byte]);
                                    },
                                );
                                let dot =
                                    s.add(s.add(parts[0], parts[1]), s.add(parts[2], parts[3]));
                                s.store(
                                    sums,
                                    lane,
                                    s.mul_add(dot, block.scales(s, lane), s.load(sums, lane)),
                                );
                            }
                        }
                    },
                );
            },
        );
    }
}
