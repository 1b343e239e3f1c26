//! One dispatch: binding the bytes that its region touches, and telling the kernel where its tensors are.

use std::ops::Range;

use super::grid::{Grid, Region, Use};
use crate::backend::type_codes::type_code;
use crate::backend::wgpu::runtime::{Gpu, PARAMETER_BYTES, Pipeline, Queue, Span};
use crate::backend::wgpu::shader::Access;
use crate::error::{Result, ensure};
use crate::spec::call::Operand;

/// The words of `Tensor` in `tensors.wgsl`.
const TENSOR_WORDS: usize = 12;

/// `uses` has one entry for each of the shader's slots, and `call` is all that follows them in `Launch`.
pub(super) fn dispatch(
    queue: &mut Queue<'_>,
    pipeline: &Pipeline,
    (grid, region): (&Grid, &Region),
    uses: &[Use],
    call: &[u32],
) -> Result<()> {
    let shader = &pipeline.shader;
    let mut words = Vec::with_capacity(PARAMETER_BYTES / 4);
    words.extend(region.iter().map(|range| range.start as u32));
    words.extend(region.iter().map(|range| range.len() as u32));
    let (mut bindings, mut pooled, mut pool_bytes) = (Vec::new(), Vec::new(), 0);
    let mut written_copies: Vec<(Span, Range<usize>)> = Vec::new();
    for (tensor, &(_, access)) in uses.iter().zip(&shader.slots) {
        let alone = bindings.len() < shader.own_bindings();
        let Some(operand) = tensor.operand else {
            bindings.extend((alone && access != Access::Absent).then(|| queue.nothing()));
            words.extend([0; TENSOR_WORDS]);
            continue;
        };
        let addresses = tensor.addresses(region);
        let window = Gpu::window(&addresses);
        if !alone {
            let quads = addresses.start / 16 * 16..window.end;
            words.extend(describe(&operand, quads.start.wrapping_sub(pool_bytes)));
            pooled.push((pool_bytes, quads.clone()));
            pool_bytes += quads.len();
            continue;
        }
        words.extend(describe(&operand, window.start));
        if let [(_, span)] = &queue.gpu.resolve(window.clone())?[..] {
            bindings.push(span.clone());
            continue;
        }
        // The window lies in several buffers, so the kernel gets a copy of it.
        let copy = queue.gpu.buffer(window.len())?;
        gather(queue, window.clone(), &copy)?;
        if access != Access::Read {
            ensure!(
                written_copies
                    .iter()
                    .all(|(_, other)| other.end <= window.start || window.end <= other.start),
                Unsupported,
                "{} is interleaved with another output, in more memory than one of this adapter's buffers; give each a Buffer of its own",
                tensor.name
            );
            written_copies.push((copy.clone(), window));
        }
        bindings.push(copy);
    }
    if bindings.len() < shader.bindings() {
        let pool = if pooled.is_empty() { queue.nothing() } else { queue.pool(pool_bytes)? };
        for (offset, quads) in pooled {
            gather(queue, quads.clone(), &pool.part(offset, quads.len()))?;
        }
        bindings.push(pool);
    }
    words.extend(call);
    queue.dispatch(
        pipeline,
        bindings,
        &words,
        grid.workgroups(region) as u32,
        grid.work(region),
    )?;
    written_copies.into_iter().try_for_each(|(copy, window)| scatter(queue, &copy, window))
}

/// For a binding whose first byte stands for the address `start`.
fn describe(operand: &Operand, start: usize) -> impl Iterator<Item = u32> + use<> {
    let bytes = operand.dtype.size();
    let first = operand.first.addr().wrapping_sub(start) as isize / bytes as isize;
    let head =
        [first as u32, type_code(operand.dtype).into(), bytes as u32, operand.shape[3] as u32];
    let strides = operand.strides.map(|stride| stride as u32);
    [head, strides, operand.shape.map(|size| (size - 1) as u32)].into_iter().flatten()
}

fn gather(queue: &mut Queue<'_>, addresses: Range<usize>, to: &Span) -> Result<()> {
    let parts = queue.gpu.resolve(addresses)?;
    parts
        .into_iter()
        .try_for_each(|(offset, part)| queue.copy(part.clone(), to.part(offset, part.bytes)))
}

fn scatter(queue: &mut Queue<'_>, from: &Span, addresses: Range<usize>) -> Result<()> {
    let parts = queue.gpu.resolve(addresses)?;
    parts.into_iter().try_for_each(|(offset, part)| queue.copy(from.part(offset, part.bytes), part))
}
