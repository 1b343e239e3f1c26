//! A queue of work on a card, and memory whose life is ordered by it.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::{self, null_mut};
use std::sync::PoisonError;
use std::time::Duration;

use cudarc::driver::result::event;
use cudarc::driver::sys::{self, CUstreamCaptureStatus};

use super::driver::{self, call, output};
use super::gpu::{Function, Gpu};
use crate::backend::Memory;
use crate::error::{Result, ensure, error};
use crate::spec::serving::Transfer;

/// Its methods need the card's context to be entered, unless they say otherwise.
#[derive(Clone, Copy)]
pub(crate) struct Stream {
    pub gpu: &'static Gpu,
    handle: sys::CUstream,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    /// The queue that all devices opened on this card share, which keeps their buffers' uses in order.
    pub fn own(gpu: &'static Gpu) -> Self {
        Self { gpu, handle: gpu.own_stream }
    }

    /// A stream that the caller of `Device::on_cuda_stream` has vouched for.
    pub fn foreign(gpu: &'static Gpu, handle: *mut c_void) -> Self {
        Self { gpu, handle: handle.cast() }
    }

    pub fn synchronize(self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamSynchronize(self.handle)) }
    }

    /// # Safety
    /// `parameters` must be the kernel's one argument, and point only at memory that it may use.
    pub unsafe fn launch<P>(
        self,
        function: Function,
        grid: [u32; 2],
        parameters: &P,
    ) -> Result<()> {
        let Function { handle, threads, shared_bytes, starts_early } = function;
        let mut arguments = [ptr::from_ref(parameters).cast_mut().cast()];
        let [x, y] = grid;
        // SAFETY: the caller vouches for the argument, which the driver copies before it returns. An attribute of
        // all zeros is valid.
        unsafe {
            let mut attribute: sys::CUlaunchAttribute = std::mem::zeroed();
            attribute.id =
                sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            attribute.value.programmaticStreamSerializationAllowed = 1;
            let launch = sys::CUlaunchConfig {
                gridDimX: x,
                gridDimY: y,
                gridDimZ: 1,
                blockDimX: threads,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: shared_bytes,
                hStream: self.handle,
                attrs: &raw mut attribute,
                numAttrs: starts_early.into(),
            };
            call!(cuLaunchKernelEx(&raw const launch, handle, arguments.as_mut_ptr(), null_mut()))
        }
    }

    /// # Safety
    /// The range must be device memory that the caller may write.
    pub unsafe fn zero(self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { call!(cuMemsetD8Async(address, 0, bytes, self.handle)) }
    }

    /// Copies from memory that is not pinned, which the driver has read by the time it returns.
    ///
    /// # Safety
    /// `address` must start device memory as long as `data` that the caller may write.
    pub unsafe fn upload<T: Copy>(self, address: u64, data: Vec<T>, what: &str) -> Result<()> {
        ensure!(!self.is_capturing()?, Unsupported, "a CUDA graph cannot capture {what}");
        // SAFETY: the caller vouches for the target.
        unsafe {
            call!(cuMemcpyHtoDAsync_v2(
                address,
                data.as_ptr().cast(),
                size_of_val(&*data),
                self.handle
            ))
        }
    }

    /// Needs no entered context.
    pub fn transfer(self, &Transfer { from, from_host, to, bytes }: &Transfer) -> Result<()> {
        let _entered = self.gpu.enter()?;
        // SAFETY: both ranges are those of live views. The host's is copied first, since it may be pinned.
        unsafe {
            match from_host {
                true => self.upload(
                    to.addr() as u64,
                    std::slice::from_raw_parts(from, bytes).to_vec(),
                    "a copy from the host; make it before the replay",
                ),
                false => call!(cuMemcpyDtoDAsync_v2(
                    to.addr() as u64,
                    from.addr() as u64,
                    bytes,
                    self.handle
                )),
            }
        }
    }

    /// A zeroed counter for the next launch, which must leave it zero.
    pub fn counter(self) -> Result<u64> {
        // SAFETY: the stream is alive. Unlike its handle, its id is never that of another stream.
        let id = || unsafe { output(|id| call!(cuStreamGetId(self.handle, id))) };
        let id = (!self.is_capturing()?).then(id).transpose()?;
        self.gpu.counters.lock().unwrap_or_else(PoisonError::into_inner).get(id)
    }

    fn is_capturing(self) -> Result<bool> {
        // SAFETY: the stream is alive.
        let status = unsafe { output(|status| call!(cuStreamIsCapturing(self.handle, status))) }?;
        Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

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
                    call!(cuMemAllocFromPoolAsync(address, bytes.max(1), *pool, self.handle))
                }
                None => call!(cuMemAlloc_v2(address, bytes.max(1))),
            })?
        };
        Ok(DeviceMemory { stream: self, address, bytes })
    }

    /// The time between two events put around `work`.
    pub fn time(self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        let (start, end) = (Event::new()?, Event::new()?);
        // SAFETY: the events and the stream are alive.
        let milliseconds = unsafe {
            call!(cuEventRecord(start.0, self.handle))?;
            work()?;
            call!(cuEventRecord(end.0, self.handle))?;
            call!(cuEventSynchronize(end.0))?;
            event::elapsed(start.0, end.0)
                .map_err(|failure| driver::explain("cuEventElapsedTime", failure))?
        };
        Duration::try_from_secs_f32(milliseconds / 1e3)
            .map_err(|_| error!(Driver, "the GPU's clock ran backwards"))
    }
}

struct Event(sys::CUevent);

impl Event {
    fn new() -> Result<Self> {
        // SAFETY: the call writes the handle.
        unsafe { output(|event| call!(cuEventCreate(event, 0))) }.map(Self)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and the driver keeps it until any record of it is over.
        let _ = unsafe { call!(cuEventDestroy_v2(self.0)) };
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
                self.stream.handle
            ))
        }
    }
}

impl Memory for DeviceMemory {
    fn address(&self) -> *mut u8 {
        ptr::without_provenance_mut(self.address as usize)
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let _entered = self.stream.gpu.enter()?;
        // SAFETY: the caller has checked the range, and `bytes` outlives the wait.
        unsafe {
            call!(cuMemcpyHtoDAsync_v2(
                self.address + offset as u64,
                bytes.as_ptr().cast(),
                bytes.len(),
                self.stream.handle
            ))
        }?;
        self.stream.synchronize()
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let _entered = self.stream.gpu.enter()?;
        // SAFETY: the caller has checked the range, and `bytes` outlives the wait.
        unsafe {
            call!(cuMemcpyDtoHAsync_v2(
                bytes.as_mut_ptr().cast(),
                self.address + offset as u64,
                bytes.len(),
                self.stream.handle
            ))
        }?;
        self.stream.synchronize()
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        let Ok(_entered) = self.stream.gpu.enter() else { return };
        // SAFETY: the allocation is ours, and either way is freed only after the work that uses it.
        let _ = unsafe {
            match self.stream.gpu.pool {
                Some(_) => call!(cuMemFreeAsync(self.address, self.stream.handle)),
                None => self.stream.synchronize().and_then(|()| call!(cuMemFree_v2(self.address))),
            }
        };
    }
}
