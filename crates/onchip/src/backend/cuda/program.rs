//! One kernel, specialised: its source, the declarations generated for it, and its plan.

use std::fmt::{Display, Write};

use onchip_plan::{Buffer, Language, Plan, Planner, Target};

use super::compiler::Unit;
use super::parameters;
use crate::error::{Result, error};

/// A kernel's `.cu` file, under the name that the kernel gets.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Source {
    pub name: &'static str,
    pub text: &'static str,
}

macro_rules! headers {
    ($($folder:literal / $file:literal),* $(,)?) => { [$(($file, include_str!(concat!($folder, "/", $file)))),*] };
}

const HEADERS: &[(&str, &str)] = &headers![
    "cache" / "assignment.cuh",
    "cache" / "formats.cuh",
    "cache" / "joining.cuh",
    "cache" / "partials.cuh",
    "cache" / "places.cuh",
    "cache" / "queries.cuh",
    "cache" / "stages.cuh",
    "cache" / "stream.cuh",
    "common" / "base.cuh",
    "common" / "dropout.cuh",
    "common" / "fragment.cuh",
    "common" / "gradients.cuh",
    "common" / "rope.cuh",
    "common" / "scores.cuh",
    "common" / "softmax.cuh",
    "common" / "tiles.cuh",
    "hopper" / "barriers.cuh",
    "hopper" / "boxes.cuh",
    "hopper" / "fp8.cuh",
    "hopper" / "pages.cuh",
    "hopper" / "panels.cuh",
    "hopper" / "products.cuh",
    "hopper" / "roles.cuh",
    "hopper" / "value_blocks.cuh",
    "layer" / "chunks.cuh",
    "layer" / "results.cuh",
    "layer" / "weights.cuh",
    "mma" / "backward.cuh",
    "mma" / "matrices.cuh",
    "mma" / "query_sums.cuh",
    "mma" / "swizzled.cuh",
];

const PRELUDE: &str = "\
#pragma once
#define INLINE __device__ __forceinline__
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
";

/// CUDA declarations that specialise a kernel.
#[derive(Clone, Debug, Default)]
pub(crate) struct Declarations(String);

impl Declarations {
    pub fn int(self, name: &str, value: impl Display) -> Self {
        self.text(format_args!("constexpr int {name} = {value};"))
    }

    pub fn flag(self, name: &str, value: bool) -> Self {
        self.text(format_args!("constexpr bool {name} = {value};"))
    }

    pub fn text(mut self, text: impl Display) -> Self {
        let _ = writeln!(self.0, "{text}");
        self
    }
}

/// How a kernel is launched.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Block {
    pub threads: usize,
    /// How many the compiler must leave room for on a multiprocessor.
    pub resident: usize,
}

/// Places a block's buffers, or says why the chip cannot hold them.
pub(crate) fn fit_block(
    target: &Target,
    block: Block,
    buffers: Vec<Buffer>,
    memory_reuse: bool,
) -> Result<Plan, String> {
    let threads = block.threads as u32;
    let planner = Planner::new(target).block(threads, None).reuse(memory_reuse).buffers(buffers);
    let plan = planner.solve().map_err(|cause| match cause.shortfall() {
        Some(bytes) => format!("needs {bytes} more bytes of shared memory"),
        None => cause.to_string(),
    })?;
    let blocks = target.occupancy(plan.shared_bytes(), threads, None).blocks() as usize;
    if blocks < block.resident {
        return Err(format!(
            "needs {} blocks on a multiprocessor, and shared memory holds {blocks}",
            block.resident
        ));
    }
    Ok(plan)
}

#[derive(Clone, Debug)]
pub(crate) struct Program {
    pub source: Source,
    pub block: Block,
    pub plan: Plan,
    generated: String,
}

impl Program {
    pub fn new(source: Source, block: Block, declarations: &Declarations, plan: Plan) -> Self {
        let Block { threads, resident } = block;
        let generated = format!(
            "{PRELUDE}#define KERNEL extern \"C\" __global__ void __launch_bounds__({threads}, {resident}) {}\n\
             constexpr int THREADS = {threads};\n{}{}{}",
            source.name,
            parameters::declarations(),
            plan.constants(Language::Cuda),
            declarations.0
        );
        Self { source, block, plan, generated }
    }

    /// For a small kernel, which has only one way to be built.
    pub fn planned(
        source: Source,
        threads: usize,
        declarations: &Declarations,
        buffers: Vec<Buffer>,
        target: &Target,
    ) -> Result<Self> {
        let block = Block { threads, resident: 1 };
        let plan = fit_block(target, block, buffers, true)
            .map_err(|reason| error!(Unsupported, "the kernel {} {reason}", source.name))?;
        Ok(Self::new(source, block, declarations, plan))
    }

    pub fn unit<'a>(&'a self, target: &'a Target) -> Unit<'a> {
        // Only what it includes, so that a change to another header leaves its cache entry valid.
        let mut headers = Vec::new();
        add_included(self.source.text, &mut headers);
        headers.push(("generated.cuh", &self.generated));
        Unit { name: self.source.name, source: self.source.text, headers, target }
    }
}

fn add_included(text: &str, found: &mut Vec<(&str, &str)>) {
    for name in text.lines().filter_map(|line| line.strip_prefix("#include \"")?.strip_suffix('"'))
    {
        if let Some(&header) = HEADERS.iter().find(|header| header.0 == name)
            && found.iter().all(|known| known.0 != name)
        {
            found.push(header);
            add_included(header.1, found);
        }
    }
}
