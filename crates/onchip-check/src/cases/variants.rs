//! Each option through its whole range, in few enough variants that a GPU compiles little.

use onchip::DType::{BF16, F16, F32};

use super::recipe::{ALL_AXES, Axes, Edit};
use super::{Arrangement, Case, Recipe};
use crate::problem::Problem;
use crate::tensor::Tensor;

pub(super) fn cases() -> Vec<Case> {
    [strides(), broadcasts(), windows(), numbers(), outputs()].concat()
}

fn strides() -> Vec<Case> {
    let mut cases = Vec::new();
    for dtype in [BF16, F32] {
        let plain = Recipe::new(dtype, 64, 70, 133).batch(2).heads(4, 2);
        let options = plain.clone().with(|recipe| {
            (recipe.bias, recipe.mask) = (Some((dtype, ALL_AXES)), Some(ALL_AXES));
            (recipe.sinks, recipe.d_lse) = (Some(dtype), true);
        });
        let packed = Recipe::packed(dtype, 64, &[(70, 9), (20, 133)]).heads(4, 2).causal(true);
        for arrangement in Arrangement::STRIDED {
            for (what, recipe) in [("plain", &plain), ("options", &options), ("packed", &packed)] {
                let name = format!("strides/{dtype}-{what}-{}", arrangement.name());
                let quick = what == "options" && dtype == BF16;
                cases.push(Case::new(name, recipe.clone().arranged(arrangement)).quick(quick));
            }
        }
        let collapsed: [(&str, Edit); 4] = [
            ("d_out", |p| p.d_out.iter_mut().chain(&mut p.d_lse).for_each(|x| x.fill(0.5))),
            ("batch", |p| [&mut p.k, &mut p.v].into_iter().for_each(|x| repeat_along(x, 0))),
            ("tokens", |p| [&mut p.q, &mut p.v].into_iter().for_each(|x| repeat_along(x, 1))),
            ("heads", |p| {
                [&mut p.q, &mut p.k].into_iter().for_each(|x| repeat_along(x, 2));
                p.bias.iter_mut().chain(&mut p.mask).for_each(|x| repeat_along(x, 1));
            }),
        ];
        cases.extend(collapsed.map(|(what, edit)| {
            let recipe = options.clone().arranged(Arrangement::Collapsed).edit(edit);
            Case::new(format!("strides/{dtype}-zero-{what}"), recipe).quick(what == "d_out")
        }));
    }
    cases
}

/// Copies index 0 of an axis to all its other indices.
fn repeat_along(tensor: &mut Tensor, axis: usize) {
    let source = tensor.clone();
    tensor.edit(|mut index, _| {
        index[axis] = 0;
        source.at(index)
    });
}

fn broadcasts() -> Vec<Case> {
    let axes = |bits: usize| -> Axes { [8, 4, 2, 1].map(|bit| bits & bit != 0) };
    let word = |axes: Axes| -> String {
        "bhqk".chars().zip(axes).map(|(letter, full)| if full { letter } else { '1' }).collect()
    };
    let mut cases = Vec::new();
    for dtype in [BF16, F32] {
        for pattern in 0..16 {
            // Multiplying by an odd number visits each of the mask's patterns too.
            let (bias, mask) = (axes(pattern), axes((pattern * 7 + 3) % 16));
            let recipe = Recipe::new(dtype, 64, 70, 133).batch(2).heads(4, 2).with(|recipe| {
                (recipe.bias, recipe.mask, recipe.d_lse) = (Some((dtype, bias)), Some(mask), true);
            });
            let name = format!("broadcast/{dtype}-bias-{}-mask-{}", word(bias), word(mask));
            cases.push(Case::new(name, recipe).quick(dtype == BF16 && matches!(pattern, 1 | 6)));
        }
    }
    cases
}

