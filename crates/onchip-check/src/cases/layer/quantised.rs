//! Cases for quantised weights. Names give sizes as M x N x K.

use onchip::DType::{self, BF16, F16, F32};
use onchip::{Tiles, WeightFormat, f16};

use super::recipe::{Fill, Input, NORMAL, Quantised, Recode};
use super::{Group, LayerRecipe, Source, sizes, turn};
use crate::cases::{Arrangement, Case, FLOATS, Kind};
use crate::layer::Operation;
use crate::random::Random;
use crate::reference::layer::Codes;
use crate::tensor::Tensor;

/// The formats that models are mostly run in get the most cases.
const INT4: WeightFormat = WeightFormat::int4().group(128);
const INT8: WeightFormat = WeightFormat::int8();
const USUAL: [(WeightFormat, DType); 2] = [(INT4, BF16), (INT8, F32)];

/// A case that quantises floats on the host, and sends the result to the device and back.
#[derive(Clone, Debug)]
pub(crate) struct QuantiseRecipe {
    pub format: WeightFormat,
    pub dtype: DType,
    pub shape: [usize; 2],
    pub arrangement: Arrangement,
    pub fill: Fill,
}

impl QuantiseRecipe {
    pub fn weights(&self, random: &mut Random) -> Tensor {
        Input { name: "w", dtype: self.dtype, shape: self.shape.into(), fill: self.fill }
            .tensor(random)
    }
}

pub(super) fn formats() -> impl Iterator<Item = WeightFormat> {
    let groups = |format: WeightFormat| [32, 64, 128].map(|group| format.group(group));
    let plain = [WeightFormat::int8(), WeightFormat::int4()].into_iter().flat_map(groups);
    plain.flat_map(|format| [false, true].map(|zero_point| format.zero_point(zero_point)))
}

pub(super) fn quantised(format: WeightFormat, dtype: DType, [m, n, k]: [usize; 3]) -> LayerRecipe {
    over(format, dtype, &[m, k], n)
}

pub(super) fn over(format: WeightFormat, dtype: DType, x: &[usize], outputs: usize) -> LayerRecipe {
    let weights =
        Quantised { format, shape: [outputs, x[x.len() - 1]], source: Source::Parts, edit: |_| {} };
    LayerRecipe::new(Operation::Linear)
        .input("x", dtype, x)
        .with(|recipe| recipe.weights = Some(weights))
}

pub(super) fn int8_activations(recipe: LayerRecipe) -> LayerRecipe {
    LayerRecipe { operation: Operation::Int8Linear, ..recipe }
}

fn named(what: &str, recipe: LayerRecipe) -> (String, LayerRecipe) {
    let (x, weights) = (&recipe.inputs[0], recipe.weights.as_ref().expect("it is quantised"));
    let shape = [&x.shape[..x.shape.len() - 1], &weights.shape].concat();
    (format!("{}-{}-{what}-{}", weights.format, x.dtype, sizes(&shape)), recipe)
}

pub(super) fn cases() -> Group {
    [every_format(), row_counts(), sizes_and_strides(), tiles(), scales(), integer_dots()].concat()
}

/// A Latin square: each format meets each type and each band of row counts, and so do those each other.
fn every_format() -> Group {
    let bands = [[1, 2, 4], [9, 13, 16], [33, 64, 150]];
    let mut cases = Group::new();
    for (first, format) in formats().enumerate() {
        for (second, dtype) in FLOATS.into_iter().enumerate() {
            let band = turn(&bands, first / 2 + first + second);
            let whole = quantised(format, dtype, [turn(&band, first), 136, 640]);
            cases.push(named("whole-groups", whole));
            // The last group is short, by another amount each time.
            let depth = 256 + turn(&[1, 8, 31, 40, 77, 104, 127], 3 * first + second);
            let short = quantised(format, dtype, [turn(&band, first + 1), 75, depth]);
            let short = short
                .bias(turn(&FLOATS, first))
                .quick(first % 3 == second && first % 2 == first / 6);
            cases.push(named(
                "short-group",
                if first % 2 == second % 2 { short.whole_numbers() } else { short },
            ));
        }
    }
    cases
}

