//! What a call over a KV cache has beyond plain attention.

use onchip::{DType, Rope};

use crate::tensor::Tensor;

/// The parts of a [`Problem`](crate::Problem) that only serving has. Each means what its method of
/// [`Attention`](onchip::Attention) does. The problem's `k` and `v` are then codes, or floats of any type.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Serving {
    /// The scales of the blocks of `k`, and of `v`.
    pub block_scales: Option<[Tensor; 2]>,
    /// The size of a head of `v`, where that is not its last axis.
    pub value_dim: Option<usize>,
    /// Row-major, with one row for each sequence.
    pub page_table: Option<Vec<i32>>,
    /// How many keys each sequence has.
    pub kv_lengths: Option<Vec<i32>>,
    /// Packs the queries alone.
    pub cu_seqlens_q: Option<Vec<i32>>,
    /// `q_scale`, `k_scale` and `v_scale`.
    pub factors: [Option<Tensor>; 3],
    /// Turns the queries.
    pub rope: Option<Rope>,
    /// The type of the output when `q` is FP8.
    pub out_dtype: Option<DType>,
}

impl Serving {
    /// The most keys that a sequence can have in `cache`.
    pub(crate) fn capacity(&self, cache: &Tensor) -> usize {
        cache.axes()[1] * self.table_width().unwrap_or(1)
    }

    /// Which slot of `cache` holds a position of a sequence, counting through its first two axes.
    pub(crate) fn slot(&self, cache: &Tensor, sequence: usize, position: usize) -> Option<usize> {
        let [pages, page_size, ..] = cache.axes();
        if position >= self.capacity(cache) {
            return None;
        }
        let page = match self.page_table.as_ref().zip(self.table_width()) {
            Some((table, width)) => {
                usize::try_from(table[sequence * width + position / page_size]).ok()?
            }
            None => sequence,
        };
        (page < pages).then_some(page * page_size + position % page_size)
    }

    /// What multiplies q (0), k (1) or v (2).
    pub(crate) fn factor(&self, side: usize, sequence: usize, kv_head: usize) -> f64 {
        self.factors[side].as_ref().map_or(1.0, |x| x.at([0, 0, sequence, kv_head]).into())
    }

    fn table_width(&self) -> Option<usize> {
        Some(self.page_table.as_ref()?.len() / self.kv_lengths.as_ref()?.len().max(1))
    }
}
