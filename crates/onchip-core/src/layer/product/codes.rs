//! How quantised weights lie in memory. It is the same for every instruction set.
//!
//! A *panel* is 16 outputs, side by side, so that a vector's lanes are different outputs and no sum crosses
//! them. It is one run of memory: for each group, 16 f16 scales, 16 zero points if there are any, and then its
//! *blocks* of 32 inputs. A block is lines of 16 words, and a word holds four neighbouring codes of one
//! output, counted up from the lowest code. With 4 bits, the high half of each byte holds the next four.

use core::ops::Range;

use half::f16;

use super::AHEAD;
use crate::level::Level;
use crate::lookahead::{Run, STREAMS};
use crate::simd::codes::{Bits, WORDS};

const PANEL: usize = CodeLayout::PANEL;
const BLOCK: usize = CodeLayout::BLOCK;
pub(super) const LINE: usize = 4 * PANEL;

/// The shape and the format of quantised weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CodeLayout {
    pub(super) outputs: usize,
    pub(super) depth: usize,
    pub(super) bits: usize,
    /// A group has 2 to this power blocks.
    group_shift: u32,
    zero_points: bool,
}

impl CodeLayout {
    /// The outputs that are stored side by side.
    pub const PANEL: usize = 16;
    /// The inputs that are multiplied in one step.
    pub const BLOCK: usize = 32;

    /// For `[outputs, inputs]` codes of 4 or 8 bits, in groups of 32 times a power of two.
    pub fn new([outputs, depth]: [usize; 2], bits: usize, group: usize, zero_points: bool) -> Self {
        assert!(matches!(bits, 4 | 8) && group >= BLOCK && group.is_power_of_two());
        Self { outputs, depth, bits, group_shift: (group / BLOCK).ilog2(), zero_points }
    }

    /// The size of the packed weights. One that would overflow stays huge.
    pub fn bytes(&self) -> usize {
        self.outputs.div_ceil(PANEL).saturating_mul(self.panel_bytes())
    }

    #[inline(always)]
    pub(super) fn blocks(&self) -> usize {
        self.depth.div_ceil(BLOCK)
    }

    #[inline(always)]
    fn groups(&self) -> usize {
        (self.blocks() + (1 << self.group_shift) - 1) >> self.group_shift
    }

    #[inline(always)]
    fn header_bytes(&self) -> usize {
        PANEL * (2 + usize::from(self.zero_points))
    }

    #[inline(always)]
    fn panel_bytes(&self) -> usize {
        (self.groups() * self.header_bytes())
            .saturating_add(self.blocks().saturating_mul(self.bits * LINE))
    }

    /// Where in a panel a block's scales are, and where its codes are.
    #[inline(always)]
    fn offsets(&self, block: usize) -> (usize, usize) {
        let (group, block_bytes) = (block >> self.group_shift, self.bits * LINE);
        let headers = group * self.header_bytes();
        (
            headers + (group << self.group_shift) * block_bytes,
            headers + self.header_bytes() + block * block_bytes,
        )
    }

    /// Visits each block of each output: its codes, its group, and where its scale, zero point and first word are.
    fn visit(&self, mut visit: impl FnMut(Range<usize>, usize, [usize; 3])) {
        for output in 0..self.outputs {
            let (panel, lane) = (output / PANEL * self.panel_bytes(), output % PANEL);
            for block in 0..self.blocks() {
                let (header, words) = self.offsets(block);
                let first = output * self.depth + block * BLOCK;
                visit(
                    first..first + BLOCK.min(self.depth - block * BLOCK),
                    output * self.groups() + (block >> self.group_shift),
                    [header + 2 * lane, header + 2 * PANEL + lane, words + 4 * lane]
                        .map(|at| panel + at),
                );
            }
        }
    }

    /// Flipping this bit of each code takes it between signed and counted from the lowest.
    fn sign_bits(&self) -> u32 {
        if self.bits == 4 { 0x8888_8888 } else { 0x8080_8080 }
    }

    /// Packs row-major signed codes, and the scales and zero points of their groups, into zeroed bytes.
    pub fn pack(&self, codes: &[i8], scales: &[f16], zero_points: &[i8], packed: &mut [u8]) {
        self.visit(|range, group, [scale, zero, first]| {
            packed[scale..scale + 2].copy_from_slice(&scales[group].to_ne_bytes());
            if self.zero_points {
                packed[zero] = zero_points[group] as u8;
            }
            let mut block = [[0_u8; 4]; WORDS];
            block.as_flattened_mut()[..range.len()]
                .copy_from_slice(bytemuck::cast_slice(&codes[range]));
            let words = block.map(u32::from_le_bytes);
            for line in 0..self.bits {
                let word = match self.bits {
                    4 => words[2 * line] & 0x0f0f_0f0f | (words[2 * line + 1] & 0x0f0f_0f0f) << 4,
                    _ => words[line],
                };
                packed[first + line * LINE..][..4]
                    .copy_from_slice(&(word ^ self.sign_bits()).to_le_bytes());
            }
        });
    }

