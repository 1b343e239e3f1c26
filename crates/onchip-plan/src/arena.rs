//! Allocation for callers that learn sizes as they go.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::Shortage;
use crate::sort::SortByRank;
use crate::{Error, ErrorKind, Result};

/// Names one allocation until it is freed, wherever compaction moves it. No two allocations get the same handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Handle(u64);

impl Handle {
    /// A number that no other handle in this process has.
    pub fn id(self) -> u64 {
        self.0
    }
}

/// Bytes that the caller must copy after a compaction. The two ranges may overlap, as with `memmove`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Move {
    /// The allocation that moved.
    pub handle: Handle,
    /// Its old offset.
    pub from: u64,
    /// Its new offset, which is lower.
    pub to: u64,
    /// Its size.
    pub size: u64,
}

/// An arena's figures, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ArenaStats {
    /// The arena's size.
    pub capacity: u64,
    /// The live allocations' sizes, without the padding between them.
    pub used: u64,
    /// The most that `used` has been.
    pub peak: u64,
    /// The highest address that an allocation has reached.
    pub high_water: u64,
    /// The largest free stretch.
    pub largest_free: u64,
    /// The share of the free bytes that lie outside that stretch, from 0 to 1.
    pub fragmentation: f64,
    /// The number of live allocations.
    pub allocations: u64,
    /// The number of requests that did not fit.
    pub failures: u64,
}

#[derive(Clone, Copy, Debug)]
struct Allocation {
    offset: u64,
    size: u64,
    alignment: u64,
}

/// Hands out offsets within a capacity, by best fit. It holds no memory itself.
///
/// ```
/// let mut arena = onchip_plan::Arena::new(1024);
/// let first = arena.allocate(512, 16)?;
/// let second = arena.allocate(256, 128)?;
/// arena.free(first)?;
/// assert!(arena.allocate(768, 1).is_err());
/// let moves = arena.compact();
/// assert_eq!((moves[0].handle, moves[0].from, moves[0].to), (second, 512, 0));
/// assert!(arena.allocate(768, 1).is_ok());
/// # Ok::<(), onchip_plan::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Arena {
    live: BTreeMap<Handle, Allocation>,
    /// Free stretches, no two touching: start to end.
    holes: BTreeMap<u64, u64>,
    /// The same, as length and start.
    holes_by_length: BTreeSet<(u64, u64)>,
    counts: ArenaStats,
}

impl Arena {
    /// An empty arena of this many bytes.
    pub fn new(capacity: u64) -> Self {
        let mut arena =
            Self { counts: ArenaStats { capacity, ..ArenaStats::default() }, ..Self::default() };
        arena.add_hole(0..capacity);
        arena
    }

    fn add_hole(&mut self, hole: Range<u64>) {
        if !hole.is_empty() {
            self.holes.insert(hole.start, hole.end);
            self.holes_by_length.insert((hole.end - hole.start, hole.start));
        }
    }

    /// Removes the hole that starts here, if one does, and returns its end.
    fn take_hole(&mut self, start: u64) -> Option<u64> {
        self.holes
            .remove(&start)
            .inspect(|end| _ = self.holes_by_length.remove(&(end - start, start)))
    }

    /// Takes `size` bytes at a multiple of `alignment`, from the smallest free stretch that holds them.
    pub fn allocate(&mut self, size: u64, alignment: u64) -> Result<Handle> {
        static NEXT_HANDLE: AtomicU64 = AtomicU64::new(0);
        if alignment == 0 {
            return Err(Error::invalid("an alignment must be at least 1"));
        }
        let offset = if size == 0 { 0 } else { self.carve(size, alignment)? };
        let handle = Handle(NEXT_HANDLE.fetch_add(1, Ordering::Relaxed));
        self.live.insert(handle, Allocation { offset, size, alignment });
        self.counts.used += size;
        self.counts.peak = self.counts.peak.max(self.counts.used);
        self.counts.high_water = self.counts.high_water.max(offset + size);
        Ok(handle)
    }

    fn carve(&mut self, size: u64, alignment: u64) -> Result<u64> {
        let fitting = self.holes_by_length.range((size, 0)..).find_map(|&(length, start)| {
            let offset = start
                .checked_next_multiple_of(alignment)
                .filter(|offset| offset - start <= length - size)?;
            Some((start..start + length, offset))
        });
        let Some((hole, offset)) = fitting else {
            self.counts.failures += 1;
            let ArenaStats { capacity, used, largest_free, .. } = self.stats();
            let free = capacity - used;
            let mend =
                if size <= free { "compact the arena or free something" } else { "free something" };
            let message = format!(
                "cannot fit {size} bytes aligned to {alignment}: {free} are free, {largest_free} of them in one piece; {mend}"
            );
            let needed = used.saturating_add(size);
            let shortfall = size.saturating_sub(free);
            let shortage = Shortage {
                shortfall,
                capacity,
                lower_bound: needed,
                best: needed,
                peak: Vec::new(),
            };
            return Err(Error::new(ErrorKind::CannotFit, message).with_shortage(shortage));
        };
        self.take_hole(hole.start);
        self.add_hole(hole.start..offset);
        self.add_hole(offset + size..hole.end);
        Ok(offset)
    }

    /// Gives an allocation back. It is an error if the handle is not live in this arena.
    pub fn free(&mut self, handle: Handle) -> Result<()> {
        let Some(Allocation { offset, size, .. }) = self.live.remove(&handle) else {
            return Err(Error::invalid("the handle is already freed, or belongs to another arena"));
        };
        if size > 0 {
            let before = self.holes.range(..offset).next_back().filter(|(_, end)| **end == offset);
            let start = before.map_or(offset, |(start, _)| *start);
            self.take_hole(start);
            let end = self.take_hole(offset + size).unwrap_or(offset + size);
            self.add_hole(start..end);
            self.counts.used -= size;
        }
        Ok(())
    }

    /// Where an allocation lies now, or `None` if the handle is not live in this arena.
    pub fn range(&self, handle: Handle) -> Option<Range<u64>> {
        self.live
            .get(&handle)
            .map(|allocation| allocation.offset..allocation.offset + allocation.size)
    }

    /// Slides every allocation down as far as its alignment allows. Carry out the moves in the order given.
    pub fn compact(&mut self) -> Vec<Move> {
        let mut order: Vec<_> =
            self.live.iter().filter(|(_, a)| a.size > 0).map(|(&handle, &a)| (handle, a)).collect();
        order.sort_by_rank(|(_, allocation)| allocation.offset);
        self.holes.clear();
        self.holes_by_length.clear();
        let (mut moves, mut end) = (Vec::new(), 0u64);
        for (handle, Allocation { offset: from, size, alignment }) in order {
            let to = end.next_multiple_of(alignment);
            self.add_hole(end..to);
            if to != from {
                self.live.insert(handle, Allocation { offset: to, size, alignment });
                moves.push(Move { handle, from, to, size });
            }
            end = to + size;
        }
        self.add_hole(end..self.counts.capacity);
        moves
    }

    /// The present figures.
    pub fn stats(&self) -> ArenaStats {
        let free = self.counts.capacity - self.counts.used;
        let largest_free = self.holes_by_length.last().map_or(0, |hole| hole.0);
        let fragmentation = (free - largest_free) as f64 / free.max(1) as f64;
        ArenaStats {
            largest_free,
            fragmentation,
            allocations: self.live.len() as u64,
            ..self.counts
        }
    }
}
