//! Aligned host memory whose allocation can fail without aborting.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::ptr::NonNull;

use crate::backend::Memory;
use crate::error::{Result, error};
use crate::spec::serving::Transfer;

const CACHE_LINE: usize = 64;

pub(super) struct HostMemory {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: it owns plain bytes, as a `Box<[u8]>` does.
unsafe impl Send for HostMemory {}
// SAFETY: as above.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    pub fn zeroed(bytes: usize) -> Result<Self> {
        let full = || {
            error!(
                OutOfMemory,
                "could not allocate {bytes} bytes of host memory; use smaller tensors"
            )
        };
        // Aligning by hand keeps the system's lazily zeroed pages, which a large alignment would forgo.
        let layout = Layout::array::<u8>(bytes.saturating_add(CACHE_LINE)).map_err(|_| full())?;
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or_else(full)?;
        Ok(Self { start, layout })
    }
}

impl Memory for HostMemory {
    fn address(&self) -> *mut u8 {
        self.start.as_ptr().map_addr(|address| address.next_multiple_of(CACHE_LINE))
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller has checked the range, and `self` is borrowed mutably.
        unsafe { self.address().add(offset).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller has checked the range, and `bytes` is borrowed mutably.
        unsafe {
            self.address().add(offset).copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len())
        };
        Ok(())
    }
}

pub(super) fn transfer(call: &Transfer) {
    // SAFETY: both ranges are those of live views, and the target is borrowed mutably.
    unsafe { call.to.copy_from_nonoverlapping(call.from, call.bytes) };
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        // SAFETY: allocated in `zeroed` with this layout.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) };
    }
}
