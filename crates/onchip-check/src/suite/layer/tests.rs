//! Tests that the layer's cases notice wrong answers.

use onchip::{DType, Rope, f16};

use crate::cases::{self, Kind, LayerData};
use crate::expected::Expected;
use crate::layer::{Layer, Operation};
use crate::number::{round, round_to_bits};
use crate::random::Random;
use crate::reference::layer::Codes;
use crate::tensor::Tensor;

/// What a faulty kernel computes, told as a change to its problem.
type Mistake = fn(&mut LayerData);

fn tensor<'a>(layer: &'a mut Layer, names: &[&str]) -> &'a mut Tensor {
    &mut layer.inputs.iter_mut().find(|(name, _)| names.contains(name)).unwrap().1
}

fn edit(data: &mut LayerData, names: &[&str], value: impl Fn([usize; 4], [usize; 4], f32) -> f32) {
    let tensor = tensor(&mut data.layer, names);
    let last = tensor.axes().map(|size| size.saturating_sub(1));
    tensor.edit(|index, old| value(index, last, old));
}

fn recode(data: &mut LayerData, change: impl Fn(&mut Codes)) {
    let codes = data.codes.as_mut().unwrap();
    change(codes);
    *tensor(&mut data.layer, &["w"]) = codes.dequantised();
}

fn rerope(data: &mut LayerData, change: impl Fn(Rope) -> Rope) {
    if let Operation::Rotate(rope) = &mut data.layer.operation {
        *rope = change(rope.clone());
    }
}

/// Every case whose name has all the words must fail a kernel that is perfect but for the mistake.
fn require_caught(mistakes: &[(&str, &str, Mistake)]) {
    let (cases, mut missed) = (cases::all(), Vec::new());
    for (words, mistake, make) in mistakes {
        let chosen =
            cases.iter().filter(|case| words.split(' ').all(|word| case.name.contains(word)));
        let mut count = 0;
        for case in chosen {
            let Kind::Layer(recipe) = &case.kind else { continue };
            let mut data = recipe.data(&mut Random::named(&case.name));
            let expected = Expected::of_layer_case(&data.layer, recipe.exact);
            let passes = |layer: &Layer| {
                let solved = Expected::of_layer_case(layer, true);
                layer.results().iter().all(|(name, ..)| {
                    let [expected, got] = [&expected, &solved].map(|x| x.tensor(name).unwrap());
                    expected.compare(&got.rounded().values).passed()
                })
            };
            assert!(passes(&data.layer), "{}", case.name);
            make(&mut data);
            missed.extend(passes(&data.layer).then(|| format!("{}: {mistake}", case.name)));
            count += 1;
        }
        assert!(count > 0, "no case is named {words}");
    }
    assert!(missed.is_empty(), "not caught: {missed:#?}");
}

const LAST_TERM_LOST: Mistake =
    |data| edit(data, &["a", "x"], |[.., k], [.., last], old| if k == last { 0.0 } else { old });

#[test]
fn a_slightly_wrong_product_is_caught() {
    require_caught(&[
        ("matmul/ -nt-pitched-", "the last term lost", LAST_TERM_LOST),
        ("matmul/ few-rows-7x", "the last term lost", LAST_TERM_LOST),
        ("matmul/bf16- long-sum-13", "the last term lost", LAST_TERM_LOST),
        ("matmul/bf16- edges-257x", "the bias read one place on", |data| {
            tensor(&mut data.layer, &["bias"]).values.rotate_left(1);
        }),
        ("matmul/f32-n -odd-", "the precision of TF32", |data| {
            edit(data, &["a"], |_, _, old| round_to_bits(old, 11))
        }),
        ("matmul/f32-by- -odd-", "a rounded to f16", |data| {
            edit(data, &["a"], |_, _, old| round(old, DType::F16))
        }),
        ("matmul/ batch-2x1-and-1x3", "b's batch axis ignored", |data| {
            let b = tensor(&mut data.layer, &["b"]);
            let first = b.clone();
            b.edit(|[.., row, column], _| first.at([0, 0, row, column]));
        }),
    ]);
}

