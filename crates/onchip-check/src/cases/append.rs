//! Cases for writing new tokens into a cache.

use onchip::DType::{self, BF16, F16, F32};
use onchip::{KvFormat, Rope};

use super::cache::Layout;
use super::serving::{each, far, wild_lengths, wild_pages, with_gain};
use super::{Arrangement, BadOffsets, Case, Kind, Lengths, Recipe};
use crate::problem::Problem;
use crate::random::Random;
use crate::tensor::Tensor;

/// An append case: the cache of an attention case, which lacks its new tokens.
#[derive(Clone, Debug)]
pub(crate) struct AppendRecipe {
    /// Its type is that of the new keys and values.
    pub cache: Recipe,
    /// Replaces an element of the new keys (0) or values (1), given its index and its random value.
    edit: fn(usize, [usize; 4], f32) -> f32,
}

impl AppendRecipe {
    /// Fills the cache of an attention case with tokens of very different sizes.
    pub fn varied(cache: Recipe) -> Self {
        Self { cache: cache.cache(|cache| cache.before_append = true), edit: varied }
    }

    pub fn kernel_key(&self) -> String {
        format!("append {}", self.cache.kernel_key())
    }

    /// The cache, and the new keys and values.
    pub fn tensors(&self, random: &mut Random) -> (Problem, [Tensor; 2]) {
        let Recipe { dtype, dims, heads, lengths: Lengths::Cached(cache), .. } = &self.cache else {
            unreachable!("an append case has a cache")
        };
        let new = [(0, dims.0), (1, dims.1)].map(|(side, size)| {
            let mut tokens = cache.new_tokens(1 + side, *dtype, [heads.1, size], random.bits());
            tokens.edit(|index, old| (self.edit)(side, index, old));
            tokens
        });
        (self.cache.problem(random), new)
    }
}

fn case(what: String, cache: Recipe, edit: fn(usize, [usize; 4], f32) -> f32) -> Case {
    let cache = cache.heads(3, 3).cache(|cache| cache.before_append = true);
    let quick = ["int4-rope-packed", "bf16-pages", "int8-wild-pages"].contains(&what.as_str());
    Case::new(
        format!("serving/append/{what}"),
        Kind::Append(Box::new(AppendRecipe { cache, edit })),
    )
    .quick(quick)
}

/// Sizes from 1/4096 to 256 from token to token, and an outlier in each head.
fn varied(_: usize, [_, token, _, column]: [usize; 4], old: f32) -> f32 {
    old * [1.0, 256.0, 1.0 / 4096.0][token % 3] * if column == 9 { 20.0 } else { 1.0 }
}

/// A NaN in the first token's keys and, where there are scales to show it, an infinity in the second's values.
fn not_finite<const INFINITY: bool>(side: usize, index: [usize; 4], old: f32) -> f32 {
    match (side, index) {
        (0, [0, 0, 1, 37]) => f32::NAN,
        (1, [0, 1, 2, 3]) if INFINITY => f32::INFINITY,
        _ => old,
    }
}

fn of_format(name: &str, base: Recipe, has_scales: bool) -> Vec<Case> {
    let packed = base.clone().sequences(&[(1, 300), (0, 40), (37, 37), (0, 0), (20, 270)]);
    let factors =
        base.clone().cache(|cache| cache.factors = [None, Some([true; 2]), Some([false, true])]);
    let million = base.clone().sequences(&[(5, 1_000_003)]).layout(Layout::OnePage);
    let size = base.dims.0;
    let recipes = [
        ("pages", base.clone()),
        (
            "pages-of-1-on-host",
            base.clone().layout(Layout::Pages(1)).on_host(true).with(|x| x.staging.scratch = true),
        ),
        ("rows-head-major", base.clone().layout(Layout::Rows).arranged(Arrangement::Permuted)),
        ("no-lengths", base.clone().sequences(&[(7, 7); 2]).layout(Layout::Full)),
        ("strided", base.clone().arranged(Arrangement::Mixed)),
        ("unaligned", base.clone().arranged(Arrangement::Shifted)),
        ("factors", factors.clone()),
        ("rope-packed", packed.clone().rope(Rope::new(size, 1e4), false)),
        ("rope-partial-gain-factors", factors.rope(with_gain(21), true)),
        ("rope-million", million.rope(with_gain(10), false)),
        ("packed-on-host", packed.layout(Layout::Rows).on_host(true)),
    ];
    let mut cases: Vec<_> =
        recipes.map(|(what, recipe)| case(format!("{name}-{what}"), recipe, varied)).into();
    let not_finite = if has_scales { not_finite::<true> } else { not_finite::<false> };
    cases.push(case(format!("{name}-nan"), base.clone(), not_finite));
    cases.push(case(format!("{name}-zero-scale"), base, |side, _, _| [0.001, 0.0][side]));
    cases
}

