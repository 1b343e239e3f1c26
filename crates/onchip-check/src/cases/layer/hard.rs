//! Inputs that other libraries' layer kernels have got wrong, and tensors beyond 32-bit offsets.

use onchip::DType::{BF16, F16, F32};
use onchip::RopeValue::{Number, Text};
use onchip::{Rope, WeightFormat, f16};

use super::elementwise::elementwise;
use super::matmul::matmul;
use super::norm::{self, RMS, norm, softmax};
use super::quantised::{int8_activations, quantised};
use super::recipe::{Fill, Recode};
use super::rope::{in_place, rotate};
use super::{Form, Group, LayerRecipe};
use crate::cases::{Arrangement, FLOATS};
use crate::layer::Operation;
use crate::reference::layer::Codes;

const ONES: Fill = |_, _| 1.0;
const INT4: WeightFormat = WeightFormat::int4().group(128);

pub(super) fn cases() -> Group {
    [narrow_sums(), not_finite(), grid_limits(), angles()].concat()
}

fn narrow_sums() -> Group {
    let mut cases = Group::new();
    for (dtype, rows) in [(F16, 1), (F16, 70), (BF16, 1), (BF16, 70)] {
        let product = matmul([dtype; 2], [rows, 24, 4096]).whole_numbers();
        let ones = product.clone().fill("a", ONES).fill("b", ONES).answers("out", &[4096.0]);
        cases.push((format!("{dtype}-{rows}-rows-of-4096-ones"), ones));
        // Any part of the sum that is kept in 16 bits overflows, or loses the little that is left.
        let cancelling = product.fill("a", |_, [.., k]| if k < 2048 { 64.0 } else { -64.0 });
        let cancelling =
            cancelling.fill("b", |random, _| if random.below(64) == 0 { 17.0 } else { 16.0 });
        cases.push((format!("{dtype}-{rows}-rows-whose-halves-cancel"), cancelling));
    }
    let overflow = matmul([F16; 2], [70, 24, 64]).whole_numbers().fill("a", |_, _| 4096.0);
    cases.push(("f16-product-overflows-to-infinity".into(), overflow));

    let counting = norm(Operation::LayerNorm(0.0), F32, &[4]).fill("weight", ONES);
    let spread = [-1.5, -0.5, 0.5, 1.5].map(|x| x / 1.25_f64.sqrt());
    let counting = counting.fill("x", |_, [.., at]| 40_000.0 + at as f32).answers("out", &spread);
    cases.push(("layer-norm-of-40000-to-40003".into(), counting));
    for width in [64, 4096] {
        let squares = norm(RMS, F16, &[2, width]).fill("weight", ONES).fill("x", |_, _| 300.0);
        cases.push((format!("f16-rms-norm-of-{width}-times-300"), squares.answers("out", &[1.0])));
    }

    fn constant<const CODE: i8>(codes: &mut Codes) {
        codes.codes.fill(CODE);
        codes.scales.fill(f16::ONE);
    }
    let dots: [(&str, Fill, Recode, f64); 4] = [
        ("127-by-127", |_, _| 127.0, constant::<127>, 516_128.0),
        ("minus-1-by-minus-128", |_, _| -1.0, constant::<-128>, 4096.0),
        ("minus-128-by-minus-1", |_, _| -128.0, constant::<-1>, 4096.0),
        ("minus-127-by-minus-128", |_, _| -127.0, constant::<-128>, 520_192.0),
    ];
    for ((what, x, codes, dot), rows) in dots.into_iter().flat_map(|dot| [(dot, 1), (dot, 40)]) {
        let recipe = quantised(WeightFormat::int8(), F32, [rows, 24, 32]);
        let recipe = recipe.fill("x", x).codes(codes).answers("out", &[dot; 24]);
        cases.push((format!("int8-dot-{rows}-rows-of-{what}"), recipe.clone()));
        cases.push((
            format!("int8-activations-dot-{rows}-rows-of-{what}"),
            int8_activations(recipe),
        ));
    }
    cases
}

/// NaN or an infinity spoils its own row or column, and no other, even beside the padding of a tile.
fn not_finite() -> Group {
    const LEFT: Fill = |random, [.., row, k]| match (row, k) {
        (1, 0) => f32::NAN,
        _ => random.number(),
    };
    const RIGHT: Fill = |random, [.., k, column]| match (k, column) {
        (0, 5) => f32::NAN,
        (199, 9) => f32::INFINITY,
        _ => random.number(),
    };
    let mut cases = Group::new();
    for rows in [3, 70] {
        for dtype in FLOATS {
            let recipe = matmul([dtype; 2], [rows, 40, 200]).fill("a", LEFT).fill("b", RIGHT);
            cases.push((format!("{dtype}-nan-and-infinity-in-{rows}-rows"), recipe));
        }
        let recipe = quantised(INT4, BF16, [rows, 40, 200]).fill("x", LEFT);
        cases.push((format!("int4-nan-in-{rows}-rows"), recipe));
    }
    cases
}

