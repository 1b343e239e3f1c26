//! Test data that is the same on every machine and in every release.

use onchip::DType;

use crate::tensor::Tensor;

/// A seeded source of numbers (SplitMix64).
#[derive(Clone, Debug)]
pub struct Random(u64);

impl Random {
    /// Equal seeds give equal numbers.
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// Seeded by a name, so that a case keeps its data when others are added.
    pub(crate) fn named(name: &str) -> Self {
        Self(name.bytes().fold(0, |seed, byte| Self(seed ^ u64::from(byte)).bits()))
    }

    pub(crate) fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let stir = |x: u64, (shift, factor): (u32, u64)| (x ^ (x >> shift)).wrapping_mul(factor);
        let rounds = [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1)];
        rounds.into_iter().fold(self.0, stir)
    }

    pub(crate) fn below(&mut self, bound: usize) -> usize {
        (self.bits() % bound as u64) as usize
    }

    pub(crate) fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == 0
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// One time in three.
    pub(crate) fn maybe<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.one_in(3).then(|| make(self))
    }

    /// From 1 to `most`, and often small, or on or beside the edge of a tile.
    pub(crate) fn size(&mut self, most: usize) -> usize {
        let any = 1 + self.below(most);
        let size = match self.below(4) {
            0 => 1 + self.below(any),
            1 if most >= 32 => any.next_multiple_of(16) - 1 + self.below(3),
            _ => any,
        };
        size.min(most)
    }

    /// A nearly normal number of mean 0 and variance 1: the sum of four uniform ones.
    pub fn number(&mut self) -> f32 {
        let bits = self.bits();
        let sum: u64 = (0..4).map(|part| (bits >> (16 * part)) & 0xffff).sum();
        (sum as f32 - 2.0 * 65_535.0) * (3_f32.sqrt() / 65_536.0)
    }

    /// A tensor of [`number`](Self::number)s.
    pub fn normal(&mut self, dtype: DType, shape: &[usize]) -> Tensor {
        Tensor::from_fn(dtype, shape, |_| self.number())
    }
}
