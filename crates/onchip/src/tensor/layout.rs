//! Shapes and strides, and the arithmetic that keeps them inside their memory.

use std::ops::Range;

use super::DType;
use crate::error::{Result, ensure, error};

pub(crate) const MAX_RANK: usize = 6;
/// Bounds every count and offset, so that later arithmetic on them cannot overflow.
const MAX_ELEMENTS: usize = (isize::MAX >> 4) as usize;

/// A shape with its strides, in elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [isize; MAX_RANK],
}

impl Layout {
    /// Row-major, with no gaps.
    pub fn dense(shape: &[usize]) -> Result<Self> {
        let mut layout = Self::strided(shape, &[0; MAX_RANK][..shape.len().min(MAX_RANK)])?;
        let mut step = 1;
        for (stride, &size) in layout.strides.iter_mut().zip(shape).rev() {
            *stride = step;
            step *= size.max(1) as isize;
        }
        Ok(layout)
    }

    /// Row-major over exactly `bytes` bytes.
    pub fn dense_over(shape: &[usize], dtype: DType, bytes: usize) -> Result<Self> {
        let layout = Self::dense(shape)?;
        let needed = layout.count() * dtype.size();
        ensure!(
            bytes == needed,
            InvalidInput,
            "shape {shape:?} of {dtype} takes {needed} bytes, but the data has {bytes}"
        );
        Ok(layout)
    }

    pub fn strided(shape: &[usize], strides: &[isize]) -> Result<Self> {
        let rank = shape.len();
        ensure!(
            rank <= MAX_RANK,
            InvalidInput,
            "shape {shape:?} has {rank} axes; the most is {MAX_RANK}"
        );
        ensure!(
            strides.len() == rank,
            InvalidInput,
            "shape {shape:?} needs {rank} strides, not {strides:?}"
        );
        let mut layout = Self { rank, shape: [1; MAX_RANK], strides: [0; MAX_RANK] };
        let (mut count, mut extent) = (1_usize, 0_usize);
        for (axis, (&size, &stride)) in shape.iter().zip(strides).enumerate() {
            count = count.saturating_mul(size.max(1));
            extent =
                extent.saturating_add(size.saturating_sub(1).saturating_mul(stride.unsigned_abs()));
            layout.shape[axis] = size;
            layout.strides[axis] = stride;
        }
        ensure!(
            count.max(extent) <= MAX_ELEMENTS,
            InvalidInput,
            "a tensor of shape {shape:?} is too large to address; the most is {MAX_ELEMENTS} elements"
        );
        Ok(layout)
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    pub fn strides(&self) -> &[isize] {
        &self.strides[..self.rank]
    }

    pub fn count(&self) -> usize {
        self.shape().iter().product()
    }

    /// The offsets from the first element that this layout touches.
    pub fn span(&self) -> Range<isize> {
        if self.count() == 0 {
            return 0..0;
        }
        self.long_axes().fold(0..1, |span, (size, stride)| {
            let reach = (size as isize - 1) * stride;
            span.start + reach.min(0)..span.end + reach.max(0)
        })
    }

    pub fn is_dense(&self) -> bool {
        let next_step = |step, (size, stride)| (stride == step).then(|| step * size as isize);
        self.count() == 0 || self.long_axes().rev().try_fold(1, next_step).is_some()
    }

    /// True when each axis steps over all that the finer axes cover, so no element is reached twice.
    pub fn is_disjoint(&self) -> bool {
        let mut axes = [(0, 1); MAX_RANK];
        for (slot, (size, stride)) in axes.iter_mut().zip(self.long_axes()) {
            *slot = (stride.unsigned_abs(), size);
        }
        axes.sort_unstable();
        let mut covered = 0;
        for (stride, size) in axes {
            if size > 1 && stride <= covered {
                return self.count() == 0;
            }
            covered += stride * (size - 1);
        }
        true
    }

    pub fn permute(&self, axes: &[usize]) -> Result<Self> {
        let rank = self.rank;
        ensure!(
            axes.len() == rank && (0..rank).all(|axis| axes.contains(&axis)),
            InvalidInput,
            "{axes:?} is not an order of the {rank} axes of shape {:?}",
            self.shape()
        );
        let mut layout = *self;
        for (to, &from) in axes.iter().enumerate() {
            layout.shape[to] = self.shape[from];
            layout.strides[to] = self.strides[from];
        }
        Ok(layout)
    }

    /// The part `range` of `axis`, and the offset of its first element.
    pub fn narrow(&self, axis: usize, range: Range<usize>) -> Result<(Self, isize)> {
        let shape = self.shape();
        let size = shape
            .get(axis)
            .ok_or_else(|| error!(InvalidInput, "shape {shape:?} has no axis {axis}"))?;
        ensure!(
            range.start <= range.end && range.end <= *size,
            InvalidInput,
            "{range:?} is outside axis {axis} of shape {shape:?}"
        );
        let mut layout = *self;
        layout.shape[axis] = range.len();
        Ok((layout, if range.is_empty() { 0 } else { range.start as isize * self.strides[axis] }))
    }

    /// The same elements, in row-major order, under another shape.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let mut layout = Self::dense(shape)?;
        ensure!(
            layout.count() == self.count(),
            InvalidInput,
            "cannot reshape {:?} to {shape:?}; give a shape of {} elements",
            self.shape(),
            self.count()
        );
        if self.count() == 0 {
            return Ok(layout);
        }
        // New axes are cut, finest first, from a run of evenly spaced elements, which grows as needed.
        let (mut old, mut run, mut step) = (self.long_axes().rev(), 1_usize, 1);
        for (stride, &size) in layout.strides.iter_mut().zip(shape).rev() {
            while !run.is_multiple_of(size) {
                let next = old.next().filter(|next| run == 1 || next.1 == step * run as isize);
                let (old_size, old_stride) = next.ok_or_else(|| {
                    error!(
                        InvalidInput,
                        "shape {:?} with strides {:?} cannot be read as {shape:?}; copy it to row-major memory first",
                        self.shape(),
                        self.strides()
                    )
                })?;
                (run, step) = (run * old_size, if run == 1 { old_stride } else { step });
            }
            *stride = step;
            (run, step) = (run / size, step * size as isize);
        }
        Ok(layout)
    }

