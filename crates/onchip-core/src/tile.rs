//! Small f32 matrices in scratch memory.
#![allow(unsafe_code)]

use core::ops::Range;

use crate::simd::{MAX_LANES, Simd};
use crate::tensor::{Rows, Tensor, TensorMut};

/// Rows are usually too short, and too far apart, for the hardware to see the next ones coming.
pub(crate) const TOKENS_AHEAD: usize = 8;

/// The floats from one row to the next: an odd number of cache lines, so that walking down a column
/// uses every cache set. It always covers whole vectors.
pub(crate) const fn pitch(columns: usize) -> usize {
    columns.next_multiple_of(MAX_LANES) | MAX_LANES
}

/// Hands out the pieces of a scratch slice, each a whole number of cache lines.
///
/// One that is only [`measuring`](Self::measuring) hands out empty pieces, so the code that lays a
/// kernel's memory out is also what tells its size.
pub(crate) struct Arena<'a> {
    rest: Option<&'a mut [f32]>,
    used: usize,
}

impl<'a> Arena<'a> {
    pub fn new(scratch: &'a mut [f32]) -> Self {
        Self { rest: Some(scratch), used: 0 }
    }

    pub const fn measuring() -> Self {
        Self { rest: None, used: 0 }
    }

    pub const fn used(&self) -> usize {
        self.used
    }

    #[inline]
    pub const fn floats(&mut self, count: usize) -> &'a mut [f32] {
        let count = count.next_multiple_of(MAX_LANES);
        self.used += count;
        let Some(rest) = self.rest.take() else { return &mut [] };
        let (piece, rest) = rest.split_at_mut_checked(count).expect("the scratch is too small");
        self.rest = Some(rest);
        piece
    }

    #[inline]
    pub const fn words(&mut self, count: usize) -> &'a mut [u32] {
        let floats = self.floats(count);
        // SAFETY: both types have the same size and alignment, and any bits are a value of each.
        unsafe { core::slice::from_raw_parts_mut(floats.as_mut_ptr().cast(), floats.len()) }
    }

    #[inline]
    pub const fn tile(&mut self, rows: usize, columns: usize) -> Tile<'a> {
        Tile { data: self.floats(rows * pitch(columns)), pitch: pitch(columns) }
    }
}

/// A row-major matrix whose rows are padded to [`pitch`].
pub(crate) struct Tile<'a> {
    pub data: &'a mut [f32],
    pub pitch: usize,
}

