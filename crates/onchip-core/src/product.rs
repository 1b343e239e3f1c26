//! The register-tiled matrix products in which the kernels spend their time.
#![allow(unsafe_code)]

use crate::lookahead::{Lookahead, Run, STEP_BYTES};
use crate::simd::Simd;
use crate::tensor::{Element, Rows, read_vector};
use crate::tile::Tile;

/// The sizes of a product. `columns` is rounded up to whole vectors.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
}

/// What becomes of a product. It is summed on its own first, so long sums grow in two levels.
#[derive(Clone, Copy)]
pub(crate) enum Then<'a> {
    /// It is multiplied by this and replaces the output.
    Store(f32),
    /// It is added to the output.
    Add,
    /// It is added to the output, whose rows are first multiplied by these.
    AddToScaled(&'a [f32]),
}

/// About how many blocks a product is computed in. Each advances the lookahead once.
pub(crate) fn blocks<S: Simd>(rows: usize, columns: usize) -> usize {
    rows.div_ceil(6) * columns.div_ceil(S::PANEL * S::LANES)
}

/// `a * b`. Each element is one chain of multiply-adds in order of depth, wherever it lies.
pub(crate) fn multiply<S: Simd>(
    s: S,
    extent: Extent,
    (a, b): (Rows<'_, f32>, Rows<'_, f32>),
    out: &mut Tile<'_>,
    then: Then<'_>,
    ahead: &mut Lookahead,
) {
    product::<S, f32, PLAIN>(s, extent, (a, b), out, then, ahead);
}

/// `transpose(a) * b`.
pub(crate) fn multiply_transposed<S: Simd>(
    s: S,
    extent: Extent,
    (a, b): (Rows<'_, f32>, Rows<'_, f32>),
    out: &mut Tile<'_>,
    then: Then<'_>,
    ahead: &mut Lookahead,
) {
    product::<S, f32, TRANSPOSED>(s, extent, (a, b), out, then, ahead);
}

/// `transpose(a) * b` for a result of few rows, and a `b` that comes from main memory.
pub(crate) fn multiply_streamed<S: Simd, E: Element>(
    s: S,
    extent: Extent,
    (a, b): (Rows<'_, f32>, Rows<'_, E>),
    out: &mut Tile<'_>,
    then: Then<'_>,
    ahead: &mut Lookahead,
) {
    product::<S, E, STREAMED>(s, extent, (a, b), out, then, ahead);
}

const PLAIN: u8 = 0;
const TRANSPOSED: u8 = 1;
const STREAMED: u8 = 2;

/// A product whose bounds have been checked.
#[derive(Clone, Copy)]
struct Product<'a, E, const KIND: u8> {
    extent: Extent,
    a: (*const f32, isize),
    b: (*const E, isize),

    out: (*mut f32, usize),
    then: Then<'a>,
}

#[inline(never)]
fn product<S: Simd, E: Element, const KIND: u8>(
    s: S,
    extent: Extent,
    (a, b): (Rows<'_, f32>, Rows<'_, E>),
    out: &mut Tile<'_>,
    then: Then<'_>,
    ahead: &mut Lookahead,
) {
    let Extent { rows, depth, .. } = extent;
    let columns = extent.columns.next_multiple_of(S::LANES);
    assert!(columns <= out.pitch && rows * out.pitch <= out.data.len());
    let product = Product::<E, KIND> {
        extent,
        a: if KIND != PLAIN { a.checked(depth, rows) } else { a.checked(rows, depth) },
        b: b.checked(depth, columns),

        out: (out.data.as_mut_ptr(), out.pitch),
        then,
    };
    let mut column = 0;
    while column < columns {
        // SAFETY: each panel is no wider than what is left of the columns checked above.
        column += unsafe {
            match (columns - column) / S::LANES {
                // With few rows there are registers for a wider panel, and it takes one to stay busy.
                4.. if S::PANEL == 4 || (KIND == STREAMED && rows <= 2) => {
                    product.panel::<S, 4>(s, column, ahead)
                }
                2.. => product.panel::<S, 2>(s, column, ahead),
                _ => product.panel::<S, 1>(s, column, ahead),
            }
        };
    }
}

