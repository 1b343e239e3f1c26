//! The cache's public face: sequences, steps and views.

use std::collections::btree_map::{BTreeMap, Entry};
use std::fmt;

use super::ledger::{Growth, Ledger, Sequence, SequenceId};
use super::options::{KvCacheOptions, MAX_COUNT, check_count};
use super::pages::Pages;
use super::tables::Tables;
use crate::error::{Result, ensure, error};
use crate::{Attention, Device, KvAppend, KvFormat, KvView, Location, Rope, View};

/// The keys and values of many sequences, in pages that it owns and that forks share.
///
/// A *step* starts with [`reserve`](Self::reserve), which picks a batch, makes room for its new tokens and
/// uploads the page table. Each layer then calls [`write`](Self::write) and [`attention`](Self::attention).
/// Those two only launch kernels, on memory that is the same for every batch of one size, so a CUDA graph
/// can capture them once and be replayed after each later `reserve` of that size and count.
///
/// A call that is refused changes nothing. The device that a call takes is the queue for its work; a caller
/// who uses several streams orders them.
///
/// ```
/// use onchip::{Device, KvCache, KvCacheOptions, KvFormat};
///
/// let device = Device::cpu()?;
/// let mut cache = KvCache::new(&device, &KvCacheOptions::new(KvFormat::Int8, 2, 64), 100)?;
/// let prompt = cache.add_sequence();
/// cache.reserve(&device, &[prompt], 40)?;
/// let answer = cache.fork(prompt)?;
/// assert_eq!((cache.length(answer)?, cache.used_pages()), (40, 3));
/// # Ok::<(), onchip::Error>(())
/// ```
pub struct KvCache {
    pub(super) options: KvCacheOptions,
    location: Location,
    page_bytes: usize,
    pub(super) ledger: Ledger,
    pub(super) keys: Pages,
    pub(super) values: Pages,
    /// By their rows, a power of two. None is ever freed, since a captured graph may read it.
    tables: BTreeMap<usize, Tables>,
    step: Option<Step>,
}

/// The batch whose tables are on the device.
struct Step {
    batch: Vec<SequenceId>,
    tokens: usize,
    /// Whether every sequence has as many new tokens.
    even: bool,
}

impl KvCache {
    /// Allocates `pages` pages on the device.
    pub fn new(device: &Device, options: &KvCacheOptions, pages: usize) -> Result<Self> {
        let page_bytes = options.page_bytes()?;
        check_count("pages", pages, MAX_COUNT)?;
        Ok(Self {
            options: *options,
            location: device.location(),
            page_bytes,
            ledger: Ledger::new(pages, options.page_size, options.longest()),
            keys: Pages::new(device, options, pages, options.sizes[0])?,
            values: Pages::new(device, options, pages, options.sizes[1])?,
            tables: BTreeMap::new(),
            step: None,
        })
    }

    /// Starts an empty sequence, which holds no page yet.
    pub fn add_sequence(&mut self) -> SequenceId {
        self.ledger.add(Sequence::default())
    }

    /// Starts a sequence with the tokens of another, and takes no page for it. Whichever of them first
    /// continues a page that both hold gets a copy of that page then.
    ///
    /// Like [`truncate`](Self::truncate) and [`free`](Self::free), it ends the step if the sequence is in it.
    pub fn fork(&mut self, sequence: SequenceId) -> Result<SequenceId> {
        let fork = self.ledger.add(self.ledger.get(sequence)?.clone());
        self.end_step_of(sequence);
        Ok(fork)
    }

    /// Keeps a sequence's first `length` tokens.
    pub fn truncate(&mut self, sequence: SequenceId, length: usize) -> Result<()> {
        self.ledger.truncate(sequence, length)?;
        self.end_step_of(sequence);
        Ok(())
    }

    /// Forgets a sequence, and frees the pages that no other holds.
    pub fn free(&mut self, sequence: SequenceId) -> Result<()> {
        self.ledger.remove(sequence)?;
        self.end_step_of(sequence);
        Ok(())
    }

