//! The caller's strided tensors, and the copies between them and rows of f32.
#![allow(unsafe_code)]

use core::marker::PhantomData;
use core::ops::Range;

use half::{bf16, f16};

use crate::cache::codec;
use crate::lookahead::{Run, STREAMS};
use crate::simd::Simd;

/// How an element is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    BF16,
    /// One byte that reads as what a mask adds to a score: 0 if it is set, and -inf if not.
    Mask,
    /// 8-bit floats with 4 bits of exponent, NaN and no infinity.
    E4M3,
    /// 8-bit floats with 5 bits of exponent.
    E5M2,
    /// Signed codes.
    I8,
    /// Signed codes.
    I16,
    /// A byte of two unsigned codes, the first in its low half.
    U4,
}

impl Format {
    pub(crate) const fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::BF16 | Self::I16 => 2,
            Self::Mask | Self::E4M3 | Self::E5M2 | Self::I8 | Self::U4 => 1,
        }
    }

    /// The bits of one number.
    pub(crate) const fn bits(self) -> usize {
        if matches!(self, Self::U4) { 4 } else { 8 * self.size() }
    }

    /// Whether keys and values in it are read in blocks of codes.
    pub(crate) const fn is_coded(self) -> bool {
        !matches!(self, Self::F32 | Self::F16 | Self::BF16 | Self::Mask)
    }

    /// The size of head that a [`Tiling`](crate::Tiling) must allow for keys or values of `size` elements.
    pub const fn padded(self, size: usize) -> usize {
        if self.is_coded() { size.next_multiple_of(codec::BLOCK) } else { size }
    }
}

/// A type that a [`Tensor`] can borrow a slice of.
pub trait Element: Copy + sealed::Sealed {
    /// How it is stored.
    const FORMAT: Format;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($type:ty => $format:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const FORMAT: Format = Format::$format;
        }
    )*};
}

elements!(f32 => F32, f16 => F16, bf16 => BF16, bool => Mask);

/// Reads one vector of floats as f32.
///
/// # Safety
/// `LANES` elements at `from` must be readable.
#[inline(always)]
pub(crate) unsafe fn read_vector<S: Simd, E: Element>(s: S, from: *const E) -> S::Vector {
    // SAFETY: the format is that of `E`, and the caller vouches for the memory.
    unsafe {
        match E::FORMAT {
            Format::F32 => s.read_f32(from.cast()),
            Format::F16 => s.read_f16(from.cast()),
            Format::BF16 => s.read_bf16(from.cast()),
            _ => unreachable!("only floats are read as vectors"),
        }
    }
}

