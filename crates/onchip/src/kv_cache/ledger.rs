//! Which sequence holds which pages. It touches no device.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use super::options::MAX_COUNT;
use crate::error::{Error, Result, ensure, error};

/// Names a sequence of one [`KvCache`](crate::KvCache). No two sequences in a process ever get the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SequenceId(u64);

impl fmt::Display for SequenceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sequence #{}", self.0)
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Sequence {
    pub length: usize,
    /// Exactly as many as the length needs.
    pub pages: Vec<i32>,
}

#[derive(Debug)]
pub(super) struct Ledger {
    page_size: usize,
    max_length: usize,
    pub pool: Pool,
    sequences: HashMap<SequenceId, Sequence>,
}

/// Growth that has been found to fit.
pub(super) struct Growth<'a> {
    pub batch: &'a [SequenceId],
    pub counts: &'a [usize],
    _checked: (),
}

impl Ledger {
    pub fn new(pages: usize, page_size: usize, max_length: usize) -> Self {
        let pool = Pool { pages, holders: Vec::new(), released: Vec::new() };
        Self { page_size, max_length, pool, sequences: HashMap::new() }
    }

    pub fn get(&self, id: SequenceId) -> Result<&Sequence> {
        self.sequences.get(&id).ok_or_else(|| unknown(id))
    }

    pub fn add(&mut self, sequence: Sequence) -> SequenceId {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = SequenceId(NEXT.fetch_add(1, Ordering::Relaxed));
        for &page in &sequence.pages {
            self.pool.holders[page as usize] += 1;
        }
        self.sequences.insert(id, sequence);
        id
    }

    pub fn truncate(&mut self, id: SequenceId, length: usize) -> Result<()> {
        let sequence = self.sequences.get_mut(&id).ok_or_else(|| unknown(id))?;
        ensure!(
            length <= sequence.length,
            InvalidInput,
            "cannot truncate {id} to {length} tokens; it has only {}",
            sequence.length
        );
        sequence.length = length;
        // Last first, so that they are taken again in their present order.
        for page in sequence.pages.drain(length.div_ceil(self.page_size)..).rev() {
            self.pool.release(page);
        }
        Ok(())
    }

    pub fn remove(&mut self, id: SequenceId) -> Result<()> {
        self.truncate(id, 0)?;
        self.sequences.remove(&id);
        Ok(())
    }

    /// Finds whether every sequence of `batch` can have its count of new tokens.
    pub fn plan<'a>(&self, batch: &'a [SequenceId], counts: &'a [usize]) -> Result<Growth<'a>> {
        ensure!(
            batch.len() == counts.len(),
            InvalidInput,
            "there are {} sequences but {} counts of new tokens; give one for each",
            batch.len(),
            counts.len()
        );
        let mut seen = HashSet::with_capacity(batch.len());
        let mut leavers = HashMap::new();
        let (mut needed, mut tokens) = (0, 0);
        for (&id, &count) in batch.iter().zip(counts) {
            let sequence = self.get(id)?;
            ensure!(
                seen.insert(id),
                InvalidInput,
                "{id} is in the batch twice; name it once, or fork it"
            );
            ensure!(
                count <= self.max_length - sequence.length,
                InvalidInput,
                "{id} has {} tokens, and {count} more would pass the max_length of {}; truncate it, or make a cache with a larger max_length",
                sequence.length,
                self.max_length
            );
            tokens += count;
            ensure!(
                tokens <= MAX_COUNT,
                InvalidInput,
                "the most new tokens in one step is {MAX_COUNT}; split the step"
            );
            needed += (sequence.length + count).div_ceil(self.page_size) - sequence.pages.len();
            if let Some(page) = sequence.page_to_continue(count, self.page_size) {
                // The last holder to remain keeps the page, even if it writes in this same step.
                let left = leavers.entry(page).or_insert(0);
                *left += 1;
                needed += usize::from(*left < self.pool.holders[page as usize]);
            }
        }
        ensure!(
            needed <= self.pool.free(),
            OutOfMemory,
            "the KV cache is out of pages: the new tokens need {needed}, and {} of {} are free; free or truncate a sequence, or make a cache with more pages",
            self.pool.free(),
            self.pool.pages
        );
        Ok(Growth { batch, counts, _checked: () })
    }

    /// Carries out the latest plan, and gives the pages to copy, from and to, before any token is written.
    pub fn grow(&mut self, growth: &Growth<'_>) -> Result<Vec<[usize; 2]>> {
        let mut copies = Vec::new();
        for (&id, &count) in growth.batch.iter().zip(growth.counts) {
            let sequence = self.sequences.get_mut(&id).ok_or_else(|| unknown(id))?;
            if let Some(shared) = sequence.page_to_continue(count, self.page_size)
                && self.pool.holders[shared as usize] > 1
            {
                let own = self.pool.take();
                self.pool.release(shared);
                sequence.pages[sequence.length / self.page_size] = own;
                copies.push([shared as usize, own as usize]);
            }
            sequence.length += count;
            sequence
                .pages
                .resize_with(sequence.length.div_ceil(self.page_size), || self.pool.take());
        }
        Ok(copies)
    }
}

impl Sequence {
    /// The partly filled page that `count` new tokens would start in.
    fn page_to_continue(&self, count: usize, page_size: usize) -> Option<i32> {
        self.pages.get(self.length / page_size).copied().filter(|_| count > 0)
    }
}

/// Reference-counted page numbers.
#[derive(Debug)]
pub(super) struct Pool {
    pub pages: usize,
    /// How many sequences hold each page that has ever been taken.
    holders: Vec<usize>,
    released: Vec<i32>,
}

impl Pool {
    pub fn free(&self) -> usize {
        self.pages - self.holders.len() + self.released.len()
    }

    fn take(&mut self) -> i32 {
        let page = self.released.pop().unwrap_or_else(|| {
            self.holders.push(0);
            self.holders.len() as i32 - 1
        });
        self.holders[page as usize] = 1;
        page
    }

    fn release(&mut self, page: i32) {
        self.holders[page as usize] -= 1;
        if self.holders[page as usize] == 0 {
            self.released.push(page);
        }
    }
}

fn unknown(id: SequenceId) -> Error {
    error!(InvalidInput, "{id} is not in this cache; it was freed, or belongs to another")
}
