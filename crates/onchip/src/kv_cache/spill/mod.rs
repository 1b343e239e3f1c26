//! One sequence's cache, of which only the latest tokens stay in memory.

mod attend;
mod slots;
mod store;

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

pub use self::attend::SpilledAttention;
use self::slots::Slots;
use self::store::{Extent, Store};
use super::files::{
    self, Codec, Index, Record, Rows, SaveOptions, SaveReport, SavedKv, TokenShape,
};
use super::options::{KvCacheOptions, MAX_PAGE_SIZE};
use crate::error::{Result, ensure};
use crate::{Device, KvAppend, KvFormat, Location, Rope, View};

/// One chunk is on the device to be attended to. The host holds one in rows, in a plane and packed, and as
/// much again during a save.
const WORKING_CHUNKS: usize = 8;

/// How much of a [`SpillingKvCache`] stays in memory, and where the rest goes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct SpillOptions {
    budget: usize,
    codec: Codec,
    folder: Option<PathBuf>,
}

impl SpillOptions {
    /// Holds the keys and values in memory, with the buffers that they pass through, to so many bytes.
    pub fn new(budget: usize) -> Self {
        Self { budget, codec: Codec::default(), folder: None }
    }

    /// The budget, in bytes.
    pub fn budget(&self) -> usize {
        self.budget
    }

    /// How chunks are packed. The default is LZ4.
    pub fn codec(self, codec: Codec) -> Self {
        Self { codec, ..self }
    }

    /// Where the file goes. The default is the system's temporary folder, which on some systems is memory.
    pub fn folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { folder: Some(folder.into()), ..self }
    }
}

/// The keys and values of one sequence that may be larger than memory. Every query still sees every key.
///
/// The latest tokens stay on the device. Earlier ones go to a file in packed chunks, and attention reads them
/// back one at a time and [merges](crate::Merge) the results in f32. The file has no name, so it goes with
/// the cache or its process. Calls wait for the device, and cannot be recorded.
///
/// ```
/// use onchip::{Device, KvCacheOptions, KvFormat, SpillOptions, SpillingKvCache, View};
///
/// let (device, options) = (Device::cpu()?, KvCacheOptions::new(KvFormat::F16, 1, 64));
/// let mut cache = SpillingKvCache::new(&device, &options, &SpillOptions::new(64 << 10))?;
/// let x = View::new(&[0.5_f32; 64_000], &[1, 1000, 1, 64])?;
/// cache.append(&device, 0, x, x, None)?;
/// let out = cache.attention(0, x.narrow(1, 999..1000)?).run(&device)?.out;
/// assert!(cache.spilled_tokens() > 800 && (out.to_f32()?[0] - 0.5).abs() < 1e-6);
/// # Ok::<(), onchip::Error>(())
/// ```
pub struct SpillingKvCache {
    options: KvCacheOptions,
    location: Location,
    /// The tokens in a chunk, and in each ring: a multiple of those.
    chunk: usize,
    ring: usize,
    layers: Vec<Layer>,
    /// The chunk that is being attended to.
    piece: Slots,
    store: Store,
    rows: Rows,
}

struct Layer {
    length: usize,
    /// The first tokens.
    chunks: Vec<Extent>,
    /// The rest, each at its position modulo the size.
    ring: Slots,
}

impl SpillingKvCache {
    /// A chunk is one or more of the options' pages. A budget that is too small is refused, with the least
    /// that would do.
    pub fn new(device: &Device, options: &KvCacheOptions, spill: &SpillOptions) -> Result<Self> {
        options.check()?;
        let (shape, budget) = (TokenShape::of(options), spill.budget);
        let least = |chunk: usize| {
            shape.bytes().saturating_mul(chunk).saturating_mul(shape.layers + WORKING_CHUNKS)
        };
        ensure!(
            least(options.page_size) <= budget,
            InvalidInput,
            "a memory budget of {budget} bytes is too small for this cache; the least that would do is {}",
            least(options.page_size)
        );
        let mut chunk = options.page_size;
        while chunk < MAX_PAGE_SIZE && least(2 * chunk) <= budget {
            chunk *= 2;
        }
        let each = (budget / (chunk * shape.bytes()) - WORKING_CHUNKS) / shape.layers;
        let ring = chunk * each.min(options.longest().div_ceil(chunk));
        let store = Store::new(spill.folder.as_deref(), spill.codec)?;
        let layer =
            |_| Ok(Layer { length: 0, chunks: Vec::new(), ring: Slots::new(device, shape, ring)? });
        Ok(Self {
            options: *options,
            location: device.location(),
            chunk,
            ring,
            layers: (0..shape.layers).map(layer).collect::<Result<_>>()?,
            piece: Slots::new(device, shape, chunk)?,
            store,
            rows: Rows::new(shape),
        })
    }

