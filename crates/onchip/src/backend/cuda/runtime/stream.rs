//! A queue of work on a card.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::c_void;
use std::ptr::{self, null_mut};
use std::sync::PoisonError;
use std::time::Duration;

use cudarc::driver::result::event;
use cudarc::driver::sys::{self, CUstreamCaptureStatus};

use super::driver::{self, call, output};
use super::gpu::{Function, Gpu};
use crate::error::{Result, ensure, error};
use crate::spec::serving::Transfer;

/// Its methods need the card's context to be entered, unless they say otherwise.
#[derive(Clone, Copy)]
pub(crate) struct Stream {
    pub gpu: &'static Gpu,
    handle: sys::CUstream,
    records: bool,
}

/// Where a thread's calls on the stream `of` go while it records them.
pub(super) struct Recorder {
    pub of: Stream,
    pub handle: sys::CUstream,
    pub pinned: Vec<u64>,
}

thread_local! {
    pub(super) static RECORDER: RefCell<Option<Recorder>> = const { RefCell::new(None) };
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    /// The queue that all devices opened on this card share, which keeps their buffers' uses in order.
    pub fn own(gpu: &'static Gpu) -> Self {
        Self { gpu, handle: gpu.own_stream, records: false }
    }

    /// A stream that the caller of `Device::on_cuda_stream` has vouched for.
    pub fn foreign(gpu: &'static Gpu, handle: *mut c_void) -> Self {
        Self { gpu, handle: handle.cast(), records: false }
    }

    pub(super) fn handle(self) -> sys::CUstream {
        self.handle
    }

    /// Where this thread's launches on the stream are to go. Needs no entered context.
    pub fn current(self) -> Self {
        RECORDER.with_borrow(|recorder| match recorder {
            Some(Recorder { of, handle, .. })
                if of.handle == self.handle && ptr::eq(of.gpu, self.gpu) =>
            {
                Self { handle: *handle, records: true, ..self }
            }
            _ => self,
        })
    }

    pub fn records(self) -> bool {
        self.records
    }

    /// Must be told of an address in every allocation that a launch uses, if the stream records.
    pub fn note_use(self, address: u64) {
        if self.records && address != 0 {
            self.gpu.pin(address);
            RECORDER.with_borrow_mut(|recorder| {
                recorder.iter_mut().for_each(|recorder| recorder.pinned.push(address));
            });
        }
    }

    pub(super) fn refuse_while_recording(self, what: &str) -> Result<()> {
        ensure!(
            RECORDER.with_borrow(Option::is_none),
            Unsupported,
            "a thread that is recording calls cannot {what}; do that before or after"
        );
        Ok(())
    }

    pub fn synchronize(self) -> Result<()> {
        self.refuse_while_recording("wait for the device")?;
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
        let Function { handle, threads, shared_bytes, starts_early, cluster } = function;
        let mut arguments = [ptr::from_ref(parameters).cast_mut().cast()];
        let [x, y] = grid;
        // SAFETY: the caller vouches for the argument, which the driver copies before it returns. An attribute of
        // all zeros is valid.
        unsafe {
            let mut attributes: [sys::CUlaunchAttribute; 2] = std::mem::zeroed();
            let [early, clusters] = &mut attributes;
            early.id =
                sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            early.value.programmaticStreamSerializationAllowed = 1;
            clusters.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
            let size = &mut clusters.value.clusterDim;
            (size.x, size.y, size.z) = (cluster, 1, 1);
            let used = &mut attributes[usize::from(!starts_early)..1 + usize::from(cluster > 1)];
            let launch = sys::CUlaunchConfig {
                gridDimX: x,
                gridDimY: y,
                gridDimZ: 1,
                blockDimX: threads,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: shared_bytes,
                hStream: self.handle,
                attrs: used.as_mut_ptr(),
                numAttrs: used.len() as u32,
            };
            call!(cuLaunchKernelEx(&raw const launch, handle, arguments.as_mut_ptr(), null_mut()))
        }
    }

    /// # Safety
    /// The range must be device memory that the caller may write.
    pub unsafe fn zero(self, address: u64, bytes: usize) -> Result<()> {
        self.note_use(address);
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
        self.note_use(from.addr() as u64);
        self.note_use(to.addr() as u64);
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

    pub fn is_capturing(self) -> Result<bool> {
        // SAFETY: the stream is alive.
        let status = unsafe { output(|status| call!(cuStreamIsCapturing(self.handle, status))) }?;
        Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// The time between two events put around `work`.
    pub fn time(self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        self.refuse_while_recording("time them")?;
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
