//! One card: its context, what it is, and the kernels loaded on it. It lives as long as the process.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::CUdevice_attribute as Attribute;
use cudarc::driver::sys::{self, CUfunction_attribute};
use onchip_plan::Target;

use super::counters::{Counters, permanent_zeros};
use super::driver::{self, call, output, outside_capture};
use super::pins::Pins;
use crate::backend::lazy::LazyMap;
use crate::error::{Result, ensure, error};

/// Freed memory up to this much stays in the pool, so that a loop of calls does not go to the system.
const POOL_KEEPS: u64 = 1 << 30;
const BLANK_BYTES: usize = 256;

pub(crate) struct Gpu {
    pub ordinal: usize,
    pub name: String,
    pub target: Target,
    pub multiprocessors: usize,
    pub memory_bytes: usize,
    pub l2_bytes: usize,
    /// A few readable zeros, which stand in for a tensor with no elements.
    pub blank: u64,
    context: sys::CUcontext,
    pub(super) own_stream: sys::CUstream,
    pub(super) pool: Option<sys::CUmemoryPool>,
    pub(super) counters: Mutex<Counters>,
    pins: Mutex<Pins<Allocation>>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Gpu {}
// SAFETY: as above.
unsafe impl Sync for Gpu {}

/// An address to free, and the stream whose work must be over first.
pub(super) struct Allocation(pub u64, pub sys::CUstream);

/// A loaded kernel with the block that it was compiled for.
#[derive(Clone, Copy)]
pub(crate) struct Function {
    pub(super) handle: sys::CUfunction,
    pub(super) threads: u32,
    pub shared_bytes: u32,
    pub(super) starts_early: bool,
    pub(super) cluster: u32,
}

impl Function {
    /// Lets a kernel that waits by itself for the one before it start before that one ends, where the card can.
    pub fn starting_early(self, gpu: &Gpu) -> Self {
        // Earlier drivers cannot capture such a launch.
        let can = gpu.target.compute_capability() >= Some((9, 0))
            && driver::version().is_ok_and(|version| version >= (12, 3));
        Self { starts_early: can, ..self }
    }

    /// Runs each `blocks` neighbouring blocks at once, within reach of each other's shared memory.
    pub fn in_clusters(self, blocks: usize) -> Self {
        Self { cluster: blocks as u32, ..self }
    }
}

// SAFETY: as for `Gpu`; modules are never unloaded.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

/// Keeps a card's context current on this thread, and then gives the thread back any that it had.
pub(crate) struct Entered {
    pushed: bool,
}

impl Drop for Entered {
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: pops the context that `enter` pushed.
            let _ = unsafe { output(|popped| call!(cuCtxPopCurrent_v2(popped))) };
        }
    }
}

