//! Choosing a token from its logits.

use crate::error::{Result, ensure};

/// Chooses each next token: the likeliest, or one at random.
#[derive(Clone, Debug)]
pub struct Sampler {
    temperature: f32,
    top_p: f32,
    random: fastrand::Rng,
    /// Weights and their tokens, kept to save an allocation for each token.
    candidates: Vec<(f32, u32)>,
}

impl Sampler {
    /// Takes the likeliest token, and the first of equals.
    pub fn greedy() -> Self {
        Self {
            temperature: 0.0,
            top_p: 1.0,
            random: fastrand::Rng::with_seed(0),
            candidates: Vec::new(),
        }
    }

    /// Draws from the softmax of `logits / temperature`; a temperature of 0 is [`greedy`](Self::greedy).
    /// Equal seeds and logits give equal tokens.
    pub fn new(temperature: f32, seed: u64) -> Result<Self> {
        ensure!(
            temperature.is_finite() && temperature >= 0.0,
            InvalidInput,
            "the temperature is {temperature}; give 0 or more"
        );
        Ok(Self { temperature, random: fastrand::Rng::with_seed(seed), ..Self::greedy() })
    }

    /// Draws only from the fewest likeliest tokens whose probabilities add up to `top_p`.
    pub fn top_p(self, top_p: f32) -> Result<Self> {
        ensure!(
            top_p > 0.0 && top_p <= 1.0,
            InvalidInput,
            "top-p is {top_p}; give a number above 0 and at most 1"
        );
        Ok(Self { top_p, ..self })
    }

    /// Chooses a token. One whose logit is -inf is never chosen, and NaN is an error.
    pub fn sample(&mut self, logits: &[f32]) -> Result<u32> {
        let (best, largest) = likeliest(logits)?;
        if self.temperature == 0.0 {
            return Ok(best);
        }
        let weights = logits.iter().map(|logit| ((logit - largest) / self.temperature).exp());
        self.candidates.clear();
        self.candidates.extend(weights.zip(0..));
        if self.top_p < 1.0 {
            self.keep_nucleus();
        }
        let point = self.random.f64() * total(&self.candidates);
        let chosen = first_beyond(&self.candidates, point);
        Ok(chosen.map_or(best, |index| self.candidates[index].1))
    }

    fn keep_nucleus(&mut self) {
        let (total, top_p) = (total(&self.candidates), f64::from(self.top_p));
        // Tokens this light weigh less than 1 - top_p all together, so they need not be sorted.
        let light = (1.0 - top_p) * total / self.candidates.len() as f64;
        self.candidates.retain(|&(weight, _)| f64::from(weight) >= light);
        self.candidates.sort_by(|a, b| b.0.total_cmp(&a.0));
        if let Some(last) = first_beyond(&self.candidates, (top_p * total).next_down()) {
            self.candidates.truncate(last + 1);
        }
    }
}

fn total(candidates: &[(f32, u32)]) -> f64 {
    candidates.iter().map(|&(weight, _)| f64::from(weight)).sum()
}

/// The candidate with which the running sum of weights passes `point`.
fn first_beyond(candidates: &[(f32, u32)], point: f64) -> Option<usize> {
    let mut sum = 0.0;
    candidates.iter().position(|&(weight, _)| {
        sum += f64::from(weight);
        sum > point
    })
}

/// The first token with the largest logit, and that logit.
pub(crate) fn likeliest(logits: &[f32]) -> Result<(u32, f32)> {
    let (mut best, mut largest, mut any_nan) = (0, f32::NEG_INFINITY, false);
    // A GPU waits while this runs. Few blocks hold a new best, and testing a whole block vectorises.
    for (block, first) in logits.chunks(64).zip((0..).step_by(64)) {
        if !block.iter().fold(true, |all, &logit| all & (logit <= largest)) {
            for (&logit, token) in block.iter().zip(first..) {
                any_nan |= logit.is_nan();
                if logit > largest {
                    (best, largest) = (token, logit);
                }
            }
        }
    }
    ensure!(
        largest.is_finite() && !any_nan,
        InvalidInput,
        "the model's logits are not finite; its weights are damaged, or it overflows f16 and needs f32 weights and cache"
    );
    Ok((best, largest))
}
