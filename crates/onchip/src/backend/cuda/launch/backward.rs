//! The steps of a backward call.

use std::f32::consts::LOG2_E;

use super::operands::{per_query, rows, strided};
use super::problem::problem;
use super::queue::Queue;
use crate::backend::cuda::hopper::GROUP_ROWS;
use crate::backend::cuda::kernels::Variant;
use crate::backend::cuda::parameters::{
    BackwardTensors, HopperBackward, MmaBackward, Pointer, RowStatistics, Rows, STRAY_SEQUENCES,
    SinkGradient, Statistics,
};
use crate::backend::cuda::pass::{CHUNK_BYTES, Job, defers_scale};
use crate::backend::cuda::support::{self, Support};
use crate::backend::type_codes::type_code;
use crate::error::Result;
use crate::spec::call::{Backward, Inputs, Operand};

const FRAGMENT_ROWS: usize = 16;
/// See `row_statistics.cu`.
const LANES_PER_QUERY: usize = 8;

pub(crate) fn backward(queue: &mut Queue<'_>, variant: &Variant, call: &Backward) -> Result<()> {
    let inputs = &call.inputs;
    let (q, k, v) = (queue.input(&inputs.q)?, queue.input(&inputs.k)?, queue.input(&inputs.v)?);
    let d_out = queue.input(&call.d_out)?;
    let gradients = [&call.d_q, &call.d_k, &call.d_v].map(|gradient| queue.output(gradient));
    let mut tensors = BackwardTensors {
        statistics: row_statistics(queue, call, &d_out)?,
        d_q: gradients[0].rows,
        d_k: gradients[1].rows,
        d_v: gradients[2].rows,
        d_bias: call.d_bias.as_ref().map(strided).unwrap_or_default(),
        ..BackwardTensors::default()
    };
    let problem = problem(inputs, queue.stream.gpu);
    let offsets = queue.offsets(inputs)?;
    for entry @ (pass, _) in &variant.passes {
        match pass.job {
            Job::BiasGradient if call.d_bias.is_none() => continue,
            Job::MmaAddingQueries { width } => {
                let fragments = fragments_per_head(inputs);
                tensors.fragments_per_head = fragments as i64;
                tensors.query_sums = queue.take_zeroed(
                    fragments
                        .saturating_mul(inputs.sizes.heads)
                        .saturating_mul(FRAGMENT_ROWS * width),
                )?;
            }
            _ => {}
        }
        let function = queue.kernels.function(entry)?;
        let (schedule, grid) = queue.schedule(inputs, &offsets, pass)?;
        if pass.job == Job::Hopper {
            let columns = pass.tiling.columns;
            let (query_rows, key_rows) =
                if pass.tiling.key_major { (columns, GROUP_ROWS) } else { (GROUP_ROWS, columns) };
            let map = |operand, box_rows| queue.tensor_map(operand, box_rows, inputs.spec.packed);
            let (q, k, v, d_out) = (
                map(&q, query_rows)?,
                map(&k, key_rows)?,
                map(&v, key_rows)?,
                map(&d_out, query_rows)?,
            );
            queue.launch(
                function,
                grid,
                &HopperBackward { q, k, v, d_out, problem, schedule, tensors },
            )?;
        } else {
            let [q, k, v, d_out] = [&q, &k, &v, &d_out].map(rows);
            queue.launch(
                function,
                grid,
                &MmaBackward { q, k, v, d_out, problem, schedule, tensors },
            )?;
        }
    }
    if let Some(d_sinks) = &call.d_sinks {
        let [batch, queries, heads, _] = call.out.shape;
        let call = SinkGradient {
            lse: per_query(&call.lse),
            statistics: tensors.statistics,
            sinks: problem.sinks,
            d_sinks: strided(d_sinks),
            batch: batch as i32,
            queries: queries as i32,
        };
        queue.launch_support(Support::SinkGradient, heads, &call)?;
    }
    gradients.iter().try_for_each(|gradient| queue.deliver(gradient))
}

/// Computes each query's [`Statistics`] into scratch memory.
fn row_statistics(queue: &mut Queue<'_>, call: &Backward, d_out: &Operand) -> Result<Rows> {
    let out = queue.input(&call.out)?;
    let [batch, queries, heads, size] = out.shape;
    let count = batch * queries * heads;
    let token_stride = size_of::<Statistics>() as i64;
    let head_stride = token_stride * queries as i64;
    // A packed batch has one entry, whichever sequence asks.
    let batch_stride = if batch == 1 { 0 } else { head_stride * heads as i64 };
    let statistics = Rows {
        first: Pointer::new(queue.take::<Statistics>(count).0),
        batch_stride,
        token_stride,
        head_stride,
    };
    let parameters = RowStatistics {
        out: rows(&out),
        d_out: rows(d_out),
        lse: per_query(&call.lse),
        d_lse: call.d_lse.as_ref().map(per_query).unwrap_or_default(),
        statistics,
        rows: count as u64,
        queries: queries as i32,
        heads: heads as i32,
        chunks: (size * out.dtype.size() / CHUNK_BYTES) as i32,
        dtype: type_code(out.dtype).into(),
        reference_per_nat: if defers_scale(&call.inputs.spec) { LOG2_E } else { 1.0 },
    };
    queue.launch_support(
        Support::RowStatistics,
        count.div_ceil(support::THREADS / LANES_PER_QUERY),
        &parameters,
    )?;
    Ok(statistics)
}

/// See `query_sums.cuh`.
fn fragments_per_head(Inputs { spec, sizes, .. }: &Inputs) -> usize {
    match spec.packed {
        true => sizes.queries / FRAGMENT_ROWS + sizes.batch + STRAY_SEQUENCES,
        false => sizes.queries.div_ceil(FRAGMENT_ROWS) * sizes.batch,
    }
}