    /// Adds floats `[1, tokens, kv_heads, size]` to one layer, turning the keys if `rope` is given. After an
    /// error, such as a full disk, the layer has the tokens that it had.
    pub fn append(
        &mut self,
        device: &Device,
        layer: usize,
        k: View<'_>,
        v: View<'_>,
        rope: Option<&Rope>,
    ) -> Result<()> {
        self.check(device, layer)?;
        let (start, most) = (self.layers[layer].length, self.options.longest());
        ensure!(
            matches!((k.shape(), v.shape()), ([1, keys, _, _], [1, values, _, _]) if keys == values),
            InvalidInput,
            "k has shape {:?} and v has {:?}, but both must be [1, tokens, heads, head size], with as many tokens",
            k.shape(),
            v.shape()
        );
        let count = k.shape()[1];
        ensure!(
            count <= most - start,
            InvalidInput,
            "the layer has {start} tokens, and {count} more would pass the max_length of {most}; truncate it, or make a cache with a larger max_length"
        );
        let (chunk, pages) = (self.chunk, self.ring / self.chunk);
        // Through a table, a key is turned by its place in the sequence and not by its slot.
        let table: Vec<_> =
            (0..(start + count).div_ceil(chunk)).map(|x| (x % pages) as i32).collect();
        let outcome = self.extend(device, layer, count, |ring, _, new| {
            let length = [(start + new.end) as i32];
            let append = KvAppend::new(k.narrow(1, new.clone())?, v.narrow(1, new)?)
                .page_table(View::new(&table, &[1, table.len()])?)
                .kv_lengths(View::new(&length, &[1])?);
            let [keys, values] = ring.pages(chunk)?;
            rope.into_iter().fold(append, KvAppend::rope).run_into(device, keys, values).map(drop)
        });
        if outcome.is_err() {
            self.truncate_layer(device, layer, start)?;
            self.free_disk();
        }
        outcome
    }

    /// Causal attention over one layer for its last tokens, `q [1, queries, heads, head_dim]`.
    pub fn attention<'a>(&'a mut self, layer: usize, q: View<'a>) -> SpilledAttention<'a> {
        SpilledAttention::new(self, layer, q)
    }

    /// Keeps at most the first `length` tokens of every layer.
    pub fn truncate(&mut self, device: &Device, length: usize) -> Result<()> {
        self.check(device, 0)?;
        (0..self.layers.len()).try_for_each(|layer| self.truncate_layer(device, layer, length))?;
        self.free_disk();
        Ok(())
    }

    /// As [`KvCache::save`](crate::KvCache::save), with the tokens that every layer has.
    pub fn save(
        &mut self,
        device: &Device,
        path: impl AsRef<Path>,
        options: &SaveOptions<'_>,
    ) -> Result<SaveReport> {
        self.check(device, 0)?;
        let index = Index {
            shape: TokenShape::of(&self.options),
            chunk_tokens: self.chunk,
            records: vec![Record { place: 0, parent: 0, shared: 0, length: self.length() }],
            metadata: options.metadata.into(),
        };
        device.synchronize()?;
        files::write(path.as_ref(), &index, options.codec, |_, layer, tokens, rows| {
            let Layer { chunks, ring, .. } = &self.layers[layer];
            match chunks.get(tokens.start / self.chunk) {
                Some(extent) => {
                    self.store.read(extent, self.chunk, rows).map(|()| rows.resize(tokens.len()))
                }
                None => ring.read(tokens.start % self.ring, tokens.len(), rows),
            }
        })
    }

