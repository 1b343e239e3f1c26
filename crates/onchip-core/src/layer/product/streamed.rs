//! Products of a few rows, which take as long as reading the right factor does. It is read where it lies, a
//! few lines at a time; rows after the first find those in the cache.

use core::ops::Range;

use half::{bf16, f16};

use super::{AHEAD, Blocking, CodeLayout, Matrix, Part, RightFactor};
use crate::layer::piece::{self, cut};
use crate::level::Level;
use crate::simd::MAX_LANES;
use crate::simd::codes::Bits;
use crate::tensor::{Element, Format, Tensor, read_vector};
use crate::tile::{Arena, Tile};

/// The columns that are summed before they are written.
const SPAN: usize = 2048;
/// The lines that are read together.
const LINES: usize = 4;

pub(super) struct Memory<'a> {
    x: Tile<'a>,
    sums: Tile<'a>,
}

impl<'a> Memory<'a> {
    pub fn new(blocking: &Blocking, depth: usize, arena: &mut Arena<'a>) -> Self {
        Self {
            x: arena.tile(blocking.rows, depth.next_multiple_of(CodeLayout::BLOCK)),
            sums: arena.tile(blocking.rows, blocking.columns.min(SPAN)),
        }
    }
}

impl Part<'_, '_> {
    pub(in crate::layer) fn streamed<S: Bits>(&self, s: S, scratch: &mut [f32]) {
        let Memory { mut x, mut sums } =
            Memory::new(self.blocking, self.depth, &mut Arena::new(scratch));
        let rows = self.rows.len();
        for (index, row) in self.rows.clone().enumerate() {
            let (elements, padding) = x.row_mut(index).split_at_mut(self.depth);
            self.product.left.read_row(s, row, 0, elements);
            padding.fill(0.0);
        }
        for span in cut(self.columns.clone(), SPAN) {
            sums.fill(0..rows, 0.0);
            match &self.product.right {
                RightFactor::Floats(right) => {
                    let multiply = match right.lines.format() {
                        Format::F32 => multiply::<S, f32>,
                        Format::F16 => multiply::<S, f16>,
                        Format::BF16 => multiply::<S, bf16>,
                        other => panic!("{other:?} is no format for a factor"),
                    };
                    multiply(s, (&x, rows), right, span.clone(), &mut sums);
                }
                RightFactor::Codes(codes) => codes.add_dots(s, (&x, rows), span.clone(), &mut sums),
            }
            self.finish(s, &mut sums, span);
        }
    }
}

/// Fills zeroed `sums` with the products of the rows of `x` and some columns of `right`, whose elements are `E`.
fn multiply<S: Bits, E: Element>(
    s: S,
    (x, rows): (&Tile<'_>, usize),
    right: &Matrix<'_>,
    columns: Range<usize>,
    sums: &mut Tile<'_>,
) {
    let (depth, level) = (right.shape()[0], Level::for_runs());
    s.enter(
        #[inline(always)]
        || match right.is_transposed {
            true => {
                // Memory is fastest in streams that are far apart. Each runs on into its next line.
                let apart = columns.len().div_ceil(LINES);
                for first in 0..apart {
                    let picked =
                        [0, 1, 2, 3].map(|stream| (first + stream * apart).min(columns.len() - 1));
                    let lines = picked.map(|line| columns.start + line);
                    let lines = Lines::<E>::new(s, &right.lines, lines, 0..depth, AHEAD as isize);
                    for row in 0..rows {
                        let (x, mut dots) = (x.row(row), [s.zero(); LINES]);
                        lines.for_each(
                            s,
                            level,
                            #[inline(always)]
                            |at, vectors| {
                                let x = s.load(x, at);
                                for (dot, vector) in dots.iter_mut().zip(vectors) {
                                    *dot = s.mul_add(x, vector, *dot);
                                }
                            },
                        );
                        let sums = sums.row_mut(row);
                        for (column, dot) in picked.into_iter().zip(s.sum_lanes(dots)) {
                            sums[column] = dot;
                        }
                    }
                }
            }
            false => {
                for group in cut(0..depth, LINES) {
                    let lines = [0, 1, 2, 3].map(|line| (group.start + line).min(depth - 1));
                    let ahead = right.lines.token_step().wrapping_mul(LINES as isize);
                    let lines = Lines::<E>::new(s, &right.lines, lines, columns.clone(), ahead);
                    for row in 0..rows {
                        let (x, sums) = (&x.row(row)[group.start..][..LINES], sums.row_mut(row));
                        let x = [s.splat(x[0]), s.splat(x[1]), s.splat(x[2]), s.splat(x[3])];
                        lines.for_each(
                            s,
                            level,
                            #[inline(always)]
                            |at, vectors| {
                                let mut sum = s.mul(x[0], vectors[0]);
                                for line in 1..LINES {
                                    // A line that is only a repeat may hold an infinity, which 0 would not hide.
                                    if line < group.len() {
                                        sum = s.mul_add(x[line], vectors[line], sum);
                                    }
                                }
                                s.store(sums, at, s.add(s.load(sums, at), sum));
                            },
                        );
                    }
                }
            }
        },
    );
}

/// The same part of several lines of a tensor. Some may be repeats.
struct Lines<E> {
    firsts: [*const E; LINES],
    /// The elements in whole vectors.
    whole: usize,
    /// What follows them, padded with zeros.
    tails: Option<[[f32; MAX_LANES]; LINES]>,
    /// The bytes from what is read to what is prefetched.
    ahead: isize,
}

impl<E: Element> Lines<E> {
    #[inline(always)]
    fn new<S: Bits>(
        s: S,
        tensor: &Tensor<'_>,
        lines: [usize; LINES],
        part: Range<usize>,
        ahead: isize,
    ) -> Self {
        assert!(tensor.format() == E::FORMAT && tensor.has_dense_rows());
        let line = |index: usize| (lines[index], 0);
        let rest = part.len() % S::LANES;
        let tails = (rest > 0).then(|| {
            let mut tails = [[0.0; MAX_LANES]; LINES];
            for (index, tail) in tails.iter_mut().enumerate() {
                piece::read(s, tensor, line(index), part.end - rest, &mut tail[..rest]);
            }
            tails
        });
        Self {
            firsts: core::array::from_fn(|index| {
                tensor.address(line(index), part.clone()).cast_const().cast()
            }),
            whole: part.len() - rest,
            tails,
            ahead,
        }
    }

    /// Gives `take` a vector of each line at a time, with where it starts.
    #[inline(always)]
    fn for_each<S: Bits>(
        &self,
        s: S,
        level: Level,
        mut take: impl FnMut(usize, [S::Vector; LINES]),
    ) {
        let mut vectors = [s.zero(); LINES];
        for at in s.steps(self.whole) {
            for first in self.firsts {
                level.prefetch(s, first.wrapping_add(at).wrapping_byte_offset(self.ahead).cast());
            }
            for (vector, first) in vectors.iter_mut().zip(self.firsts) {
                // SAFETY: `address` has checked these elements, which have no gaps.
                *vector = unsafe { read_vector(s, first.add(at)) };
            }
            take(at, vectors);
        }
        if let Some(tails) = &self.tails {
            for (vector, tail) in vectors.iter_mut().zip(tails) {
                *vector = s.load(tail, 0);
            }
            take(self.whole, vectors);
        }
    }
}
