//! A checked call's operands, as the kernels see them: one sequence at a time.
#![allow(unsafe_code)]

use std::ops::Range;

use onchip_core::{Format, Tensor, TensorMut};

use crate::spec::call::Operand;
use crate::tensor::DType;

/// Lets the threads of one call share its operands.
#[derive(Clone, Copy)]
pub(super) struct Shared<T>(T);

// SAFETY: `new`'s caller vouches for it.
unsafe impl<T> Sync for Shared<T> {}

impl<T> Shared<T> {
    /// # Safety
    /// `value` must hold only numbers and addresses that are valid on any thread.
    pub unsafe fn new(value: T) -> Self {
        Self(value)
    }
}

impl<T> std::ops::Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// Where one sequence lies in a call's tensors.
#[derive(Clone, Debug)]
pub(super) struct Place {
    /// Its number in the batch.
    pub index: usize,
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

impl Place {
    /// The part of a tensor that is shaped as `q` is.
    pub fn queries<'a>(&self, operand: &'a Operand) -> Part<'a> {
        self.tokens(operand, &self.queries)
    }

    /// The part of a tensor that is shaped as `k` is.
    pub fn keys<'a>(&self, operand: &'a Operand) -> Part<'a> {
        self.tokens(operand, &self.keys)
    }

    fn tokens<'a>(&self, operand: &'a Operand, tokens: &Range<usize>) -> Part<'a> {
        let [_, _, heads, columns] = operand.shape;
        let shape = [tokens.len(), heads, columns];
        Part::new(operand, [self.index, tokens.start, 0, 0], shape, [1, 2, 3])
    }

    /// The part of a tensor that is shaped as `lse` is.
    pub fn rows<'a>(&self, operand: &'a Operand) -> Part<'a> {
        let shape = [self.queries.len(), operand.shape[2], 1];
        Part::new(operand, [0, self.index, 0, self.queries.start], shape, [3, 2, 0])
    }

    /// The part of a tensor with one element for each head.
    pub fn heads<'a>(&self, operand: &'a Operand) -> Part<'a> {
        Part::new(operand, [0, 0, self.index, 0], [1, operand.shape[3], 1], [0, 3, 0])
    }
}

/// Three axes of an operand, known to lie within it.
pub(super) struct Part<'a> {
    operand: &'a Operand,
    first: *mut u8,
    shape: [usize; 3],
    strides: [isize; 3],
}

impl<'a> Part<'a> {
    /// `shape` elements from `start` along `axes`. An axis with stride 0 broadcasts to any size.
    #[inline]
    pub fn new(
        operand: &'a Operand,
        start: [usize; 4],
        shape: [usize; 3],
        axes: [usize; 3],
    ) -> Self {
        let mut end = start.map(|index| index + 1);
        (0..3).for_each(|index| end[axes[index]] = start[axes[index]] + shape[index]);
        let fits = |axis: usize| end[axis] <= operand.shape[axis] || operand.strides[axis] == 0;
        assert!(shape.contains(&0) || (0..4).all(fits));
        let strides = axes.map(|axis| operand.strides[axis]);
        Self { operand, first: operand.at(start), shape, strides }
    }

    #[inline]
    pub fn input(self) -> Tensor<'a> {
        // SAFETY: these elements belong to a view that is alive for the whole call.
        unsafe {
            Tensor::from_raw_parts(self.first, format(self.operand.dtype), self.shape, self.strides)
        }
    }

    /// # Safety
    /// The operand must be an output, and no two threads may touch one of its elements at a time.
    #[inline]
    pub unsafe fn output(self) -> TensorMut<'a> {
        // SAFETY: as above, and the caller vouches for the rest.
        unsafe {
            TensorMut::from_raw_parts(
                self.first,
                format(self.operand.dtype),
                self.shape,
                self.strides,
            )
        }
    }
}

pub(super) fn format(dtype: DType) -> Format {
    match dtype {
        DType::F32 => Format::F32,
        DType::F16 => Format::F16,
        DType::BF16 => Format::BF16,
        DType::Bool => Format::Mask,
        DType::F8E4M3 => Format::E4M3,
        DType::F8E5M2 => Format::E5M2,
        DType::I8 => Format::I8,
        DType::I16 => Format::I16,
        DType::U8 => Format::U4,
        other => unreachable!("no checked call has a tensor of {other}"),
    }
}

/// f32 `[tokens, heads, columns]` in scratch memory, stored one head after another.
///
/// # Safety
/// That many floats at `first` must be writable for `'a`, and no two threads may touch one at a time.
pub(super) unsafe fn head_major<'a>(first: *mut f32, shape: [usize; 3]) -> TensorMut<'a> {
    let [tokens, _, columns] = shape.map(|size| size as isize);
    // SAFETY: the caller vouches for the memory.
    unsafe {
        TensorMut::from_raw_parts(first.cast(), Format::F32, shape, [columns, tokens * columns, 1])
    }
}
