//! Attention whose products are of 8-bit integers.

use onchip::DType::{self, BF16, F16, F32};
use onchip::{Compute, KvFormat, Rope};

use super::recipe::ALL_AXES;
use super::{Arrangement, Case, Recipe};
use crate::problem::Problem;

/// Keys that share far more than they differ by, as a model's do.
fn common_part(problem: &mut Problem) {
    problem.k.edit(|[.., column], x| x + if column % 5 == 0 { 40.0 } else { 0.0 });
}

/// Every code is the largest, so a sum of bytes that saturates at 16 bits is wrong.
fn largest_codes(problem: &mut Problem) {
    problem.q.fill(-1.0);
    problem.k.edit(|[_, key, ..], _| if key % 2 == 0 { 1.0 } else { -1.0 });
    problem.v.fill(-3.0);
}

/// The mask hides the last keys, which are huge or NaN, and share a block with some that are seen.
fn wild_padding(problem: &mut Problem) {
    let wild = |[_, key, head, _]: [usize; 4], x| if key < 45 { x } else { [1e30, f32::NAN][head] };
    problem.k.edit(wild);
    problem.v.edit(wild);
    problem.mask.iter_mut().for_each(|mask| mask.edit(|[.., key], _| f32::from(key < 45)));
}

/// One NaN in each of q, k and v, in three different heads.
fn visible_nans(problem: &mut Problem) {
    for (head, tensor) in [&mut problem.q, &mut problem.k, &mut problem.v].into_iter().enumerate() {
        tensor.edit(|index, x| if index == [0, 7, head, 3] { f32::NAN } else { x });
    }
}

fn zeros(problem: &mut Problem) {
    for (head, tensor) in [&mut problem.q, &mut problem.k, &mut problem.v].into_iter().enumerate() {
        tensor.edit(|index, x| if index[2] == head { 0.0 } else { x });
    }
}

pub(super) fn cases() -> Vec<Case> {
    let plain = |dtype: DType, head_dim, queries, keys| Recipe::new(dtype, head_dim, queries, keys);
    let small = || plain(F32, 64, 70, 100).heads(4, 2);
    let cached = |format, head_dim| Recipe::cached(F32, format, head_dim, &[(1, 150), (20, 77)]);
    let every_option = small().batch(2).window(Some(50), Some(9)).with(|recipe| {
        (recipe.options.softcap, recipe.options.dropout) = (Some(3.0), Some((0.2, 5)));
        (recipe.bias, recipe.mask) = (Some((F32, ALL_AXES)), Some(ALL_AXES));
        (recipe.alibi, recipe.sinks) = (Some((F32, true)), Some(F32));
    });
    let padding = plain(F32, 32, 20, 60).heads(2, 2).edit(wild_padding);
    let recipes = [
        ("f32-d64", small()),
        (
            "bf16-d128-causal",
            plain(BF16, 128, 150, 150).causal(true).with(|x| x.staging.scratch = true),
        ),
        ("f16-d100-top-left", plain(F16, 100, 33, 97).heads(3, 1).causal(true).top_left()),
        ("d7-values-of-40", plain(F32, 7, 65, 31).with(|x| x.dims.1 = 40)),
        ("d576-values-of-512", plain(F32, 576, 17, 40).with(|x| x.dims.1 = 512)),
        ("one-key", plain(F32, 64, 5, 1)),
        ("rows-with-no-key", plain(F32, 32, 90, 40).causal(true)),
        ("several-blocks", plain(F32, 16, 600, 300).window(Some(70), None)),
        ("split-keys", plain(F32, 32, 2, 2100).heads(6, 2)),
        ("packed", Recipe::packed(F32, 48, &[(40, 70), (0, 9), (5, 0), (66, 33)]).causal(true)),
        ("transposed", small().arranged(Arrangement::Transposed)),
        ("negative-scale", small().with(|x| x.options.scale = Some(-0.2))),
        ("every-option", every_option),
        ("common-part", small().edit(common_part)),
        ("largest-codes", plain(F32, 64, 16, 64).edit(largest_codes)),
        ("wild-padding", padding.with(|x| x.mask = Some([false, false, false, true]))),
        ("visible-nans", plain(F32, 32, 20, 40).heads(4, 4).edit(visible_nans)),
        ("zeros", plain(F32, 32, 20, 40).heads(3, 3).edit(zeros)),
        ("f16-cache-rope", cached(KvFormat::F16, 64).rope(Rope::new(64, 1e4), false)),
        ("int8-cache-d100", cached(KvFormat::Int8, 100)),
        ("int4-cache", cached(KvFormat::Int4, 64)),
        (
            "fp8-cache-factors",
            cached(KvFormat::Fp8, 64).cache(|x| x.factors = [Some([true; 2]); 3]),
        ),
    ];
    let case = |(what, recipe): (&str, Recipe)| {
        let recipe = recipe.forward_only().with(|x| x.options.compute = Compute::Int8);
        Case::new(format!("int8/{what}"), recipe)
            .quick(["every-option", "largest-codes"].contains(&what))
    };
    recipes.map(case).into()
}
