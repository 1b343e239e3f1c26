use onchip_llm::Sampler;

use crate::support::assert_refused;

const DRAWS: usize = 20_000;

#[track_caller]
fn assert_shares(mut sampler: Sampler, probabilities: [f32; 5], weights: [f32; 5]) {
    let (logits, mut counts) = (probabilities.map(|p| p.ln() + 100.0), [0; 5]);
    (0..DRAWS).for_each(|_| counts[sampler.sample(&logits).unwrap() as usize] += 1);
    for (count, weight) in counts.into_iter().zip(weights) {
        let expected = weight / weights.iter().sum::<f32>();
        let near = (count as f32 / DRAWS as f32 - expected).abs() < 0.015;
        assert!(near && (count == 0) == (weight == 0.0), "{counts:?} for {weights:?}");
    }
}

#[test]
fn draws_follow_the_tempered_softmax_within_the_nucleus() {
    let p = [0.1, 0.4, 0.0, 0.3, 0.2];
    let sampler = |temperature, top_p| Sampler::new(temperature, 1).unwrap().top_p(top_p).unwrap();
    assert_shares(sampler(1.0, 1.0), p, p);
    assert_shares(sampler(0.5, 1.0), p, p.map(|p| p * p));
    assert_shares(sampler(1.0, 0.69), p, [0.0, 0.4, 0.0, 0.3, 0.0]);
    assert_shares(sampler(1.0, 0.71), p, [0.0, 0.4, 0.0, 0.3, 0.2]);
    assert_shares(sampler(1e-40, 1.0), p, [0.0, 1.0, 0.0, 0.0, 0.0]);
    assert_shares(sampler(1.0, 1e-30), [0.2; 5], [1.0, 0.0, 0.0, 0.0, 0.0]);
    assert_shares(sampler(1.0, 0.5), [0.25, 0.25, 0.25, 0.25, 0.0], [1.0, 1.0, 0.0, 0.0, 0.0]);
}

#[test]
fn greedy_takes_the_first_of_the_largest() {
    let mut logits = vec![-3.0; 200];
    (logits[70], logits[130], logits[199]) = (-2.0, -1.0, -1.0);
    assert_eq!(Sampler::greedy().sample(&logits).unwrap(), 130);
    for bad in [f32::NAN, f32::INFINITY] {
        logits[195] = bad;
        assert_refused(Sampler::greedy().sample(&logits), &["not finite"]);
    }
    assert_refused(Sampler::greedy().sample(&[]), &["not finite"]);
    assert_refused(Sampler::new(f32::NAN, 0), &["temperature"]);
    assert_refused(Sampler::greedy().top_p(1.5), &["top-p"]);
}
