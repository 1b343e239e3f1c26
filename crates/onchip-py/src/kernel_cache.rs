//! The compiled kernels on disk.

use std::path::PathBuf;

use onchip::AttentionSpec;
use onchip::{cuda, kernel_cache as cache};
use pyo3::prelude::*;

use crate::device::{Device, Limits, options};
use crate::error::Result;
use crate::plan::Chip;
use crate::report::Report;

/// Where a variant is got ready: on an open device, or for a chip under the Python half's `Limits`.
#[derive(FromPyObject)]
pub enum Destination {
    Open(Py<Device>),
    Absent(Chip, Limits),
}

impl Destination {
    pub fn warm(&self, py: Python<'_>, spec: &AttentionSpec) -> Result<Report> {
        let report = match self {
            Self::Open(device) => py.detach(|| device.get().0.warm(spec)),
            Self::Absent(chip, limits) => {
                let target = chip.target()?;
                let options = options(limits)?;
                py.detach(|| {
                    let explanation = cuda::explain(spec, &target, &options)?;
                    explanation.fill_cache().map(|()| explanation.report())
                })
            }
        };
        Ok(report?.into())
    }
}

/// The folder of the compiled kernels.
#[pyfunction]
pub fn cache_directory() -> Option<PathBuf> {
    cache::directory()
}

/// The name, file and size of each compiled kernel, which are removed if `clear`.
#[pyfunction]
pub fn cache_entries(clear: bool) -> Result<Vec<(String, PathBuf, u64)>> {
    let entries = if clear { cache::clear() } else { cache::entries() }?;
    Ok(entries.into_iter().map(|entry| (entry.name, entry.path, entry.bytes)).collect())
}

/// Allows or forbids every later compile.
#[pyfunction]
pub fn allow_compiling(allowed: bool) {
    cuda::allow_compiling(allowed);
}
