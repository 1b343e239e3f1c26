//! The passes built on `backward.cuh`, and their candidates.

use onchip_plan::{Buffer, Element, Tensor};

use super::matrices::{MAX_REGISTERS, WARP_THREADS, matrix, width};
use crate::backend::cuda::pass::{Candidate, Job, Pass, Request, Tiling, option_registers};
use crate::backend::cuda::program::{Block, Declarations, Source};
use crate::error::Result;
use crate::spec::AttentionSpec;
use crate::tensor::DType;

const KEYS: Source = Source { name: "mma_backward_keys", text: include_str!("backward_keys.cu") };
const QUERIES: Source =
    Source { name: "mma_backward_queries", text: include_str!("backward_queries.cu") };
const BIAS: Source = Source { name: "mma_backward_bias", text: include_str!("backward_bias.cu") };
const ROUND: Source = Source { name: "mma_round_queries", text: include_str!("round_queries.cu") };

/// Addresses, counters, statistics and operands on their way to the tensor cores.
const FIXED_REGISTERS: usize = 60;
/// A multiprocessor has full registers for this many. In two blocks, one computes while the other waits.
const RESIDENT_WARPS: usize = 8;

#[derive(Clone, Copy, PartialEq)]
enum Kernel {
    Keys { adds_queries: bool },
    Queries,
    Bias,
}

#[derive(Clone, Copy)]
struct Shape {
    rows: usize,
    columns: usize,
    warps: usize,
    /// Of the columns.
    stages: usize,
}

const fn shape(rows: usize, columns: usize, warps: usize, stages: usize) -> Shape {
    Shape { rows, columns, warps, stages }
}

/// Best first.
const SHAPES: [Shape; 12] = [
    shape(128, 32, 4, 2),
    shape(128, 128, 8, 2),
    shape(128, 64, 8, 2),
    shape(128, 64, 8, 1),
    shape(64, 64, 8, 2),
    shape(64, 64, 8, 1),
    shape(64, 32, 8, 2),
    shape(64, 32, 8, 1),
    shape(32, 32, 8, 2),
    shape(32, 32, 8, 1),
    shape(32, 16, 8, 1),
    shape(16, 16, 8, 1),
];

pub(super) fn passes(request: &Request<'_>) -> Result<Vec<Pass>> {
    if request.spec.deterministic {
        return Ok(vec![
            pass(request, "d_q", Kernel::Queries)?,
            pass(request, "d_k, d_v", Kernel::Keys { adds_queries: false })?,
        ]);
    }
    let all = pass(request, "d_q, d_k, d_v", Kernel::Keys { adds_queries: true })?;
    Ok(vec![all, request.first_fit("rounding", [rounding(request.spec)])?])
}

pub(crate) fn bias_gradient(request: &Request<'_>) -> Result<Pass> {
    pass(request, "d_bias", Kernel::Bias)
}

fn pass(request: &Request<'_>, computes: &'static str, kernel: Kernel) -> Result<Pass> {
    // Large tiles only make the code longer without tensor cores, and leave a small bias too few blocks.
    let most_rows =
        if request.spec.dtype == DType::F32 || kernel == Kernel::Bias { 64 } else { usize::MAX };
    let shapes = SHAPES
        .into_iter()
        .filter(|shape| shape.rows <= most_rows && (kernel != Kernel::Bias || shape.stages == 1));
    request.first_fit(computes, shapes.map(|shape| candidate(request.spec, kernel, shape)))
}

/// How warps share out one product: so many down, so many across.
#[derive(Clone, Copy)]
struct Share {
    down: usize,
    across: usize,
    /// Sums that each thread holds.
    sums: usize,
}

impl Share {
    /// Uses as many warps as it can, on pieces as square as they can be, which read the fewest operands.
    fn new(height: usize, width: usize, warps: usize) -> Self {
        let cuts =
            |length: usize| (1..=warps).filter(move |parts| length.is_multiple_of(16 * parts));
        let grids = cuts(height).flat_map(|down| cuts(width).map(move |across| (down, across)));
        let best = grids
            .filter(|(down, across)| down * across <= warps)
            .min_by_key(|(down, across)| (warps - down * across, height / down + width / across));
        let (down, across) = best.unwrap_or((1, 1));
        Self { down, across, sums: height * width / (down * across * WARP_THREADS) }
    }

