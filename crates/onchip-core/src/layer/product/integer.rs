//! Products of 8-bit activations and codes.
//!
//! A block of a panel is taken apart once and stays in registers, while each row's 32 activations pass by and
//! its sums wait in L1. So one loop serves a single row and many, and gives a row the same bits either way.

use core::ops::Range;

use super::codes::{Block, CodeLayout, PackedCodes};
use super::{Blocking, Part, RightFactor};
use crate::integers::Activations;
use crate::layer::piece::cut;
use crate::simd::Simd;
use crate::simd::codes::{Bits, Dots, WORDS};
use crate::tile::{Arena, Tile};

const BLOCK: usize = CodeLayout::BLOCK;
const PANEL: usize = CodeLayout::PANEL;
/// The sums that wait in L1 before they are written.
const SUMS: usize = 4096;
/// The activations that are widened at a time.
const STAGED: usize = 256;

pub(super) struct Memory<'a> {
    /// `[blocks, rows]`.
    x: &'a mut [Activations],
    staging: &'a mut [f32],
    sums: Tile<'a>,
}

impl<'a> Memory<'a> {
    pub fn new(blocking: &Blocking, depth: usize, arena: &mut Arena<'a>) -> Self {
        Self {
            x: Activations::take(depth.div_ceil(BLOCK) * blocking.rows, arena),
            staging: arena.floats(STAGED),
            sums: arena.tile(blocking.rows, span(blocking)),
        }
    }
}

/// The columns that are summed before they are written: whole panels.
fn span(blocking: &Blocking) -> usize {
    (SUMS / blocking.rows).min(blocking.columns).next_multiple_of(4 * PANEL)
}

impl Part<'_, '_> {
    pub(in crate::layer) fn integer<D: Dots>(&self, d: D, scratch: &mut [f32]) {
        let RightFactor::Codes(codes) = &self.product.right else {
            panic!("only codes are multiplied as integers")
        };
        let Memory { x, staging, mut sums } =
            Memory::new(self.blocking, self.depth, &mut Arena::new(scratch));
        let rows = self.rows.len();
        self.quantize(d.simd(), x, staging);
        for span in cut(self.columns.clone(), span(self.blocking)) {
            sums.fill(0..rows, 0.0);
            match codes.layout.bits {
                4 => add_products::<D, 4>(d, (x, rows), codes, span.clone(), &mut sums),
                _ => add_products::<D, 8>(d, (x, rows), codes, span.clone(), &mut sums),
            }
            self.finish(d.simd(), &mut sums, span);
        }
    }

    #[inline(never)]
    fn quantize<S: Simd>(&self, s: S, x: &mut [Activations], staging: &mut [f32]) {
        s.enter(
            #[inline(always)]
            || {
                for (index, row) in self.rows.clone().enumerate() {
                    for inputs in cut(0..self.depth, STAGED) {
                        let floats = &mut staging[..inputs.len().next_multiple_of(BLOCK)];
                        floats[inputs.len()..].fill(0.0);
                        self.product.left.read_row(
                            s,
                            row,
                            inputs.start,
                            &mut floats[..inputs.len()],
                        );
                        for (block, floats) in (inputs.start / BLOCK..).zip(floats.as_chunks().0) {
                            x[block * self.rows.len() + index] = Activations::new(floats);
                        }
                    }
                }
            },
        );
    }
}

fn add_products<D: Dots, const BITS: usize>(
    d: D,
    (x, rows): (&[Activations], usize),
    codes: &PackedCodes<'_>,
    outputs: Range<usize>,
    sums: &mut Tile<'_>,
) {
    let (s, x) = (d.simd(), &x[..rows * codes.layout.blocks()]);
    let (first, pitch) = (outputs.start, sums.pitch);
    assert!(first.is_multiple_of(PANEL) && outputs.len().next_multiple_of(PANEL) <= pitch);
    let sums = sums.data[..rows * pitch].as_mut_ptr();
    d.compile(
        #[inline(always)]
        move || {
            codes.for_each_block::<BITS>(
                outputs,
                0..codes.layout.blocks(),
                #[inline(always)]
                |block, number, output| {
                    block.prefetch(s);
                    for lane in s.steps(PANEL) {
                        // SAFETY: `x` has these rows for each block, and `sums` has them for each panel.
                        unsafe {
                            let x = x.get_unchecked(number * rows..(number + 1) * rows);
                            add_block(
                                d,
                                (&block, lane),
                                x,
                                (sums.wrapping_add(output - first + lane), pitch),
                            );
                        }
                    }
                },
            );
        },
    );
}

/// Adds the products of one vector of a block's outputs to a vector of sums for each row.
///
/// # Safety
/// Those vectors, `pitch` floats apart, must be writable.
#[inline(always)]
unsafe fn add_block<D: Dots, const BITS: usize>(
    d: D,
    (block, lane): (&Block<BITS>, usize),
    x: &[Activations],
    (mut sums, pitch): (*mut f32, usize),
) {
    let s = d.simd();
    let (scales, mut zeros) = (block.scales(s, lane), block.zeros(s, lane));
    // Only one of these is used.
    let mut nibbles = [block.line(s, 0, lane); WORDS];
    let mut bytes = [d.bytes(nibbles[0]); WORDS];
    for word in 0..WORDS {
        let line = block.line(s, word * BITS / WORDS, lane);
        nibbles[word] = s.and(s.shift_right(line, 4 * (word as u32 % 2)), 0x0f0f_0f0f);
        bytes[word] = d.bytes(line);
    }
    if BITS == 8 {
        zeros = s.sub(zeros, s.splat(D::TAKEN_OFF));
    }
    for x in x {
        let dot = if BITS == 4 {
            d.dot_nibbles(&nibbles, &x.codes)
        } else {
            d.dot_bytes(&bytes, &x.codes)
        };
        // Both terms are integers below 2^24, so this is exact.
        let dot = s.mul_add(zeros, s.splat(x.minus_sum), dot);
        // SAFETY: the caller vouches for the memory.
        unsafe {
            s.write_f32(sums, s.mul_add(dot, s.mul(scales, s.splat(x.scale)), s.read_f32(sums)))
        };
        sums = sums.wrapping_add(pitch);
    }
}
