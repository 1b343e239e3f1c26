//! The page table, lengths and token offsets of a batch, in device memory that never moves.

use std::ops::Range;

use super::ledger::Sequence;
use crate::error::{Result, error};
use crate::{Buffer, DType, Device, View};

/// Sending this many unchanged entries again costs less than starting another copy.
const BRIDGED_GAP: usize = 2048;

/// Room for batches of up to `rows` sequences: their lengths, their offsets, and then their rows of pages.
#[derive(Debug)]
pub(super) struct Tables {
    rows: usize,
    width: usize,
    buffer: Buffer,
    /// What the buffer holds once `unsent` has been copied.
    mirror: Vec<i32>,
    unsent: Vec<Range<usize>>,
}

impl Tables {
    pub fn new(device: &Device, rows: usize, width: usize) -> Result<Self> {
        let entries = rows.saturating_mul(width + 2).saturating_add(1);
        let buffer = Buffer::zeros(device, DType::I32, &[entries])?;
        let mirror = bytemuck::try_zeroed_vec(entries).map_err(|()| {
            error!(OutOfMemory, "no host memory for a page table of {rows} by {width}; give the cache a smaller max_length")
        })?;
        Ok(Self { rows, width, buffer, mirror, unsent: Vec::new() })
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.mirror[..])
    }

    pub fn lengths(&self, batch: usize) -> Result<View<'_>> {
        self.buffer.view().narrow(0, 0..batch)
    }

    pub fn offsets(&self, batch: usize) -> Result<View<'_>> {
        self.buffer.view().narrow(0, self.rows..self.rows + batch + 1)
    }

    pub fn page_table(&self, batch: usize) -> Result<View<'_>> {
        self.buffer.view().as_strided(
            self.row_start(0),
            &[batch, self.width],
            &[self.width as isize, 1],
        )
    }

    /// Queues copies of what differs from the last batch. Entries past a sequence's pages stay as they were.
    pub fn upload(&mut self, device: &Device, batch: &[&Sequence], counts: &[usize]) -> Result<()> {
        let mut column: Vec<_> = batch.iter().map(|sequence| sequence.length as i32).collect();
        self.set(0, &column);
        let mut total = 0;
        for (end, count) in column.iter_mut().zip(counts) {
            total += count;
            *end = total as i32;
        }
        self.set(self.rows + 1, &column);
        for (row, sequence) in batch.iter().enumerate() {
            self.set(self.row_start(row), &sequence.pages);
        }
        for range in &self.unsent {
            let entries = View::new(&self.mirror[range.clone()], &[range.len()])?;
            device.copy(entries, self.buffer.view_mut().narrow(0, range.clone())?)?;
        }
        self.unsent.clear();
        Ok(())
    }

    fn row_start(&self, row: usize) -> usize {
        2 * self.rows + 1 + row * self.width
    }

    fn set(&mut self, start: usize, entries: &[i32]) {
        let held = &mut self.mirror[start..start + entries.len()];
        // Most rows are unchanged, and comparing slices is far quicker than searching them.
        if held == entries {
            return;
        }
        let same = held.iter().zip(entries).take_while(|(old, new)| old == new).count();
        held[same..].copy_from_slice(&entries[same..]);
        let changed = start + same..start + entries.len();
        match self.unsent.last_mut() {
            Some(last) if (last.end..=last.end + BRIDGED_GAP).contains(&changed.start) => {
                last.end = changed.end
            }
            _ => self.unsent.push(changed),
        }
    }
}
