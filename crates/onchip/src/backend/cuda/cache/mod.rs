//! The candidates for `attend.cu`, which is the `mma` family's kernel for caches and for few queries.

use onchip_plan::Buffer;

use super::mma::{LINE_BYTES, MAX_REGISTERS, WARP_THREADS, matrix, width};
use super::pass::{
    CHUNK_BYTES, CacheJob, Candidate, Job, Pass, Request, Tiling, option_registers, pairs,
};
use super::program::{Block, Declarations, Source};
use crate::backend::type_codes::type_code;
use crate::error::Result;
use crate::spec::AttentionSpec;
use crate::tensor::{DType, KvFormat};

const SOURCE: Source = Source { name: "cache_attend", text: include_str!("attend.cu") };

const WARP_ROWS: usize = 16;
const MULTIPROCESSOR_REGISTERS: usize = 1 << 16;
/// Addresses, pages, the softmax's state and operands on their way to the tensor cores.
const FIXED_REGISTERS: usize = 84;
/// The widest slice of the values whose sums one warp can hold.
const MAX_SLICE: usize = 256;
/// The most keys that a block's teams take at once.
pub(super) const MAX_STEP: usize = 256;
/// The largest cluster that needs no special leave from the driver.
pub(super) const MAX_CLUSTER: usize = 8;
/// See `partials.cuh`.
const DESTINATION_BYTES: usize = 24;

#[derive(Clone, Copy, PartialEq)]
struct Shape {
    rows: usize,
    columns: usize,
    teams: usize,
    stages: usize,
    resident: usize,
}

const fn shape(rows: usize, columns: usize, teams: usize, stages: usize, resident: usize) -> Shape {
    Shape { rows, columns, teams, stages, resident }
}

const STREAMING: [Shape; 2] = [shape(16, 16, 8, 2, 1), shape(16, 16, 4, 3, 1)];

/// Best first, for each number of rows.
const SHAPES: [Shape; 18] = [
    shape(128, 64, 1, 2, 1),
    shape(128, 32, 1, 2, 1),
    shape(64, 64, 1, 2, 2),
    shape(64, 32, 1, 2, 2),
    shape(64, 32, 1, 2, 1),
    shape(64, 16, 1, 2, 1),
    shape(32, 32, 2, 2, 2),
    shape(32, 16, 2, 2, 2),
    shape(32, 16, 2, 2, 1),
    STREAMING[0],
    STREAMING[1],
    shape(16, 16, 4, 2, 3),
    shape(16, 16, 4, 3, 2),
    shape(16, 16, 4, 2, 2),
    shape(16, 16, 4, 2, 1),
    shape(16, 16, 2, 2, 1),
    shape(16, 16, 1, 2, 1),
    shape(16, 16, 1, 1, 1),
];

/// Whether only this kernel can serve `spec`, or does so better than one that gives each head its own tiles.
pub(super) fn suits(spec: &AttentionSpec) -> bool {
    // With plain tensors, a batch-invariant call must not change its kernel with the number of queries.
    let few_queries =
        spec.decode_rows.is_some() && !(spec.dropout || spec.batch_invariant || spec.packed);
    !spec.backward && (few_queries || (spec.kv_format.is_some() && !spec.is_fp8_prefill()))
}

pub(super) fn pass(request: &Request<'_>, computes: &'static str) -> Result<Pass> {
    let spec = request.spec;
    let most_rows = match spec.decode_rows {
        // How teams share the keys decides a sum's rounding.
        _ if spec.batch_invariant => WARP_ROWS,
        Some(rows) => rows,
        None if spec.dtype == DType::F32 => 64,
        None => usize::MAX,
    };
    let shapes = SHAPES.into_iter().filter(|shape| {
        shape.rows <= most_rows.max(WARP_ROWS) && (streams(spec) || !STREAMING.contains(shape))
    });
    let build =
        |shape: Shape| candidate(request, Shape { rows: shape.rows.min(most_rows), ..shape });
    let others = every_shape(most_rows.clamp(WARP_ROWS, 128));
    request.first_fit_or(computes, shapes.map(build), others.map(build))
}

/// Wide rows that need no work are read fastest by one block on a multiprocessor. Others need several, to hide
/// the arithmetic.
fn streams(spec: &AttentionSpec) -> bool {
    format(spec).code_dtype() == spec.dtype && spec.head_dim + spec.value_dim >= 256
}

/// Every shape of so many rows that is worth timing.
fn every_shape(rows: usize) -> impl Iterator<Item = Shape> {
    let teams = match rows / WARP_ROWS {
        1 => [4, 8],
        2 => [2, 1],
        _ => [1, 1],
    };
    let steps = pairs([16, 32, 64], teams).filter(|(columns, teams)| columns * teams <= MAX_STEP);
    pairs(pairs(steps, [2, 3, 4]), [1, 2, 3, 4]).map(
        move |(((columns, teams), stages), resident)| shape(rows, columns, teams, stages, resident),
    )
}