    /// Starts a step that adds `tokens` to each sequence of `batch`; with 0, one that only reads them.
    ///
    /// The lengths grow at once, and the new slots hold stale data until each layer is written. Too few free
    /// pages is [`OutOfMemory`](crate::ErrorKind::OutOfMemory), and passing `max_length` is
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput). Do not capture this call in a graph.
    pub fn reserve(&mut self, device: &Device, batch: &[SequenceId], tokens: usize) -> Result<()> {
        self.reserve_ragged(device, batch, &vec![tokens; batch.len()])
    }

    /// As [`reserve`](Self::reserve), with a count for each sequence. The step's tokens are then laid end to
    /// end, with no batch axis.
    pub fn reserve_ragged(
        &mut self,
        device: &Device,
        batch: &[SequenceId],
        counts: &[usize],
    ) -> Result<()> {
        self.check_device(device)?;
        let growth = self.ledger.plan(batch, counts)?;
        self.start_step(device, &growth)
    }

    /// Stores one layer's keys and values for the step's new tokens, turning the keys if `rope` is given.
    ///
    /// They are floats `[batch, tokens, kv_heads, size]`, or `[all tokens, kv_heads, size]`.
    pub fn write(
        &mut self,
        device: &Device,
        layer: usize,
        k: View<'_>,
        v: View<'_>,
        rope: Option<&Rope>,
    ) -> Result<()> {
        self.check_device(device)?;
        self.options.check_layer(layer)?;
        let (step, tables) = current(&self.step, &self.tables)?;
        let batch = step.batch.len();
        let append = new_tokens(k, v, rope, tables.page_table(batch)?, tables.lengths(batch)?);
        let append = if step.is_packed("k", k.shape())? {
            append.packed(tables.offsets(batch)?)
        } else {
            ensure!(
                step.even && (batch == 0 || k.shape()[1] == step.tokens / batch),
                InvalidInput,
                "k has shape {:?}, but the step reserved {} tokens in all{}",
                k.shape(),
                step.tokens,
                if step.even {
                    "; give as many as were reserved"
                } else {
                    ", unevenly; lay them end to end as [tokens, heads, head size]"
                }
            );
            append
        };
        append
            .run_into(device, self.keys.layer_mut(layer)?, self.values.layer_mut(layer)?)
            .map(drop)
    }

    /// Attention of `q` over one layer of the step's sequences. Add [`causal`](Attention::causal),
    /// [`rope`](Attention::rope) and other options, then run it.
    ///
    /// `q` is `[batch, queries, heads, head_dim]`, the last tokens of each sequence, or the step's new tokens
    /// end to end as `[all tokens, heads, head_dim]`.
    pub fn attention<'a>(&'a self, layer: usize, q: View<'a>) -> Result<Attention<'a>> {
        let attention = Attention::over_cache(q, self.keys(layer)?, self.values(layer)?)
            .page_table(self.page_table()?)
            .kv_lengths(self.kv_lengths()?);
        let packed = current(&self.step, &self.tables)?.0.is_packed("q", q.shape())?;
        Ok(if packed { attention.packed_queries(self.cu_seqlens()?) } else { attention })
    }

    /// [`reserve`](Self::reserve) and [`write`](Self::write) in one call, given each layer's `(k, v)` as
    /// `[batch, tokens, kv_heads, size]`. A fault in any of them changes nothing.
    pub fn append(
        &mut self,
        device: &Device,
        batch: &[SequenceId],
        layers: &[(View<'_>, View<'_>)],
        rope: Option<&Rope>,
    ) -> Result<()> {
        self.check_device(device)?;
        ensure!(
            layers.len() == self.layers(),
            InvalidInput,
            "the cache has {} layers, but keys and values came for {}; give every layer's, or use reserve and write",
            self.layers(),
            layers.len()
        );
        let tokens = layers[0].0.shape().get(1).copied().unwrap_or(0);
        for (k, _) in layers {
            ensure!(
                matches!(k.shape(), &[sequences, count, _, _] if [sequences, count] == [batch.len(), tokens]),
                InvalidInput,
                "k has shape {:?}, but it must be [{}, tokens, heads, head size], with as many tokens in every layer",
                k.shape(),
                batch.len()
            );
        }
        let counts = vec![tokens; batch.len()];
        let growth = self.ledger.plan(batch, &counts)?;

        // The real tables do not exist until the cache has changed, so the tensors are checked against these.
        let length = [tokens as i32];
        let lengths = View::new(&length, &[1])?.as_strided(0, &[batch.len()], &[0])?;
        let table =
            View::new(&[0_i32], &[1])?.as_strided(0, &[batch.len(), self.width()], &[0, 0])?;
        for &(k, v) in layers {
            new_tokens(k, v, rope, table, lengths).prepare(
                device,
                &self.keys(0)?,
                &self.values(0)?,
            )?;
        }
        self.start_step(device, &growth)?;
        layers
            .iter()
            .enumerate()
            .try_for_each(|(layer, &(k, v))| self.write(device, layer, k, v, rope))
    }

    /// How many tokens a sequence has, reserved ones included.
    pub fn length(&self, sequence: SequenceId) -> Result<usize> {
        Ok(self.ledger.get(sequence)?.length)
    }

    /// The pages that hold a sequence's tokens, in order.
    pub fn page_numbers(&self, sequence: SequenceId) -> Result<&[i32]> {
        Ok(&self.ledger.get(sequence)?.pages)
    }

    /// One layer's keys: `[pages, page_size, kv_heads, ...]`, with each page's memory ordered by head.
    pub fn keys(&self, layer: usize) -> Result<KvView<'_>> {
        self.options.check_layer(layer)?;
        self.keys.layer(layer)
    }

    /// One layer's values, laid out as its [`keys`](Self::keys) are.
    pub fn values(&self, layer: usize) -> Result<KvView<'_>> {
        self.options.check_layer(layer)?;
        self.values.layer(layer)
    }

    /// The step's page table on the device: i32 `[batch, pages a sequence]`.
    pub fn page_table(&self) -> Result<View<'_>> {
        current(&self.step, &self.tables)
            .and_then(|(step, tables)| tables.page_table(step.batch.len()))
    }

    /// The step's lengths on the device, its new tokens included: i32 `[batch]`.
    pub fn kv_lengths(&self) -> Result<View<'_>> {
        current(&self.step, &self.tables)
            .and_then(|(step, tables)| tables.lengths(step.batch.len()))
    }

    /// The running total of the step's new tokens on the device: i32 `[batch + 1]`.
    pub fn cu_seqlens(&self) -> Result<View<'_>> {
        current(&self.step, &self.tables)
            .and_then(|(step, tables)| tables.offsets(step.batch.len()))
    }

    /// How the tokens are stored.
    pub fn format(&self) -> KvFormat {
        self.options.format
    }

    /// How many layers it holds.
    pub fn layers(&self) -> usize {
        self.options.layers
    }

    /// The tokens in a page.
    pub fn page_size(&self) -> usize {
        self.options.page_size
    }

    /// The most tokens that one sequence can have.
    pub fn max_length(&self) -> usize {
        self.options.longest().min(self.pages().saturating_mul(self.page_size()))
    }

    /// How many pages it has in all.
    pub fn pages(&self) -> usize {
        self.ledger.pool.pages
    }

    /// The pages that no sequence holds.
    pub fn free_pages(&self) -> usize {
        self.ledger.pool.free()
    }

    /// The pages that some sequence holds. A shared page counts once.
    pub fn used_pages(&self) -> usize {
        self.pages() - self.free_pages()
    }

    /// The device memory that it holds: every page, and the tables of the batch sizes seen so far.
    pub fn bytes(&self) -> usize {
        self.pages() * self.page_bytes + self.tables.values().map(Tables::bytes).sum::<usize>()
    }

    fn start_step(&mut self, device: &Device, growth: &Growth<'_>) -> Result<()> {
        ensure!(
            !device.backend().is_recording()?,
            Unsupported,
            "a CUDA graph cannot capture making room in a cache; reserve before each replay, and capture only write and attention"
        );
        let Growth { batch, counts, .. } = *growth;
        let (rows, width) = (batch.len().next_power_of_two(), self.width());
        let tables = match self.tables.entry(rows) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Tables::new(device, rows, width)?),
        };
        // From here on, only a failing driver can stop the step.
        self.step = None;
        for copy in self.ledger.grow(growth)? {
            self.keys.copy_page(device, copy)?;
            self.values.copy_page(device, copy)?;
        }
        let sequences: Result<Vec<_>> = batch.iter().map(|&id| self.ledger.get(id)).collect();
        tables.upload(device, &sequences?, counts)?;
        let even = counts.iter().all(|&count| count == counts[0]);
        self.step = Some(Step { batch: batch.to_vec(), tokens: counts.iter().sum(), even });
        Ok(())
    }

    /// The step's tables would now lead to pages that are shared or free.
    fn end_step_of(&mut self, sequence: SequenceId) {
        self.step.take_if(|step| step.batch.contains(&sequence));
    }

    fn width(&self) -> usize {
        self.max_length().div_ceil(self.page_size())
    }

    pub(super) fn check_device(&self, device: &Device) -> Result<()> {
        check_location(self.location, device)
    }
}

