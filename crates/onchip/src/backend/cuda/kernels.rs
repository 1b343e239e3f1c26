//! The kernels of one opened device: chosen, compiled and loaded when first needed.

use std::sync::Arc;

use onchip_plan::Target;

use super::choose::{self, choose};
use super::lazy::{Lazy, LazyMap};
use super::pass::{Job, Pass};
use super::program::Program;
use super::runtime::{Function, Gpu};
use super::support::Support;
use crate::error::{Result, error};
use crate::spec::{AttentionSpec, DeviceOptions, KernelInfo};

pub(crate) struct Kernels {
    gpu: &'static Gpu,
    options: DeviceOptions,
    /// The card under the limits of `options`.
    pub target: Target,
    variants: LazyMap<AttentionSpec, Arc<Variant>>,
    support: LazyMap<Support, Function>,
}

/// The passes that serve one spec.
pub(crate) struct Variant {
    pub info: Arc<KernelInfo>,
    pub passes: Vec<(Pass, Lazy<Function>)>,
}

impl Kernels {
    pub fn new(gpu: &'static Gpu, options: &DeviceOptions) -> Self {
        let target = choose::limited(&gpu.target, options);
        Self {
            gpu,
            options: options.clone(),
            target,
            variants: LazyMap::new(),
            support: LazyMap::new(),
        }
    }

    pub fn variant(&self, spec: &AttentionSpec) -> Result<Arc<Variant>> {
        self.variants.get(*spec, || {
            let choice = choose(spec, &self.target, &self.options, false)?;
            let shared_bytes =
                choice.passes.iter().map(|pass| pass.program.plan.shared_bytes() as usize).max();
            let info = Arc::new(KernelInfo {
                name: choice.name(spec),
                family: choice.family,
                shared_bytes,
            });
            let variant = Variant {
                info,
                passes: choice.passes.into_iter().map(|pass| (pass, Lazy::new())).collect(),
            };
            self.load_together(
                variant.passes.iter().filter(|(pass, _)| pass.job != Job::BiasGradient),
            )?;
            Ok(Arc::new(variant))
        })
    }

    pub fn function(&self, (pass, function): &(Pass, Lazy<Function>)) -> Result<Function> {
        function.get(|| self.load(&pass.program)).copied()
    }

    pub fn support(&self, support: Support) -> Result<Function> {
        self.support.get(support, || self.load(&support.program(&self.gpu.target)?))
    }

    /// Compiles side by side, so that a backward pass takes no longer than its slowest kernel.
    fn load_together<'a>(
        &self,
        passes: impl Iterator<Item = &'a (Pass, Lazy<Function>)>,
    ) -> Result<()> {
        // The compiler recurses deeply, and the caller's stack may be small.
        const STACK_BYTES: usize = 16 << 20;
        std::thread::scope(|scope| {
            let spawn = |pass| {
                std::thread::Builder::new()
                    .stack_size(STACK_BYTES)
                    .spawn_scoped(scope, move || self.function(pass))
            };
            passes.map(spawn).collect::<Vec<_>>().into_iter().try_for_each(|thread| {
                let thread = thread.map_err(|cause| {
                    error!(Compile, "cannot start a thread to compile on: {cause}")
                })?;
                thread
                    .join()
                    .map_err(|_| error!(Compile, "a thread that compiled a kernel panicked"))?
                    .map(drop)
            })
        })
    }

    fn load(&self, program: &Program) -> Result<Function> {
        // Modules stay loaded, so devices that are opened again and again share them.
        static LOADED: LazyMap<(usize, String), Function> = LazyMap::new();
        let unit = program.unit(&self.target);
        LOADED.get((self.gpu.ordinal, unit.cache_entry()?.key().into()), || {
            self.gpu.load(
                &unit.cubin()?,
                unit.name,
                program.block.threads as u32,
                program.plan.shared_bytes() as u32,
            )
        })
    }
}