impl<E: Element, const KIND: u8> Product<'_, E, KIND> {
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
                let (this, mut row, mut run) = (*self, 0, Run::EMPTY);
                while row < this.extent.rows {
                    // Later rows read the same values again, from the cache.
                    match KIND {
                        STREAMED if row == 0 => run = ahead.values,
                        STREAMED => run = Run::EMPTY,
                        _ => ahead.advance(s),
                    }
                    let is_first = row == 0;
                    // SAFETY: each block is no taller than what is left of the rows.
                    row += unsafe {
                        // Two blocks of 4 keep the multipliers busy, where one of 2 would not.
                        match this.extent.rows - row {
                            6 | 7 | 9.. if KIND != STREAMED => {
                                this.block::<S, 6, N>(s, (row, column), &mut run)
                            }
                            4.. if N <= S::PANEL => {
                                this.block::<S, 4, N>(s, (row, column), &mut run)
                            }
                            2.. => this.block::<S, 2, N>(s, (row, column), &mut run),
                            _ => this.block::<S, 1, N>(s, (row, column), &mut run),
                        }
                    };
                    if KIND == STREAMED && is_first {
                        ahead.values = run;
                    }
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
        ahead: &mut Run,
    ) -> usize {
        let (row_step, depth_step) = if KIND != PLAIN { (1, self.a.1) } else { (self.a.1, 1) };
        let mut a = self.a.0.wrapping_offset(row as isize * row_step);
        let mut b = self.b.0.wrapping_add(column);
        let mut sums = [[s.zero(); N]; M];
        // SAFETY: the block's rows of `a`, columns of `b` and part of `out` were checked by `product`.
        unsafe {
            macro_rules! step {
                () => {
                    let mut right = [s.zero(); N];
                    for n in 0..N {
                        right[n] = read_vector(s, b.add(n * S::LANES));
                    }
                    for m in 0..M {
                        let left = s.splat(*a.offset(m as isize * row_step));
                        for n in 0..N {
                            sums[m][n] = s.mul_add(left, right[n], sums[m][n]);
                        }
                    }
                    (a, b) = (a.wrapping_offset(depth_step), b.wrapping_offset(self.b.1));
                };
            }
            // Unrolling spreads the cost of keeping a pointer to each row, in the block that runs most.
            let fours = if M == 6 && N == S::PANEL { self.extent.depth / 4 } else { 0 };
            for _ in 0..fours {
                step!();
                step!();
                step!();
                step!();
            }
            for step in 4 * fours..self.extent.depth {
                if KIND == STREAMED
                    && (step * N * S::LANES * size_of::<E>()).is_multiple_of(STEP_BYTES)
                {
                    ahead.step(s);
                }
                step!();
            }
            let out = self.out.0.add(row * self.out.1 + column);
            macro_rules! finish {
                (|$m:pat_param, $sum:ident, $at:pat_param| $value:expr) => {
                    for m in 0..M {
                        for n in 0..N {
                            let at = out.add(m * self.out.1 + n * S::LANES);
                            let ($m, $sum, $at) = (m, sums[m][n], at);
                            s.write_f32(at, $value);
                        }
                    }
                };
            }
            match self.then {
                Then::Store(scale) => finish!(|_, sum, _| s.mul(sum, s.splat(scale))),
                Then::Add => finish!(|_, sum, at| s.add(s.read_f32(at), sum)),
                Then::AddToScaled(scales) => {
                    let scales = &scales[row..row + M];
                    finish!(|m, sum, at| s.mul_add(s.read_f32(at), s.splat(scales[m]), sum));
                }
            }
        }
        M
    }
}
