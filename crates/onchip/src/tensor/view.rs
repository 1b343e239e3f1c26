//! Borrowed tensors. A view is the promise that its elements may be touched while it lives.
#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use super::{DType, Element, Layout};
use crate::error::{Result, ensure};

/// The memory in which a tensor lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Location {
    /// Ordinary memory.
    Host,
    /// The memory of the CUDA device with this number.
    Cuda(usize),
    /// The memory of the wgpu adapter with this number. Its addresses come from [`Buffer`](crate::Buffer)s, and
    /// mean nothing outside onchip.
    Wgpu(usize),
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
            Self::Wgpu(ordinal) => write!(f, "wgpu:{ordinal}"),
        }
    }
}

/// A tensor borrowed for reading: any strides, zero and negative ones too, counted in elements.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    first: *mut u8,
    dtype: DType,
    location: Location,
    layout: Layout,
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: a view is a shared borrow of plain numbers.
unsafe impl Send for View<'_> {}
// SAFETY: as above.
unsafe impl Sync for View<'_> {}

impl<'a> View<'a> {
    /// Borrows host memory as a row-major tensor.
    pub fn new<T: Element>(data: &'a [T], shape: &[usize]) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice(data), T::DTYPE, shape)
    }

    /// Borrows host bytes, aligned to their element type, as a row-major tensor.
    pub fn from_bytes(bytes: &'a [u8], dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::over(bytes.as_ptr().cast_mut(), bytes.len(), Location::Host, dtype, shape)
    }

    /// Borrows memory that onchip does not own. `first` is the element whose indices are all zero.
    ///
    /// # Safety
    /// Every element that `shape` and `strides` reach must be initialised memory at `location`, and
    /// stay valid and unchanged for `'a` and until the device has finished the work that was given it.
    pub unsafe fn from_raw_parts(
        first: *const u8,
        location: Location,
        dtype: DType,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Self> {
        Self::aligned(first.cast_mut(), location, dtype, Layout::strided(shape, strides)?)
    }

    /// A row-major view of exactly `bytes` bytes, which the caller has borrowed for `'a`.
    pub(crate) fn over(
        first: *mut u8,
        bytes: usize,
        location: Location,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self> {
        Self::aligned(first, location, dtype, Layout::dense_over(shape, dtype, bytes)?)
    }

    fn aligned(first: *mut u8, location: Location, dtype: DType, layout: Layout) -> Result<Self> {
        let size = dtype.size();
        ensure!(
            layout.count() == 0 || first.addr().is_multiple_of(size),
            InvalidInput,
            "{dtype} data must start at a multiple of {size} bytes; copy it to aligned memory first"
        );
        Ok(Self { first, dtype, location, layout, borrow: PhantomData })
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The step along each axis, in elements.
    pub fn strides(&self) -> &[isize] {
        self.layout.strides()
    }

    /// Where the elements live.
    pub fn location(&self) -> Location {
        self.location
    }

    /// The address, at [`location`](Self::location), of the element whose indices are all zero.
    pub fn as_ptr(&self) -> *const u8 {
        self.first
    }

    /// Reorders the axes: axis `i` of the result is axis `axes[i]` of this view.
    pub fn permute(self, axes: &[usize]) -> Result<Self> {
        Ok(Self { layout: self.layout.permute(axes)?, ..self })
    }

    /// Keeps the part `range` of one axis.
    pub fn narrow(self, axis: usize, range: Range<usize>) -> Result<Self> {
        let (layout, offset) = self.layout.narrow(axis, range)?;
        Ok(self.moved(offset, layout))
    }

    /// Reads the same elements, in row-major order, under another shape.
    ///
    /// An axis can always be split. Axes can be joined only where there is no gap between them.
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        Ok(Self { layout: self.layout.reshape(shape)?, ..self })
    }

    /// Reads a row-major view with another shape and strides, starting `offset` elements in.
    pub fn as_strided(self, offset: usize, shape: &[usize], strides: &[isize]) -> Result<Self> {
        ensure!(
            self.layout.is_dense(),
            InvalidInput,
            "as_strided needs a row-major view to start from"
        );
        let layout = Layout::strided(shape, strides)?;
        let (span, count) = (layout.span(), self.layout.count());
        ensure!(
            offset <= count
                && offset as isize + span.start >= 0
                && offset + span.end as usize <= count,
            InvalidInput,
            "shape {shape:?} with strides {strides:?} at offset {offset} reaches outside the {count} elements"
        );
        Ok(self.moved(offset as isize, layout))
    }

    pub(crate) fn is_dense(&self) -> bool {
        self.layout.is_dense()
    }

    fn moved(self, offset: isize, layout: Layout) -> Self {
        let bytes = offset.wrapping_mul(self.dtype.size() as isize);
        Self { first: self.first.wrapping_offset(bytes), layout, ..self }
    }
}

/// A tensor borrowed for writing. No two of its elements share an address.
#[derive(Debug)]
pub struct ViewMut<'a> {
    view: View<'a>,
}

impl<'a> ViewMut<'a> {
    /// Borrows host memory as a row-major tensor.
    pub fn new<T: Element>(data: &'a mut [T], shape: &[usize]) -> Result<Self> {
        View::over(data.as_mut_ptr().cast(), size_of_val(data), Location::Host, T::DTYPE, shape)
            .map(Self::of_dense)
    }

