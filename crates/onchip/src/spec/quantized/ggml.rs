//! Reads ggml's blocks: a little-endian f16 scale, then the codes of 32 weights.

use half::f16;

use super::matrix::counts;
use super::{QuantizedMatrix, WeightFormat};
use crate::error::{Result, ensure};

const BLOCK: usize = 32;

impl QuantizedMatrix {
    /// Imports `n` rows of `k` weights in ggml's Q8_0 blocks, exactly. `k` is a multiple of 32.
    pub fn from_q8_0(bytes: &[u8], n: usize, k: usize) -> Result<Self> {
        Self::from_blocks("Q8_0", WeightFormat::int8(), bytes, [n, k], |stored, codes| {
            codes.copy_from_slice(bytemuck::cast_slice(stored));
        })
    }

    /// Imports `n` rows of `k` weights in ggml's Q4_0 blocks, exactly. `k` is a multiple of 32.
    pub fn from_q4_0(bytes: &[u8], n: usize, k: usize) -> Result<Self> {
        Self::from_blocks("Q4_0", WeightFormat::int4(), bytes, [n, k], |stored, codes| {
            let (first, second) = codes.split_at_mut(BLOCK / 2);
            for ((byte, low), high) in stored.iter().zip(first).zip(second) {
                (*low, *high) = ((byte & 15) as i8 - 8, (byte >> 4) as i8 - 8);
            }
        })
    }

    fn from_blocks(
        name: &str,
        format: WeightFormat,
        bytes: &[u8],
        shape: [usize; 2],
        read_codes: impl Fn(&[u8], &mut [i8]),
    ) -> Result<Self> {
        let ([_, blocks], k) = (counts(format, shape)?, shape[1]);
        ensure!(
            k.is_multiple_of(BLOCK),
            InvalidInput,
            "a row of {name} is whole blocks of {BLOCK} weights, but k is {k}; check the order of n and k"
        );
        let block_bytes = 2 + BLOCK * format.bits() / 8;
        let needed = blocks.saturating_mul(block_bytes);
        ensure!(
            bytes.len() == needed,
            InvalidInput,
            "{name} weights of shape {shape:?} take {needed} bytes, but the data has {}",
            bytes.len()
        );
        let mut matrix = Self::zeros(format, shape)?;
        let groups = matrix.scales.iter_mut().zip(matrix.codes.chunks_exact_mut(BLOCK));
        for (block, (scale, codes)) in bytes.chunks_exact(block_bytes).zip(groups) {
            *scale = f16::from_le_bytes([block[0], block[1]]);
            read_codes(&block[2..], codes);
        }
        matrix.with_finite_scales()
    }
}
