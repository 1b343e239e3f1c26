//! Shrinks a call until its working memory fits a budget.

use std::iter::successors;

use super::schedule::Heads;
use super::tiles::{INT8_STEP, STEP, Tiles};
use crate::error::{Result, error};
use crate::spec::{AttentionSpec, Compute, MemoryPlan, MemoryStrategy};

/// All that a call's working memory follows from.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub tiles: Tiles,
    pub heads: Heads,
    pub threads: usize,
    /// The tokens that are read from a file at a time.
    pub piece: Option<usize>,
}

impl Layout {
    pub fn new(tiles: Tiles, heads: Heads, threads: usize) -> Self {
        Self { tiles, heads, threads, piece: None }
    }

    /// The backward pass takes whole tiles, since blocks take turns at those.
    pub fn piece_tokens(self, spec: &AttentionSpec) -> Option<usize> {
        self.piece.map(|x| if spec.backward { x.next_multiple_of(self.tiles.keys) } else { x })
    }

    /// This and ever smaller ones. What costs the least speed goes first.
    pub fn shrinking(self, spec: &AttentionSpec) -> impl Iterator<Item = Self> {
        successors(Some(self), |layout| layout.smaller(spec))
    }

    fn smaller(mut self, spec: &AttentionSpec) -> Option<Self> {
        /// A file is read in pieces of at least this many tokens before tiles shrink.
        const FAIR_PIECE: usize = 512;
        let Tiles { rows, strip, keys } = self.tiles;
        let half = |size: usize, step: usize| (size / 2).next_multiple_of(step);
        let key_step = if spec.compute == Compute::Int8 { INT8_STEP } else { STEP };
        // Sizes that decide how sums round must not depend on the batch, as its share of a budget does.
        let (keeps_keys, keeps_rows) =
            (spec.batch_invariant, spec.batch_invariant && spec.backward);
        let piece = self.piece.unwrap_or(0);
        if piece > FAIR_PIECE {
            self.piece = Some(half(piece, INT8_STEP));
        } else if rows > strip && !keeps_rows {
            (self.tiles.rows, self.heads.together) = (half(rows, strip), 1);
        } else if self.heads.split_keys {
            self.heads.split_keys = false;
        } else if piece > INT8_STEP {
            self.piece = Some(half(piece, INT8_STEP));
        } else if strip > STEP && !keeps_rows {
            (self.tiles.rows, self.tiles.strip) = (half(strip, STEP), half(strip, STEP));
        } else if keys > key_step && !keeps_keys {
            self.tiles.keys = half(keys, key_step);
        } else if self.threads > 1 {
            self.threads = self.threads.div_ceil(2);
        } else {
            return None;
        }
        Some(self)
    }
}

/// A call's fastest layout, and the bytes that any takes.
pub(super) struct Fitting<'a, F> {
    pub fastest: Layout,
    pub spec: &'a AttentionSpec,
    pub budget: Option<usize>,
    pub bytes: F,
}

impl<F: Fn(Layout) -> usize> Fitting<'_, F> {
    /// The fastest that fits.
    pub fn layout(&self) -> Result<Layout> {
        let Some(budget) = self.budget else { return Ok(self.fastest) };
        self.fastest.shrinking(self.spec).find(|&layout| (self.bytes)(layout) <= budget).ok_or_else(|| {
            let least = self.least();
            error!(
                InvalidInput,
                "a memory budget of {budget} bytes is too small for this call; the least that would do is {least}"
            )
        })
    }

    fn least(&self) -> usize {
        self.fastest.shrinking(self.spec).map(&self.bytes).min().unwrap_or(0)
    }

    pub fn plan(&self) -> Result<MemoryPlan> {
        let layout = self.layout()?;
        let (bytes, full_bytes) = ((self.bytes)(layout), (self.bytes)(self.fastest));
        let smallest = self.fastest.shrinking(self.spec).last().unwrap_or(layout);
        let strategy = match layout.piece {
            Some(_) => MemoryStrategy::Streamed,
            None if bytes == full_bytes => MemoryStrategy::Full,
            None if layout.tiles == smallest.tiles => MemoryStrategy::Smallest,
            None => MemoryStrategy::Fitted,
        };
        Ok(MemoryPlan {
            strategy,
            threads: layout.threads,
            tile: (layout.tiles.rows, layout.tiles.keys),
            piece_tokens: layout.piece_tokens(self.spec),
            bytes,
            full_bytes,
            least_bytes: self.least(),
        })
    }
}
