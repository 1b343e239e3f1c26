//! The sizes and options that every attention kernel is given.

use std::f64::consts::LOG2_E;

use onchip_core::{Align, Dropout};

use super::operands::strided;
use crate::backend::cuda::parameters::{Pointer, Problem, Strided};
use crate::backend::cuda::runtime::Gpu;
use crate::spec::call::{Inputs, Operand, Seed};

/// Further than any two tokens are apart.
const UNBOUNDED: usize = 1 << 30;

pub(super) fn problem(inputs: &Inputs, gpu: &Gpu) -> Problem {
    let Inputs { sizes, band, scale, softcap, .. } = *inputs;
    let side = |keys: Option<usize>| keys.unwrap_or(UNBOUNDED) as i32;
    let optional = |operand| optional(operand, gpu);
    let (probability, seed) = inputs.dropout.unwrap_or((0.0, Seed::Value(0)));
    let (seed, stored_seed) = match seed {
        Seed::Value(seed) => (seed, 0),
        Seed::Stored(operand) => (0, operand.first.addr() as u64),
    };
    let dropout = Dropout { probability, seed };
    Problem {
        batch: sizes.batch as i32,
        queries: sizes.queries as i32,
        keys: sizes.keys as i32,
        heads: sizes.heads as i32,
        group: (sizes.heads / sizes.kv_heads) as i32,
        left: side(band.left),
        right: side(band.right),
        bottom_right: (band.align == Align::BottomRight).into(),
        scale,
        softcap: softcap.unwrap_or(0.0),
        scale_over_softcap: softcap
            .map_or(0.0, |softcap| (scale / softcap).clamp(f32::MIN, f32::MAX)),
        deferred_factor: (f64::from(softcap.unwrap_or(scale)) * LOG2_E) as f32,
        dropout_threshold: dropout.threshold(),
        dropout_gain: dropout.gain(),
        seed,
        stored_seed: Pointer::new(stored_seed),
        bias: optional(&inputs.bias),
        mask: optional(&inputs.mask),
        alibi_slopes: optional(&inputs.alibi_slopes),
        sinks: optional(&inputs.sinks),
    }
}

/// Null if it is absent.
pub(super) fn optional(operand: &Option<Operand>, gpu: &Gpu) -> Strided {
    match operand {
        // A tile that hides all its columns still reads a first element.
        Some(operand) if operand.count() == 0 => {
            Strided { first: Pointer::new(gpu.blank), ..Strided::default() }
        }
        Some(operand) => strided(operand),
        None => Strided::default(),
    }
}