    /// Borrows host bytes, aligned to their element type, as a row-major tensor.
    pub fn from_bytes(bytes: &'a mut [u8], dtype: DType, shape: &[usize]) -> Result<Self> {
        View::over(bytes.as_mut_ptr(), bytes.len(), Location::Host, dtype, shape)
            .map(Self::of_dense)
    }

    /// Borrows memory that onchip does not own. `first` is the element whose indices are all zero.
    ///
    /// # Safety
    /// Every element that `shape` and `strides` reach must be writable memory at `location` that nothing
    /// else touches, for `'a` and until the device has finished the work that was given it. It need not be
    /// initialised unless it is read through [`view`](Self::view).
    pub unsafe fn from_raw_parts(
        first: *mut u8,
        location: Location,
        dtype: DType,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Self> {
        Self::exclusive(View::aligned(first, location, dtype, Layout::strided(shape, strides)?)?)
    }

    /// Wraps a row-major view of memory that the caller has borrowed mutably.
    pub(crate) fn of_dense(view: View<'a>) -> Self {
        Self { view }
    }

    fn exclusive(view: View<'a>) -> Result<Self> {
        ensure!(
            view.layout.is_disjoint(),
            InvalidInput,
            "an output of shape {:?} with strides {:?} may overlap itself; give it memory of its own",
            view.shape(),
            view.strides()
        );
        Ok(Self { view })
    }

    /// Borrows the same elements for reading, which also tells their type and shape.
    pub fn view(&self) -> View<'_> {
        self.view
    }

    /// Lends the same elements for a shorter time.
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut { view: self.view }
    }

    /// Cuts one axis in two at `index`.
    pub fn split_at(self, axis: usize, index: usize) -> Result<(Self, Self)> {
        let first = self.view.narrow(axis, 0..index)?;
        let rest = self.view.narrow(axis, index..self.view.shape()[axis])?;
        Ok((Self { view: first }, Self { view: rest }))
    }

    /// See [`View::permute`].
    pub fn permute(self, axes: &[usize]) -> Result<Self> {
        Self::exclusive(self.view.permute(axes)?)
    }

    /// See [`View::narrow`].
    pub fn narrow(self, axis: usize, range: Range<usize>) -> Result<Self> {
        Self::exclusive(self.view.narrow(axis, range)?)
    }

    /// See [`View::reshape`].
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        Ok(Self { view: self.view.reshape(shape)? })
    }

    /// See [`View::as_strided`].
    pub fn as_strided(self, offset: usize, shape: &[usize], strides: &[isize]) -> Result<Self> {
        Self::exclusive(self.view.as_strided(offset, shape, strides)?)
    }
}
