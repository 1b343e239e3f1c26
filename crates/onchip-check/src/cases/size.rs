//! How much work a case is, and how to make it less for an emulator.

use super::{BadOffsets, Case, Kind, LayerRecipe, Lengths, Recipe};
use crate::tensor::four_axes;

/// Making, placing and judging an element, or a score, takes about as long as this many multiply-adds.
const ELEMENT: usize = 32;

impl Case {
    /// The multiply-adds of its calls, plus 32 for each score and each element that they read or write.
    pub fn work(&self) -> usize {
        match &self.kind {
            Kind::Attention(recipe) => attention(recipe),
            Kind::Invariance(calls) => calls.iter().map(|(_, recipe)| attention(recipe)).sum(),
            Kind::Append(recipe) => attention(&recipe.cache),
            Kind::Merge(recipe) => ELEMENT * (recipe.parts + 1) * count(&recipe.shape),
            Kind::Layer(recipe) => layer(recipe),
            // The quantiser tries many scales.
            Kind::Quantise(recipe) => 4 * ELEMENT * count(&recipe.shape),
            Kind::WideBatch => usize::MAX,
        }
    }

    /// The case with at most so much work. Attention keeps its options and head sizes, and loses tokens.
    pub fn within(mut self, most: usize) -> Option<Self> {
        let whole = self.work();
        let mut work = whole;
        while work > most {
            match &mut self.kind {
                _ if self.name.contains("huge/") => return None,
                Kind::Attention(recipe) if !names_positions(recipe) => shorten(recipe),
                _ => return None,
            }
            let before = std::mem::replace(&mut work, self.work());
            if work == before {
                return None;
            }
        }
        if work < whole {
            self.name += "-shortened";
        }
        Some(self)
    }
}

/// Whether its known answers, or its offsets, hold only at its own size.
fn names_positions(recipe: &Recipe) -> bool {
    !recipe.answers.is_empty() || recipe.bad_offsets.is_some_and(|x| x != BadOffsets::Senseless)
}

/// Takes a quarter off each length. Sequences and heads go only where there are many.
fn shorten(recipe: &mut Recipe) {
    let shorter = |length: usize| length - length / 4;
    let fewer = |count: usize| if count > 9 { shorter(count) } else { count };
    match &mut recipe.lengths {
        Lengths::Dense { batch, queries, keys } => {
            (*batch, *queries, *keys) = (shorter(*batch), shorter(*queries), shorter(*keys));
        }
        Lengths::Packed(lengths) => {
            lengths.truncate(fewer(lengths.len()));
            lengths.iter_mut().for_each(|x| *x = (shorter(x.0), shorter(x.1)));
        }
        Lengths::Cached(cache) => {
            cache.sequences.truncate(fewer(cache.sequences.len()));
            for sequence in &mut cache.sequences {
                (sequence.new, sequence.length) = (shorter(sequence.new), shorter(sequence.length));
            }
        }
    }
    let (left, right) = recipe.options.window;
    recipe.options.window = (left.map(shorter), right.map(shorter));
    let (group, kv_heads) = (recipe.heads.0 / recipe.heads.1, shorter(recipe.heads.1));
    recipe.heads = (fewer(group) * kv_heads, kv_heads);
}

fn count(shape: &[usize]) -> usize {
    shape.iter().product()
}

fn attention(recipe: &Recipe) -> usize {
    let ((heads, kv_heads), width) = (recipe.heads, recipe.dims.0 + recipe.dims.1);
    let sequence = |queries: usize, keys: usize| {
        let elements = (heads * queries + kv_heads * keys) * width;
        heads * queries * keys * (width + ELEMENT) + ELEMENT * elements
    };
    let forward: usize = match &recipe.lengths {
        &Lengths::Dense { batch, queries, keys } => batch * sequence(queries, keys),
        Lengths::Packed(lengths) => lengths.iter().map(|x| sequence(x.0, x.1)).sum(),
        Lengths::Cached(cache) => cache.sequences.iter().map(|x| sequence(x.new, x.length)).sum(),
    };
    forward * if recipe.backward { 3 } else { 1 }
}

fn layer(recipe: &LayerRecipe) -> usize {
    let inputs = recipe.inputs.iter().map(|input| &input.shape[..]);
    let shapes: Vec<_> = recipe.weights.iter().map(|x| &x.shape[..]).chain(inputs).collect();
    let columns = match recipe.operation.name() {
        "matmul" => four_axes(shapes[1])[3],
        "linear" => shapes[usize::from(recipe.weights.is_none())][0],
        _ => 0,
    };
    let left = &recipe.inputs[0].shape;
    let results = if columns > 0 { count(&left[..left.len() - 1]) * columns } else { count(left) };
    count(left) * columns + ELEMENT * (shapes.into_iter().map(count).sum::<usize>() + results)
}
