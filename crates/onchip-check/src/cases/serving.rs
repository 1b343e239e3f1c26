//! Decode and chunked prefill over caches. Most cases vary only what needs no new GPU kernel.

use onchip::DType::{self, BF16, F16, F32};
use onchip::{KvFormat, Rope};

use super::cache::Layout;
use super::recipe::{ALL_AXES, Edit};
use super::{Arrangement, BadOffsets, Case, Recipe};
use crate::problem::Problem;

/// Lengths of 0, and on and beside the edges of pages and tiles.
const RAGGED: [usize; 9] = [333, 0, 1, 15, 16, 17, 64, 129, 512];

const QUICK: [&str; 10] = [
    "pages/bf16-1",
    "pages/bf16-rows",
    "tokens/bf16-q8-group4",
    "split/bf16-ragged",
    "few-splits/bf16-5",
    "chunks/bf16-packed",
    "formats/int4-bf16",
    "head-size/int8-f16-d100v100",
    "options/f16-all",
    "out-of-range/bf16-pages",
];

pub(super) fn cases() -> Vec<Case> {
    let groups = [
        ("pages", pages()),
        ("tokens", tokens()),
        ("split", split()),
        ("few-splits", few_splits()),
        ("chunks", chunks()),
        ("formats", formats()),
        ("head-size", head_sizes()),
        ("options", options()),
        ("rope", rope()),
        ("strides", strides()),
        ("hard", hard()),
        ("out-of-range", out_of_range()),
        ("huge", huge()),
    ];
    let case = |group, (what, recipe): Named| {
        let name = format!("{group}/{what}");
        Case::new(format!("serving/{name}"), recipe).quick(QUICK.contains(&name.as_str()))
    };
    groups
        .into_iter()
        .flat_map(|(group, all)| all.into_iter().map(move |x| case(group, x)))
        .collect()
}

type Named = (String, Recipe);

fn named<const N: usize>(
    prefix: impl std::fmt::Display,
    recipes: [(&str, Recipe); N],
) -> Vec<Named> {
    recipes.map(|(what, recipe)| (format!("{prefix}-{what}"), recipe)).into()
}

pub(super) fn each(new: usize, lengths: &[usize]) -> Vec<(usize, usize)> {
    lengths.iter().map(|&length| (new, length)).collect()
}

/// The commonest call: one new token, and four heads of 128 to a KV head.
fn bf16() -> Recipe {
    Recipe::cached(BF16, KvFormat::BF16, 128, &each(1, &RAGGED))
}

fn f32() -> Recipe {
    Recipe::cached(F32, KvFormat::F32, 64, &each(1, &RAGGED))
}

fn int8() -> Recipe {
    Recipe::cached(BF16, KvFormat::Int8, 128, &each(1, &RAGGED))
}

