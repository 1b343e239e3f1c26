//! Where the products find keys and values: in a tile of f32, or in the caller's memory.
#![allow(unsafe_code)]

use core::ops::Range;

use super::Tiling;
use crate::Kv;
use crate::cache::Places;
use crate::simd::Simd;
use crate::stream::{STREAMED_KEYS, Stream};
use crate::tensor::Rows;
use crate::tile::{Arena, Tile};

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
    places: Places,
}

impl<'a> KeyTile<'a> {
    #[inline]
    pub const fn new(tiling: &Tiling, columns: usize, arena: &mut Arena<'a>) -> Self {
        Self { tile: arena.tile(tiling.keys, columns), held: (0, 0..0), places: Places::NONE }
    }

    /// Forgets what it holds, before it is given another tensor.
    pub fn clear(&mut self) {
        self.held = (0, 0..0);
        self.places.clear();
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
    /// `work` gets them a few at a time, with the number that came before.
    #[inline(always)]
    pub fn streamed<S: Simd>(
        &mut self,
        s: S,
        kv: &Kv<'_>,
        visit: &Visit,
        mut work: impl FnMut(Stream<'_>, usize),
    ) {
        for start in visit.keys.clone().step_by(STREAMED_KEYS) {
            let (keys, skipped) =
                (start..visit.keys.end.min(start + STREAMED_KEYS), start - visit.keys.start);
            // SAFETY: a tile serves one tensor between one `clear` and the next.
            let stream = unsafe { kv.stream::<S>(keys.clone(), visit.kv_head, &mut self.places) };
            if let Some(stream) = stream {
                work(stream, skipped);
            } else {
                self.copied(s, kv, visit);
                let (rows, width) = (
                    self.tile.rows_from(start - visit.tile.start),
                    kv.width().next_multiple_of(S::LANES),
                );
                work(Stream::of_rows(rows, width, (self.places.clear(), keys.len())), skipped);
            }
        }
    }
}
