//! From a checked call to launches.

mod backward;
mod cache;
mod ceilings;
mod chunk;
mod forward;
mod merge;
mod operands;
mod problem;
mod product;
mod queue;
mod schedule;
mod splits;
pub(super) mod streaming;

pub(super) use backward::backward;
pub(super) use cache::append;
pub(super) use ceilings::{measure_ceilings, time};
pub(super) use forward::forward;
pub(super) use merge::merge;
pub(super) use product::ProductCall;
pub(super) use queue::{Queue, execute};
