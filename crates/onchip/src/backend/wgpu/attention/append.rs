//! The steps of appending to a cache.

use std::sync::Arc;

use super::problem::Problem;
use super::support::{Support, block_grid};
use crate::backend::wgpu::launch::{Follow, Steps, Use};
use crate::backend::wgpu::runtime::Pipeline;
use crate::error::Result;
use crate::spec::serving::Append;

pub(crate) fn append(steps: &mut Steps<'_, '_>, call: &Append) -> Result<Arc<Pipeline>> {
    let pipeline = steps.kernels.get(&Support::Append)?;
    let table = steps.indices(call.addressing.page_table)?;
    let lengths = steps.indices(call.addressing.lengths)?;
    let offsets = steps.indices(call.addressing.token_offsets)?;
    for side in 0..2 {
        let (new, codes) = (call.new[side], call.codes[side]);
        let scales = call.block_scales.map(|scales| scales[side]);
        let rope = call.rope.as_ref().filter(|_| side == 0);
        let capacity = codes.shape[1].saturating_mul(table.map_or(1, |table| table.shape[3]));
        let problem = Problem {
            batch: call.batch as u32,
            queries: new.shape[1] as u32,
            keys: capacity.min(i32::MAX as usize) as u32,
            group: 1,
            rotated: call.format.is_rotated().into(),
            ..Problem::default().paged(&codes).turning(rope)
        };
        let cache: Vec<_> = [codes].into_iter().chain(scales).collect();
        for window in steps.page_windows(&cache) {
            let pages = [
                Follow::Within(window.start, window.end),
                Follow::Whole,
                Follow::axis(2),
                Follow::Whole,
            ];
            let uses = [
                Use::new("codes", codes, pages),
                Use::new("scales", scales, pages),
                Use::new("x", new, Follow::ROWS),
                Use::whole("table", table),
                Use::whole("lengths", lengths),
                Use::whole("query_offsets", offsets),
                Use::whole("factor", call.factors[side]),
            ];
            steps.launch_turning(
                &pipeline,
                block_grid(new.shape, 2),
                &problem.window(&window),
                &uses,
                rope,
            )?;
        }
    }
    Ok(pipeline)
}
