//! The operations: each describes a call, checks it and hands it to a back end.

mod addressing;
pub(crate) mod append;
pub(crate) mod attention;
pub(crate) mod layer;
pub(crate) mod merge;
mod offsets;
mod operand;
mod stored;
