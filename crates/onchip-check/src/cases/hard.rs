//! Faults that attention libraries are known to have, and that random inputs rarely reach.

use std::f64::consts::LN_2;

use onchip::DType::{self, BF16, F16, F32};

use super::recipe::{ALL_AXES, Edit};
use super::{Arrangement, BadOffsets, Case, Kind, Recipe};
use crate::problem::Problem;

const NEVER: f64 = f64::NEG_INFINITY;

pub(super) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for dtype in [BF16, F32] {
        let groups = [known_answers(dtype), hidden_keys(dtype), not_numbers(dtype)];
        cases.extend(groups.into_iter().flatten().map(|(what, recipe)| {
            Case::new(format!("hard/{dtype}-{what}"), recipe)
                .quick(what == "nan-stays-in-its-sequence")
        }));
    }
    [cases, padding(), in_f16(), bad_offsets(), huge()].concat()
}

/// All scores are equal and value `j` is `j`, so an output is the mean of the visible keys' indices.
fn probe(problem: &mut Problem) {
    problem.q.fill(0.0);
    problem.v.edit(|[_, key, ..], _| key as f32);
}

/// All scores are equal, and the values are 1 and 3.
fn one_and_three(problem: &mut Problem) {
    problem.q.fill(0.0);
    problem.v.edit(|[_, key, ..], _| 1.0 + 2.0 * key as f32);
}

fn edit_mask(problem: &mut Problem, keeps: impl Fn([usize; 4]) -> bool) {
    problem.mask.iter_mut().for_each(|mask| mask.edit(|index, _| keeps(index).into()));
}

fn known_answers(dtype: DType) -> Vec<(&'static str, Recipe)> {
    let new = |queries, keys| Recipe::new(dtype, 64, queries, keys);
    let masked = |queries, axes| new(queries, 2).with(|recipe| recipe.mask = Some(axes));
    let no_key = masked(2, [false, false, true, true]).edit(|p| {
        one_and_three(p);
        edit_mask(p, |[.., query, _]| query == 0);
    });
    let broadcast = masked(1, [true, false, false, true]).batch(2).heads(4, 2).edit(|p| {
        one_and_three(p);
        edit_mask(p, |[batch, .., key]| key == batch);
    });
    let stand_in = Recipe::new(dtype, 128, 2, 2).forward_only().edit(|p| {
        one_and_three(p);
        p.q.fill(256.0);
        p.k.fill(-256.0);
    });
    let capped = new(2, 1).with(|recipe| recipe.options.softcap = Some(50.0)).edit(|p| {
        p.q.edit(|[_, query, ..], _| if query == 0 { 15.0 } else { -15.0 });
        p.k.fill(25.0);
    });
    let corner = new(2, 5).causal(true).edit(probe);
    let empty = Recipe::packed(dtype, 64, &[(0, 0), (0, 1), (1023, 2045)]).causal(true);
    vec![
        (
            "row-sees-no-key",
            no_key.answers(&[
                ("out", 0, 2.0),
                ("out", 64, 0.0),
                ("lse", 0, LN_2),
                ("lse", 1, NEVER),
            ]),
        ),
        (
            "mask-broadcasts-over-heads",
            broadcast.answers(&[
                ("out", 0, 1.0),
                ("out", 255, 1.0),
                ("out", 256, 3.0),
                ("out", 511, 3.0),
            ]),
        ),
        ("scores-below-any-stand-in", stand_in.answers(&[("out", 0, 2.0)])),
        ("softcap-saturates", capped.answers(&[("lse", 0, 50.0), ("lse", 1, -50.0)])),
        ("causal-corner", corner.clone().answers(&[("out", 0, 1.5), ("out", 64, 2.0)])),
        ("causal-corner-topleft", corner.top_left().answers(&[("out", 0, 0.0), ("out", 64, 0.5)])),
        ("empty-sequences", empty.answers(&[("d_k", 0, 0.0), ("d_v", 63, 0.0)])),
    ]
}

