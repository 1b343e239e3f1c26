//! Rotary position embeddings.

use std::f64::consts::TAU;
use std::sync::Arc;

use super::rope_config::{self, RopeValue};
use super::rope_scaling::RopeScaling;
use crate::error::{Result, ensure};

/// How the leading elements of a head turn with a token's position. Cheap to clone, and for any device.
///
/// Pair `i` of the `n` pairs is elements `i` and `n + i`, or `2 * i` and `2 * i + 1` if interleaved. With
/// `a = position * frequency[i]`, `(x, y)` becomes `gain * (x cos a - y sin a, y cos a + x sin a)`. The rest of
/// the head stays as it is.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Each pair's angle a position, in 2^-64 turns. Multiplying by a position wraps away the whole turns, so
    /// an angle is as exact at a million as at one, on devices that have no f64 too.
    pub(crate) turns: Arc<[u64]>,
    pub(crate) gain: f32,
    pub(crate) interleaved: bool,
    frequencies: Arc<[f64]>,
}

impl Rope {
    /// The most pairs that a head may turn.
    pub(crate) const MAX_PAIRS: usize = 256;

    /// Turns the first `rotary_dim` elements of a head, pair `i` by `base ^ (-2 i / rotary_dim)` radians a
    /// position.
    pub fn new(rotary_dim: usize, base: f64) -> Result<Self> {
        Self::scaled(rotary_dim, base, RopeScaling::None)
    }

    /// As [`new`](Self::new), stretched to a longer context.
    pub fn scaled(rotary_dim: usize, base: f64, scaling: RopeScaling) -> Result<Self> {
        let most = 2 * Self::MAX_PAIRS;
        ensure!(
            rotary_dim.is_multiple_of(2) && (2..=most).contains(&rotary_dim),
            InvalidInput,
            "RoPE's rotary size is {rotary_dim}; give an even number from 2 to {most}"
        );
        let (frequencies, gain) = scaling.frequencies_and_gain(rotary_dim, base)?;
        Self::from_frequencies(&frequencies, gain as f32)
    }

    /// Reads the entries of a Hugging Face `rope_scaling` or `rope_parameters` dict, as transformers does.
    ///
    /// Its `rope_theta` overrides `base`, and its `partial_rotary_factor` is the share of `head_dim` that
    /// turns. Add the model's `max_position_embeddings` to the entries: it stands in for an absent
    /// `original_max_position_embeddings`, and gives YaRN an absent `factor`. Of two entries with one key the
    /// later counts. A type or a key that is not understood is refused.
    ///
    /// ```
    /// use onchip::{Rope, RopeValue::{Number, Text}};
    ///
    /// let rope = Rope::from_config(64, 1e4, [("rope_type", Text("linear")), ("factor", Number(4.0))])?;
    /// assert_eq!(rope.frequencies()[0], 0.25);
    /// # Ok::<(), onchip::Error>(())
    /// ```
    pub fn from_config<'a>(
        head_dim: usize,
        base: f64,
        entries: impl IntoIterator<Item = (&'a str, RopeValue<'a>)>,
    ) -> Result<Self> {
        let (rotary_dim, base, scaling) =
            rope_config::read(head_dim, base, entries.into_iter().collect())?;
        Self::scaled(rotary_dim, base, scaling)
    }

    /// One pair for each frequency, in radians a position.
    pub fn from_frequencies(frequencies: &[f64], gain: f32) -> Result<Self> {
        let (pairs, most) = (frequencies.len(), Self::MAX_PAIRS);
        ensure!(
            (1..=most).contains(&pairs),
            InvalidInput,
            "RoPE turns {pairs} pairs; it must be from 1 to {most}"
        );
        ensure!(
            gain.is_finite() && frequencies.iter().all(|frequency| frequency.is_finite()),
            InvalidInput,
            "RoPE has a frequency or a gain that is not finite; check its base and scaling"
        );
        let turns = frequencies
            .iter()
            .map(|frequency| ((frequency / TAU).rem_euclid(1.0) * 2_f64.powi(64)) as u64);
        Ok(Self {
            turns: turns.collect(),
            gain,
            interleaved: false,
            frequencies: frequencies.into(),
        })
    }

    /// Pairs neighbouring elements, as GPT-J does, rather than the two halves, as Llama does.
    #[must_use]
    pub fn interleaved(self, interleaved: bool) -> Self {
        Self { interleaved, ..self }
    }

    /// How many elements of a head turn.
    pub fn rotary_dim(&self) -> usize {
        2 * self.turns.len()
    }

    /// Each pair's angle a position, in radians.
    pub fn frequencies(&self) -> &[f64] {
        &self.frequencies
    }

    /// What the turned elements are multiplied by: YaRN's attention factor, and otherwise 1.
    pub fn gain(&self) -> f32 {
        self.gain
    }

    /// Whether neighbouring elements are paired.
    pub fn is_interleaved(&self) -> bool {
        self.interleaved
    }

    pub(crate) fn check(&self, head_dim: usize) -> Result<Self> {
        let turned = self.rotary_dim();
        ensure!(
            turned <= head_dim,
            InvalidInput,
            "RoPE turns {turned} elements, but a head has only {head_dim}; lower its rotary size"
        );
        Ok(self.clone())
    }
}
