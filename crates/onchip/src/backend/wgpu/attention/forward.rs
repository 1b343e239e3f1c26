//! The steps of the forward pass.

use std::sync::Arc;

use super::join::Parts;
use super::kernels;
use super::problem::{Problem, Terms, Tiling, by_token, part_of, readable};
use super::support::{Support, block_grid};
use crate::backend::wgpu::launch::{Follow, Grid, HEAD_MAJOR, Steps, Use};
use crate::backend::wgpu::runtime::Pipeline;
use crate::error::{Result, ensure};
use crate::spec::call::{Forward, Operand};
use crate::spec::serving::Serving;
use crate::tensor::{DType, KvFormat};

/// As in `stored.wgsl`.
const SHORTEST_SPLIT: usize = 256;
/// No workgroup gets more keys than this if memory allows, so that none runs long.
const LONGEST_SPLIT: usize = 16_384;
const MAX_SPLITS: usize = 64;
const MAX_PART_BYTES: usize = 256 << 20;

pub(crate) fn forward(steps: &mut Steps<'_, '_>, call: &Forward) -> Result<Arc<Pipeline>> {
    let (inputs, serving, out) = (&call.inputs, call.serving.as_ref(), call.out);
    let (spec, sizes) = (&inputs.spec, inputs.sizes);
    let addressing = serving.map(|serving| serving.addressing).unwrap_or_default();
    let [q_factor, k_factor, v_factor] = serving.map_or([None; 3], |serving| serving.factors);
    let terms = Terms::new(steps, inputs, addressing.token_offsets)?;
    let (table, lengths) =
        (steps.indices(addressing.page_table)?, steps.indices(addressing.lengths)?);
    let mut problem = Problem::new(inputs)?.paged(&inputs.k);
    let group = problem.group as usize;

    let mut cache = vec![readable(steps, inputs.k, 1)?, readable(steps, inputs.v, 1)?];
    for scales in serving.and_then(|serving| serving.block_scales).into_iter().flatten() {
        cache.push(steps.copy_unless(
            steps.is_compact(&scales, part_of(&scales, 1)),
            scales,
            HEAD_MAJOR,
        )?);
    }
    // Where the host cannot tell which pages a tile reads, each window of pages gets a pass of its own.
    let paged = table.is_some() || addressing.token_offsets.is_some();
    let everything = 0..u32::MAX as usize;
    let windows = if paged { steps.page_windows(&cache) } else { vec![everything] };
    ensure!(
        windows.len() == 1 || !spec.batch_invariant,
        Unsupported,
        "batch_invariant needs a cache that fits this adapter's bindings of {} bytes; use fewer pages a layer",
        steps.kernels.gpu.reach()
    );

    let sequences = if terms.is_packed() { sizes.batch.max(1) } else { 1 };
    let rows = (sizes.queries * group).div_ceil(sequences);
    let factors = q_factor.is_some() || k_factor.is_some();
    let mut kernel = kernels::Forward::new(spec, &steps.kernels.tier, rows, factors);
    let decodes = kernel.prepares_queries();
    kernel.general |= windows.len() > 1 && !decodes;
    let pipeline = steps.kernels.get(&kernel)?;
    if out.count() == 0 {
        return Ok(pipeline);
    }

    let rotated = serving.is_some_and(|serving| serving.format.is_rotated());
    if rotated {
        let whole_blocks = |size: u32| size.next_multiple_of(KvFormat::BLOCK as u32);
        (problem.head_dim, problem.value_dim) =
            (whole_blocks(problem.head_dim), whole_blocks(problem.value_dim));
        problem.rotated = 1;
    }
    let rope = serving.and_then(|serving| serving.rope.as_ref()).filter(|_| decodes);
    let q = match serving {
        _ if decodes => {
            let compact = steps.is_compact(&inputs.q, part_of(&inputs.q, group));
            steps.copy_unless(compact, inputs.q, HEAD_MAJOR)?
        }
        Some(serving) if rotated || factors || spec.fp8_queries || serving.rope.is_some() => {
            let sequences = [
                ("query_offsets", terms.query_offsets),
                ("key_offsets", terms.key_offsets),
                ("lengths", lengths),
            ];
            plain_queries(
                steps,
                problem,
                inputs.q,
                serving,
                &sequences.map(|(name, tensor)| Use::whole(name, tensor)),
            )?
        }
        _ => readable(steps, inputs.q, group)?,
    };

    let [tile_rows, slice] = pipeline.shader.tile;
    let tiling = Tiling::new(&problem, terms.is_packed(), tile_rows);
    let slices = (problem.value_dim as usize).div_ceil(slice);
    let tiles = tiling.entries * sizes.kv_heads * tiling.tiles * slices;
    // A tall tile fills more of the GPU than a decoding one does.
    let wanted = steps.kernels.gpu.offer.class.workgroups() / (tile_rows / 16).max(1);
    let part_bytes =
        out.count() / spec.value_dim * Parts::pitch(spec.value_dim) * 4 * windows.len();
    let room = MAX_PART_BYTES.min(steps.kernels.gpu.reach()) / part_bytes;
    let band = [problem.left, problem.right].map(|side| side.unsigned_abs() as usize);
    let seen = sizes.keys.min(band[0] + band[1] + tile_rows);
    let splits = if spec.batch_invariant { 1 } else { splits(wanted / tiles, seen, room) };
    (problem.slices, problem.splits) = (slices as u32, splits as u32);

    let lse = call.lse.map(by_token);
    let plain =
        splits * windows.len() == 1 && !rotated && v_factor.is_none() && inputs.sinks.is_none();
    let direct = plain
        && steps.is_writable(&out, part_of(&out, group))
        && lse.is_none_or(|lse| steps.is_compact(&lse, part_of(&lse, group)));
    let parts = (!direct).then(|| Parts::new(steps, &out, splits * windows.len())).transpose()?;
    let work =
        tile_rows.max(8) * seen.div_ceil(splits) * (spec.head_dim + spec.value_dim.min(slice));
    let grid = Grid::new([tiling.entries, sizes.kv_heads, tiling.tiles, splits * slices], work);
    for (index, window) in windows.iter().enumerate() {
        let mut keys = tiling.keys;
        if paged {
            keys[0] = Follow::Within(window.start, window.end);
        }
        let mut uses = vec![
            Use::new("out", parts.as_ref().map_or(out, |parts| parts.memory), tiling.queries),
            Use::new("lse", lse.filter(|_| direct), tiling.queries),
            Use::new("q", q, tiling.queries),
            Use::whole("q_factor", q_factor.filter(|_| decodes)),
            Use::whole("k_factor", k_factor.filter(|_| decodes)),
            Use::new(
                "table",
                table,
                [Follow::Whole, Follow::Whole, tiling.queries[0], Follow::Whole],
            ),
            Use::new(
                "lengths",
                lengths,
                [Follow::Whole, Follow::Whole, Follow::Whole, tiling.queries[0]],
            ),
        ];
        let names = ["k", "v", "k_scales", "v_scales"];
        uses.extend(
            names.into_iter().zip(&cache).map(|(name, &tensor)| Use::new(name, tensor, keys)),
        );
        uses.extend(terms.uses(tiling.scores));
        let problem = Problem { first_part: (index * splits) as u32, ..problem.window(window) };
        let problem = parts.as_ref().map_or(problem, |parts| parts.describe(problem));
        steps.launch_turning(&pipeline, grid, &problem.turning(rope), &uses, rope)?;
    }
    if let Some(parts) = parts {
        let others = [
            ("sinks", inputs.sinks),
            ("v_factor", v_factor),
            ("query_offsets", terms.query_offsets),
        ];
        parts.join(
            steps,
            problem,
            (out, lse),
            &others.map(|(name, tensor)| Use::whole(name, tensor)),
        )?;
    }
    Ok(pipeline)
}