impl Gpu {
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        static OPENED: LazyMap<usize, &'static Gpu> = LazyMap::new();
        driver::version()?;
        let count = driver::device_count();
        ensure!(
            ordinal < count,
            DeviceUnavailable,
            "there is no cuda:{ordinal}: the driver reports {count} GPUs; use a lower number, or the cpu device"
        );
        OPENED.get(ordinal, || Ok(Box::leak(Box::new(Self::open(ordinal)?))))
    }

    fn open(ordinal: usize) -> Result<Self> {
        // SAFETY: the driver has started, and each call writes only the output that it is given.
        unsafe {
            let device = output(|device| call!(cuDeviceGet(device, ordinal as i32)))?;
            let ask = |what| {
                output(|value| call!(cuDeviceGetAttribute(value, what, device)))
                    .map(|value| value as u32)
            };
            let mut name = [0; 256];
            call!(cuDeviceGetName(name.as_mut_ptr(), 255, device))?;
            let target = Target::cuda(
                ask(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                ask(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            )
            .with_bytes_per_block(
                ask(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?.into(),
            )
            .with_reserved_bytes(
                ask(Attribute::CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK)?.into(),
            )
            .with_multiprocessor(
                ask(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?.into(),
                ask(Attribute::CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR)?,
                ask(Attribute::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?,
            );
            let mut gpu = Self {
                ordinal,
                name: CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned(),
                target,
                multiprocessors: ask(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
                memory_bytes: output(|bytes| call!(cuDeviceTotalMem_v2(bytes, device)))?,
                l2_bytes: ask(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize,
                context: output(|context| call!(cuDevicePrimaryCtxRetain(context, device)))?,
                blank: 0,
                own_stream: null_mut(),
                pool: None,
                counters: Mutex::default(),
                pins: Mutex::default(),
            };
            let _entered = gpu.enter()?;
            gpu.blank = permanent_zeros(BLANK_BYTES)?;
            outside_capture(|| {
                call!(cuStreamCreate(
                    &raw mut gpu.own_stream,
                    sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32
                ))?;
                if ask(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0 {
                    gpu.pool = Some(create_pool(device)?);
                }
                Ok(())
            })?;
            Ok(gpu)
        }
    }

    pub fn enter(&self) -> Result<Entered> {
        // SAFETY: the context is retained for good.
        unsafe {
            let current = output(|current| call!(cuCtxGetCurrent(current)))?;
            // A thread with no context may keep the first card's, which is what CUDA's runtime would give it.
            let stays = current.is_null() && self.ordinal == 0;
            let pushed = current != self.context && !stays;
            if stays {
                call!(cuCtxSetCurrent(self.context))?;
            } else if pushed {
                call!(cuCtxPushCurrent_v2(self.context))?;
            }
            Ok(Entered { pushed })
        }
    }

    /// Whether so many bytes, each read once, should be the first to leave L2. Asking for that costs 2% of the
    /// bandwidth, which is more than it can save on several times the size of L2.
    pub fn should_evict_first(&self, bytes: usize) -> bool {
        bytes < 6 * self.l2_bytes
    }

    /// Keeps whatever allocation holds `address` until [`unpin`](Self::unpin).
    pub(super) fn pin(&self, address: u64) {
        self.pins().pin(address);
    }

    pub(super) fn unpin(&self, addresses: &[u64]) {
        let free = self.pins().unpin(addresses);
        free.into_iter().for_each(|allocation| self.free(allocation));
    }

    /// Frees an allocation of `bytes` once nothing is pinned in it.
    ///
    /// # Safety
    /// The allocation must be the caller's, who never uses it again.
    pub(super) unsafe fn release(&self, allocation: Allocation, bytes: usize) {
        let free = self.pins().release(allocation.0..allocation.0 + bytes as u64, allocation);
        free.into_iter().for_each(|allocation| self.free(allocation));
    }

    fn free(&self, Allocation(address, stream): Allocation) {
        let Ok(_entered) = self.enter() else { return };
        // A garbage collector may get here in the middle of another stream's capture.
        // SAFETY: `release` was given the allocation, which either way is freed only after the work that uses it.
        let _ = outside_capture(|| unsafe {
            match self.pool {
                Some(_) => call!(cuMemFreeAsync(address, stream)),
                None => {
                    call!(cuStreamSynchronize(stream)).and_then(|()| call!(cuMemFree_v2(address)))
                }
            }
        });
    }

    fn pins(&self) -> MutexGuard<'_, Pins<Allocation>> {
        self.pins.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Loads the kernel `entry` from a CUBIN that NVRTC made.
    pub fn load(
        &self,
        cubin: &[u8],
        entry: &str,
        threads: u32,
        shared_bytes: u32,
    ) -> Result<Function> {
        let entry =
            CString::new(entry).map_err(|_| error!(Compile, "{entry:?} is no kernel name"))?;
        let _entered = self.enter()?;
        // SAFETY: the image is whole, as the compiler or a checksum has shown, and the name ends in a zero.
        outside_capture(|| unsafe {
            let module = output(|module| call!(cuModuleLoadData(module, cubin.as_ptr().cast())))?;
            let handle =
                output(|function| call!(cuModuleGetFunction(function, module, entry.as_ptr())))?;
            let most_shared = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            call!(cuFuncSetAttribute(handle, most_shared, shared_bytes as i32))?;
            Ok(Function { handle, threads, shared_bytes, starts_early: false, cluster: 1 })
        })
    }
}

/// A pool of our own, since the default one belongs to the whole process.
fn create_pool(device: sys::CUdevice) -> Result<sys::CUmemoryPool> {
    // SAFETY: zero is the default of every property but the two set here before the struct is read. They are
    // written in place because the location's fields are named differently from one CUDA version to the next.
    unsafe {
        let mut properties = std::mem::MaybeUninit::<sys::CUmemPoolProps>::zeroed();
        let properties = properties.as_mut_ptr();
        (&raw mut (*properties).allocType)
            .write(sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED);
        let on_device = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32;
        (&raw mut (*properties).location).cast::<[i32; 2]>().write([on_device, device]);
        let pool = output(|pool| call!(cuMemPoolCreate(pool, properties)))?;
        let mut keeps = POOL_KEEPS;
        call!(cuMemPoolSetAttribute(
            pool,
            sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
            (&raw mut keeps).cast()
        ))?;
        Ok(pool)
    }
}
