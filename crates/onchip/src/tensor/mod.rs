//! Element types and borrowed, strided tensors.

mod dtype;
mod kv;
mod layout;
mod view;

pub use dtype::{DType, Element};
pub use kv::{Kv, KvFormat, KvView, KvViewMut};
pub(crate) use layout::{Layout, MAX_RANK};
pub use view::{Location, View, ViewMut};
