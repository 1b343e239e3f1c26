//! One opened adapter, shared by every device on it, and how its failures become errors.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Context, Poll, Waker};

use wgpu::{ErrorFilter, Features};

use super::adapters;
use super::memory::AddressSpace;
use super::pipeline::Compiled;
use super::queue::{Pending, Queue};
use crate::backend::lazy::LazyMap;
use crate::backend::wgpu::tier::Offer;
use crate::error::{Result, ensure, error};

const LIMIT_VARIABLE: &str = "ONCHIP_WGPU_BINDING_BYTES";
const SMALLEST_BINDING: usize = 1 << 16;

pub(crate) struct Gpu {
    pub ordinal: usize,
    pub info: wgpu::AdapterInfo,
    pub offer: Offer,
    /// The most that a kernel can see of one tensor.
    pub binding_bytes: usize,
    /// A power of two. Larger allocations are made of several buffers.
    pub buffer_bytes: usize,
    pub(super) device: wgpu::Device,
    pub(super) queue: wgpu::Queue,
    pub(super) addresses: Arc<AddressSpace>,
    pub(super) compiled: LazyMap<String, Arc<Compiled>>,
    pending: Mutex<Pending>,
    /// Why the device can no longer be used.
    failure: Arc<OnceLock<String>>,
}

/// Outside a browser, wgpu's futures are complete as soon as they are made.
pub(super) fn ready<T>(future: impl Future<Output = T>) -> Option<T> {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => Some(value),
        Poll::Pending => None,
    }
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Gpu {
    /// Opens the adapter, unless it is open already and still works.
    pub fn get(ordinal: usize) -> Result<Arc<Self>> {
        static OPENED: Mutex<BTreeMap<usize, Arc<Gpu>>> = Mutex::new(BTreeMap::new());
        let mut opened = lock(&OPENED);
        if let Some(gpu) = opened.get(&ordinal).filter(|gpu| gpu.check().is_ok()) {
            return Ok(Arc::clone(gpu));
        }
        let gpu = Arc::new(Self::open(ordinal, binding_limit()?)?);
        opened.insert(ordinal, Arc::clone(&gpu));
        Ok(gpu)
    }

    pub fn open(ordinal: usize, binding_limit: usize) -> Result<Self> {
        let adapter = adapters::get(ordinal)?;
        let (info, limits, offer) =
            (adapter.get_info(), adapter.limits(), adapters::offer(adapter));
        let mut wanted = Features::SUBGROUP
            | Features::SHADER_F16
            | Features::PIPELINE_CACHE
            | Features::TIMESTAMP_QUERY;
        wanted.set(Features::EXPERIMENTAL_COOPERATIVE_MATRIX, offer.matrices.is_some());
        let descriptor = wgpu::DeviceDescriptor {
            label: Some("onchip"),
            required_features: wanted & adapter.features(),
            required_limits: limits.clone(),
            // SAFETY: the one experiment is cooperative matrices, which only onchip's own shaders use, in
            // sizes that the adapter lists and within their workgroup's memory.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            ..Default::default()
        };
        let refusal = |cause: &dyn std::fmt::Display| {
            error!(DeviceUnavailable, "cannot open {}: {cause}; use another device", info.name)
        };
        // wgpu panics if a driver refuses what it had offered.
        let request = || ready(adapter.request_device(&descriptor));
        let (device, queue) = catch_unwind(AssertUnwindSafe(request))
            .map_err(|_| refusal(&"its driver refused a feature that it offers"))?
            .ok_or_else(|| refusal(&"it did not answer"))?
            .map_err(|cause| refusal(&cause))?;

        let failure = Arc::new(OnceLock::new());
        let (lost, stray) = (Arc::clone(&failure), Arc::clone(&failure));
        device.set_device_lost_callback(move |reason, cause| {
            let _ = lost.set(format!("{reason:?} {cause}").trim().to_owned());
        });
        device.on_uncaptured_error(Arc::new(move |cause: wgpu::Error| {
            let _ = stray.set(cause.to_string());
        }));
        // Kernels count a binding's bytes in 32 bits.
        let binding = limits.max_storage_buffer_binding_size.min(i32::MAX as u64) as usize;
        let buffer = usize::try_from(limits.max_buffer_size).unwrap_or(usize::MAX);
        let buffer_bytes = 1 << buffer.min(binding_limit.saturating_mul(4)).ilog2();
        Ok(Self {
            ordinal,
            offer,
            info,
            binding_bytes: binding.min(binding_limit).min(buffer_bytes),
            buffer_bytes,
            pending: Mutex::new(Pending::new(&device)),
            device,
            queue,
            addresses: Arc::default(),
            compiled: LazyMap::new(),
            failure,
        })
    }

    /// The queue, for the caller alone until it is dropped.
    pub fn queue(&self) -> Result<Queue<'_>> {
        self.check()?;
        Ok(Queue::new(self, lock(&self.pending)))
    }

    pub(super) fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |cause| {
            Err(error!(
                Driver,
                "wgpu:{} was lost, with its buffers ({cause}); open the device again", self.ordinal
            ))
        })
    }

    /// Gives the device up, since work that it had accepted may not have been done.
    pub(super) fn fail<T>(&self, cause: impl ToString) -> Result<T> {
        let _ = self.failure.set(cause.to_string());
        Err(self.check().expect_err("a failure was just set"))
    }

    /// Runs `work`, and returns the first error that wgpu met in it.
    pub(super) fn watched<T>(&self, work: impl FnOnce() -> T) -> Result<T, wgpu::Error> {
        let [memory, validation, internal] =
            [ErrorFilter::OutOfMemory, ErrorFilter::Validation, ErrorFilter::Internal]
                .map(|filter| self.device.push_error_scope(filter));
        let value = work();
        let errors = [internal, validation, memory].map(|scope| ready(scope.pop()).flatten());
        errors.into_iter().rev().flatten().next().map_or(Ok(value), Err)
    }

    /// Waits for one submission, or for all.
    pub(super) fn wait(&self, submission_index: Option<wgpu::SubmissionIndex>) -> Result<()> {
        self.check()?;
        let wait = wgpu::PollType::Wait { submission_index, timeout: None };
        // wgpu panics if the device is lost while it waits.
        match catch_unwind(AssertUnwindSafe(|| self.device.poll(wait))) {
            Ok(Ok(_)) => self.check(),
            Ok(Err(cause)) => self.fail(cause),
            Err(_) => self.fail("the driver failed during a wait"),
        }
    }

    #[cfg(test)]
    pub fn destroy(&self) {
        self.device.destroy();
    }
}

fn binding_limit() -> Result<usize> {
    let Some(text) = std::env::var_os(LIMIT_VARIABLE).filter(|text| !text.is_empty()) else {
        return Ok(usize::MAX);
    };
    let bytes = text.to_str().and_then(|text| text.trim().parse().ok()).unwrap_or(0);
    ensure!(
        bytes >= SMALLEST_BINDING,
        InvalidInput,
        "{LIMIT_VARIABLE} is {text:?}; give a number of bytes from {SMALLEST_BINDING} up, or unset it"
    );
    Ok(bytes)
}
