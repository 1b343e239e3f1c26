//! Calls of the layer's operations, drawn at random. Each tensor has strides of its own.

use onchip::DType::{I32, I64};
use onchip::Rope;

use super::{Form, LayerRecipe, elementwise, matmul, norm, quantised, rope};
use crate::cases::{Arrangement, FLOATS};
use crate::layer::Operation;
use crate::random::Random;

fn arranged(recipe: LayerRecipe, random: &mut Random) -> LayerRecipe {
    let names: Vec<_> =
        recipe.inputs.iter().map(|input| input.name).chain(["out", "sum"]).collect();
    names.into_iter().fold(recipe, |recipe, name| recipe.arranged(name, Arrangement::drawn(random)))
}

/// Up to `most` short axes.
fn batch(random: &mut Random, most: usize) -> Vec<usize> {
    (0..random.below(most + 1)).map(|_| random.size(4)).collect()
}

/// A shape that broadcasts to `shape`.
fn part_of(shape: &[usize], random: &mut Random) -> Vec<usize> {
    let first = random.maybe(|x| x.below(shape.len() + 1)).unwrap_or(0);
    shape[first..].iter().map(|&size| if random.one_in(4) { 1 } else { size }).collect()
}

/// Half are of whole numbers, which leave no room for a lost term.
fn product(recipe: LayerRecipe, random: &mut Random) -> LayerRecipe {
    let recipe = recipe.bias(random.maybe(|x| x.pick(&FLOATS)));
    let recipe = arranged(recipe, random).f32_out(random.one_in(4)).scratch(random.one_in(2));
    if random.one_in(2) { recipe.whole_numbers() } else { recipe }
}

pub(crate) fn matmul(random: &mut Random) -> LayerRecipe {
    let (batch, [m, n, k]) = (batch(random, 2), [140, 140, 300].map(|most| random.size(most)));
    let [a, b] = [[m, k], [k, n]].map(|matrix| [part_of(&batch, random), matrix.into()].concat());
    product(matmul::batched(random.pick(&matmul::MIXES), &a, &b), random)
}

pub(crate) fn quantised(random: &mut Random) -> LayerRecipe {
    let format = random.pick(&quantised::formats().collect::<Vec<_>>());
    let x = [batch(random, 1), vec![random.size(40), random.size(700)]].concat();
    let recipe = quantised::over(format, random.pick(&FLOATS), &x, random.size(140));
    let recipe = product(recipe, random);
    if !recipe.exact && random.one_in(2) { quantised::int8_activations(recipe) } else { recipe }
}

pub(crate) fn rows(random: &mut Random) -> LayerRecipe {
    let (dtype, shape) =
        (random.pick(&FLOATS), [batch(random, 3), vec![random.size(3000)]].concat());
    let mut recipe = match random.below(3) {
        0 => return arranged(norm::softmax(dtype, &shape), random),
        1 => norm::norm(norm::RMS, dtype, &shape),
        _ => norm::norm(norm::LAYER, dtype, &shape).bias(random.maybe(|x| x.pick(&FLOATS))),
    };
    recipe.inputs[1].dtype = random.pick(&FLOATS);
    if random.one_in(2) {
        let form = random.pick(&[Form::Apart, Form::InPlace, Form::WithoutSum]);
        recipe = norm::with_residual(recipe, form);
    }
    arranged(recipe, random)
}

pub(crate) fn rope(random: &mut Random) -> LayerRecipe {
    let turned = 2 * random.size(80);
    let size = turned + random.maybe(|x| x.size(40)).unwrap_or(0);
    let rope = Rope::new(turned, 5e5).map(|rope| rope.interleaved(random.one_in(2)));
    let shape = [random.size(3), random.size(30), random.size(9), size];
    let mut recipe = rope::rotate(rope, random.pick(&FLOATS), shape);
    recipe.inputs[1].dtype = random.pick(&[I32, I64]);
    if random.one_in(2) {
        recipe = rope::in_place(recipe, random.size(4));
    }
    arranged(recipe, random)
}

pub(crate) fn elementwise(random: &mut Random) -> LayerRecipe {
    let shape = [batch(random, 3), vec![random.size(600)]].concat();
    let operation = &[Operation::Silu, Operation::Swiglu, Operation::Add, Operation::Mul];
    let operation = &operation[random.below(4)];
    let broadcasts = matches!(operation, Operation::Add | Operation::Mul);
    let [a, b] = [(); 2].map(|()| if broadcasts { part_of(&shape, random) } else { shape.clone() });
    arranged(elementwise::elementwise(operation, random.pick(&FLOATS), [&a, &b]), random)
}
