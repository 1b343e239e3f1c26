//! The shapes of tile that `hopper_product.cu` and `tiled_product.cu` take, and what each declares.

use onchip_plan::{Buffer, Swizzle, Target, Tensor};

use super::packing::{STRIP, UNIT, group_bytes};
use super::product::{Product, Right};
use crate::backend::cuda::hopper::{GROUP_ROWS, PANEL_COLUMNS, ring, wgmma_wrappers};
use crate::backend::cuda::mma::{LINE_BYTES, WARP_THREADS};
use crate::backend::cuda::pass::{CHUNK_BYTES, element};
use crate::backend::cuda::program::{Block, Declarations, Program, Source, fit_block};
use crate::backend::type_codes::type_code;
use crate::spec::{Tiles, WeightFormat};
use crate::tensor::DType;

const HOPPER: Source = Source { name: "hopper_product", text: include_str!("hopper_product.cu") };
const TILED: Source = Source { name: "tiled_product", text: include_str!("tiled_product.cu") };

const MOST_STAGES: usize = 8;
/// The rows and columns that one warp of the `mma` family may take, best first.
const WARP_TILES: [(usize, usize); 7] =
    [(64, 32), (32, 64), (32, 32), (16, 64), (16, 32), (16, 16), (64, 64)];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Shape {
    pub family: &'static str,
    pub rows: usize,
    pub columns: usize,
    /// 0 until the shape is fitted.
    pub depth: usize,
    /// Blocks that share their loads of the right operand.
    pub cluster: usize,
    /// The multiply-adds that a multiprocessor does in a clock; 0 until the shape is fitted.
    pub rate: f32,
}

const fn shape(family: &'static str, rows: usize, columns: usize, cluster: usize) -> Shape {
    Shape { family, rows, columns, depth: 0, cluster, rate: 0.0 }
}

const SHAPES: [Shape; 14] = [
    shape("hopper", 128, 256, 2),
    shape("hopper", 128, 256, 1),
    shape("hopper", 128, 128, 2),
    shape("hopper", 128, 128, 1),
    shape("hopper", 64, 128, 1),
    shape("hopper", 64, 64, 1),
    shape("mma", 128, 128, 1),
    shape("mma", 64, 128, 1),
    shape("mma", 64, 64, 1),
    shape("mma", 64, 32, 1),
    shape("mma", 32, 128, 1),
    shape("mma", 32, 32, 1),
    shape("mma", 16, 64, 1),
    shape("mma", 16, 32, 1),
];

impl Shape {
    pub fn is_hopper(&self) -> bool {
        self.family == "hopper"
    }
}

/// The shapes, with the rows and columns that the caller has set.
pub(super) fn wished(tiles: Tiles) -> Vec<Shape> {
    let mut shapes = Vec::new();
    for shape in SHAPES {
        let (rows, columns) =
            (tiles.rows.unwrap_or(shape.rows), tiles.columns.unwrap_or(shape.columns));
        let shape = Shape { rows, columns, ..shape };
        if !shapes.contains(&shape) {
            shapes.push(shape);
        }
    }
    shapes
}

/// One way to build a shape's kernel, but for its number of stages.
struct Build {
    source: Source,
    shape: Shape,
    warps: usize,
    /// Blocks on a multiprocessor and the stages that they may have, best first.
    sizes: Vec<(usize, usize)>,
    declarations: Declarations,
    buffers: Box<dyn Fn(usize) -> Vec<Buffer>>,
}

