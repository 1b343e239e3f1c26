//! The memory of the pages.

use super::options::{KvCacheOptions, Row};
use crate::error::Result;
use crate::{Buffer, Device, Kv, KvView, KvViewMut, View, ViewMut};

/// The keys, or the values, of every layer.
#[derive(Debug)]
pub(super) struct Pages {
    codes: Tensor,
    scales: Option<Tensor>,
    size: usize,
}

impl Pages {
    pub fn new(
        device: &Device,
        options: &KvCacheOptions,
        pages: usize,
        size: usize,
    ) -> Result<Self> {
        let [codes, scales] = options.rows(size);
        let tensor = |row| Tensor::new(device, options, pages, row);
        let scales = (scales.elements > 0).then(|| tensor(scales));
        Ok(Self { scales: scales.transpose()?, codes: tensor(codes)?, size })
    }

    pub fn layer(&self, layer: usize) -> Result<KvView<'_>> {
        let scales = self.scales.as_ref().map(|scales| scales.layer(layer));
        Ok(join(self.codes.layer(layer)?, scales.transpose()?, self.size))
    }

    pub fn layer_mut(&mut self, layer: usize) -> Result<KvViewMut<'_>> {
        let scales = self.scales.as_mut().map(|scales| scales.layer_mut(layer));
        Ok(join(self.codes.layer_mut(layer)?, scales.transpose()?, self.size))
    }

    pub fn copy_page(&mut self, device: &Device, [from, to]: [usize; 2]) -> Result<()> {
        std::iter::once(&mut self.codes)
            .chain(&mut self.scales)
            .try_for_each(|tensor| tensor.copy_page(device, from, to))
    }
}

/// The codes and the scales, each `[layers, pages, kv_heads, page_size, padded row]`.
#[cfg(feature = "kv-files")]
impl Pages {
    pub fn buffers(&self) -> [Option<&Buffer>; 2] {
        [Some(&self.codes.buffer), self.scales.as_ref().map(|scales| &scales.buffer)]
    }

    pub fn buffers_mut(&mut self) -> [Option<&mut Buffer>; 2] {
        [Some(&mut self.codes.buffer), self.scales.as_mut().map(|scales| &mut scales.buffer)]
    }
}

pub(super) fn join<V>(codes: V, scales: Option<V>, size: usize) -> Kv<V> {
    match scales {
        Some(scales) => Kv::quantized(codes, scales, size),
        None => Kv::floats(codes),
    }
}

/// `[layers, pages, kv_heads, page_size, padded row]`, so that a kernel reads one head of a page in one run.
#[derive(Debug)]
struct Tensor {
    buffer: Buffer,
    /// Of a layer as the operations take it: `[pages, page_size, kv_heads, row]`.
    shape: [usize; 4],
    strides: [isize; 4],
    layer_stride: usize,
}

impl Tensor {
    fn new(device: &Device, options: &KvCacheOptions, pages: usize, row: Row) -> Result<Self> {
        let KvCacheOptions { layers, kv_heads, page_size, .. } = *options;
        let buffer =
            Buffer::zeros(device, row.dtype, &[layers, pages, kv_heads, page_size, row.stride])?;
        let whole = buffer.view();
        let stride = |axis: usize| whole.strides()[axis];
        Ok(Self {
            shape: [pages, page_size, kv_heads, row.elements],
            strides: [1, 3, 2, 4].map(stride),
            layer_stride: stride(0) as usize,
            buffer,
        })
    }

    fn layer(&self, layer: usize) -> Result<View<'_>> {
        self.buffer.view().as_strided(layer * self.layer_stride, &self.shape, &self.strides)
    }

    fn layer_mut(&mut self, layer: usize) -> Result<ViewMut<'_>> {
        self.buffer.view_mut().as_strided(layer * self.layer_stride, &self.shape, &self.strides)
    }

    fn copy_page(&mut self, device: &Device, from: usize, to: usize) -> Result<()> {
        let (low, high) = (from.min(to), from.max(to));
        for layer in 0..self.buffer.shape()[0] {
            let (before, rest) =
                self.buffer.view_mut().narrow(0, layer..layer + 1)?.split_at(1, high)?;
            let (low, high) = (before.narrow(1, low..low + 1)?, rest.narrow(1, 0..1)?);
            let (source, target) = if from < to { (low, high) } else { (high, low) };
            device.copy(source.view(), target)?;
        }
        Ok(())
    }
}
