//! From text to tokens, and back.

mod chat;
mod date;
mod jinja;
mod stream;
mod tokenizer;

pub use chat::{ChatTemplate, Message};
pub use stream::TextStream;
pub use tokenizer::Tokenizer;
