//! A call's scratch memory: a piece for each thread, and some that they share.
#![allow(unsafe_code)]

use std::cell::Cell;

use super::manner::Manner;
use super::memory::HostMemory;
use super::pool;
use super::report::Footprint;
use crate::backend::Memory;
use crate::error::{Result, ensure};
use crate::spec::call::Scratch;

const CACHE_LINE: usize = 64;
/// Fresh pages cost more than a small call does, so a thread keeps its last call's memory unless the
/// shared part is larger than this.
const MOST_KEPT: usize = 32 << 20;

thread_local! {
    static KEPT: Cell<Option<(HostMemory, usize)>> = const { Cell::new(None) };
}

/// Sizes in bytes, each a whole number of cache lines. One that would overflow stays huge.
#[derive(Clone, Copy)]
pub(super) struct Needs<const SHARED: usize> {
    threads: usize,
    per_thread: usize,
    shared: [usize; SHARED],
}

impl<const SHARED: usize> Needs<SHARED> {
    /// Sizes are given in 32-bit words.
    pub fn new(threads: usize, per_thread: usize, shared: [usize; SHARED]) -> Self {
        let bytes = |words: usize| words.div_ceil(CACHE_LINE / 4).saturating_mul(CACHE_LINE);
        Self { threads, per_thread: bytes(per_thread), shared: shared.map(bytes) }
    }

    fn shared_bytes(&self) -> usize {
        self.shared.into_iter().fold(0, usize::saturating_add)
    }

    /// With room to align it.
    pub fn bytes(&self) -> usize {
        self.shared_bytes().saturating_add(self.threads * self.per_thread + CACHE_LINE)
    }

    pub fn footprint(&self) -> Footprint {
        Footprint {
            threads: self.threads,
            tile_bytes: self.per_thread,
            scratch_bytes: self.bytes(),
        }
    }

    pub fn check(&self, lent: Option<Scratch>) -> Result<()> {
        let (needed, given) = (self.bytes(), lent.map_or(usize::MAX, |lent| lent.bytes));
        ensure!(
            given >= needed,
            InvalidInput,
            "scratch has {given} bytes, but this call needs {needed}; lend that many, or none"
        );
        Ok(())
    }

    /// Runs `work` over the caller's memory if it lent any, and otherwise over this thread's.
    pub fn provide(
        self,
        manner: Manner,
        lent: Option<Scratch>,
        work: impl FnOnce(&mut Pieces<SHARED>),
    ) -> Result<()> {
        if let Some(Scratch { first, .. }) = lent {
            self.check(lent)?;
            let first = first.map_addr(|address| address.next_multiple_of(CACHE_LINE));
            work(&mut Pieces { first, needs: self, manner });
            return Ok(());
        }
        // A thread that is ending has lost its locals, and simply keeps nothing.
        let kept = KEPT.try_with(Cell::take).ok().flatten();
        let memory = match kept.filter(|&(_, bytes)| bytes >= self.bytes()) {
            Some(kept) => kept,
            None => (HostMemory::zeroed(self.bytes())?, self.bytes()),
        };
        work(&mut Pieces { first: memory.0.address(), needs: self, manner });
        if self.shared_bytes() <= MOST_KEPT {
            _ = KEPT.try_with(|kept| kept.set(Some(memory)));
        }
        Ok(())
    }
}

/// Aligned memory of the size of `needs`, which only this call uses.
pub(super) struct Pieces<const SHARED: usize> {
    first: *mut u8,
    needs: Needs<SHARED>,
    manner: Manner,
}

// SAFETY: a shared reference gives out only addresses.
unsafe impl<const SHARED: usize> Sync for Pieces<SHARED> {}

impl<const SHARED: usize> Pieces<SHARED> {
    /// Where each shared piece starts.
    pub fn shared(&self) -> [*mut f32; SHARED] {
        let mut next = self.first.wrapping_add(self.needs.threads * self.needs.per_thread);
        self.needs.shared.map(|bytes| {
            let piece = next.cast();
            next = next.wrapping_add(bytes);
            piece
        })
    }

    /// Runs `work` on up to `threads` threads, each with its own piece.
    pub fn spread(&mut self, threads: usize, work: &(dyn Fn(&mut [f32]) + Sync)) {
        let this = &*self;
        pool::run(this.manner, threads.min(this.needs.threads), &|seat| {
            let bytes = this.needs.per_thread;
            // SAFETY: each seat is given out once, so no other thread has this piece.
            work(unsafe {
                std::slice::from_raw_parts_mut(this.first.add(seat * bytes).cast(), bytes / 4)
            });
        });
    }
}
