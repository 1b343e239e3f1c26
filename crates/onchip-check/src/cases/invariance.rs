//! One long text, attended to in many batches, layouts and chunks, which must not change its bits.

use onchip::DType::{BF16, F16, F32};
use onchip::{KvFormat, Rope};

use super::cache::Layout;
use super::serving::each;
use super::{Case, Kind, Recipe};

const LENGTH: usize = 5003;

/// The sequences longer than 1,000 tokens are all of the one text.
fn call(base: &Recipe, sequences: &[(usize, usize)]) -> Recipe {
    base.clone().sequences(sequences).cache(|cache| {
        let texts = cache.sequences.iter_mut();
        texts.for_each(|x| x.text = if x.length > 1000 { 0 } else { 1 + x.text });
    })
}

/// With `every_size`, the new tokens fill each number of rows that a GPU has a kernel for.
fn calls(base: &Recipe, every_size: bool) -> Vec<(&'static str, Recipe)> {
    let call = |sequences: &[_]| call(base, sequences);
    let alone = call(&[(1, LENGTH)]);
    let mut crowd: Vec<_> = (0..430).map(|i| (1, i * 37 % 40)).collect();
    crowd[217].1 = LENGTH;
    let mut calls = vec![
        ("a chunk of 70", call(&[(70, LENGTH)])),
        ("alone", alone.clone()),
        ("in rows", alone.clone().layout(Layout::Rows)),
        ("pages of 1", alone.clone().layout(Layout::Pages(1))),
        ("pages of 256 on the host", alone.clone().layout(Layout::Pages(256)).on_host(true)),
        ("a wide table", alone.cache(|cache| cache.spare = 8000)),
        (
            "among others",
            call(&each(1, &[90, LENGTH - 30, 0, LENGTH, 700])).layout(Layout::Pages(4)),
        ),
        ("among 430", call(&crowd)),
        ("three tokens", call(&each(3, &[LENGTH - 1, 5])).layout(Layout::Pages(64))),
        ("packed", call(&[(2, 40), (4, LENGTH), (0, 7), (1, LENGTH - 9)]).layout(Layout::Pages(2))),
        ("packed beside a chunk", call(&[(150, 300), (1, LENGTH)]).layout(Layout::Pages(32))),
        ("chunks", call(&[(300, 4200), (37, LENGTH - 20), (1, 4097)]).layout(Layout::Pages(128))),
        ("whole", call(&[(LENGTH, LENGTH)]).layout(Layout::Pages(8))),
    ];
    if every_size {
        calls.push(("seven tokens", call(&[(7, LENGTH)])));
        calls.push(("sixteen tokens", call(&each(16, &[LENGTH - 11, 16]))));
    }
    calls
}

pub(super) fn cases() -> Vec<Case> {
    let base = |dtype, format| {
        Recipe::cached(dtype, format, 64, &[]).with(|recipe| recipe.options.batch_invariant = true)
    };
    let options = base(F16, KvFormat::Int8)
        .rope(Rope::new(64, 1e4), false)
        .window(Some(2500), None)
        .with(|recipe| {
            (recipe.options.softcap, recipe.alibi, recipe.sinks) =
                (Some(5.0), Some((F32, false)), Some(F32));
        });
    let bf16 = base(BF16, KvFormat::BF16);
    let many: Vec<_> = (0..430).map(|i| (1, if i == 9 { 2500 } else { i * 37 % 90 })).collect();
    let case =
        |what, calls| Case::new(format!("serving/invariant/{what}"), Kind::Invariance(calls));
    vec![
        Case::new("serving/invariant/bf16-many-sequences", bf16.clone().sequences(&many)),
        case("bf16", calls(&bf16, true)),
        case("int8-f16-options", calls(&options, false)),
        case("f32", calls(&base(F32, KvFormat::F32), false)),
    ]
}
