//! Device memory under addresses.
//!
//! Views carry addresses, and wgpu has none. So each allocation gets a range of a private address space, which
//! is never dereferenced: it only leads back to a buffer and an offset.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use rustc_hash::FxBuildHasher;
use wgpu::BufferUsages;

use super::gpu::{Gpu, lock};
use crate::error::{Result, error};

/// Of an allocation's address, and of a binding's offset on any adapter.
const ALIGNMENT: usize = 256;
/// Kernels read 16 bytes at a time, so every buffer has a multiple of that.
const GRAIN: usize = 16;
/// More than any GPU has. It keeps an absurd size from being tried buffer by buffer.
const LARGEST: u64 = 1 << 38;

/// Bytes of one buffer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Span {
    pub(super) buffer: wgpu::Buffer,
    pub(super) offset: usize,
    pub bytes: usize,
}

impl Span {
    pub fn part(&self, offset: usize, bytes: usize) -> Self {
        Self { buffer: self.buffer.clone(), offset: self.offset + offset, bytes }
    }

    pub fn shares_buffer(&self, other: &Self) -> bool {
        self.buffer == other.buffer
    }
}

#[derive(Default)]
pub(super) struct AddressSpace {
    /// Every buffer, by its first address.
    buffers: Mutex<BTreeMap<usize, Span>>,
    /// These keep their buffers alive, so they go whenever an allocation does.
    pub bind_groups: Mutex<HashMap<Vec<Span>, wgpu::BindGroup, FxBuildHasher>>,
}

/// Zeroed memory, in as many buffers as it takes.
pub(crate) struct Allocation {
    space: Arc<AddressSpace>,
    pub address: usize,
    pub bytes: usize,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // Work that is queued holds on to the buffers themselves.
        let mut buffers = lock(&self.space.buffers);
        buffers.extract_if(self.address..self.address + self.bytes, |_, _| true).for_each(drop);
        drop(buffers);
        lock(&self.space.bind_groups).clear();
    }
}

impl Gpu {
    pub fn allocate(&self, bytes: usize) -> Result<Allocation> {
        // Addresses are never used twice, so a view of a device that was lost leads nowhere.
        static NEXT: AtomicUsize = AtomicUsize::new(1 << 16);
        let padded = (bytes as u64 <= LARGEST).then(|| bytes.max(1).next_multiple_of(GRAIN));
        let bytes = padded.ok_or_else(|| self.exhausted(bytes))?;
        let buffer = |start| Ok((start, self.buffer(self.buffer_bytes.min(bytes - start))?));
        let parts =
            (0..bytes).step_by(self.buffer_bytes).map(buffer).collect::<Result<Vec<_>>>()?;
        let after = |next: usize| next.checked_add((bytes + 1).next_multiple_of(ALIGNMENT));
        let address = (NEXT.fetch_update(Ordering::Relaxed, Ordering::Relaxed, after))
            .map_err(|_| self.exhausted(bytes))?;
        let placed = parts.into_iter().map(|(start, span)| (address + start, span));
        lock(&self.addresses.buffers).extend(placed);
        Ok(Allocation { space: Arc::clone(&self.addresses), address, bytes })
    }

    /// Zeroed memory with no address.
    pub fn buffer(&self, bytes: usize) -> Result<Span> {
        self.buffer_for(bytes, BufferUsages::STORAGE | BufferUsages::COPY_SRC)
    }

    pub(super) fn buffer_for(&self, bytes: usize, usage: BufferUsages) -> Result<Span> {
        let made = self.watched(|| create(&self.device, bytes, usage));
        self.check()?;
        made.map_err(|cause| match cause {
            wgpu::Error::OutOfMemory { .. } => self.exhausted(bytes),
            cause => error!(Driver, "wgpu refused a buffer of {bytes} bytes: {cause}"),
        })
    }

    fn exhausted(&self, bytes: usize) -> crate::Error {
        error!(
            OutOfMemory,
            "wgpu:{} has no room for {bytes} more bytes; free some buffers or use smaller tensors",
            self.ordinal
        )
    }

    /// The buffers that hold a range of addresses, each with how far into the range it starts.
    pub fn resolve(&self, addresses: Range<usize>) -> Result<Vec<(usize, Span)>> {
        let buffers = lock(&self.addresses.buffers);
        let (mut spans, mut at) = (Vec::new(), addresses.start);
        while at < addresses.end {
            let found = buffers.range(..=at).next_back();
            let found = found.filter(|&(start, span)| at < start + span.bytes);
            let (start, span) = found.ok_or_else(|| {
                error!(
                    InvalidInput,
                    "a tensor is not in the memory of wgpu:{}; use a Buffer that was made since the device was last lost",
                    self.ordinal
                )
            })?;
            let end = addresses.end.min(start + span.bytes);
            spans.push((at - addresses.start, span.part(at - start, end - at)));
            at = end;
        }
        Ok(spans)
    }

    /// Whether an allocation passes from one buffer to the next within these addresses.
    pub fn has_seam(&self, addresses: Range<usize>) -> bool {
        addresses.len() > 1
            && lock(&self.addresses.buffers)
                .range(addresses.start + 1..addresses.end)
                .next()
                .is_some()
    }

    /// The addresses that a binding must cover for a kernel to reach these.
    pub fn window(addresses: &Range<usize>) -> Range<usize> {
        addresses.start / ALIGNMENT * ALIGNMENT..addresses.end.next_multiple_of(GRAIN)
    }

    /// The most bytes whose [`window`](Self::window) fits a binding, wherever they start.
    pub fn reach(&self) -> usize {
        self.binding_bytes - 2 * ALIGNMENT
    }
}

pub(super) fn create(device: &wgpu::Device, bytes: usize, usage: BufferUsages) -> Span {
    let buffer = device.create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size: bytes as u64,
        usage: usage | BufferUsages::COPY_DST,
        mapped_at_creation: false,
    });
    Span { buffer, offset: 0, bytes }
}
