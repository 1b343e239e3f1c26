//! The steps of a matrix product.

use super::operands::{is_usable, rows, strided};
use super::problem::optional;
use super::queue::{Queue, check_blocks};
use crate::backend::cuda::kernels::Loadable;
use crate::backend::cuda::layer::packing::{HEADER_BYTES, STRIP, strip_bytes};
use crate::backend::cuda::layer::{Product, ProductKernel, Right};
use crate::backend::cuda::parameters::{
    HopperProduct, Pointer, ProductResults, Rows, TensorMap, TiledProduct,
};
use crate::error::Result;
use crate::spec::Tiles;
use crate::spec::call::Operand;
use crate::spec::layer::{MatMul, PackedWeights, QuantizedLinear};
use crate::tensor::DType;

/// An operand as `[outer, line, inner, place in the line]`, the order that attention's tensors have.
#[derive(Clone, Copy)]
struct Lines {
    operand: Operand,
    /// Whether a line runs across the rows or columns, rather than along the depth.
    depth_major: bool,
}

impl Lines {
    /// Of an operand with its depth on `depth_axis`. It is read in whichever direction is contiguous.
    fn new(operand: &Operand, depth_axis: usize, may_be_depth_major: bool) -> Self {
        let side = 5 - depth_axis;
        let depth_major =
            may_be_depth_major && operand.strides[side] == 1 && operand.strides[depth_axis] != 1;
        let [line, place] = if depth_major { [depth_axis, side] } else { [side, depth_axis] };
        let axes = [0, line, 1, place];
        let (shape, strides) =
            (axes.map(|axis| operand.shape[axis]), axes.map(|axis| operand.strides[axis]));
        Self { operand: Operand { shape, strides, ..*operand }, depth_major }
    }
}

#[derive(Clone, Copy)]
enum Factor {
    Dense(Lines),
    Quantized(PackedWeights),
}

/// A product of either kind, as the kernels see it.
pub(crate) struct ProductCall {
    left: Lines,
    right: Factor,
    depth: usize,
    bias: Option<Operand>,
    out: Operand,
    tiles: Tiles,
}

impl ProductCall {
    pub fn dense(call: &MatMul) -> Self {
        let (left, right) =
            (Lines::new(&call.a, 3, true), Factor::Dense(Lines::new(&call.b, 2, true)));
        let MatMul { bias, out, tiles, .. } = *call;
        Self { left, right, depth: call.a.shape[3], bias, out, tiles }
    }

    pub fn quantized(call: &QuantizedLinear) -> Self {
        let (left, right) = (Lines::new(&call.x, 3, false), Factor::Quantized(call.weights));
        let QuantizedLinear { bias, out, tiles, .. } = *call;
        Self { left, right, depth: call.x.shape[3], bias, out, tiles }
    }

    pub fn spec(&self) -> Product {
        Product {
            dtype: self.left.operand.dtype,
            left_depth_major: self.left.depth_major,
            right: match self.right {
                Factor::Dense(Lines { operand, depth_major }) => {
                    Right::Dense { dtype: operand.dtype, depth_major }
                }
                Factor::Quantized(weights) => Right::Quantized(weights.format),
            },
            out_dtype: self.out.dtype,
            aligned_out: self.out.dtype != DType::F32 && is_usable(&self.out_lines()),
            tiles: self.tiles,
        }
    }

    /// The batch, rows and columns of the result.
    pub fn sizes(&self) -> [usize; 3] {
        let [outer, inner, rows, columns] = self.out.shape;
        [outer * inner, rows, columns]
    }

    fn out_lines(&self) -> Operand {
        Lines::new(&self.out, 3, false).operand
    }

    pub fn launch(
        &self,
        queue: &mut Queue<'_>,
        kernel: &ProductKernel,
        loadable: &Loadable,
    ) -> Result<()> {
        let gpu = queue.stream.gpu;
        let function = queue.kernels.early(loadable, &kernel.program)?;
        if self.out.count() == 0 {
            return Ok(());
        }
        let mut results = ProductResults {
            out: strided(&self.out),
            bias: optional(&self.bias, gpu),
            rows: self.out.shape[2] as i32,
            columns: self.out.shape[3] as i32,
            depth: self.depth as i32,
            multiplier: 1.0,
        };
        let mut usable = |lines: Lines| -> Result<Lines> {
            let mut operand = queue.input(&lines.operand)?;
            // An axis that broadcasts has stride 0.
            (operand.shape[0], operand.shape[2]) = (self.out.shape[0], self.out.shape[1]);
            Ok(Lines { operand, ..lines })
        };
        let left = usable(self.left)?;
        let (right, right_rows) = match self.right {
            Factor::Dense(lines) => {
                usable(lines).map(|lines| (Some(lines), rows(&lines.operand)))?
            }
            Factor::Quantized(weights) => {
                results.multiplier = weights.multiplier;
                let strips = Rows {
                    first: Pointer::new((weights.bytes.first.addr() + HEADER_BYTES) as u64),
                    token_stride: strip_bytes(weights.format, self.depth) as i64,
                    ..Rows::default()
                };
                (None, strips)
            }
        };
        let (shape, tiles) = (kernel.shape, kernel.tiles(self.sizes()));
        if !shape.is_hopper() {
            let [batch, height, width] = self.sizes();
            let bytes = right.map_or(width / STRIP * right_rows.token_stride as usize, |right| {
                (width * self.depth).saturating_mul(right.operand.dtype.size())
            });
            let reads_once = batch == 1 && height <= shape.rows;
            let call = TiledProduct {
                left: rows(&left.operand),
                right: right_rows,
                results,
                right_evicts_first: (reads_once && gpu.should_evict_first(bytes)).into(),
            };
            return queue.launch(function, [tiles, 1], &call);
        }

        let map = |lines: Lines, side: usize| {
            let height = if lines.depth_major { shape.depth } else { side };
            queue.tensor_map(&lines.operand, height, false)
        };
        let call = HopperProduct {
            left: map(left, shape.rows)?,
            right: (right.map(|right| map(right, shape.columns / shape.cluster)))
                .transpose()?
                .unwrap_or_default(),
            out: match self.spec().aligned_out {
                true => queue.tensor_map(&self.out_lines(), 16, false)?,
                false => TensorMap::default(),
            },
            weights: right_rows,
            results,
            tiles: check_blocks(tiles)?,
        };
        let blocks = tiles.min(gpu.multiprocessors / shape.cluster) * shape.cluster;
        queue.launch(function.in_clusters(shape.cluster), [blocks, 1], &call)
    }
}
