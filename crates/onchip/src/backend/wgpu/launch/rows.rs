//! Layouts. The heavy kernels move 16 bytes at a time, so other tensors pass through scratch memory.

use std::ops::Range;

use super::grid::{Follow, Grid, Use, addresses};
use super::steps::Steps;
use crate::backend::wgpu::kernels::Kernel;
use crate::backend::wgpu::shader::{Access, Shader, parameters};
use crate::backend::wgpu::tier::Tier;
use crate::error::Result;
use crate::spec::call::Operand;
use crate::tensor::DType;

pub(crate) const ROW_MAJOR: [usize; 3] = [0, 1, 2];
/// For `[batch, tokens, heads, size]`: each head's tokens lie together, and so fit a binding for longest.
pub(crate) const HEAD_MAJOR: [usize; 3] = [0, 2, 1];

const THREADS: usize = 256;
const ELEMENT_WORK: usize = 64;

/// Copies between any strides, and between float types.
#[derive(Debug)]
pub(crate) struct Relayout;

parameters! {
    struct Conversion {
        converts: u32,
    }
}

impl Kernel for Relayout {
    fn shader(&self, tier: &Tier) -> Result<Shader> {
        let shader =
            Shader::new::<Conversion>("relayout", tier, THREADS, &[include_str!("relayout.wgsl")]);
        Ok(shader.write("out", Access::Bits).read(&["x"]))
    }
}

/// Whether rows are contiguous and start at multiples of 16 bytes.
pub(crate) fn is_aligned(operand: &Operand) -> bool {
    let whole_quads =
        |stride: &isize| (stride.unsigned_abs() * operand.dtype.size()).is_multiple_of(16);
    operand.first.addr().is_multiple_of(16)
        && operand.strides[..3].iter().all(whole_quads)
        && (operand.strides[3] == 1 || operand.shape[3] == 1)
}

/// Axis `i` of the result is axis `axes[i]` of the operand.
pub(crate) fn permuted(operand: Operand, axes: [usize; 4]) -> Operand {
    let Operand { shape, strides, .. } = operand;
    Operand {
        shape: axes.map(|axis| shape[axis]),
        strides: axes.map(|axis| strides[axis]),
        ..operand
    }
}

impl Steps<'_, '_> {
    /// An aligned tensor in scratch memory, holding anything, whose rows have room for whole octets.
    pub fn take(&mut self, dtype: DType, shape: [usize; 4], order: [usize; 3]) -> Result<Operand> {
        self.take_padded(dtype, shape, order, (16 / dtype.size()).max(8))
    }

    /// With no source, it writes zeros.
    pub fn copy(&mut self, from: impl Into<Option<Operand>>, to: Operand) -> Result<()> {
        let from = from.into();
        let call = Conversion { converts: from.is_some_and(|from| from.dtype != to.dtype).into() };
        let grid = Grid::new(to.shape, ELEMENT_WORK).cells_per_group(THREADS);
        let uses = [Use::new("out", to, Follow::EACH), Use::new("x", from, Follow::EACH)];
        self.launch(&*self.kernels.get(&Relayout)?, grid, &call, &uses)
    }

    /// Whether a part of this size, which one workgroup needs at once, fits a binding.
    pub fn is_compact(&self, operand: &Operand, part: [usize; 4]) -> bool {
        addresses(operand, part.map(|size| 0..size)).len() <= self.kernels.gpu.reach()
    }

    /// The tensor if it is `usable`, or else an aligned copy.
    pub fn copy_unless(
        &mut self,
        usable: bool,
        operand: Operand,
        order: [usize; 3],
    ) -> Result<Operand> {
        if usable || operand.count() == 0 {
            return Ok(operand);
        }
        // What is broadcast is copied once.
        let mut shape = operand.shape;
        (0..3).filter(|&axis| operand.strides[axis] == 0).for_each(|axis| shape[axis] = 1);
        let copy = self.take(operand.dtype, shape, order)?;
        self.copy(Operand { shape, ..operand }, copy)?;
        Ok(Operand { shape: operand.shape, ..copy })
    }

    /// The tensor with aligned rows and compact parts. Past a row's end, its last octet may hold anything.
    pub fn readable(
        &mut self,
        operand: Operand,
        part: [usize; 4],
        order: [usize; 3],
    ) -> Result<Operand> {
        self.copy_unless(is_aligned(&operand) && self.is_compact(&operand, part), operand, order)
    }

    /// Whether a kernel can store whole octets in it.
    pub fn is_writable(&self, operand: &Operand, part: [usize; 4]) -> bool {
        is_aligned(operand) && operand.shape[3].is_multiple_of(8) && self.is_compact(operand, part)
    }

    /// Where to store octets that are meant for `operand`. [`deliver`](Self::deliver) them afterwards.
    pub fn writable(
        &mut self,
        operand: Operand,
        part: [usize; 4],
        order: [usize; 3],
    ) -> Result<Operand> {
        self.writable_if(self.is_writable(&operand, part), operand, order)
    }

    pub fn writable_if(
        &mut self,
        usable: bool,
        operand: Operand,
        order: [usize; 3],
    ) -> Result<Operand> {
        if usable || operand.count() == 0 {
            Ok(operand)
        } else {
            self.take(operand.dtype, operand.shape, order)
        }
    }

    pub fn deliver(&mut self, written: Operand, operand: Operand) -> Result<()> {
        if written.first == operand.first { Ok(()) } else { self.copy(written, operand) }
    }

    /// Cuts the first axis of a cache's tensors into the longest runs of pages that can be bound.
    pub fn page_windows(&self, tensors: &[Operand]) -> Vec<Range<usize>> {
        let fits = |pages: Range<usize>| {
            tensors.iter().filter(|tensor| tensor.count() > 0).all(|tensor| {
                let [_, slots, heads, size] = tensor.shape;
                self.can_bind(addresses(tensor, [pages.clone(), 0..slots, 0..heads, 0..size]))
            })
        };
        let (pages, mut windows, mut start) = (tensors[0].shape[0], Vec::new(), 0);
        while start < pages && !fits(start..pages) {
            let (mut end, mut too_far) = (start + 1, pages);
            while too_far - end > 1 {
                let middle = end.midpoint(too_far);
                *(if fits(start..middle) { &mut end } else { &mut too_far }) = middle;
            }
            windows.push(start..end);
            start = end;
        }
        windows.extend((start < pages || pages == 0).then_some(start..pages));
        windows
    }
}
