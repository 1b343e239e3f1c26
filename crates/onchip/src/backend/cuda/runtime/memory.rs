//! Device memory whose life is ordered by a stream.
#![allow(unsafe_code)]

use std::ptr;

use super::driver::{call, output};
use super::gpu::{Allocation, Gpu};
use super::stream::Stream;
use crate::backend::Memory;
use crate::error::{Result, ensure};

impl Stream {
    /// Memory that holds anything.
    pub fn allocate(self, bytes: usize) -> Result<DeviceMemory> {
        let Gpu { ordinal, memory_bytes, pool, .. } = self.gpu;
        ensure!(
            bytes <= *memory_bytes,
            OutOfMemory,
            "{bytes} bytes are more than the {memory_bytes} that cuda:{ordinal} has; use smaller tensors"
        );
        // SAFETY: each call writes the address.
        let address = unsafe {
            output(|address| match pool {
                Some(pool) => {
                    call!(cuMemAllocFromPoolAsync(address, bytes.max(1), *pool, self.handle()))
                }
                None => call!(cuMemAlloc_v2(address, bytes.max(1))),
            })?
        };
        Ok(DeviceMemory { stream: self, address, bytes })
    }
}

/// Freed once the work queued on its stream before the drop is done.
pub(crate) struct DeviceMemory {
    stream: Stream,
    pub address: u64,
    bytes: usize,
}

impl DeviceMemory {
    pub fn zero(&mut self) -> Result<()> {
        // SAFETY: the range is this allocation.
        unsafe { self.stream.zero(self.address, self.bytes) }
    }

    /// Queues a copy of as much of `source` as fits.
    pub fn copy_from(&mut self, source: &Self) -> Result<()> {
        // SAFETY: the range is within both allocations.
        unsafe {
            call!(cuMemcpyDtoDAsync_v2(
                self.address,
                source.address,
                self.bytes.min(source.bytes),
                self.stream.handle()
            ))
        }
    }
}

impl Memory for DeviceMemory {
    fn address(&self) -> *mut u8 {
        ptr::without_provenance_mut(self.address as usize)
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.stream.refuse_while_recording("write to a buffer from the host")?;
        let _entered = self.stream.gpu.enter()?;
        // SAFETY: the caller has checked the range, and `bytes` outlives the wait.
        unsafe {
            call!(cuMemcpyHtoDAsync_v2(
                self.address + offset as u64,
                bytes.as_ptr().cast(),
                bytes.len(),
                self.stream.handle()
            ))
        }?;
        self.stream.synchronize()
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.stream.refuse_while_recording("read a buffer")?;
        let _entered = self.stream.gpu.enter()?;
        // SAFETY: the caller has checked the range, and `bytes` outlives the wait.
        unsafe {
            call!(cuMemcpyDtoHAsync_v2(
                bytes.as_mut_ptr().cast(),
                self.address + offset as u64,
                bytes.len(),
                self.stream.handle()
            ))
        }?;
        self.stream.synchronize()
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours.
        unsafe {
            self.stream.gpu.release(Allocation(self.address, self.stream.handle()), self.bytes)
        }
    }
}
