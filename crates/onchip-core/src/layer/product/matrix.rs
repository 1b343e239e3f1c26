//! A strided matrix of floats, and copying parts of it to tiles.

use core::ops::Range;

use crate::Tensor;
use crate::layer::piece::{self, cut};
use crate::lookahead::{Run, STREAMS};
use crate::simd::Simd;
use crate::tile::Tile;

/// A matrix of floats, as lines that are best read from start to end.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a> {
    /// `[lines, 1, length]`.
    pub(super) lines: Tensor<'a>,
    /// Whether a line is a column.
    pub(super) is_transposed: bool,
}

impl<'a> Matrix<'a> {
    /// From `[rows, 1, columns]`.
    pub fn from_rows(rows: Tensor<'a>) -> Self {
        Self { lines: rows, is_transposed: false }
    }

    /// From `[columns, 1, rows]`.
    pub fn from_columns(columns: Tensor<'a>) -> Self {
        Self { lines: columns, is_transposed: true }
    }

    /// Rows, then columns.
    pub fn shape(&self) -> [usize; 2] {
        let [lines, _, length] = self.lines.shape();
        if self.is_transposed { [length, lines] } else { [lines, length] }
    }

    /// Whether there is no gap between the elements of a line.
    pub fn is_dense(&self) -> bool {
        self.lines.has_dense_rows()
    }

    /// Fills `to` from a row, starting at `column`.
    #[inline(always)]
    pub(super) fn read_row<S: Simd>(&self, s: S, row: usize, column: usize, to: &mut [f32]) {
        if !self.is_transposed {
            return piece::read(s, &self.lines, (row, 0), column, to);
        }
        for (line, to) in (column..).zip(to) {
            *to = self.lines.get((line, 0), row);
        }
    }

    /// Copies a part to `to`, with its rows padded with zeros to whole vectors.
    ///
    /// `to` has room for whole vectors of rows too, and `staging` for a vector's worth of the part's columns.
    #[inline(never)]
    pub(super) fn copy<S: Simd>(
        &self,
        s: S,
        (rows, columns): (Range<usize>, Range<usize>),
        to: &mut Tile<'_>,
        staging: &mut Tile<'_>,
    ) {
        if !self.is_transposed {
            return self.copy_lines(s, rows, columns, to);
        }
        for lines in cut(columns.clone(), S::LANES) {
            staging.fill(lines.len()..S::LANES, 0.0);
            self.copy_lines(s, lines.clone(), rows.clone(), staging);
            to.set_columns(s, lines.start - columns.start, staging, rows.len());
        }
    }

    #[inline(never)]
    fn copy_lines<S: Simd>(
        &self,
        s: S,
        lines: Range<usize>,
        part: Range<usize>,
        to: &mut Tile<'_>,
    ) {
        let (from, length) = (self.lines, part.len());
        s.enter(
            #[inline(always)]
            || {
                for (index, line) in lines.enumerate() {
                    let to = to.row_mut(index);
                    if !length.is_multiple_of(S::LANES) {
                        s.store(to, length - length % S::LANES, s.zero());
                    }
                    from.read(s, (line, 0), part.start, &mut to[..length]);
                }
            },
        );
    }

    /// A part that is not empty, for prefetching.
    pub(super) fn run(&self, rows: Range<usize>, columns: Range<usize>) -> Run {
        let (lines, part) = if self.is_transposed { (columns, rows) } else { (rows, columns) };
        if !self.is_dense() {
            return Run::EMPTY;
        }
        let (bytes, each) =
            (part.len() * self.lines.format().size(), lines.len().div_ceil(STREAMS));
        let (first, pitch) = (self.lines.address((lines.start, 0), part), self.lines.token_step());
        let stream = |index: usize| {
            first.wrapping_offset(pitch.wrapping_mul((index * each) as isize)).cast_const()
        };
        Run::new(core::array::from_fn(stream), pitch, each, bytes)
    }
}
