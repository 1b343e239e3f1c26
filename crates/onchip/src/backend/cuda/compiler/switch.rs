//! The switch that turns a compile into an error, for servers that must never wait for one.

use std::env;
use std::sync::{Mutex, PoisonError};

use crate::backend::disk;
use crate::error::{Result, error};

const VARIABLE: &str = "ONCHIP_NO_COMPILE";

static ALLOWED: Mutex<Option<bool>> = Mutex::new(None);

/// With `false`, any later compile in this process is an error of kind
/// [`Compile`](crate::ErrorKind::Compile). Kernels in the cache still load.
///
/// Until this is called, compiling is allowed unless `ONCHIP_NO_COMPILE` is set, and not to `0`.
pub fn allow_compiling(allowed: bool) {
    *ALLOWED.lock().unwrap_or_else(PoisonError::into_inner) = Some(allowed);
}

pub(super) fn check(kernel: &str) -> Result<()> {
    let by_variable = || env::var_os(VARIABLE).is_some_and(|text| !text.is_empty() && text != "0");
    let switch = match *ALLOWED.lock().unwrap_or_else(PoisonError::into_inner) {
        Some(false) => "allow_compiling",
        None if by_variable() => VARIABLE,
        _ => return Ok(()),
    };
    let folder = disk::directory().map_or("a folder".into(), |path| path.display().to_string());
    Err(error!(
        Compile,
        "this variant of {kernel} would have to be compiled, which {switch} has switched off; \
         warm it into {folder} with the same onchip and NVRTC, or switch compiling on"
    ))
}
