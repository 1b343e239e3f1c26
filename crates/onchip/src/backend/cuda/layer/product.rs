//! Which kernels can do a matrix product on a chip, and which of them suits a call's sizes.

use onchip_plan::Target;

use super::product_shapes::{self, Shape};
use crate::backend::cuda::choose;
use crate::backend::cuda::program::Program;
use crate::error::{Result, ensure};
use crate::spec::{DeviceOptions, Tiles, WeightFormat};
use crate::tensor::DType;

/// The bytes that a multiprocessor gets from L2 in a clock, while all of them ask.
const BYTES_PER_CLOCK: f32 = 40.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Right {
    Dense { dtype: DType, depth_major: bool },
    Quantized(WeightFormat),
}

/// All that changes a product's code, but for the shape of its tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Product {
    /// Of the left operand.
    pub dtype: DType,
    /// Whether neighbours in memory are in different rows, at the same depth.
    pub left_depth_major: bool,
    pub right: Right,
    pub out_dtype: DType,
    /// Whether the results are 16-bit, in rows that TMA can write.
    pub aligned_out: bool,
    pub tiles: Tiles,
}

pub(crate) struct ProductKernel {
    pub name: String,
    pub shape: Shape,
    pub program: Program,
    /// The bytes that a block loads for one row and for one column, at one depth.
    loads: [f32; 2],
}

impl Product {
    /// One kernel for each shape of tile that fits the chip and the caller's wishes.
    pub fn kernels(&self, target: &Target, options: &DeviceOptions) -> Result<Vec<ProductKernel>> {
        let families = choose::families(target, options)?;
        let (mut kernels, mut refusals) = (Vec::<ProductKernel>::new(), Vec::new());
        for shape in product_shapes::wished(self.tiles) {
            if !families.contains(&shape.family) {
                continue;
            }
            match product_shapes::fit(self, shape, target, options.memory_reuse) {
                Ok((label, shape, program)) => kernels.push(ProductKernel {
                    name: format!("{} {} ({label})", shape.family, self.types()),
                    loads: self.loads(&shape),
                    shape,
                    program,
                }),
                Err(reason) => {
                    refusals.retain(|(family, _)| *family != shape.family);
                    refusals.push((shape.family, reason));
                }
            }
        }
        ensure!(
            !kernels.is_empty(),
            Unsupported,
            "no kernel for this product fits {}: {}",
            target.name(),
            Vec::from_iter(
                refusals.iter().map(|(family, reason)| format!("the {family} family {reason}"))
            )
            .join("; ")
        );
        Ok(kernels)
    }

    fn types(&self) -> String {
        match self.right {
            Right::Dense { dtype, .. } => format!("{} x {dtype}", self.dtype),
            Right::Quantized(format) => format!("{} x {format}", self.dtype),
        }
    }

    fn loads(&self, shape: &Shape) -> [f32; 2] {
        let right = match self.right {
            Right::Dense { dtype, .. } => dtype.size() as f32 / shape.cluster as f32,
            // Widening them takes as long as loading them wide would.
            Right::Quantized(_) if shape.is_hopper() => 2.0,
            Right::Quantized(format) => 0.25 + format.bits() as f32 / 8.0,
        };
        [self.dtype.size() as f32, right]
    }
}

impl ProductKernel {
    /// The tiles that cover a result; a cluster's count as one.
    pub fn tiles(&self, [batch, rows, columns]: [usize; 3]) -> usize {
        let Shape { rows: height, columns: width, cluster, .. } = self.shape;
        batch.saturating_mul(rows.div_ceil(height * cluster) * columns.div_ceil(width))
    }

    /// An estimate of the clocks for each step of depth: rounds of tiles, each bound by arithmetic or by loads.
    pub fn cost(&self, sizes: [usize; 3], multiprocessors: usize) -> f32 {
        let Shape { rows, columns, cluster, rate, .. } = self.shape;
        let rounds = self.tiles(sizes).saturating_mul(cluster).div_ceil(multiprocessors);
        let bytes = rows.min(sizes[1]) as f32 * self.loads[0] + columns as f32 * self.loads[1];
        let (loading, multiplying) = (bytes / BYTES_PER_CLOCK, (rows * columns) as f32 / rate);
        // The two never overlap perfectly.
        rounds as f32 * (loading.max(multiplying) + 0.1 * loading.min(multiplying))
    }
}