/// The kernel with the most stages that fit, and words for it; or else what is wrong, after "the family".
pub(super) fn fit(
    product: &Product,
    shape: Shape,
    target: &Target,
    memory_reuse: bool,
) -> Result<(String, Shape, Program), String> {
    if product.tiles.stages.is_some_and(|stages| !(2..=2 * MOST_STAGES).contains(&stages)) {
        return Err(format!("takes 2 to {} stages", 2 * MOST_STAGES));
    }
    let build = if shape.is_hopper() { hopper(product, shape) } else { tiled(product, shape) }?;
    let Shape { rows, columns, depth, cluster, .. } = build.shape;
    let loaders = if shape.is_hopper() { 4 } else { 0 };
    let mut refusal = String::new();
    for &(resident, stages) in &build.sizes {
        let stages = product.tiles.stages.unwrap_or(stages);
        let block = Block { threads: (build.warps + loaders) * WARP_THREADS, resident };
        let pairs = if cluster > 1 { ", in pairs" } else { "" };
        let label =
            format!("{rows}x{columns}x{depth}, {stages} stages, {} warps{pairs}", build.warps);
        match fit_block(target, block, (build.buffers)(stages), memory_reuse) {
            Ok(plan) => {
                let declarations = declare(product, &build);
                return Ok((
                    label,
                    build.shape,
                    Program::new(build.source, block, &declarations, plan),
                ));
            }
            Err(reason) => refusal = format!("at {label} {reason}"),
        }
    }
    Err(refusal)
}

fn declare(product: &Product, build: &Build) -> Declarations {
    let (right_dtype, right_depth_major, format) = match product.right {
        Right::Dense { dtype, depth_major } => (dtype, depth_major, None),
        Right::Quantized(format) => (product.dtype, false, Some(format)),
    };
    let weights = format.unwrap_or(WeightFormat::int8());
    (build.declarations.clone())
        .int("DTYPE", type_code(product.dtype))
        .int("ELEMENT_BYTES", product.dtype.size())
        .int("RIGHT_DTYPE", type_code(right_dtype))
        .int("ROWS", build.shape.rows)
        .int("COLUMNS", build.shape.columns)
        .int("DEPTH", build.shape.depth)
        .flag("LEFT_DEPTH_MAJOR", product.left_depth_major)
        .flag("RIGHT_DEPTH_MAJOR", right_depth_major)
        .flag("QUANTIZED", format.is_some())
        .int("BITS", weights.bits())
        .int("GROUP", weights.group_size())
        .flag("ZERO_POINT", weights.has_zero_point())
}

fn hopper(&product: &Product, shape: Shape) -> Result<Build, String> {
    let Shape { rows, columns, cluster, .. } = shape;
    let quantized = matches!(product.right, Right::Quantized(_));
    let (depth, warps) = (product.tiles.depth.unwrap_or(PANEL_COLUMNS), rows / 16);
    let most_depth = if quantized && columns > 128 { 64 } else { 128 };
    if product.dtype == DType::F32 {
        return Err("takes f16 and bf16".into());
    }
    if ![GROUP_ROWS, 2 * GROUP_ROWS].contains(&rows)
        || !columns.is_multiple_of(cluster * PANEL_COLUMNS)
        || columns > 256
        || !depth.is_multiple_of(PANEL_COLUMNS)
        || depth > most_depth
        || product.tiles.warps.is_some_and(|wished| wished != warps)
        || quantized && cluster > 1
    {
        return Err(format!(
            "takes 64 or 128 rows with a warp for each 16, up to 256 columns and a depth of up to {most_depth}, both in steps of 64"
        ));
    }
    let tile = move |height: usize, width: usize| {
        Tensor::new(element(product.dtype), [height as u64, width as u64]).swizzle(Swizzle::B128)
    };
    let buffers = move |stages| {
        let staged = if product.aligned_out { 16 } else { 0 };
        let mut buffers = ring("left", tile(rows, depth), stages).to_vec();
        buffers.push(Buffer::new("right", tile(columns, depth)).stages(stages as u64));
        buffers.push(Buffer::new("out", tile(staged, PANEL_COLUMNS)).stages(2 * warps as u64));
        buffers
    };
    Ok(Build {
        source: HOPPER,
        shape: Shape { depth, rate: 2048.0, ..shape },
        warps,
        sizes: (2..=MOST_STAGES).rev().map(|stages| (1, stages)).collect(),
        declarations: Declarations::default()
            .int("CLUSTER", cluster)
            .flag("FP8_PRODUCTS", false)
            .flag("STAGED", product.aligned_out)
            .int("OUT_DTYPE", type_code(product.out_dtype))
            .text(wgmma_wrappers(product.dtype, columns)),
        buffers: Box::new(buffers),
    })
}

