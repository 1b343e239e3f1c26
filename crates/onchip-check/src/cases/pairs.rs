//! Cases in which every value of every option meets every value of every other.

use std::collections::BTreeSet;

use onchip::Align;
use onchip::DType::{self, BF16, F16, F32};

use super::recipe::{ALL_AXES, Lengths};
use super::{Arrangement, Case, Recipe};
use crate::random::Random;

/// One value of an option: its word in the case's name, and how to set it.
type Level = (&'static str, fn(&mut Recipe));

const OFF: Level = ("", |_| {});

/// Applied in order, so packing follows the lengths.
const OPTIONS: &[&[Level]] = &[
    &[
        ("d64", |r| r.dims = (64, 64)),
        ("d128", |r| r.dims = (128, 128)),
        ("d256", |r| r.dims = (256, 256)),
        ("d77v40", |r| r.dims = (77, 40)),
    ],
    &[("", |r| r.heads = (2, 2)), ("gqa", |r| r.heads = (4, 2)), ("mqa", |r| r.heads = (3, 1))],
    &[
        ("q197k197", |r| r.lengths = Lengths::Dense { batch: 2, queries: 197, keys: 197 }),
        ("q131k290", |r| r.lengths = Lengths::Dense { batch: 2, queries: 131, keys: 290 }),
        ("q263k140", |r| r.lengths = Lengths::Dense { batch: 2, queries: 263, keys: 140 }),
    ],
    &[OFF, ("packed", pack), ("hostpacked", |r| (pack(r), r.staging.host_offsets = true).0)],
    &[OFF, ("causal", |r| r.options.causal = true)],
    &[OFF, ("topleft", |r| r.options.align = Align::TopLeft)],
    &[
        OFF,
        ("left", |r| r.options.window = (Some(70), None)),
        ("right", |r| r.options.window = (None, Some(33))),
        ("window", |r| r.options.window = (Some(45), Some(19))),
    ],
    &[
        OFF,
        ("scale", |r| r.options.scale = Some(0.15)),
        ("negscale", |r| r.options.scale = Some(-0.1)),
    ],
    &[OFF, ("softcap", |r| r.options.softcap = Some(2.5))],
    &[
        OFF,
        ("biasf32", |r| r.bias = Some((F32, ALL_AXES))),
        ("biasf16", |r| r.bias = Some((F16, [false, true, true, true]))),
        ("biasbf16", |r| r.bias = Some((BF16, [true, false, true, true]))),
    ],
    &[OFF, ("mask", |r| r.mask = Some([true, false, true, true]))],
    &[
        OFF,
        ("alibi", |r| r.alibi = Some((F32, false))),
        ("alibis", |r| r.alibi = Some((r.dtype, true))),
    ],
    &[OFF, ("sinks", |r| r.sinks = Some(if r.d_lse { F32 } else { r.dtype }))],
    &[
        OFF,
        ("dropout", |r| r.options.dropout = Some((0.25, 0xfeed_5eed_0123_4567))),
        ("storedseed", |r| {
            r.options.dropout = Some((0.1, 0x8000_0001_0000_0002));
            r.staging.stored_seed = true;
        }),
    ],
    &[OFF, ("dlse", |r| r.d_lse = true)],
    &[OFF, ("det", |r| r.options.deterministic = true)],
    &[OFF, ("scratch", |r| r.staging.scratch = true)],
    &[
        OFF,
        ("permuted", |r| r.staging.arrangement = Arrangement::Permuted),
        ("padded", |r| r.staging.arrangement = Arrangement::Padded),
        ("mixed", |r| r.staging.arrangement = Arrangement::Mixed),
    ],
];

/// Keeps the dense lengths as one sequence, among short and empty ones.
fn pack(recipe: &mut Recipe) {
    if let Lengths::Dense { queries, keys, .. } = recipe.lengths {
        recipe.lengths = Lengths::Packed(vec![(37, 70), (0, 3), (queries, keys), (5, 0), (66, 9)]);
    }
}

/// f32 has a cover of its own, since some kernel families take only 16-bit types.
pub(super) fn cases() -> Vec<Case> {
    [cases_in(&[BF16, F16]), cases_in(&[F32])].concat()
}

fn cases_in(dtypes: &[DType]) -> Vec<Case> {
    let counts: Vec<_> =
        [dtypes.len()].into_iter().chain(OPTIONS.iter().map(|o| o.len())).collect();
    let mut seen = BTreeSet::new();
    let case = |row: Vec<usize>| {
        let mut recipe = Recipe::new(dtypes[row[0]], 0, 0, 0);
        let mut name = format!("pairs/{}", recipe.dtype);
        for (levels, &level) in OPTIONS.iter().zip(&row[1..]) {
            let (word, set) = levels[level];
            set(&mut recipe);
            name.extend(["-", word].into_iter().filter(|_| !word.is_empty()));
        }
        let known = seen.len();
        seen.extend(row.into_iter().enumerate());
        Case::new(name, recipe).quick(seen.len() > known)
    };
    cover(&counts).into_iter().map(case).collect()
}

/// Rows of levels, one for each option, that hold every pair. Each row is climbed to from random starts.
fn cover(counts: &[usize]) -> Vec<Vec<usize>> {
    const STARTS: usize = 12;
    let (options, most) = (counts.len(), counts.iter().copied().max().unwrap_or(0));
    let slot =
        |(a, x): (usize, usize), (b, y): (usize, usize)| ((a * most + x) * options + b) * most + y;
    let levels: Vec<_> = (0..options).flat_map(|a| (0..counts[a]).map(move |x| (a, x))).collect();
    let pairs = || levels.iter().flat_map(|&a| levels.iter().map(move |&b| (a, b)));
    let mut missing = vec![false; (options * most).pow(2)];
    pairs().for_each(|(a, b)| missing[slot(a, b)] = a.0 != b.0);

    let (mut random, mut rows) = (Random::new(1), Vec::new());
    while let Some((a, b)) = pairs().find(|&(a, b)| missing[slot(a, b)]) {
        // Pairs of options with many levels are the scarce ones, so they count for more.
        let gain = |row: &[usize], level: (usize, usize)| -> usize {
            let new = row.iter().copied().enumerate().filter(|&other| missing[slot(level, other)]);
            new.map(|(other, _)| counts[other] * counts[level.0]).sum()
        };
        let climb = |_| {
            let mut row: Vec<_> = counts.iter().map(|&count| random.below(count)).collect();
            (row[a.0], row[b.0]) = (a.1, b.1);
            for option in (0..3 * options).map(|step| step % options) {
                for level in (0..counts[option]).filter(|_| option != a.0 && option != b.0) {
                    if gain(&row, (option, level)) > gain(&row, (option, row[option])) {
                        row[option] = level;
                    }
                }
            }
            row
        };
        let total = |row: &Vec<usize>| -> usize {
            row.iter().copied().enumerate().map(|level| gain(row, level)).sum()
        };
        let row = (0..STARTS).map(climb).max_by_key(total).expect("there is a start");
        for (a, b) in pairs().filter(|(a, b)| row[a.0] == a.1 && row[b.0] == b.1) {
            missing[slot(a, b)] = false;
        }
        rows.push(row);
    }
    rows
}
