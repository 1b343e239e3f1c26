//! Cases for SiLU, SwiGLU, add and multiply.

use onchip::DType::{self, BF16, F32};

use super::recipe::Fill;
use super::{Group, LayerRecipe, sizes, turn};
use crate::cases::{Arrangement, FLOATS};
use crate::layer::Operation::{self, Add, Mul, Silu, Swiglu};

pub(super) fn elementwise(
    operation: &Operation,
    dtype: DType,
    shapes: [&[usize]; 2],
) -> LayerRecipe {
    let names: &[_] = match operation {
        Silu => &["x"],
        Swiglu => &["gate", "up"],
        _ => &["a", "b"],
    };
    let add =
        |recipe: LayerRecipe, (name, shape): (&&'static str, _)| recipe.input(name, dtype, shape);
    let recipe = names.iter().zip(shapes).fold(LayerRecipe::new(operation.clone()), add);
    recipe.fill(names[0], |random, _| 3.0 * random.number())
}

fn named(what: &str, recipe: LayerRecipe) -> (String, LayerRecipe) {
    let x = &recipe.inputs[0];
    (format!("{}-{}-{what}-{}", recipe.operation.name(), x.dtype, sizes(&x.shape)), recipe)
}

pub(super) fn cases() -> Group {
    let mut cases = Group::new();
    for (first, operation) in [Silu, Swiglu, Add, Mul].iter().enumerate() {
        let alike = |dtype, shape: &[usize]| elementwise(operation, dtype, [shape; 2]);
        for dtype in FLOATS {
            cases.push(named("dense", alike(dtype, &[37, 136])));
            cases.push(named(
                "dense",
                alike(dtype, &[3, 5, 1031]).quick(dtype == turn(&FLOATS, first)),
            ));
        }
        for shape in [&[][..], &[1], &[7], &[0], &[3, 0, 8], &[600_011]] {
            cases.push(named("shape", alike(turn(&FLOATS, first + shape.len()), shape)));
        }
        let dtype = turn(&[F32, BF16], first);
        for arrangement in
            Arrangement::STRIDED.into_iter().chain([Arrangement::Pitched, Arrangement::Mixed])
        {
            let width = if arrangement == Arrangement::Pitched { 69 } else { 72 };
            cases.push(named(
                &arrangement.name(),
                alike(dtype, &[2, 3, 5, width]).arranged("", arrangement),
            ));
        }
        let recipe = alike(dtype, &[37, 72]);
        for tensor in recipe.inputs.iter().map(|input| input.name).chain(["out"]) {
            cases.push(named(
                &format!("{tensor}-shifted"),
                recipe.clone().arranged(tensor, Arrangement::Shifted),
            ));
        }
        cases.push(named("padded", alike(dtype, &[70_000, 8]).arranged("", Arrangement::Padded)));
    }
    [cases, broadcasts(), numbers()].concat()
}

fn broadcasts() -> Group {
    let pairs: [[&[usize]; 2]; 10] = [
        [&[37, 72], &[72]],
        [&[37, 72], &[37, 1]],
        [&[37, 1], &[1, 69]],
        [&[72], &[3, 5, 72]],
        [&[37, 72], &[]],
        [&[1], &[1031]],
        [&[2, 1, 5, 1], &[1, 3, 1, 72]],
        [&[2, 3, 5, 72], &[2, 1, 5, 72]],
        [&[3, 1, 8], &[0, 8]],
        [&[], &[5, 1]],
    ];
    let mut cases = Group::new();
    for (first, operation) in [Add, Mul].iter().enumerate() {
        for (second, shapes) in pairs.into_iter().enumerate() {
            let recipe = elementwise(operation, turn(&FLOATS, first + second), shapes);
            cases.push(named(
                &format!("{}-broadcast-with", sizes(shapes[1])),
                recipe.quick(second == 6),
            ));
        }
    }
    cases
}

/// Each range has a case of its own, because the largest results of a case set its tolerance.
fn numbers() -> Group {
    let ranges: [(&str, Fill); 5] = [
        ("near-0", |random, _| random.number() / 256.0),
        // A sigmoid that is made from a fast tanh has no digits left here.
        ("negative-tail", |random, _| -7.0 - random.number().abs()),
        // exp(-x) overflows.
        ("very-negative", |random, _| -2e4 + 5e3 * random.number()),
        ("very-positive", |random, _| 2e3 + 500.0 * random.number()),
        ("not-finite", |random, [.., column]| {
            turn(&[f32::NAN, random.number(), f32::INFINITY], column)
        }),
    ];
    let mut cases = Group::new();
    for (dtype, (what, fill)) in
        FLOATS.into_iter().flat_map(|dtype| ranges.map(|range| (dtype, range)))
    {
        let of = |operation| elementwise(&operation, dtype, [&[37, 136]; 2]);
        if (dtype, what) != (F32, "negative-tail") {
            cases.push(named(what, of(Silu).fill("x", fill)));
            cases.push(named(what, of(Swiglu).fill("gate", fill)));
        }
        if matches!(what, "very-negative" | "not-finite") {
            cases.extend(
                [Add, Mul]
                    .map(|operation| named(what, of(operation).fill("a", fill).fill("b", fill))),
            );
        }
    }
    cases
}