fn tiled(&product: &Product, shape: Shape) -> Result<Build, String> {
    let Shape { rows, columns, .. } = shape;
    let wide = product.dtype == DType::F32;
    let (step, group, bits) = match product.right {
        Right::Dense { dtype, .. } => (if wide { 8 } else { 16 }, 1, dtype.bits()),
        Right::Quantized(format) => (UNIT, format.group_size(), format.bits()),
    };
    let quantized = group > 1;
    // These two are quicker with fewer warps that each have more to do.
    let few_warps = !wide && (rows, columns) == if quantized { (16, 64) } else { (128, 128) };
    let warps = product.tiles.warps.unwrap_or(if few_warps { 4 } else { 8 });
    // A stage brings in about 16 KiB of the right operand, and no more of the left.
    let widest_bits = (columns * bits).max(rows * product.dtype.bits());
    let usual_depth = ((8 << 14) / widest_bits).next_power_of_two().min(512);
    let arrange = |&(height, width): &(usize, usize)| {
        let members = rows / height * (columns / width);
        let divides = rows.is_multiple_of(height)
            && columns.is_multiple_of(width)
            && warps.is_multiple_of(members);
        let held = height * width / WARP_THREADS
            + match (quantized, wide) {
                (true, true) => 2 * height,
                (true, false) if height == 16 => group / 4,
                _ => height / 2 + usize::from(wide) * width,
            };
        let teams = divides.then(|| warps / members)?;
        let grain = if group.is_multiple_of(teams * step) { group } else { teams * step };
        let depth = product
            .tiles
            .depth
            .unwrap_or(usual_depth.min(group.max(64) * teams).next_multiple_of(grain));
        let whole = depth.is_multiple_of(teams * step) && depth.is_multiple_of(group);
        (whole && held + 48 <= registers(warps, 1)).then_some((height, width, teams, depth, held))
    };
    let arranged = WARP_TILES.iter().find_map(arrange);
    let (warp_rows, warp_columns, teams, depth, held) = arranged
        .filter(|&(.., depth, _)| warps <= 16 && depth <= 1024)
        .ok_or(format!(
            "takes up to 16 warps that share the tile evenly, each with 16, 32 or 64 of its rows and columns and a multiple of {step} of a depth of up to 1024{}",
            if quantized { format!(" in whole groups of {group}") } else { String::new() }
        ))?;

    let buffers = move |stages: usize| {
        let right_bytes = match product.right {
            Right::Dense { dtype, .. } => columns * depth * dtype.size(),
            Right::Quantized(format) => columns / STRIP * (depth / group) * group_bytes(format),
        };
        let staged = |name, bytes: usize| {
            Buffer::bytes(name, bytes as u64).align(LINE_BYTES).stages(stages as u64).live(0..1)
        };
        let sums = Buffer::bytes("team_sums", (rows * (columns + 8) * size_of::<f32>()) as u64);
        vec![
            staged("left", rows * depth * product.dtype.size()),
            staged("right", right_bytes),
            sums.align(CHUNK_BYTES as u64).stages(teams as u64).live(1..2),
        ]
    };
    let two_fit = held + 48 <= registers(warps, 2);
    let sizes = [(2, 5), (2, 4), (2, 3), (1, 5), (1, 4), (1, 3), (1, 2)];
    let rate = match (wide, quantized) {
        (true, false) => 80.0,
        (true, true) => 250.0,
        (false, true) => 900.0,
        (false, false) => 1100.0,
    };
    Ok(Build {
        source: TILED,
        shape: Shape { depth, rate, ..shape },
        warps,
        sizes: sizes.into_iter().filter(|&(resident, _)| resident == 1 || two_fit).collect(),
        declarations: Declarations::default()
            .int("WARP_ROWS", warp_rows)
            .int("WARP_COLUMNS", warp_columns)
            .int("TEAMS", teams),
        buffers: Box::new(buffers),
    })
}

/// What a thread may have when `resident` blocks share a multiprocessor.
fn registers(warps: usize, resident: usize) -> usize {
    ((1 << 16) / (warps * WARP_THREADS * resident)).min(255)
}