    fn declare(self, name: &str, declarations: Declarations) -> Declarations {
        declarations
            .int(&format!("{name}_DOWN"), self.down)
            .int(&format!("{name}_ACROSS"), self.across)
    }
}

fn candidate(spec: &AttentionSpec, kernel: Kernel, shape: Shape) -> Candidate {
    let Shape { rows, columns, warps, stages } = shape;
    let tiling = Tiling { rows, columns, key_major: matches!(kernel, Kernel::Keys { .. }) };
    let (queries, keys) = (tiling.queries(), tiling.keys());
    let (head_width, value_width) = (width(spec.head_dim), width(spec.value_dim));
    let [query_stages, key_stages] =
        if tiling.key_major { [stages as u64, 1] } else { [1, stages as u64] };
    // Step 0 is the loop over tiles; step 1 is what follows it.
    let mut buffers = vec![
        matrix("q", spec, queries, head_width).stages(query_stages).live(0..1),
        matrix("d_out", spec, queries, value_width).stages(query_stages).live(0..1),
        matrix("k", spec, keys, head_width).stages(key_stages).live(0..1),
        matrix("v", spec, keys, value_width).stages(key_stages).live(0..1),
    ];
    let of_scores = |name| matrix(name, spec, queries, keys).live(0..1);
    let shares = [(queries, keys), (queries, head_width), (keys, head_width), (keys, value_width)];
    let [scores, d_q, d_k, d_v] = shares.map(|(height, width)| Share::new(height, width, warps));
    let working = 2 * scores.sums + option_registers(spec, scores.sums);
    let (source, job, registers) = match kernel {
        Kernel::Keys { adds_queries } => {
            buffers.extend(["weights", "d_scores"].map(of_scores));
            let job = if adds_queries {
                Job::MmaAddingQueries { width: head_width }
            } else {
                Job::Mma { slices: 1 }
            };
            (KEYS, job, d_k.sums + d_v.sums + working.max(if adds_queries { d_q.sums } else { 0 }))
        }
        Kernel::Queries => {
            buffers.push(of_scores("d_scores"));
            (QUERIES, Job::Mma { slices: 1 }, d_q.sums + working)
        }
        Kernel::Bias => {
            buffers.push(
                Buffer::new(
                    "sums",
                    Tensor::new(Element::F32, [queries as u64, keys as u64]).pad(1),
                )
                .live(1..2),
            );
            (BIAS, Job::BiasGradient, scores.sums + working)
        }
    };
    let declarations = Declarations::default()
        .int("HEAD_WIDTH", head_width)
        .int("VALUE_WIDTH", value_width)
        .flag("ADDS_D_Q", kernel == Kernel::Keys { adds_queries: true });
    let shares = [("SCORE", scores), ("D_Q", d_q), ("D_K", d_k), ("D_V", d_v)];
    Candidate {
        source,
        job,
        tiling,
        block: Block { threads: warps * WARP_THREADS, resident: RESIDENT_WARPS / warps },
        traits: format!("{warps} warps, {stages} {}", if stages == 1 { "stage" } else { "stages" }),
        declarations: shares
            .into_iter()
            .fold(declarations, |all, (name, share)| share.declare(name, all)),
        buffers,
        registers: (FIXED_REGISTERS + registers, MAX_REGISTERS),
    }
}

fn rounding(spec: &AttentionSpec) -> Candidate {
    const WARPS: usize = 4;
    Candidate {
        source: ROUND,
        job: Job::Mma { slices: 1 },
        tiling: Tiling { rows: 16 * WARPS, columns: width(spec.head_dim), key_major: false },
        block: Block { threads: WARPS * WARP_THREADS, resident: 1 },
        traits: format!("{WARPS} warps"),
        declarations: Declarations::default().int("HEAD_WIDTH", width(spec.head_dim)),
        buffers: Vec::new(),
        registers: (FIXED_REGISTERS, MAX_REGISTERS),
    }
}
