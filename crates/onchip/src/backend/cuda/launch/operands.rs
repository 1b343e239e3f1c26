//! Operands as kernels take them. One whose layout they cannot use goes through scratch memory.

use super::queue::Queue;
use crate::backend::cuda::hopper::{PACKED_AXIS, PANEL_BYTES};
use crate::backend::cuda::parameters::{Pointer, Relayout, Rows, Strided, TensorMap};
use crate::backend::cuda::pass::{CHUNK_BYTES, whole_chunks};
use crate::backend::cuda::runtime::{TiledTensor, encode_tensor_map};
use crate::backend::cuda::support::{self, Support};
use crate::backend::type_codes::type_code;
use crate::error::Result;
use crate::spec::call::Operand;

/// TMA's limit on a stride, in bytes.
const MAX_STRIDE: i64 = 1 << 40;
/// `PACKED_AXIS` steps of this many bytes go once around the address space.
const FULL_CIRCLE: u64 = u64::MAX / PACKED_AXIS + 1;

fn byte_strides(operand: &Operand) -> [i64; 4] {
    operand.strides.map(|stride| (stride as i64).wrapping_mul(operand.dtype.size() as i64))
}

fn first(operand: &Operand) -> Pointer<u8> {
    Pointer::new(operand.first.addr() as u64)
}

pub(super) fn strided(operand: &Operand) -> Strided {
    let last = operand.shape.map(|size| size.saturating_sub(1).min(i32::MAX as usize) as i32);
    Strided {
        first: first(operand),
        strides: byte_strides(operand),
        last,
        dtype: type_code(operand.dtype).into(),
    }
}

/// A `[batch, tokens, heads, size]` operand.
pub(super) fn rows(operand: &Operand) -> Rows {
    let [batch_stride, token_stride, head_stride, _] = byte_strides(operand);
    Rows { first: first(operand), batch_stride, token_stride, head_stride }
}

/// A `[1, batch, heads, tokens]` operand.
pub(super) fn per_query(operand: &Operand) -> Rows {
    let [_, batch_stride, head_stride, token_stride] = byte_strides(operand);
    Rows { first: first(operand), batch_stride, token_stride, head_stride }
}

/// Whether every row is contiguous, and starts at a multiple of `alignment` bytes, a power of two.
pub(super) fn is_aligned(operand: &Operand, alignment: usize) -> bool {
    let [batch, token, head, _] = byte_strides(operand);
    (operand.strides[3] == 1 || operand.shape[3] == 1)
        && (operand.first.addr() | (batch | token | head) as usize) & (alignment - 1) == 0
}

/// Whether every row is whole, aligned chunks, as TMA and vector loads need.
pub(super) fn is_usable(operand: &Operand) -> bool {
    let strides = byte_strides(operand);
    operand.count() == 0
        || is_aligned(operand, CHUNK_BYTES)
            && operand.shape[3] == whole_chunks(operand.shape[3], operand.dtype)
            && strides[1] < FULL_CIRCLE as i64
            && strides.iter().all(|stride| (0..MAX_STRIDE).contains(stride))
}

/// A result on its way to the caller's memory.
pub(super) struct Output {
    pub rows: Rows,
    /// From where the kernel writes to where the caller wants it, if they differ.
    detour: Option<(Operand, Operand)>,
}

