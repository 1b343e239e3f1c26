//! The kernels of one opened device: chosen, compiled and loaded when first needed.

use std::sync::Arc;

use onchip_plan::Target;

use super::choose::{self, choose};
use super::layer::{Product, ProductKernel, Streaming};
use super::pass::{Job, Pass};
use super::program::Program;
use super::runtime::{Function, Gpu};
use super::support::Support;
use crate::backend::lazy::{Lazy, LazyMap};
use crate::error::{Result, error};
use crate::spec::{AttentionSpec, DeviceOptions, KernelInfo};

pub(crate) struct Kernels {
    gpu: &'static Gpu,
    pub options: DeviceOptions,
    /// The card under the limits of `options`.
    pub target: Target,
    variants: LazyMap<AttentionSpec, Arc<Variant>>,
    support: LazyMap<Support, Function>,
    alone: LazyMap<Support, (Arc<KernelInfo>, Function)>,
    join_splits: Lazy<Function>,
    products: LazyMap<Product, Arc<[(ProductKernel, Loadable)]>>,
    streaming: LazyMap<Streaming, (Arc<KernelInfo>, Function)>,
}

/// A kernel that is loaded when it is first chosen.
pub(crate) struct Loadable {
    pub info: Arc<KernelInfo>,
    function: Lazy<Function>,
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
            alone: LazyMap::new(),
            join_splits: Lazy::new(),
            products: LazyMap::new(),
            streaming: LazyMap::new(),
        }
    }

    pub fn variant(&self, spec: &AttentionSpec) -> Result<Arc<Variant>> {
        self.variants.get(*spec, || {
            let choice = choose(spec, &self.target, &self.options, false)?;
            let shared_bytes =
                choice.passes.iter().map(|pass| pass.program.plan.shared_bytes() as usize).max();
            let info = Arc::new(KernelInfo::new(choice.name(spec), choice.family, shared_bytes));
            let variant = Variant {
                info,
                passes: choice.passes.into_iter().map(|pass| (pass, Lazy::new())).collect(),
            };
            self.load_together(
                variant.passes.iter().filter(|(pass, _)| pass.job != Job::BiasGradient),
            )?;
            let loaded = variant.passes.iter().filter_map(|(_, function)| function.built());
            if let Some(&function) = loaded.max_by_key(|function| function.shared_bytes) {
                self.describe(&variant.info, function);
            }
            Ok(Arc::new(variant))
        })
    }

    pub fn function(&self, (pass, function): &(Pass, Lazy<Function>)) -> Result<Function> {
        function.get(|| self.load(&pass.program)).copied()
    }

    pub fn support(&self, support: Support) -> Result<Function> {
        self.support.get(support, || self.load(&support.program(&self.gpu.target)?))
    }

    /// A small kernel that is a whole call, and so has a report.
    pub fn alone(&self, support: Support) -> Result<(Arc<KernelInfo>, Function)> {
        self.alone.get(support, || {
            let program = support.program(&self.gpu.target)?;
            let function = self.load(&program)?;
            self.common(format!("{support:?}").to_lowercase(), &program, function)
        })
    }

    /// Kept apart, since every step of decoding asks for it.
    pub fn join_splits(&self) -> Result<Function> {
        let load = || Ok(self.support(Support::JoinSplits)?.starting_early(self.gpu));
        self.join_splits.get(load).copied()
    }

    /// Every kernel that can do `product`; there is at least one.
    pub fn products(&self, product: Product) -> Result<Arc<[(ProductKernel, Loadable)]>> {
        self.products.get(product, || {
            let kernels = product.kernels(&self.target, &self.options)?.into_iter();
            let loadable = |kernel: ProductKernel| {
                let info = info(kernel.name.clone(), kernel.shape.family, &kernel.program);
                (kernel, Loadable { info, function: Lazy::new() })
            };
            Ok(kernels.map(loadable).collect())
        })
    }

    /// Loads a kernel that waits by itself for the one before it.
    pub fn early(&self, loadable: &Loadable, program: &Program) -> Result<Function> {
        let load =
            || Ok(self.describe(&loadable.info, self.load(program)?.starting_early(self.gpu)));
        loadable.function.get(load).copied()
    }

    pub fn streaming(&self, kernel: Streaming) -> Result<(Arc<KernelInfo>, Function)> {
        self.streaming.get(kernel, || {
            let program = kernel.program(&self.target)?;
            let function = self.load(&program)?.starting_early(self.gpu);
            self.common(kernel.name(), &program, function)
        })
    }

    /// Describes a kernel that every family shares.
    fn common(
        &self,
        name: String,
        program: &Program,
        function: Function,
    ) -> Result<(Arc<KernelInfo>, Function)> {
        let info = info(name, choose::families(&self.target, &self.options)?[0], program);
        self.describe(&info, function);
        Ok((info, function))
    }

    /// Adds what only a loaded kernel tells. If the driver will not say, reports go without it.
    fn describe(&self, info: &KernelInfo, function: Function) -> Function {
        if let Ok(occupancy) = self.gpu.occupancy(function) {
            let _ = info.occupancy.set(occupancy);
        }
        function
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
            // Most trials lose, and would only fill the cache.
            let cubin =
                if self.options.picks.is_empty() { unit.cubin()? } else { unit.compile()?.cubin };
            self.gpu.load(
                &cubin,
                unit.name,
                program.block.threads as u32,
                program.plan.shared_bytes() as u32,
            )
        })
    }
}

fn info(name: String, family: &'static str, program: &Program) -> Arc<KernelInfo> {
    Arc::new(KernelInfo::new(name, family, Some(program.plan.shared_bytes() as usize)))
}
