//! KV caches on disk. `docs/kv-files.md` defines the format.

mod codec;
mod draft;
mod index;
mod paged;
mod read;
mod rows;
mod write;

pub use codec::Codec;
pub(super) use index::{Index, Record};
pub use read::SavedKv;
pub(super) use rows::{Packer, Rows, TokenShape, checksum};
pub(super) use write::write;
pub use write::{SaveOptions, SaveReport};
