//! The steps of attention over a cache, and of appending to one.

use super::operands::{is_aligned, per_query, rows, strided};
use super::problem::{optional, problem};
use super::queue::{Queue, check_blocks};
use super::schedule::Offsets;
use super::splits::{ClusterRoom, Splits, Workload};
use crate::backend::cuda::mma::MAX_REGISTERS;
use crate::backend::cuda::parameters::{
    self, CacheAttention, CacheOutputs, CacheStart, CacheTensor, Divisor, Pages, Pointer, Rotation,
    Strided, TurnedCacheAttention,
};
use crate::backend::cuda::pass::{CHUNK_BYTES, CacheJob, Pass};
use crate::backend::cuda::program::Block;
use crate::backend::cuda::runtime::{Function, Gpu};
use crate::backend::cuda::support;
use crate::error::Result;
use crate::spec::Rope;
use crate::spec::call::{Forward, Operand};
use crate::spec::serving::{Addressing, Append};
use crate::tensor::{KvFormat, Location};

const WARPS: usize = support::THREADS / 32;
/// Without a table a sequence is one page, longer than any can be.
const WHOLE_SEQUENCE_SHIFT: i32 = 30;

pub(super) fn attend(
    queue: &mut Queue<'_>,
    pass: &Pass,
    function: Function,
    job: CacheJob,
    call: &Forward,
) -> Result<()> {
    let (inputs, serving) = (&call.inputs, call.serving.as_ref());
    let sizes = inputs.sizes;
    let plain = Addressing::default();
    let addressing = serving.map_or(&plain, |serving| &serving.addressing);
    let block_scales = serving.and_then(|serving| serving.block_scales.as_ref());
    let paged = addressing.page_table.is_some();
    let mut tensor = |codes, side: usize| -> Result<_> {
        let scales =
            block_scales.map(|scales| queue.aligned(&scales[side], 4, paged)).transpose()?;
        Ok(CacheTensor {
            codes: rows(&queue.aligned(codes, CHUNK_BYTES, paged)?),
            scales: scales.as_ref().map(rows).unwrap_or_default(),
        })
    };
    let (k, v) = (tensor(&inputs.k, 0)?, tensor(&inputs.v, 1)?);

    let group = sizes.heads / sizes.kv_heads;
    let heads_per_tile = group.min(pass.tiling.rows);
    let tokens_per_tile = pass.tiling.rows / heads_per_tile;
    let offsets = match &addressing.token_offsets {
        Some(offsets) => {
            let queries = queue.indices(offsets)?;
            Some(Offsets { queries, keys: Strided::default(), are_lengths: true })
        }
        None => queue.offsets(inputs)?,
    };
    let (schedule, slots) = queue.list_tiles(&sizes, &offsets, tokens_per_tile, false)?;
    let tiles_per_group = group.div_ceil(heads_per_tile);
    let tiles = slots.saturating_mul(sizes.kv_heads * tiles_per_group);

    let width = inputs.spec.value_dim.next_multiple_of(KvFormat::BLOCK);
    let out_rows = call.out.count() / inputs.spec.value_dim;
    let splits = Splits::choose(&Workload {
        tiles: tiles.saturating_mul(job.slices),
        resident_blocks: queue.stream.gpu.multiprocessors * pass.program.block.resident,
        keys: sizes.keys,
        partial_bytes: out_rows.saturating_mul(width * size_of::<f32>()),
        batch_invariant: inputs.spec.batch_invariant,
        cluster_room: job.clusters.then(|| cluster_room(pass, job, queue.stream.gpu)),
    });
    let (cluster, lone_splits) = splits.factors();
    let partials = if lone_splits > 1 { out_rows * lone_splits } else { 0 };
    let (partial_outs, partial_weights) = (queue.take(partials * width), queue.take(partials));
    let pages = pages(queue, addressing, &inputs.k, sizes.batch)?;
    let grid = [tiles.saturating_mul(splits.count), job.slices];
    let join_blocks =
        if lone_splits > 1 { (out_rows * width / KvFormat::BLOCK).div_ceil(WARPS) } else { 0 };
    // Loaded even when it is not needed, so that a longer table never causes a compile.
    let join = queue.kernels.join_splits()?;
    if queue.is_dry() {
        return check_blocks(grid[0].max(join_blocks)).map(drop);
    }

    let gpu = queue.stream.gpu;
    let token_bytes =
        inputs.k.shape[3] * inputs.k.dtype.size() + inputs.v.shape[3] * inputs.v.dtype.size();
    let bytes = (sizes.batch * sizes.kv_heads).saturating_mul(sizes.keys * token_bytes);
    let reads_once = inputs.spec.decode_rows.is_some_and(|rows| rows <= pass.tiling.rows);
    let problem = problem(inputs, gpu);
    let start = CacheStart {
        cluster: Divisor::new(cluster),
        tiles_per_group: Divisor::new(tiles_per_group),
        kv_heads: Divisor::new(sizes.kv_heads),
        lone_splits: Divisor::new(lone_splits),
        tiles_per_sequence: Divisor::new(sizes.queries.div_ceil(tokens_per_tile)),
        is_ragged: offsets.is_some().into(),
        table: if paged { pages.table.first } else { Pointer::new(gpu.blank) },
        table_stride: pages.table.strides[2],
        lengths: pages.lengths.first,
        length_stride: pages.lengths.strides[3],
        batch: problem.batch,
        queries: problem.queries,
        keys: problem.keys,
        group: problem.group,
        heads_per_tile: heads_per_tile as i32,
        tokens_per_tile: tokens_per_tile as i32,
        page_shift: pages.shift,
        split_shift: splits.keys.ilog2() as i32,
    };
    let parameters = CacheAttention {
        start,
        q: strided(&inputs.q),
        k,
        v,
        is_paged: paged.into(),
        page_count: pages.count,
        tokens_per_row: (1_usize << 16).div_ceil(heads_per_tile) as i32,
        aligned_queries: is_aligned(&inputs.q, CHUNK_BYTES).into(),
        evicts_first: (reads_once && gpu.should_evict_first(bytes)).into(),
        problem,
        schedule,
        outputs: CacheOutputs {
            out: strided(&call.out),
            lse: call.lse.as_ref().map(per_query).unwrap_or_default(),
            sinks: optional(&inputs.sinks, gpu),
            partial_outs,
            partial_weights,
            splits: splits.count as i32,
            width: width as i32,
            rotated: serving.is_some_and(|serving| serving.format.is_rotated()).into(),
        },
        factors: serving.map(|serving| factors(queue, &serving.factors)).unwrap_or_default(),
    };
    let function = function.in_clusters(cluster);
    match serving.and_then(|serving| serving.rope.as_ref()) {
        None => queue.launch(function, grid, &parameters),
        rope => queue.launch(
            function,
            grid,
            &TurnedCacheAttention { call: parameters, rope: rotation(rope) },
        ),
    }?;
    queue.launch(join, [join_blocks, 1], &parameters.outputs)
}