fn bases() -> [(&'static str, Recipe); 3] {
    [("bf16", bf16()), ("int8", int8()), ("f32", f32())]
}

fn pages() -> Vec<Named> {
    let mut cases = Vec::new();
    for (name, base) in bases() {
        for size in (0..=8)
            .map(|power| 1 << power)
            .filter(|size| name == "bf16" || [1, 8, 256].contains(size))
        {
            cases.push((
                format!("{name}-{size}"),
                base.clone().layout(Layout::Pages(size)).on_host(size == 8),
            ));
        }
        let forked = base.clone().sequences(&each(2, &[200, 64, 211, 66, 200]));
        cases.extend(named(
            name,
            [
                ("rows", base.clone().layout(Layout::Rows)),
                ("rows-on-host", base.clone().layout(Layout::Rows).on_host(true)),
                (
                    "shared",
                    forked.cache(|cache| cache.sequences.iter_mut().for_each(|x| x.text = 0)),
                ),
                ("full-table", base.clone().cache(|cache| cache.spare = 0)),
                ("wide-table", base.clone().cache(|cache| cache.spare = 3000)),
                ("all-empty", base.clone().sequences(&each(1, &[0, 0]))),
                ("no-sequence", base.clone().sequences(&[])),
                ("no-lse", base.with(|recipe| recipe.staging.fewest_outputs = true)),
            ],
        ));
    }
    cases
}

fn tokens() -> Vec<Named> {
    let mut cases = Vec::new();
    let shapes = [
        (1, 1),
        (16, 1),
        (2, 3),
        (5, 3),
        (7, 3),
        (16, 3),
        (3, 4),
        (4, 4),
        (8, 4),
        (13, 4),
        (16, 4),
        (1, 8),
        (3, 8),
        (16, 8),
        (1, 71),
        (3, 71),
    ];
    for (new, group) in shapes {
        let recipe = bf16().sequences(&each(new, &[0, 2, 16, 130, 700])).heads(2 * group, 2);
        cases.push((format!("bf16-q{new}-group{group}"), recipe));
    }
    let ragged = [(1, 300), (0, 40), (5, 5), (2, 129), (0, 0), (3, 1), (4, 777)];
    let one_long = [each(1, &[50; 30]), vec![(70, 400)]].concat();
    for (name, base) in bases() {
        let packed = base.clone().sequences(&ragged);
        cases.extend(named(
            name,
            [
                ("packed", packed.clone()),
                ("packed-on-host", packed.clone().on_host(true)),
                ("packed-rows", packed.clone().layout(Layout::Rows)),
                ("packed-top-left", packed.top_left()),
                ("packed-one-long", base.sequences(&one_long)),
            ],
        ));
    }
    cases
}

fn split() -> Vec<Named> {
    let mut cases = Vec::new();
    let many: Vec<_> = (0..450).map(|i| (1, i * 37 % 90)).collect();
    for (name, base) in bases() {
        let lent = base.clone().with(|recipe| recipe.staging.scratch = true);
        let one =
            base.clone().heads(4, 1).sequences(&[(1, if name == "bf16" { 20_011 } else { 9001 })]);
        let sinks = base.clone().sequences(&each(3, &[4100, 0])).layout(Layout::Rows);
        cases.extend(named(
            name,
            [
                ("one-long", one),
                ("ragged", lent.sequences(&each(2, &[3, 6000, 0, 1025]))),
                ("sinks", sinks.with(|recipe| recipe.sinks = Some(F32))),
                ("many-sequences", base.sequences(&many)),
            ],
        ));
    }
    cases.push(("bf16-q16".into(), bf16().heads(4, 1).sequences(&[(16, 8200)])));
    cases
}

/// Short enough for a GPU to join the splits on chip. A split is worth 256 keys, so a last one has a single key.
fn few_splits() -> Vec<Named> {
    let split = |recipe: Recipe, count: usize, new| {
        let lengths = [256 * count, 256 * count - 255, 0, 70];
        recipe.sequences(&each(new, &lengths)).cache(|cache| cache.spare = 0)
    };
    let of_count = |count: usize| {
        let recipe = split(bf16().heads(4, 1), count, 1 + count % 4);
        (format!("bf16-{count}"), recipe.with(|x| x.sinks = (count % 2 == 1).then_some(F32)))
    };
    let int4 = Recipe::cached(BF16, KvFormat::Int4, 128, &[]).cache(|cache| {
        cache.factors = [None, Some([false, true]), Some([true, true])];
    });
    let wide = Recipe::cached(BF16, KvFormat::BF16, 576, &[]).heads(7, 1).with(|x| x.dims.1 = 512);
    let nan_key = split(bf16(), 3, 1)
        .layout(Layout::Rows)
        .edit(|p| p.k.edit(|at, old| if at == [0, 300, 1, 5] { f32::NAN } else { old }));
    let others = [
        ("int4-factors", split(int4, 3, 2)),
        ("bf16-d576v512", split(wide, 3, 1)),
        ("bf16-nan-key", nan_key),
    ];
    (2..=8).map(of_count).chain(others.map(|(name, recipe)| (name.into(), recipe))).collect()
}

fn chunks() -> Vec<Named> {
    let mut cases = Vec::new();
    for (name, base) in bases() {
        let chunk = |sequences: &[_]| base.clone().heads(4, 2).sequences(sequences);
        cases.extend(named(
            name,
            [
                ("17", chunk(&each(17, &[17, 300, 5, 0]))),
                ("129", chunk(&each(129, &[129, 700])).layout(Layout::Pages(2))),
                ("rows", chunk(&each(64, &[64, 257])).layout(Layout::Rows).on_host(true)),
                ("packed", chunk(&[(150, 150), (1, 600), (0, 9), (33, 420), (1, 1)])),
                ("long", chunk(&[(40, 5000)]).heads(3, 1).layout(Layout::Pages(256))),
            ],
        ));
    }
    cases
}

fn formats() -> Vec<Named> {
    use KvFormat::{Fp8, Fp8E5m2, Int4, Int8, Int16};
    let pairs: [(KvFormat, DType, usize); 13] = [
        (KvFormat::F32, BF16, 2),
        (KvFormat::F16, F16, 2),
        (KvFormat::F16, F32, 2),
        (KvFormat::BF16, F16, 2),
        (Fp8, BF16, 2),
        (Fp8, F32, 40),
        (Fp8E5m2, F16, 2),
        (Int16, F16, 40),
        (Int16, F32, 2),
        (Int8, F32, 2),
        (Int4, BF16, 2),
        (Int4, F16, 40),
        (Int4, F32, 2),
    ];
    let mut cases = Vec::new();
    for (format, dtype, new) in pairs {
        let head_dim = if dtype == BF16 { 128 } else { 64 };
        let recipe = Recipe::cached(dtype, format, head_dim, &each(new, &[0, 45, 130, 1500]));
        let rows = recipe.clone().sequences(&each(new, &[70, 70])).layout(Layout::Full);
        let scaled = recipe.clone().sequences(&each(new, &[70, 9])).cache(|cache| {
            cache.factors = [Some([true, false]), Some([false, true]), Some([true, true])];
        });
        cases.push((format!("{format}-{dtype}"), recipe));
        cases.extend(named(
            format!("{format}-{dtype}"),
            [("no-lengths", rows), ("factors", scaled)],
        ));
    }
    for (format, dtype, new) in [(Fp8, BF16, 1), (Fp8E5m2, F16, 40)] {
        let raw = Recipe::cached(dtype, format, 128, &each(new, &[0, 45, 130, 1500]))
            .cache(|cache| cache.raw = true);
        let factors = |k, v| raw.clone().cache(|cache| cache.factors = [None, Some(k), Some(v)]);
        cases.extend(named(
            format!("raw-{format}-{dtype}"),
            [
                ("one-factor", factors([false; 2], [false; 2])),
                ("factors", factors([true; 2], [false, true]).layout(Layout::Rows)),
                ("no-factors", raw.clone()),
            ],
        ));
    }
    cases
}

fn head_sizes() -> Vec<Named> {
    let sizes = [
        (KvFormat::Int8, F16, 100, 100, 4),
        (KvFormat::F16, F16, 7, 35, 4),
        (KvFormat::Int4, BF16, 256, 256, 8),
        (KvFormat::BF16, BF16, 576, 512, 16),
    ];
    let case =
        |(format, dtype, head_dim, value_dim, group): (KvFormat, DType, usize, usize, usize)| {
            let mut recipe =
                Recipe::cached(dtype, format, head_dim, &each(2, &[0, 33, 900])).heads(group, 1);
            recipe.dims.1 = value_dim;
            (format!("{format}-{dtype}-d{head_dim}v{value_dim}"), recipe)
        };
    sizes.map(case).into()
}

fn options() -> Vec<Named> {
    let all = |recipe: &mut Recipe| {
        (recipe.bias, recipe.mask) = (Some((recipe.dtype, ALL_AXES)), Some(ALL_AXES));
        (recipe.alibi, recipe.sinks) = (Some((F32, true)), Some(recipe.dtype));
        (recipe.options.softcap, recipe.options.scale) = (Some(2.5), Some(0.2));
    };
    let base = Recipe::cached(F16, KvFormat::F16, 64, &each(3, &[0, 2, 90, 2500])).causal(false);
    let every = base.clone().window(Some(1500), Some(1)).with(all);
    let packed = every.clone().sequences(&[(2, 300), (0, 5), (7, 90), (1, 31)]);
    let broadcast = every.clone().with(|recipe| {
        (recipe.bias, recipe.mask) =
            (Some((F16, [false, true, false, true])), Some([true, false, false, true]));
    });
    let window = |left| base.clone().window(Some(left), Some(0));
    named(
        "f16",
        [
            ("window-0", window(0)),
            ("window-100", window(100).layout(Layout::Pages(4))),
            ("window-2000", window(2000).layout(Layout::Rows)),
            ("window-ahead", base.clone().window(None, Some(1))),
            ("all", every.clone()),
            ("all-top-left", every.clone().top_left()),
            ("all-packed", packed.clone()),
            ("all-packed-on-host", packed.on_host(true)),
            ("all-broadcast", broadcast),
            ("all-chunk", every.sequences(&each(70, &[70, 333])).window(Some(100), Some(9))),
        ],
    )
}

/// A model's worth of frequencies, the fastest of which is one radian a position.
pub(super) fn with_gain(pairs: usize) -> onchip::Result<Rope> {
    let frequencies: Vec<_> =
        (0..pairs).map(|i| 5e5_f64.powf(-(i as f64) / pairs as f64)).collect();
    Rope::from_frequencies(&frequencies, 1.2)
}

fn rope() -> Vec<Named> {
    let mut cases = Vec::new();
    for (name, base, new) in [("int8", int8(), 2), ("f32", f32(), 2), ("bf16-chunk", bf16(), 40)] {
        let size = base.dims.0;
        let base = base.sequences(&each(new, &[0, 1, 2, 258, 700])).window(Some(400), None);
        let far = base.clone().sequences(&each(new, &[1_000_003, 524_289])).layout(Layout::OnePage);
        let packed = base.clone().sequences(&[(new + 1, 258), (new - 1, 90)]);
        cases.extend(named(
            name,
            [
                ("halves", base.clone().rope(Rope::new(size, 1e4), false)),
                ("interleaved", base.clone().rope(Rope::new(size, 1e4), true)),
                ("partial-gain", base.clone().rope(with_gain(10), false)),
                ("partial-gain-interleaved", packed.rope(with_gain(21), true)),
                ("top-left", base.rope(Rope::new(size, 1e4), false).top_left()),
                ("million", far.rope(Rope::new(size, 1e4), false)),
            ],
        ));
    }
    cases
}

fn strides() -> Vec<Named> {
    let mut cases = Vec::new();
    for (name, base) in bases() {
        for arrangement in Arrangement::STRIDED {
            let recipe = base.clone().sequences(&each(2, &[0, 33, 200])).arranged(arrangement);
            let rows = recipe.clone().layout(Layout::Rows);
            let chunk = recipe.clone().sequences(&[(50, 130), (20, 20)]);
            let prefix = format!("{name}-{}", arrangement.name());
            cases.extend(named(prefix, [("pages", recipe), ("rows", rows), ("chunk", chunk)]));
        }
    }
    cases
}

/// Changes the values that sequences have, and leaves the spare slots NaN.
fn fill_values(problem: &mut Problem, value: f32) {
    problem.v.edit(|_, old| if old.is_nan() { old } else { value });
}

fn hard() -> Vec<Named> {
    let mut cases = Vec::new();
    for (name, base) in [("bf16", bf16()), ("f32", f32())] {
        let seven = base.clone().sequences(&[(1, 1)]).edit(|p| fill_values(p, 7.0));
        let narrow = base.clone().heads(4, 1).sequences(&[(1, 4096)]).edit(|p| {
            p.q.fill(0.0);
            fill_values(p, 1024.0);
        });
        let nan: Edit = |p| {
            p.q.edit(
                |[batch, _, head, column], old| {
                    if [batch, head, column] == [0, 1, 5] { f32::NAN } else { old }
                },
            )
        };
        let large = base.clone().sequences(&each(1, &[3000, 70])).edit(|p| {
            p.q.edit(|[.., column], old| if column == 0 { 2816.0 } else { old });
            p.k.edit(|[.., column], old| if column == 0 && !old.is_nan() { -2816.0 } else { old });
        });
        cases.extend(named(
            name,
            [
                ("spare-slots", seven.answers(&[("out", 0, 7.0)])),
                ("narrow-sums", narrow.answers(&[("out", 0, 1024.0)])),
                ("nan-query", base.clone().edit(nan)),
                ("scores-minus-1e6", large.with(|recipe| recipe.large_scores = true)),
            ],
        ));
    }
    let grid = f32().heads(1, 1).sequences(&each(1, &[2; 65_536])).layout(Layout::Pages(1));
    let grid = grid.cache(|cache| {
        cache.sequences.iter_mut().for_each(|x| (x.text, x.length) = (x.text % 7, 1 + x.text % 2));
    });
    cases.push(("f32-grid-limit".into(), grid));
    let zero_scales = int8().edit(|p| {
        let scales = p.serving.iter_mut().flat_map(|x| x.block_scales.iter_mut().flatten());
        scales
            .for_each(|x| x.edit(|[_, slot, ..], old| if slot % 3 == 0 { 0.0 * old } else { old }));
    });
    let nan_scale = int8().sequences(&each(1, &[40, 40])).layout(Layout::Rows).edit(|p| {
        let scales = p.serving.iter_mut().flat_map(|x| x.block_scales.iter_mut().flatten());
        scales.enumerate().for_each(|(side, x)| {
            x.edit(|at, old| if at == [1, 7, side, 2] { f32::NAN } else { old })
        });
    });
    cases.extend(named("int8", [("zero-scales", zero_scales), ("nan-scale", nan_scale)]));
    cases
}

/// Spoils every third entry of the table, starting with just one page too far.
pub(super) fn wild_pages(problem: &mut Problem) {
    let wild = [problem.k.shape[0] as i32, -1, i32::MAX, i32::MIN, 1 << 20];
    let table = problem.serving.iter_mut().flat_map(|x| x.page_table.iter_mut().flatten());
    table.step_by(3).zip(wild.into_iter().cycle()).for_each(|(entry, page)| *entry = page);
}

/// Spoils the lengths of all sequences but the first.
pub(super) fn wild_lengths(problem: &mut Problem) {
    let lengths = problem.serving.iter_mut().flat_map(|x| x.kv_lengths.iter_mut().flatten());
    lengths.skip(1).zip([i32::MAX, -1, i32::MIN, 1000]).for_each(|(slot, length)| *slot = length);
}

fn out_of_range() -> Vec<Named> {
    let mut cases = Vec::new();
    for (name, base, new) in [("bf16", bf16(), 1), ("int8", int8(), 1), ("bf16-chunk", bf16(), 20)]
    {
        let full = base.sequences(&each(new, &[160; 5])).cache(|cache| cache.spare = 0);
        let full = full.with(|recipe| recipe.bad_offsets = Some(BadOffsets::OutOfRange));
        let (pages, lengths) = (full.clone().edit(wild_pages), full.edit(wild_lengths));
        cases.extend(named(
            name,
            [
                ("pages", pages.clone()),
                ("pages-on-host", pages.on_host(true)),
                ("lengths", lengths.clone()),
                ("lengths-rows", lengths.clone().layout(Layout::Rows)),
                ("lengths-on-host", lengths.on_host(true)),
            ],
        ));
    }
    cases
}

/// Its sequence has the last page of the cache, which lies past 4 GiB.
pub(super) fn far(recipe: Recipe) -> Recipe {
    let recipe = recipe.sequences(&[(1, 3)]).layout(Layout::OnePage).arranged(Arrangement::Far);
    recipe.with(|recipe| recipe.staging.only = &["v"])
}

fn huge() -> Vec<Named> {
    let keys = far(bf16()).with(|recipe| recipe.staging.only = &["k"]);
    named("page-past-4GiB", [("bf16-k", keys), ("bf16-v", far(bf16())), ("int8-v", far(int8()))])
}
