//! Cases for joining partial results.

use onchip::DType;

use super::{Answer, Arrangement, Case, FLOATS, Kind};
use crate::problem::lse_shape;
use crate::random::Random;
use crate::tensor::Tensor;

/// A merge case. Where a part saw no key, its output holds NaN, which must be ignored.
#[derive(Clone, Debug)]
pub(crate) struct MergeRecipe {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub parts: usize,
    /// Added to every log-sum-exp.
    pub level: f32,
    pub arrangement: Arrangement,
    pub answers: Vec<Answer>,
}

impl MergeRecipe {
    /// Each part's `[out, lse]`.
    pub fn parts(&self, random: &mut Random) -> Vec<[Tensor; 2]> {
        let part = |_| {
            let lse =
                Tensor::from_fn(DType::F32, &lse_shape(&self.shape), |_| match random.below(4) {
                    0 => f32::NEG_INFINITY,
                    _ => self.level + 2.0 * random.number(),
                });
            let mut out = random.normal(self.dtype, &self.shape);
            out.edit(|[batch, query, head, _], old| match lse.at([0, batch, head, query]) {
                f32::NEG_INFINITY if self.level.is_finite() => f32::NAN,
                f32::NEG_INFINITY => 0.0,
                _ => old,
            });
            [out, lse]
        };
        (0..self.parts).map(part).collect()
    }
}

pub(super) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for dtype in FLOATS {
        let base = MergeRecipe {
            dtype,
            shape: vec![2, 37, 3, 64],
            parts: 2,
            level: 0.0,
            arrangement: Arrangement::Dense,
            answers: Vec::new(),
        };
        let with = |change: fn(&mut MergeRecipe)| {
            let mut recipe = base.clone();
            change(&mut recipe);
            recipe
        };
        let recipes = [
            ("two", base.clone()),
            ("one", with(|r| r.parts = 1)),
            ("forty", with(|r| r.parts = 40)),
            ("packed-odd", with(|r| (r.shape, r.parts) = (vec![45, 2, 77], 3))),
            ("wide", with(|r| r.shape = vec![1, 9, 2, 576])),
            ("large-lse", with(|r| r.level = 1e4)),
            ("small-lse", with(|r| r.level = -1e4)),
            ("strided", with(|r| (r.arrangement, r.parts) = (Arrangement::Mixed, 5))),
            ("many-rows", with(|r| r.shape = vec![70_000, 1, 1, 3])),
            ("empty", with(|r| r.shape = vec![2, 0, 3, 64])),
            (
                "no-key-at-all",
                with(|r| {
                    r.level = f32::NEG_INFINITY;
                    r.answers = vec![("out", 0, 0.0), ("lse", 0, f64::NEG_INFINITY)];
                }),
            ),
        ];
        cases.extend(recipes.map(|(what, recipe)| {
            Case::new(format!("merge/{dtype}-{what}"), Kind::Merge(recipe)).quick(what == "strided")
        }));
    }
    cases
}
