//! Cases in which every value of every option meets every value of every other.

use std::collections::BTreeSet;

use onchip::Align;
use onchip::DType::{self, BF16, F16, F32};

use super::cover::cover;
use super::recipe::{ALL_AXES, Lengths};
use super::{Arrangement, Case, Recipe};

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

/// The cover is made in 16-bit types, since some kernel families take no other. f32 has a smaller one, and
/// meets the remaining head sizes and types of bias in two more cases.
pub(super) fn cases() -> Vec<Case> {
    let rest = [
        ["d128", "gqa", "q131k290", "causal", "biasf16", "dropout"],
        ["d256", "mqa", "q263k140", "packed", "biasbf16", "softcap"],
    ];
    let levels = || OPTIONS.iter().copied().flatten();
    let rest = rest.map(|words| case(F32, levels().filter(|(word, _)| words.contains(word))));
    let small = cases_in(&[F32], &["d128", "d256", "biasf16", "biasbf16"]);
    [cases_in(&[BF16, F16], &[]), small, rest.into()].concat()
}

fn case<'l>(dtype: DType, levels: impl IntoIterator<Item = &'l Level>) -> Case {
    let (mut name, mut recipe) = (format!("pairs/{dtype}"), Recipe::new(dtype, 0, 0, 0));
    for (word, set) in levels {
        set(&mut recipe);
        name.extend(["-", word].into_iter().filter(|_| !word.is_empty()));
    }
    Case::new(name, recipe)
}

/// A GPU compiles each variant, so the variants are chosen first, as few as hold every pair of what changes
/// a kernel. The cases then vary the rest within them.
fn cases_in(dtypes: &[DType], without: &[&str]) -> Vec<Case> {
    let kept = |levels: &'static [Level]| levels.iter().filter(|(word, _)| !without.contains(word));
    let options: Vec<Vec<_>> = OPTIONS.iter().map(|levels| kept(levels).collect()).collect();
    let mut kinds = vec![(0..dtypes.len()).map(|dtype| vec![dtype]).collect()];
    kinds.extend(options.iter().map(|levels| by_kernel(levels)));

    let any_kind = kinds.iter().map(|kinds| (0..kinds.len()).collect()).collect();
    let levels_of =
        |row: Vec<usize>| row.iter().zip(&kinds).map(|(&i, of)| of[i].clone()).collect();
    let variants: Vec<_> = cover(&[any_kind]).into_iter().map(levels_of).collect();

    let mut seen = BTreeSet::new();
    let case = |row: Vec<usize>| {
        let known = seen.len();
        seen.extend(row.iter().copied().enumerate());
        let levels = options.iter().zip(&row[1..]).map(|(levels, &level)| levels[level]);
        case(dtypes[row[0]], levels).quick(seen.len() > known)
    };
    cover(&variants).into_iter().map(case).collect()
}

/// The numbers of an option's levels, with neighbours that need the same kernel grouped.
fn by_kernel(levels: &[&Level]) -> Vec<Vec<usize>> {
    let key = |&level: &usize| Recipe::new(F32, 0, 0, 0).with(levels[level].1).kernel_key();
    let numbers: Vec<_> = (0..levels.len()).collect();
    numbers.chunk_by(|a, b| key(a) == key(b)).map(<[_]>::to_vec).collect()
}
