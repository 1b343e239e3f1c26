//! Cases whose sizes, strides and options are drawn at random, so that they meet what no one thought to list.

use std::ops::Range;

use onchip::DType::F32;
use onchip::{Align, KvFormat, Rope};

use super::cache::Layout;
use super::layer::drawn as layer;
use super::{AppendRecipe, Arrangement, Case, FLOATS, Kind, Lengths, MergeRecipe, Recipe};
use crate::random::Random;

type Draw = fn(&mut Random) -> Kind;

const KINDS: [(&str, Draw); 9] = [
    ("attention", |random| attention(random).into()),
    ("cache", |random| over_a_cache(random).into()),
    ("append", |random| Kind::Append(Box::new(AppendRecipe::varied(cache(random))))),
    ("merge", |random| Kind::Merge(merge(random))),
    ("matmul", |random| layer::matmul(random).into()),
    ("quantised", |random| layer::quantised(random).into()),
    ("rows", |random| layer::rows(random).into()),
    ("rope", |random| layer::rope(random).into()),
    ("elementwise", |random| layer::elementwise(random).into()),
];

/// One case of each kind for each seed. A case depends on nothing but its name.
pub(super) fn cases(seeds: Range<u64>) -> Vec<Case> {
    let of_seed = |seed| {
        KINDS.map(|(kind, draw)| {
            let name = format!("random/{kind}/seed-{seed}");
            let kind = draw(&mut Random::named(&format!("{name} recipe")));
            Case::new(name, kind)
        })
    };
    seeds.flat_map(of_seed).collect()
}

/// Half are the sizes that models have.
fn head_size(random: &mut Random) -> usize {
    if random.one_in(2) { random.pick(&[32, 64, 64, 96, 128]) } else { random.size(160) }
}

fn heads(random: &mut Random, largest_group: usize) -> (usize, usize) {
    let kv_heads = random.size(3);
    (kv_heads * random.size(largest_group), kv_heads)
}

fn length(random: &mut Random, most: usize) -> usize {
    if random.one_in(20) { 0 } else { random.size(most) }
}

fn attention(random: &mut Random) -> Recipe {
    let mut recipe = Recipe::new(random.pick(&FLOATS), head_size(random), 0, 0);
    recipe.dims.1 = random.maybe(head_size).unwrap_or(recipe.dims.0);
    recipe.heads = heads(random, 3);
    let sequences = random.size(3);
    let mut lengths = || (length(random, 150), length(random, 200));
    let lengths: Vec<_> = (0..sequences).map(|_| lengths()).collect();
    recipe.lengths = match random.one_in(3) {
        true => Lengths::Packed(lengths),
        false => Lengths::Dense { batch: sequences, queries: lengths[0].0, keys: lengths[0].1 },
    };
    recipe.options.dropout = random.maybe(|x| (x.pick(&[0.1, 0.5]), x.bits()));
    (recipe.options.deterministic, recipe.d_lse) = (random.one_in(3), random.one_in(3));
    recipe.staging.stored_seed = random.one_in(2);
    with_options(recipe, random)
}

/// What attention takes with or without a cache.
fn with_options(mut recipe: Recipe, random: &mut Random) -> Recipe {
    let axes = |random: &mut Random| [(); 4].map(|()| !random.one_in(3));
    let Recipe { options, staging, .. } = &mut recipe;
    options.causal = random.one_in(2);
    options.align = random.maybe(|_| Align::TopLeft).unwrap_or_default();
    options.window = (random.maybe(|x| x.size(150) - 1), random.maybe(|x| x.size(150) - 1));
    options.scale = random.maybe(|x| x.pick(&[0.03, 0.15, -0.1]));
    options.softcap = random.maybe(|x| x.pick(&[1.5, 30.0]));
    (staging.scratch, staging.fewest_outputs) = (random.one_in(2), random.one_in(5));
    recipe.bias = random.maybe(|x| (x.pick(&FLOATS), axes(x)));
    recipe.mask = random.maybe(axes);
    recipe.alibi = random.maybe(|x| (x.pick(&[F32, recipe.dtype]), x.one_in(2)));
    recipe.sinks = random.maybe(|x| x.pick(&[F32, recipe.dtype]));
    recipe.on_host(random.one_in(3)).arranged(Arrangement::drawn(random))
}

/// A cache that has a slot for each new token.
fn cache(random: &mut Random) -> Recipe {
    let (most_new, is_ragged) = (random.pick(&[1, 4, 16, 50]), random.one_in(3));
    let usual = random.size(most_new);
    let sequence = |_| {
        let new = if is_ragged { length(random, most_new) } else { usual };
        (new, new + length(random, 400))
    };
    let sequences: Vec<_> = (0..4).map(sequence).collect();
    let sequences = &sequences[..random.size(4)];
    let (dtype, format) = (random.pick(&FLOATS), random.pick(KvFormat::ALL));
    let mut recipe = Recipe::cached(dtype, format, head_size(random), sequences);
    recipe.dims.1 = random.maybe(head_size).unwrap_or(recipe.dims.0);
    recipe.heads = heads(random, 6);
    if recipe.dims.0 > 1 && random.one_in(3) {
        let rope = Rope::new(2 * random.size(recipe.dims.0 / 2), 1e4);
        recipe = recipe.rope(rope, random.one_in(2));
    }
    let layout = if random.one_in(4) { Layout::Rows } else { Layout::Pages(1 << random.below(9)) };
    let recipe = recipe.layout(layout).cache(|cache| {
        cache.spare = random.below(4);
        cache.factors = [(); 3].map(|()| random.maybe(|x| [x.one_in(2), x.one_in(2)]));
    });
    recipe.on_host(random.one_in(3)).arranged(Arrangement::drawn(random))
}

fn over_a_cache(random: &mut Random) -> Recipe {
    let recipe = with_options(cache(random), random);
    recipe.with(|recipe| recipe.options.batch_invariant = random.one_in(4))
}

fn merge(random: &mut Random) -> MergeRecipe {
    let shape = [random.size(3), length(random, 40), random.size(5), head_size(random)];
    MergeRecipe {
        dtype: random.pick(&FLOATS),
        shape: shape[random.below(2)..].to_vec(),
        parts: random.size(9),
        level: random.pick(&[0.0, 80.0, -300.0]),
        arrangement: Arrangement::drawn(random),
        answers: Vec::new(),
    }
}
