//! The steps of a forward call.

use super::operands::{per_query, rows};
use super::problem::problem;
use super::queue::Queue;
use crate::backend::cuda::hopper::GROUP_ROWS;
use crate::backend::cuda::kernels::Variant;
use crate::backend::cuda::parameters::{ForwardOutputs, HopperForward, MmaForward};
use crate::backend::cuda::pass::Job;
use crate::error::Result;
use crate::spec::call::Forward;

pub(crate) fn forward(queue: &mut Queue<'_>, variant: &Variant, call: &Forward) -> Result<()> {
    if call.out.count() == 0 {
        return Ok(());
    }
    let inputs = &call.inputs;
    let (q, k, v) = (queue.input(&inputs.q)?, queue.input(&inputs.k)?, queue.input(&inputs.v)?);
    let out = queue.output(&call.out);
    let outputs =
        ForwardOutputs { out: out.rows, lse: call.lse.as_ref().map(per_query).unwrap_or_default() };
    let problem = problem(inputs, queue.stream.gpu);
    let offsets = queue.offsets(inputs)?;
    for entry @ (pass, _) in &variant.passes {
        let function = queue.kernels.function(entry)?;
        let (schedule, grid) = queue.schedule(inputs, &offsets, pass)?;
        if pass.job == Job::Hopper {
            let map = |operand, box_rows| queue.tensor_map(operand, box_rows, inputs.spec.packed);
            let (q, k, v) = (
                map(&q, GROUP_ROWS)?,
                map(&k, pass.tiling.columns)?,
                map(&v, pass.tiling.columns)?,
            );
            queue.launch(function, grid, &HopperForward { q, k, v, problem, schedule, outputs })?;
        } else {
            queue.launch(
                function,
                grid,
                &MmaForward { q: rows(&q), k: rows(&k), v: rows(&v), problem, schedule, outputs },
            )?;
        }
    }
    queue.deliver(&out)
}
