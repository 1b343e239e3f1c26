//! Parts of attention over separate keys, in scratch memory, and joining them. `join.wgsl` has their layout.

use std::sync::Arc;

use super::problem::{Problem, by_token};
use super::support::{Support, block_grid};
use crate::backend::wgpu::launch::{Follow, HEAD_MAJOR, Steps, Use};
use crate::backend::wgpu::runtime::Pipeline;
use crate::error::Result;
use crate::spec::call::{Merge, Operand};
use crate::tensor::{DType, KvFormat};

pub(super) struct Parts {
    pub memory: Operand,
    count: usize,
    /// The elements of one part in a row.
    pitch: usize,
}

impl Parts {
    pub fn pitch(value_dim: usize) -> usize {
        value_dim.next_multiple_of(KvFormat::BLOCK) + 8
    }

    pub fn new(steps: &mut Steps<'_, '_>, out: &Operand, count: usize) -> Result<Self> {
        let [batch, queries, heads, value_dim] = out.shape;
        let pitch = Self::pitch(value_dim);
        let memory = steps.take(DType::F32, [batch, queries, heads, count * pitch], HEAD_MAJOR)?;
        Ok(Self { memory, count, pitch })
    }

    pub fn describe(&self, problem: Problem) -> Problem {
        Problem { parts: self.count as u32, part_octets: self.pitch as u32 / 8, ..problem }
    }

    fn columns(&self, first: usize, count: usize) -> Operand {
        let [batch, queries, heads, _] = self.memory.shape;
        Operand {
            first: self.memory.at([0, 0, 0, first]),
            shape: [batch, queries, heads, count],
            ..self.memory
        }
    }

    /// `lse` is by token.
    pub fn join(
        &self,
        steps: &mut Steps<'_, '_>,
        problem: Problem,
        (out, lse): (Operand, Option<Operand>),
        others: &[Use],
    ) -> Result<Arc<Pipeline>> {
        let tensors = [("out", Some(out)), ("lse", lse), ("parts", Some(self.memory))];
        let uses =
            [&tensors.map(|(name, tensor)| Use::new(name, tensor, Follow::ROWS)), others].concat();
        let pipeline = steps.kernels.get(&Support::Join)?;
        steps.launch(
            &pipeline,
            block_grid(out.shape, self.count),
            &self.describe(problem),
            &uses,
        )?;
        Ok(pipeline)
    }
}

pub(crate) fn merge(steps: &mut Steps<'_, '_>, call: &Merge) -> Result<Arc<Pipeline>> {
    let (out, lse) = (call.merged.out, by_token(call.merged.lse));
    let parts = Parts::new(steps, &out, call.parts.len())?;
    for (index, part) in call.parts.iter().enumerate() {
        steps.copy(part.out, parts.columns(index * parts.pitch, out.shape[3]))?;
        steps.copy(by_token(part.lse), parts.columns((index + 1) * parts.pitch - 8, 1))?;
    }
    parts.join(steps, Problem { normalised: 1, ..Problem::default() }, (out, Some(lse)), &[])
}
