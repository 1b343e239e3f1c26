//! Prefetches that are spread through the products.
//!
//! The rows of one head are short and often a page apart, so the hardware does not see them coming, and
//! asking for many at once stalls just as loading them would. A few lines now and then cost little.

use crate::simd::Simd;

pub(crate) const CACHE_LINE: usize = 64;
/// Main memory is fastest when it is read upwards in several places at once.
pub(crate) const STREAMS: usize = 4;
/// The bytes that one step asks for.
const STEP_BYTES: usize = STREAMS * CACHE_LINE;

/// Evenly spaced rows of bytes. They are never read, so their addresses need not be valid.
#[derive(Clone, Copy)]
pub(crate) struct Run {
    /// The next line of the first stream.
    line: *const u8,
    /// The bytes from the first stream to each.
    apart: [isize; STREAMS],
    lines_left_in_row: usize,
    lines_in_row: usize,
    /// The bytes from the end of one row's lines to the next row.
    gap: isize,
    steps_left: usize,
}

impl Run {
    pub const EMPTY: Self = Self {
        line: core::ptr::null(),
        apart: [0; STREAMS],
        lines_left_in_row: 0,
        lines_in_row: 0,
        gap: 0,
        steps_left: 0,
    };

    /// From each of `firsts`, `rows` rows of `bytes` bytes that start `pitch` bytes apart.
    #[inline]
    pub fn new(firsts: [*const u8; STREAMS], pitch: isize, rows: usize, bytes: usize) -> Self {
        let (first, apart) =
            (firsts[0], firsts.map(|first| first.addr().wrapping_sub(firsts[0].addr()) as isize));
        let (rows, lines) = match pitch == bytes as isize {
            true => (1, (rows * bytes).div_ceil(CACHE_LINE)),
            false => (rows, (first.addr() % CACHE_LINE + bytes).div_ceil(CACHE_LINE)),
        };
        Self {
            line: first,
            apart,
            lines_left_in_row: lines,
            lines_in_row: lines,
            gap: pitch.wrapping_sub((lines * CACHE_LINE) as isize),
            steps_left: rows * lines,
        }
    }

    /// Asks for at least as much as the caller is about to read.
    #[inline(always)]
    pub fn keep_pace<S: Simd>(&mut self, s: S, bytes: usize) {
        self.steps(s, bytes.div_ceil(STEP_BYTES));
    }

    /// Asks for all that is left.
    pub fn finish<S: Simd>(mut self, s: S) {
        self.steps(s, self.steps_left);
    }

    /// Asks for the next `count` lines of each stream, as far as there are any.
    #[inline(always)]
    fn steps<S: Simd>(&mut self, s: S, count: usize) {
        let (count, mut line, mut left_in_row) =
            (count.min(self.steps_left), self.line, self.lines_left_in_row);
        for _ in 0..count {
            s.prefetch(line);
            for &apart in &self.apart[1..] {
                s.prefetch(line.wrapping_offset(apart));
            }
            (line, left_in_row) = (line.wrapping_add(CACHE_LINE), left_in_row - 1);
            if left_in_row == 0 {
                (line, left_in_row) = (line.wrapping_offset(self.gap), self.lines_in_row);
            }
        }
        (self.line, self.lines_left_in_row) = (line, left_in_row);
        self.steps_left -= count;
    }
}

/// The keys and the values that will be needed next.
///
/// A product that streams one of them keeps pace with its run. Others [`advance`](Self::advance).
pub(crate) struct Lookahead {
    pub keys: Run,
    pub values: Run,
    pace: usize,
}

impl Lookahead {
    pub const NONE: Self = Self { keys: Run::EMPTY, values: Run::EMPTY, pace: 0 };

    /// Paced to be done after about so many advances.
    pub fn new(keys: Run, values: Run, advances: usize) -> Self {
        Self { keys, values, pace: (keys.steps_left + values.steps_left).div_ceil(advances.max(1)) }
    }

    #[inline(always)]
    pub fn advance<S: Simd>(&mut self, s: S) {
        let next = if self.keys.steps_left > 0 { &mut self.keys } else { &mut self.values };
        if next.steps_left > 0 {
            next.steps(s, self.pace);
        }
    }
}
