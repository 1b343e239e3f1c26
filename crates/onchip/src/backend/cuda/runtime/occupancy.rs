//! How many of a kernel's blocks a multiprocessor holds.
#![allow(unsafe_code)]

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR;

use super::driver::{call, output, outside_capture};
use super::gpu::{Function, Gpu};
use crate::error::Result;
use crate::spec::Occupancy;

impl Gpu {
    /// The driver counts the registers that the compiler used, which no plan knows.
    pub fn occupancy(&self, function: Function) -> Result<Occupancy> {
        let Function { handle, threads, shared_bytes, .. } = function;
        let _entered = self.enter()?;
        // SAFETY: the kernel is loaded in the current context, and each call writes one integer.
        let (blocks, most_threads) = outside_capture(|| unsafe {
            let device = output(|device| call!(cuCtxGetDevice(device)))?;
            let limit = CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR;
            let blocks = output(|blocks| {
                call!(cuOccupancyMaxActiveBlocksPerMultiprocessor(
                    blocks,
                    handle,
                    threads as i32,
                    shared_bytes as usize
                ))
            })?;
            Ok((blocks, output(|value| call!(cuDeviceGetAttribute(value, limit, device)))?))
        })?;
        Ok(Occupancy {
            threads: threads as usize,
            blocks: Some(blocks as usize),
            fraction: Some(f64::from(blocks) * f64::from(threads) / f64::from(most_threads)),
        })
    }
}
