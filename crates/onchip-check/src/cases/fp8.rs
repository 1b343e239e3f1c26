//! Prefill with q, k and v all in E4M3.

use onchip::DType::{self, BF16, F16};
use onchip::KvFormat;

use super::cache::Layout;
use super::{Arrangement, Case, Recipe};
use crate::problem::Problem;

fn fp8(out: DType, head_dim: usize, sequences: &[(usize, usize)]) -> Recipe {
    let recipe = Recipe::cached(out, KvFormat::Fp8, head_dim, sequences).layout(Layout::Full);
    recipe.heads(2, 2).cache(|cache| {
        (cache.raw, cache.fp8_queries, cache.factors) = (true, true, [Some([true; 2]); 3]);
    })
}

/// Makes one factor of each tensor 0 and one negative, each in a head of its own.
fn odd_factors(problem: &mut Problem) {
    let factors = problem.serving.iter_mut().flat_map(|x| x.factors.iter_mut().flatten());
    for (side, factor) in factors.enumerate() {
        factor.values[side] = 0.0;
        factor.values[3 + side] *= -1.0;
    }
}

/// Equal weights, and values of 1024 and 1664: a sum that keeps too few bits stops growing.
fn narrow_sums(problem: &mut Problem) {
    problem.q.fill(0.0);
    problem.v.edit(|[.., column], _| [256.0, 416.0][column % 2]);
    problem.serving.iter_mut().flat_map(|x| &mut x.factors[2]).for_each(|factor| factor.fill(4.0));
}

/// Blocks are met last first. Each of these keys outweighs all met before it, from another place in its block.
fn late_peaks(problem: &mut Problem) {
    problem.q.edit(|[.., column], old| if column < 4 { 448.0 } else { old });
    problem.k.edit(|[_, key, _, column], old| match (column, key) {
        (0..4, 700) => 64.0,
        (0..4, 385) => 192.0,
        (0..4, 190) => 448.0,
        (0..4, _) => 0.0,
        _ => old,
    });
}

/// No score is near 0, and they fall along the keys.
fn negative_scores(problem: &mut Problem) {
    problem.q.edit(|[.., column], old| if column < 4 { 448.0 } else { old });
    problem.k.edit(|[_, key, _, column], old| match column {
        0 => -(key as f32) / 2.0,
        1..4 => -448.0,
        _ => old,
    });
}

pub(super) fn cases() -> Vec<Case> {
    let full = |sequences: &[_]| fp8(BF16, 128, sequences).causal(false);
    let causal = |sequences: &[_]| fp8(BF16, 128, sequences);
    let factors = |factors| full(&[(150, 210); 2]).cache(|cache| cache.factors = factors);
    let narrow = full(&[(130, 16_384)]).heads(1, 1).edit(narrow_sums);
    let packed = [(70, 9), (0, 30), (200, 333), (25, 0), (129, 129)];
    let recipes = [
        ("d128", full(&[(128, 128)])),
        ("d128-q193k385", full(&[(193, 385); 2])),
        ("d128-q129k1", full(&[(129, 1)])),
        ("d128-no-keys", full(&[(40, 0)])),
        ("d128-long", full(&[(140, 2300)])),
        ("d128-late-peaks", full(&[(70, 900)]).edit(late_peaks)),
        ("d128-negative-scores", full(&[(70, 800)]).edit(negative_scores)),
        ("d128-no-factors", factors([None; 3])),
        (
            "d128-broadcast-factors",
            factors([Some([false; 2]), Some([false, true]), Some([true, false])]),
        ),
        ("d128-zero-and-negative-factors", full(&[(150, 210); 2]).heads(8, 4).edit(odd_factors)),
        ("d128-many-tiles", full(&[(20, 390); 3]).heads(100, 10)),
        ("d128-narrow-sums", narrow.answers(&[("out", 0, 1024.0), ("out", 1, 1664.0)])),
        ("d128-causal", causal(&[(386, 386)]).heads(6, 2).with(|x| x.staging.scratch = true)),
        ("d128-causal-q386k191", causal(&[(386, 191)])),
        ("d128-causal-long", causal(&[(2100, 2100)]).heads(1, 1)),
        (
            "d128-causal-zero-and-negative-factors",
            causal(&[(150, 210); 2]).heads(4, 4).edit(odd_factors),
        ),
        ("d128-causal-head-major", causal(&[(150, 210); 2]).arranged(Arrangement::Permuted)),
        ("d128-causal-padded", causal(&[(150, 210); 2]).arranged(Arrangement::Padded)),
        ("d128-causal-unaligned", causal(&[(150, 210); 2]).arranged(Arrangement::Shifted)),
        ("d128-causal-paged", causal(&[(150, 210), (150, 400)]).layout(Layout::Pages(16))),
        ("d64-f16-causal-packed", fp8(F16, 64, &packed).heads(4, 2)),
        ("d256-window", fp8(BF16, 256, &[(270, 600)]).causal(false).window(Some(200), Some(1))),
        ("d72-f16-causal", fp8(F16, 72, &[(135, 203); 2]).heads(3, 1)),
    ];
    let case = |(what, recipe)| {
        Case::new(format!("serving/fp8/{what}"), recipe).quick(what == "d128-causal")
    };
    recipes.map(case).into()
}
