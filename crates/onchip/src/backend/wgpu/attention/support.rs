//! The kernels around the main ones. Each has one variant, which reads every type at run time.

use super::kernels::{
    BLOCKS, COLUMNS, FRAGMENTS, GRADIENTS, HIDDEN, PAGES, PRODUCTS, SCORES, SEQUENCES, TURNED,
    product_buffers,
};
use super::problem::Problem;
use crate::backend::wgpu::kernels::Kernel;
use crate::backend::wgpu::launch::Grid;
use crate::backend::wgpu::shader::{Access, ROPE, Shader, exchange};
use crate::backend::wgpu::tier::Tier;
use crate::error::Result;
use crate::tensor::KvFormat;

pub(super) const THREADS: usize = 64;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Support {
    Queries,
    Join,
    Append,
    Salts,
    Statistics,
    SinkGradient,
    BiasGradient,
}

/// The grid of a kernel built on `blocks.wgsl`, each of whose elements reads so many others.
pub(super) fn block_grid([batch, tokens, heads, size]: [usize; 4], reads: usize) -> Grid {
    let blocks = size.div_ceil(KvFormat::BLOCK);
    Grid::new([batch, tokens, heads, blocks], 64 * KvFormat::BLOCK * reads)
        .cells_per_group(THREADS / KvFormat::BLOCK)
}

impl Kernel for Support {
    fn shader(&self, tier: &Tier) -> Result<Shader> {
        let new =
            |name, sources: &[&'static str]| Shader::new::<Problem>(name, tier, THREADS, sources);
        let mut buffers = vec![exchange(THREADS).live(1..2)];
        let shader = match self {
            Self::Queries => {
                new("queries", &[ROPE, SEQUENCES, BLOCKS, TURNED, include_str!("queries.wgsl")])
                    .write("out", Access::Words)
                    .read(&["x", "lengths", "query_offsets", "key_offsets", "q_factor", "k_factor"])
            }
            Self::Join => new("join", &[SEQUENCES, HIDDEN, BLOCKS, include_str!("join.wgsl")])
                .write("out", Access::Bits)
                .write("lse", Access::Words)
                .read(&["parts", "sinks", "v_factor", "query_offsets"])
                .read_if(false, &["lengths", "key_offsets"]),
            Self::Append => new(
                "append",
                &[ROPE, SEQUENCES, PAGES, BLOCKS, TURNED, include_str!("append.wgsl")],
            )
            .write("codes", Access::Bits)
            .write("scales", Access::Bits)
            .read(&["x", "table", "lengths", "query_offsets", "factor"])
            .read_if(false, &["key_offsets"]),
            Self::Salts => {
                return Ok(new("salts", &[include_str!("salts.wgsl")])
                    .write("salts", Access::Words)
                    .read(&["seed"]));
            }
            Self::Statistics => new("statistics", &[HIDDEN, include_str!("statistics.wgsl")])
                .write("statistics", Access::Words)
                .read(&["out", "d_out", "lse", "d_lse"]),
            Self::SinkGradient => {
                new("sink_gradient", &[HIDDEN, include_str!("sink_gradient.wgsl")])
                    .write("d_sinks", Access::Bits)
                    .read(&["statistics", "sinks"])
            }
            Self::BiasGradient => {
                let (rows, main) = (THREADS / 2, include_str!("bias_gradient.wgsl"));
                buffers.extend(product_buffers(rows));
                new(
                    "bias_gradient",
                    &[SEQUENCES, HIDDEN, SCORES, FRAGMENTS, PRODUCTS, GRADIENTS, main],
                )
                .describe(String::new(), [rows, COLUMNS])
                .write("sums", Access::Words)
                .read(&["q", "k", "v", "d_out", "bias", "mask", "statistics", "slopes", "salts"])
                .read(&["query_offsets", "key_offsets"])
                .read_if(false, &["lengths"])
                .number("ROWS", rows)
                .flag("GENERAL", true)
            }
        };
        shader.reducing().plan(buffers)
    }
}