    /// The axes whose stride matters.
    fn long_axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> {
        self.shape()
            .iter()
            .copied()
            .zip(self.strides().iter().copied())
            .filter(|&(size, _)| size > 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_follow_negative_and_zero_strides() {
        assert_eq!(Layout::strided(&[3, 4], &[-4, 1]).unwrap().span(), -8..4);
        assert_eq!(Layout::strided(&[3, 4], &[0, 0]).unwrap().span(), 0..1);
        assert_eq!(Layout::dense(&[3, 0, 2]).unwrap().span(), 0..0);
    }

    #[test]
    fn reshaping_keeps_each_element_in_its_place() {
        let strides = |shape: &[usize], strides: &[isize], new: &[usize]| {
            let layout = Layout::strided(shape, strides).unwrap().reshape(new);
            layout.ok().map(|layout| layout.strides().to_vec())
        };
        assert_eq!(strides(&[5, 6], &[10, 1], &[5, 3, 2]), Some(vec![10, 2, 1]));
        assert_eq!(strides(&[2, 3], &[-6, -2], &[3, 2]), Some(vec![-4, -2]));
        assert_eq!(strides(&[4, 1, 3], &[0, 7, 0], &[12]), Some(vec![0]));
        assert_eq!(strides(&[5, 6], &[10, 1], &[30]), None);
        assert_eq!(strides(&[2, 3], &[1, 2], &[3, 2]), None);
        assert_eq!(strides(&[2, 3], &[3, 1], &[7]), None);
    }

    #[test]
    fn overlap_is_found() {
        let disjoint = |shape: &[usize], strides: &[isize]| {
            Layout::strided(shape, strides).unwrap().is_disjoint()
        };
        assert!(
            disjoint(&[3, 4], &[1, 3])
                && disjoint(&[3, 1, 4], &[-9, 0, 2])
                && disjoint(&[0, 4], &[0, 0])
        );
        assert!(
            !disjoint(&[3, 4], &[3, 1]) && !disjoint(&[2], &[0]) && !disjoint(&[2, 2], &[1, -1])
        );
    }

    #[test]
    fn sizes_that_would_overflow_are_refused() {
        assert!(Layout::dense(&[usize::MAX, 2]).is_err());
        assert!(Layout::dense(&[0, 1 << 40, 1 << 40]).is_err());
        assert!(Layout::strided(&[3], &[isize::MIN]).is_err());
        assert!(Layout::dense(&[1; 7]).is_err());
    }
}
