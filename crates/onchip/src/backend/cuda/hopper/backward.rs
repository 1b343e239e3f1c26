//! The passes of `backward.cu`, and their candidates.

use std::ops::RangeInclusive;

use onchip_plan::Type;

use super::roles::{GROUP_ROWS, Shape, every_shape, is_plain, ring, shape, tile, widths};
use crate::backend::cuda::pass::{Candidate, Pass, Request, option_registers};
use crate::backend::cuda::program::{Declarations, Source};
use crate::error::Result;
use crate::spec::AttentionSpec;

const SOURCE: Source = Source { name: "hopper_backward", text: include_str!("backward.cu") };

/// Addresses and counters. Rows that are queries hold their statistics too.
const FIXED_REGISTERS: usize = 24;

/// With fewer, two passes are quicker than one. With more, rounding the weights and their gradients together spills.
const COLUMNS_FOR_BOTH: RangeInclusive<usize> = 32..=96;

/// Which gradients a pass sums.
#[derive(Clone, Copy)]
struct Sums {
    name: &'static str,
    key_major: bool,
    head: bool,
    value: bool,
}

const QUERIES: Sums = Sums { name: "d_q", key_major: false, head: true, value: false };
const KEYS_AND_VALUES: Sums = Sums { name: "d_k, d_v", key_major: true, head: true, value: true };
const KEYS: Sums = Sums { name: "d_k", key_major: true, head: true, value: false };
const VALUES: Sums = Sums { name: "d_v", key_major: true, head: false, value: true };

/// Three warpgroups load each block for more rows, which saves the power that long sequences are short of.
const NARROW: Shape = shape(3, 64, [4, 4], false);
/// With narrow heads, the pass for both sums is short of shared memory's bandwidth.
const HELD: Shape = shape(2, 96, [2, 2], true);

/// Best first.
const SHAPES: [Shape; 14] = [
    shape(3, 96, [4, 4], false),
    NARROW,
    shape(2, 128, [3, 3], false),
    shape(2, 128, [3, 2], false),
    HELD,
    shape(2, 96, [2, 2], false),
    shape(2, 80, [3, 3], false),
    shape(2, 64, [4, 4], false),
    shape(2, 64, [3, 2], false),
    shape(2, 64, [2, 3], false),
    shape(2, 48, [4, 4], false),
    shape(2, 48, [2, 2], false),
    shape(2, 32, [3, 3], false),
    shape(2, 16, [4, 4], false),
];

pub(super) fn passes(request: &Request<'_>) -> Result<Vec<Pass>> {
    let pass = |sums: Sums| {
        let is_both = sums.head && sums.value;
        let build = |shape: Shape| {
            (!is_both || COLUMNS_FOR_BOTH.contains(&shape.columns))
                .then(|| candidate(request.spec, sums, shape))
        };
        // These two leave no registers for options, or for another pass.
        let suits = |shape: &Shape| match *shape {
            NARROW => is_plain(request.spec) && !sums.key_major,
            HELD => is_plain(request.spec) && is_both,
            _ => true,
        };
        let ranked = SHAPES.into_iter().filter(suits);
        let others = every_shape(16);
        request.first_fit_or(sums.name, ranked.filter_map(build), others.filter_map(build))
    };
    let mut passes = vec![pass(QUERIES)?];
    // Wide heads leave no registers for both sums, so the scores are computed once more.
    match pass(KEYS_AND_VALUES) {
        Ok(both) => passes.push(both),
        Err(_) => passes.extend([pass(KEYS)?, pass(VALUES)?]),
    }
    Ok(passes)
}

fn candidate(spec: &AttentionSpec, sums: Sums, shape: Shape) -> Candidate {
    let Shape { groups, columns, stages, .. } = shape;
    let [head_width, value_width] = widths(spec);
    let [row_heads, row_values, column_heads, column_values] =
        if sums.key_major { ["k", "v", "q", "d_out"] } else { ["q", "d_out", "k", "v"] };
    let row_value_width = if sums.head { value_width } else { 0 };
    let statistics_bytes = if sums.key_major { 2 * size_of::<f32>() * columns } else { 0 };
    let buffers = [
        ring(row_heads, tile(spec, GROUP_ROWS, head_width), groups),
        ring(row_values, tile(spec, GROUP_ROWS, row_value_width), groups),
        ring(column_heads, tile(spec, columns, head_width), stages[0]),
        ring(column_values, tile(spec, columns, value_width), stages[1]),
        ring("statistics", Type::bytes(statistics_bytes as u64), stages[0]),
    ];
    let scores = columns / 2;
    let registers = FIXED_REGISTERS
        + usize::from(!sums.key_major) * 4
        + usize::from(shape.rows_in_registers) * (head_width + row_value_width) / 4
        + scores
        + option_registers(spec, scores)
        + usize::from(sums.head) * (head_width / 2 + scores)
        + usize::from(sums.value) * (value_width / 2 + scores / if sums.head { 5 } else { 2 });
    let declarations =
        Declarations::default().flag("HEAD_GRADIENT", sums.head).flag("VALUE_GRADIENT", sums.value);
    shape.candidate(spec, SOURCE, sums.key_major, declarations, buffers.concat(), registers)
}
