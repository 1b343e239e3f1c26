//! A text's keys and values: all in memory, or partly on disk.

use std::path::Path;

use onchip::{
    Device, KvCache, KvCacheOptions, KvFormat, OutputsMut, Result, Rope, SaveOptions, SaveReport,
    SavedKv, SequenceId, SpillOptions, SpillingKvCache, View, ViewMut,
};

use super::activations::Scratch;

/// One text shares its pages with no other, so they may as well be the largest.
const PAGE_SIZE: usize = 256;

pub(super) enum Cache {
    Paged(Box<KvCache>, SequenceId),
    Spilling(Box<SpillingKvCache>),
}

impl Cache {
    /// It spills only if `capacity` tokens would not fit in the budget.
    pub fn new(
        device: &Device,
        shape: KvCacheOptions,
        capacity: usize,
        spill: Option<&SpillOptions>,
    ) -> Result<Self> {
        let (paged, pages) = (shape.page_size(PAGE_SIZE), capacity.div_ceil(PAGE_SIZE));
        let bytes = paged.page_bytes()?.saturating_mul(pages);
        if let Some(spill) = spill.filter(|spill| spill.budget() < bytes) {
            return SpillingKvCache::new(device, &shape.max_length(capacity), spill)
                .map(|cache| Self::Spilling(Box::new(cache)));
        }
        let mut cache = KvCache::new(device, &paged, pages)?;
        let sequence = cache.add_sequence();
        Ok(Self::Paged(Box::new(cache), sequence))
    }

    pub fn format(&self) -> KvFormat {
        match self {
            Self::Paged(cache, _) => cache.format(),
            Self::Spilling(cache) => cache.format(),
        }
    }

    /// Makes room for the tokens that every layer is about to write.
    pub fn reserve(&mut self, device: &Device, tokens: usize) -> Result<()> {
        match self {
            Self::Paged(cache, sequence) => cache.reserve(device, &[*sequence], tokens),
            Self::Spilling(_) => Ok(()),
        }
    }

    pub fn write(
        &mut self,
        device: &Device,
        layer: usize,
        [k, v]: [View<'_>; 2],
        rope: &Rope,
    ) -> Result<()> {
        match self {
            Self::Paged(cache, _) => cache.write(device, layer, k, v, Some(rope)),
            Self::Spilling(cache) => cache.append(device, layer, k, v, Some(rope)),
        }
    }

    /// `q` is the last tokens, each of which sees itself and so many `earlier_keys`.
    pub fn attend(
        &mut self,
        device: &Device,
        layer: usize,
        (q, rope, earlier_keys): (View<'_>, &Rope, Option<usize>),
        out: ViewMut<'_>,
        scratch: &mut Scratch,
    ) -> Result<()> {
        match self {
            Self::Paged(cache, _) => {
                let call =
                    cache.attention(layer, q)?.causal(true).window(earlier_keys, None).rope(rope);
                let out = OutputsMut::new(out);
                let scratch = scratch.lend(device, call.prepare(device, &out)?.scratch_bytes())?;
                call.run_into(device, out.scratch(scratch)).map(drop)
            }
            Self::Spilling(cache) => {
                cache.attention(layer, q).window(earlier_keys).rope(rope).run_into(device, out)
            }
        }
    }

    pub fn truncate(&mut self, device: &Device, length: usize) -> Result<()> {
        match self {
            Self::Paged(cache, sequence) => cache.truncate(*sequence, length),
            Self::Spilling(cache) => cache.truncate(device, length),
        }
    }

    pub fn save(
        &mut self,
        device: &Device,
        path: &Path,
        options: &SaveOptions<'_>,
    ) -> Result<SaveReport> {
        match self {
            Self::Paged(cache, sequence) => cache.save(device, &[*sequence], path, options),
            Self::Spilling(cache) => cache.save(device, path, options),
        }
    }

    /// Into an empty cache, from a file of one sequence.
    pub fn restore(&mut self, device: &Device, saved: &SavedKv) -> Result<()> {
        match self {
            Self::Paged(cache, sequence) => {
                let restored = cache.restore(device, saved)?[0];
                cache.free(std::mem::replace(sequence, restored))
            }
            Self::Spilling(cache) => cache.restore(device, saved),
        }
    }
}
