//! Element types and borrowed, strided tensors.

mod dtype;
mod layout;
mod view;

pub use dtype::{DType, Element};
pub(crate) use layout::Layout;
pub use view::{Location, View, ViewMut};
