//! The shape of a cache.

use crate::error::{Result, ensure};
use crate::{DType, KvFormat};

/// The most tokens in a sequence or a step, and the most pages: what attention can address.
pub(super) const MAX_COUNT: usize = 1 << 29;
const MAX_HEAD_DIM: usize = 1024;
pub(super) const MAX_PAGE_SIZE: usize = 256;
/// A GPU reads codes and scales in pieces of these many bytes, so each row starts on one.
const CODE_ALIGNMENT: usize = 16;
const SCALE_ALIGNMENT: usize = 4;

/// What a [`KvCache`](crate::KvCache) holds for each token, and how it groups tokens into pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct KvCacheOptions {
    pub(super) format: KvFormat,
    pub(super) kv_heads: usize,
    /// Of a key, then of a value.
    pub(super) sizes: [usize; 2],
    pub(super) layers: usize,
    pub(super) page_size: usize,
    pub(super) max_length: Option<usize>,
}

/// One head of one token in one tensor.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Row {
    pub dtype: DType,
    pub elements: usize,
    pub stride: usize,
}

impl KvCacheOptions {
    /// One layer of `kv_heads` heads of `head_dim` elements, in pages of 16 tokens.
    pub fn new(format: KvFormat, kv_heads: usize, head_dim: usize) -> Self {
        Self { format, kv_heads, sizes: [head_dim; 2], layers: 1, page_size: 16, max_length: None }
    }

    /// The size of a value head, where it differs from the keys'.
    pub fn value_dim(self, value_dim: usize) -> Self {
        Self { sizes: [self.sizes[0], value_dim], ..self }
    }

    /// How many layers share the page table. A page holds its tokens in all of them.
    pub fn layers(self, layers: usize) -> Self {
        Self { layers, ..self }
    }

    /// The tokens in a page: a power of two from 1 to 256.
    pub fn page_size(self, page_size: usize) -> Self {
        Self { page_size, ..self }
    }

    /// The most tokens in one sequence, which sets the width of the page table. By default a sequence may
    /// fill the whole cache.
    pub fn max_length(self, tokens: usize) -> Self {
        Self { max_length: Some(tokens), ..self }
    }

    /// The bytes that a page takes over all layers, with its scales and padding. Divide a budget by it to find
    /// how many pages fit.
    pub fn page_bytes(&self) -> Result<usize> {
        self.check()?;
        let rows = self.sizes.into_iter().flat_map(|size| self.rows(size));
        let head: usize = rows.map(|row| row.stride * row.dtype.size()).sum();
        Ok([self.layers, self.kv_heads, self.page_size]
            .into_iter()
            .fold(head, usize::saturating_mul))
    }

    /// The codes, then the scales, of a head of `size` elements.
    pub(super) fn rows(&self, size: usize) -> [Row; 2] {
        let row = |dtype: DType, elements: usize, alignment: usize| Row {
            dtype,
            elements,
            stride: elements.next_multiple_of(alignment / dtype.size()),
        };
        [
            row(self.format.code_dtype(), self.format.codes_per_head(size), CODE_ALIGNMENT),
            row(DType::BF16, self.format.scales_per_head(size), SCALE_ALIGNMENT),
        ]
    }

    pub(super) fn check(&self) -> Result<()> {
        ensure!(
            self.page_size.is_power_of_two() && self.page_size <= MAX_PAGE_SIZE,
            InvalidInput,
            "page_size is {}; give a power of two from 1 to {MAX_PAGE_SIZE}",
            self.page_size
        );
        check_count("kv_heads", self.kv_heads, MAX_COUNT)?;
        check_count("head_dim", self.sizes[0], MAX_HEAD_DIM)?;
        check_count("value_dim", self.sizes[1], MAX_HEAD_DIM)?;
        check_count("layers", self.layers, MAX_COUNT)?;
        check_count("max_length", self.longest(), MAX_COUNT)
    }

    pub(super) fn check_layer(&self, layer: usize) -> Result<()> {
        let last = self.layers - 1;
        ensure!(layer <= last, InvalidInput, "the cache has no layer {layer}; give 0 to {last}");
        Ok(())
    }

    pub(super) fn longest(&self) -> usize {
        self.max_length.unwrap_or(MAX_COUNT)
    }
}

pub(super) fn check_count(name: &str, count: usize, most: usize) -> Result<()> {
    ensure!((1..=most).contains(&count), InvalidInput, "{name} is {count}; give 1 to {most}");
    Ok(())
}
