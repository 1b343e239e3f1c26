//! Stands in for the CUDA back end in a build without it.

use std::sync::Arc;

use super::Backend;
use crate::error::{Result, error};
use crate::spec::DeviceOptions;

pub(crate) fn device_count() -> usize {
    0
}

pub(crate) fn open(_ordinal: usize, _options: &DeviceOptions) -> Result<Arc<dyn Backend>> {
    Err(error!(
        DeviceUnavailable,
        "this build has no CUDA back end; turn on onchip's `cuda` feature"
    ))
}
