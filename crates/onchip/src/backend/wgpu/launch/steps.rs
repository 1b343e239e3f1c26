//! Runs a call's steps twice: dry, to build its pipelines and size its scratch memory, and then for real.
//!
//! So a call that is refused has launched nothing.

use std::ops::Range;

use super::bind;
use super::grid::{Grid, Limits, Region, Use};
use crate::backend::wgpu::kernels::Kernels;
use crate::backend::wgpu::runtime::{Pipeline, Queue};
use crate::backend::wgpu::shader::{Access, Parameters};
use crate::error::{Result, ensure, error};
use crate::spec::Rope;
use crate::spec::call::{Action, Operand, Scratch};
use crate::tensor::{DType, Location};

const SCRATCH_ALIGNMENT: usize = 256;
/// Kernels count along an axis in 32 bits, with room to spare.
const LONGEST_AXIS: usize = 1 << 31;
/// Where scratch memory is taken to be in the dry run: above every allocation.
const DRY_ADDRESS: usize = 1 << (usize::BITS - 2);

pub(crate) struct Steps<'a, 'q> {
    pub kernels: &'a Kernels,
    /// Absent in the dry run.
    queue: Option<&'a mut Queue<'q>>,
    /// What has been taken so far.
    scratch: Range<usize>,
}

/// Returns what `steps` do, and the bytes of scratch memory that they need.
pub(crate) fn execute<T>(
    kernels: &Kernels,
    lent: Option<Scratch>,
    action: Action,
    steps: impl Fn(&mut Steps<'_, '_>) -> Result<T>,
) -> Result<(T, usize)> {
    let mut dry = Steps { kernels, queue: None, scratch: DRY_ADDRESS..DRY_ADDRESS };
    let outcome = steps(&mut dry)?;
    let used = dry.scratch.len();
    let needed = if used == 0 { 0 } else { used + SCRATCH_ALIGNMENT - 1 };
    if action == Action::Prepare {
        return Ok((outcome, needed));
    }
    let (mut queue, mut own) = (kernels.gpu.queue()?, None);
    let start = match lent {
        Some(lent) => lent.holding(needed)?.next_multiple_of(SCRATCH_ALIGNMENT),
        None if used == 0 => 0,
        None => own.insert(queue.take_scratch(used)?).address,
    };
    steps(&mut Steps { kernels, queue: Some(&mut queue), scratch: start..start })?;
    own.into_iter().for_each(|scratch| queue.keep_scratch(scratch));
    Ok((outcome, needed))
}

impl Steps<'_, '_> {
    /// A tensor in scratch memory, holding anything. `order` has its first three axes from the slowest, and its
    /// rows are padded to `grain` elements.
    pub fn take_padded(
        &mut self,
        dtype: DType,
        shape: [usize; 4],
        order: [usize; 3],
        grain: usize,
    ) -> Result<Operand> {
        let (mut strides, mut step) = ([0, 0, 0, 1], shape[3].next_multiple_of(grain));
        for axis in order.into_iter().rev() {
            strides[axis] = if shape[axis] == 1 { 0 } else { step as isize };
            step = step.saturating_mul(shape[axis]);
        }
        let bytes = step.saturating_mul(dtype.size());
        let room = (DRY_ADDRESS - self.scratch.len()).checked_sub(bytes);
        room.ok_or_else(|| {
            error!(OutOfMemory, "the call needs more scratch memory than any device has; split it")
        })?;
        let first = std::ptr::without_provenance_mut(self.scratch.end);
        self.scratch.end += bytes.next_multiple_of(SCRATCH_ALIGNMENT);
        Ok(Operand {
            first,
            dtype,
            location: Location::Wgpu(self.kernels.gpu.ordinal),
            shape,
            strides,
        })
    }

