//! Products of 8-bit activations and codes.
//!
//! A block of a panel is taken apart once and stays in registers, while each row's 32 activations pass by and
//! its sums wait in L1. So one loop serves a single row and many, and gives a row the same bits either way.

use core::ops::Range;

use super::codes::{Block, CodeLayout, PackedCodes};
use super::{Blocking, Part, RightFactor};
use crate::layer::piece::cut;
use crate::simd::codes::{self, Bits, Dots, WORDS};
use crate::simd::{self, Simd};
use crate::tile::{Arena, Tile};

const BLOCK: usize = CodeLayout::BLOCK;
const PANEL: usize = CodeLayout::PANEL;
/// The columns that are summed before they are written.
const SPAN: usize = 128;
/// The activations that are widened at a time.
const STAGED: usize = 256;

/// The instructions that multiply bytes, on a CPU that has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct IntegerDots(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Kind {
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni,
    #[cfg(target_arch = "x86_64")]
    Avx512Bw,
    #[cfg(target_arch = "x86_64")]
    AvxVnni,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    NeonDot,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

impl IntegerDots {
    /// The best for `kernels`. `has` is asked about `avx512bw`, `avx512vnni`, `avxvnni` and `dotprod`.
    ///
    /// # Safety
    /// `has` may say yes only to features that the CPU has.
    pub unsafe fn new(kernels: crate::Kernels, has: impl Fn(&str) -> bool) -> Self {
        use crate::Family;
        // Other architectures have nothing to ask about.
        let _ = &has;
        Self(match kernels.family() {
            #[cfg(target_arch = "x86_64")]
            Family::Avx512 if has("avx512bw") && has("avx512vnni") => Kind::Avx512Vnni,
            #[cfg(target_arch = "x86_64")]
            Family::Avx512 if has("avx512bw") => Kind::Avx512Bw,
            #[cfg(target_arch = "x86_64")]
            Family::Avx2 if has("avxvnni") => Kind::AvxVnni,
            #[cfg(target_arch = "x86_64")]
            Family::Avx512 | Family::Avx2 => Kind::Avx2,
            #[cfg(target_arch = "aarch64")]
            Family::Neon if has("dotprod") => Kind::NeonDot,
            #[cfg(target_arch = "aarch64")]
            Family::Neon => Kind::Neon,
            Family::Portable => Kind::Portable,
        })
    }

    /// The name of the instruction that multiplies, such as `vnni`.
    pub const fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512Vnni | Kind::AvxVnni => "vnni",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512Bw | Kind::Avx2 => "maddubs",
            #[cfg(target_arch = "aarch64")]
            Kind::NeonDot => "sdot",
            #[cfg(target_arch = "aarch64")]
            Kind::Neon => "smlal",
            Kind::Portable => "integer",
        }
    }

    pub(in crate::layer) fn run(self, part: &Part<'_, '_>, scratch: &mut [f32]) {
        // SAFETY: whoever made `self` vouched for the CPU.
        unsafe {
            match self.0 {
                #[cfg(target_arch = "x86_64")]
                Kind::Avx512Vnni => part.integer(codes::Avx512Vnni::new(), scratch),
                #[cfg(target_arch = "x86_64")]
                Kind::Avx512Bw => part.integer(codes::Avx512Bw::new(), scratch),
                #[cfg(target_arch = "x86_64")]
                Kind::AvxVnni => part.integer(codes::AvxVnni::new(), scratch),
                #[cfg(target_arch = "x86_64")]
                Kind::Avx2 => part.integer(simd::Avx2::new(), scratch),
                #[cfg(target_arch = "aarch64")]
                Kind::NeonDot => part.integer(codes::NeonDot::new(), scratch),
                #[cfg(target_arch = "aarch64")]
                Kind::Neon => part.integer(simd::Neon::new(), scratch),
                Kind::Portable => part.integer::<simd::Portable>(simd::Portable, scratch),
            }
        }
    }
}

/// A block of one row of the left factor.
#[derive(Clone, Copy)]
#[repr(C)]
struct Activations {
    codes: [u32; WORDS],
    scale: f32,
    /// Minus the sum of the codes: what each unit of a zero point adds to the product.
    minus_sum: f32,
}

