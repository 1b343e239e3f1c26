//! Attention, forward and backward.

mod backward;
mod check;
mod describe;
mod forward;
mod tensors;

pub use backward::{AttentionBackward, AttentionGradients, GradientsMut};
pub use describe::Attention;
pub use forward::{AttentionResult, OutputsMut};
