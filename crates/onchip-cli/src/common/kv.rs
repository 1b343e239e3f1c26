//! Keys and values that are stored in a cache's format.

use onchip::{
    Buffer, DType, Device, Kv, KvAppend, KvFormat, KvView, KvViewMut, Result, View, ViewMut,
};
use onchip_check::{Problem, Serving, Tensor};

/// The keys, or the values.
pub struct KvBuffer {
    pub codes: Buffer,
    pub scales: Option<Buffer>,
    size: usize,
}

impl KvBuffer {
    /// `shape` ends with the size of a head.
    pub fn zeros(device: &Device, format: KvFormat, shape: &[usize]) -> Result<Self> {
        let (&size, outer) = shape.split_last().expect("keys have a last axis");
        let zeros = |dtype, width| Buffer::zeros(device, dtype, &[outer, &[width]].concat());
        let blocks = format.scales_per_head(size);
        Ok(Self {
            codes: zeros(format.code_dtype(), format.codes_per_head(size))?,
            scales: (blocks > 0).then(|| zeros(DType::BF16, blocks)).transpose()?,
            size,
        })
    }

    /// Quantises every slot of keys and values that attention accepts. Each head is stored on its own, so
    /// what a spare slot holds touches no other.
    pub fn store(device: &Device, format: KvFormat, [k, v]: [View<'_>; 2]) -> Result<[Self; 2]> {
        let mut stored =
            [Self::zeros(device, format, k.shape())?, Self::zeros(device, format, v.shape())?];
        let [k_cache, v_cache] = stored.each_mut().map(Self::batched_mut);
        let [k, v] = [k, v].map(|view| {
            let (shape, strides) = four_axes(&view);
            view.as_strided(0, &shape, &strides)
        });
        KvAppend::new(k?, v?).run_into(device, k_cache?, v_cache?)?;
        Ok(stored)
    }

    pub fn view(&self) -> KvView<'_> {
        let codes = self.codes.view();
        self.scales
            .as_ref()
            .map_or(Kv::floats(codes), |x| Kv::quantized(codes, x.view(), self.size))
    }

    fn batched_mut(&mut self) -> Result<KvViewMut<'_>> {
        fn batched(buffer: &mut Buffer) -> Result<ViewMut<'_>> {
            let (shape, strides) = four_axes(&buffer.view());
            buffer.view_mut().as_strided(0, &shape, &strides)
        }
        let codes = batched(&mut self.codes)?;
        Ok(match &mut self.scales {
            Some(scales) => Kv::quantized(codes, batched(scales)?, self.size),
            None => Kv::floats(codes),
        })
    }

    /// A part of the first axis.
    pub fn part(&self, range: std::ops::Range<usize>) -> Result<KvView<'_>> {
        let codes = self.codes.view().narrow(0, range.clone())?;
        Ok(match &self.scales {
            Some(scales) => Kv::quantized(codes, scales.view().narrow(0, range)?, self.size),
            None => Kv::floats(codes),
        })
    }

    pub fn bytes(&self) -> usize {
        bytes(&self.codes) + self.scales.as_ref().map_or(0, bytes)
    }
}

pub fn bytes(buffer: &Buffer) -> usize {
    buffer.shape().iter().product::<usize>() * buffer.dtype().bits() / 8
}

/// Makes these the keys and values of a problem, with each of their tensors copied by `read`.
pub fn describe(
    problem: &mut Problem,
    [k, v]: &[KvBuffer; 2],
    read: impl Fn(&Buffer) -> Result<Tensor>,
) -> Result<()> {
    (problem.k, problem.v) = (read(&k.codes)?, read(&v.codes)?);
    let serving = problem.serving.get_or_insert_with(Serving::default);
    serving.value_dim = Some(v.size);
    if let (Some(k), Some(v)) = (&k.scales, &v.scales) {
        serving.block_scales = Some([read(k)?, read(v)?]);
    }
    Ok(())
}

/// The shape and strides of a tensor, with a batch of one if it is packed.
fn four_axes(view: &View<'_>) -> (Vec<usize>, Vec<isize>) {
    let missing = 4 - view.shape().len();
    ([&[1][..missing], view.shape()].concat(), [&[0][..missing], view.strides()].concat())
}
