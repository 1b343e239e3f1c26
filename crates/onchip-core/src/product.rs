//! The register-tiled matrix products in which the kernels spend their time.
//!
//! Each element gets the same multiply-adds in order of depth, wherever it lies. They are summed on their
//! own before they meet the output, so long sums grow in two levels.
#![allow(unsafe_code)]

use crate::lookahead::{CACHE_LINE, Lookahead};
use crate::simd::Simd;
use crate::tensor::Rows;
use crate::tile::Tile;

/// The longest chain that a stored product rounds in one sum. Over a head of 576, one would be too coarse.
const LONGEST_CHAIN: usize = 256;

/// The sizes of a product. `columns` is rounded up to whole vectors.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
}

/// What becomes of a product.
#[derive(Clone, Copy)]
pub(crate) enum Then {
    /// It is multiplied by this and replaces the output.
    Store(f32),
    /// It is multiplied by this and added to the output.
    Add(f32),
}

/// About how many blocks a product is computed in. Each advances the lookahead once.
pub(crate) fn blocks<S: Simd>(rows: usize, columns: usize) -> usize {
    rows.div_ceil(6) * columns.div_ceil(S::PANEL * S::LANES)
}

/// `a * b`.
pub(crate) fn multiply<S: Simd>(
    s: S,
    extent: Extent,
    factors: (Rows<'_, f32>, Rows<'_, f32>),
    out: &mut Tile<'_>,
    then: Then,
    ahead: &mut Lookahead,
) {
    Product::<false>::run(s, extent, factors, out, (then, None), ahead);
}

/// Adds `transpose(a) * b` to `out`, whose rows are first multiplied by `scales` if there are any.
pub(crate) fn add_transposed<S: Simd>(
    s: S,
    extent: Extent,
    factors: (Rows<'_, f32>, Rows<'_, f32>),
    out: &mut Tile<'_>,
    scales: Option<&[f32]>,
    ahead: &mut Lookahead,
) {
    Product::<true>::run(s, extent, factors, out, (Then::Add(1.0), scales), ahead);
}

/// A product whose bounds have been checked. Each matrix is its first element and its pitch.
#[derive(Clone, Copy)]
struct Product<'a, const TRANSPOSED: bool> {
    extent: Extent,
    a: (*const f32, isize),
    b: (*const f32, isize),
    out: (*mut f32, usize),
    then: Then,
    scales: Option<&'a [f32]>,
}

