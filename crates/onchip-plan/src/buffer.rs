//! A request for memory.

use std::ops::Range;

use crate::Type;

/// A named piece of memory to place. It lives for the whole kernel unless told otherwise.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Buffer {
    pub(crate) name: String,
    pub(crate) ty: Type,
    pub(crate) alignment: u64,
    pub(crate) stages: u64,
    pub(crate) live: Range<u64>,
}

impl Buffer {
    /// A shared-memory buffer that holds a [`Type`], a [`Tensor`](crate::Tensor) or one [`Element`](crate::Element).
    pub fn new(name: impl Into<String>, ty: impl Into<Type>) -> Self {
        Self { name: name.into(), ty: ty.into(), alignment: 1, stages: 1, live: 0..u64::MAX }
    }

    /// Untyped bytes of shared memory.
    pub fn bytes(name: impl Into<String>, count: u64) -> Self {
        Self::new(name, Type::bytes(count))
    }

    /// `count` mbarriers of 8 bytes each.
    pub fn barriers(name: impl Into<String>, count: u64) -> Self {
        Self::new(name, Type::barriers(count))
    }

    /// Aligns every stage to a multiple of this, as well as to what the type needs.
    #[must_use]
    pub fn align(mut self, alignment: u64) -> Self {
        self.alignment = alignment;
        self
    }

    /// Makes this many copies for a pipeline, one after another and each aligned.
    #[must_use]
    pub fn stages(mut self, stages: u64) -> Self {
        self.stages = stages;
        self
    }

    /// Makes the buffer live over these steps, the end excluded.
    #[must_use]
    pub fn live(mut self, steps: Range<u64>) -> Self {
        self.live = steps;
        self
    }
}
