//! Random weights, for timing a model that is not in hand.

use std::sync::Arc;

use onchip::DType;

use super::tensor::Bytes;
use super::{Source, Tensor, convert, size_of_element};
use crate::config::Config;
use crate::error::{Result, error};

/// How many numbers are drawn. It is prime, so that their repeats do not line up with a matrix's rows.
const PERIOD: usize = 1_000_003;

/// Every matrix is cut from one pool at a random place, so billions of weights cost only their copying.
pub struct RandomWeights {
    pool: Bytes,
    dtype: DType,
    random: fastrand::Rng,
}

impl RandomWeights {
    pub fn new(config: &Config, dtype: DType) -> Result<Self> {
        let mut random = fastrand::Rng::with_seed(0);
        // This variance lets a product keep the size of its input.
        let bound = (3.0 / config.hidden as f32).sqrt();
        let numbers: Vec<_> = (0..PERIOD).map(|_| bound * (2.0 * random.f32() - 1.0)).collect();

        let rows = config.vocabulary.max(config.intermediate).max(config.heads * config.head_dim);
        let bytes = ((rows * config.hidden).div_ceil(PERIOD) + 1) * PERIOD * size_of_element(dtype);
        let mut pool = Vec::new();
        pool.try_reserve_exact(bytes).map_err(|_| {
            error!(
                OutOfMemory,
                "no host memory for {bytes} bytes of random weights; use a smaller config"
            )
        })?;
        let period = PERIOD * size_of_element(dtype);
        pool.resize(period, 0);
        convert(bytemuck::cast_slice(&numbers), DType::F32, &mut pool, dtype);
        while pool.len() < bytes {
            pool.extend_from_within(..period);
        }
        Ok(Self { pool: Arc::new(pool), dtype, random })
    }
}

impl Source for RandomWeights {
    fn contains(&self, _name: &str) -> bool {
        false
    }

    fn take(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let (dtype, columns) = (self.dtype, shape[shape.len() - 1]);
        if name.ends_with("norm.weight") {
            let ones = 1_f32.to_le_bytes().repeat(columns);
            let range = 0..ones.len();
            return Ok(Tensor { storage: Arc::new(ones), range, dtype: DType::F32, columns });
        }
        let size = size_of_element(dtype);
        let start = self.random.usize(..PERIOD) * size;
        let range = start..start + shape.iter().product::<usize>() * size;
        Ok(Tensor { storage: self.pool.clone(), range, dtype, columns })
    }

    /// Tensors that overlap would stay in a CPU's caches, and so seem faster than real ones.
    fn is_lasting(&self) -> bool {
        false
    }
}