impl<'a, const TRANSPOSED: bool> Product<'a, TRANSPOSED> {
    fn run<S: Simd>(
        s: S,
        extent: Extent,
        (a, b): (Rows<'_, f32>, Rows<'_, f32>),
        out: &mut Tile<'_>,
        (then, scales): (Then, Option<&'a [f32]>),
        ahead: &mut Lookahead,
    ) {
        let Extent { rows, depth, .. } = extent;
        let columns = extent.columns.next_multiple_of(S::LANES);
        assert!(columns <= out.pitch && rows * out.pitch <= out.data.len());
        let mut product = Self {
            extent,
            a: if !TRANSPOSED { a.checked(rows, depth) } else { a.checked(depth, rows) },
            b: b.checked(depth, columns),
            out: (out.data.as_mut_ptr(), out.pitch),
            then,
            scales,
        };
        if !TRANSPOSED && let Then::Store(scale) = then {
            let mut left = depth;
            while left > LONGEST_CHAIN {
                product.extent.depth = LONGEST_CHAIN;
                product.panels(s, ahead);
                left -= LONGEST_CHAIN;
                product.a.0 = product.a.0.wrapping_add(LONGEST_CHAIN);
                product.b.0 = product.b.0.wrapping_offset(LONGEST_CHAIN as isize * product.b.1);
                (product.extent.depth, product.then) = (left, Then::Add(scale));
            }
        }
        product.panels(s, ahead);
    }

    #[inline(never)]
    fn panels<S: Simd>(&self, s: S, ahead: &mut Lookahead) {
        let (columns, mut column) = (self.extent.columns.next_multiple_of(S::LANES), 0);
        while column < columns {
            let vectors = (columns - column) / S::LANES;
            // SAFETY: each panel is no wider than what is left of the columns that `run` checked.
            column += unsafe {
                if const { S::PANEL == 4 } && vectors >= 4 {
                    self.panel::<S, 4>(s, column, ahead)
                } else if vectors >= 2 {
                    self.panel::<S, 2>(s, column, ahead)
                } else {
                    self.panel::<S, 1>(s, column, ahead)
                }
            };
        }
    }

    /// Computes `N` vectors of every row, so that this part of `b` stays in L1. Returns their width.
    ///
    /// # Safety
    /// The vectors must lie within the product's columns.
    #[inline(always)]
    unsafe fn panel<S: Simd, const N: usize>(
        &self,
        s: S,
        column: usize,
        ahead: &mut Lookahead,
    ) -> usize {
        s.enter(
            #[inline(always)]
            || {
                let (this, mut row) = (*self, 0);
                while row < this.extent.rows {
                    ahead.advance(s);
                    let (left, corner) = (this.extent.rows - row, (row, column));
                    // SAFETY: each block is no taller than what is left of the rows.
                    row += unsafe {
                        // Low blocks leave the multipliers idle, so 16 rows are 6, 5 and 5, and 8 are 4 and 4.
                        if left > 5 * (left.next_multiple_of(6) - left) {
                            this.block::<S, 6, N>(s, corner)
                        } else if left >= 5 && left != 8 {
                            this.block::<S, 5, N>(s, corner)
                        } else if left >= 4 {
                            this.block::<S, 4, N>(s, corner)
                        } else if left >= 2 {
                            this.block::<S, 2, N>(s, corner)
                        } else {
                            this.block::<S, 1, N>(s, corner)
                        }
                    };
                }
            },
        );
        N * S::LANES
    }

    /// Computes `M` rows of `N` vectors in registers. Returns `M`.
    ///
    /// # Safety
    /// The block must lie within the product.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // The indices are also offsets.
    unsafe fn block<S: Simd, const M: usize, const N: usize>(
        &self,
        s: S,
        (row, column): (usize, usize),
    ) -> usize {
        let (row_step, depth_step) = if !TRANSPOSED { (self.a.1, 1) } else { (1, self.a.1) };
        let mut a = self.a.0.wrapping_offset(row as isize * row_step);
        let mut b = self.b.0.wrapping_add(column);
        let (mut sums, mut depth) = ([[s.zero(); N]; M], self.extent.depth);
        if let Then::Add(_) = self.then {
            // The output has left L1 since it was last added to.
            for m in 0..M {
                let out = self.out.0.wrapping_add((row + m) * self.out.1 + column).cast::<u8>();
                for line in 0..(N * size_of::<S::Vector>()).div_ceil(CACHE_LINE) {
                    s.prefetch_near(out.wrapping_add(line * CACHE_LINE));
                }
            }
        }
        // SAFETY: the block's rows of `a`, columns of `b` and part of `out` were checked by `run`.
        unsafe {
            macro_rules! step {
                () => {
                    let mut right = [s.zero(); N];
                    for n in 0..N {
                        right[n] = s.read_f32(b.wrapping_add(n * S::LANES));
                    }
                    for m in 0..M {
                        let left = s.splat(a.wrapping_offset(m as isize * row_step).read());
                        for n in 0..N {
                            sums[m][n] = s.mul_add(left, right[n], sums[m][n]);
                        }
                    }
                    (a, b) = (a.wrapping_offset(depth_step), b.wrapping_offset(self.b.1));
                };
            }
            // Unrolling spreads the cost of keeping a pointer to each row, in the blocks that run most.
            if const { M >= 5 && N == S::PANEL } {
                for _ in 0..depth / 4 {
                    step!();
                    step!();
                    step!();
                    step!();
                }
                depth %= 4;
            }
            for _ in 0..depth {
                step!();
            }

            macro_rules! finish {
                (|$m:pat_param, $sum:ident, $at:pat_param| $value:expr) => {
                    for m in 0..M {
                        for n in 0..N {
                            let at = self
                                .out
                                .0
                                .wrapping_add((row + m) * self.out.1 + column + n * S::LANES);
                            let ($m, $sum, $at) = (m, sums[m][n], at);
                            s.write_f32(at, $value);
                        }
                    }
                };
            }
            if const { TRANSPOSED } {
                let scales = self.scales.map_or(&[1.0; 6][..M], |scales| &scales[row..row + M]);
                finish!(|m, sum, at| s.mul_add(s.read_f32(at), s.splat(scales[m]), sum));
            } else {
                match self.then {
                    Then::Store(scale) => finish!(|_, sum, _| s.mul(sum, s.splat(scale))),
                    Then::Add(scale) => {
                        finish!(|_, sum, at| s.mul_add(sum, s.splat(scale), s.read_f32(at)))
                    }
                }
            }
        }
        M
    }
}
