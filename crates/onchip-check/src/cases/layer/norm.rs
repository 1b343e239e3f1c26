//! Cases for the norms and softmax.

use onchip::DType::{self, BF16, F32};

use super::recipe::Fill;
use super::{Form, Group, LayerRecipe, sizes, turn};
use crate::cases::{Arrangement, FLOATS};
use crate::layer::{Layer, Operation};

/// On and beside whole vectors, warps and blocks, and more than any chip's registers or shared memory hold.
const WIDTHS: [usize; 22] = [
    1, 2, 3, 8, 31, 33, 64, 128, 257, 576, 1000, 1024, 2056, 4096, 4099, 8192, 14_336, 16_392,
    32_768, 65_536, 65_539, 131_080,
];
pub(super) const RMS: Operation = Operation::RmsNorm(1e-6);
pub(super) const LAYER: Operation = Operation::LayerNorm(1e-5);
const HIDDEN: f32 = f32::NEG_INFINITY;

pub(super) fn norm(operation: Operation, dtype: DType, shape: &[usize]) -> LayerRecipe {
    let width = &shape[shape.len() - 1..];
    let recipe = LayerRecipe::new(operation).input("x", dtype, shape).input("weight", dtype, width);
    let recipe = recipe
        .fill("weight", |random, [.., at]| turn(&[1.0, 0.7, -1.0], at) + random.number() / 8.0);
    // Each row has a mean and a spread of its own.
    recipe.fill("x", |random, [.., row, _]| (0.3 + random.number()) * turn(&[1.0, -7.0, 0.2], row))
}

pub(super) fn with_residual(recipe: LayerRecipe, form: Form) -> LayerRecipe {
    let x = recipe.inputs[0].clone();
    recipe.input("residual", x.dtype, &x.shape).form(form)
}

pub(super) fn softmax(dtype: DType, shape: &[usize]) -> LayerRecipe {
    let recipe = LayerRecipe::new(Operation::Softmax).input("x", dtype, shape);
    recipe.fill("x", |random, [.., row, _]| 2.0 * random.number() + turn(&[0.0, -20.0, 9.0], row))
}

fn named(what: &str, recipe: LayerRecipe) -> (String, LayerRecipe) {
    let x = &recipe.inputs[0];
    let kind = match (&recipe.operation, recipe.inputs.iter().any(|x| x.name == "bias")) {
        (Operation::RmsNorm(_), _) => "rms-",
        (Operation::LayerNorm(_), true) => "layer-bias-",
        (Operation::LayerNorm(_), false) => "layer-",
        _ => "",
    };
    (format!("{kind}{}-{what}-{}", x.dtype, sizes(&x.shape)), recipe)
}

/// Enough to fill a block where a warp takes several, and few where they are long.
fn rows_of(width: usize) -> [usize; 2] {
    [(20_000 / width).clamp(3, 37), width]
}

/// Gives the last element of each row much of its sum, which no one element of a long row would have.
fn heavy_end(layer: &mut Layer) {
    let (width, softmax) =
        (layer.require("x").axes()[3], matches!(layer.operation, Operation::Softmax));
    let root = (width as f32).sqrt();
    for (name, tensor) in &mut layer.inputs {
        let heavy = |old: f32| match *name {
            "x" if softmax => old + 2.0 * root.ln() + 2.0,
            "x" => (old + old.signum()) * root,
            "weight" => old / root,
            _ => old,
        };
        tensor.edit(|[.., at], old| if at == width - 1 { heavy(old) } else { old });
    }
}

