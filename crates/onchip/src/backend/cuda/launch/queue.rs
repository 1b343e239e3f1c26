//! Runs a call's steps twice: dry, to load its kernels and size its scratch memory, and then for real.
//!
//! So nothing is launched unless all can be. The unsafe blocks here rest on one thing: the steps in this
//! folder pass on only checked operands and the scratch memory that they asked for.
#![allow(unsafe_code)]

use crate::backend::cuda::kernels::Kernels;
use crate::backend::cuda::parameters::{Pointer, Shared};
use crate::backend::cuda::runtime::{Function, Stream};
use crate::backend::cuda::support::Support;
use crate::error::{Result, ensure};
use crate::spec::call::{Action, Scratch};

const SCRATCH_ALIGNMENT: usize = 256;
/// The driver's limit, less room for persistent blocks to count past the end.
const MAX_BLOCKS: usize = (1 << 31) - (1 << 16);

pub(crate) struct Queue<'a> {
    pub kernels: &'a Kernels,
    pub stream: Stream,
    /// Absent in the dry run.
    scratch: Option<u64>,
    used: usize,
}

/// Returns the bytes of scratch memory that `steps` need.
pub(crate) fn execute(
    kernels: &Kernels,
    stream: Stream,
    lent: Option<Scratch>,
    action: Action,
    steps: impl Fn(&mut Queue<'_>) -> Result<()>,
) -> Result<usize> {
    let mut dry = Queue { kernels, stream, scratch: None, used: 0 };
    steps(&mut dry)?;
    let needed = if dry.used == 0 { 0 } else { dry.used.saturating_add(SCRATCH_ALIGNMENT - 1) };
    if action == Action::Prepare {
        return Ok(needed);
    }
    let _entered = stream.gpu.enter()?;
    let owned;
    let start = match lent {
        Some(lent) => lent.holding(needed)? as u64,
        None if needed == 0 => 0,
        None => {
            owned = stream.allocate(needed)?;
            owned.address
        }
    };
    steps(&mut Queue {
        kernels,
        stream: stream.current(),
        scratch: Some(start.next_multiple_of(SCRATCH_ALIGNMENT as u64)),
        used: 0,
    })?;
    Ok(needed)
}

pub(super) fn check_blocks(blocks: usize) -> Result<u32> {
    ensure!(
        blocks <= MAX_BLOCKS,
        Unsupported,
        "the call has {blocks} tiles, and CUDA takes {MAX_BLOCKS}; split the batch"
    );
    Ok(blocks as u32)
}

impl Queue<'_> {
    pub(super) fn is_dry(&self) -> bool {
        self.scratch.is_none()
    }

    /// Scratch memory for `count` values, holding anything.
    pub(super) fn take<T>(&mut self, count: usize) -> Pointer<T> {
        let start = self.used.checked_next_multiple_of(SCRATCH_ALIGNMENT).unwrap_or(usize::MAX);
        self.used = start.saturating_add(count.saturating_mul(size_of::<T>()));
        Pointer::new(self.scratch.unwrap_or(0).wrapping_add(start as u64))
    }

    pub(super) fn take_zeroed<T>(&mut self, count: usize) -> Result<Pointer<T>> {
        let memory = self.take::<T>(count);
        if !self.is_dry() && count > 0 {
            // SAFETY: the range was just taken from the scratch memory.
            unsafe { self.stream.zero(memory.0, count * size_of::<T>()) }?;
        }
        Ok(memory)
    }

    /// Scratch memory that holds `count` values; `what` names them for the error that a graph capture gives.
    pub(super) fn take_filled<T: Copy>(
        &mut self,
        count: usize,
        values: impl FnOnce() -> Vec<T>,
        what: &str,
    ) -> Result<Pointer<T>> {
        let memory = self.take::<T>(count);
        if !self.is_dry() {
            let mut values = values();
            values.truncate(count);
            // SAFETY: the range was just taken from the scratch memory.
            unsafe { self.stream.upload(memory.0, values, what) }?;
        }
        Ok(memory)
    }

    pub fn launch(
        &self,
        function: Function,
        [blocks, slices]: [usize; 2],
        parameters: &impl Shared,
    ) -> Result<()> {
        let blocks = check_blocks(blocks)?;
        if self.is_dry() || blocks == 0 {
            return Ok(());
        }
        if self.stream.records() {
            parameters.addresses(&mut |address| self.stream.note_use(address));
        }
        // SAFETY: see the top of this file.
        unsafe { self.stream.launch(function, [blocks, slices as u32], parameters) }
    }

    pub(super) fn launch_support(
        &self,
        support: Support,
        blocks: usize,
        parameters: &impl Shared,
    ) -> Result<()> {
        self.launch(self.kernels.support(support)?, [blocks, 1], parameters)
    }
}