fn cluster_room(pass: &Pass, job: CacheJob, gpu: &Gpu) -> ClusterRoom {
    let Block { threads, resident } = pass.program.block;
    let held = pass.program.plan.occupancy(threads as u32, Some(MAX_REGISTERS as u32)).blocks();
    ClusterRoom {
        blocks: gpu.multiprocessors * resident.max(held as usize),
        // Just under half of an H100's multiprocessors can keep its memory busy.
        useful_blocks: match job.outruns_memory {
            true => (gpu.multiprocessors * 15).div_ceil(32),
            false => gpu.multiprocessors * resident,
        },
    }
}

pub(crate) fn append(queue: &mut Queue<'_>, function: Function, call: &Append) -> Result<()> {
    let [batch, tokens, heads, _] = call.new[0].shape;
    let blocks = call.new[0].shape[3].max(call.new[1].shape[3]).div_ceil(KvFormat::BLOCK);
    let parameters = parameters::Append {
        sources: call.new.each_ref().map(strided),
        codes: call.codes.each_ref().map(strided),
        scales: call.block_scales.map(|scales| scales.each_ref().map(strided)).unwrap_or_default(),
        factors: factors(queue, &call.factors),
        token_offsets: call
            .addressing
            .token_offsets
            .map(|offsets| queue.indices(&offsets))
            .transpose()?
            .unwrap_or_default(),
        pages: pages(queue, &call.addressing, &call.codes[0], call.batch)?,
        batch: call.batch as i32,
        tokens: tokens as i32,
        heads: heads as i32,
        blocks: blocks as i32,
        rotated: call.format.is_rotated().into(),
        rope: rotation(call.rope.as_ref()),
    };
    let warps = if call.batch == 0 { 0 } else { (batch * tokens * heads).saturating_mul(blocks) };
    queue.launch(function, [warps.div_ceil(WARPS), 2], &parameters)
}

pub(super) fn pages(
    queue: &mut Queue<'_>,
    addressing: &Addressing,
    cache: &Operand,
    batch: usize,
) -> Result<Pages> {
    let [count, page_size, ..] = cache.shape;
    let mut on_device = |indices: Option<Operand>| {
        indices.map(|indices| queue.indices(&indices)).transpose().map(Option::unwrap_or_default)
    };
    let lengths = on_device(addressing.lengths)?;
    // The kernel steps along a table's row by whole numbers.
    let table = match addressing.page_table {
        Some(table) if table.location != Location::Host => {
            strided(&queue.aligned(&table, size_of::<i32>(), false)?)
        }
        table => on_device(table)?,
    };
    let (count, shift, capacity) = match addressing.page_table {
        Some(table) => {
            (count.min(i32::MAX as usize), page_size.ilog2() as i32, table.shape[3] * page_size)
        }
        None => (batch, WHOLE_SEQUENCE_SHIFT, page_size),
    };
    Ok(Pages { table, lengths, count: count as i32, shift, capacity: capacity as i32 })
}

pub(super) fn factors<const N: usize>(
    queue: &Queue<'_>,
    factors: &[Option<Operand>; N],
) -> [Strided; N] {
    factors.each_ref().map(|factors| optional(factors, queue.stream.gpu))
}

pub(super) fn rotation(rope: Option<&Rope>) -> Rotation {
    let mut rotation = Rotation::default();
    if let Some(rope) = rope {
        rotation.turns.0[..rope.turns.len()].copy_from_slice(&rope.turns);
        (rotation.pairs, rotation.interleaved, rotation.gain) =
            (rope.turns.len() as i32, rope.interleaved.into(), rope.gain);
    }
    rotation
}