    /// Undoes [`pack`](Self::pack).
    pub fn unpack(
        &self,
        packed: &[u8],
        codes: &mut [i8],
        scales: &mut [f16],
        zero_points: &mut [i8],
    ) {
        self.visit(|range, group, [scale, zero, first]| {
            scales[group] = f16::from_ne_bytes([packed[scale], packed[scale + 1]]);
            if self.zero_points {
                zero_points[group] = packed[zero] as i8;
            }
            for (index, code) in codes[range].iter_mut().enumerate() {
                let (word, byte) = (index / 4, index % 4);
                *code = match self.bits {
                    4 => {
                        (packed[first + word / 2 * LINE + byte] >> (4 * (word % 2)) & 15) as i8 - 8
                    }
                    _ => (packed[first + word * LINE + byte] ^ 0x80) as i8,
                };
            }
        });
    }
}

/// Quantised weights, as [`CodeLayout::pack`] left them.
#[derive(Clone, Copy, Debug)]
pub struct PackedCodes<'a> {
    pub(super) layout: CodeLayout,
    pub(super) multiplier: f32,
    bytes: &'a [u8],
}

impl<'a> PackedCodes<'a> {
    /// Borrows `bytes`, if they are as many as the layout has and start at an even address. Every weight is
    /// multiplied by `multiplier`.
    pub fn new(layout: CodeLayout, bytes: &'a [u8], multiplier: f32) -> Option<Self> {
        let is_aligned = bytes.is_empty() || bytes.as_ptr().cast::<f16>().is_aligned();
        (bytes.len() == layout.bytes() && is_aligned).then_some(Self { layout, multiplier, bytes })
    }

    /// Gives `take` some blocks of the panels of `outputs`, each with its number and its panel's first output.
    ///
    /// A panel's blocks come in order. The panels are shared out into several streams, which advance together.
    #[inline(always)]
    pub(super) fn for_each_block<const BITS: usize>(
        &self,
        outputs: Range<usize>,
        blocks: Range<usize>,
        mut take: impl FnMut(Block<BITS>, usize, usize),
    ) {
        let layout = CodeLayout { bits: BITS, ..self.layout };
        assert!(
            layout == self.layout && blocks.end <= layout.blocks() && outputs.end <= layout.outputs
        );
        let (panels, panel_bytes) =
            (outputs.start / PANEL..outputs.end.div_ceil(PANEL), layout.panel_bytes());
        let (apart, has_zero_points) = (panels.len().div_ceil(STREAMS), layout.zero_points);
        let level = Level::for_runs();
        for first in panels.start..panels.start + apart {
            let start = self.bytes.as_ptr().wrapping_add(first * panel_bytes);
            for block in blocks.clone() {
                let (header, words) = layout.offsets(block);
                let (mut header, mut words) =
                    (start.wrapping_add(header), start.wrapping_add(words));
                let mut output = first * PANEL;
                while output < outputs.end {
                    take(Block { header, words, has_zero_points, level }, block, output);
                    header = header.wrapping_add(apart * panel_bytes);
                    words = words.wrapping_add(apart * panel_bytes);
                    output += apart * PANEL;
                }
            }
        }
    }

    /// Some blocks of the four panels from `output` on, for prefetching.
    pub(super) fn run(&self, output: usize, blocks: Range<usize>) -> Run {
        let (layout, panel_bytes) = (&self.layout, self.layout.panel_bytes());
        let (start, end) = (layout.offsets(blocks.start).0, layout.offsets(blocks.end).1);
        let stream = |index| {
            self.bytes.as_ptr().wrapping_add((output / PANEL + index) * panel_bytes + start)
        };
        Run::new(core::array::from_fn(stream), 0, 1, end - start)
    }
}

/// One block of a panel that is borrowed. Each method takes the vector that starts at output `lane`.
#[derive(Clone, Copy)]
pub(super) struct Block<const BITS: usize> {
    header: *const u8,
    words: *const u8,
    has_zero_points: bool,
    level: Level,
}

impl<const BITS: usize> Block<BITS> {
    #[inline(always)]
    pub fn scales<S: Bits>(&self, s: S, lane: usize) -> S::Vector {
        assert!(lane + S::LANES <= PANEL);
        // SAFETY: the header starts with a scale for each output of the panel.
        unsafe { s.read_f16(self.header.cast::<f16>().add(lane)) }
    }

    /// The stored code that stands for 0.
    #[inline(always)]
    pub fn zeros<S: Bits>(&self, s: S, lane: usize) -> S::Vector {
        assert!(lane + S::LANES <= PANEL);
        let middle = s.splat((1 << (BITS - 1)) as f32);
        match self.has_zero_points {
            // SAFETY: they follow the scales.
            true => s.add(middle, unsafe { s.read_i8(self.header.add(2 * PANEL + lane).cast()) }),
            false => middle,
        }
    }

    #[inline(always)]
    pub fn line<S: Bits>(&self, s: S, line: usize, lane: usize) -> S::Words {
        assert!(line < BITS && lane + S::LANES <= PANEL);
        // SAFETY: a block has a line for each bit of a code.
        unsafe { s.read_words(self.words.add(line * LINE + 4 * lane)) }
    }

    /// Asks for a block's worth of memory further on, and a line more to make up for the scales.
    #[inline(always)]
    pub fn prefetch<S: Bits>(&self, s: S) {
        for line in 0..=BITS {
            self.level.prefetch(s, self.words.wrapping_add(AHEAD + line * LINE));
        }
    }
}
