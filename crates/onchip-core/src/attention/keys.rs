//! Where the products find keys and values: in a tile of f32, or in the caller's memory.

use core::ops::Range;

use half::{bf16, f16};

use super::Tiling;
use crate::simd::Simd;
use crate::tensor::Rows;
use crate::tile::{Arena, Tile};
use crate::{Format, Kv};

/// Rows of any float type.
pub(super) enum Source<'a> {
    F32(Rows<'a, f32>),
    F16(Rows<'a, f16>),
    BF16(Rows<'a, bf16>),
}

/// Evaluates an expression that is generic in the rows' type.
macro_rules! with_rows {
    ($source:expr, |$rows:ident| $body:expr) => {
        match $source {
            $crate::attention::keys::Source::F32($rows) => $body,
            $crate::attention::keys::Source::F16($rows) => $body,
            $crate::attention::keys::Source::BF16($rows) => $body,
        }
    };
}
pub(super) use with_rows;

/// The rows of K or V that a strip is about to meet.
#[derive(Clone)]
pub(super) struct Visit {
    pub kv_head: usize,
    /// All that the block needs of this tile.
    pub tile: Range<usize>,
    /// The part of them that the strip needs.
    pub keys: Range<usize>,
}

/// One tile of K or V. It is copied only when a strip first needs it, so hidden tiles cost nothing.
pub(super) struct KeyTile<'a> {
    tile: Tile<'a>,
    /// The head and the tokens that it holds.
    held: (usize, Range<usize>),
}

impl<'a> KeyTile<'a> {
    #[inline]
    pub fn new(tiling: &Tiling, columns: usize, arena: &mut Arena<'a>) -> Self {
        Self { tile: arena.tile(tiling.keys, columns), held: (0, 0..0) }
    }

    /// Forgets what it holds, before it is given another tensor.
    pub fn clear(&mut self) {
        self.held = (0, 0..0);
    }

    pub fn copied<S: Simd>(&mut self, s: S, kv: &Kv<'_>, visit: &Visit) -> Rows<'_, f32> {
        let wanted = (visit.kv_head, visit.tile.clone());
        if self.held != wanted {
            kv.load(s, visit.tile.clone(), visit.kv_head, &mut self.tile);
            self.held = wanted;
        }
        self.tile.rows_from(visit.keys.start - visit.tile.start)
    }

    /// For rows that are read only once or twice: a copy is made only if their layout calls for one.
    ///
    /// `work` gets them a page at a time, with their places among the visit's keys.
    #[inline(always)]
    pub fn in_place<S: Simd>(
        &mut self,
        s: S,
        kv: &Kv<'_>,
        visit: &Visit,
        mut work: impl FnMut(Source<'_>, Range<usize>),
    ) {
        if !kv.reads_in_place::<S>() {
            return work(Source::F32(self.copied(s, kv, visit)), 0..visit.keys.len());
        }
        for stretch in kv.stretches(visit.keys.clone()) {
            let places = stretch.skipped..stretch.skipped + stretch.slots.len();
            let source = match kv.format() {
                Format::F16 => Source::F16(stretch.codes.rows(stretch.slots, visit.kv_head)),
                Format::BF16 => Source::BF16(stretch.codes.rows(stretch.slots, visit.kv_head)),
                _ => Source::F32(stretch.codes.rows(stretch.slots, visit.kv_head)),
            };
            work(source, places);
        }
    }
}
