//! A paged KV cache that owns its memory, built on the public operations.

mod cache;
#[cfg(feature = "kv-files")]
mod files;
mod ledger;
mod options;
mod pages;
#[cfg(feature = "kv-files")]
mod spill;
mod tables;

pub use cache::KvCache;
#[cfg(feature = "kv-files")]
pub use files::{Codec, SaveOptions, SaveReport, SavedKv};
pub use ledger::SequenceId;
pub use options::KvCacheOptions;
#[cfg(feature = "kv-files")]
pub use spill::{SpillOptions, SpilledAttention, SpillingKvCache};
