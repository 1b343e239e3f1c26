//! Attention, forward and backward, and the upkeep of a KV cache.

mod append;
mod backward;
mod forward;
mod join;
pub(super) mod kernels;
mod problem;
pub(super) mod support;

use std::sync::Arc;

pub(super) use self::append::append;
pub(super) use self::backward::backward;
pub(super) use self::forward::forward;
pub(super) use self::join::merge;
use self::kernels::{Backward, Forward};
use self::support::Support;
use super::kernels::Kernels;
use super::runtime::Pipeline;
use crate::error::Result;
use crate::spec::AttentionSpec;

/// Builds the pipelines that calls of this spec use, and returns the main one.
pub(super) fn warm(kernels: &Kernels, spec: &AttentionSpec) -> Result<Arc<Pipeline>> {
    let beside = [
        (Support::Join, !spec.backward),
        (Support::Queries, spec.kv_format.is_some()),
        (Support::Append, spec.cached),
        (Support::Salts, spec.dropout),
        (Support::Statistics, spec.backward),
        (Support::BiasGradient, spec.backward && spec.bias.is_some()),
    ];
    for (support, _) in beside.iter().filter(|(_, needed)| *needed) {
        kernels.get(support)?;
    }
    if spec.backward {
        return kernels.get(&Backward::new(spec, &kernels.tier));
    }
    // A spec does not tell apart the fewest rows.
    if spec.decode_rows == Some(8) {
        kernels.get(&Forward::new(spec, &kernels.tier, 1, false))?;
    }
    kernels.get(&Forward::new(spec, &kernels.tier, spec.decode_rows.unwrap_or(usize::MAX), false))
}
