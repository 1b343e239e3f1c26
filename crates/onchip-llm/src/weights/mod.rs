//! Where weights come from: safetensors files, or a random generator.

mod checkpoint;
mod random;
mod tensor;

pub use checkpoint::Checkpoint;
pub use random::RandomWeights;
pub use tensor::{Tensor, convert, size_of_element};

use crate::error::Result;

/// Tensors by their Hugging Face names.
pub trait Source {
    fn contains(&self, name: &str) -> bool;
    /// The tensor, which must have this shape of one or two axes.
    fn take(&mut self, name: &str, shape: &[usize]) -> Result<Tensor>;
    /// Whether each tensor has bytes of its own, which a CPU can go on using where they are.
    fn is_lasting(&self) -> bool;
}
