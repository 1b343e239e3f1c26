//! Matrix products, a block of the output at a time. No sum depends on where the blocks are cut.

mod activations;
mod codes;
mod dequantize;
mod integer;
mod matrix;
mod packed;
mod streamed;
#[cfg(test)]
mod tests;

use core::ops::Range;

pub use self::codes::{CodeLayout, PackedCodes};
pub use self::matrix::Matrix;
use super::piece::{self, PIECE, Piece, cut};
use crate::integers::IntegerDots;
use crate::simd::Simd;
use crate::tile::{Arena, Tile};
use crate::{Tensor, TensorMut};

/// How many bytes ahead a right factor that is read where it lies is asked for.
const AHEAD: usize = 2048;

/// `out = left * right + bias`.
#[derive(Clone, Copy, Debug)]
pub struct Product<'a> {
    /// `[M, K]`.
    pub left: Matrix<'a>,
    /// `[K, N]`.
    pub right: RightFactor<'a>,
    /// `[1, 1, N]`.
    pub bias: Option<Tensor<'a>>,
    /// `[M, 1, N]`.
    pub out: TensorMut<'a>,
}

/// The right factor of a [`Product`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum RightFactor<'a> {
    /// Floats.
    Floats(Matrix<'a>),
    /// The transpose of quantised weights `[N, K]`.
    Codes(PackedCodes<'a>),
}

/// How a product is worked out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Method {
    /// Both factors are copied to tiles of f32, which are multiplied in registers.
    Packed {
        /// How far along K a tile reaches. Over codes, a multiple of a block unless it covers all of K.
        depth: usize,
        /// Whether the left factor is first rounded as for [`Integer`](Self::Integer).
        rounded: bool,
    },
    /// The right factor is read where it lies, once for each row. It must be [dense](Matrix::is_dense).
    Streamed,
    /// The left factor is rounded to 8 bits in blocks of 32, and multiplied by codes as integers.
    Integer(IntegerDots),
}

/// A method, and the largest block of the output that one call makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Blocking {
    /// How a block is worked out.
    pub method: Method,
    /// The most rows in a block.
    pub rows: usize,
    /// The most columns in a block.
    pub columns: usize,
}

impl Blocking {
    /// The floats of scratch memory that a block needs, if the factors share a side of `depth`.
    pub fn scratch(&self, depth: usize) -> usize {
        let mut arena = Arena::measuring();
        match self.method {
            Method::Packed { depth, .. } => _ = packed::Memory::new(self, depth, &mut arena),
            Method::Streamed => _ = streamed::Memory::new(self, depth, &mut arena),
            Method::Integer(_) => _ = integer::Memory::new(self, depth, &mut arena),
        }
        arena.used()
    }
}

/// A block of a product's output.
pub(super) struct Part<'p, 'a> {
    product: &'p Product<'a>,
    blocking: &'p Blocking,
    rows: Range<usize>,
    columns: Range<usize>,
    /// K.
    depth: usize,
}

impl<'p, 'a> Part<'p, 'a> {
    pub fn new(
        product: &'p Product<'a>,
        blocking: &'p Blocking,
        rows: Range<usize>,
        columns: Range<usize>,
    ) -> Self {
        let [height, depth] = product.left.shape();
        let [right_depth, width] = match &product.right {
            RightFactor::Floats(right) => right.shape(),
            RightFactor::Codes(codes) => {
                assert!(columns.start.is_multiple_of(CodeLayout::PANEL));
                [codes.layout.depth, codes.layout.outputs]
            }
        };
        assert!(depth == right_depth && product.out.shape() == [height, 1, width]);
        assert!(rows.end <= height && rows.len() <= blocking.rows);
        assert!(columns.end <= width && columns.len() <= blocking.columns);
        Self { product, blocking, rows, columns, depth }
    }

    /// Writes `columns` of the block's rows, from the start of each row of `sums`.
    #[inline(never)]
    fn finish<S: Simd>(&self, s: S, sums: &mut Tile<'_>, columns: Range<usize>) {
        let Product { right, bias, out, .. } = self.product;
        let multiplier = if let RightFactor::Codes(codes) = right { codes.multiplier } else { 1.0 };
        let mut bias = bias.as_ref().map(|bias| (bias, Piece::new()));
        s.enter(
            #[inline(always)]
            || {
                for part in cut(columns.clone(), PIECE) {
                    if let Some((from, bias)) = &mut bias {
                        bias.load(s, from, (0, 0), &part);
                    }
                    for (index, row) in self.rows.clone().enumerate() {
                        let sums = &mut sums.row_mut(index)[part.start - columns.start..];
                        if multiplier != 1.0 || bias.is_some() {
                            for at in s.steps(part.len()) {
                                let bias = bias.as_ref().map_or(
                                    s.zero(),
                                    #[inline(always)]
                                    |(_, bias)| bias.vector(s, at),
                                );
                                s.store(
                                    sums,
                                    at,
                                    s.mul_add(s.load(sums, at), s.splat(multiplier), bias),
                                );
                            }
                        }
                        piece::write(s, out, (row, 0), part.start, &sums[..part.len()]);
                    }
                }
            },
        );
    }
}
