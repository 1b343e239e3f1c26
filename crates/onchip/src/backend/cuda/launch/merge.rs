//! The step of a merge.

use super::operands::strided;
use super::queue::Queue;
use crate::backend::cuda::parameters::{FEW_PARTS, Merge, Partial};
use crate::backend::cuda::runtime::Function;
use crate::backend::cuda::support;
use crate::error::Result;
use crate::spec::call;

pub(crate) fn merge(queue: &mut Queue<'_>, function: Function, call: &call::Merge) -> Result<()> {
    let partial =
        |part: &call::Partial| Partial { out: strided(&part.out), lse: strided(&part.lse) };
    let rows = call.merged.lse.count();
    let mut parameters = Merge {
        merged: partial(&call.merged),
        rows: rows as u64,
        part_count: call.parts.len() as i32,
        ..Merge::default()
    };
    let parts = call.parts.iter().map(partial);
    if parts.len() <= FEW_PARTS {
        parameters.few_parts.iter_mut().zip(parts).for_each(|(place, part)| *place = part);
    } else {
        parameters.many_parts = queue.take_filled(
            parts.len(),
            || parts.collect(),
            &format!("a merge of over {FEW_PARTS} parts; merge in steps"),
        )?;
    }
    queue.launch(function, [rows.div_ceil(support::THREADS / 32), 1], &parameters)
}
