//! A paged KV cache that owns its memory, built on the public operations.

mod cache;
mod ledger;
mod options;
mod pages;
mod tables;

pub use cache::KvCache;
pub use ledger::SequenceId;
pub use options::KvCacheOptions;
