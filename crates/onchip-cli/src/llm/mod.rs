//! The commands that run a language model.

mod allowance;
pub mod generate;
pub mod model;
pub mod perplexity;
mod progress;
mod prompt;
mod storage;
mod text;
