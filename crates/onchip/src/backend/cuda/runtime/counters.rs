//! The counters from which persistent blocks take their tiles.
//!
//! A kernel leaves its counter at zero, so one serves every launch on a stream, and no launch pays for a
//! memset. A captured launch may be replayed on any stream, so it gets a counter to itself, for good.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ops::Range;

use cudarc::driver::sys;

use super::driver::{call, output, outside_capture};
use crate::error::Result;

const PAGE_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Counters {
    by_stream: HashMap<u64, u64>,
    unused: Range<u64>,
}

impl Counters {
    /// The counter of the stream with this id or, for `None`, a fresh one.
    pub fn get(&mut self, stream_id: Option<u64>) -> Result<u64> {
        if let Some(&counter) = stream_id.and_then(|id| self.by_stream.get(&id)) {
            return Ok(counter);
        }
        if self.unused.is_empty() {
            let page = permanent_zeros(PAGE_BYTES)?;
            self.unused = page..page + PAGE_BYTES as u64;
        }
        let counter = self.unused.start;
        self.unused.start += size_of::<u32>() as u64;
        self.by_stream.extend(stream_id.map(|id| (id, counter)));
        Ok(counter)
    }
}

/// Zeroed memory in the current context that is never freed, ready for any stream.
pub(super) fn permanent_zeros(bytes: usize) -> Result<u64> {
    // SAFETY: the memory and the stream are made here. The stream is new so as to wait for no one's work.
    outside_capture(|| unsafe {
        let address = output(|address| call!(cuMemAlloc_v2(address, bytes)))?;
        let stream = output(|stream| {
            call!(cuStreamCreate(stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))
        })?;
        let zeroed = call!(cuMemsetD8Async(address, 0, bytes, stream))
            .and_then(|()| call!(cuStreamSynchronize(stream)));
        call!(cuStreamDestroy_v2(stream)).and(zeroed).map(|()| address)
    })
}
