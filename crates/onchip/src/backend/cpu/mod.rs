//! The CPU back end.

mod memory;

use std::time::{Duration, Instant};

use super::{Backend, Memory};
use crate::error::{Result, error};
use crate::spec::call::{Action, Backward, Forward, Merge};
use crate::spec::{AttentionSpec, Ceilings, DeviceInfo, DeviceOptions, Report};
use crate::tensor::{DType, Location};

pub(crate) struct Cpu {
    info: DeviceInfo,
}

impl Cpu {
    pub fn open(_options: &DeviceOptions) -> Result<Self> {
        Ok(Self { info: DeviceInfo::default() })
    }
}

impl Backend for Cpu {
    fn location(&self) -> Location {
        Location::Host
    }

    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(memory::HostMemory::zeroed(bytes)?))
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        let start = Instant::now();
        work()?;
        Ok(start.elapsed())
    }

    fn measure_ceilings(&self, _dtype: DType) -> Result<Ceilings> {
        Err(error!(Unsupported, "this build has no CPU kernels"))
    }

    fn warm(&self, _spec: &AttentionSpec) -> Result<Report> {
        Err(error!(Unsupported, "this build has no CPU kernels"))
    }

    fn attention(&self, _call: &Forward, _action: Action) -> Result<Report> {
        Err(error!(Unsupported, "this build has no CPU kernels"))
    }

    fn attention_backward(&self, _call: &Backward, _action: Action) -> Result<Report> {
        Err(error!(Unsupported, "this build has no CPU kernels"))
    }

    fn merge(&self, _call: &Merge) -> Result<()> {
        Err(error!(Unsupported, "this build has no CPU kernels"))
    }
}
