//! Rotary position embeddings.

use std::f64::consts::TAU;
use std::sync::Arc;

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
}

impl Rope {
    /// The most pairs that a head may turn.
    pub(crate) const MAX_PAIRS: usize = 256;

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
        Ok(Self { turns: turns.collect(), gain, interleaved: false })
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
