//! Attention over one block of queries at a time.
//!
//! The query heads that share a KV head are interleaved into *rows*. A [`Block`] of rows is copied in
//! once and meets the keys a tile at a time, in *strips* of a few vectors' width. Scores are held with
//! one key to a row and one query to a lane, so the softmax needs no sum or maximum across lanes.

pub(crate) mod backward;
pub(crate) mod bias_gradient;
pub(crate) mod forward;
pub(crate) mod int8;
mod keys;
pub(crate) mod merge;
pub(crate) mod residuals;
mod rows;
mod score_gradients;
mod scores;
mod sequence;
mod softmax;
mod terms;
#[cfg(test)]
mod tests;
mod tiling;

pub use backward::{Gradients, InOrder, Turns};
pub use bias_gradient::BiasPatch;
pub use forward::Outputs;
pub use merge::Partial;
pub use residuals::needs_residuals;
pub use score_gradients::Upstream;
pub use sequence::{Block, Sequence};
pub use tiling::Tiling;