fn windows() -> Vec<Case> {
    let sides = [
        (Some(0), Some(0)),
        (Some(1), None),
        (None, Some(0)),
        (Some(63), Some(64)),
        (Some(128), Some(127)),
        (Some(200), Some(1)),
        (Some(usize::MAX), Some(i32::MAX as usize)),
    ];
    let word = |side: Option<usize>| side.map_or("all".into(), |keys| keys.to_string());
    let mut cases = Vec::new();
    for dtype in [F16, F32] {
        for (left, right) in sides {
            let window = |queries, keys| Recipe::new(dtype, 64, queries, keys).window(left, right);
            let name = |what| format!("window/{dtype}-{}-{}-{what}", word(left), word(right));
            cases.extend([
                Case::new(name("more-keys"), window(270, 600)),
                Case::new(name("more-queries"), window(600, 270)),
                Case::new(name("more-keys-topleft"), window(270, 600).top_left()),
                Case::new(name("more-queries-topleft"), window(600, 270).top_left()),
            ]);
        }
    }
    cases
}

/// Gives every product `q.k` a common part of `size * size` times `sign`, on top of its random one.
fn lift(problem: &mut Problem, size: f32, sign: f32) {
    problem.q.edit(|[.., column], old| if column == 0 { size } else { old });
    problem.k.edit(|[.., column], old| if column == 0 { sign * size } else { old });
}

fn numbers() -> Vec<Case> {
    let mut cases = Vec::new();
    for dtype in [BF16, F16, F32] {
        let base = Recipe::new(dtype, 64, 150, 210).heads(2, 2);
        let large = |edit| base.clone().edit(edit).with(|recipe| recipe.large_scores = true);
        let rising: Edit = |p| {
            p.q.edit(|[.., column], old| if column == 0 { 8.0 } else { old });
            p.k.edit(|[_, key, _, column], old| if column == 0 { key as f32 / 2.0 } else { old });
        };
        let recipes = [
            ("scores-1e4", large(|p| lift(p, 280.0, 1.0))),
            ("scores-minus-1e4", large(|p| lift(p, 280.0, -1.0))),
            ("scores-1e6", large(|p| lift(p, 2816.0, 1.0)).forward_only()),
            ("scores-minus-1e6", large(|p| lift(p, 2816.0, -1.0)).forward_only()),
            ("scores-far-apart", large(|p| p.q.edit(|_, old| 30.0 * old))),
            ("scores-keep-rising", large(rising)),
            ("tiny-values", base.clone().edit(|p| p.v.edit(|_, old| old / 1024.0))),
        ];
        cases.extend(
            recipes.map(|(what, recipe)| Case::new(format!("numbers/{dtype}-{what}"), recipe)),
        );
    }
    for dtype in [BF16, F32] {
        for scale in [0.0, -0.125, 1e-30] {
            let recipe = Recipe::new(dtype, 64, 150, 140).causal(true);
            let recipe = recipe.with(|recipe| recipe.options.scale = Some(scale));
            cases.push(Case::new(format!("numbers/{dtype}-scale-{scale:?}"), recipe));
        }
        for probability in [0.0, 0.9] {
            let recipe = Recipe::new(dtype, 64, 150, 210).batch(2).heads(2, 1);
            let recipe = recipe.with(|recipe| recipe.options.dropout = Some((probability, 0)));
            cases.push(Case::new(format!("numbers/{dtype}-dropout-{probability}"), recipe));
        }
        let sinks = Recipe::new(dtype, 64, 150, 140).heads(4, 2).causal(true);
        let sinks =
            sinks.with(|recipe| (recipe.sinks, recipe.d_lse) = (Some(F32), true)).edit(|p| {
                let extremes = [f32::NEG_INFINITY, -200.0, 200.0, 0.0];
                p.sinks.iter_mut().for_each(|sinks| sinks.edit(|[.., head], _| extremes[head]));
            });
        cases.push(Case::new(format!("numbers/{dtype}-extreme-sinks"), sinks));
    }
    cases
}

fn outputs() -> Vec<Case> {
    let mut cases = Vec::new();
    for dtype in [BF16, F32] {
        let recipe = Recipe::new(dtype, 64, 70, 133).heads(2, 1).with(|recipe| {
            (recipe.bias, recipe.sinks) = (Some((dtype, ALL_AXES)), Some(dtype));
            recipe.staging.fewest_outputs = true;
        });
        cases.push(
            Case::new(format!("outputs/{dtype}-no-lse"), recipe.clone().forward_only()).quick(true),
        );
        cases.push(Case::new(format!("outputs/{dtype}-no-d_bias-or-d_sinks"), recipe));
    }
    cases
}
