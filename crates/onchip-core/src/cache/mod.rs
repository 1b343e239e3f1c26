//! Keys and values as a cache stores them: in pages, and in blocks of codes that share a scale.

pub(crate) mod append;
pub(crate) mod codec;
mod stored;

pub use append::NewTokens;
pub(crate) use stored::Places;
pub use stored::{Kv, KvMut, Pages};
