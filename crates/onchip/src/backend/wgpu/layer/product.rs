//! The steps of a product, with dense weights or quantised ones.

use std::sync::Arc;

use super::product_kernels::{
    ACTIVATION_THREADS, Activations, GEMV_THREADS, Gemm, Gemv, Product, Weights,
};
use super::weights::Layout;
use crate::backend::wgpu::launch::{Follow, Grid, ROW_MAJOR, Steps, Use, is_aligned, permuted};
use crate::backend::wgpu::runtime::Pipeline;
use crate::error::{Result, ensure};
use crate::spec::Tiles;
use crate::spec::call::Operand;
use crate::spec::layer::{MatMul, QuantizedLinear};
use crate::tensor::DType;

/// Up to here, reading the weights once for every four rows is faster than a tile that is mostly empty.
const MAX_GEMV_ROWS: usize = 16;
/// The most rows of a tensor that a workgroup needs at once, unless the caller's tiles say otherwise.
const TILE_SIDE: usize = 128;
const SWAP_LAST: [usize; 4] = [0, 1, 3, 2];

/// A factor with aligned rows: `[.., side, K]`, or `[.., K, side]` if transposed.
#[derive(Clone, Copy)]
struct Factor {
    rows: Operand,
    transposed: bool,
}

impl Factor {
    /// Takes `[.., side, K]`.
    fn new(steps: &mut Steps<'_, '_>, factor: Operand, may_transpose: bool) -> Result<Self> {
        let (part, swapped) = ([1, 1, TILE_SIDE, factor.shape[3]], permuted(factor, SWAP_LAST));
        if may_transpose
            && !is_aligned(&factor)
            && is_aligned(&swapped)
            && steps.is_compact(&factor, part)
        {
            return Ok(Self { rows: swapped, transposed: true });
        }
        Ok(Self { rows: steps.readable(factor, part, ROW_MAJOR)?, transposed: false })
    }

    fn used(&self, name: &'static str, side: Follow) -> Use {
        let [third, last] =
            if self.transposed { [Follow::Whole, side] } else { [side, Follow::Whole] };
        Use::new(name, self.rows, [Follow::axis(0), Follow::axis(1), third, last])
    }
}

struct Job {
    call: Product,
    /// `[.., M, K]`, as given.
    first: Operand,
    second: Factor,
    weights: Weights,
    bias: Option<Operand>,
    out: Operand,
    tiles: Tiles,
}

fn sizes(first: &Operand, out: &Operand) -> Product {
    let (rows, columns, depth) = (out.shape[2] as u32, out.shape[3] as u32, first.shape[3] as u32);
    Product { rows, columns, depth, multiplier: 1.0, ..Product::default() }
}

pub(crate) fn matmul(steps: &mut Steps<'_, '_>, call: &MatMul) -> Result<Arc<Pipeline>> {
    let &MatMul { a, b, bias, out, tiles, .. } = call;
    let second = Factor::new(steps, permuted(b, SWAP_LAST), true)?;
    Job {
        call: sizes(&a, &out),
        first: a,
        second,
        weights: Weights::Floats(b.dtype),
        bias,
        out,
        tiles,
    }
    .run(steps)
}

pub(crate) fn quantized_linear(
    steps: &mut Steps<'_, '_>,
    call: &QuantizedLinear,
) -> Result<Arc<Pipeline>> {
    let &QuantizedLinear { x, weights, bias, out, int8_activations, tiles, .. } = call;
    let ([outputs, depth], format) = (weights.shape, weights.format);
    let layout = Layout::new(format, depth);
    let (shape, strides) =
        ([1, 1, outputs, layout.row_bytes], [0, 0, layout.row_bytes as isize, 1]);
    let call = Product {
        multiplier: weights.multiplier,
        code_bytes: layout.code_bytes as u32,
        header_bytes: layout.header_bytes as u32,
        group_shift: (format.group_size() / 32).ilog2(),
        ..sizes(&x, &out)
    };
    let second = Factor { rows: Operand { shape, strides, ..weights.bytes }, transposed: false };
    let weights = Weights::Codes { bits: format.bits(), int8_activations };
    Job { call, first: x, second, weights, bias, out, tiles }.run(steps)
}

impl Job {
    fn run(&self, steps: &mut Steps<'_, '_>) -> Result<Arc<Pipeline>> {
        let open = self.tiles == Tiles::new();
        if matches!(self.weights, Weights::Codes { int8_activations: true, .. }) {
            ensure!(
                open,
                Unsupported,
                "wgpu's kernel for int8 activations has no tiles to set; leave them open"
            );
            let first = self.round_activations(steps)?;
            return self.gemv(steps, first);
        }
        let few_rows = open && self.out.shape[2] <= MAX_GEMV_ROWS && !self.second.transposed;
        let first = Factor::new(steps, self.first, !few_rows)?;
        if few_rows { self.gemv(steps, first) } else { self.gemm(steps, first) }
    }