fn row_counts() -> Group {
    let mut cases = Group::new();
    for (format, dtype) in USUAL {
        for rows in (1..=17).chain([32, 64, 65, 129, 300]) {
            let shape = [rows, turn(&[136, 75, 264], rows), turn(&[512, 328, 1152, 203], rows)];
            let recipe = quantised(format, dtype, shape).bias((rows % 3 == 0).then_some(dtype));
            cases.push(named("rows", if rows % 2 == 0 { recipe } else { recipe.whole_numbers() }));
        }
    }
    cases
}

fn sizes_and_strides() -> Group {
    let mut cases = Group::new();
    for (format, dtype) in USUAL {
        let recipe = |shape| quantised(format, dtype, shape);
        let empty = [[0, 8, 32], [2, 0, 32], [2, 24, 0], [40, 24, 0]];
        let thin = [[1, 1, 1], [2, 1, 999], [40, 3, 5], [1, 17, 33]];
        let long = [[1, 72, 16_392], [16, 40, 8200], [70, 72, 4104]];
        let wide = [[1, 9000, 128], [16, 9000, 128], [260, 4360, 64]];
        for (index, shape) in [&empty[..], &thin, &long, &wide].concat().into_iter().enumerate() {
            cases.push(named(
                "edges",
                recipe(shape).bias(F32).scratch(index % 2 == 0).whole_numbers(),
            ));
        }
        for x in [&[200][..], &[2, 3, 200], &[2, 3, 13, 200]] {
            cases
                .push(named("batch", over(format, dtype, x, 40).arranged("", Arrangement::Padded)));
        }
        let arrangements = [&Arrangement::STRIDED[1..], &[Arrangement::Pitched]].concat();
        for (index, arrangement) in arrangements.into_iter().enumerate() {
            for rows in [turn(&[2, 11], index), 40] {
                let depth = if arrangement == Arrangement::Pitched { 203 } else { 200 };
                let strided = recipe([rows, 44, depth]).bias(F16).arranged("", arrangement);
                cases.push(named(&arrangement.name(), strided));
            }
        }
    }
    for (dtype, rows) in [(BF16, 1), (BF16, 70), (F16, 12)] {
        cases.push(named(
            "f32-out",
            quantised(INT4, dtype, [rows, 75, 328]).f32_out(true).bias(dtype),
        ));
    }
    cases
}

/// The tiles that a GPU takes for a model's layers, which are too large to check whole.
fn tiles() -> Group {
    let settings = [
        (INT4, BF16, [16, 64], [1, 200, 4200]),
        (INT4, BF16, [16, 128], [13, 200, 4200]),
        (INT8, F16, [16, 128], [1, 200, 4200]),
        (INT4, BF16, [128, 256], [150, 280, 584]),
        (INT8.zero_point(true), F16, [128, 128], [150, 280, 584]),
        (INT8, F32, [64, 64], [150, 280, 584]),
    ];
    let case = |(format, dtype, [rows, columns], shape): (_, _, [usize; 2], _)| {
        let recipe =
            quantised(format, dtype, shape).tiles(Tiles::new().rows(rows).columns(columns));
        named(&format!("tiles-{rows}x{columns}"), recipe.whole_numbers())
    };
    settings.map(case).into()
}

/// Multipliers, scales at the ends of f16, and ggml's blocks.
fn scales() -> Group {
    fn set(codes: &mut Codes, scale: fn(u16) -> f16) {
        codes.scales.iter_mut().zip(0..).for_each(|(slot, at)| *slot = scale(at));
    }
    let edits: [(&str, Recode); 5] = [
        ("tiny-multiplier", |codes| codes.multiplier = 2_f32.powi(-60)),
        ("huge-multiplier", |codes| codes.multiplier = 2_f32.powi(60)),
        ("subnormal-scales", |codes| set(codes, |at| f16::from_bits(at * 7 % 1024))),
        ("largest-scales", |codes| set(codes, |at| f16::from_bits(0x7bff - at % 512))),
        ("zero-scales", |codes| set(codes, |at| f16::from_f32(f32::from(at % 2)))),
    ];
    let mut cases = Group::new();
    for rows in [2, 40] {
        for (format, dtype) in USUAL {
            let recipe = quantised(format, dtype, [rows, 40, 256]);
            cases.extend(edits.map(|(what, edit)| named(what, recipe.clone().codes(edit))));
        }
        // As the quantiser leaves them: weights near the top of f16, and a multiplier that comes before the bias.
        let lifted = quantised(INT4, F16, [rows, 40, 256]).bias(F16).codes(|codes| {
            codes.scales.iter_mut().for_each(|scale| *scale *= f16::from_f32(8192.0));
            codes.multiplier = 1.0 / 8192.0;
        });
        cases.push(named("multiplier", lifted));
        for (format, dtype) in [(INT8, F32), (WeightFormat::int4(), BF16)] {
            let mut recipe = quantised(format, dtype, [rows, 43, 160]);
            recipe.weights.iter_mut().for_each(|weights| weights.source = Source::Ggml);
            cases.push(named("ggml", recipe));
        }
    }
    cases
}

