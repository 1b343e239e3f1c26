//! The `hopper` family: persistent, warp-specialised kernels on TMA and `wgmma`.

mod backward;
mod forward;
mod roles;
mod wgmma;

pub(super) use forward::PAGE_BOX_ROWS;
pub(super) use roles::{GROUP_ROWS, PACKED_AXIS, PANEL_BYTES, PANEL_COLUMNS, ring};
pub(super) use wgmma::wrappers as wgmma_wrappers;

use super::pass::{Pass, Request};
use crate::error::{Result, ensure};
use crate::spec::AttentionSpec;
use crate::tensor::{DType, KvFormat};

const MAX_HEAD: usize = 256;

/// Whether `spec` is over a cache that this family can read.
pub(super) fn reads_cache(spec: &AttentionSpec) -> bool {
    spec.cached
        && spec.kv_format == KvFormat::of(spec.dtype)
        && !(spec.fp8_queries || spec.batch_invariant || spec.packed)
}

pub(super) fn passes(request: &Request<'_>) -> Result<Vec<Pass>> {
    let spec = request.spec;
    ensure!(
        spec.dtype != DType::F32,
        Unsupported,
        "the hopper family takes f16 and bf16; f32 needs the mma family"
    );
    ensure!(
        spec.head_dim.max(spec.value_dim) <= MAX_HEAD,
        Unsupported,
        "the hopper family takes head sizes up to {MAX_HEAD}; larger ones need the mma family"
    );
    ensure!(
        spec.kv_format.is_none() || spec.is_fp8_prefill() || reads_cache(spec),
        Unsupported,
        "the hopper family reads only caches in q's type, and not batch-invariantly; this needs the mma family"
    );
    if spec.backward { backward::passes(request) } else { forward::passes(request) }
}
