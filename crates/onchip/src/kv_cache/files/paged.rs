//! Saving a paged cache's sequences, and restoring them.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use super::read::Reader;
use super::{Index, Record, Rows, SaveOptions, SaveReport, SavedKv, TokenShape, write};
use crate::error::{Result, ensure};
use crate::kv_cache::ledger::Sequence;
use crate::kv_cache::options::Row;
use crate::{Device, KvCache, SequenceId};

/// A codec gains little from more, and a reader has to hold a few.
const CHUNK_BYTES: usize = 256 << 10;

impl KvCache {
    /// Writes sequences to a file, once the device's queued work is done. What they share is written once.
    ///
    /// The file appears whole or not at all. It replaces an earlier cache or an empty file, but nothing else.
    /// Every reserved token must have been written in every layer.
    ///
    /// ```
    /// use onchip::{Device, KvCache, KvCacheOptions, KvFormat, SaveOptions, SavedKv, View};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path().join("prompt.kv");
    /// let (device, x) = (Device::cpu()?, View::new(&[0.5_f32; 24], &[1, 3, 1, 8])?);
    /// let mut cache = KvCache::new(&device, &KvCacheOptions::new(KvFormat::F16, 1, 8), 4)?;
    /// let prompt = cache.add_sequence();
    /// cache.append(&device, &[prompt], &[(x, x)], None)?;
    /// cache.save(&device, &[prompt], &path, &SaveOptions::new())?;
    ///
    /// let restored = cache.restore(&device, &SavedKv::open(&path)?)?;
    /// assert_eq!(cache.length(restored[0])?, 3);
    /// # Ok::<(), onchip::Error>(())
    /// ```
    pub fn save(
        &self,
        device: &Device,
        sequences: &[SequenceId],
        path: impl AsRef<Path>,
        options: &SaveOptions<'_>,
    ) -> Result<SaveReport> {
        self.check_device(device)?;
        let sequences: Vec<_> =
            sequences.iter().map(|&id| self.ledger.get(id)).collect::<Result<_>>()?;
        let shape = TokenShape::of(&self.options);
        let index = Index {
            shape,
            chunk_tokens: 1 << (CHUNK_BYTES / shape.bytes()).max(1).ilog2(),
            records: records(&sequences, self.page_size()),
            metadata: options.metadata.into(),
        };
        device.synchronize()?;
        let mut page = Vec::new();
        write(path.as_ref(), &index, options.codec, |place, layer, tokens, rows| {
            for run in self.runs(&sequences[place].pages, layer, tokens) {
                let buffer = [&self.keys, &self.values][run.part / 2].buffers()[run.part % 2];
                page.resize(run.page_bytes, 0);
                buffer.expect("a run has a tensor").read_bytes(run.offset, &mut page)?;
                let to = rows.part_mut(run.part, &run.rows).chunks_mut(run.row_bytes);
                to.zip(run.starts())
                    .for_each(|(to, at)| to.copy_from_slice(&page[at..][..to.len()]));
            }
            Ok(())
        })
    }

    /// Adds a file's sequences, which share pages again, and gives them in the order in which they were saved.
    ///
    /// The cache may be on any device and have any page size. After an error it is as it was.
    pub fn restore(&mut self, device: &Device, saved: &SavedKv) -> Result<Vec<SequenceId>> {
        self.check_device(device)?;
        let (reader, needed) = (saved.reader(&self.options)?, saved.pages(self.page_size()));
        ensure!(
            needed <= self.free_pages(),
            OutOfMemory,
            "the KV cache is out of pages: the file needs {needed}, and {} of {} are free; free a sequence, or make a cache with more pages",
            self.free_pages(),
            self.pages()
        );
        let mut added = Vec::new();
        if let Err(error) = self.add_records(device, saved, reader, &mut added) {
            added.into_iter().rev().try_for_each(|id| self.ledger.remove(id))?;
            return Err(error);
        }
        let mut placed = added.clone();
        saved.records().zip(added).for_each(|(record, id)| placed[record.place] = id);
        Ok(placed)
    }

