//! Tensors on the host.

use onchip::{Buffer, DType, Result};

use crate::number::{decode, round};

/// A row-major tensor of floats, codes or booleans (0 and 1). Its values are ones that its type holds exactly.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
    pub(crate) values: Vec<f32>,
}

impl Tensor {
    /// Rounds `value(position)` to `dtype` for each row-major position.
    pub fn from_fn(dtype: DType, shape: &[usize], mut value: impl FnMut(usize) -> f32) -> Self {
        let values = (0..shape.iter().product()).map(|at| round(value(at), dtype)).collect();
        Self { dtype, shape: shape.to_vec(), values }
    }

    /// Copies a buffer of floats, codes or booleans.
    ///
    /// # Panics
    /// If it holds i32 or i64.
    pub fn read(buffer: &Buffer) -> Result<Self> {
        let (dtype, bytes) = (buffer.dtype(), buffer.to_bytes()?);
        let values = bytes.chunks(dtype.bits() / 8).map(|bytes| decode(bytes, dtype)).collect();
        Ok(Self { dtype, shape: buffer.shape().to_vec(), values })
    }

    /// The values, in row-major order.
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// Replaces each value with `value(index, old value)`; the index has four axes, as in [`Self::axes`].
    pub(crate) fn edit(&mut self, mut value: impl FnMut([usize; 4], f32) -> f32) {
        for (index, slot) in indices(&self.shape).zip(&mut self.values) {
            *slot = round(value(index, *slot), self.dtype);
        }
    }

    pub(crate) fn fill(&mut self, value: f32) {
        self.values.fill(round(value, self.dtype));
    }

    /// The shape, with axes of size 1 put first to make four.
    pub(crate) fn axes(&self) -> [usize; 4] {
        four_axes(&self.shape)
    }

    /// The row-major position of an index, when axes of size 1 broadcast.
    pub(crate) fn position(&self, index: [usize; 4]) -> usize {
        let step = |at, (size, index)| at * size + if size == 1 { 0 } else { index };
        self.axes().into_iter().zip(index).fold(0, step)
    }

    pub(crate) fn at(&self, index: [usize; 4]) -> f32 {
        self.values[self.position(index)]
    }

    /// One run of the last axis, counting through all the others.
    pub(crate) fn line(&self, index: usize) -> &[f32] {
        let width = self.axes()[3];
        &self.values[index * width..][..width]
    }

    /// What an index of `[batch, head, query, _]` selects: one value for each key, or one for all.
    pub(crate) fn row(&self, [batch, head, query]: [usize; 3]) -> &[f32] {
        &self.values[self.position([batch, head, query, 0])..][..self.axes()[3]]
    }
}

/// A shape with axes of size 1 put first.
pub(crate) fn four_axes(shape: &[usize]) -> [usize; 4] {
    let mut axes = [1; 4];
    axes[4 - shape.len()..].copy_from_slice(shape);
    axes
}

/// Every index of a shape, in row-major order, with four axes.
pub(crate) fn indices(shape: &[usize]) -> impl Iterator<Item = [usize; 4]> + use<> {
    let [a, b, c, d] = four_axes(shape);
    (0..a * b * c).flat_map(move |row| {
        let [i, j, k] = [row / c / b, row / c % b, row % c];
        (0..d).map(move |at| [i, j, k, at])
    })
}