/// Whole tiles are hidden before, between and after the visible keys.
fn hidden_keys(dtype: DType) -> Vec<(&'static str, Recipe)> {
    /// A third of the keys, so that a shortened case still shows each query some.
    fn shown(problem: &Problem) -> impl Fn([usize; 4]) -> bool + use<> {
        let keys = problem.k.shape[1];
        move |[.., query, key]| 3 * key / keys == query % 3
    }
    fn hide_with(problem: &mut Problem, hidden: f32) {
        let shown = shown(problem);
        let edit = |index, old: f32| if shown(index) { old.max(-3.0) } else { hidden };
        problem.bias.iter_mut().for_each(|bias| bias.edit(edit));
    }
    let masked = Recipe::new(dtype, 64, 70, 600).with(|recipe| recipe.mask = Some(ALL_AXES));
    let biased =
        Recipe::new(dtype, 64, 70, 600).with(|recipe| recipe.bias = Some((dtype, ALL_AXES)));
    let both = biased.clone().with(|recipe| recipe.mask = Some(ALL_AXES)).edit(|p| {
        hide_with(p, f32::NAN);
        edit_mask(p, shown(p));
    });
    vec![
        ("mask-hides-whole-tiles", masked.edit(|p| edit_mask(p, shown(p)))),
        ("bias-hides-whole-tiles", biased.clone().edit(|p| hide_with(p, f32::NEG_INFINITY))),
        ("bias-is-lowest-finite", biased.edit(|p| hide_with(p, onchip::bf16::MIN.to_f32()))),
        ("mask-hides-nan-bias", both),
    ]
}

fn not_numbers(dtype: DType) -> Vec<(&'static str, Recipe)> {
    let base = Recipe::new(dtype, 64, 70, 210).heads(2, 2).forward_only();
    let lengths = [(70, 70), (45, 45), (130, 130)];
    let packed = Recipe::packed(dtype, 64, &lengths).heads(2, 1).causal(true).edit(|p| {
        let poison = |[_, token, ..]: [usize; 4], old| {
            if (70..115).contains(&token) { f32::NAN } else { old }
        };
        p.d_out.iter_mut().chain([&mut p.q, &mut p.k, &mut p.v]).for_each(|x| x.edit(poison));
    });
    let batched = Recipe::new(dtype, 64, 70, 70).batch(3).heads(2, 1).edit(|p| {
        let poison = |[batch, ..]: [usize; 4], old| if batch == 1 { f32::NAN } else { old };
        p.d_out.iter_mut().chain([&mut p.q, &mut p.k, &mut p.v]).for_each(|x| x.edit(poison));
    });
    fn spoil(index: [usize; 4], old: f32) -> f32 {
        if index == [0, 66, 1, 9] { f32::NAN } else { old }
    }
    let capped = base.clone().with(|recipe| recipe.options.softcap = Some(50.0));
    vec![
        (
            "nan-in-every-query",
            base.clone().edit(|p| p.q.fill(f32::NAN)).answers(&[("out", 0, f64::NAN)]),
        ),
        ("nan-in-one-query", base.clone().edit(|p| p.q.edit(spoil))),
        ("nan-in-one-key", base.clone().edit(|p| p.k.edit(spoil))),
        ("nan-in-one-value", base.edit(|p| p.v.edit(spoil))),
        ("nan-through-softcap", capped.edit(|p| p.q.edit(spoil))),
        ("nan-stays-in-its-sequence", packed),
        ("nan-stays-in-its-batch-entry", batched),
    ]
}

/// Every score is -128, so a padding key that is scored as 0 would get a weight beyond f32's range.
fn padding() -> Vec<Case> {
    let case = |length| {
        let recipe = Recipe::new(BF16, 64, length, length).edit(|p| {
            p.q.fill(4.0);
            p.k.fill(-4.0);
            p.d_out.iter_mut().chain([&mut p.v]).for_each(|tensor| tensor.fill(1.0));
        });
        let answers = [("d_q", 0, 0.0), ("d_q", 64 * length - 1, 0.0)];
        Case::new(format!("hard/bf16-padding-scored-as-zero-{length}"), recipe.answers(&answers))
    };
    [64, 37].map(case).into()
}

