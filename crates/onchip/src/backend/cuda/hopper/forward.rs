//! The candidates for `forward.cu`.

use onchip_plan::{Buffer, Type};

use super::roles::{GROUP_ROWS, Shape, every_shape, is_plain, ring, shape, tile, widths};
use super::wgmma;
use crate::backend::cuda::pass::{
    Candidate, Job, Pass, Request, Tiling, option_registers, sums_rounded_weights,
};
use crate::backend::cuda::program::{Block, Declarations, Source};
use crate::error::Result;
use crate::spec::AttentionSpec;
use crate::tensor::DType;

const SOURCE: Source = Source { name: "hopper_forward", text: include_str!("forward.cu") };

const TRANSPOSE: Source =
    Source { name: "hopper_transpose_values", text: include_str!("transpose_values.cu") };

/// The most keys whose FP8 products are summed on the tensor cores alone.
const PROMOTED_KEYS: usize = 1024;

/// The slots of a cache that TMA fetches at once, which divide every block of keys.
pub(crate) const PAGE_BOX_ROWS: usize = 16;

/// Addresses, counters and the softmax's state.
const FIXED_REGISTERS: usize = 32;

/// Best first.
const SHAPES: [Shape; 10] = [
    shape(3, 128, [3, 3], false),
    shape(3, 80, [3, 3], false),
    shape(2, 128, [3, 3], true),
    shape(2, 128, [2, 2], false),
    shape(2, 112, [2, 2], false),
    shape(2, 96, [2, 2], false),
    shape(2, 80, [2, 2], false),
    shape(2, 64, [2, 2], false),
    shape(2, 48, [2, 2], false),
    shape(2, 32, [2, 2], false),
];

/// FP8 products are so quick that what each block costs beyond them counts most.
const FP8_SHAPES: [Shape; 5] = [
    shape(2, 192, [2, 2], false),
    shape(2, 128, [3, 3], false),
    shape(2, 96, [2, 2], false),
    shape(2, 64, [2, 2], false),
    shape(2, 32, [2, 2], false),
];

pub(super) fn passes(request: &Request<'_>) -> Result<Vec<Pass>> {
    let spec = request.spec;
    if spec.cached {
        // Three computing warpgroups would leave too few registers for following a page table.
        let packed = Request { spec: &spec.packed(true), ..*request };
        let over_cache = |shape: Shape| {
            (shape.groups == 2)
                .then(|| Candidate { job: Job::HopperOverCache, ..candidate(packed.spec, shape) })
        };
        let (ranked, others) = (SHAPES.into_iter(), every_shape(PAGE_BOX_ROWS));
        let pass = packed.first_fit_or(
            "out",
            ranked.filter_map(over_cache),
            others.filter_map(over_cache),
        );
        return Ok(vec![pass?]);
    }
    let (shapes, step) = if spec.fp8_queries { (&FP8_SHAPES[..], 32) } else { (&SHAPES[..], 16) };
    let build = |shape| candidate(spec, shape);
    let ranked = shapes
        .iter()
        .copied()
        .filter(|shape| shape.groups == 2 || shape.columns == 128 || is_plain(spec));
    let attend = request.first_fit_or("out", ranked.map(build), every_shape(step).map(build))?;
    if !spec.fp8_queries {
        return Ok(vec![attend]);
    }
    Ok(vec![request.first_fit("transposed v", [transposing(spec, attend.tiling.columns)])?, attend])
}

/// See `value_blocks.cuh`.
fn summed_width(spec: &AttentionSpec) -> usize {
    widths(spec)[1] + 8 * usize::from(sums_rounded_weights(spec))
}

fn transposing(spec: &AttentionSpec, keys: usize) -> Candidate {
    let [_, width] = widths(spec);
    Candidate {
        source: TRANSPOSE,
        job: Job::TransposeValues { width: summed_width(spec) },
        tiling: Tiling { rows: keys, columns: 16, key_major: true },
        block: Block { threads: 192, resident: 1 },
        traits: "6 warps".into(),
        declarations: Declarations::default().int("VALUE_WIDTH", width),
        buffers: Vec::new(),
        registers: (0, 0),
    }
}

fn candidate(spec: &AttentionSpec, shape: Shape) -> Candidate {
    let [head_width, value_width] = widths(spec);
    let values: Type = match spec.fp8_queries {
        true => Type::bytes((shape.columns * summed_width(spec)) as u64),
        false => tile(spec, shape.columns, value_width).into(),
    };
    let buffers = [
        ring("q", tile(spec, GROUP_ROWS, head_width), shape.groups),
        ring("k", tile(spec, shape.columns, head_width), shape.stages[0]),
        ring("v", values, shape.stages[1]),
    ];
    // Each thread keeps its sums there, and four numbers more.
    let promoted = usize::from(spec.fp8_queries)
        * shape.groups
        * GROUP_ROWS
        * (value_width + 8)
        * size_of::<f32>();
    let mut buffers = buffers.concat();
    buffers.push(Buffer::bytes("promoted", promoted as u64).align(16));
    let scores = shape.columns / 2;
    let weights = if spec.fp8_queries { scores / 4 } else { scores / 2 };
    let held =
        usize::from(shape.rows_in_registers) * head_width / if spec.fp8_queries { 8 } else { 4 };
    let registers = FIXED_REGISTERS
        + summed_width(spec) / 2
        + scores
        + weights
        + held
        + option_registers(spec, scores);
    let mut declarations = Declarations::default()
        .int("PROMOTE_EVERY", PROMOTED_KEYS / shape.columns)
        .int("PAGE_BOX_ROWS", PAGE_BOX_ROWS)
        .int("HEAD_SIZE", if spec.cached { spec.head_dim } else { head_width })
        .int("VALUE_SIZE", if spec.cached { spec.value_dim } else { value_width })
        .text(format_args!("#define CACHED {}", u8::from(spec.cached)));
    if sums_rounded_weights(spec) {
        declarations = declarations.text(wgmma::wrappers(DType::F8E4M3, summed_width(spec)));
    }
    shape.candidate(spec, SOURCE, false, declarations, buffers, registers)
}
