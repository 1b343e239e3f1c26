//! The one ordered queue of an adapter.
//!
//! Commands wait in a list, and are submitted together when the host needs a result or the list holds enough
//! work. Their parameters and small uploads travel in one buffer, which each submission overwrites.

use std::collections::VecDeque;
use std::sync::{Arc, MutexGuard, OnceLock};

use wgpu::{BindGroup, BufferUsages, CommandEncoder, QuerySet};

use super::gpu::{Gpu, lock};
use super::memory::{self, Allocation, Span};
use super::pipeline::{Compiled, Pipeline};
use crate::error::{ErrorKind, Result};

/// What a kernel sees of the parameter buffer.
pub(crate) const PARAMETER_BYTES: usize = 4096;
const PARAMETER_ALIGNMENT: usize = 256;
const CARGO_BYTES: usize = 2 << 20;
const SMALL_UPLOAD: usize = 256 << 10;
/// Large transfers are cut to this, so that their staging memory stays small.
const TRANSFER_BYTES: usize = 32 << 20;
const KEPT_SCRATCH_BYTES: usize = 256 << 20;
const MAX_BIND_GROUPS: usize = 8192;
/// What allocating a byte counts as, in multiply-adds.
const ALLOCATION_WORK: u64 = 32;
const MAX_IN_FLIGHT: usize = 3;

enum Command {
    Dispatch { compiled: Arc<Compiled>, group: BindGroup, parameters: u32, workgroups: u32 },
    Copy { from: Span, to: Span },
    Clear(Span),
    Timestamp(QuerySet, u32),
    Resolve(QuerySet, Span),
}

pub(super) struct Pending {
    commands: Vec<Command>,
    cargo: Vec<u8>,
    work: u64,
    in_flight: VecDeque<wgpu::SubmissionIndex>,
    submissions: u64,
    parameters: Span,
    /// Bound in place of a tensor that a call lacks.
    nothing: Span,
    // Each of these serves one command after another.
    scratch: Option<Allocation>,
    pool: Option<Span>,
    readback: Option<Span>,
}

impl Pending {
    pub fn new(device: &wgpu::Device) -> Self {
        let usage = BufferUsages::UNIFORM | BufferUsages::COPY_SRC;
        Self {
            commands: Vec::new(),
            cargo: Vec::new(),
            work: 0,
            in_flight: VecDeque::new(),
            submissions: 0,
            parameters: memory::create(device, CARGO_BYTES + PARAMETER_BYTES, usage),
            nothing: memory::create(device, 16, BufferUsages::STORAGE),
            scratch: None,
            pool: None,
            readback: None,
        }
    }
}

/// All spans here start and end on multiples of four bytes.
pub(crate) struct Queue<'a> {
    pub gpu: &'a Gpu,
    pending: MutexGuard<'a, Pending>,
}

impl<'a> Queue<'a> {
    pub(super) fn new(gpu: &'a Gpu, pending: MutexGuard<'a, Pending>) -> Self {
        Self { gpu, pending }
    }

