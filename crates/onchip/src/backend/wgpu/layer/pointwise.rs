//! RoPE and the elementwise functions, which need no workgroup memory.

use std::sync::Arc;

use crate::backend::wgpu::kernels::Kernel;
use crate::backend::wgpu::launch::{Follow, Grid, Steps, Use, is_aligned};
use crate::backend::wgpu::runtime::Pipeline;
use crate::backend::wgpu::shader::{Access, ROPE, Shader, parameters};
use crate::backend::wgpu::tier::Tier;
use crate::error::Result;
use crate::spec::layer::{Elementwise, Function, Rotate, Turned};

const THREADS: usize = 256;

parameters! {
    struct Functions {
        gated: u32,
        adds: u32,
    }
}

parameters! {
    struct Turning {
        pairs: u32,
        interleaved: u32,
        gain: f32,
    }
}

#[derive(Debug)]
pub(crate) enum Pointwise {
    Elementwise { octets: bool },
    Rotate,
}

impl Kernel for Pointwise {
    fn shader(&self, tier: &Tier) -> Result<Shader> {
        Ok(match *self {
            Self::Elementwise { octets } => Shader::new::<Functions>(
                "elementwise",
                tier,
                THREADS,
                &[include_str!("elementwise.wgsl")],
            )
            .describe(if octets { "in octets" } else { "in any strides" }.into(), [1, 1])
            .write("out", if octets { Access::Quads } else { Access::Bits })
            .read(&["first", "second"])
            .flag("OCTETS", octets),
            Self::Rotate => Shader::new::<Turning>(
                "rotate",
                tier,
                THREADS,
                &[ROPE, include_str!("rotate.wgsl")],
            )
            .write("out", Access::Bits)
            .read(&["x", "positions"]),
        })
    }
}

pub(crate) fn elementwise(steps: &mut Steps<'_, '_>, call: &Elementwise) -> Result<Arc<Pipeline>> {
    let tensors = [("out", Some(call.out)), ("first", Some(call.a)), ("second", call.b)];
    let [outer, inner, rows, columns] = call.out.shape;
    let aligned = tensors
        .iter()
        .filter_map(|(_, tensor)| tensor.as_ref())
        .all(|x| is_aligned(x) && x.strides[3] == 1);
    let octets = aligned && columns.is_multiple_of(8);
    let (pipeline, width) =
        (steps.kernels.get(&Pointwise::Elementwise { octets })?, if octets { 8 } else { 1 });
    let follows = [Follow::axis(0), Follow::axis(1), Follow::axis(2), Follow::tiles(3, width)];
    let functions = Functions {
        gated: matches!(call.function, Function::Silu | Function::SwiGlu).into(),
        adds: (call.function == Function::Add).into(),
    };
    let grid = Grid::new([outer, inner, rows, columns / width], 256).cells_per_group(THREADS);
    steps.launch(
        &pipeline,
        grid,
        &functions,
        &tensors.map(|(name, tensor)| Use::new(name, tensor, follows)),
    )?;
    Ok(pipeline)
}

pub(crate) fn rotate(steps: &mut Steps<'_, '_>, call: &Rotate) -> Result<Arc<Pipeline>> {
    let (pipeline, rope) = (steps.kernels.get(&Pointwise::Rotate)?, &call.rope);
    let pairs = rope.turns.len();
    let turning =
        Turning { pairs: pairs as u32, interleaved: rope.interleaved.into(), gain: rope.gain };
    for Turned { x, out } in [call.first].into_iter().chain(call.second) {
        let [batch, tokens, heads, size] = x.shape;
        let items = if x.first == out.first { pairs } else { size - pairs };
        let uses = [
            Use::new("out", out, Follow::ROWS),
            Use::new("x", x, Follow::ROWS),
            Use::new(
                "positions",
                call.positions,
                [Follow::Whole, Follow::Whole, Follow::axis(0), Follow::axis(1)],
            ),
        ];
        let grid = Grid::new([batch, tokens, heads, items], 256).cells_per_group(THREADS);
        steps.launch_turning(&pipeline, grid, &turning, &uses, Some(rope))?;
    }
    Ok(pipeline)
}
