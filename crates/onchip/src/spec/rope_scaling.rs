//! The frequencies of RoPE, and the ways to stretch them over a longer context.

use std::f64::consts::TAU;

use crate::error::{Result, ensure};

/// How [`Rope::scaled`](crate::Rope::scaled) slows its pairs down. The names are those of transformers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum RopeScaling {
    /// Not at all.
    #[default]
    None,
    /// Every pair alike.
    Linear {
        /// What each frequency is divided by.
        factor: f64,
    },
    /// By how often a pair turns in the original context, blending between two bounds on that.
    Llama3 {
        /// What the low frequencies are divided by.
        factor: f64,
        /// A pair with fewer turns than this is slowed in full.
        low_freq_factor: f64,
        /// A pair with more turns than this is left alone.
        high_freq_factor: f64,
        /// The context that the model was first trained on.
        original_max_position_embeddings: usize,
    },
    /// YaRN.
    Yarn(Yarn),
}

/// The settings of YaRN, which blends by a pair's index and also multiplies the turned elements by a gain.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Yarn {
    factor: f64,
    context: usize,
    attention_factor: Option<f64>,
    mscales: Option<[f64; 2]>,
    beta_fast: f64,
    beta_slow: f64,
    truncate: bool,
}

impl Yarn {
    /// Stretches the context that the model was first trained on by `factor`.
    pub fn new(factor: f64, original_max_position_embeddings: usize) -> Self {
        Self {
            factor,
            context: original_max_position_embeddings,
            attention_factor: None,
            mscales: None,
            beta_fast: 32.0,
            beta_slow: 1.0,
            truncate: true,
        }
    }

    /// Sets the gain outright. The default is `1 + 0.1 ln(factor)`, and never below 1.
    pub fn attention_factor(self, gain: f64) -> Self {
        Self { attention_factor: Some(gain), ..self }
    }

    /// Makes the default gain `(1 + 0.1 mscale ln(factor)) / (1 + 0.1 mscale_all_dim ln(factor))`, unless
    /// either is 0.
    pub fn mscale(self, mscale: f64, mscale_all_dim: f64) -> Self {
        Self { mscales: Some([mscale, mscale_all_dim]), ..self }
    }

    /// A pair with more turns than this in the original context is left alone. The default is 32.
    pub fn beta_fast(self, beta_fast: f64) -> Self {
        Self { beta_fast, ..self }
    }

    /// A pair with fewer turns than this in the original context is slowed in full. The default is 1.
    pub fn beta_slow(self, beta_slow: f64) -> Self {
        Self { beta_slow, ..self }
    }

    /// Whether the blend is widened to start and end on whole pairs, as it is by default.
    pub fn truncate(self, truncate: bool) -> Self {
        Self { truncate, ..self }
    }

    fn gain(&self) -> Result<f64> {
        if let Some(gain) = self.attention_factor {
            return positive("attention_factor", gain);
        }
        let warmed = |weight: f64| 1.0 + 0.1 * weight * self.factor.max(1.0).ln();
        match self.mscales.filter(|weights| !weights.contains(&0.0)) {
            Some([mscale, all_dim]) => {
                Ok(warmed(positive("mscale", mscale)?)
                    / warmed(positive("mscale_all_dim", all_dim)?))
            }
            None => Ok(warmed(1.0)),
        }
    }

    /// The index of the pair at which slowing starts, and over how many pairs it becomes full.
    fn ramp(&self, rotary_dim: usize, base: f64) -> Result<(f64, f64)> {
        let context = positive(CONTEXT, self.context as f64)?;
        let fast = positive("beta_fast", self.beta_fast)?;
        let slow = positive("beta_slow", self.beta_slow)?;
        ensure!(
            fast >= slow,
            InvalidInput,
            "RoPE's beta_fast is {fast}; it must be at least beta_slow, which is {slow}"
        );
        ensure!(base > 1.0, InvalidInput, "RoPE's base is {base}; YaRN needs one above 1");
        let pair_with = |turns: f64| rotary_dim as f64 / 2.0 * (context / turns / TAU).log(base);
        let (start, end) = (pair_with(fast), pair_with(slow));
        let (start, end) = if self.truncate { (start.floor(), end.ceil()) } else { (start, end) };
        // Models were trained with the end bounded by the last element, not by the last pair.
        let (start, end) = (start.max(0.0), end.min((rotary_dim - 1) as f64));
        Ok((start, if start == end { 1e-3 } else { end - start }))
    }
}

pub(super) const CONTEXT: &str = "original_max_position_embeddings";

impl RopeScaling {
    pub(super) fn frequencies_and_gain(
        self,
        rotary_dim: usize,
        base: f64,
    ) -> Result<(Vec<f64>, f64)> {
        positive("base", base)?;
        // `share` says how much of the slowing a pair gets, from its index and its plain frequency.
        let slowed = |factor: f64, share: &dyn Fn(f64, f64) -> f64| -> Result<Vec<f64>> {
            positive("factor", factor)?;
            let frequency = |pair: usize| {
                let plain = base.powf(-2.0 * pair as f64 / rotary_dim as f64);
                let share = share(pair as f64, plain).clamp(0.0, 1.0);
                plain * (1.0 - share + share / factor)
            };
            Ok((0..rotary_dim / 2).map(frequency).collect())
        };
        match self {
            Self::None => Ok((slowed(1.0, &|_, _| 0.0)?, 1.0)),
            Self::Linear { factor } => Ok((slowed(factor, &|_, _| 1.0)?, 1.0)),
            Self::Llama3 {
                factor,
                low_freq_factor,
                high_freq_factor,
                original_max_position_embeddings,
            } => {
                let context = positive(CONTEXT, original_max_position_embeddings as f64)?;
                let low = positive("low_freq_factor", low_freq_factor)?;
                let high = positive("high_freq_factor", high_freq_factor)?;
                ensure!(
                    high >= low,
                    InvalidInput,
                    "RoPE's high_freq_factor is {high}; it must be at least low_freq_factor, which is {low}"
                );
                // Equal bounds make a step.
                let width = (high - low).max(f64::MIN_POSITIVE);
                Ok((slowed(factor, &|_, plain| (high - context * plain / TAU) / width)?, 1.0))
            }
            Self::Yarn(yarn) => {
                let (start, width) = yarn.ramp(rotary_dim, base)?;
                Ok((slowed(yarn.factor, &|pair, _| (pair - start) / width)?, yarn.gain()?))
            }
        }
    }
}

pub(super) fn positive(name: &str, value: f64) -> Result<f64> {
    ensure!(
        value.is_finite() && value > 0.0,
        InvalidInput,
        "RoPE's {name} is {value}; give a finite number above 0"
    );
    Ok(value)
}