impl Queue<'_> {
    /// `operand`, or a copy of it, in a layout that kernels can read.
    pub(super) fn input(&mut self, operand: &Operand) -> Result<Operand> {
        if is_usable(operand) { Ok(*operand) } else { self.usable_copy(operand) }
    }

    /// The same for the cache's kernel: rows are aligned, and the strides of slots and of any pages fit a u32.
    pub(super) fn aligned(
        &mut self,
        operand: &Operand,
        alignment: usize,
        paged: bool,
    ) -> Result<Operand> {
        let narrow = byte_strides(operand)[usize::from(!paged)..2]
            .iter()
            .all(|&stride| u32::try_from(stride).is_ok());
        match operand.count() {
            0 => Ok(Operand {
                first: std::ptr::without_provenance_mut(self.stream.gpu.blank as usize),
                strides: [0; 4],
                ..*operand
            }),
            _ if narrow && is_aligned(operand, alignment) => Ok(*operand),
            _ => self.usable_copy(operand),
        }
    }

    fn usable_copy(&mut self, operand: &Operand) -> Result<Operand> {
        // An axis that is broadcast stays so.
        let mut distinct = *operand;
        for axis in (0..3).filter(|&axis| operand.strides[axis] == 0) {
            distinct.shape[axis] = 1;
        }
        let copy = self.usable_like(&distinct);
        self.relayout(&distinct, &copy)?;
        let [batch, tokens, heads, _] = operand.shape;
        Ok(Operand { shape: [batch, tokens, heads, copy.shape[3]], ..copy })
    }

    pub(super) fn output(&mut self, operand: &Operand) -> Output {
        if is_usable(operand) {
            return Output { rows: rows(operand), detour: None };
        }
        let written = self.usable_like(operand);
        Output { rows: rows(&written), detour: Some((written, *operand)) }
    }

    pub(super) fn deliver(&self, output: &Output) -> Result<()> {
        output.detour.as_ref().map_or(Ok(()), |(written, wanted)| self.relayout(written, wanted))
    }

    pub(super) fn usable_like(&mut self, operand: &Operand) -> Operand {
        let [batch, tokens, heads, size] = operand.shape;
        let shape = [batch, tokens, heads, whole_chunks(size, operand.dtype)];
        let mut strides = [0; 4];
        let mut count = 1_usize;
        for axis in (0..4).rev() {
            strides[axis] = if shape[axis] == 1 { 0 } else { count as isize };
            count = count.saturating_mul(shape[axis]);
        }
        let memory = self.take::<u8>(count.saturating_mul(operand.dtype.size()));
        Operand {
            first: std::ptr::without_provenance_mut(memory.0 as usize),
            shape,
            strides,
            ..*operand
        }
    }

    fn relayout(&self, from: &Operand, to: &Operand) -> Result<()> {
        let count = to.count();
        let blocks = count.div_ceil(support::THREADS).min(32 * self.stream.gpu.multiprocessors);
        let call = Relayout {
            from: strided(from),
            to: strided(to),
            count: count as u64,
            element_bytes: to.dtype.size() as i32,
        };
        self.launch_support(Support::Relayout, blocks, &call)
    }

    /// Describes a usable operand to TMA, in boxes of `box_rows` tokens.
    ///
    /// TMA clips only at the end of an axis, so a packed sequence is put at the end of a very long one. The
    /// batch axis steps by tokens to the sequence's end, and a fifth axis winds the address back by the long
    /// axis's length. A neighbour's tokens then read as zeros.
    pub(super) fn tensor_map(
        &self,
        operand: &Operand,
        box_rows: usize,
        packed: bool,
    ) -> Result<TensorMap> {
        if self.is_dry() {
            return Ok(TensorMap::default());
        }
        let box_size = [(PANEL_BYTES / operand.dtype.size()) as u32, box_rows as u32];
        let [batch, tokens, heads, size] = operand.shape.map(|size| size as u64);
        let [batch_stride, token_stride, head_stride, _] =
            byte_strides(operand).map(|stride| stride as u64);
        let address = first(operand).0;
        self.stream.note_use(address);
        let mut tensor = TiledTensor {
            address,
            rank: if packed { 5 } else { 4 },
            sizes: [size, tokens, heads, batch, PACKED_AXIS + 1],
            strides: [token_stride, head_stride, batch_stride, 0],
            box_size,
            single_bytes: operand.dtype.size() == 1,
        };
        if operand.count() == 0 {
            // No axis may be empty, and whatever is read here is hidden.
            tensor = TiledTensor {
                address: self.stream.gpu.blank,
                sizes: [16, 1, 1, 1, 1],
                strides: [0; 4],
                ..tensor
            };
        } else if packed {
            (tensor.sizes[1], tensor.sizes[3]) = (PACKED_AXIS, tokens + 1);
            (tensor.strides[2], tensor.strides[3]) = (token_stride, FULL_CIRCLE - token_stride);
        }
        Ok(TensorMap { opaque: encode_tensor_map(&tensor)? })
    }
}