    /// Row-major scratch memory that holds `bytes`, or else zeros.
    pub fn take_filled(
        &mut self,
        dtype: DType,
        shape: [usize; 4],
        bytes: Option<&[u8]>,
    ) -> Result<Operand> {
        let operand = self.take_padded(dtype, shape, [0, 1, 2], 1)?;
        let (first, length) = (operand.first.addr(), operand.count() * dtype.size());
        if let Some(queue) = &mut self.queue {
            for (offset, span) in queue.gpu.resolve(first..first + length)? {
                match bytes {
                    Some(bytes) => queue.write(&span, &bytes[offset..][..span.bytes])?,
                    None => queue.clear(span),
                }
            }
        }
        Ok(operand)
    }

    /// Offsets, lengths or a page table, uploaded if they are in host memory.
    pub fn indices(&mut self, indices: Option<Operand>) -> Result<Option<Operand>> {
        let Some(host) = indices.filter(|indices| indices.location == Location::Host) else {
            return Ok(indices);
        };
        let row = |row| {
            Operand { first: host.at([0, 0, row, 0]), ..host }.host_i32s().collect::<Vec<_>>()
        };
        let rows = if self.queue.is_some() { host.shape[2] } else { 0 };
        let values: Vec<i32> = (0..rows).flat_map(row).collect();
        self.take_filled(DType::I32, host.shape, Some(bytemuck::cast_slice(&values))).map(Some)
    }

    /// Whether one binding covers these addresses without a copy. The answer is the same in both runs.
    pub(super) fn can_bind(&self, addresses: Range<usize>) -> bool {
        let gpu = &self.kernels.gpu;
        addresses.len() <= gpu.reach()
            && (self.scratch.contains(&addresses.start) || !gpu.has_seam(addresses))
    }

    pub fn launch(
        &mut self,
        pipeline: &Pipeline,
        grid: Grid,
        call: &impl Parameters,
        uses: &[Use],
    ) -> Result<()> {
        self.launch_turning(pipeline, grid, call, uses, None)
    }

    pub fn launch_turning(
        &mut self,
        pipeline: &Pipeline,
        grid: Grid,
        call: &impl Parameters,
        uses: &[Use],
        rope: Option<&Rope>,
    ) -> Result<()> {
        let Some(whole) = grid.whole() else { return Ok(()) };
        let (gpu, shader) = (&self.kernels.gpu, &pipeline.shader);
        let in_slot = |&(name, access): &(&'static str, Access)| {
            let found = uses.iter().find(|tensor| tensor.name == name && access != Access::Absent);
            found.copied().unwrap_or(Use::whole(name, None))
        };
        let ordered: Vec<Use> = shader.slots.iter().map(in_slot).collect();
        debug_assert_eq!(present(&ordered), present(uses), "{} lacks a slot", shader.label());
        for (name, operand) in
            ordered.iter().filter_map(|tensor| Some((tensor.name, tensor.operand?)))
        {
            ensure!(
                operand.shape.iter().all(|&size| size <= LONGEST_AXIS),
                Unsupported,
                "{name} has a run of more than {LONGEST_AXIS} elements, the most that wgpu takes; split the call"
            );
        }
        let bound = ordered.iter().zip(&shader.slots).filter(|(_, slot)| slot.1 != Access::Absent);
        let pooled: Vec<Use> =
            bound.skip(shader.own_bindings()).map(|(tensor, _)| *tensor).collect();
        let limits = Limits {
            bytes: gpu.reach(),
            work: gpu.offer.class.work_limit(),
            has_seam: &|addresses| gpu.has_seam(addresses),
            pooled: &pooled,
        };

        let mut words = Vec::new();
        call.append_to(&mut words);
        words.resize(words.len().next_multiple_of(4), 0);
        let turns = rope.iter().flat_map(|rope| rope.turns.iter());
        words.extend(turns.flat_map(|&turn| [turn as u32, (turn >> 32) as u32]));
        let mut visit = |region: &Region| match &mut self.queue {
            Some(queue) => bind::dispatch(queue, pipeline, (&grid, region), &ordered, &words),
            None => Ok(()),
        };
        grid.cut(whole, &ordered, &limits, &mut visit)
    }
}

fn present(uses: &[Use]) -> usize {
    uses.iter().filter(|tensor| tensor.operand.is_some()).count()
}
