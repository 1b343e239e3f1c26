//! A KV cache of any size, filled quickly with data that the host can name.

use onchip::{Attention, Buffer, Device, DeviceId, KvFormat, View};
use onchip_check::{Problem, Random, Tensor};

use super::data::Data;
use super::shape::Shape;
use super::timing::MOST_RUNS;
use crate::common::kv::{self, KvBuffer};
use crate::common::{Error, Result, size};

/// The slots of the pool repeat after this many: a prime, so that few pages are alike.
const PERIOD: usize = 1009;

/// Caches of one shape, side by side, as a model has one for each layer.
pub struct Pool {
    shape: Shape,
    /// Slots in a page; without pages, in a sequence.
    page_size: usize,
    period: [KvBuffer; 2],
    slots: [KvBuffer; 2],
    /// The page table that every layer has within its own pages, on the host and on the device.
    table: Option<(Vec<i32>, Buffer)>,
    lengths: Buffer,
    layers: usize,
}

impl Pool {
    pub fn new(
        device: &Device,
        shape: Shape,
        format: KvFormat,
        page_size: Option<usize>,
        data: &Data,
    ) -> Result<Self> {
        let Shape { batch, keys, kv_heads, head_dim, .. } = shape;
        let (paged, page_size) = (page_size.is_some(), page_size.unwrap_or(keys));
        let width = keys.div_ceil(page_size);
        let bytes = [batch, width, page_size, kv_heads, 2]
            .into_iter()
            .fold(format.bytes_per_head(head_dim), usize::saturating_mul);
        let memory = device.info().memory_bytes.unwrap_or(usize::MAX);
        if bytes > memory / 10 * 9 || batch.saturating_mul(width).max(keys) > i32::MAX as usize {
            return Err(Error::input(format!(
                "{shape} is too large: in {format} its cache takes {}, and {} has {}; lower --batch or --keys",
                size::format(bytes),
                device.id(),
                size::format(memory)
            )));
        }
        let layers = least_bytes(device).div_ceil(bytes).max(1);
        let [k, v] = [&data.k, &data.v].map(|x| x.upload(device, &[1, PERIOD, kv_heads, head_dim]));
        let period = KvBuffer::store(device, format, [k?.view(), v?.view()])?;
        let filled = |period: &KvBuffer| {
            let mut slots = KvBuffer::zeros(
                device,
                format,
                &[layers * batch * width, page_size, kv_heads, head_dim],
            )?;
            repeat(device, period.codes.view(), &mut slots.codes)?;
            if let (Some(from), Some(to)) = (&period.scales, &mut slots.scales) {
                repeat(device, from.view(), to)?;
            }
            Ok::<_, Error>(slots)
        };
        let table = paged.then(|| {
            let (mut pages, mut random): (Vec<_>, _) =
                ((0..(batch * width) as i32).collect(), Random::new(5));
            pages.sort_by_cached_key(|_| random.number().to_bits());
            Buffer::from_slice(device, &pages, &[batch, width]).map(|table| (pages, table))
        });
        Ok(Self {
            shape,
            page_size,
            slots: [filled(&period[0])?, filled(&period[1])?],
            period,
            table: table.transpose()?,
            lengths: Buffer::from_slice(device, &vec![keys as i32; batch], &[batch])?,
            layers,
        })
    }

    /// One call for each layer, but no more than one check and one timing use.
    pub fn calls<'a>(&'a self, q: View<'a>) -> Result<Vec<Attention<'a>>> {
        let pages = self.slots[0].codes.shape()[0] / self.layers;
        let call = |layer: usize| {
            let [k, v] = self.slots.each_ref().map(|x| x.part(layer * pages..(layer + 1) * pages));
            let call = Attention::over_cache(q, k?, v?).kv_lengths(self.lengths.view());
            let call =
                self.table.iter().fold(call, |call, (_, table)| call.page_table(table.view()));
            Ok(self.shape.options.apply(call))
        };
        (0..self.layers.min(1 + MOST_RUNS)).map(call).collect()
    }

    /// Of all layers together.
    pub fn bytes(&self) -> usize {
        self.slots.iter().map(KvBuffer::bytes).sum()
    }

    /// Gives a problem of one sequence and KV head the keys and values that these have in the first layer.
    pub fn describe(
        &self,
        problem: &mut Problem,
        (sequence, kv_head): (usize, usize),
    ) -> Result<()> {
        let Shape { keys, kv_heads, .. } = self.shape;
        // To the reference, each head of the period is a page of one slot.
        kv::describe(problem, &self.period, |buffer| {
            let (tensor, shape) =
                (Tensor::read(buffer)?, [PERIOD * kv_heads, 1, 1, buffer.shape()[3]]);
            Ok(Tensor::from_fn(buffer.dtype(), &shape, |at| tensor.values()[at]))
        })?;
        let head = |key: usize| {
            let entry = sequence * keys.div_ceil(self.page_size) + key / self.page_size;
            let page = self.table.as_ref().map_or(entry, |(pages, _)| pages[entry] as usize);
            ((page * self.page_size + key % self.page_size) % PERIOD * kv_heads + kv_head) as i32
        };
        let serving = problem.serving.get_or_insert_default();
        (serving.page_table, serving.kv_lengths) =
            (Some((0..keys).map(head).collect()), Some(vec![keys as i32]));
        Ok(())
    }
}

/// A GPU has its cache flushed before each run. A CPU cannot, so it takes turns over far more than its L3.
pub fn least_bytes(device: &Device) -> usize {
    let info = device.info();
    let cache = info.caches.iter().map(|&(_, bytes)| bytes).max().unwrap_or(0);
    let bytes = (8 * cache).max(info.units * (16 << 20)).clamp(256 << 20, 4 << 30);
    if device.id() == DeviceId::Cpu {
        bytes.min(info.memory_bytes.map_or(bytes, |all| all / 4))
    } else {
        0
    }
}

/// Fills a buffer with copies of a row-major tensor, end to end.
fn repeat(device: &Device, from: View<'_>, to: &mut Buffer) -> onchip::Result<()> {
    let [period, count] = [from.shape(), to.shape()].map(|shape| shape.iter().product::<usize>());
    (0..count).step_by(period).try_for_each(|first| {
        let shape = [period.min(count - first)];
        device
            .copy(from.as_strided(0, &shape, &[1])?, to.view_mut().as_strided(first, &shape, &[1])?)
    })
}
