//! The commands that run a language model.

pub mod generate;
pub mod model;
pub mod perplexity;
mod progress;
mod prompt;
mod text;
