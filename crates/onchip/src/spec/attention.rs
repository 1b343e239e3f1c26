//! The part of an attention call that decides which code runs.

use super::Compute;
use crate::error::{Result, ensure};
use crate::tensor::{DType, KvFormat, Location};

/// The largest head that any device takes.
const MAX_HEAD_DIM: usize = 1024;
const MAX_DECODE_TOKENS: usize = 16;

/// A variant of attention: everything that changes the kernel, and no length or batch size.
///
/// A call works its spec out from its tensors. Build one by hand to compile a kernel ahead of time or
/// to ask which kernel a chip would get.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionSpec {
    /// Of the output; of the queries too, unless they are FP8.
    pub(crate) dtype: DType,
    pub(crate) fp8_queries: bool,
    pub(crate) head_dim: usize,
    pub(crate) value_dim: usize,
    pub(crate) causal: bool,
    pub(crate) window: bool,
    pub(crate) softcap: bool,
    pub(crate) bias: Option<DType>,
    pub(crate) mask: bool,
    pub(crate) alibi: bool,
    pub(crate) dropout: bool,
    pub(crate) packed: bool,
    /// The scale (or the cap) is zero, negative or extreme, so it cannot wait until after the row maximum.
    pub(crate) unusual_scale: bool,
    pub(crate) backward: bool,
    pub(crate) deterministic: bool,
    /// Present exactly when the call has a [`Serving`](super::serving::Serving).
    pub(crate) kv_format: Option<KvFormat>,
    pub(crate) block_scales: bool,
    /// There are lengths, pages, queries packed alone, or RoPE.
    pub(crate) cached: bool,
    pub(crate) rope: bool,
    /// The queries of one KV head of one sequence, rounded up to 8, 16, 32 or 64, if they are that few.
    pub(crate) decode_rows: Option<usize>,
    pub(crate) batch_invariant: bool,
    /// Only a CPU is ever given any but the default.
    pub(crate) compute: Compute,
}

macro_rules! switches {
    ($($(#[$doc:meta])* $name:ident),* $(,)?) => {$(
        $(#[$doc])*
        #[must_use]
        pub fn $name(self, $name: bool) -> Self {
            Self { $name, ..self }
        }
    )*};
}

impl AttentionSpec {
    /// Plain forward attention whose queries, keys and values all have `head_dim` elements a head.
    ///
    /// With [`DType::F8E4M3`] all three are FP8, and the output is bf16.
    pub fn new(dtype: DType, head_dim: usize) -> Self {
        let fp8_queries = dtype == DType::F8E4M3;
        Self {
            dtype: if fp8_queries { DType::BF16 } else { dtype },
            fp8_queries,
            kv_format: fp8_queries.then_some(KvFormat::Fp8),
            block_scales: false,
            cached: false,
            rope: false,
            decode_rows: None,
            batch_invariant: false,
            compute: Compute::Float,
            head_dim,
            value_dim: head_dim,
            causal: false,
            window: false,
            softcap: false,
            bias: None,
            mask: false,
            alibi: false,
            dropout: false,
            packed: false,
            unusual_scale: false,
            backward: false,
            deterministic: false,
        }
    }

    /// The size of a value head, where it differs from the keys'.
    #[must_use]
    pub fn value_dim(self, value_dim: usize) -> Self {
        Self { value_dim, ..self }
    }

    /// The type of the additive bias, if there is one.
    #[must_use]
    pub fn bias(self, bias: Option<DType>) -> Self {
        Self { bias, ..self }
    }

    /// Keys and values come from a cache in this format, with its block scales if it can have any.
    #[must_use]
    pub fn cache(self, format: KvFormat) -> Self {
        Self {
            kv_format: Some(format),
            block_scales: format.scales_per_head(1) > 0,
            cached: true,
            ..self
        }
    }

    /// Whether the queries over a [`cache`](Self::cache) are turned by RoPE.
    #[must_use]
    pub fn rope(self, rope: bool) -> Self {
        Self { rope, ..self }
    }

    /// How the products are computed.
    #[must_use]
    pub fn compute(self, compute: Compute) -> Self {
        Self { compute, ..self }
    }

    /// Each sequence has only `tokens` queries, and `group` query heads share a KV head.
    #[must_use]
    pub fn decode(self, tokens: usize, group: usize) -> Self {
        let rows = tokens.saturating_mul(group);
        Self {
            decode_rows: (tokens <= MAX_DECODE_TOKENS)
                .then(|| rows.clamp(8, 64).next_power_of_two()),
            ..self
        }
    }

    switches! {
        /// Whether a token's bits must not depend on its batch.
        batch_invariant,
        /// Whether a causal mask applies.
        causal,
        /// Whether a window applies.
        window,
        /// Whether scores are capped.
        softcap,
        /// Whether there is a boolean mask.
        mask,
        /// Whether there are ALiBi slopes.
        alibi,
        /// Whether weights are dropped.
        dropout,
        /// Whether sequences are packed end to end.
        packed,
        /// Whether this is the backward pass.
        backward,
        /// Whether the backward pass must give the same bits every time.
        deterministic,
    }

    /// Whether q, k and v are plain E4M3 tensors.
    #[cfg(feature = "cuda")]
    pub(crate) fn is_fp8_prefill(&self) -> bool {
        self.fp8_queries
            && self.kv_format == Some(KvFormat::Fp8)
            && !self.block_scales
            && !self.cached
    }

    /// As [`check`](Self::check), which also refuses what only a CPU can do.
    pub(crate) fn check_on(&self, device: Location) -> Result<()> {
        if device != Location::Host || self.compute == Compute::Float {
            return self.check();
        }
        ensure!(
            !self.backward,
            Unsupported,
            "compute int8 is for inference and has no backward pass; leave it out"
        );
        ensure!(
            !(self.batch_invariant && self.cached),
            Unsupported,
            "compute int8 rounds a key by its neighbours, which differ as a cache grows; leave it or batch_invariant out"
        );
        self.compute(Compute::Float).check()
    }

    pub(crate) fn check(&self) -> Result<()> {
        ensure!(
            self.compute == Compute::Float,
            Unsupported,
            "compute int8 has kernels only for a CPU; leave it out, or use the cpu device"
        );
        ensure!(
            self.dtype.is_float(),
            WrongType,
            "q is {}; convert it to f32, f16 or bf16",
            self.dtype
        );
        if self.kv_format.is_some() {
            let serving =
                "kv_lengths, page_table, RoPE, FP8 and quantised caches are for inference";
            ensure!(
                !self.backward,
                Unsupported,
                "{serving} and have no backward pass; use plain tensors"
            );
            ensure!(!self.dropout, Unsupported, "{serving} and take no dropout; leave it out");
        }
        if let Some(bias) = self.bias {
            ensure!(
                bias.is_float(),
                WrongType,
                "bias is {bias}; convert it to f32, f16 or bf16, or pass a boolean tensor as mask"
            );
        }
        for (name, size) in [("q and k have", self.head_dim), ("v has", self.value_dim)] {
            ensure!(
                (1..=MAX_HEAD_DIM).contains(&size),
                InvalidInput,
                "{name} a head size (the last axis) of {size}; it must be from 1 to {MAX_HEAD_DIM}"
            );
        }
        Ok(())
    }
}