    fn round_activations(&self, steps: &mut Steps<'_, '_>) -> Result<Factor> {
        let [outer, inner, rows, depth] = self.first.shape;
        let (x, blocks) =
            (steps.readable(self.first, [1, 1, 1, depth], ROW_MAJOR)?, depth.div_ceil(32));
        let rounded = steps.take(DType::I32, [outer, inner, rows, 12 * blocks], ROW_MAJOR)?;
        let grid =
            Grid::new([outer, inner, rows, blocks], 1024).cells_per_group(ACTIVATION_THREADS);
        let uses = [Use::new("out", rounded, Follow::ROWS), Use::new("x", x, Follow::ROWS)];
        steps.launch(&*steps.kernels.get(&Activations)?, grid, &self.call, &uses)?;
        Ok(Factor { rows: rounded, transposed: false })
    }

    fn uses(&self, first: Factor, out: Operand, rows: Follow, columns: Follow) -> [Use; 4] {
        [
            Use::new("out", out, [Follow::axis(0), Follow::axis(1), rows, columns]),
            first.used("first", rows),
            self.second.used("second", columns),
            Use::new("bias", self.bias, [Follow::Whole, Follow::Whole, Follow::Whole, columns]),
        ]
    }

    fn gemv(&self, steps: &mut Steps<'_, '_>, first: Factor) -> Result<Arc<Pipeline>> {
        let ([outer, inner, rows, columns], depth) = (self.out.shape, self.call.depth as usize);
        let height = if rows == 1 { 1 } else { 4 };
        let pipeline = steps.kernels.get(&Gemv { rows: height, weights: self.weights })?;
        // Teams are as wide as it takes to fill the GPU, and eight threads read a whole line of its cache.
        let turns = depth.div_ceil(if matches!(self.weights, Weights::Floats(_)) { 8 } else { 32 });
        let filling =
            steps.kernels.gpu.offer.class.workgroups() * GEMV_THREADS / columns.div_ceil(4).max(1);
        let team_size = filling.max(8).min(turns).clamp(4, GEMV_THREADS).next_power_of_two();

        let extent = [outer, inner, columns.div_ceil(4), rows.div_ceil(height)];
        let grid =
            Grid::new(extent, 4 * depth * (height + 2)).cells_per_group(GEMV_THREADS / team_size);
        let out = steps.writable_if(
            steps.is_compact(&self.out, [1, 1, height, 4]),
            self.out,
            ROW_MAJOR,
        )?;
        let uses = self.uses(first, out, Follow::tiles(3, height), Follow::tiles(2, 4));
        steps.launch(
            &pipeline,
            grid,
            &Product { team_size: team_size as u32, ..self.call },
            &uses,
        )?;
        steps.deliver(out, self.out)?;
        Ok(pipeline)
    }

    fn gemm(&self, steps: &mut Steps<'_, '_>, first: Factor) -> Result<Arc<Pipeline>> {
        let ([outer, inner, rows, columns], tier) = (self.out.shape, &steps.kernels.tier);
        let transposed = [first.transposed, self.second.transposed];
        let halves =
            self.first.dtype == DType::F16 && matches!(self.weights, Weights::Floats(DType::F16));
        let filling = TILE_SIDE * TILE_SIDE * steps.kernels.gpu.offer.class.workgroups() / 16;
        let pipeline = steps.kernels.get(&Gemm {
            bits: if let Weights::Codes { bits, .. } = self.weights { bits } else { 0 },
            matrices: (halves && tier.matrices.is_some()).then_some(transposed),
            large: rows.min(columns) >= TILE_SIDE && self.out.count() >= filling,
            tiles: self.tiles,
        })?;
        let [height, width] = pipeline.shader.tile;
        let out = steps.writable(self.out, [1, 1, height, width], ROW_MAJOR)?;
        let extent = [outer, inner, rows.div_ceil(height), columns.div_ceil(width)];
        let grid = Grid::new(extent, height * width * (self.call.depth as usize + 32));
        let [first_transposed, second_transposed] = transposed.map(u32::from);
        let uses = self.uses(first, out, Follow::tiles(2, height), Follow::tiles(3, width));
        steps.launch(
            &pipeline,
            grid,
            &Product { first_transposed, second_transposed, ..self.call },
            &uses,
        )?;
        steps.deliver(out, self.out)?;
        Ok(pipeline)
    }
}
