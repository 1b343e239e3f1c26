//! The operations: each describes a call, checks it and hands it to a back end.

pub(crate) mod attention;
pub(crate) mod merge;
mod operand;
