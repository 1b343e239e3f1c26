//! The steps of a forward call.

use super::operands::{per_query, rows};
use super::problem::problem;
use super::queue::Queue;
use super::{cache, chunk};
use crate::backend::cuda::hopper::GROUP_ROWS;
use crate::backend::cuda::kernels::Variant;
use crate::backend::cuda::parameters::{
    ForwardOutputs, HopperForward, MmaForward, STRAY_SEQUENCES, TransposeValues, ValueBlocks,
};
use crate::backend::cuda::pass::Job;
use crate::error::Result;
use crate::spec::call::{Forward, Inputs};

pub(crate) fn forward(queue: &mut Queue<'_>, variant: &Variant, call: &Forward) -> Result<()> {
    if call.out.count() == 0 {
        return Ok(());
    }
    // A variant has one or both of the two kernels that read a cache.
    if let ([entry @ (pass, _), others @ ..], Some(serving)) = (&variant.passes[..], &call.serving)
        && pass.job == Job::HopperOverCache
        && (others.is_empty() || chunk::pays(call, pass, queue.stream.gpu.multiprocessors))
    {
        return chunk::attend(queue, pass, queue.kernels.function(entry)?, call, serving);
    }
    if let Some(entry @ (pass, _)) = variant.passes.last()
        && let Job::Cache(job) = pass.job
    {
        return cache::attend(queue, pass, queue.kernels.function(entry)?, job, call);
    }
    let inputs = &call.inputs;
    let (q, k, v) = (queue.input(&inputs.q)?, queue.input(&inputs.k)?, queue.input(&inputs.v)?);
    let out = queue.output(&call.out);
    let outputs =
        ForwardOutputs { out: out.rows, lse: call.lse.as_ref().map(per_query).unwrap_or_default() };
    let gpu = queue.stream.gpu;
    let offsets = queue.offsets(inputs)?;
    let mut value_blocks = ValueBlocks::default();
    for entry @ (pass, _) in &variant.passes {
        let function = queue.kernels.function(entry)?;
        let (schedule, grid) = queue.schedule(inputs, &offsets, pass)?;
        match pass.job {
            Job::TransposeValues { width } => {
                value_blocks = take_value_blocks(queue, inputs, pass.tiling.rows, width);
                queue.launch(
                    function,
                    grid,
                    &TransposeValues {
                        v: rows(&v),
                        problem: problem(inputs, gpu),
                        schedule,
                        blocks: value_blocks,
                    },
                )?;
            }
            _ if queue.is_dry() => {}
            Job::Hopper => {
                let (columns, packed) = (pass.tiling.columns, inputs.spec.packed);
                let parameters = HopperForward {
                    q: queue.tensor_map(&q, GROUP_ROWS, packed)?,
                    k: queue.tensor_map(&k, columns, packed)?,
                    v: queue.tensor_map(&v, columns, packed)?,
                    problem: problem(inputs, gpu),
                    schedule,
                    outputs,
                    value_blocks,
                    factors: (call.serving.as_ref())
                        .map(|serving| cache::factors(queue, &serving.factors))
                        .unwrap_or_default(),
                };
                queue.launch(function, grid, &parameters)?;
            }
            _ => {
                let [q, k, v] = [&q, &k, &v].map(rows);
                queue.launch(
                    function,
                    grid,
                    &MmaForward { q, k, v, problem: problem(inputs, gpu), schedule, outputs },
                )?;
            }
        }
    }
    queue.deliver(&out)
}

/// See `value_blocks.cuh`.
fn take_value_blocks(
    queue: &mut Queue<'_>,
    Inputs { spec, sizes, .. }: &Inputs,
    keys: usize,
    width: usize,
) -> ValueBlocks {
    let per_head = match spec.packed {
        true => sizes.keys / keys + sizes.batch + STRAY_SEQUENCES,
        false => sizes.keys.div_ceil(keys) * sizes.batch,
    };
    let blocks = per_head.saturating_mul(sizes.kv_heads).max(1);
    ValueBlocks {
        first: queue.take(blocks.saturating_mul(keys * width)),
        per_head: per_head as i64,
    }
}
