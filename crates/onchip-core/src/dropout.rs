//! The counter-based generator that decides which attention weights are dropped.
//!
//! Each decision is a hash of the seed, batch entry, head, query and key, so it is the same for any
//! tiling, in forward and backward, on every device. The per-weight part uses only 32-bit multiplies,
//! which every SIMD unit and shading language has.

/// A dropout rate and the seed that fixes its pattern.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dropout {
    /// The chance that a weight is dropped, in `0..1`.
    pub probability: f32,
    /// Equal seeds drop equal weights.
    pub seed: u64,
}

/// The generator of one head of one batch entry.
#[derive(Clone, Copy, Debug)]
pub struct DropoutStream {
    query_key: u32,
    key_key: u32,
    threshold: u32,
}

impl Dropout {
    /// A weight is kept when its 32 random bits are at least this.
    pub fn threshold(&self) -> u32 {
        (f64::from(self.probability) * 4_294_967_296.0) as u32
    }

    /// What the kept weights are multiplied by.
    pub fn gain(&self) -> f32 {
        1.0 / (1.0 - self.probability)
    }

    /// The generator of query head `head` of batch entry (or packed sequence) `batch`.
    pub fn stream(&self, batch: u32, head: u32) -> DropoutStream {
        let key = mix64(mix64(self.seed) ^ (u64::from(batch) << 32 | u64::from(head)));
        DropoutStream {
            query_key: key as u32,
            key_key: (key >> 32) as u32,
            threshold: self.threshold(),
        }
    }
}

impl DropoutStream {
    /// The word that a query contributes; `query` counts from the start of its sequence.
    #[inline(always)]
    pub fn query_word(&self, query: u32) -> u32 {
        mix32(query ^ self.query_key)
    }

    /// The word that a key contributes; `key` counts from the start of its sequence.
    #[inline(always)]
    pub fn key_word(&self, key: u32) -> u32 {
        mix32(key ^ self.key_key)
    }

    /// Whether the weight between the query and the key with these words is kept.
    #[inline(always)]
    pub fn keeps(&self, query_word: u32, key_word: u32) -> bool {
        mix32(query_word.wrapping_add(key_word)) >= self.threshold
    }

    /// All that [`key_word`](Self::key_word) needs, for kernels that hold one stream in each lane.
    pub(crate) fn key_salt(&self) -> u32 {
        self.key_key
    }

    /// A stream that decides as the one with this salt does, given that one's query words.
    #[inline(always)]
    pub(crate) fn from_key_salt(key_key: u32, threshold: u32) -> Self {
        Self { query_key: 0, key_key, threshold }
    }
}

/// One step of SplitMix64.
fn mix64(x: u64) -> u64 {
    let x = x.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

#[inline(always)]
fn mix32(x: u32) -> u32 {
    let x = (x ^ x >> 16).wrapping_mul(0x21f0_aaad);
    let x = (x ^ x >> 15).wrapping_mul(0x735a_2d97);
    x ^ x >> 15
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIDE: u32 = 512;

    /// The pattern as +1 (kept) and -1 (dropped).
    fn signs(probability: f32, seed: u64, head: u32) -> Vec<f64> {
        let stream = Dropout { probability, seed }.stream(0, head);
        let kept = |n: u32| stream.keeps(stream.query_word(n / SIDE), stream.key_word(n % SIDE));
        (0..SIDE * SIDE).map(|n| if kept(n) { 1.0 } else { -1.0 }).collect()
    }

    fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
        let count = values.len() as f64;
        values.sum::<f64>() / count
    }

    /// Five standard deviations of a mean of that many signs.
    const NOISE: f64 = 5.0 / SIDE as f64;

    #[test]
    fn drops_the_stated_share() {
        for probability in [0.0, 0.1, 0.5, 0.9] {
            let kept = (mean(signs(probability, 7, 0).into_iter()) + 1.0) / 2.0;
            assert!((kept - f64::from(1.0 - probability)).abs() < NOISE, "{probability}: {kept}");
        }
    }

    #[test]
    fn neighbours_heads_and_seeds_are_unrelated() {
        let base = signs(0.5, 0, 0);
        let row = SIDE as usize;
        for other in
            [&base[1..], &base[row..], &base[row + 1..], &signs(0.5, 0, 1), &signs(0.5, 1, 0)]
        {
            assert!(mean(base.iter().zip(other).map(|(a, b)| a * b)).abs() < NOISE);
        }
        let squares = base.windows(row + 2).map(|w| w[0] * w[1] * w[row] * w[row + 1]);
        assert!(mean(squares).abs() < NOISE);
    }
}
