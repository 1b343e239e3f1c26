//! What a buffer holds.

mod element;
mod swizzle;
mod tensor;

pub use element::Element;
pub use swizzle::Swizzle;
pub use tensor::Tensor;

/// What a buffer holds, which decides its size and least alignment.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    pub(crate) size: u64,
    pub(crate) alignment: u64,
}

impl Type {
    /// Untyped bytes.
    pub fn bytes(count: u64) -> Self {
        Self { size: count, alignment: 1 }
    }

    /// `count` mbarriers of 8 bytes each.
    pub fn barriers(count: u64) -> Self {
        Tensor::new(Element::U64, [count]).into()
    }
}

impl From<Element> for Type {
    fn from(element: Element) -> Self {
        Tensor::new(element, [1]).into()
    }
}

impl From<Tensor> for Type {
    fn from(tensor: Tensor) -> Self {
        let (size, alignment) = tensor.size_and_alignment();
        Self { size, alignment }
    }
}
