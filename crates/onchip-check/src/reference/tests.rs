use onchip::{Align, DType::F32};

use super::*;
use crate::cases::Recipe;
use crate::random::Random;

fn result(problem: &Problem, name: &str) -> Vec<f64> {
    attention(problem, Exact).into_iter().find(|output| output.name == name).unwrap().values
}

/// The number whose gradient the backward pass gives.
fn loss(problem: &Problem) -> f64 {
    let weighted = |name, weights: &Option<Tensor>| -> f64 {
        let pairs = result(problem, name).into_iter().zip(&weights.as_ref().unwrap().values);
        pairs.filter(|(value, _)| value.is_finite()).map(|(value, &w)| value * f64::from(w)).sum()
    };
    weighted("out", &problem.d_out) + weighted("lse", &problem.d_lse)
}

fn input<'p>(problem: &'p mut Problem, gradient: &str) -> &'p mut Tensor {
    match gradient {
        "d_q" => &mut problem.q,
        "d_k" => &mut problem.k,
        "d_v" => &mut problem.v,
        "d_bias" => problem.bias.as_mut().unwrap(),
        _ => problem.sinks.as_mut().unwrap(),
    }
}

fn assert_gradients_match_differences(recipe: Recipe) {
    let recipe = recipe.with(|recipe| (recipe.d_lse, recipe.dims.1) = (true, 2));
    let problem = recipe.problem(&mut Random::new(1));
    for gradient in attention(&problem, Exact).into_iter().skip(2) {
        assert!(gradient.values.iter().any(|&value| value != 0.0), "{} is all 0", gradient.name);
        for (at, &claimed) in gradient.values.iter().enumerate() {
            let [(x0, y0), (x1, y1)] = [-1e-4, 1e-4].map(|step| {
                let mut moved = problem.clone();
                let element = &mut input(&mut moved, gradient.name).values[at];
                *element += step;
                (f64::from(*element), loss(&moved))
            });
            let measured = if x0.is_finite() { (y1 - y0) / (x1 - x0) } else { 0.0 };
            assert!(
                (claimed - measured).abs() < 2e-6,
                "{}[{at}]: {claimed} against {measured}",
                gradient.name
            );
        }
    }
}

fn with_every_option(recipe: Recipe) -> Recipe {
    recipe.heads(4, 2).window(Some(3), Some(1)).with(|recipe| {
        (recipe.bias, recipe.mask) = (Some((F32, [true; 4])), Some([true; 4]));
        (recipe.alibi, recipe.sinks) = (Some((F32, true)), Some(F32));
        let options = &mut recipe.options;
        (options.scale, options.softcap, options.dropout) = (Some(-0.7), Some(1.5), Some((0.3, 9)));
    })
}

#[test]
fn gradients_match_finite_differences() {
    assert_gradients_match_differences(Recipe::new(F32, 3, 4, 5));
    assert_gradients_match_differences(Recipe::new(F32, 2, 100, 3).causal(true).top_left());
    assert_gradients_match_differences(Recipe::new(F32, 3, 6, 3).batch(2).heads(2, 1).causal(true));
    assert_gradients_match_differences(with_every_option(Recipe::new(F32, 3, 7, 5).batch(2)));
    assert_gradients_match_differences(with_every_option(Recipe::packed(
        F32,
        3,
        &[(3, 4), (0, 2), (2, 0), (6, 3)],
    )));
}

#[test]
fn gradients_of_broadcast_biases_match_finite_differences() {
    for pattern in 0..16 {
        let axes = [8, 4, 2, 1].map(|bit| pattern & bit != 0);
        let recipe = Recipe::new(F32, 2, 3, 4).batch(2).heads(2, 1);
        assert_gradients_match_differences(recipe.with(|recipe| recipe.bias = Some((F32, axes))));
    }
}

#[test]
fn a_score_is_scaled_capped_biased_and_sloped_in_that_order() {
    let filled = |shape: &[usize], value| Tensor::from_fn(F32, shape, |_| value);
    let keys = filled(&[1, 3, 1, 1], 3.0);
    let mut problem = Problem::new(filled(&[1, 1, 1, 1], 2.0), keys.clone(), keys);
    (problem.options.scale, problem.options.softcap) = (Some(0.5), Some(4.0));
    (problem.bias, problem.alibi_slopes) = (Some(filled(&[], 0.25)), Some(filled(&[1], 0.5)));
    problem.mask = Some(Tensor::from_fn(DType::Bool, &[3], |key| (key == 0).into()));
    let score = 4.0 * 0.75_f64.tanh() + 0.25;
    assert!((result(&problem, "lse")[0] - (score - 1.0)).abs() < 1e-15);

    problem.options.align = Align::TopLeft;
    problem.sinks = Some(filled(&[1], 2.0));
    let sum = score.exp() + 2_f64.exp();
    assert!((result(&problem, "lse")[0] - sum.ln()).abs() < 1e-15);
    assert!((result(&problem, "out")[0] - 3.0 * score.exp() / sum).abs() < 1e-15);
}

#[test]
fn dropout_keeps_the_stated_share_and_the_mean() {
    let pattern = dropout::Pattern::new((0.25, 5), 1, 2);
    let factors: Vec<_> = (0..100_000).map(|at| pattern.factor(at / 300, at % 300)).collect();
    let dropped = factors.iter().filter(|&&factor| factor == 0.0).count();
    assert!(dropped.abs_diff(25_000) < 700, "{dropped}");
    assert!((factors.iter().sum::<f64>() / 1e5 - 1.0).abs() < 0.01);
}

#[test]
fn merging_two_ranges_of_keys_gives_attention_over_both() {
    let whole = Recipe::new(F32, 5, 6, 9).batch(2).heads(3, 3).causal(true);
    let whole = whole.forward_only().problem(&mut Random::new(2));
    let part = |early: bool| {
        let mask = Some(Tensor::from_fn(DType::Bool, &[9], |key| ((key < 6) == early).into()));
        let results = attention(&Problem { mask, ..whole.clone() }, Exact);
        [0, 1].map(|i| Tensor::from_fn(F32, &results[i].shape, |at| results[i].values[at] as f32))
    };
    for merged in merge(&[part(true), part(false)], Exact) {
        for (merged, whole) in merged.values.iter().zip(result(&whole, merged.name)) {
            assert!((merged - whole).abs() < 1e-6, "{merged} against {whole}");
        }
    }
}

#[test]
fn a_hidden_key_counts_for_nothing_whatever_it_holds() {
    let mut clean = Recipe::new(F32, 3, 4, 5).problem(&mut Random::new(3));
    clean.mask = Some(Tensor::from_fn(DType::Bool, &[5], |key| (key != 2).into()));
    let mut spoiled = clean.clone();
    for tensor in [&mut spoiled.k, &mut spoiled.v] {
        tensor.edit(|[_, key, ..], old| if key == 2 { f32::NAN } else { old });
    }
    for (clean, spoiled) in attention(&clean, Exact).iter().zip(attention(&spoiled, Exact)) {
        let near = clean.values.iter().zip(&spoiled.values).all(|(a, b)| (a - b).abs() < 1e-14);
        assert!(near, "{}", clean.name);
    }
}
