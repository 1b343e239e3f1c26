//! Tensors in host memory, as a checkpoint holds them.

use std::ops::Range;
use std::sync::Arc;

use onchip::{DType, View, bf16, f16};

/// A mapped file, or other bytes that tensors share.
pub type Bytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// Rows of f32, f16 or bf16, in any alignment. A vector is one row.
#[derive(Clone)]
pub struct Tensor {
    pub storage: Bytes,
    pub range: Range<usize>,
    pub dtype: DType,
    pub columns: usize,
}

impl Tensor {
    pub fn bytes(&self) -> &[u8] {
        &(*self.storage).as_ref()[self.range.clone()]
    }

    pub fn rows(&self) -> usize {
        self.range.len() / self.row_bytes()
    }

    pub fn row(&self, index: usize) -> &[u8] {
        &self.bytes()[index * self.row_bytes()..][..self.row_bytes()]
    }

    /// Fails if the bytes are not aligned to their type.
    pub fn view(&self) -> onchip::Result<View<'_>> {
        View::from_bytes(self.bytes(), self.dtype, &[self.rows(), self.columns])
    }

    /// Takes in the rows of `next`, if they follow its own in memory.
    pub fn extend(&mut self, next: &Self) -> bool {
        let follows = Arc::ptr_eq(&self.storage, &next.storage)
            && (self.range.end, self.dtype, self.columns)
                == (next.range.start, next.dtype, next.columns);
        if follows {
            self.range.end = next.range.end;
        }
        follows
    }

    fn row_bytes(&self) -> usize {
        self.columns * size_of_element(self.dtype)
    }
}

pub fn size_of_element(dtype: DType) -> usize {
    dtype.bits() / 8
}

/// Fills `out` with as many floats as `bytes` has, in the type `to`.
pub fn convert(bytes: &[u8], from: DType, out: &mut [u8], to: DType) {
    fn read<const N: usize>(
        bytes: &[u8],
        widen: impl Fn([u8; N]) -> f32,
        out: &mut [u8],
        to: DType,
    ) {
        let values = bytes.as_chunks().0.iter().map(|&element| widen(element));
        match to {
            DType::F16 => write(values.map(|x| f16::from_f32(x).to_le_bytes()), out),
            DType::BF16 => write(values.map(|x| bf16::from_f32(x).to_le_bytes()), out),
            _ => write(values.map(f32::to_le_bytes), out),
        }
    }
    fn write<const N: usize>(elements: impl Iterator<Item = [u8; N]>, out: &mut [u8]) {
        out.as_chunks_mut().0.iter_mut().zip(elements).for_each(|(slot, element)| *slot = element);
    }
    match from {
        _ if from == to => out.copy_from_slice(bytes),
        DType::F16 => read(bytes, |x| f16::from_le_bytes(x).to_f32(), out, to),
        DType::BF16 => read(bytes, |x| bf16::from_le_bytes(x).to_f32(), out, to),
        _ => read(bytes, f32::from_le_bytes, out, to),
    }
}