/// Answers that bf16 is too coarse to hold, and f16's own narrow range.
fn in_f16() -> Vec<Case> {
    let mut cases = Vec::new();
    for dtype in [F16, F32] {
        let window = |length, left| {
            Recipe::new(dtype, 64, length, length).window(Some(left), Some(0)).edit(probe)
        };
        let narrow = Recipe::new(dtype, 64, 2, 4096).forward_only().edit(|p| {
            p.q.fill(0.0);
            p.v.fill(1024.0);
        });
        let recipes = [
            ("window-hides-whole-tiles", window(640, 9).answers(&[("out", 639 * 64, 634.5)])),
            ("window-of-two", window(3, 1).answers(&[("out", 2 * 64, 1.5)])),
            ("sum-passes-f16-range", narrow.answers(&[("out", 0, 1024.0)])),
        ];
        cases.extend(
            recipes.map(|(what, recipe)| Case::new(format!("hard/{dtype}-{what}"), recipe)),
        );
    }
    cases
}

fn bad_offsets() -> Vec<Case> {
    fn set(problem: &mut Problem, queries: [i32; 4], keys: [i32; 4]) {
        problem.offsets = Some([queries.into(), keys.into()]);
    }
    let faults: [(&str, Edit); 6] = [
        ("short", |p| set(p, [0, 70, 100, 150], [0, 90, 95, 200])),
        ("falling", |p| set(p, [0, 200, 30, 230], [0, 250, 10, 260])),
        ("negative", |p| set(p, [-300, -1, 70, 230], [0, -100_000, 90, 260])),
        ("overrunning", |p| set(p, [0, 70, 231, 100_000], [0, 300, 600, 1 << 30])),
        ("extreme", |p| {
            set(p, [i32::MIN, i32::MAX, i32::MIN, i32::MAX], [i32::MAX, i32::MIN, 0, i32::MAX])
        }),
        ("overlapping", |p| set(p, [0, 230, 0, 230], [0, 260, 0, 260])),
    ];
    let mut cases = Vec::new();
    for (what, edit) in faults {
        let fault = if what == "short" { BadOffsets::Short } else { BadOffsets::Senseless };
        let base = |dtype| {
            let recipe = Recipe::packed(dtype, 64, &[(70, 90), (30, 5), (130, 165)]).heads(4, 2);
            recipe.edit(edit).with(|r| (r.bad_offsets, r.staging.scratch) = (Some(fault), true))
        };
        // Sequences grow past the bias's axes, and blocks that wait their turn must still get it.
        let biased = base(F16).with(|recipe| {
            (recipe.bias, recipe.options.dropout) = (Some((F32, ALL_AXES)), Some((0.1, 3)));
            recipe.options.deterministic = true;
        });
        cases.extend([
            Case::new(format!("bad-offsets/bf16-{what}"), base(BF16).causal(true)).quick(true),
            Case::new(format!("bad-offsets/f32-{what}"), base(F32).causal(true)),
            Case::new(format!("bad-offsets/f16-bias-det-{what}"), biased)
                .quick(what.starts_with("over")),
        ]);
    }
    cases
}

fn huge() -> Vec<Case> {
    let far = |batch, only: &'static [&'static str]| {
        let recipe =
            Recipe::new(BF16, 64, 70, 90).batch(batch).heads(2, 2).arranged(Arrangement::Far);
        let axis = if batch == 1 { "tokens" } else { "batch" };
        let name = format!("huge/{axis}-past-4GiB-{}", only.join("-"));
        Case::new(name, recipe.with(|recipe| recipe.staging.only = only))
    };
    let mut cases = vec![
        Case::new(
            "huge/65536-batch-entries",
            Recipe::new(BF16, 7, 1, 1).batch(65_536).causal(true).with(|r| r.dims.1 = 3),
        ),
        Case::new(
            "huge/65536-heads",
            Recipe::new(BF16, 7, 1, 2).heads(65_536, 65_536).causal(true).with(|r| r.dims.1 = 3),
        ),
        Case::new("huge/8300-one-token-sequences", Kind::WideBatch),
    ];
    for batch in [1, 3] {
        let groups: [&[&str]; 4] = [&["q", "d_k"], &["k", "d_v"], &["v", "d_q"], &["out", "d_out"]];
        cases.extend(groups.map(|only| far(batch, only)));
    }
    cases
}
