//! Tiles.

use super::{Element, Swizzle};

/// A tile of elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Tensor {
    element: Element,
    shape: Vec<u64>,
    padding: u64,
    swizzle: Swizzle,
}

impl Tensor {
    /// A row-major tensor.
    pub fn new(element: Element, shape: impl Into<Vec<u64>>) -> Self {
        Self { element, shape: shape.into(), padding: 0, swizzle: Swizzle::None }
    }

    /// Leaves this many unused elements after each row. A tensor is padded or swizzled, not both.
    #[must_use]
    pub fn pad(mut self, elements: u64) -> Self {
        self.padding = elements;
        self
    }

    /// Swizzles the tensor and aligns it to the swizzle's period.
    ///
    /// Rows wider than the span are cut into panels one span wide, stored one after another, as TMA boxes are.
    #[must_use]
    pub fn swizzle(mut self, swizzle: Swizzle) -> Self {
        self.swizzle = swizzle;
        self
    }

    pub(super) fn size_and_alignment(&self) -> (u64, u64) {
        let (columns, outer) =
            self.shape.split_last().map_or((1, &[][..]), |(last, rest)| (*last, rest));
        let rows = outer.iter().fold(1, |product: u64, side| product.saturating_mul(*side));
        let row_bits = columns.saturating_add(self.padding).saturating_mul(self.element.bits());
        let (span, period) = (self.swizzle.span(), self.swizzle.period());
        if span == 0 {
            return (rows.saturating_mul(row_bits).div_ceil(8), self.element.alignment());
        }
        (
            rows.div_ceil(8).saturating_mul(period).saturating_mul(row_bits.div_ceil(span * 8)),
            period,
        )
    }
}
