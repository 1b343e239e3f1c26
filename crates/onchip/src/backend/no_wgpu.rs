//! Stands in for the wgpu back end in a build without it.

use std::sync::Arc;

use super::Backend;
use crate::error::{Result, error};
use crate::spec::DeviceOptions;

pub(crate) fn device_count() -> usize {
    0
}

pub(crate) fn first_real_gpu() -> Option<usize> {
    None
}

pub(crate) fn open(_ordinal: usize, _options: &DeviceOptions) -> Result<Arc<dyn Backend>> {
    Err(error!(
        DeviceUnavailable,
        "this build has no wgpu back end; turn on onchip's `wgpu` feature"
    ))
}
