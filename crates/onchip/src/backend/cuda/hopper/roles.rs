//! What every kernel built on `roles.cuh` declares: its warpgroups and its rings of buffers.

use std::collections::BTreeSet;

use onchip_plan::{Buffer, Swizzle, Tensor, Type};

use super::wgmma;
use crate::backend::cuda::pass::{
    Candidate, Job, Tiling, element, option_registers, pairs, sums_rounded_weights,
};
use crate::backend::cuda::program::{Block, Declarations, Source};
use crate::spec::AttentionSpec;
use crate::tensor::DType;

pub(crate) const GROUP_ROWS: usize = 64;
pub(crate) const PANEL_BYTES: usize = 128;
/// Of a 16-bit type.
pub(crate) const PANEL_COLUMNS: usize = PANEL_BYTES / 2;
/// The length of the token axis in a packed tensor's map.
pub(crate) const PACKED_AXIS: u64 = 1 << 30;
const GROUP_THREADS: usize = 128;
/// Room for a `Tile`, and how many are queued: one being written out, one begun, and one to spare.
const TILE_BYTES: u64 = 48;
const QUEUED_TILES: usize = 3;

/// The choices that set one candidate apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Shape {
    /// Computing warpgroups.
    pub groups: usize,
    pub columns: usize,
    /// Stages of the streamed q or k, and of the streamed v or d_out.
    pub stages: [usize; 2],
    pub rows_in_registers: bool,
}

pub(super) const fn shape(
    groups: usize,
    columns: usize,
    stages: [usize; 2],
    rows_in_registers: bool,
) -> Shape {
    Shape { groups, columns, stages, rows_in_registers }
}

/// Every shape that is worth timing, with columns in steps of `step`.
pub(super) fn every_shape(step: usize) -> impl Iterator<Item = Shape> {
    let columns = (48..=256).filter(move |columns: &usize| columns.is_multiple_of(step));
    pairs(pairs(columns, [2, 3]), [[2, 2], [3, 2], [3, 3], [4, 4]]).flat_map(
        |((columns, groups), stages)| {
            [false, true].map(|held| shape(groups, columns, stages, held))
        },
    )
}

/// Whether no option takes registers, which the tightest shapes cannot spare.
pub(super) fn is_plain(spec: &AttentionSpec) -> bool {
    option_registers(spec, GROUP_ROWS) == 0
}

/// The widths of q and k, and of v and out, in whole steps of `wgmma`.
pub(super) fn widths(spec: &AttentionSpec) -> [usize; 2] {
    [
        spec.head_dim.next_multiple_of(32 / input_dtype(spec).size()),
        spec.value_dim.next_multiple_of(16),
    ]
}

fn input_dtype(spec: &AttentionSpec) -> DType {
    if spec.fp8_queries { DType::F8E4M3 } else { spec.dtype }
}

/// A buffer with stages, and a "full" and an "empty" barrier for each.
pub(crate) fn ring(name: &str, stage: impl Into<Type>, stages: usize) -> [Buffer; 2] {
    [
        Buffer::new(name, stage).align(PANEL_BYTES as u64).stages(stages as u64),
        Buffer::barriers(format!("{name}_barriers"), 2 * stages as u64),
    ]
}

pub(super) fn tile(spec: &AttentionSpec, height: usize, width: usize) -> Tensor {
    Tensor::new(element(input_dtype(spec)), [height as u64, width as u64]).swizzle(Swizzle::B128)
}

impl Shape {
    /// Registers for the loading warpgroup and for each computing one, out of what the block starts with.
    fn registers(self, spec: &AttentionSpec) -> (usize, usize) {
        match self.groups {
            3 => (32, 160),
            // Finding a packed tile, or a block of widened values, takes the loader more than 24.
            _ if spec.packed || sums_rounded_weights(spec) => (40, 232),
            _ => (24, 240),
        }
    }

    pub fn candidate(
        self,
        spec: &AttentionSpec,
        source: Source,
        key_major: bool,
        declarations: Declarations,
        mut buffers: Vec<Buffer>,
        registers: usize,
    ) -> Candidate {
        let Self { groups, columns, stages, rows_in_registers } = self;
        let [head_width, value_width] = widths(spec);
        let (loader_registers, computer_registers) = self.registers(spec);
        // FP8, and the backward pass with narrow heads, are short of arithmetic, not of order.
        let takes_turns = !spec.fp8_queries && (!spec.backward || head_width > PANEL_COLUMNS);
        buffers.extend(ring("tiles", Type::bytes(TILE_BYTES), QUEUED_TILES));
        buffers.push(Buffer::barriers("nearly_loaded", 1));
        let declarations = declarations
            .int("PACKED_AXIS", PACKED_AXIS)
            .int("GROUPS", groups)
            .int("HEAD_WIDTH", head_width)
            .int("VALUE_WIDTH", value_width)
            .flag("ROWS_IN_REGISTERS", rows_in_registers)
            .flag("TAKES_TURNS", takes_turns)
            .int("LOADER_REGISTERS", loader_registers)
            .int("COMPUTER_REGISTERS", computer_registers);
        let products = BTreeSet::from([columns, head_width, value_width]);
        let held = if rows_in_registers { ", rows in registers" } else { "" };
        Candidate {
            source,
            job: Job::Hopper,
            tiling: Tiling { rows: groups * GROUP_ROWS, columns, key_major },
            block: Block { threads: (groups + 1) * GROUP_THREADS, resident: 1 },
            traits: format!("{}+{} stages{held}", stages[0], stages[1]),
            declarations: products.into_iter().fold(declarations, |all, width| {
                all.text(wgmma::wrappers(input_dtype(spec), width))
            }),
            buffers,
            registers: (registers, computer_registers),
        }
    }
}
