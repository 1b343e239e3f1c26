//! Brings tensors of up to six axes down to the four that back ends see.

use std::ops::Deref;

use crate::error::{Result, ensure};
use crate::ops::operand::{MAX_SIZE, Named};
use crate::spec::Report;
use crate::spec::call::{Action, Operand};
use crate::tensor::{Location, MAX_RANK, View};

/// A shape that needs no allocation.
#[derive(Clone, Copy)]
pub(super) struct Sizes {
    sizes: [usize; MAX_RANK],
    rank: usize,
}

impl Sizes {
    /// `leading`, then `last`.
    pub fn new(leading: &[usize], last: &[usize]) -> Self {
        let mut sizes = [0; MAX_RANK];
        sizes.iter_mut().zip(leading.iter().chain(last)).for_each(|(size, &given)| *size = given);
        Self { sizes, rank: leading.len() + last.len() }
    }

    /// The shape that both broadcast to, as in NumPy, if there is one.
    pub fn broadcast(a: &[usize], b: &[usize]) -> Option<Self> {
        let (long, short) = if a.len() < b.len() { (b, a) } else { (a, b) };
        let mut shape = Self::new(long, &[]);
        for (size, &other) in shape.sizes[..long.len()].iter_mut().rev().zip(short.iter().rev()) {
            match *size {
                1 => *size = other,
                size if other == 1 || other == size => {}
                _ => return None,
            }
        }
        Some(shape)
    }
}

impl Deref for Sizes {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.sizes[..self.rank]
    }
}

/// The leading axes of a tensor of floats, and the length of its rows.
pub(super) fn rows<'v>(tensor: Named<'v, '_>) -> Result<(&'v [usize], usize)> {
    let Named(name, view) = tensor.float()?;
    let shape = view.shape();
    ensure!(!shape.is_empty(), InvalidInput, "{name} has no axes; give it at least one");
    let (leading, length) = (&shape[..shape.len() - 1], shape[shape.len() - 1]);
    ensure!(
        length <= MAX_SIZE,
        InvalidInput,
        "{name} has shape {shape:?}, but the longest row is {MAX_SIZE}; split the call"
    );
    Ok((leading, length))
}

/// One float for each of `length` columns.
pub(super) fn vector(
    tensor: Named<'_, '_>,
    length: usize,
    why: &str,
    at: Location,
) -> Result<Operand> {
    tensor.float()?.shaped(&[length], why)?.at(at)
}

/// Tensors whose axes have been joined wherever the strides of all of them allow. The first is the output.
pub(super) struct Joined<const N: usize> {
    operands: [Operand; N],
    /// Axes that did not fit into four, as sizes and strides. Each index along them is a call of its own.
    outer: [(usize, [isize; N]); MAX_RANK - 4],
}

impl<const N: usize> Joined<N> {
    /// Keeps each tensor's last axis, and joins the others, on which they all agree.
    pub fn rows(tensors: [Named<'_, '_>; N], location: Location) -> Result<Self> {
        Self::new(tensors, 1, location)
    }

    /// Joins all axes. The tensors broadcast to the first.
    pub fn elements(tensors: [Named<'_, '_>; N], location: Location) -> Result<Self> {
        Self::new(tensors, 0, location)
    }

    fn new(tensors: [Named<'_, '_>; N], kept: usize, location: Location) -> Result<Self> {
        let mut operands = [tensors[0].at(location)?; N];
        for (operand, tensor) in operands.iter_mut().zip(tensors).skip(1) {
            *operand = tensor.at(location)?;
        }
        let is_empty = tensors[0].1.shape().contains(&0);
        // Finest first.
        let (mut axes, mut count) = ([(1, [0; N]); MAX_RANK], kept);
        let sizes = tensors[0].1.shape().iter().rev().enumerate().skip(kept);
        for (from_end, &size) in sizes.filter(|&(_, &size)| size != 1) {
            let strides = tensors.map(|tensor| stride(tensor.1, from_end));
            match axes[kept..count].last_mut() {
                Some((finer, steps)) if steps.map(|step| step * *finer as isize) == strides => {
                    *finer *= size;
                }
                _ => (axes[count], count) = ((size, strides), count + 1),
            }
        }
        if is_empty {
            // The axis of size 0 may be one of those that do not fit.
            axes[3].0 = 0;
        }
        for (index, operand) in operands.iter_mut().enumerate() {
            for (from_end, (size, strides)) in axes.iter().enumerate().take(4).skip(kept) {
                operand.shape[3 - from_end] = *size;
                operand.strides[3 - from_end] = strides[index];
            }
        }
        Ok(Self { operands, outer: [axes[4], axes[5]] })
    }

    /// Makes each call: one, unless the strides are very odd. An empty one is only prepared.
    pub fn launch(
        &self,
        action: Action,
        call: impl Fn([Operand; N], Action) -> Result<Report>,
    ) -> Result<Report> {
        if action == Action::Prepare || self.operands[0].count() == 0 {
            return call(self.operands, Action::Prepare);
        }
        let [(near, near_strides), (far, far_strides)] = self.outer;
        let report = call(self.operands, action)?;
        for number in 1..near * far {
            let operands = std::array::from_fn(|index| {
                let operand = self.operands[index];
                let offset = (number % near) as isize * near_strides[index]
                    + (number / near) as isize * far_strides[index];
                let bytes = offset * operand.dtype.size() as isize;
                Operand { first: operand.first.wrapping_offset(bytes), ..operand }
            });
            call(operands, action)?;
        }
        Ok(report)
    }
}

/// The stride of an axis, counted from the last. It is 0 where the view broadcasts.
fn stride(view: &View<'_>, from_end: usize) -> isize {
    let axis = view.shape().len().checked_sub(from_end + 1);
    axis.filter(|&axis| view.shape()[axis] > 1).map_or(0, |axis| view.strides()[axis])
}
