//! Buffers' memory, and moving bytes. wgpu copies only whole words between different buffers; a kernel does the rest.

use std::ptr;
use std::sync::Arc;

use super::kernels::Kernels;
use super::launch::execute;
use super::runtime::Allocation;
use crate::backend::Memory;
use crate::error::Result;
use crate::spec::call::{Action, Operand};
use crate::tensor::{DType, Location};

const WORD: usize = 4;
/// The longest run that a kernel is given at once.
const RUN_BYTES: usize = 1 << 30;

pub(super) struct DeviceMemory {
    kernels: Arc<Kernels>,
    allocation: Allocation,
    /// As asked for. The allocation is padded.
    bytes: usize,
}

impl DeviceMemory {
    pub fn new(kernels: &Arc<Kernels>, bytes: usize) -> Result<Self> {
        let allocation = kernels.gpu.queue()?.allocate(bytes)?;
        Ok(Self { kernels: Arc::clone(kernels), allocation, bytes })
    }
}

impl Memory for DeviceMemory {
    fn address(&self) -> *mut u8 {
        ptr::without_provenance_mut(self.allocation.address)
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        // The last word may spill into the padding.
        let (words, rest) = bytes.split_at(bytes.len() / WORD * WORD);
        let address = self.allocation.address + offset;
        if offset.is_multiple_of(WORD) && offset + bytes.len() == self.bytes && !rest.is_empty() {
            upload(&self.kernels, words, address)?;
            return upload(&self.kernels, &padded(rest), address + words.len());
        }
        upload(&self.kernels, bytes, address)
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (mut queue, start) = (self.kernels.gpu.queue()?, self.allocation.address + offset);
        if bytes.is_empty() {
            return queue.synchronize();
        }
        let words = start / WORD * WORD..(start + bytes.len()).next_multiple_of(WORD);
        let (mut skipped, mut filled) = (start % WORD, 0);
        queue.gpu.resolve(words)?.iter().try_for_each(|(_, span)| {
            queue.read(span, |part| {
                let part = &part[std::mem::take(&mut skipped)..];
                let count = part.len().min(bytes.len() - filled);
                bytes[filled..][..count].copy_from_slice(&part[..count]);
                filled += count;
            })
        })
    }
}

fn padded(few: &[u8]) -> [u8; WORD] {
    std::array::from_fn(|at| few.get(at).copied().unwrap_or(0))
}

fn run_of(kernels: &Kernels, address: usize, dtype: DType, bytes: usize) -> Operand {
    Operand {
        first: ptr::without_provenance_mut(address),
        dtype,
        location: Location::Wgpu(kernels.gpu.ordinal),
        shape: [1, 1, 1, bytes / dtype.size()],
        strides: [0, 0, 0, 1],
    }
}

pub(super) fn upload(kernels: &Kernels, bytes: &[u8], address: usize) -> Result<()> {
    let (head, rest) = bytes.split_at((address.wrapping_neg() % WORD).min(bytes.len()));
    let (words, tail) = rest.split_at(rest.len() / WORD * WORD);
    let start = address + head.len();
    for (few, address) in [(head, address), (tail, start + words.len())] {
        if !few.is_empty() {
            execute(kernels, None, Action::Run, |steps| {
                let word = steps.take_filled(DType::U8, [1, 1, 1, WORD], Some(&padded(few)))?;
                steps.copy(word, run_of(kernels, address, DType::U8, few.len()))
            })?;
        }
    }
    let mut queue = kernels.gpu.queue()?;
    let spans = kernels.gpu.resolve(start..start + words.len())?;
    spans.iter().try_for_each(|(offset, span)| queue.write(span, &words[*offset..][..span.bytes]))
}

pub(super) fn copy(kernels: &Kernels, from: usize, to: usize, bytes: usize) -> Result<()> {
    let (gpu, in_words) = (&kernels.gpu, (from | to | bytes).is_multiple_of(WORD));
    for (offset, source) in gpu.resolve(from..from + bytes)? {
        for (further, target) in gpu.resolve(to + offset..to + offset + source.bytes)? {
            if in_words && !source.shares_buffer(&target) {
                gpu.queue()?.copy(source.part(further, target.bytes), target)?;
                continue;
            }
            let dtype = if in_words { DType::I32 } else { DType::U8 };
            for done in (0..target.bytes).step_by(RUN_BYTES) {
                let length = RUN_BYTES.min(target.bytes - done);
                let [from, to] = [from, to]
                    .map(|start| run_of(kernels, start + offset + further + done, dtype, length));
                execute(kernels, None, Action::Run, |steps| steps.copy(from, to))?;
            }
        }
    }
    Ok(())
}