/// Borrowed elements with the axes `[token, head, column]`.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'a> {
    first: *mut u8,
    format: Format,
    shape: [usize; 3],
    /// In bytes.
    steps: [isize; 3],
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> Tensor<'a> {
    /// Borrows a row-major tensor, if `data` has as many elements as `shape`.
    pub fn new<E: Element>(data: &'a [E], shape: [usize; 3]) -> Option<Self> {
        Self::dense(data.as_ptr().cast_mut(), data.len(), shape)
    }

    fn dense<E: Element>(first: *mut E, count: usize, shape: [usize; 3]) -> Option<Self> {
        let token = shape[1].checked_mul(shape[2])?;
        let strides = [token as isize, shape[2] as isize, 1];
        // SAFETY: these are exactly the elements of the slice that the caller has borrowed.
        (shape[0].checked_mul(token)? == count)
            .then(|| unsafe { Self::from_raw_parts(first.cast(), E::FORMAT, shape, strides) })
    }

    /// Borrows elements at any strides, counted in elements. A stride of 0 broadcasts.
    ///
    /// # Safety
    /// Every element that `shape` and `strides` reach must be aligned, readable and unchanged for `'a`,
    /// except those that each kernel which is given the tensor promises not to read.
    #[inline]
    pub unsafe fn from_raw_parts(
        first: *const u8,
        format: Format,
        shape: [usize; 3],
        strides: [isize; 3],
    ) -> Self {
        let steps = strides.map(|stride| stride.wrapping_mul(format.size() as isize));
        Self { first: first.cast_mut(), format, shape, steps, borrow: PhantomData }
    }

    /// The number of tokens, heads and columns.
    pub fn shape(&self) -> [usize; 3] {
        self.shape
    }

    pub(crate) fn format(&self) -> Format {
        self.format
    }

    /// Whether every index of `axis` reaches the same elements.
    pub(crate) fn repeats(&self, axis: usize) -> bool {
        self.steps[axis] == 0 || self.shape[axis] == 1
    }

    /// Where the elements `columns` of a row start, once they are known to exist.
    #[inline(always)]
    pub(crate) fn address(&self, (token, head): (usize, usize), columns: Range<usize>) -> *mut u8 {
        assert!(token < self.shape[0] && head < self.shape[1] && columns.end <= self.shape[2]);
        let [tokens, heads, step] = self.steps;
        let offset =
            token as isize * tokens + head as isize * heads + columns.start as isize * step;
        self.first.wrapping_offset(offset)
    }

    #[inline(always)]
    pub(crate) fn has_dense_rows(&self) -> bool {
        self.steps[2] == self.format.size() as isize
    }

    /// The bytes from one token to the next.
    #[inline(always)]
    pub(crate) fn token_step(&self) -> isize {
        self.steps[0]
    }

    /// The bytes from one head to the next.
    #[inline(always)]
    pub(crate) fn head_step(&self) -> isize {
        self.steps[1]
    }

    /// The bytes from one column to the next.
    #[inline(always)]
    pub(crate) fn column_step(&self) -> isize {
        self.steps[2]
    }

    /// The same shape, so many elements further on.
    ///
    /// # Safety
    /// Those elements must be as valid as these.
    #[inline(always)]
    pub(crate) unsafe fn moved(self, elements: isize) -> Self {
        Self { first: self.first.wrapping_offset(elements * self.format.size() as isize), ..self }
    }

    /// One element of the row `(token, head)`.
    #[inline]
    pub(crate) fn get(&self, row: (usize, usize), column: usize) -> f32 {
        // SAFETY: `address` has checked that the element is one of this tensor's.
        unsafe { read_one(self.format, self.address(row, column..column + 1)) }
    }

    /// Fills `to` from the row `(token, head)`, starting at `column`.
    #[inline(always)]
    pub(crate) fn read<S: Simd>(&self, s: S, row: (usize, usize), column: usize, to: &mut [f32]) {
        let from = self.address(row, column..column + to.len());
        // SAFETY: `address` has checked that `to.len()` elements follow, a column's step apart.
        unsafe {
            let done = match self.format {
                _ if !self.has_dense_rows() => 0,
                Format::F32 => read_vectors::<S, f32>(s, from.cast(), to),
                Format::F16 => read_vectors::<S, f16>(s, from.cast(), to),
                Format::BF16 => read_vectors::<S, bf16>(s, from.cast(), to),
                Format::Mask => {
                    let bytes = core::slice::from_raw_parts(from, to.len());
                    to.iter_mut().zip(bytes).for_each(|(to, &byte)| *to = mask_term(byte));
                    to.len()
                }
                _ => 0,
            };
            if done < to.len() {
                let rest = from.offset(done as isize * self.steps[2]);
                gather(self.format, rest, self.steps[2], &mut to[done..]);
            }
        }
    }

    /// Asks for the elements `columns` of a row ahead of their use. The row need not exist.
    #[inline(always)]
    pub(crate) fn prefetch<S: Simd>(&self, s: S, row: (usize, usize), columns: Range<usize>) {
        if self.has_dense_rows() && row.0 < self.shape[0] {
            let bytes = columns.len() * self.format.size();
            let first = self.address(row, columns);
            let lines = (first.addr() % 64 + bytes).div_ceil(64);
            (0..lines).for_each(|line| s.prefetch(first.wrapping_add(64 * line)));
        }
    }

    /// Whether each token's heads follow one another with no gap.
    pub(crate) fn has_heads_side_by_side(&self) -> bool {
        self.steps[1] == (self.shape[2] * self.format.size()) as isize
    }

    /// Some rows, for prefetching. Of heads that do not lie side by side, only the first is taken.
    #[inline]
    pub(crate) fn run(&self, tokens: Range<usize>, heads: Range<usize>) -> Run {
        if tokens.is_empty() {
            return Run::EMPTY;
        }
        let (first, each) =
            (self.address((tokens.start, heads.start), 0..0), tokens.len().div_ceil(STREAMS));
        let stream = |index: usize| {
            first.wrapping_offset(self.steps[0].wrapping_mul((index * each) as isize)).cast_const()
        };
        self.run_from(core::array::from_fn(stream), each, heads.len())
    }

    /// As [`run`](Self::run), for so many tokens from each of several rows.
    #[inline]
    pub(crate) fn run_from(
        &self,
        firsts: [*const u8; STREAMS],
        tokens: usize,
        heads: usize,
    ) -> Run {
        let columns = self.shape[2] * if self.has_heads_side_by_side() { heads } else { 1 };
        match self.has_dense_rows() || columns == 1 {
            true => Run::new(firsts, self.steps[0], tokens, columns * self.format.size()),
            false => Run::EMPTY,
        }
    }
}

