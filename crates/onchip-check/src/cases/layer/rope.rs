//! Cases for RoPE on its own.

use onchip::DType::{self, BF16, F32, I32, I64};
use onchip::{Result, Rope};

use super::recipe::Fill;
use super::{Form, Group, LayerRecipe, sizes, turn};
use crate::cases::{Arrangement, FLOATS};
use crate::layer::Operation;

/// Turns `q` into other memory, by i32 positions that differ for every token.
pub(super) fn rotate(rope: Result<Rope>, dtype: DType, shape: [usize; 4]) -> LayerRecipe {
    let recipe = LayerRecipe::new(Operation::Rotate(rope.expect("a case's RoPE is valid")));
    let recipe = recipe.input("q", dtype, &shape).input("positions", I32, &shape[..2]);
    recipe.fill("positions", |random, _| random.below(5000) as f32)
}

pub(super) fn in_place(recipe: LayerRecipe, kv_heads: usize) -> LayerRecipe {
    let mut k = recipe.inputs[0].clone();
    k.shape[2] = kv_heads;
    recipe.input("k", k.dtype, &k.shape).form(Form::InPlace)
}

pub(super) fn cases() -> Group {
    let mut cases = Group::new();
    let mut add = |what: &str, recipe: LayerRecipe, kv_heads| {
        let name = format!("{}-{what}-{}", recipe.inputs[0].dtype, sizes(&recipe.inputs[0].shape));
        cases.push((format!("{name}-in-place"), in_place(recipe.clone(), kv_heads)));
        cases.push((name, recipe));
    };
    let heads = [(2, 2), (6, 7), (64, 64), (32, 80), (100, 100), (128, 128), (24, 128), (512, 576)];
    for (index, (turned, size)) in heads.into_iter().enumerate() {
        for (second, pairing) in ["halves", "interleaved"].into_iter().enumerate() {
            let rope = Rope::new(turned, 1e4).map(|rope| rope.interleaved(second == 1));
            let recipe = rotate(rope, turn(&FLOATS, index + second), [2, 9, 5, size]);
            add(
                &format!("{pairing}-{turned}"),
                recipe.quick(size == 80),
                turn(&[1, 5, 2, 7], index),
            );
        }
    }
    let base = |dtype, shape| rotate(Rope::new(64, 1e4), dtype, shape);
    for shape in [
        [0, 3, 2, 64],
        [2, 0, 2, 64],
        [2, 3, 0, 64],
        [1, 1, 1, 64],
        [1, 700, 9, 64],
        [3, 1, 300, 64],
    ] {
        add("shape", base(BF16, shape), shape[1] % 2 * 3);
    }
    for shape in [[70_000, 1, 1, 2], [1, 70_000, 1, 2], [1, 1, 70_000, 2]] {
        add("shape", rotate(Rope::new(2, 1e4), BF16, shape), 1);
    }
    for arrangement in Arrangement::STRIDED.into_iter().chain([Arrangement::Mixed]) {
        add(&arrangement.name(), base(BF16, [2, 9, 5, 72]).arranged("", arrangement), 2);
    }
    add("k-shifted", base(BF16, [2, 9, 5, 64]).arranged("k", Arrangement::Shifted), 2);
    for (dtype, shape) in [(I64, &[2, 9][..]), (I32, &[1, 9]), (I64, &[9])] {
        let recipe = base(BF16, [2, 9, 5, 64])
            .with(|x| (x.inputs[1].dtype, x.inputs[1].shape) = (dtype, shape.into()));
        add(&format!("{dtype}-positions-{}", sizes(shape)), recipe, 2);
    }
    let positions: [(&str, DType, DType, Fill); 4] = [
        ("a-million", F32, I32, |random, _| (1_000_000 + random.below(5000)) as f32),
        ("negative", F32, I32, |random, _| -(random.below(100_000) as f32)),
        ("negative-i64", BF16, I64, |random, _| -(random.below(100_000) as f32)),
        ("beyond-32-bits", BF16, I64, |random, _| ((1 << 23) + random.below(5000)) as f32 * 1024.0),
    ];
    for (what, dtype, index_type, fill) in positions {
        let recipe = base(dtype, [2, 9, 5, 64]).with(|recipe| recipe.inputs[1].dtype = index_type);
        add(what, recipe.fill("positions", fill), 2);
    }
    let frequencies: Vec<_> = (0..24).map(|pair| 7.0 / f64::from(1 + pair)).collect();
    for dtype in FLOATS {
        add("gain", rotate(Rope::from_frequencies(&frequencies, 1.4), dtype, [2, 9, 5, 64]), 2);
    }
    cases
}
