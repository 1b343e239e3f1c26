//! The norms and softmax.

use std::sync::Arc;

use crate::backend::wgpu::kernels::Kernel;
use crate::backend::wgpu::launch::{Follow, Grid, ROW_MAJOR, Steps, Use};
use crate::backend::wgpu::runtime::Pipeline;
use crate::backend::wgpu::shader::{Access, Shader, exchange, parameters};
use crate::backend::wgpu::tier::Tier;
use crate::error::Result;
use crate::spec::call::Operand;
use crate::spec::layer::{Norm, NormKind, Softmax};
use crate::tensor::DType;

const THREADS: usize = 128;
/// The octets that a thread loads at once.
const HELD: usize = 4;

parameters! {
    struct Teams {
        team_size: u32,
        centred: u32,
        eps: f32,
    }
}

#[derive(Debug)]
pub(crate) enum Rows {
    Norm(DType),
    Softmax(DType),
}

impl Kernel for Rows {
    fn shader(&self, tier: &Tier) -> Result<Shader> {
        let new = |name, main, dtype: DType| {
            Shader::new::<Teams>(name, tier, THREADS, &[include_str!("teams.wgsl"), main])
                .describe(dtype.to_string(), [1, 1])
                .dtype("DTYPE", dtype)
                .number("HELD", HELD)
                .write("out", Access::Quads)
        };
        let shader = match *self {
            Self::Norm(dtype) => new("norm", include_str!("norm.wgsl"), dtype)
                .write("sum", Access::Quads)
                .read(&["x", "residual", "weight", "bias"]),
            Self::Softmax(dtype) => {
                new("softmax", include_str!("softmax.wgsl"), dtype).read(&["x"])
            }
        };
        shader.reducing().plan(vec![exchange(THREADS)])
    }
}

type Named = (&'static str, Option<Operand>);

pub(crate) fn norm(steps: &mut Steps<'_, '_>, call: &Norm) -> Result<Arc<Pipeline>> {
    let teams =
        Teams { centred: (call.kind == NormKind::Layer).into(), eps: call.eps, team_size: 0 };
    let inputs = [
        ("x", Some(call.x)),
        ("residual", call.residual),
        ("weight", Some(call.weight)),
        ("bias", call.bias),
    ];
    let outputs = [("out", Some(call.out)), ("sum", call.sum)];
    run(steps, &Rows::Norm(call.x.dtype), teams, call.x.shape, &inputs, &outputs)
}

pub(crate) fn softmax(steps: &mut Steps<'_, '_>, call: &Softmax) -> Result<Arc<Pipeline>> {
    let (inputs, outputs) = ([("x", Some(call.x))], [("out", Some(call.out))]);
    run(steps, &Rows::Softmax(call.x.dtype), Teams::default(), call.x.shape, &inputs, &outputs)
}

fn run(
    steps: &mut Steps<'_, '_>,
    kernel: &Rows,
    teams: Teams,
    [outer, inner, rows, columns]: [usize; 4],
    inputs: &[Named],
    outputs: &[Named],
) -> Result<Arc<Pipeline>> {
    let pipeline = steps.kernels.get(kernel)?;
    if columns == 0 {
        return Ok(pipeline);
    }
    let given = |&(name, tensor): &Named| Some((name, tensor?));
    let (row, mut uses, mut results) = ([1, 1, 1, columns], Vec::new(), Vec::new());
    for (name, input) in inputs.iter().filter_map(given) {
        uses.push(Use::new(name, steps.readable(input, row, ROW_MAJOR)?, Follow::ROWS));
    }
    for (name, output) in outputs.iter().filter_map(given) {
        let written = steps.writable(output, row, ROW_MAJOR)?;
        uses.push(Use::new(name, written, Follow::ROWS));
        results.push((written, output));
    }
    let team_size = columns.div_ceil(8 * HELD).next_power_of_two().min(THREADS);
    let grid =
        Grid::new([outer, inner, rows, 1], 32 * columns).cells_per_group(THREADS / team_size);
    steps.launch(&pipeline, grid, &Teams { team_size: team_size as u32, ..teams }, &uses)?;
    results.into_iter().try_for_each(|(written, output)| steps.deliver(written, output))?;
    Ok(pipeline)
}