/// A [`Tensor`] of floats that can be written. Like a shared `Cell`, it can be copied but not sent.
#[derive(Clone, Copy, Debug)]
pub struct TensorMut<'a>(Tensor<'a>);

impl<'a> TensorMut<'a> {
    /// Borrows a row-major tensor, if `data` has as many floats as `shape`.
    pub fn new<E: Element>(data: &'a mut [E], shape: [usize; 3]) -> Option<Self> {
        let tensor = Tensor::dense(data.as_mut_ptr(), data.len(), shape);
        tensor.filter(|_| E::FORMAT != Format::Mask).map(Self)
    }

    /// Borrows elements at any strides, counted in elements.
    ///
    /// # Safety
    /// Every element that `shape` and `strides` reach must be aligned and writable for `'a`. Tensors on
    /// other threads may cover the same elements only while the kernels that are given them touch
    /// different ones, or take turns; each kernel says which it touches.
    #[inline]
    pub unsafe fn from_raw_parts(
        first: *mut u8,
        format: Format,
        shape: [usize; 3],
        strides: [isize; 3],
    ) -> Self {
        // SAFETY: the caller's promise covers reading.
        Self(unsafe { Tensor::from_raw_parts(first, format, shape, strides) })
    }

    /// The number of tokens, heads and columns.
    pub fn shape(&self) -> [usize; 3] {
        self.0.shape
    }

    /// # Safety
    /// As for [`from_raw_parts`](Self::from_raw_parts).
    pub(crate) unsafe fn over(tensor: Tensor<'a>) -> Self {
        Self(tensor)
    }

    /// For reading back what has been written.
    pub(crate) fn written(&self) -> &Tensor<'a> {
        &self.0
    }

    #[inline]
    pub(crate) fn set(&self, row: (usize, usize), column: usize, value: f32) {
        // SAFETY: `address` has checked that the element is one of this tensor's.
        unsafe { scatter(self.0.format, self.0.address(row, column..column + 1), 0, &[value]) }
    }

    /// Rounds `from` into the row `(token, head)`, starting at `column`.
    #[inline(always)]
    pub(crate) fn write<S: Simd>(&self, s: S, row: (usize, usize), column: usize, from: &[f32]) {
        let Self(tensor) = self;
        let to = tensor.address(row, column..column + from.len());
        let whole = from.len() - from.len() % S::LANES;
        // SAFETY: `address` has checked that `from.len()` elements follow, a column's step apart.
        unsafe {
            let done = match tensor.format {
                Format::F32 if tensor.has_dense_rows() => {
                    for at in s.steps(whole) {
                        s.write_f32(to.cast::<f32>().add(at), s.read_f32(from.as_ptr().add(at)));
                    }
                    whole
                }
                Format::F16 if tensor.has_dense_rows() => {
                    for at in s.steps(whole) {
                        s.write_f16(to.cast::<f16>().add(at), s.read_f32(from.as_ptr().add(at)));
                    }
                    whole
                }
                Format::BF16 if tensor.has_dense_rows() => {
                    for (at, &value) in from.iter().enumerate() {
                        to.cast::<u16>().add(at).write(round_to_bf16(value));
                    }
                    from.len()
                }
                _ => 0,
            };
            if done < from.len() {
                let rest = to.offset(done as isize * tensor.steps[2]);
                scatter(tensor.format, rest, tensor.steps[2], &from[done..]);
            }
        }
    }
}