#[test]
fn slightly_wrong_dequantisation_is_caught() {
    require_caught(&[
        ("quantised/ short-group", "the last term lost", LAST_TERM_LOST),
        ("quantised/ whole-groups", "two codes changing places", |data| {
            recode(data, |codes| codes.codes.chunks_mut(640).for_each(|row| row.swap(0, 1)));
        }),
        ("quantised/int4 -zp- short-group", "a zero point one off", |data| {
            recode(data, |codes| {
                codes.zero_points.iter_mut().flatten().for_each(|zero| *zero += 1)
            });
        }),
        ("quantised/ whole-groups", "the sign of a scale lost", |data| {
            recode(data, |codes| {
                codes.scales.iter_mut().for_each(|x| *x = f16::from_bits(x.to_bits() & 0x7fff))
            });
        }),
        ("quantised/ multiplier", "no multiplier", |data| {
            recode(data, |codes| codes.multiplier = 1.0)
        }),
        ("quantised/ subnormal", "subnormal scales read as 0", |data| {
            recode(data, |codes| codes.scales.fill(f16::ZERO))
        }),
        ("quantised/int8-f32-rows-1", "x rounded to 16 bits", |data| {
            edit(data, &["x"], |_, _, old| round(old * 1.0001, DType::F16) + 1e-4);
        }),
        ("quantised/ f32-int8-activations-1x x640", "x rounded to 6 bits", |data| {
            for block in tensor(&mut data.layer, &["x"]).values.chunks_mut(32) {
                let step = block.iter().fold(f32::MIN_POSITIVE, |most, x| x.abs().max(most)) / 31.0;
                block.iter_mut().for_each(|x| *x = (*x / step).round() * step);
            }
        }),
    ]);
}

#[test]
fn a_slightly_wrong_row_operation_is_caught() {
    require_caught(&[
        ("norm/rms smaller-than-eps", "no epsilon", |data| {
            data.layer.operation = Operation::RmsNorm(0.0)
        }),
        ("norm/layer x576 -shifted", "no mean", |data| {
            data.layer.operation = Operation::RmsNorm(1e-5)
        }),
        ("norm/ -in-place- x576", "the last of the residual lost", |data| {
            edit(
                data,
                &["residual"],
                |[.., at], [.., last], old| if at == last { 0.0 } else { old },
            );
        }),
        ("norm/ -heavy-end-3x", "the last element lost", LAST_TERM_LOST),
        ("softmax/ -heavy-end-3x", "the last score lost", |data| {
            edit(data, &["x"], |[.., at], [.., last], old| if at == last { -1e4 } else { old });
        }),
        ("softmax/ -hidden-", "a finite stand-in for -inf", |data| {
            edit(data, &["x"], |_, _, old| old.max(-6e4))
        }),
        ("softmax/ x576 -large-", "scores capped", |data| {
            edit(data, &["x"], |_, _, old| old.min(88.0))
        }),
        ("rope/ -halves-64", "the other pairing", |data| {
            rerope(data, |rope| rope.interleaved(true))
        }),
        ("rope/ -gain-", "no gain", |data| {
            rerope(data, |x| Rope::from_frequencies(x.frequencies(), 1.0).unwrap())
        }),
        ("rope/ a-million", "frequencies in f32", |data| {
            rerope(data, |rope| {
                let narrow: Vec<_> =
                    rope.frequencies().iter().map(|&x| f64::from(x as f32)).collect();
                Rope::from_frequencies(&narrow, 1.0).unwrap()
            });
        }),
        ("rope/ beyond-32-bits", "positions cut to 32 bits", |data| {
            edit(data, &["positions"], |_, _, old| old as i64 as i32 as f32);
        }),
        ("elementwise/silu negative-tail", "the tail cut off", |data| {
            edit(data, &["x"], |_, _, _| -200.0)
        }),
        ("elementwise/ dense-3x", "the last element lost", |data| {
            edit(
                data,
                &["x", "gate", "a"],
                |[.., at], [.., last], old| if at == last { 0.0 } else { old },
            );
        }),
    ]);
}
