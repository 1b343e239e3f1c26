//! The product for too few queries to fill a vector: lanes run along the head instead.
#![allow(unsafe_code)]

use crate::lookahead::{Run, STEP_BYTES};
use crate::product::Extent;
use crate::simd::Simd;
use crate::tensor::{Element, Rows, read_vector};
use crate::tile::Tile;

/// The rows of `a` that are read together.
const GROUP: usize = 4;

/// `scale * a * transpose(b)`, with zeros in the rest of each row's vectors.
///
/// The rows of both must be padded with zeros to whole vectors.
#[inline(never)]
pub(crate) fn dot_rows<S: Simd, E: Element>(
    s: S,
    Extent { rows, columns, depth }: Extent,
    (a, b): (Rows<'_, E>, Rows<'_, f32>),
    scale: f32,
    out: &mut Tile<'_>,
    ahead: &mut Run,
) {
    let (depth, width) = (depth.next_multiple_of(S::LANES), columns.next_multiple_of(S::LANES));
    let (a, a_pitch) = a.checked(rows, depth);
    let (b, b_pitch) = b.checked(columns, depth);
    assert!(width <= out.pitch && rows * out.pitch <= out.data.len());
    let (out, out_pitch) = (out.data.as_mut_ptr(), out.pitch);
    s.enter(
        #[inline(always)]
        move || {
            let mut run = *ahead;
            for first in (0..rows.div_ceil(GROUP)).map(|group| group * GROUP) {
                let (mut from, mut to) = ([a; GROUP], [out; GROUP]);
                // SAFETY: all these rows were checked above, to the full depth and width.
                unsafe {
                    for index in 0..GROUP {
                        // The last row stands in for those that are missing.
                        let row = (first + index).min(rows - 1);
                        from[index] = a.offset(row as isize * a_pitch);
                        to[index] = out.add(row * out_pitch);
                        s.steps(width).for_each(
                            #[inline(always)]
                            |at| s.write_f32(to[index].add(at), s.zero()),
                        );
                    }
                    for column in (0..columns / 2).map(|pair| 2 * pair) {
                        let pair = b.offset(column as isize * b_pitch);
                        let ahead = (column == 0).then_some(&mut run);
                        let [x, y] = sums(s, from, [pair, pair.offset(b_pitch)], depth, ahead);
                        for index in [0, 2] {
                            let dots =
                                s.sum_lanes([x[index], y[index], x[index + 1], y[index + 1]]);
                            let [p, q, r, t] = dots;
                            to[index].add(column).cast::<[f32; 2]>().write([p * scale, q * scale]);
                            to[index + 1]
                                .add(column)
                                .cast::<[f32; 2]>()
                                .write([r * scale, t * scale]);
                        }
                    }
                    if columns % 2 == 1 {
                        let [x] = sums(
                            s,
                            from,
                            [b.offset((columns - 1) as isize * b_pitch)],
                            depth,
                            (columns == 1).then_some(&mut run),
                        );
                        for (to, dot) in to.into_iter().zip(s.sum_lanes(x)) {
                            to.add(columns - 1).write(dot * scale);
                        }
                    }
                }
            }
            *ahead = run;
        },
    );
}

/// The dot product of each of `right` with each of `left`, still spread over the lanes. `ahead` keeps
/// pace with the reading of `left`.
///
/// # Safety
/// Every row must have `depth` readable elements, a whole number of vectors.
#[inline(always)]
unsafe fn sums<S: Simd, E: Element, const N: usize>(
    s: S,
    left: [*const E; GROUP],
    right: [*const f32; N],
    depth: usize,
    mut ahead: Option<&mut Run>,
) -> [[S::Vector; GROUP]; N] {
    let mut sums = [[s.zero(); GROUP]; N];
    for at in s.steps(depth) {
        if let Some(ahead) = &mut ahead
            && (GROUP * at * size_of::<E>()).is_multiple_of(STEP_BYTES)
        {
            ahead.step(s);
        }
        for (sums, right) in sums.iter_mut().zip(right) {
            for (sum, left) in sums.iter_mut().zip(left) {
                // SAFETY: the vectors end within `depth`.
                let (left, right) =
                    unsafe { (read_vector(s, left.add(at)), s.read_f32(right.add(at))) };
                *sum = s.mul_add(left, right, *sum);
            }
        }
    }
    sums
}
