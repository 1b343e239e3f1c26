//! The register-tiled matrix products in which the kernels spend their time.
#![allow(unsafe_code)]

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

/// `a * b`. Each element is one chain of multiply-adds in order of depth, wherever it lies.
pub(crate) fn multiply<S: Simd>(
    s: S,
    extent: Extent,
    a: Rows<'_, f32>,
    b: Rows<'_, f32>,
    out: &mut Tile<'_>,
    then: Then<'_>,
) {
    product::<S, f32, false>(s, extent, a, b, out, then);
}

/// `transpose(a) * b`.
pub(crate) fn multiply_transposed<S: Simd, E: Element>(
    s: S,
    extent: Extent,
    a: Rows<'_, f32>,
    b: Rows<'_, E>,
    out: &mut Tile<'_>,
    then: Then<'_>,
) {
    product::<S, E, true>(s, extent, a, b, out, then);
}

/// A product whose bounds have been checked.
#[derive(Clone, Copy)]
struct Product<'a, E, const TRANSPOSED: bool> {
    extent: Extent,
    a: (*const f32, isize),
    b: (*const E, isize),
    out: (*mut f32, usize),
    then: Then<'a>,
}

#[inline(never)]
fn product<S: Simd, E: Element, const TRANSPOSED: bool>(
    s: S,
    extent: Extent,
    a: Rows<'_, f32>,
    b: Rows<'_, E>,
    out: &mut Tile<'_>,
    then: Then<'_>,
) {
    let Extent { rows, depth, .. } = extent;
    let columns = extent.columns.next_multiple_of(S::LANES);
    assert!(columns <= out.pitch && rows * out.pitch <= out.data.len());
    let product = Product::<E, TRANSPOSED> {
        extent,
        a: if TRANSPOSED { a.checked(depth, rows) } else { a.checked(rows, depth) },
        b: b.checked(depth, columns),
        out: (out.data.as_mut_ptr(), out.pitch),
        then,
    };
    let mut column = 0;
    while column < columns {
        // SAFETY: each panel is no wider than what is left of the columns checked above.
        column += unsafe {
            match (columns - column) / S::LANES {
                4.. if S::PANEL == 4 => product.panel::<S, 4>(s, column),
                2.. => product.panel::<S, 2>(s, column),
                _ => product.panel::<S, 1>(s, column),
            }
        };
    }
}

impl<E: Element, const TRANSPOSED: bool> Product<'_, E, TRANSPOSED> {
    /// Computes `N` vectors of every row, so that this part of `b` stays in L1. Returns their width.
    ///
    /// # Safety
    /// The vectors must lie within the product's columns.
    #[inline(always)]
    unsafe fn panel<S: Simd, const N: usize>(&self, s: S, column: usize) -> usize {
        s.enter(
            #[inline(always)]
            || {
                let (this, mut row) = (*self, 0);
                while row < this.extent.rows {
                    // SAFETY: each block is no taller than what is left of the rows.
                    row += unsafe {
                        // Two blocks of 4 keep the multipliers busy, where one of 2 would not.
                        match this.extent.rows - row {
                            6 | 7 | 9.. => this.block::<S, 6, N>(s, row, column),
                            4.. => this.block::<S, 4, N>(s, row, column),
                            2.. => this.block::<S, 2, N>(s, row, column),
                            _ => this.block::<S, 1, N>(s, row, column),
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
        row: usize,
        column: usize,
    ) -> usize {
        let (row_step, depth_step) = if TRANSPOSED { (1, self.a.1) } else { (self.a.1, 1) };
        let mut a = self.a.0.wrapping_offset(row as isize * row_step);
        let mut b = self.b.0.wrapping_add(column);
        let mut sums = [[s.zero(); N]; M];
        // SAFETY: the block's rows of `a`, columns of `b` and part of `out` were checked by `product`.
        unsafe {
            for _ in 0..self.extent.depth {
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
                a = a.wrapping_offset(depth_step);
                b = b.wrapping_offset(self.b.1);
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

/// `scale * a * transpose(b)` for a `b` of too few rows to fill a vector: lanes run along the depth.
///
/// `ahead` is called once for each row of `a`, so that the caller can spread its prefetches through the
/// work.
#[inline(never)]
pub(crate) fn dot_rows<S: Simd, E: Element>(
    s: S,
    extent: Extent,
    (a, b): (Rows<'_, E>, Rows<'_, f32>),
    scale: f32,
    out: &mut Tile<'_>,
    ahead: impl Fn(usize),
) {
    let depth = extent.depth.next_multiple_of(S::LANES);
    let (a, a_pitch) = a.checked(extent.rows, depth);
    let (b, b_pitch) = b.checked(extent.columns, depth);
    s.enter(
        #[inline(always)]
        move || {
            for row in (0..extent.rows).step_by(4) {
                let count = (extent.rows - row).min(4);
                // The last row stands in for those that are missing.
                let mut left = [a; 4];
                for (m, left) in left.iter_mut().enumerate() {
                    *left = a.wrapping_offset((row + m.min(count - 1)) as isize * a_pitch);
                }
                for row in row..row + count {
                    ahead(row);
                    for at in s.steps(extent.columns) {
                        s.store(out.row_mut(row), at, s.zero());
                    }
                }
                for column in (0..extent.columns).step_by(2) {
                    let right = b.wrapping_offset(column as isize * b_pitch);
                    // SAFETY: these rows were checked to the full depth above.
                    let dots = unsafe {
                        match extent.columns - column {
                            1 => [dots(s, left, [right], depth)[0], [0.0; 4]],
                            _ => dots(s, left, [right, right.offset(b_pitch)], depth),
                        }
                    };
                    for (row, (first, second)) in
                        (row..row + count).zip(dots[0].iter().zip(dots[1]))
                    {
                        let pair = [first * scale, second * scale];
                        out.row_mut(row)[column..column + 2].copy_from_slice(&pair);
                    }
                }
            }
        },
    );
}

/// The dot product of each of `right` with each of `left`.
///
/// # Safety
/// Every row must have `depth` readable elements, a whole number of vectors.
#[inline(always)]
unsafe fn dots<S: Simd, E: Element, const N: usize>(
    s: S,
    left: [*const E; 4],
    right: [*const f32; N],
    depth: usize,
) -> [[f32; 4]; N] {
    let mut sums = [[s.zero(); 4]; N];
    for at in s.steps(depth) {
        for (sums, right) in sums.iter_mut().zip(right) {
            for (sum, left) in sums.iter_mut().zip(left) {
                // SAFETY: the vectors end within `depth`.
                *sum = unsafe {
                    s.mul_add(read_vector(s, left.add(at)), s.read_f32(right.add(at)), *sum)
                };
            }
        }
    }
    let mut dots = [[0.0; 4]; N];
    for (dots, sums) in dots.iter_mut().zip(sums) {
        *dots = s.sum_lanes(sums);
    }
    dots
}