pub(super) fn norms() -> Group {
    let forms =
        [("residual", Form::Apart), ("in-place", Form::InPlace), ("no-sum", Form::WithoutSum)];
    let mut cases = Group::new();
    for (kind, operation) in [RMS, LAYER].into_iter().enumerate() {
        let biased = |recipe: LayerRecipe, dtype| recipe.bias((kind == 1).then_some(dtype));
        let base = |dtype, shape: &[usize]| biased(norm(operation.clone(), dtype, shape), dtype);
        for (index, width) in WIDTHS.into_iter().enumerate() {
            let [first, second] =
                [0, 1].map(|step| base(turn(&FLOATS, index + kind + step), &rows_of(width)));
            let (what, form) = turn(&forms, index / 2);
            cases.push(named("heavy-end", first.with(|recipe| recipe.edit = heavy_end)));
            cases.push(named(what, with_residual(second, form).quick(matches!(width, 33 | 576))));
        }
        for (index, (dtype, weights)) in
            FLOATS.iter().flat_map(|&x| FLOATS.map(|w| (x, w))).enumerate()
        {
            if dtype != weights && (index + kind) % 2 == 0 {
                let recipe =
                    norm(operation.clone(), dtype, &[5, 576]).with(|x| x.inputs[1].dtype = weights);
                cases.push(named(
                    &format!("{weights}-weight"),
                    biased(recipe, turn(&FLOATS, index)),
                ));
            }
        }
        for (index, arrangement) in arrangements().enumerate() {
            let width = if arrangement == Arrangement::Pitched { 573 } else { 576 };
            let (what, form) = turn(&forms[..2], index + kind);
            let recipe = with_residual(base(turn(&[BF16, F32], kind), &[2, 3, 5, width]), form);
            cases.push(named(
                &format!("{what}-{}", arrangement.name()),
                recipe.arranged("", arrangement),
            ));
        }
        for tensor in ["x", "weight", "residual", "out", "sum"] {
            let recipe = with_residual(base(turn(&[BF16, F32], kind), &[5, 576]), Form::Apart);
            cases.push(named(
                &format!("{tensor}-shifted"),
                recipe.arranged(tensor, Arrangement::Shifted),
            ));
        }
        for shape in SHAPES {
            cases.push(named("shape", base(BF16, shape)));
        }
        let fills: [(&str, Fill); 5] = [
            ("smaller-than-eps", |random, _| random.number() * 1e-3),
            ("zeros", |_, _| 0.0),
            ("constant", |_, [.., row, _]| 3.3 * row as f32),
            ("large-mean", |random, _| 2000.0 + 16.0 * random.number()),
            (
                "one-nan",
                |random, index| if index == [0, 0, 2, 575] { f32::NAN } else { random.number() },
            ),
        ];
        for dtype in FLOATS {
            cases.extend(
                fills.map(|(what, fill)| named(what, base(dtype, &[9, 576]).fill("x", fill))),
            );
        }
    }
    for dtype in FLOATS {
        cases.push(named("eps-half", norm(Operation::RmsNorm(0.5), dtype, &[9, 576])));
        cases.push(named("eps-0", norm(Operation::LayerNorm(0.0), dtype, &[9, 576])));
    }
    cases
}

/// No rows, empty rows, one axis, and more rows than the second axis of a GPU's grid takes.
const SHAPES: [&[usize]; 5] = [&[0, 64], &[3, 0], &[64], &[2, 3, 700, 64], &[70_000, 8]];

fn arrangements() -> impl Iterator<Item = Arrangement> {
    Arrangement::STRIDED.into_iter().chain([Arrangement::Pitched, Arrangement::Mixed])
}

pub(super) fn softmaxes() -> Group {
    let mut cases = Group::new();
    for (index, width) in WIDTHS.into_iter().enumerate() {
        let [first, second] =
            [0, 1].map(|step| softmax(turn(&FLOATS, index + step), &rows_of(width)));
        cases.push(named("width", first.quick(width == 257)));
        cases.push(named("heavy-end", second.with(|recipe| recipe.edit = heavy_end)));
    }
    for (index, arrangement) in arrangements().enumerate() {
        let width = if arrangement == Arrangement::Pitched { 573 } else { 576 };
        let recipe = softmax(turn(&[BF16, F32], index), &[2, 3, 5, width]);
        cases.push(named(&arrangement.name(), recipe.arranged("", arrangement)));
    }
    cases.extend(SHAPES.map(|shape| named("shape", softmax(BF16, shape))));
    let fills: [(&str, Fill); 6] = [
        ("large", |random, _| 3e4 + 40.0 * random.number()),
        ("very-negative", |random, _| -3e4 + 40.0 * random.number()),
        ("rising", |_, [.., column]| column as f32 / 64.0),
        // Row 0 is wholly hidden, and the others show only their ends.
        (
            "hidden",
            |random, [.., row, column]| {
                if row > 0 && column >= 500 + row { random.number() } else { HIDDEN }
            },
        ),
        ("one-nan", |random, [.., row, column]| match (row, column) {
            (0 | 1, 300) => f32::NAN,
            (0, _) => HIDDEN,
            _ => random.number(),
        }),
        (
            "one-infinity",
            |random, index| if index == [0, 0, 1, 7] { f32::INFINITY } else { random.number() },
        ),
    ];
    for (index, width) in [576, 576, 576, 65_539].into_iter().enumerate() {
        let recipe = softmax(turn(&FLOATS, index), &[3, width]);
        cases.extend(fills.map(|(what, fill)| named(what, recipe.clone().fill("x", fill))));
    }
    cases
}