/// Rows of floats, each dense, that a product reads in place.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rows<'a, E> {
    first: *const E,
    pitch: usize,
    length: usize,
    borrow: PhantomData<&'a [E]>,
}

impl<'a, E> Rows<'a, E> {
    /// All the whole rows of `data`.
    #[inline(always)]
    pub fn over(data: &'a [E], pitch: usize) -> Self {
        Self { first: data.as_ptr(), pitch, length: data.len(), borrow: PhantomData }
    }

    /// The first element and the pitch, once `count` rows of `columns` are known to be readable.
    #[inline(always)]
    pub fn checked(&self, count: usize, columns: usize) -> (*const E, isize) {
        assert!(count.saturating_mul(self.pitch) <= self.length && columns <= self.pitch);
        (self.first, self.pitch as isize)
    }
}

#[inline(always)]
fn mask_term(byte: u8) -> f32 {
    if byte == 0 { f32::NEG_INFINITY } else { 0.0 }
}

/// To the nearest, ties to even. Unlike `half`'s version it has no branch, so loops of it vectorise.
#[inline(always)]
pub(crate) fn round_to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    ((if value.is_nan() { bits | 1 << 22 } else { rounded }) >> 16) as u16
}

/// Converts as many whole vectors as `to` holds, and tells how many elements that was.
///
/// # Safety
/// `to.len()` elements at `from` must be readable.
#[inline(always)]
unsafe fn read_vectors<S: Simd, E: Element>(s: S, from: *const E, to: &mut [f32]) -> usize {
    let whole = to.len() - to.len() % S::LANES;
    for at in s.steps(whole) {
        // SAFETY: the vector ends within `to.len()`.
        unsafe { s.write_f32(to.as_mut_ptr().add(at), read_vector(s, from.add(at))) };
    }
    whole
}

/// # Safety
/// An element of `format` at `from` must be readable.
#[inline(always)]
unsafe fn read_one(format: Format, from: *const u8) -> f32 {
    // SAFETY: the caller vouches for the element.
    unsafe {
        match format {
            Format::F32 => *from.cast(),
            Format::F16 => (*from.cast::<f16>()).to_f32_const(),
            Format::BF16 => f32::from_bits(u32::from(*from.cast::<u16>()) << 16),
            Format::Mask => mask_term(*from),
            Format::E4M3 => 256.0 * f16::from_bits(codec::e4m3_to_small_f16(*from)).to_f32_const(),
            _ => unreachable!("only keys and values are stored in this format"),
        }
    }
}

/// # Safety
/// `to.len()` elements of `format`, `step` bytes apart, must be readable.
#[inline(never)]
unsafe fn gather(format: Format, from: *const u8, step: isize, to: &mut [f32]) {
    for (index, to) in to.iter_mut().enumerate() {
        // SAFETY: the caller vouches for the element.
        *to = unsafe { read_one(format, from.offset(index as isize * step)) };
    }
}

/// # Safety
/// `from.len()` elements of `format`, `step` bytes apart, must be writable.
#[inline(never)]
unsafe fn scatter(format: Format, to: *mut u8, step: isize, from: &[f32]) {
    for (index, &value) in from.iter().enumerate() {
        // SAFETY: the caller vouches for the element.
        unsafe {
            let to = to.offset(index as isize * step);
            match format {
                Format::F32 => to.cast::<f32>().write(value),
                Format::F16 => to.cast::<f16>().write(f16::from_f32_const(value)),
                Format::BF16 => to.cast::<u16>().write(round_to_bf16(value)),
                _ => unreachable!("results are floats"),
            }
        }
    }
}