fn integer_dots() -> Group {
    /// Whole numbers with 127 in every block, which 8 bits hold exactly.
    const EIGHT_BITS: Fill = |random, [.., k]| match k % 32 {
        0 => 127.0,
        _ => random.below(15) as f32 - 7.0,
    };
    /// Blocks of very different sizes, and of zeros.
    const UNEVEN: Fill =
        |random, [.., row, k]| random.number() * turn(&[1e-3, 0.0, 30.0, 1.0], row + k / 32);
    let mut cases = Group::new();
    for (first, format) in formats().enumerate() {
        for (second, rows) in
            [1, turn(&[2, 3, 5, 7, 16], first), turn(&[17, 64, 70], first)].into_iter().enumerate()
        {
            let shape = [rows, turn(&[75, 136], first), turn(&[640, 257, 360, 31], first + second)];
            let recipe = int8_activations(quantised(format, turn(&FLOATS, first + second), shape));
            let rounded = recipe.bias(F32).fill("x", turn(&[NORMAL, UNEVEN], first / 2 + second));
            cases.push(named("int8-activations", rounded.scratch(second == 1).quick(first == 7)));
            let exact = int8_activations(quantised(format, F32, shape)).whole_numbers();
            cases.push(named("int8-activations-exact", exact.fill("x", EIGHT_BITS)));
        }
    }
    for (format, rows) in [(INT4, 3), (INT8, 40)] {
        let recipe = int8_activations(quantised(format, F32, [rows, 44, 200])).bias(F16);
        cases.push(named(
            "int8-activations-strided",
            recipe.clone().arranged("", Arrangement::Spread),
        ));
        let tiny = recipe.clone().codes(|codes| codes.multiplier = 2_f32.powi(60));
        cases.push(named(
            "int8-activations-tiny",
            tiny.fill("x", |random, _| random.number() * 1e-18),
        ));
        let nan = |random: &mut _, index| {
            if index == [0, 0, 1, 70] { f32::NAN } else { NORMAL(random, index) }
        };
        cases.push(named("int8-activations-nan", recipe.fill("x", nan)));
    }
    cases
}

pub(super) fn same_bits() -> Group {
    [[1, 136, 8192], [16, 136, 8192], [70, 136, 2048]]
        .map(|shape| named("linear", quantised(INT4, BF16, shape).f32_out(shape[0] != 16)))
        .into()
}

pub(super) fn quantiser() -> Vec<Case> {
    let fills: [(&str, Fill); 7] = [
        ("normal", NORMAL),
        ("one-sided", |random, _| 2.0 + random.number()),
        ("outliers", |random, _| random.number() * if random.below(50) == 0 { 40.0 } else { 1.0 }),
        ("tiny", |random, _| random.number() * 1e-30),
        ("huge", |random, _| random.number() * 1e30),
        ("zero-scale-thousandths", |_, _| 0.001),
        ("zero-scale-zeros", |_, _| 0.0),
    ];
    let mut cases = Vec::new();
    for (first, format) in formats().enumerate() {
        for (second, (what, fill)) in fills.into_iter().enumerate() {
            let (dtype, shape) = match second {
                0..3 => (
                    turn(&FLOATS, first + second),
                    [turn(&[37, 64, 9], first), turn(&[384, 299], first + second)],
                ),
                _ => (F32, [1 + 16 * usize::from(second < 5), 512]),
            };
            let arrangement = turn(&Arrangement::STRIDED, first + second);
            let recipe = QuantiseRecipe { format, dtype, shape, arrangement, fill };
            cases.push(Case::new(
                format!("layer/quantise/{format}-{dtype}-{what}"),
                Kind::Quantise(recipe),
            ));
        }
    }
    cases
}
