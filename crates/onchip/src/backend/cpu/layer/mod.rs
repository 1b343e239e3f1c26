//! The rest of a transformer layer on the CPU.

mod blocking;
mod names;
pub(super) mod product;
pub(super) mod quantize;
pub(super) mod rows;
pub(super) mod weights;