    /// Replaces its tokens with those of a file of one sequence. Beside the budget, this holds three of the
    /// file's chunks. If a chunk is damaged or a disk fails, the cache is left empty.
    pub fn restore(&mut self, device: &Device, saved: &SavedKv) -> Result<()> {
        let (mut reader, sequences) = (saved.reader(&self.options)?, saved.records().count());
        ensure!(
            sequences == 1,
            InvalidInput,
            "the file has {sequences} sequences, but this cache holds one; restore it into a KvCache"
        );
        self.truncate(device, 0)?;
        device.synchronize()?;
        let outcome = reader.record(0, |layer, tokens, rows| {
            self.extend(device, layer, tokens.len(), |ring, slot, new| ring.write(slot, rows, &new))
        });
        outcome
            .and_then(|()| reader.finish())
            .or_else(|error| self.truncate(device, 0).and(Err(error)))
    }

    /// The tokens that every layer has.
    pub fn length(&self) -> usize {
        self.layers.iter().map(|layer| layer.length).min().unwrap_or(0)
    }

    /// How the tokens are stored.
    pub fn format(&self) -> KvFormat {
        self.options.format
    }

    /// The most memory that it takes for keys and values, which is at most the budget.
    pub fn bytes(&self) -> usize {
        let tokens = self.layers.len() * self.ring + WORKING_CHUNKS * self.chunk;
        tokens * TokenShape::of(&self.options).bytes()
    }

    /// The tokens that every layer has on disk.
    pub fn spilled_tokens(&self) -> usize {
        self.layers.iter().map(|layer| layer.chunks.len()).min().unwrap_or(0) * self.chunk
    }

    /// The size of its file.
    pub fn spilled_bytes(&self) -> u64 {
        self.store.bytes()
    }

    /// Makes room for `count` tokens, and has `put` store each run of them, given the run's first slot.
    fn extend(
        &mut self,
        device: &Device,
        layer: usize,
        count: usize,
        mut put: impl FnMut(&mut Slots, usize, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let (layer, mut done) = (&mut self.layers[layer], 0);
        while done < count {
            let slot = layer.length % self.ring;
            if layer.length == layer.chunks.len() * self.chunk + self.ring {
                device.synchronize()?;
                layer.ring.read(slot, self.chunk, &mut self.rows)?;
                layer.chunks.push(self.store.write(&self.rows)?);
            }
            let room = layer.chunks.len() * self.chunk + self.ring - layer.length;
            let run = (count - done).min(room).min(self.ring - slot);
            put(&mut layer.ring, slot, done..done + run)?;
            (layer.length, done) = (layer.length + run, done + run);
        }
        Ok(())
    }

    fn truncate_layer(&mut self, device: &Device, layer: usize, length: usize) -> Result<()> {
        let (layer, whole, rest) =
            (&mut self.layers[layer], length / self.chunk, length % self.chunk);
        if let Some(extent) = layer.chunks.get(whole).filter(|_| rest > 0) {
            self.store.read(extent, self.chunk, &mut self.rows)?;
            device.synchronize()?;
            layer.ring.write((length - rest) % self.ring, &self.rows, &(0..rest))?;
        }
        layer.chunks.truncate(whole);
        layer.length = layer.length.min(length);
        Ok(())
    }

    fn free_disk(&mut self) {
        self.store.keep(self.layers.iter().filter_map(|layer| layer.chunks.last()));
    }

    fn check(&self, device: &Device, layer: usize) -> Result<()> {
        self.store.check_owner()?;
        super::cache::check_location(self.location, device)?;
        self.options.check_layer(layer)
    }
}

impl fmt::Debug for SpillingKvCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (format, spilled, length) = (self.format(), self.spilled_tokens(), self.length());
        write!(
            f,
            "SpillingKvCache({format} on {}, {spilled} of {length} tokens on disk)",
            self.location
        )
    }
}
