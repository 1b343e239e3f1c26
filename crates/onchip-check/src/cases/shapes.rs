//! Plain and causal attention over the sizes at which tiling goes wrong.

use onchip::DType::{self, BF16, F16, F32};

use super::recipe::ALL_AXES;
use super::{Case, Recipe};

/// The types and head sizes that have kernels tuned for them.
const TUNED: [(DType, usize); 4] = [(BF16, 64), (BF16, 128), (BF16, 256), (F32, 64)];

/// Queries and keys on, just before and just after the edges of tiles from 64 to 192 wide.
const LENGTHS: [(usize, usize); 12] = [
    (128, 128),
    (1, 1),
    (1, 353),
    (3, 81),
    (63, 65),
    (64, 192),
    (65, 63),
    (127, 177),
    (129, 1),
    (192, 160),
    (193, 385),
    (386, 191),
];

pub(super) fn cases() -> Vec<Case> {
    [lengths(), head_sizes(), many_tiles(), empty(), same_bits()].concat()
}

fn label(recipe: &Recipe) -> String {
    let causal = if recipe.options.causal { "-causal" } else { "" };
    format!("{}-d{}{causal}", recipe.dtype, recipe.dims.0)
}

fn lengths() -> Vec<Case> {
    let mut cases = Vec::new();
    for (dtype, head_dim) in TUNED {
        for causal in [false, true] {
            for (queries, keys) in LENGTHS.into_iter().chain([(1100, 1100)]) {
                let heads = if queries > 1000 { 1 } else { 3 };
                let recipe =
                    Recipe::new(dtype, head_dim, queries, keys).heads(heads, heads).causal(causal);
                let name = format!("lengths/{}-q{queries}k{keys}", label(&recipe));
                cases.push(
                    Case::new(name, recipe).quick(queries == 193 && causal == (head_dim != 128)),
                );
            }
        }
    }
    cases
}

fn head_sizes() -> Vec<Case> {
    let sizes = [
        (F16, 1, 1),
        (BF16, 7, 3),
        (BF16, 32, 32),
        (F16, 80, 80),
        (BF16, 96, 96),
        (F16, 100, 100),
        (BF16, 192, 128),
        (F16, 40, 255),
        (BF16, 257, 320),
        (F16, 512, 512),
        (BF16, 576, 512),
        (F32, 1, 5),
        (F32, 161, 250),
        (F32, 576, 576),
    ];
    let case = |(dtype, head_dim, value_dim): (DType, usize, usize)| {
        let mut recipe = Recipe::new(dtype, head_dim, 135, 203).batch(2).heads(2, 1).causal(true);
        recipe.dims.1 = value_dim;
        recipe.backward = head_dim.max(value_dim) <= 256;
        Case::new(format!("head-size/{dtype}-d{head_dim}v{value_dim}"), recipe)
            .quick(matches!(head_dim, 7 | 576))
    };
    sizes.map(case).into()
}

/// More tiles than a large GPU has multiprocessors, so that each block of a persistent kernel takes several.
fn many_tiles() -> Vec<Case> {
    let mut cases = Vec::new();
    for (dtype, head_dim) in TUNED {
        let full = Recipe::new(dtype, head_dim, 20, 390).batch(3).heads(100, 10);
        let causal = Recipe::new(dtype, head_dim, 200, 200).batch(7).heads(10, 10).causal(true);
        cases.extend(
            [full, causal]
                .map(|recipe| Case::new(format!("many-tiles/{}", label(&recipe)), recipe)),
        );
    }
    let lengths: Vec<_> = (0..60).map(|i| (i * 37 % 150, i * 53 % 270)).collect();
    let packed = Recipe::packed(BF16, 64, &lengths).heads(6, 3).causal(true);
    let blind = Recipe::new(BF16, 64, 600, 70).batch(5).heads(8, 8).causal(true);
    cases.extend([
        Case::new("many-tiles/packed", packed),
        Case::new("many-tiles/most-see-no-key", blind),
    ]);
    cases
}

fn empty() -> Vec<Case> {
    let mut cases = Vec::new();
    for dtype in [BF16, F32] {
        let dense = |queries, keys| Recipe::new(dtype, 64, queries, keys).batch(2).heads(2, 1);
        let packed = |lengths| Recipe::packed(dtype, 64, lengths).heads(2, 1).causal(true);
        let learned = |recipe: &mut Recipe| {
            (recipe.sinks, recipe.bias, recipe.d_lse) = (Some(F32), Some((dtype, ALL_AXES)), true);
        };
        let shared_bias =
            |recipe: &mut Recipe| recipe.bias = Some((dtype, [false, false, true, true]));
        let recipes = [
            ("batch", dense(5, 7).batch(0)),
            ("queries", dense(0, 7)),
            ("keys", dense(5, 0)),
            ("heads", dense(5, 7).heads(0, 1)),
            ("keys-with-sinks", dense(5, 0).with(learned)),
            ("queries-with-sinks", dense(0, 7).with(learned)),
            ("batch-with-bias", dense(5, 7).batch(0).with(learned).with(shared_bias)),
            ("sequences", packed(&[])),
            ("packed-keys", packed(&[(3, 0), (4, 0)])),
            ("packed-queries", packed(&[(0, 3), (0, 4)])),
        ];
        cases.extend(recipes.map(|(what, recipe)| {
            Case::new(format!("empty/{dtype}-no-{what}"), recipe)
                .quick(what == "keys" || what == "queries")
        }));
    }
    cases
}

/// Many key tiles add to each gradient, so a race has room to show.
fn same_bits() -> Vec<Case> {
    let deterministic = |recipe: &mut Recipe| recipe.options.deterministic = true;
    let mut cases = Vec::new();
    for (dtype, head_dim) in TUNED {
        let recipe = Recipe::new(dtype, head_dim, 300, 650).heads(256 / head_dim * 2, 1);
        let recipe = recipe.causal(head_dim != 64).with(deterministic);
        cases.push(
            Case::new(format!("same-bits/{}", label(&recipe)), recipe).quick(head_dim == 128),
        );
    }
    let options = Recipe::packed(F16, 64, &[(200, 400), (150, 90)]).heads(4, 2).with(|recipe| {
        (recipe.bias, recipe.sinks) = (Some((F32, [false, false, false, true])), Some(F32));
        recipe.options.dropout = Some((0.1, 3));
    });
    cases.push(Case::new("same-bits/f16-packed-bias-sinks-dropout", options.with(deterministic)));
    cases
}
