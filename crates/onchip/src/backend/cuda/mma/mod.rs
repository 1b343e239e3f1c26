//! The `mma` family: `mma.sync` and `cp.async`, for every card from sm_80 on.

mod backward;
mod forward;
mod matrices;

pub(super) use backward::bias_gradient;
pub(super) use matrices::{LINE_BYTES, MAX_REGISTERS, WARP_THREADS, matrix, width};

use super::pass::{Pass, Request};
use crate::error::Result;

pub(super) fn passes(request: &Request<'_>) -> Result<Vec<Pass>> {
    if request.spec.backward {
        backward::passes(request)
    } else {
        Ok(vec![forward::pass(request)?])
    }
}