fn candidate(request: &Request<'_>, shape: Shape) -> Candidate {
    let spec = request.spec;
    let Shape { rows, columns, teams, stages, resident } = shape;
    let format = format(spec);
    let native = format.code_dtype() == spec.dtype;
    let slices = spec.value_dim.div_ceil(MAX_SLICE);
    // A slice's scales must start on a whole word.
    let slice = spec.value_dim.div_ceil(slices).next_multiple_of(if slices > 1 {
        2 * KvFormat::BLOCK
    } else {
        1
    });
    let (head_width, value_width) = (width(spec.head_dim), width(slice));
    let warps = rows.div_ceil(WARP_ROWS) * teams;
    let remainders = format.is_rotated() && spec.dtype != DType::F32;
    let query_rows = (rows * (1 + usize::from(remainders))).max(WARP_ROWS);
    // A cluster's join rounds unlike the one that batch invariance rests on. Only Hopper has run it.
    let clusters = rows <= WARP_ROWS
        && !spec.batch_invariant
        && request.target.compute_capability() == Some((9, 0));

    // Step 0 is the loop over keys and step 1 joins the results. A batch-invariant block may go round again.
    let codes = |name, width: usize| {
        let codes = format.codes_per_head(width) * format.code_dtype().size();
        let bytes = if spec.block_scales { format.bytes_per_head(width) } else { codes };
        let stage = Buffer::bytes(name, (columns * bytes.next_multiple_of(4)) as u64);
        stage.align(LINE_BYTES).stages((teams * stages) as u64).live(0..1)
    };
    let shared_rows =
        |name, rows: usize| floats(name, rows * (value_width + 8)).align(32).live(1..2);
    let buffers = vec![
        matrix("q", spec, query_rows, head_width).live(0..1 + u64::from(spec.batch_invariant)),
        codes("k", head_width),
        codes("v", value_width),
        matrix("dequantized", spec, if native { 0 } else { columns }, head_width.max(value_width))
            .stages(teams as u64)
            .live(0..1),
        matrix(
            "weights",
            spec,
            if spec.dtype == DType::F32 { warps * WARP_ROWS } else { 0 },
            columns,
        )
        .live(0..1),
        // One for each row, or for each pair of threads if there are more of those.
        floats("page_numbers", columns.max(warps / teams * WARP_THREADS / 2))
            .stages((teams * stages) as u64)
            .live(0..1),
        shared_rows("team_rows", rows).stages(teams as u64),
        shared_rows("split_rows", usize::from(clusters) * (rows + MAX_CLUSTER - 1)),
        Buffer::bytes("arrivals", (usize::from(clusters) * rows * size_of::<u64>()) as u64)
            .align(8),
        floats(
            "totals",
            usize::from(spec.batch_invariant) * rows * (value_width + 2 * WARP_THREADS),
        ),
        Buffer::bytes("destinations", (rows * DESTINATION_BYTES) as u64).align(8),
    ];
    let declarations = Declarations::default()
        .int("HEAD_SIZE", spec.head_dim)
        .int("VALUE_SIZE", spec.value_dim)
        .int("HEAD_WIDTH", head_width)
        .int("VALUE_WIDTH", value_width)
        .int("TEAMS", teams)
        .int("QUERY_DTYPE", type_code(if spec.fp8_queries { DType::F8E4M3 } else { spec.dtype }))
        .int("CODE", type_code(format.code_dtype()))
        .flag("SCALED", spec.block_scales)
        .flag("ROTATED", format.is_rotated())
        .text(format_args!("#define ROPE {}", u8::from(spec.rope)))
        .flag("CLUSTERS", clusters)
        .int("MAX_CLUSTER", MAX_CLUSTER)
        .flag("INVARIANT", spec.batch_invariant);
    let threads = warps * WARP_THREADS;
    let registers = FIXED_REGISTERS
        + usize::from(!native && rows >= WARP_ROWS) * 16
        + value_width / 2
        + columns / 2 * (1 + usize::from(remainders))
        + option_registers(spec, columns / 2);
    Candidate {
        source: SOURCE,
        job: Job::Cache(CacheJob {
            slices,
            clusters,
            outruns_memory: streams(spec) && spec.dtype != DType::F32,
        }),
        tiling: Tiling { rows, columns, key_major: false },
        block: Block { threads, resident },
        traits: format!(
            "over {format}, {teams}x{} warps, {stages} stages, {resident} resident",
            warps / teams
        ),
        declarations,
        buffers,
        registers: (
            registers,
            (MULTIPROCESSOR_REGISTERS / threads / resident / 8 * 8).min(MAX_REGISTERS),
        ),
    }
}

fn format(spec: &AttentionSpec) -> KvFormat {
    spec.kv_format.or(KvFormat::of(spec.dtype)).unwrap_or(KvFormat::F32)
}

fn floats(name: &str, count: usize) -> Buffer {
    Buffer::bytes(name, (count * size_of::<f32>()) as u64).align(CHUNK_BYTES as u64)
}
