//! Tiles: elements, their arrangement, and padding or a swizzle.

use std::fmt;

use super::{Element, Layout, Swizzle};
use crate::limits::MAX_BYTES;
use crate::{Error, Result};

/// A tile of elements in shared memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Tensor {
    pub(crate) element: Element,
    compute: Option<Element>,
    pub(super) shape: Vec<u64>,
    /// `None` for rows, one after another.
    layout: Option<Layout>,
    pub(super) padding: u64,
    pub(crate) swizzle: Swizzle,
}

impl Tensor {
    /// A row-major tensor. Its last extent is the row.
    pub fn new(element: Element, shape: impl Into<Vec<u64>>) -> Self {
        Self {
            element,
            compute: None,
            shape: shape.into(),
            layout: None,
            padding: 0,
            swizzle: Swizzle::None,
        }
    }

    /// A tensor with any layout. A swizzle applies to the byte offsets that the layout gives.
    pub fn with_layout(element: Element, layout: Layout) -> Self {
        let shape = layout.shape();
        Self { layout: Some(layout), ..Self::new(element, shape) }
    }

    /// Leaves this many unused elements after each row. A tensor is padded or swizzled, not both.
    #[must_use]
    pub fn pad(mut self, elements: u64) -> Self {
        self.padding = elements;
        self
    }

    /// Swizzles the tensor and aligns it to the swizzle's period.
    ///
    /// Under a hardware swizzle, a row-major tensor is cut into panels one span wide, stored one after another
    /// as TMA boxes are. Each panel's rows are rounded up to a multiple of 8.
    #[must_use]
    pub fn swizzle(mut self, swizzle: Swizzle) -> Self {
        self.swizzle = swizzle;
        self
    }

    /// Records the type that the elements are converted to for arithmetic. The stored type decides the size.
    #[must_use]
    pub fn computed_as(mut self, element: Element) -> Self {
        self.compute = Some(element);
        self
    }

    pub(super) fn rows_and_columns(&self) -> (u64, u64) {
        let (columns, outer) =
            self.shape.split_last().map_or((1, &[][..]), |(last, rest)| (*last, rest));
        (outer.iter().fold(1, |rows, extent| rows.saturating_mul(*extent)), columns)
    }

    /// The bits from one row to the next, were there no panels.
    fn pitch(&self) -> u64 {
        self.rows_and_columns().1.saturating_add(self.padding).saturating_mul(self.element.bits())
    }

    /// The bytes from one panel to the next, if it is stored in panels.
    pub(crate) fn panel_bytes(&self) -> Option<u64> {
        let panel = self.rows_and_columns().0.div_ceil(8).saturating_mul(self.swizzle.period());
        (self.layout.is_none() && self.swizzle.is_hardware()).then_some(panel)
    }

    /// The bytes from one row to the next, if it has rows and they start on whole bytes.
    pub(crate) fn row_bytes(&self) -> Option<u64> {
        let bits =
            if self.panel_bytes().is_some() { self.swizzle.span() * 8 } else { self.pitch() };
        (self.layout.is_none() && self.shape.len() > 1 && bits.is_multiple_of(8))
            .then_some(bits / 8)
    }

    /// The size in bytes. It is an error if the tensor is too large or its options exclude each other.
    pub fn size(&self) -> Result<u64> {
        self.swizzle.check()?;
        if self.padding > 0 && (self.swizzle != Swizzle::None || self.layout.is_some()) {
            return Err(Error::invalid(
                "padding goes with neither a swizzle nor a layout: choose one",
            ));
        }
        if self.swizzle != Swizzle::None && !self.element.bits().is_power_of_two() {
            return Err(Error::invalid(format!(
                "a swizzle would cut {} elements in two: store them as u8",
                self.element
            )));
        }
        let span = self.swizzle.span().max(1);
        let size = if let Some(panel) = self.panel_bytes() {
            panel.saturating_mul(self.pitch().div_ceil(span * 8))
        } else {
            let bits = match &self.layout {
                Some(layout) => layout.footprint().saturating_mul(self.element.bits()),
                None => self.rows_and_columns().0.saturating_mul(self.pitch()),
            };
            bits.div_ceil(8).next_multiple_of(span)
        };
        super::within_limit(size)
    }

    /// The least alignment in bytes: the element's, or the swizzle's period.
    pub fn alignment(&self) -> u64 {
        self.element.alignment().max(self.swizzle.period()).min(MAX_BYTES)
    }

    /// The offset in bits of the element at these coordinates, swizzle and all.
    pub fn bit_offset(&self, coordinates: &[u64]) -> Result<u64> {
        self.size()?;
        if coordinates.len() != self.shape.len()
            || coordinates.iter().zip(&self.shape).any(|(at, extent)| at >= extent)
        {
            return Err(Error::invalid(format!(
                "{coordinates:?} is outside a tensor of shape {:?}",
                self.shape
            )));
        }
        let bits = if let Some(index) =
            self.layout.as_ref().and_then(|layout| layout.index(coordinates))
        {
            index * self.element.bits()
        } else {
            let flat = coordinates
                .iter()
                .zip(&self.shape)
                .fold(0, |flat, (at, extent)| flat * extent + at);
            let columns = self.rows_and_columns().1;
            let (row, within) = (flat / columns, flat % columns * self.element.bits());
            let span = self.swizzle.span() * 8;
            match self.panel_bytes() {
                Some(panel) => within / span * panel * 8 + row * span + within % span,
                None => row * self.pitch() + within,
            }
        };
        Ok(self.swizzle.apply(bits / 8) * 8 + bits % 8)
    }
}

impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.layout {
            Some(layout) => write!(f, "{} {layout}", self.element)?,
            None if self.shape.is_empty() => write!(f, "{}", self.element)?,
            None => write!(f, "{}{:?}", self.element, self.shape)?,
        }
        if let Some(compute) = self.compute {
            write!(f, " as {compute}")?;
        }
        if self.padding > 0 {
            write!(f, ", rows padded by {}", self.padding)?;
        }
        if self.swizzle != Swizzle::None {
            write!(f, ", {}", self.swizzle)?;
        }
        Ok(())
    }
}
