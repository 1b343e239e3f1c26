//! The pipelines of one opened device, each built when it is first needed.

use std::fmt::Debug;
use std::sync::Arc;

use super::runtime::{Gpu, Pipeline};
use super::shader::Shader;
use super::tier::Tier;
use crate::backend::lazy::LazyMap;
use crate::error::Result;

/// All that decides a shader's text, given a tier. Its `Debug` form names it in the cache.
pub(crate) trait Kernel: Debug {
    fn shader(&self, tier: &Tier) -> Result<Shader>;
}

pub(crate) struct Kernels {
    pub gpu: Arc<Gpu>,
    pub tier: Tier,
    pipelines: LazyMap<String, Arc<Pipeline>>,
}

impl Kernels {
    pub fn new(gpu: Arc<Gpu>, tier: Tier) -> Self {
        Self { gpu, tier, pipelines: LazyMap::new() }
    }

    pub fn get(&self, kernel: &dyn Kernel) -> Result<Arc<Pipeline>> {
        let build = || Ok(Arc::new(self.gpu.compile(kernel.shader(&self.tier)?)?));
        self.pipelines.get(format!("{kernel:?}"), build)
    }
}