impl Tile<'_> {
    /// One row with its padding.
    #[inline(always)]
    pub fn row(&self, row: usize) -> &[f32] {
        &self.data[row * self.pitch..][..self.pitch]
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.data[row * self.pitch..][..self.pitch]
    }

    /// The rows from `row` on, for reading.
    #[inline(always)]
    pub fn rows_from(&self, row: usize) -> Rows<'_, f32> {
        Rows::over(&self.data[row * self.pitch..], self.pitch)
    }

    /// The rows from `row` on, for writing.
    #[inline(always)]
    pub fn below(&mut self, row: usize) -> Tile<'_> {
        Tile { data: &mut self.data[row * self.pitch..], pitch: self.pitch }
    }

    pub fn fill(&mut self, rows: Range<usize>, value: f32) {
        self.data[rows.start * self.pitch..rows.end * self.pitch].fill(value);
    }

    /// The vectors at `column` of the first `rows` rows.
    #[inline(always)]
    pub fn column<S: Simd>(&mut self, s: S, column: usize, rows: usize) -> Column<'_, S> {
        assert!(column + S::LANES <= self.pitch && rows * self.pitch <= self.data.len());
        Column { s, data: self.data, pitch: self.pitch, column, rows }
    }

    /// Copies the rows `(token, head)` of a tensor in, each padded with zeros to whole vectors.
    pub fn load<S: Simd>(
        &mut self,
        s: S,
        tensor: &Tensor<'_>,
        rows: impl Iterator<Item = (usize, usize)>,
    ) {
        let (tensor, columns) = (*tensor, tensor.shape()[2]);
        s.enter(
            #[inline(always)]
            || {
                for (index, (token, head)) in rows.enumerate() {
                    tensor.prefetch(s, (token + TOKENS_AHEAD, head), 0..columns);
                    let row = self.row_mut(index);
                    if !columns.is_multiple_of(S::LANES) {
                        s.store(row, columns - columns % S::LANES, s.zero());
                    }
                    tensor.read(s, (token, head), 0, &mut row[..columns]);
                }
            },
        );
    }

    /// Copies the first `columns` of each row out to the rows `(token, head)` of a tensor.
    pub fn store<S: Simd>(
        &self,
        s: S,
        tensor: &TensorMut<'_>,
        rows: impl Iterator<Item = (usize, usize)>,
        columns: usize,
    ) {
        let tensor = *tensor;
        s.enter(
            #[inline(always)]
            || {
                for (index, row) in rows.enumerate() {
                    tensor.write(s, row, 0, &self.row(index)[..columns]);
                }
            },
        );
    }

    /// Adds the first rows of another tile to this one's.
    pub fn add<S: Simd>(&mut self, s: S, other: &Tile<'_>, rows: usize, columns: usize) {
        s.enter(
            #[inline(always)]
            || {
                for row in 0..rows {
                    let (sums, other) = (self.row_mut(row), other.row(row));
                    for at in s.steps(columns) {
                        s.store(sums, at, s.add(s.load(sums, at), s.load(other, at)));
                    }
                }
            },
        );
    }

    /// Makes the first `LANES` rows of `from` the columns from `column` on, down to row `length`, which
    /// is rounded up to whole vectors.
    pub fn set_columns<S: Simd>(&mut self, s: S, column: usize, from: &Tile<'_>, length: usize) {
        let length = length.next_multiple_of(S::LANES);
        assert!(length <= from.pitch && S::LANES * from.pitch <= from.data.len());
        assert!(column + S::LANES <= self.pitch && length * self.pitch <= self.data.len());
        let (from_pitch, to_pitch) = (from.pitch, self.pitch);
        let (from, to) = (from.data.as_ptr(), self.data.as_mut_ptr());
        s.enter(
            #[inline(always)]
            move || {
                for at in s.steps(length) {
                    // SAFETY: both squares are within the bounds asserted above.
                    unsafe {
                        s.transpose(
                            from.add(at),
                            from_pitch,
                            to.add(at * to_pitch + column),
                            to_pitch,
                        );
                    }
                }
            },
        );
    }
}

/// One vector from each row of a tile. A loop over its rows needs no further bounds checks.
pub(crate) struct Column<'a, S> {
    s: S,
    data: &'a mut [f32],
    pitch: usize,
    column: usize,
    rows: usize,
}

impl<S: Simd> Column<'_, S> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.rows
    }

    /// So many of its rows, from `first` on.
    #[inline(always)]
    pub fn part(&mut self, first: usize, rows: usize) -> Column<'_, S> {
        assert!(first <= self.rows && rows <= self.rows - first);
        Column { data: &mut self.data[first * self.pitch..], rows, ..*self }
    }

    /// The `N` rows from `N * group` on.
    #[inline(always)]
    pub fn get_group<const N: usize>(&self, group: usize) -> [S::Vector; N] {
        assert!(group < self.rows / N);
        let mut vectors = [self.s.zero(); N];
        for (index, vector) in vectors.iter_mut().enumerate() {
            let at = (N * group + index) * self.pitch + self.column;
            // SAFETY: `Tile::column` has checked this vector in each of the rows.
            *vector = unsafe { self.s.read_f32(self.data.as_ptr().add(at)) };
        }
        vectors
    }

    #[inline(always)]
    pub fn set_group<const N: usize>(&mut self, group: usize, vectors: [S::Vector; N]) {
        assert!(group < self.rows / N);
        for (index, &vector) in vectors.iter().enumerate() {
            let at = (N * group + index) * self.pitch + self.column;
            // SAFETY: as above.
            unsafe { self.s.write_f32(self.data.as_mut_ptr().add(at), vector) };
        }
    }

    #[inline(always)]
    pub fn get(&self, row: usize) -> S::Vector {
        assert!(row < self.rows);
        // SAFETY: `Tile::column` has checked this vector in each of the rows.
        unsafe { self.s.read_f32(self.data.as_ptr().add(row * self.pitch + self.column)) }
    }

    #[inline(always)]
    pub fn set(&mut self, row: usize, value: S::Vector) {
        assert!(row < self.rows);
        // SAFETY: as above.
        unsafe {
            self.s.write_f32(self.data.as_mut_ptr().add(row * self.pitch + self.column), value)
        }
    }
}
