//! The candidates for `forward.cu`.

use super::roles::{GROUP_ROWS, Shape, dev_shape, ring, shape, tile, widths};
use crate::backend::cuda::pass::{Candidate, Pass, Request, option_registers};
use crate::backend::cuda::program::{Declarations, Source};
use crate::error::Result;
use crate::spec::AttentionSpec;

const SOURCE: Source = Source { name: "hopper_forward", text: include_str!("forward.cu") };

/// Addresses, counters and the softmax's state.
const FIXED_REGISTERS: usize = 32;

/// Best first.
const SHAPES: [Shape; 9] = [
    shape(3, 128, [3, 3], false),
    shape(2, 128, [3, 3], true),
    shape(2, 128, [2, 2], false),
    shape(2, 112, [2, 2], false),
    shape(2, 96, [2, 2], false),
    shape(2, 80, [2, 2], false),
    shape(2, 64, [2, 2], false),
    shape(2, 48, [2, 2], false),
    shape(2, 32, [2, 2], false),
];

pub(super) fn pass(request: &Request<'_>) -> Result<Pass> {
    request.first_fit(
        "out",
        dev_shape("f").into_iter().chain(SHAPES).map(|shape| candidate(request.spec, shape)),
    )
}

fn candidate(spec: &AttentionSpec, shape: Shape) -> Candidate {
    let [head_width, value_width] = widths(spec);
    let buffers = [
        ring(
            "q",
            tile(spec, GROUP_ROWS, head_width),
            shape.groups * crate::backend::cuda::dev::knob("qs").map_or(1, |k| k[0]),
        ),
        ring("k", tile(spec, shape.columns, head_width), shape.stages[0]),
        ring("v", tile(spec, shape.columns, value_width), shape.stages[1]),
    ];
    let scores = shape.columns / 2;
    let held = if shape.rows_in_registers { head_width / 4 } else { 0 };
    let registers = FIXED_REGISTERS
        + value_width / 2
        + scores
        + scores / 2
        + held
        + option_registers(spec, scores);
    shape.candidate(spec, SOURCE, false, Declarations::default(), buffers.concat(), registers)
}