    pub fn allocate(&mut self, bytes: usize) -> Result<Allocation> {
        // Listed commands keep freed buffers alive, so a list must not outlast many allocations.
        self.account((bytes as u64).saturating_mul(ALLOCATION_WORK))?;
        match self.gpu.allocate(bytes) {
            // Unfinished work may be all that keeps freed buffers alive.
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.pending.scratch = None;
                self.synchronize()?;
                self.gpu.allocate(bytes)
            }
            result => result,
        }
    }

    /// Memory that holds anything. Hand it to [`keep_scratch`](Self::keep_scratch) afterwards.
    pub fn take_scratch(&mut self, bytes: usize) -> Result<Allocation> {
        let kept = self.pending.scratch.take().filter(|scratch| scratch.bytes >= bytes);
        let room = if bytes < KEPT_SCRATCH_BYTES { bytes.next_power_of_two() } else { bytes };
        kept.map_or_else(|| self.allocate(room), Ok)
    }

    pub fn keep_scratch(&mut self, scratch: Allocation) {
        self.pending.scratch = Some(scratch).filter(|scratch| scratch.bytes <= KEPT_SCRATCH_BYTES);
    }

    /// Room for the tensors of the next dispatch that share a binding.
    pub fn pool(&mut self, bytes: usize) -> Result<Span> {
        let kept = self.pending.pool.take().filter(|pool| pool.bytes >= bytes);
        let room = bytes.next_power_of_two().min(self.gpu.binding_bytes / 16 * 16);
        let pool = kept.map_or_else(|| self.gpu.buffer(room), Ok)?;
        Ok(self.pending.pool.insert(pool).clone())
    }

    pub fn nothing(&self) -> Span {
        self.pending.nothing.clone()
    }

    /// `work` is in multiply-adds.
    pub fn dispatch(
        &mut self,
        pipeline: &Pipeline,
        bindings: Vec<Span>,
        parameters: &[u32],
        workgroups: u32,
        work: u64,
    ) -> Result<()> {
        self.account(work)?;
        let parameters = self.load(bytemuck::cast_slice(parameters))? as u32;
        let compiled = Arc::clone(&pipeline.compiled);
        let group = self.bind_group(&compiled, bindings)?;
        self.pending.commands.push(Command::Dispatch { compiled, group, parameters, workgroups });
        Ok(())
    }

    /// The two must be in different buffers.
    pub fn copy(&mut self, from: Span, to: Span) -> Result<()> {
        self.account(from.bytes as u64)?;
        self.pending.commands.push(Command::Copy { from, to });
        Ok(())
    }

    pub fn clear(&mut self, span: Span) {
        self.pending.commands.push(Command::Clear(span));
    }

    pub(super) fn timestamp(&mut self, queries: &QuerySet, index: u32) {
        self.pending.commands.push(Command::Timestamp(queries.clone(), index));
    }

    pub(super) fn resolve_timestamps(&mut self, queries: QuerySet, to: Span) {
        self.pending.commands.push(Command::Resolve(queries, to));
    }

    pub fn write(&mut self, to: &Span, bytes: &[u8]) -> Result<()> {
        if bytes.len() <= SMALL_UPLOAD {
            let at = self.load(bytes)?;
            let from = self.pending.parameters.part(at, bytes.len());
            self.pending.commands.push(Command::Copy { from, to: to.clone() });
            return Ok(());
        }
        for (index, part) in bytes.chunks(TRANSFER_BYTES).enumerate() {
            // wgpu puts a write before the next submission, so earlier commands must go first.
            self.submit()?;
            let (gpu, offset) = (self.gpu, (to.offset + index * TRANSFER_BYTES) as u64);
            let written = gpu.watched(|| gpu.queue.write_buffer(&to.buffer, offset, part));
            written.or_else(|cause| gpu.fail(cause))?;
            self.send()?;
        }
        Ok(())
    }

    /// Waits for the queue, and hands over the span's bytes, part after part.
    pub fn read(&mut self, from: &Span, mut take: impl FnMut(&[u8])) -> Result<()> {
        let gpu = self.gpu;
        for start in (0..from.bytes).step_by(TRANSFER_BYTES) {
            let bytes = TRANSFER_BYTES.min(from.bytes - start);
            let kept = self.pending.readback.take().filter(|span| span.bytes >= bytes);
            let create = || gpu.buffer_for(bytes.next_power_of_two(), BufferUsages::MAP_READ);
            let readback = kept.map_or_else(create, Ok)?;
            let (from, to) = (from.part(start, bytes), readback.part(0, bytes));
            self.pending.commands.push(Command::Copy { from, to });
            self.submit()?;

            let outcome = Arc::new(OnceLock::new());
            let (slice, told) = (readback.buffer.slice(..bytes as u64), Arc::clone(&outcome));
            slice.map_async(wgpu::MapMode::Read, move |result| drop(told.set(result)));
            self.synchronize()?;
            if !matches!(outcome.get(), Some(Ok(()))) {
                return gpu.fail("its memory could not be read");
            }
            take(&slice.get_mapped_range().or_else(|cause| gpu.fail(cause))?);
            readback.buffer.unmap();
            self.pending.readback = Some(readback);
        }
        Ok(())
    }

    pub fn synchronize(&mut self) -> Result<()> {
        self.submit()?;
        self.pending.in_flight.clear();
        self.gpu.wait(None)
    }

    #[cfg(test)]
    pub fn submissions(&self) -> u64 {
        self.pending.submissions
    }

    /// Submits first if this much more would keep the GPU long enough to wake a watchdog.
    fn account(&mut self, work: u64) -> Result<()> {
        if self.pending.work.saturating_add(work) > self.gpu.offer.class.work_limit() {
            self.submit()?;
        }
        self.pending.work = self.pending.work.saturating_add(work);
        Ok(())
    }

    /// Where these bytes will be in the parameter buffer, if their command is the next to be listed.
    fn load(&mut self, bytes: &[u8]) -> Result<usize> {
        if self.pending.cargo.len() + bytes.len() > CARGO_BYTES {
            self.submit()?;
        }
        let cargo = &mut self.pending.cargo;
        let at = cargo.len();
        cargo.extend_from_slice(bytes);
        cargo.resize(cargo.len().next_multiple_of(PARAMETER_ALIGNMENT), 0);
        Ok(at)
    }

    /// Layouts differ only in their number of bindings, so the spans are key enough.
    fn bind_group(&self, compiled: &Compiled, bindings: Vec<Span>) -> Result<BindGroup> {
        let (gpu, mut known) = (self.gpu, lock(&self.gpu.addresses.bind_groups));
        if let Some(group) = known.get(&bindings) {
            return Ok(group.clone());
        }
        let parameters = self.pending.parameters.part(0, PARAMETER_BYTES);
        let entries: Vec<_> = (0..)
            .zip([&parameters].into_iter().chain(&bindings))
            .map(|(binding, span)| wgpu::BindGroupEntry {
                binding,
                resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                    buffer: &span.buffer,
                    offset: span.offset as u64,
                    size: wgpu::BufferSize::new(span.bytes as u64),
                }),
            })
            .collect();
        let descriptor =
            wgpu::BindGroupDescriptor { label: None, layout: &compiled.layout, entries: &entries };
        let group = gpu.watched(|| gpu.device.create_bind_group(&descriptor));
        let group = group.or_else(|cause| gpu.fail(cause))?;
        if known.len() >= MAX_BIND_GROUPS {
            known.clear();
        }
        known.insert(bindings, group.clone());
        Ok(group)
    }

    fn submit(&mut self) -> Result<()> {
        if self.pending.commands.is_empty() { Ok(()) } else { self.send() }
    }

    fn send(&mut self) -> Result<()> {
        let (gpu, pending) = (self.gpu, &mut *self.pending);
        let submitted = gpu.watched(|| {
            gpu.queue.write_buffer(&pending.parameters.buffer, 0, &pending.cargo);
            let mut encoder = gpu.device.create_command_encoder(&Default::default());
            let dispatches = |a: &Command, b: &Command| {
                matches!((a, b), (Command::Dispatch { .. }, Command::Dispatch { .. }))
            };
            pending.commands.chunk_by(dispatches).for_each(|run| encode(&mut encoder, run));
            gpu.queue.submit([encoder.finish()])
        });
        pending.commands.clear();
        pending.cargo.clear();
        (pending.work, pending.submissions) = (0, pending.submissions + 1);
        pending.in_flight.extend(submitted.or_else(|cause| gpu.fail(cause))?);
        match pending.in_flight.len() > MAX_IN_FLIGHT {
            true => gpu.wait(pending.in_flight.pop_front()),
            false => gpu.check(),
        }
    }
}

/// `run` is one command, or several dispatches, which share a pass.
fn encode(encoder: &mut CommandEncoder, run: &[Command]) {
    match &run[0] {
        Command::Dispatch { .. } => {
            let mut pass = encoder.begin_compute_pass(&Default::default());
            for command in run {
                if let Command::Dispatch { compiled, group, parameters, workgroups } = command {
                    pass.set_pipeline(&compiled.pipeline);
                    pass.set_bind_group(0, group, &[*parameters]);
                    pass.dispatch_workgroups(*workgroups, 1, 1);
                }
            }
        }
        Command::Copy { from, to } => encoder.copy_buffer_to_buffer(
            &from.buffer,
            from.offset as u64,
            &to.buffer,
            to.offset as u64,
            from.bytes as u64,
        ),
        Command::Clear(span) => {
            encoder.clear_buffer(&span.buffer, span.offset as u64, Some(span.bytes as u64));
        }
        Command::Timestamp(query_set, index) => {
            let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
                query_set,
                beginning_of_pass_write_index: None,
                end_of_pass_write_index: Some(*index),
            });
            encoder
                .begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
        }
        Command::Resolve(queries, to) => {
            encoder.resolve_query_set(queries, 0..queries.count(), &to.buffer, 0);
        }
    }
}