// SAFETY: it is ten words with no padding, and any bits are a value.
unsafe impl bytemuck::Zeroable for Activations {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Activations {}

impl Activations {
    /// NaN or an infinity leaves a scale that is not finite, and so products that are not.
    #[inline(always)]
    fn new(x: &[f32; BLOCK]) -> Self {
        const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
        let largest = x.iter().map(|x| x.abs().to_bits() as i32).fold(0, i32::max);
        let largest = f32::from_bits(largest as u32);
        // The inverse of a smaller number would overflow.
        let largest = if largest < 1e-36 { 1e-36 } else { largest };
        let (inverse, mut codes, mut sum) = (127.0 / largest, [0_u8; BLOCK], 0_i32);
        for (code, x) in codes.iter_mut().zip(x) {
            let rounded = (x * inverse + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
            (*code, sum) = (rounded as u8, sum.wrapping_sub(rounded));
        }
        let codes = bytemuck::cast::<_, [u32; WORDS]>(codes).map(u32::from_le);
        Self { codes, scale: largest * (1.0 / 127.0), minus_sum: sum as f32 }
    }

    /// Adds the product with a block of weights to `sum`, given that of the codes alone.
    #[inline(always)]
    fn add_product<S: Simd>(
        &self,
        s: S,
        dot: S::Vector,
        (scales, zeros): (S::Vector, S::Vector),
        sum: S::Vector,
    ) -> S::Vector {
        // Both terms are integers below 2^24, so this is exact.
        let dot = s.mul_add(zeros, s.splat(self.minus_sum), dot);
        s.mul_add(dot, s.mul(scales, s.splat(self.scale)), sum)
    }
}

pub(super) struct Memory<'a> {
    /// `[blocks, rows]`.
    x: &'a mut [Activations],
    staging: &'a mut [f32],
    sums: Tile<'a>,
}

impl<'a> Memory<'a> {
    pub fn new(blocking: &Blocking, depth: usize, arena: &mut Arena<'a>) -> Self {
        const FLOATS: usize = size_of::<Activations>() / 4;
        let x = arena
            .floats(depth.div_ceil(BLOCK) * blocking.rows * FLOATS)
            .as_chunks_mut::<FLOATS>()
            .0;
        Self {
            x: bytemuck::cast_slice_mut(x),
            staging: arena.floats(STAGED),
            sums: arena.tile(blocking.rows, SPAN),
        }
    }
}

impl Part<'_, '_> {
    fn integer<D: Dots>(&self, d: D, scratch: &mut [f32]) {
        let RightFactor::Codes(codes) = &self.product.right else {
            panic!("only codes are multiplied as integers")
        };
        let Memory { x, staging, mut sums } =
            Memory::new(self.blocking, self.depth, &mut Arena::new(scratch));
        let rows = self.rows.len();
        self.quantize(d.simd(), x, staging);
        for span in cut(self.columns.clone(), SPAN) {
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
    let s = d.simd();
    d.compile(
        #[inline(always)]
        || {
            for output in outputs.clone().step_by(PANEL) {
                let mut x = x;
                for block in codes.blocks::<BITS>(output, 0..codes.layout.blocks()) {
                    let these;
                    (these, x) = x.split_at(rows);
                    block.prefetch(s);
                    for lane in s.steps(PANEL) {
                        add_block(d, (&block, lane), these, (sums, output - outputs.start + lane));
                    }
                }
            }
        },
    );
}

/// Adds the products of one vector of a block's outputs to a column of `sums`.
#[inline(always)]
fn add_block<D: Dots, const BITS: usize>(
    d: D,
    (block, lane): (&Block<BITS>, usize),
    x: &[Activations],
    (sums, column): (&mut Tile<'_>, usize),
) {
    let s = d.simd();
    let (scales, zeros) = (block.scales(s, lane), block.zeros(s, lane));
    let mut sums = sums.column(s, column, x.len());
    if BITS == 4 {
        let mut nibbles = [block.line(s, 0, lane); WORDS];
        for (index, nibbles) in nibbles.iter_mut().enumerate() {
            let line = block.line(s, index / 2, lane);
            *nibbles = s.and(s.shift_right(line, 4 * (index as u32 % 2)), 0x0f0f_0f0f);
        }
        for (row, x) in x.iter().enumerate() {
            let dot = d.dot_nibbles(&nibbles, &x.codes);
            sums.set(row, x.add_product(s, dot, (scales, zeros), sums.get(row)));
        }
    } else {
        let mut bytes = [d.bytes(block.line(s, 0, lane)); WORDS];
        for (index, bytes) in bytes.iter_mut().enumerate() {
            *bytes = d.bytes(block.line(s, index, lane));
        }
        let zeros = s.sub(zeros, s.splat(D::TAKEN_OFF));
        for (row, x) in x.iter().enumerate() {
            let dot = d.dot_bytes(&bytes, &x.codes);
            sums.set(row, x.add_product(s, dot, (scales, zeros), sums.get(row)));
        }
    }
}