fn grid_limits() -> Group {
    let batch = LayerRecipe::new(Operation::MatMul);
    let batch = batch.input("a", BF16, &[65_537, 2, 8]).input("b", BF16, &[65_537, 8, 1]);
    let recipes = [
        ("gemv-of-128256-rows", matmul([BF16; 2], [1, 128_256, 16])),
        ("int4-gemv-of-128256-rows", quantised(INT4, BF16, [1, 128_256, 16])),
        ("product-of-128256-rows", matmul([BF16; 2], [128_256, 8, 8])),
        ("batch-of-65537", batch),
    ];
    recipes.map(|(what, recipe)| (what.into(), recipe.whole_numbers())).into()
}

fn angles() -> Group {
    let unit = |rope, dtype, position: Fill| {
        let recipe = rotate(rope, dtype, [1, 1, 1, 4]).fill("positions", position);
        recipe.fill("q", |_, [.., at]| (at == 0).into())
    };
    let plain = |interleaved| Rope::new(4, 1e4).map(|rope| rope.interleaved(interleaved));
    let yarn = |gain: Option<f64>| {
        let entries = [
            ("rope_type", Text("yarn")),
            ("factor", Number(64.0)),
            ("original_max_position_embeddings", Number(4096.0)),
        ];
        Rope::from_config(
            4,
            1e4,
            entries.into_iter().chain(gain.map(|x| ("attention_factor", Number(x)))),
        )
    };
    let (sin, cos) = 1_f64.sin_cos();
    let recipes = [
        ("rope-at-257", unit(plain(false), BF16, |_, _| 257.0).answers("q", &[0.8193])),
        ("rope-at-a-million", unit(plain(false), F32, |_, _| 1e6).answers("q", &[1e6_f64.cos()])),
        ("rope-interleaved", unit(plain(true), F32, ONES).answers("q", &[cos, sin, 0.0, 0.0])),
        ("rope-halves", unit(plain(false), F32, ONES).answers("q", &[cos, 0.0, sin, 0.0])),
        ("yarn-attention-factor-1", unit(yarn(Some(1.0)), F32, |_, _| 0.0).answers("q", &[1.0])),
        ("yarn-own-factor", unit(yarn(None), F32, |_, _| 0.0).answers("q", &[1.415_888_3])),
    ];
    recipes.map(|(what, recipe)| (what.into(), recipe)).into()
}

/// One tensor at a time is stretched, since each reserves 4 GiB.
pub(super) fn huge() -> Group {
    let add = elementwise(&Operation::Add, BF16, [&[3, 72]; 2]);
    let turned = rotate(Rope::new(64, 1e4), BF16, [1, 3, 2, 64]);
    let updating = norm::with_residual(norm(RMS, BF16, &[3, 576]), Form::InPlace);
    let weights = |rows| {
        let recipe = LayerRecipe::new(Operation::Linear).input("x", BF16, &[rows, 64]);
        recipe.input("w", BF16, &[40, 64])
    };
    let recipes = [
        ("matmul", matmul([BF16; 2], [40, 24, 64]), &["a", "out"][..]),
        ("linear-1-row", weights(1), &["w"]),
        ("linear-40-rows", weights(40), &["w"]),
        ("int4-3-rows", quantised(INT4, BF16, [3, 24, 128]), &["x", "out"]),
        ("int4-40-rows", quantised(INT4, BF16, [40, 24, 128]), &["x", "out"]),
        ("norm", updating, &["x", "out", "sum"]),
        ("softmax", softmax(BF16, &[3, 576]), &["x", "out"]),
        ("rope", in_place(turned, 1), &["q", "k"]),
        ("add", add, &["b", "out"]),
    ];
    let stretched = |(what, recipe, tensors): (&str, LayerRecipe, &[&'static str])| {
        let case = |&tensor| {
            (format!("{what}-{tensor}"), recipe.clone().arranged(tensor, Arrangement::Far))
        };
        tensors.iter().map(case).collect::<Group>()
    };
    recipes.into_iter().flat_map(stretched).collect()
}
