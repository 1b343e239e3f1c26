//! Which weights dropout keeps, stated apart from the kernels' generator.

use crate::random::Random;

/// The dropout pattern of one head of one sequence.
pub(super) struct Pattern {
    salts: [u32; 2],
    probability: f64,
}

impl Pattern {
    pub fn new((probability, seed): (f32, u64), sequence: usize, head: usize) -> Self {
        let place = ((sequence as u64) << 32) + head as u64;
        let salt = Random::new(Random::new(seed).bits() ^ place).bits();
        Self { salts: [salt as u32, (salt >> 32) as u32], probability: probability.into() }
    }

    /// What the weight is multiplied by: 0, or the gain that makes up for the zeros.
    pub fn factor(&self, query: usize, key: usize) -> f64 {
        let words = [query as u32 ^ self.salts[0], key as u32 ^ self.salts[1]].map(scramble);
        let draw = scramble(words[0].wrapping_add(words[1]));
        let kept = u64::from(draw) >= (self.probability * (1_u64 << 32) as f64) as u64;
        f64::from(kept) / (1.0 - self.probability)
    }
}

fn scramble(word: u32) -> u32 {
    let rounds = [(16, 0x21f0_aaad), (15, 0x735a_2d97), (15, 1)];
    rounds.into_iter().fold(word, |x, (shift, factor)| (x ^ (x >> shift)).wrapping_mul(factor))
}
