//! The candidates for `forward.cu`.

use onchip_plan::Buffer;

use super::matrices::{MAX_REGISTERS, WARP_THREADS, matrix, width};
use crate::backend::cuda::pass::{Candidate, Job, Pass, Request, Tiling, option_registers, pairs};
use crate::backend::cuda::program::{Block, Declarations, Source};
use crate::error::Result;
use crate::spec::AttentionSpec;
use crate::tensor::DType;

const SOURCE: Source = Source { name: "mma_forward", text: include_str!("forward.cu") };

/// Addresses, counters, the softmax's state and operands on their way to the tensor cores.
const FIXED_REGISTERS: usize = 60;
/// The widest slice of the values whose sums one warp can hold.
const MAX_SLICE: usize = 256;
const ASSIGNMENT_BYTES: u64 = 64;

#[derive(Clone, Copy)]
struct Shape {
    rows: usize,
    columns: usize,
    warps: usize,
    resident: usize,
    rows_in_registers: bool,
}

const fn shape(
    rows: usize,
    columns: usize,
    warps: usize,
    resident: usize,
    rows_in_registers: bool,
) -> Shape {
    Shape { rows, columns, warps, resident, rows_in_registers }
}

/// Best first. A warp with 32 rows reads each key and value half as often as one with 16.
const SHAPES: [Shape; 11] = [
    shape(128, 128, 4, 2, false),
    shape(128, 64, 4, 2, true),
    shape(128, 64, 4, 2, false),
    shape(128, 32, 4, 2, false),
    shape(128, 64, 8, 1, true),
    shape(128, 64, 8, 1, false),
    shape(128, 32, 8, 1, false),
    shape(64, 32, 4, 1, false),
    shape(64, 16, 4, 1, false),
    shape(32, 16, 2, 1, false),
    shape(16, 16, 1, 1, false),
];

/// Without tensor cores, larger tiles only make the code longer.
const F32_SHAPES: [Shape; 5] = [
    shape(64, 32, 4, 2, false),
    shape(64, 32, 4, 1, false),
    shape(64, 16, 4, 1, false),
    shape(32, 16, 2, 1, false),
    shape(16, 16, 1, 1, false),
];

pub(super) fn pass(request: &Request<'_>) -> Result<Pass> {
    let shapes = if request.spec.dtype == DType::F32 { &F32_SHAPES[..] } else { &SHAPES };
    let blocks = [(64, 4, 2), (128, 4, 2), (128, 8, 1), (256, 8, 1)];
    let others = pairs(pairs(blocks, [32, 64, 128]), [false, true])
        .filter(|_| request.spec.dtype != DType::F32)
        .map(|(((rows, warps, resident), columns), held)| {
            shape(rows, columns, warps, resident, held)
        });
    let build = |shape| candidate(request.spec, shape);
    request.first_fit_or("out", shapes.iter().copied().map(build), others.map(build))
}

fn candidate(spec: &AttentionSpec, shape: Shape) -> Candidate {
    let Shape { rows, columns, warps, resident, rows_in_registers } = shape;
    let slices = spec.value_dim.div_ceil(MAX_SLICE);
    let (head_width, value_width) = (width(spec.head_dim), width(spec.value_dim.div_ceil(slices)));
    // Step 0 copies q and the first keys; step 1 is the loop, which has no use for a q that is in registers.
    let buffers = vec![
        matrix("q", spec, rows, head_width).live(0..if rows_in_registers { 1 } else { 2 }),
        matrix("k", spec, columns, head_width).live(0..2),
        matrix("v", spec, columns, value_width).live(1..2),
        matrix("weights", spec, if spec.dtype == DType::F32 { rows } else { 0 }, columns)
            .live(1..2),
        Buffer::bytes("assignment", ASSIGNMENT_BYTES).align(8),
    ];
    let fragments = rows / warps / 16;
    let held = if rows_in_registers { head_width / 4 } else { 0 };
    let registers = FIXED_REGISTERS
        + usize::from(spec.window) * 2 * fragments
        + fragments * (value_width / 2 + columns / 2 + held)
        + option_registers(spec, fragments * columns / 2);
    Candidate {
        source: SOURCE,
        job: Job::Mma { slices },
        tiling: Tiling { rows, columns, key_major: false },
        block: Block { threads: warps * WARP_THREADS, resident },
        traits: format!(
            "{warps} warps{}",
            if rows_in_registers { ", rows in registers" } else { "" }
        ),
        declarations: Declarations::default()
            .int("HEAD_WIDTH", head_width)
            .int("VALUE_WIDTH", value_width)
            .flag("ROWS_IN_REGISTERS", rows_in_registers),
        buffers,
        registers: (registers, MAX_REGISTERS),
    }
}
