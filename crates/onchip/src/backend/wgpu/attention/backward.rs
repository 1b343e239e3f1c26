//! The steps of the backward pass.

use std::sync::Arc;

use super::kernels;
use super::problem::{Problem, Terms, Tiling, by_token, part_of, readable};
use super::support::{self, Support};
use crate::backend::wgpu::launch::{Follow, Grid, HEAD_MAJOR, Steps, Use};
use crate::backend::wgpu::runtime::Pipeline;
use crate::error::Result;
use crate::spec::call::{Backward, Operand};
use crate::tensor::DType;

/// The tensors that every gradient is made from, as kernels read them.
struct Sources {
    problem: Problem,
    terms: Terms,
    q: Operand,
    k: Operand,
    v: Operand,
    d_out: Operand,
    statistics: Operand,
}

#[derive(Clone, Copy, PartialEq)]
enum Of {
    Queries,
    Keys,
    Values,
}

pub(crate) fn backward(steps: &mut Steps<'_, '_>, call: &Backward) -> Result<Arc<Pipeline>> {
    let inputs = &call.inputs;
    let pipeline = steps.kernels.get(&kernels::Backward::new(&inputs.spec, &steps.kernels.tier))?;
    if inputs.q.count() == 0 {
        let gradients = [Some(call.d_k), Some(call.d_v), call.d_bias, call.d_sinks];
        gradients.into_iter().flatten().try_for_each(|gradient| steps.copy(None, gradient))?;
        return Ok(pipeline);
    }
    let problem = Problem::new(inputs)?;
    let d_out = readable(steps, call.d_out, problem.group as usize)?;
    let sources = Sources {
        problem,
        terms: Terms::new(steps, inputs, None)?,
        q: readable(steps, inputs.q, problem.group as usize)?,
        k: readable(steps, inputs.k, 1)?,
        v: readable(steps, inputs.v, 1)?,
        d_out,
        statistics: statistics(steps, call, &problem, d_out)?,
    };
    for (of, gradient) in [(Of::Queries, call.d_q), (Of::Keys, call.d_k), (Of::Values, call.d_v)] {
        sources.gradient(steps, &pipeline, of, gradient)?;
    }
    if let Some(d_bias) = call.d_bias {
        sources.bias_gradient(steps, d_bias)?;
    }
    if let Some(d_sinks) = call.d_sinks {
        let [batch, queries, heads, _] = inputs.q.shape;
        let by_head = [Follow::Whole, Follow::Whole, Follow::axis(3), Follow::Whole];
        let uses = [
            Use::new("d_sinks", d_sinks, Follow::EACH),
            Use::new("sinks", inputs.sinks, Follow::EACH),
            Use::new("statistics", sources.statistics, by_head),
        ];
        let grid = Grid::new([1, 1, 1, heads], 64 * batch * queries);
        steps.launch(&*steps.kernels.get(&Support::SinkGradient)?, grid, &problem, &uses)?;
    }
    Ok(pipeline)
}

fn statistics(
    steps: &mut Steps<'_, '_>,
    call: &Backward,
    problem: &Problem,
    d_out: Operand,
) -> Result<Operand> {
    let [batch, queries, heads, size] = d_out.shape;
    let out = steps.readable(call.out, [1, 1, 1, size], HEAD_MAJOR)?;
    let statistics = steps.take_padded(DType::F32, [batch, queries, heads, 2], [2, 0, 1], 1)?;
    let tensors = [
        ("statistics", Some(statistics)),
        ("out", Some(out)),
        ("d_out", Some(d_out)),
        ("lse", Some(by_token(call.lse))),
        ("d_lse", call.d_lse.map(by_token)),
    ];
    let uses = tensors.map(|(name, tensor)| Use::new(name, tensor, Follow::ROWS));
    let grid =
        Grid::new([batch, queries, heads, 1], 32 * size).cells_per_group(support::THREADS / 8);
    steps.launch(&*steps.kernels.get(&Support::Statistics)?, grid, problem, &uses)?;
    Ok(statistics)
}

impl Sources {
    fn gradient(
        &self,
        steps: &mut Steps<'_, '_>,
        pipeline: &Pipeline,
        of: Of,
        gradient: Operand,
    ) -> Result<()> {
        let (key_major, of_values) = (of != Of::Queries, of == Of::Values);
        let problem =
            Problem { key_major: key_major.into(), of_values: of_values.into(), ..self.problem };
        let ([rows, slice], group) = (pipeline.shader.tile, problem.group as usize);
        let tiling = Tiling::new(&problem, self.terms.is_packed(), rows);
        let queries = ([self.q, self.d_out], tiling.queries);
        let keys = ([self.k, self.v], tiling.keys);
        let ((own, own_follow), (other, other_follow)) =
            if key_major { (keys, queries) } else { (queries, keys) };
        let written = steps.writable(
            gradient,
            part_of(&gradient, if key_major { 1 } else { group }),
            HEAD_MAJOR,
        )?;
        let uses = [
            Use::new("gradient", written, own_follow),
            Use::new("own", own[0], own_follow),
            Use::new("own_second", own[1], own_follow),
            Use::new("other", other[0], other_follow),
            Use::new("other_second", other[1], other_follow),
            Use::new("summed", other[usize::from(of_values)], other_follow),
            Use::new("statistics", self.statistics, tiling.queries),
        ];
        let columns =
            if key_major { problem.queries as usize * group } else { problem.keys as usize };
        let work = rows * columns * ((problem.head_dim + problem.value_dim) as usize + slice);
        let extent =
            [tiling.entries, self.k.shape[2], tiling.tiles, gradient.shape[3].div_ceil(slice)];
        let uses = [&uses[..], &self.terms.uses(tiling.scores)].concat();
        steps.launch(pipeline, Grid::new(extent, work), &problem, &uses)?;
        steps.deliver(written, gradient)
    }

    fn bias_gradient(&self, steps: &mut Steps<'_, '_>, d_bias: Operand) -> Result<()> {
        let (pipeline, problem) = (steps.kernels.get(&Support::BiasGradient)?, &self.problem);
        let [rows, columns] = pipeline.shader.tile;
        let sums = steps.take_filled(DType::F32, d_bias.shape, None)?;
        let serial = d_bias.shape.map(|size| size == 1);
        let length =
            |axis: usize, all: u32| if serial[axis] { all as usize } else { d_bias.shape[axis] };
        let extent = [
            problem.batch as usize,
            self.q.shape[2],
            length(2, problem.queries).div_ceil(rows),
            length(3, problem.keys).div_ceil(columns),
        ];
        let scores =
            [Follow::axis(0), Follow::axis(1), Follow::tiles(2, rows), Follow::tiles(3, columns)];
        let tokens =
            |axis: usize| if self.terms.is_packed() { Follow::Whole } else { scores[axis] };
        let kv_heads = Follow::Axis { axis: 1, times: 1, over: problem.group as usize };
        let queries = [scores[0], tokens(2), scores[1], Follow::Whole];
        let keys = [scores[0], tokens(3), kv_heads, Follow::Whole];
        let uses = [
            Use::new("sums", sums, scores),
            Use::new("q", self.q, queries),
            Use::new("d_out", self.d_out, queries),
            Use::new("statistics", self.statistics, queries),
            Use::new("k", self.k, keys),
            Use::new("v", self.v, keys),
        ];
        let work = rows * columns * (problem.head_dim + problem.value_dim) as usize;
        let grid = Grid::new(extent, work).serial(serial);
        steps.launch(&pipeline, grid, problem, &[uses, self.terms.uses(scores)].concat())?;
        steps.copy(sums, d_bias)
    }
}