fn base(dtype: DType, format: KvFormat, head_dim: usize) -> Recipe {
    Recipe::cached(dtype, format, head_dim, &each(3, &[3, 17, 64, 258]))
}

fn hard() -> Vec<Case> {
    let mut cases = Vec::new();
    let unit: fn(usize, [usize; 4], f32) -> f32 = |_, [.., column], _| f32::from(column == 0);
    for (what, interleaved) in [("halves", false), ("interleaved", true)] {
        let recipe = Recipe::cached(BF16, KvFormat::BF16, 4, &each(1, &[2, 258]));
        cases.push(case(
            format!("rope-{what}-d4"),
            recipe.rope(Rope::new(4, 1e4), interleaved),
            unit,
        ));
    }
    for (name, base) in
        [("bf16", base(BF16, KvFormat::BF16, 128)), ("int8", base(F16, KvFormat::Int8, 100))]
    {
        let bad = base.clone().sequences(&each(20, &[160; 5])).cache(|cache| cache.spare = 0);
        let bad = bad.with(|recipe| recipe.bad_offsets = Some(BadOffsets::OutOfRange));
        let full = bad.clone().sequences(&[(1, 256)]).layout(Layout::Pages(256)).edit(|p| {
            p.serving.iter_mut().for_each(|serving| serving.kv_lengths = Some(vec![257]));
        });
        let too_short = bad.clone().edit(|p| {
            p.serving.iter_mut().flat_map(|x| &mut x.kv_lengths).for_each(|lengths| lengths[2] = 7);
        });
        let recipes = [
            ("no-tokens", base.clone().sequences(&each(0, &[5, 0]))),
            (
                "many-sequences",
                base.clone().sequences(&each(1, &[1; 700])).layout(Layout::Pages(1)),
            ),
            ("wild-pages", bad.clone().edit(wild_pages)),
            ("wild-pages-on-host", bad.clone().edit(wild_pages).on_host(true)),
            ("wild-lengths", bad.edit(wild_lengths)),
            ("more-tokens-than-length", too_short),
            ("full-table", full.clone()),
            ("full-table-on-host", full.on_host(true)),
            ("huge/page-past-4GiB", far(base)),
        ];
        cases.extend(recipes.map(|(what, recipe)| case(format!("{name}-{what}"), recipe, varied)));
    }
    cases
}

pub(super) fn cases() -> Vec<Case> {
    let formats = [
        (KvFormat::BF16, BF16, 128, 128),
        (KvFormat::F16, F32, 64, 35),
        (KvFormat::F32, F32, 64, 64),
        (KvFormat::Int8, F16, 100, 100),
        (KvFormat::Int4, BF16, 192, 72),
        (KvFormat::Int16, F32, 80, 80),
        (KvFormat::Fp8, BF16, 128, 128),
        (KvFormat::Fp8E5m2, F16, 72, 64),
    ];
    let mut cases = Vec::new();
    for (format, dtype, head_dim, value_dim) in formats {
        let base = base(dtype, format, head_dim).with(|recipe| recipe.dims.1 = value_dim);
        cases.extend(of_format(format.name(), base.clone(), format.scales_per_head(1) > 0));
        if matches!(format, KvFormat::Fp8 | KvFormat::Fp8E5m2) {
            cases.extend(of_format(
                &format!("raw-{format}"),
                base.cache(|cache| cache.raw = true),
                false,
            ));
        }
    }
    [cases, hard()].concat()
}
