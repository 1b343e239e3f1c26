//! The flags that name a variant of attention with no tensors in hand.

use std::num::NonZeroUsize;

use onchip::{AttentionSpec, DType, DeviceOptions, KvFormat};

use super::size;

/// For clap: `#[command(flatten)]`.
#[derive(clap::Args, Clone, Debug)]
pub struct VariantArgs {
    /// The size of a value head, if not that of a key head
    #[arg(long, value_name = "DV")]
    value_dim: Option<usize>,
    /// The backward pass
    #[arg(long)]
    backward: bool,
    /// The backward pass that always gives the same bits
    #[arg(long, requires = "backward")]
    deterministic: bool,
    /// With a causal mask
    #[arg(long)]
    causal: bool,
    /// With a window
    #[arg(long)]
    window: bool,
    /// With capped scores
    #[arg(long)]
    softcap: bool,
    /// With an additive bias of this type
    #[arg(long, value_name = "DTYPE")]
    bias: Option<DType>,
    /// With a boolean mask
    #[arg(long)]
    mask: bool,
    /// With ALiBi slopes
    #[arg(long)]
    alibi: bool,
    /// With dropout
    #[arg(long)]
    dropout: bool,
    /// With sequences packed end to end
    #[arg(long)]
    packed: bool,
    /// Over a cache of this format
    #[arg(long, value_name = "FORMAT")]
    kv_format: Option<KvFormat>,
    /// With RoPE on the queries
    #[arg(long, requires = "kv_format")]
    rope: bool,
    /// With the same bits in any batch
    #[arg(long)]
    batch_invariant: bool,
    /// For decoding, with this many queries a sequence
    #[arg(long, value_name = "N")]
    queries: Option<usize>,
    /// For decoding, the query heads that share a KV head
    #[arg(long, value_name = "N", requires = "queries")]
    group: Option<NonZeroUsize>,
    /// Use only this kernel family: hopper or mma
    #[arg(long, value_name = "NAME")]
    family: Option<String>,
    /// Plan as if a block could have only this much shared memory, such as 99KiB
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    shared_memory_limit: Option<usize>,
}

impl VariantArgs {
    pub fn spec(&self, dtype: DType, head_dim: usize) -> AttentionSpec {
        let spec = AttentionSpec::new(dtype, head_dim)
            .value_dim(self.value_dim.unwrap_or(head_dim))
            .backward(self.backward)
            .deterministic(self.deterministic)
            .causal(self.causal)
            .window(self.window)
            .softcap(self.softcap)
            .bias(self.bias)
            .mask(self.mask)
            .alibi(self.alibi)
            .dropout(self.dropout)
            .packed(self.packed)
            .rope(self.rope)
            .batch_invariant(self.batch_invariant);
        let spec = self.kv_format.map_or(spec, |format| spec.cache(format));
        let group = self.group.map_or(1, NonZeroUsize::get);
        self.queries.map_or(spec, |queries| spec.decode(queries, group))
    }

    pub fn options(&self) -> DeviceOptions {
        let options = self.family.iter().fold(DeviceOptions::new(), |all, name| all.family(name));
        self.shared_memory_limit.into_iter().fold(options, DeviceOptions::shared_memory_limit)
    }
}
