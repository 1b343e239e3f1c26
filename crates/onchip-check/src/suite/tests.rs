//! Tests that the suite notices wrong answers.

use onchip::DType::{BF16, F16, F32};
use onchip::{Align, Device, KvFormat, Rope, ViewMut};

use super::judge::Judge;
use super::placed::{Placed, Placer};
use super::*;
use crate::cases::Arrangement;
use crate::problem::Problem;
use crate::serving::Serving;
use crate::tensor::Tensor;

const RESULTS: [&str; 7] = ["out", "lse", "d_q", "d_k", "d_v", "d_bias", "d_sinks"];

/// The results that would fail if a kernel solved `solved` perfectly.
fn caught(expected: &Expected, solved: &Problem) -> Vec<&'static str> {
    let solved = Expected::of(solved);
    let fails = |name: &&str| {
        let pair = expected.tensor(name).zip(solved.tensor(name));
        pair.is_some_and(|(expected, got)| !expected.compare(&got.rounded().values).passed())
    };
    RESULTS.into_iter().filter(fails).collect()
}

#[test]
fn a_kernel_that_gets_any_option_slightly_wrong_is_caught() {
    type Mistake = (&'static str, fn(&mut Problem));
    let mistakes: [Mistake; 12] = [
        ("window one wider", |p| p.options.window.0 = Some(61)),
        ("diagonal hidden", |p| p.options.causal = false),
        ("other alignment", |p| p.options.align = Align::TopLeft),
        ("scale a tenth off", |p| p.options.scale = Some(0.1375)),
        ("no softcap", |p| p.options.softcap = None),
        ("other seed", |p| p.options.dropout = Some((0.1, 2))),
        ("no bias", |p| {
            p.bias.as_mut().unwrap().edit(|_, old| if old.is_finite() { 0.0 } else { old })
        }),
        ("no mask", |p| p.mask = None),
        ("no slopes", |p| p.alibi_slopes = None),
        ("no sinks", |p| p.sinks.as_mut().unwrap().fill(f32::NEG_INFINITY)),
        ("last key lost", |p| {
            p.mask.as_mut().unwrap().edit(|[.., key], old| if key == 149 { 0.0 } else { old })
        }),
        ("last column lost", |p| {
            p.q.edit(|[.., column], old| if column == 63 { 0.0 } else { old })
        }),
    ];
    for dtype in [BF16, F16, F32] {
        let recipe = Recipe::new(dtype, 64, 100, 150).heads(4, 2).causal(true).with(|recipe| {
            (recipe.bias, recipe.mask) = (Some((dtype, [true; 4])), Some([true; 4]));
            (recipe.alibi, recipe.sinks, recipe.d_lse) = (Some((F32, false)), Some(F32), true);
            (recipe.options.softcap, recipe.options.dropout) = (Some(2.5), Some((0.1, 1)));
        });
        let problem = recipe.window(Some(60), Some(1)).problem(&mut Random::new(3));
        let expected = Expected::of(&problem);
        assert_eq!(caught(&expected, &problem), [""; 0]);
        for (mistake, make) in mistakes {
            let mut wrong = problem.clone();
            make(&mut wrong);
            let caught = caught(&expected, &wrong);
            let in_both_passes =
                ["out", "d_q", "d_k", "d_v"].iter().all(|name| caught.contains(name));
            assert!(in_both_passes, "{dtype}, {mistake}: only {caught:?} failed");
        }
        let caught = caught(&expected, &Problem { d_lse: None, ..problem });
        assert_eq!(caught, ["d_q", "d_k", "d_bias", "d_sinks"], "{dtype}");
    }
}

#[test]
fn an_int8_kernel_that_is_slightly_wrong_is_caught() {
    type Mistake = (&'static str, fn(&mut Problem));
    let mistakes: [Mistake; 3] = [
        ("nothing rounded", |p| p.options.compute = onchip::Compute::Float),
        ("steps of 1/128", |p| p.options.scale = Some(0.125 * 127.0 / 128.0)),
        ("the mean not added back", |p| p.k.edit(|[.., column], k| k - f32::from(column == 0))),
    ];
    let recipe = Recipe::new(F32, 64, 40, 100).with(|x| x.options.compute = onchip::Compute::Int8);
    let problem = recipe.forward_only().problem(&mut Random::new(4));
    let expected = Expected::of(&problem);
    assert_eq!(caught(&expected, &problem), [""; 0]);
    for (mistake, make) in mistakes {
        let mut wrong = problem.clone();
        make(&mut wrong);
        assert!(caught(&expected, &wrong).contains(&"lse"), "{mistake}");
    }
}

#[test]
fn a_kernel_that_reads_a_cache_slightly_wrong_is_caught() {
    type Mistake = (&'static str, fn(&mut Serving));
    let mistakes: [Mistake; 7] = [
        ("one key short", |s| s.kv_lengths.as_mut().unwrap()[0] -= 1),
        ("a spare slot read", |s| s.kv_lengths.as_mut().unwrap()[0] += 1),
        ("a page read twice", |s| s.page_table.as_mut().unwrap().copy_within(0..1, 1)),
        ("other pairing", |s| s.rope = s.rope.take().map(|rope| rope.interleaved(true))),
        ("other base", |s| s.rope = Rope::new(64, 2e4).ok()),
        ("no factor", |s| s.factors[2] = None),
        ("next block's scale", |s| s.block_scales.as_mut().unwrap()[1].values.rotate_left(2)),
    ];
    for (dtype, format) in [(BF16, KvFormat::Int4), (F16, KvFormat::Fp8), (F32, KvFormat::Int8)] {
        let recipe =
            Recipe::cached(dtype, format, 64, &[(2, 150), (2, 40)]).rope(Rope::new(64, 1e4), false);
        let problem =
            recipe.cache(|cache| cache.factors[2] = Some([true; 2])).problem(&mut Random::new(8));
        let expected = Expected::of(&problem);
        assert_eq!(caught(&expected, &problem), [""; 0]);
        for (mistake, make) in mistakes {
            let mut wrong = problem.clone();
            make(wrong.serving.as_mut().unwrap());
            assert!(caught(&expected, &wrong).contains(&"out"), "{format}, {mistake}");
        }
    }
}

#[test]
fn bits_that_change_between_batches_are_caught() {
    let device = Device::cpu().unwrap();
    let placer = Placer { device: &device, arrangement: Arrangement::Dense, only: &[], margin: 0 };
    let recipe = Recipe::cached(F32, KvFormat::F32, 8, &[(2, 50)]);
    let problem = recipe.problem(&mut Random::new(9));
    let mut nudged = problem.clone();
    nudged.options.scale = Some(0.353_555);
    let steps = [
        ("first", &recipe, problem.clone()),
        ("again", &recipe, problem),
        ("nudged", &recipe, nudged),
    ];
    let mut findings = Findings::default();
    let judge = Judge { expected: None, answers: &[], runs: 1 };
    invariance::run(placer, &steps, judge, &mut findings).unwrap();
    assert!(
        matches!(&findings.faults[..], [fault] if fault.starts_with("2 tokens changed in \"nudged\""))
    );
}

#[test]
fn f32_done_with_the_precision_of_tf32_is_caught() {
    let problem = Recipe::new(F32, 64, 100, 150).problem(&mut Random::new(4));
    let mut coarse = problem.clone();
    coarse.k.edit(|_, old| crate::number::round_to_bits(old, 11));
    assert_eq!(caught(&Expected::of(&problem), &coarse), RESULTS[..5]);
}

#[test]
fn nan_and_infinity_must_be_just_where_the_reference_has_them() {
    let problem = Recipe::new(BF16, 8, 3, 2).causal(true).problem(&mut Random::new(5));
    let expected = Expected::of(&problem);
    let lse = expected.tensor("lse").unwrap();
    let right = lse.rounded().values;
    assert!(right[0] == f32::NEG_INFINITY && lse.compare(&right).passed());
    for (at, value) in [(0, f32::MIN), (0, f32::NAN), (1, f32::NAN), (2, f32::NEG_INFINITY)] {
        let mut wrong = right.clone();
        wrong[at] = value;
        let comparison = lse.compare(&wrong);
        assert_eq!((comparison.bad_elements, &comparison.worst_index[..]), (1, &[0, 0, at][..]));
    }
}

/// Runs a stand-in for a kernel, which is told the number of its run, on a 2 x 3 output.
fn faults(mut kernel: impl FnMut(usize, &mut Placed) -> Result<()>) -> Vec<String> {
    let device = Device::cpu().unwrap();
    let placer = Placer { device: &device, arrangement: Arrangement::Padded, only: &[], margin: 4 };
    let mut outputs = [placer.output("out", F32, &[1, 2, 1, 3]).unwrap()];
    let ones = Tensor::from_fn(F32, &[1, 2, 1, 3], |_| 1.0);
    let expected = Expected::of(&Problem::new(ones.clone(), ones.clone(), ones));
    let (mut findings, mut run) = (Findings::default(), 0);
    let judge = Judge { expected: Some(&expected), answers: &[], runs: 5 };
    let launch = |outputs: &mut [Placed]| {
        run += 1;
        kernel(run, &mut outputs[0])
    };
    judge.run(&mut outputs, &mut findings, launch).unwrap();
    findings.faults
}

/// Has the library fill a view with one value.
fn fill(out: ViewMut<'_>, value: f32) -> Result<()> {
    let shape = out.view().shape().to_vec();
    let data = vec![value; shape.iter().product()];
    let v = onchip::View::new(&data, &shape)?;
    let call = onchip::Attention::new(v, v, v).window(Some(0), Some(0)).scale(0.0);
    call.run_into(&Device::cpu()?, onchip::OutputsMut::new(out)).map(drop)
}

#[test]
fn a_kernel_that_leaves_elements_unwritten_or_varies_is_caught() {
    assert_eq!(faults(|_, out| fill(out.view_mut()?, 1.0)), [""; 0]);
    let partial = faults(|_, out| fill(out.view_mut()?.narrow(1, 0..1)?, 1.0));
    assert!(
        partial[0].contains("out[0, 1, 0, 0] got NaN") && partial[0].contains("3 of 6 bad"),
        "{partial:?}"
    );
    let racing =
        faults(|run, out| fill(out.view_mut()?, if run == 4 { 1_f32.next_up() } else { 1.0 }));
    assert!(racing[0].contains("changed in run 4"), "{racing:?}");
}

#[test]
fn every_arrangement_keeps_the_values_and_notices_a_write_in_any_gap() {
    let device = Device::cpu().unwrap();
    let tensor = Random::new(6).normal(F16, &[2, 3, 2, 5]);
    for arrangement in Arrangement::STRIDED {
        let placed = Placer { device: &device, arrangement, only: &[], margin: 4 }
            .input("x", &tensor)
            .unwrap();
        let image = placed.image().unwrap();
        assert_eq!(placed.values(&image), tensor.values);
        let noticed = (0..image.len()).filter(|&byte| {
            let mut changed = image.clone();
            changed[byte] ^= 1;
            placed.trespass(&changed).is_some()
        });
        assert_eq!(noticed.count(), image.len() - 2 * tensor.values.len(), "{arrangement:?}");
    }
}
