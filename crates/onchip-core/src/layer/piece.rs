//! A stretch of a row, widened to f32 on the stack.

use core::ops::Range;

use crate::simd::Simd;
use crate::{Tensor, TensorMut};

pub(super) const PIECE: usize = 1024;

/// Cuts a range into parts of `size`, and a shorter last one.
#[inline(always)]
pub(super) fn cut(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(size).map(move |start| start..end.min(start + size))
}

/// The token and the head of each of a tensor's numbered rows.
#[inline(always)]
pub(super) fn places(rows: Range<usize>, heads: usize) -> impl Iterator<Item = (usize, usize)> {
    let (mut token, mut head) = (rows.start / heads.max(1), rows.start % heads.max(1));
    rows.map(move |_| {
        let place = (token, head);
        (token, head) = if head + 1 == heads { (token + 1, 0) } else { (token, head + 1) };
        place
    })
}

/// Fills `to` from a row. One copy of this serves all the kernels of an instruction set.
#[inline(never)]
pub(super) fn read<S: Simd>(
    s: S,
    from: &Tensor<'_>,
    row: (usize, usize),
    column: usize,
    to: &mut [f32],
) {
    s.enter(
        #[inline(always)]
        || match from.repeats(2) && !to.is_empty() {
            true => to.fill(from.get(row, column)),
            false => from.read(s, row, column, to),
        },
    );
}

/// Rounds `from` into a row.
#[inline(never)]
pub(super) fn write<S: Simd>(
    s: S,
    to: &TensorMut<'_>,
    row: (usize, usize),
    column: usize,
    from: &[f32],
) {
    s.enter(
        #[inline(always)]
        || to.write(s, row, column, from),
    );
}

/// Up to [`PIECE`] elements. Its arithmetic covers whole vectors, so it also changes the padding after them.
#[repr(align(64))]
pub(super) struct Piece {
    floats: [f32; PIECE],
    length: usize,
}

impl Piece {
    #[inline(always)]
    pub fn new() -> Self {
        Self { floats: [0.0; PIECE], length: 0 }
    }

    #[inline(always)]
    pub fn elements(&mut self) -> &mut [f32] {
        &mut self.floats[..self.length]
    }

    #[inline(always)]
    pub fn vector<S: Simd>(&self, s: S, at: usize) -> S::Vector {
        s.load(&self.floats, at)
    }

    /// Reads some columns of a row, and pads them with zeros.
    #[inline(always)]
    pub fn load<S: Simd>(
        &mut self,
        s: S,
        from: &Tensor<'_>,
        row: (usize, usize),
        columns: &Range<usize>,
    ) {
        self.length = columns.len();
        self.pad(s, 0.0);
        read(s, from, row, columns.start, self.elements());
    }

    #[inline(always)]
    pub fn store<S: Simd>(&mut self, s: S, to: &TensorMut<'_>, row: (usize, usize), column: usize) {
        write(s, to, row, column, self.elements());
    }

    /// Fills what is left of the last vector.
    #[inline(always)]
    pub fn pad<S: Simd>(&mut self, _: S, value: f32) {
        if !self.length.is_multiple_of(S::LANES) {
            self.floats[self.length..self.length.next_multiple_of(S::LANES)].fill(value);
        }
    }

    /// Replaces each vector, given where it starts.
    #[inline(always)]
    pub fn map<S: Simd>(&mut self, s: S, function: impl Fn(S::Vector, usize) -> S::Vector) {
        for at in s.steps(self.length.min(PIECE)) {
            let value = function(self.vector(s, at), at);
            s.store(&mut self.floats, at, value);
        }
    }

    /// Folds the vectors into four running values, which hides the latency of `step`.
    #[inline(always)]
    pub fn fold<S: Simd>(
        &self,
        s: S,
        start: S::Vector,
        step: impl Fn(S::Vector, S::Vector) -> S::Vector,
    ) -> [S::Vector; 4] {
        let mut values = [start; 4];
        let mut groups =
            self.floats[..self.length.next_multiple_of(S::LANES)].chunks_exact(4 * S::LANES);
        for group in &mut groups {
            for (index, value) in values.iter_mut().enumerate() {
                *value = step(*value, s.load(group, index * S::LANES));
            }
        }
        for vector in groups.remainder().chunks_exact(S::LANES) {
            values[0] = step(values[0], s.load(vector, 0));
        }
        values
    }

    #[inline(always)]
    pub fn sum<S: Simd>(&self, s: S) -> f32 {
        total(
            s,
            self.fold(
                s,
                s.zero(),
                #[inline(always)]
                |sum, x| s.add(sum, x),
            ),
        )
    }

    #[inline(always)]
    pub fn sum_of_squares<S: Simd>(&self, s: S) -> f32 {
        total(
            s,
            self.fold(
                s,
                s.zero(),
                #[inline(always)]
                |sum, x| s.mul_add(x, x, sum),
            ),
        )
    }
}

#[inline(always)]
fn total<S: Simd>(s: S, [a, b, c, d]: [S::Vector; 4]) -> f32 {
    s.sum_lanes([s.add(s.add(a, b), s.add(c, d)); 4])[0]
}