/// How many workgroups share a tile's keys, if `idle` would fill the GPU and memory has `room` for so many parts.
fn splits(idle: usize, keys: usize, room: usize) -> usize {
    let filling = idle.min(keys / SHORTEST_SPLIT).min(MAX_SPLITS);
    filling.max(keys.div_ceil(LONGEST_SPLIT)).min(room).max(1)
}

fn plain_queries(
    steps: &mut Steps<'_, '_>,
    problem: Problem,
    q: Operand,
    serving: &Serving,
    sequences: &[Use],
) -> Result<Operand> {
    let [batch, queries, heads, size] = q.shape;
    let plain = steps.take(
        DType::F32,
        [batch, queries, heads, size.next_multiple_of(KvFormat::BLOCK)],
        HEAD_MAJOR,
    )?;
    let own = [
        Use::new("out", plain, Follow::ROWS),
        Use::new("x", q, Follow::ROWS),
        Use::whole("q_factor", serving.factors[0]),
        Use::whole("k_factor", serving.factors[1]),
    ];
    let (pipeline, rope) = (steps.kernels.get(&Support::Queries)?, serving.rope.as_ref());
    let uses = [&own, sequences].concat();
    steps.launch_turning(&pipeline, block_grid(q.shape, 2), &problem.turning(rope), &uses, rope)?;
    Ok(plain)
}
