//! The small kernels that every family shares.

use onchip_plan::{Buffer, Swizzle, Target, Tensor};

use super::hopper::{GROUP_ROWS, PANEL_COLUMNS, wgmma_wrappers};
use super::pass::element;
use super::program::{Declarations, Program, Source};
use crate::backend::type_codes::type_code;
use crate::error::Result;
use crate::spec::AttentionSpec;
use crate::tensor::DType;

pub(crate) const THREADS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Support {
    Relayout,
    ListTiles,
    RowStatistics,
    SinkGradient,
    Merge,
    JoinSplits,
    Append,
    TurnQueries,
    Ceiling(DType),
}

macro_rules! source {
    ($name:literal) => {
        Source { name: $name, text: include_str!(concat!($name, ".cu")) }
    };
}

impl Support {
    /// Those that some call of `spec` may need.
    pub fn beside(spec: &AttentionSpec) -> impl Iterator<Item = Self> {
        let needs = [
            (Self::Relayout, true),
            (Self::ListTiles, spec.packed || spec.cached),
            (Self::JoinSplits, spec.kv_format.is_some() || spec.decode_rows.is_some()),
            (Self::Append, spec.cached),
            (Self::TurnQueries, spec.cached && spec.decode_rows.is_none()),
            (Self::RowStatistics, spec.backward),
            (Self::SinkGradient, spec.backward),
        ];
        needs.into_iter().filter_map(|(support, needed)| needed.then_some(support))
    }

    pub fn program(self, target: &Target) -> Result<Program> {
        let for_each_thread = |name: &str| Buffer::bytes(name, 8 * THREADS as u64).align(8);
        let mut declarations = Declarations::default();
        let (source, buffers) = match self {
            Self::Relayout => (source!("relayout"), vec![]),
            Self::ListTiles => {
                let cursors = Buffer::bytes("cursors", 4 * (u64::from(u32::BITS) + 1)).align(4);
                (
                    source!("list_tiles"),
                    vec![for_each_thread("peaks").live(0..1), cursors.live(1..2)],
                )
            }
            Self::RowStatistics => (source!("row_statistics"), vec![]),
            Self::SinkGradient => (source!("sink_gradient"), vec![for_each_thread("sums")]),
            Self::Merge => (source!("merge"), vec![]),
            Self::JoinSplits => (source!("join_splits"), vec![]),
            Self::Append => (source!("append"), vec![]),
            Self::TurnQueries => (source!("turn_queries"), vec![]),
            Self::Ceiling(dtype) => {
                let ceiling = CeilingLoop::new(dtype, target);
                declarations = ceiling.declarations();
                (source!("ceiling"), ceiling.buffers())
            }
        };
        Program::planned(source, THREADS, &declarations, buffers, target)
    }
}

/// The loop of `ceiling.cu`.
pub(crate) struct CeilingLoop {
    dtype: DType,
    uses_wgmma: bool,
}

impl CeilingLoop {
    const SUMS: usize = 2 * GROUP_ROWS;
    const STEPS: usize = 8;

    pub fn new(dtype: DType, target: &Target) -> Self {
        Self {
            dtype,
            uses_wgmma: dtype != DType::F32 && target.compute_capability() == Some((9, 0)),
        }
    }

    /// A tensor core adds 16 products to each sum in a step.
    pub fn flops_per_block_and_round(&self) -> usize {
        2 * THREADS * Self::SUMS * Self::STEPS * if self.dtype == DType::F32 { 1 } else { 16 }
    }

    fn declarations(&self) -> Declarations {
        Declarations::default()
            .int("DTYPE", type_code(self.dtype))
            .int("SUMS", Self::SUMS)
            .int("STEPS", Self::STEPS)
            .text(format_args!("#define USES_WGMMA {}", u8::from(self.uses_wgmma)))
            .text(if self.uses_wgmma {
                wgmma_wrappers(self.dtype, 2 * Self::SUMS)
            } else {
                String::new()
            })
    }

    fn buffers(&self) -> Vec<Buffer> {
        let right = Tensor::new(element(self.dtype), [2 * Self::SUMS as u64, PANEL_COLUMNS as u64])
            .swizzle(Swizzle::B128);
        self.uses_wgmma.then(|| Buffer::new("right", right)).into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cuda::compiler::Nvrtc;

    #[test]
    fn all_compile_with_no_spills() {
        if Nvrtc::get().is_err() {
            return eprintln!("skipped: compiling the small CUDA kernels: no NVRTC");
        }
        let spec = AttentionSpec::new(DType::F16, 64).packed(true).backward(true);
        let others = [
            Support::Merge,
            Support::JoinSplits,
            Support::Append,
            Support::TurnQueries,
            Support::Ceiling(DType::BF16),
            Support::Ceiling(DType::F32),
        ];
        for support in Support::beside(&spec).chain(others) {
            for target in [Target::cuda(8, 0), Target::cuda(9, 0)] {
                let usage =
                    support.program(&target).unwrap().unit(&target).compile().unwrap().usage;
                assert_eq!((usage.spilled_bytes, usage.serialized), (0, false), "{support:?}");
            }
        }
    }
}