    fn add_records(
        &mut self,
        device: &Device,
        saved: &SavedKv,
        mut reader: Reader<'_>,
        added: &mut Vec<SequenceId>,
    ) -> Result<()> {
        for (number, Record { parent, shared, length, .. }) in saved.records().enumerate() {
            let id = if shared > 0 { self.fork(added[parent])? } else { self.add_sequence() };
            added.push(id);
            self.ledger.truncate(id, shared)?;
            let (batch, counts) = ([id], [length - shared]);
            for copy in self.ledger.grow(&self.ledger.plan(&batch, &counts)?)? {
                self.keys.copy_page(device, copy)?;
                self.values.copy_page(device, copy)?;
            }
            // A buffer is written on its own queue, which need not be this device's.
            device.synchronize()?;
            let pages = self.ledger.get(id)?.pages.clone();
            reader.record(number, |layer, tokens, rows| self.fill(&pages, layer, tokens, rows))?;
        }
        reader.finish()
    }

    fn fill(
        &mut self,
        pages: &[i32],
        layer: usize,
        tokens: Range<usize>,
        rows: &Rows,
    ) -> Result<()> {
        let (page_size, mut page) = (self.page_size(), Vec::new());
        for run in self.runs(pages, layer, tokens) {
            let side = if run.part < 2 { &mut self.keys } else { &mut self.values };
            let buffer = side.buffers_mut()[run.part % 2].take().expect("a run has a tensor");
            page.clear();
            page.resize(run.page_bytes, 0);
            if run.slots.len() < page_size {
                buffer.read_bytes(run.offset, &mut page)?;
            }
            let from = rows.part(run.part, &run.rows).chunks(run.row_bytes);
            from.zip(run.starts())
                .for_each(|(from, at)| page[at..][..from.len()].copy_from_slice(from));
            buffer.write_bytes(run.offset, &page)?;
        }
        Ok(())
    }

    /// Cuts some tokens of a sequence at the ends of its pages.
    fn runs(&self, pages: &[i32], layer: usize, tokens: Range<usize>) -> Vec<Run> {
        let (size, shape, mut runs) = (self.page_size(), TokenShape::of(&self.options), Vec::new());
        for (number, &page) in
            pages[..tokens.end.div_ceil(size)].iter().enumerate().skip(tokens.start / size)
        {
            let first = number * size;
            let (start, end) = (tokens.start.max(first), tokens.end.min(first + size));
            let parts = shape.parts().into_iter().enumerate().filter(|(_, row)| row.elements > 0);
            runs.extend(parts.map(|(part, Row { dtype, elements, stride })| {
                let page_bytes = shape.kv_heads * size * stride * dtype.size();
                Run {
                    part,
                    offset: (layer * self.pages() + page as usize) * page_bytes,
                    page_bytes,
                    kv_heads: shape.kv_heads,
                    row_bytes: elements * dtype.size(),
                    stride: stride * dtype.size(),
                    slots: start - first..end - first,
                    rows: start - tokens.start..end - tokens.start,
                }
            }));
        }
        runs
    }
}

/// Tokens in one page of one tensor. Sizes are in bytes.
struct Run {
    /// As [`Rows`] counts them.
    part: usize,
    /// Of the page in its tensor.
    offset: usize,
    page_bytes: usize,
    kv_heads: usize,
    row_bytes: usize,
    stride: usize,
    slots: Range<usize>,
    /// The same tokens in their chunk.
    rows: Range<usize>,
}

impl Run {
    /// Where each head of each token starts in the page, which is ordered by head.
    fn starts(&self) -> impl Iterator<Item = usize> {
        let (heads, stride, head_bytes) =
            (self.kv_heads, self.stride, self.page_bytes / self.kv_heads);
        let of_slot = move |slot| (0..heads).map(move |head| head * head_bytes + slot * stride);
        self.slots.clone().flat_map(of_slot)
    }
}

/// The longest come first, so that no sequence has more of a page than the one that it is written with.
fn records(sequences: &[&Sequence], page_size: usize) -> Vec<Record> {
    let mut order: Vec<_> = (0..sequences.len()).collect();
    order.sort_by_key(|&place| Reverse(sequences[place].length));
    let mut written_with = HashMap::new();
    let record = |(number, place): (usize, usize)| {
        let Sequence { length, pages } = sequences[place];
        // Sequences that share a page share all that come before it.
        let known = pages.partition_point(|page| written_with.contains_key(page));
        let parent = known.checked_sub(1).map_or(0, |last| written_with[&pages[last]]);
        written_with.extend(pages[known..].iter().map(|&page| (page, number)));
        Record { place, parent, shared: (known * page_size).min(*length), length: *length }
    };
    order.into_iter().enumerate().map(record).collect()
}