pub(super) fn check_location(location: Location, device: &Device) -> Result<()> {
    ensure!(
        device.location() == location,
        InvalidInput,
        "the cache is on {location}, but the call runs on {}; use the cache's device",
        device.location()
    );
    Ok(())
}

impl Step {
    /// Whether a tensor of this shape has the step's tokens end to end, rather than a batch axis.
    fn is_packed(&self, name: &str, shape: &[usize]) -> Result<bool> {
        let (batch, tokens) = (self.batch.len(), self.tokens);
        match *shape {
            [first, _, _] if first == tokens => Ok(true),
            [first, _, _, _] if first == batch => Ok(false),
            _ => Err(error!(
                InvalidInput,
                "{name} has shape {shape:?}, but the step has {batch} sequences with {tokens} new tokens in all; give [{batch}, tokens, heads, head size] or [{tokens}, heads, head size]"
            )),
        }
    }
}

fn current<'a>(
    step: &'a Option<Step>,
    tables: &'a BTreeMap<usize, Tables>,
) -> Result<(&'a Step, &'a Tables)> {
    let step = step.as_ref().ok_or_else(|| {
        error!(
            InvalidInput,
            "the cache has no step: none was started, or one of its sequences was forked, truncated or freed; call reserve first, with 0 tokens to only read"
        )
    })?;
    Ok((step, &tables[&step.batch.len().next_power_of_two()]))
}

fn new_tokens<'a>(
    k: View<'a>,
    v: View<'a>,
    rope: Option<&'a Rope>,
    page_table: View<'a>,
    lengths: View<'a>,
) -> KvAppend<'a> {
    let append = KvAppend::new(k, v).page_table(page_table).kv_lengths(lengths);
    match rope {
        Some(rope) => append.rope(rope),
        None => append,
    }
}

impl fmt::Debug for KvCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (format, used, pages) = (self.format(), self.used_pages(), self.pages());
        write!(f, "KvCache({format} on {}, {used} of {pages} pages used)", self.location)
    }
}
