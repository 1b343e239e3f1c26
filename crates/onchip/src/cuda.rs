//! CUDA kernels without a GPU: which one a chip would get, which others fit, and compiling them.
//!
//! ```
//! use onchip::{AttentionSpec, DType, DeviceOptions};
//!
//! let spec = AttentionSpec::new(DType::BF16, 128).causal(true);
//! let explanation = onchip::cuda::explain(&spec, &"sm_90".parse()?, &DeviceOptions::new())?;
//! assert_eq!(explanation.family(), "hopper");
//! assert!(explanation.kernels()[0].plan().shared_bytes() <= 227 * 1024);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::sync::Arc;

use onchip_plan::{Plan, Target};

use crate::backend::cuda::choose::{self, choose};
use crate::backend::cuda::compiler::Unit;
pub use crate::backend::cuda::compiler::{Usage, add_search_root, allow_compiling};
use crate::backend::cuda::pass::Pass;
use crate::backend::cuda::program::Program;
use crate::backend::cuda::support::Support;
use crate::backend::cuda::tuning;
use crate::error::Result;
use crate::spec::{AttentionSpec, DeviceOptions, KernelInfo, Report};

/// The kernels that a spec gets on a chip, and why.
#[derive(Clone, Debug)]
pub struct Explanation {
    family: &'static str,
    name: String,
    kernels: Vec<Kernel>,
    rejected: Vec<(String, String)>,
    spec: AttentionSpec,
    target: Target,
}

/// One kernel of an [`Explanation`].
#[derive(Clone, Debug)]
pub struct Kernel {
    pass: Pass,
    target: Target,
}

/// Chooses kernels exactly as a device of this kind, opened with `options`, would.
pub fn explain(
    spec: &AttentionSpec,
    target: &Target,
    options: &DeviceOptions,
) -> Result<Explanation> {
    spec.check()?;
    let target = choose::limited(target, options);
    let choice = choose(spec, &target, options, true)?;
    let name = choice.name(spec);
    let kernels =
        choice.passes.into_iter().map(|pass| Kernel { pass, target: target.clone() }).collect();
    Ok(Explanation {
        family: choice.family,
        name,
        kernels,
        rejected: choice.rejected,
        spec: *spec,
        target,
    })
}

/// Stores the [picks](DeviceOptions::pick) of `options` in the [kernel cache](crate::kernel_cache), in place
/// of any earlier ones. Devices of this kind that are opened later, under the same limits and by the same
/// release, use them for `spec`. With no picks, they go back to the defaults.
pub fn remember(spec: &AttentionSpec, target: &Target, options: &DeviceOptions) -> Result<()> {
    tuning::remember(spec, explain(spec, target, options)?.target(), options)
}

/// Compiles CUDA C++ that includes no header, as onchip compiles its own, and reports on it.
pub fn compile(source: &str, target: &Target) -> Result<Usage> {
    Ok(Unit { name: "source", source, headers: Vec::new(), target }.compile()?.usage)
}

impl Explanation {
    /// The family that won.
    pub fn family(&self) -> &str {
        self.family
    }

    /// What [`Report::kernel`](crate::Report::kernel) would say.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What [`Device::warm`](crate::Device::warm) would return.
    pub fn report(&self) -> Report {
        let shared_bytes =
            self.kernels.iter().map(|kernel| kernel.plan().shared_bytes() as usize).max();
        let info = KernelInfo::new(self.name.clone(), self.family, shared_bytes);
        Report { kernel: Arc::new(info), scratch_bytes: 0 }
    }

    /// The chip, under the limits of the options.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// The kernels, in the order that they run.
    pub fn kernels(&self) -> &[Kernel] {
        &self.kernels
    }

    /// The other families, each with the reason that it lost.
    pub fn rejected(&self) -> &[(String, String)] {
        &self.rejected
    }

    /// Puts every kernel that a call may need in the [kernel cache](crate::kernel_cache).
    pub fn fill_cache(&self) -> Result<()> {
        let support: Vec<Program> = Support::beside(&self.spec)
            .map(|support| support.program(&self.target))
            .collect::<Result<_>>()?;
        for program in self.kernels.iter().map(|kernel| &kernel.pass.program).chain(&support) {
            let unit = program.unit(&self.target);
            let entry = unit.cache_entry()?;
            if entry.load().is_none() {
                entry.store(&unit.compile()?.cubin)?;
            }
        }
        Ok(())
    }
}

impl Kernel {
    /// The name under which a profiler shows it.
    pub fn name(&self) -> &str {
        self.pass.program.source.name
    }

    /// The tensors that it computes.
    pub fn computes(&self) -> &str {
        self.pass.computes
    }

    /// Its tiles and stages, in words.
    pub fn label(&self) -> &str {
        &self.pass.label
    }

    /// The queries and keys of one tile.
    pub fn tile(&self) -> (usize, usize) {
        (self.pass.tiling.queries(), self.pass.tiling.keys())
    }

    /// The threads of one block.
    pub fn threads(&self) -> usize {
        self.pass.program.block.threads
    }

    /// Where its buffers lie in shared memory.
    pub fn plan(&self) -> &Plan {
        &self.pass.program.plan
    }

    /// The other tilings, each with the reason that it lost.
    pub fn rejected(&self) -> &[(String, String)] {
        &self.pass.rejected
    }

    /// The label of every kernel that fits and could be [picked](DeviceOptions::pick) in its place. The
    /// first is the default.
    pub fn choices(&self) -> &[String] {
        &self.pass.choices
    }

    /// Compiles it, past the cache, to learn what it uses.
    pub fn compile(&self) -> Result<Usage> {
        Ok(self.pass.program.unit(&self.target).compile()?.usage)
    }
}
