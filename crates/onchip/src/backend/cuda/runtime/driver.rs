//! Starting the driver, and its errors.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::sync::OnceLock;

use cudarc::driver::result::DriverError;
use cudarc::driver::sys::{CUresult, CUstreamCaptureMode};

use crate::error::{Error, Result, ensure, error};

/// The oldest CUDA version whose driver has every call used here.
const OLDEST: (u32, u32) = (12, 0);

/// Calls the driver and turns a failure into an error. The caller vouches for the arguments.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::backend::cuda::runtime::driver::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
pub(super) use call;

pub(super) fn check(call: &str, result: CUresult) -> Result<()> {
    result.result().map_err(|failure| explain(call, failure))
}

#[cold]
pub(super) fn explain(call: &str, failure: DriverError) -> Error {
    let text = failure.error_string().map_or("unknown error".into(), |text| text.to_string_lossy());
    match failure.0 {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
            error!(OutOfMemory, "the GPU is out of memory; free some or use smaller tensors")
        }
        _ => error!(Driver, "the CUDA driver failed in {call}: {text}"),
    }
}

/// The value that a driver call writes through its first argument.
///
/// # Safety
/// `call` must write the value whenever it succeeds.
pub(super) unsafe fn output<T>(call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    call(value.as_mut_ptr())?;
    // SAFETY: the call succeeded.
    Ok(unsafe { value.assume_init() })
}

/// Runs set-up or clean-up that a CUDA graph capture in progress would otherwise forbid.
pub(super) fn outside_capture<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the call swaps `mode` with this thread's.
    let mut swap = || unsafe { call!(cuThreadExchangeStreamCaptureMode(&raw mut mode)) };
    swap()?;
    let result = work();
    swap().and(result)
}

/// Starts the driver if need be, and gives the CUDA version that it supports.
pub(crate) fn version() -> Result<(u32, u32)> {
    static STARTED: OnceLock<Result<(u32, u32)>> = OnceLock::new();
    STARTED.get_or_init(start).clone()
}

/// cudarc panics without the library, and its own test for it is gone once another crate, such as candle, has
/// it link to the driver.
fn is_installed() -> bool {
    let names: &[&str] =
        if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so.1", "libcuda.so"] };
    // SAFETY: this only loads NVIDIA's driver.
    names.iter().any(|&name| unsafe { libloading::Library::new(name) }.is_ok())
}

fn start() -> Result<(u32, u32)> {
    ensure!(
        is_installed(),
        DeviceUnavailable,
        "CUDA is not available: no NVIDIA driver (libcuda) was found; install one, or use the cpu device"
    );
    // SAFETY: the call writes one integer.
    let number =
        unsafe { output(|number| call!(cuDriverGetVersion(number))) }.map_err(unusable)? as u32;
    let (major, minor) = (number / 1000, number % 1000 / 10);
    ensure!(
        (major, minor) >= OLDEST,
        DeviceUnavailable,
        "the NVIDIA driver supports only CUDA {major}.{minor}; update it to one for {}.{} or later, or use the cpu device",
        OLDEST.0,
        OLDEST.1
    );
    // SAFETY: no pointers are involved.
    unsafe { call!(cuInit(0)) }.map_err(unusable)?;
    Ok((major, minor))
}

fn unusable(cause: Error) -> Error {
    error!(
        DeviceUnavailable,
        "CUDA is not available ({cause}); check the card with nvidia-smi, or use the cpu device"
    )
}

pub(crate) fn device_count() -> usize {
    // SAFETY: the driver has started, and the call writes one integer.
    let count = version().and_then(|_| unsafe { output(|count| call!(cuDeviceGetCount(count))) });
    count.map_or(0, |count| count as usize)
}
