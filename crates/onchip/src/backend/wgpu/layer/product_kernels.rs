//! The variants of the product kernels, and their workgroup memory.

use crate::backend::wgpu::kernels::Kernel;
use crate::backend::wgpu::shader::{
    Access, Shader, exchange, first_fit, halves, parameters, vectors,
};
use crate::backend::wgpu::tier::{Matrices, Tier};
use crate::error::{Result, ensure, error};
use crate::spec::Tiles;
use crate::tensor::DType;

pub(super) const GEMV_THREADS: usize = 128;
pub(super) const ACTIVATION_THREADS: usize = 64;
const MAX_THREADS: usize = 256;
/// The sums that one thread can keep in registers.
const MAX_SUMS: usize = 128;

parameters! {
    pub(super) struct Product {
        rows: u32,
        columns: u32,
        depth: u32,
        multiplier: f32,
        first_transposed: u32,
        second_transposed: u32,
        team_size: u32,
        code_bytes: u32,
        header_bytes: u32,
        /// From blocks to groups.
        group_shift: u32,
    }
}

/// `bits` is 0 for floats.
fn base(
    name: &'static str,
    tier: &Tier,
    threads: usize,
    main: &'static str,
    bits: usize,
    out: Access,
) -> Shader {
    Shader::new::<Product>(name, tier, threads, &[include_str!("weights.wgsl"), main])
        .write("out", out)
        .read(&["first", "second", "bias"])
        .number("BITS", bits)
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Weights {
    Floats(DType),
    Codes { bits: usize, int8_activations: bool },
}

#[derive(Debug)]
pub(crate) struct Gemv {
    pub rows: usize,
    pub weights: Weights,
}

impl Kernel for Gemv {
    fn shader(&self, tier: &Tier) -> Result<Shader> {
        let (dtype, bits, integers, traits) = match self.weights {
            Weights::Floats(dtype) => (dtype, 0, false, dtype.to_string()),
            Weights::Codes { bits, int8_activations: false } => {
                (DType::F32, bits, false, format!("int{bits}"))
            }
            Weights::Codes { bits, .. } => (DType::F32, bits, true, format!("int{bits} by int8")),
        };
        base("gemv", tier, GEMV_THREADS, include_str!("gemv.wgsl"), bits, Access::Bits)
            .describe(format!("{traits} ({} x 4)", self.rows), [self.rows, 4])
            .number("ROWS", self.rows)
            .dtype("WEIGHT_TYPE", dtype)
            .flag("INTEGERS", integers)
            .reducing()
            .plan(vec![exchange(GEMV_THREADS)])
    }
}

/// Rounds activations to 8 bits.
#[derive(Debug)]
pub(crate) struct Activations;

impl Kernel for Activations {
    fn shader(&self, tier: &Tier) -> Result<Shader> {
        let shader = Shader::new::<Product>(
            "activations",
            tier,
            ACTIVATION_THREADS,
            &[include_str!("activations.wgsl")],
        );
        Ok(shader.write("out", Access::Quads).read(&["x"]))
    }
}

#[derive(Debug)]
pub(crate) struct Gemm {
    /// Of the weights' codes; 0 for floats, whose types are read at run time.
    pub bits: usize,
    /// Present for cooperative matrices: whether each factor is transposed.
    pub matrices: Option<[bool; 2]>,
    /// Whether the result has enough large tiles to fill the GPU.
    pub large: bool,
    pub tiles: Tiles,
}

impl Kernel for Gemm {
    fn shader(&self, tier: &Tier) -> Result<Shader> {
        let Tiles { rows, columns, depth, stages, .. } = self.tiles;
        ensure!(
            stages.is_none_or(|stages| stages == 1),
            Unsupported,
            "wgpu's products keep one step in workgroup memory; leave stages open"
        );
        let matrices = tier.matrices.zip(self.matrices);
        let large = self.large && matrices.is_none_or(|(matrices, _)| matrices.size == 16);
        let shapes = [[128, 128, 32], [128, 128, 16], [64, 64, 32], [64, 64, 16], [32, 32, 16]];
        first_fit(&shapes[if large { 0 } else { 2 }..], |open| {
            let shape =
                [rows.unwrap_or(open[0]), columns.unwrap_or(open[1]), depth.unwrap_or(open[2])];
            match matrices {
                Some((matrices, transposed)) => {
                    self.with_matrices(tier, shape, matrices, transposed)
                }
                None => self.with_multiply_adds(tier, shape),
            }
        })
    }
}

impl Gemm {
    fn sized(
        shader: Shader,
        [rows, columns, depth]: [usize; 3],
        traits: &str,
        how: &str,
    ) -> Shader {
        shader
            .describe(format!("{traits} ({rows} x {columns} x {depth}{how})"), [rows, columns])
            .number("ROWS", rows)
            .number("COLUMNS", columns)
            .number("DEPTH", depth)
    }

    fn with_multiply_adds(
        &self,
        tier: &Tier,
        shape @ [rows, columns, depth]: [usize; 3],
    ) -> Result<Shader> {
        ensure!(
            self.tiles.warps.is_none(),
            Unsupported,
            "this product uses no cooperative matrices, so it has no warps; leave them open"
        );
        let threads = rows * columns / 64;
        ensure!(
            (rows | columns | depth).is_multiple_of(8) && threads <= MAX_THREADS,
            Unsupported,
            "wgpu has no tile of {rows} x {columns} x {depth}; give multiples of 8, for at most {} results",
            64 * MAX_THREADS
        );
        let traits = if self.bits == 0 { "floats".into() } else { format!("int{}", self.bits) };
        let shader =
            base("gemm", tier, threads, include_str!("gemm.wgsl"), self.bits, Access::Quads);
        Self::sized(shader, shape, &traits, "").plan(vec![
            vectors("first_tile", rows * depth / 4),
            vectors("second_tile", columns * depth / 4),
        ])
    }

    fn with_matrices(
        &self,
        tier: &Tier,
        shape @ [rows, columns, depth]: [usize; 3],
        matrices: Matrices,
        transposed: [bool; 2],
    ) -> Result<Shader> {
        let Matrices { size, widest_subgroup, .. } = matrices;
        let most = (MAX_THREADS / widest_subgroup).min(8);
        let serves = |&warps: &usize| {
            let across = warps.min(2);
            warps.is_power_of_two()
                && warps <= most
                && rows.is_multiple_of(size * warps / across)
                && columns.is_multiple_of(size * across)
                && depth.is_multiple_of(size)
                && rows * columns <= MAX_SUMS * warps * widest_subgroup
        };
        // Few warps, with large shares, load the fewest matrices.
        let warps = [4, 8, 2, 1].into_iter().map(|open| self.tiles.warps.unwrap_or(open)).find(serves).ok_or_else(|| {
            error!(
                Unsupported,
                "a tile of {rows} x {columns} x {depth} cannot be shared among these warps in {size}x{size} matrices; give multiples of {}, smaller tiles, or up to {most} warps",
                4 * size
            )
        })?;
        let tile = |name, side: usize, transposed| {
            halves(name, side * depth + 8 * if transposed { depth } else { side })
        };
        let shader = base(
            "gemm",
            tier,
            warps * widest_subgroup,
            include_str!("matrix_gemm.wgsl"),
            0,
            Access::Quads,
        );
        Self::sized(shader, shape, "f16", &format!(", {warps} warps, matrices"))
            .number("WARPS", warps)
            .number("WARPS_ACROSS", warps.min(2))
            .number("FIRST_LOADS", (rows * depth / 8).div_ceil(warps * widest_subgroup))
            .number("SECOND_LOADS", (columns * depth / 8).div_ceil(warps * widest_subgroup))
            .flag("FIRST_TRANSPOSED", transposed[0])
            .flag("SECOND_TRANSPOSED", transposed[1])
            .plan_for_matrices(
                matrices,
                vec![vectors("results", warps * size * size / 4)],
                vec![
                    tile("first_tile", rows, transposed[0]),
                    tile("second_tile", columns, transposed[1]),
                ],
            )
    }
}
