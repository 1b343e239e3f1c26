//! The main kernels' variants and their workgroup memory.
//!
//! Head sizes, the types of queries and results, and which options are present are read at run time, so a few
//! variants serve every call.

use onchip_plan::Buffer;

use super::problem::Problem;
use crate::backend::wgpu::kernels::Kernel;
use crate::backend::wgpu::shader::{Access, ROPE, Shader, exchange, first_fit, halves, vectors};
use crate::backend::wgpu::tier::Tier;
use crate::error::Result;
use crate::spec::AttentionSpec;
use crate::tensor::DType;

pub(super) const SEQUENCES: &str = include_str!("sequences.wgsl");
pub(super) const HIDDEN: &str = include_str!("hidden.wgsl");
pub(super) const PAGES: &str = include_str!("pages.wgsl");
pub(super) const SCORES: &str = include_str!("scores.wgsl");
pub(super) const FRAGMENTS: &str = include_str!("fragments.wgsl");
pub(super) const PRODUCTS: &str = include_str!("products.wgsl");
pub(super) const GRADIENTS: &str = include_str!("gradients.wgsl");
pub(super) const BLOCKS: &str = include_str!("blocks.wgsl");
pub(super) const TURNED: &str = include_str!("turned.wgsl");
const TILES: &str = include_str!("tiles.wgsl");
const STORED: &str = include_str!("stored.wgsl");

/// The other side's rows in one step of a tile.
pub(super) const COLUMNS: usize = 32;
/// A thread sums one octet of each chunk.
const CHUNK: usize = 64;
const MAX_CHUNKS: usize = 2;
const DECODE_THREADS: usize = 128;
/// With more rows of queries to a KV head, tiles are faster than reading the keys again and again.
const MAX_DECODE_ROWS: usize = 16;
/// The rows of a decode tile, each with the widest head whose queries are kept in workgroup memory.
const DECODE_SHAPES: [(usize, usize); 2] = [(4, 576), (8, 256)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Method {
    Decode { rows: usize },
    Tiles { chunks: usize, matrices: bool },
}

/// The chunks of sums that a tile holds, and whether it uses matrices. `halves` says that every operand can be
/// held in f16.
fn tiles(spec: &AttentionSpec, tier: &Tier, halves: bool) -> (usize, bool) {
    let chunks = spec.head_dim.max(spec.value_dim).div_ceil(CHUNK);
    (chunks.min(MAX_CHUNKS), tier.matrices.is_some() && halves && chunks <= MAX_CHUNKS)
}

/// Whether it needs more than the scale, the band and rows of whole octets.
fn is_general(spec: &AttentionSpec) -> bool {
    let options = spec.softcap || spec.bias.is_some() || spec.mask || spec.alibi || spec.dropout;
    options || !(spec.head_dim | spec.value_dim).is_multiple_of(8)
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Forward {
    pub method: Method,
    /// The type of the keys' and values' codes.
    pub code: DType,
    pub general: bool,
}

impl Forward {
    /// `rows` counts a sequence's queries for one KV head. With `factors`, queries may pass f16's range.
    pub fn new(spec: &AttentionSpec, tier: &Tier, rows: usize, factors: bool) -> Self {
        let code = spec.kv_format.map_or(spec.dtype, |format| format.code_dtype());
        // A batch-invariant call gets one kernel whatever its rows.
        let rows = if spec.batch_invariant { MAX_DECODE_ROWS } else { rows };
        let mut shapes = DECODE_SHAPES.into_iter().filter(|&(_, widest)| spec.head_dim <= widest);
        let shape = if rows <= DECODE_SHAPES[0].0 { shapes.next() } else { shapes.next_back() };
        let halves = [code, spec.dtype] == [DType::F16; 2] && !factors && !spec.batch_invariant;
        let (chunks, matrices) = tiles(spec, tier, halves);
        let method = match shape.filter(|_| rows <= MAX_DECODE_ROWS) {
            Some((rows, _)) => Method::Decode { rows },
            None => Method::Tiles { chunks, matrices },
        };
        Self { method, code, general: is_general(spec) }
    }

    /// Whether it turns, rotates and multiplies its queries by itself, and takes them in any strides.
    pub fn prepares_queries(&self) -> bool {
        matches!(self.method, Method::Decode { .. })
    }

    fn base(&self, name: &'static str, tier: &Tier, threads: usize, main: &'static str) -> Shader {
        let sources = [SEQUENCES, HIDDEN, SCORES, TILES, PAGES, STORED, main];
        Shader::new::<Problem>(name, tier, threads, &sources)
            .write("out", Access::Quads)
            .write("lse", Access::Words)
            .read(&["q", "k", "v"])
            .read_if(!self.code.is_float(), &["k_scales", "v_scales"])
            .read_if(self.general, &["bias", "mask"])
            .read(&["table", "lengths", "query_offsets", "key_offsets"])
            .read_if(self.general, &["slopes", "salts"])
            .dtype("CODE", self.code)
            .flag("GENERAL", self.general)
            .reducing()
    }
}

impl Kernel for Forward {
    fn shader(&self, tier: &Tier) -> Result<Shader> {
        let traits = traits(self.code, self.general);
        let rows = match self.method {
            Method::Decode { rows } => rows,
            Method::Tiles { chunks, matrices } => {
                let base =
                    |threads| self.base("forward", tier, threads, include_str!("forward.wgsl"));
                return tiled(base, &traits, chunks, matrices, 1);
            }
        };
        let widest = DECODE_SHAPES.iter().find(|shape| shape.0 == rows).map_or(0, |shape| shape.1);
        // The steps: scoring, the softmax, the values, and after the loop the sum of the teams.
        let buffers = vec![
            vectors("queries", rows * widest / 4).live(0..3),
            exchange(DECODE_THREADS).live(0..4).gap(2..3),
            vectors("weights", DECODE_THREADS * rows / 4).live(2..3),
            vectors("places", DECODE_THREADS).live(0..3),
            vectors("teams", 2 * DECODE_THREADS).live(4..5),
        ];
        self.base("decode", tier, DECODE_THREADS, include_str!("decode.wgsl"))
            .describe(format!("{traits} ({rows} x {DECODE_THREADS})"), [rows, usize::MAX])
            .read(&["q_factor", "k_factor"])
            .source(ROPE)
            .source(BLOCKS)
            .source(TURNED)
            .number("ROWS", rows)
            .plan(buffers)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Backward {
    pub chunks: usize,
    pub matrices: bool,
    pub dtype: DType,
    pub general: bool,
}

impl Backward {
    pub fn new(spec: &AttentionSpec, tier: &Tier) -> Self {
        let (chunks, matrices) = tiles(spec, tier, spec.dtype == DType::F16);
        Self { chunks, matrices, dtype: spec.dtype, general: is_general(spec) }
    }
}

impl Kernel for Backward {
    fn shader(&self, tier: &Tier) -> Result<Shader> {
        let sources = [SEQUENCES, HIDDEN, SCORES, TILES, GRADIENTS, include_str!("backward.wgsl")];
        let base = |threads| {
            Shader::new::<Problem>("backward", tier, threads, &sources)
                .write("gradient", Access::Quads)
                .read(&["own", "other", "own_second", "other_second", "summed", "statistics"])
                .read_if(self.general, &["bias", "mask", "slopes", "salts"])
                .read(&["query_offsets", "key_offsets"])
                .read_if(false, &["lengths"])
                .dtype("DTYPE", self.dtype)
                .flag("GENERAL", self.general)
        };
        tiled(base, &traits(self.dtype, self.general), self.chunks, self.matrices, 2)
    }
}

fn traits(dtype: DType, general: bool) -> String {
    format!("{dtype}{}", if general { " with options" } else { "" })
}

/// What `products.wgsl` keeps in workgroup memory, during step 0.
pub(super) fn product_buffers(rows: usize) -> [Buffer; 2] {
    [vectors("own_tile", 9 * rows).live(0..1), vectors("other_tile", 9 * COLUMNS).live(0..1)]
}

/// The tallest tile that fits. With matrices, `held` operands of its rows stay in registers.
fn tiled(
    base: impl Fn(usize) -> Shader,
    traits: &str,
    chunks: usize,
    matrices: bool,
    held: usize,
) -> Result<Shader> {
    first_fit([64, 32], |rows| {
        let (threads, depth) = (2 * rows, chunks * CHUNK);
        let shader = base(threads).source(FRAGMENTS).number("ROWS", rows).number("CHUNKS", chunks);
        let describe = |shader: Shader, how| {
            shader.describe(format!("{traits} ({rows} x {COLUMNS} x {depth}{how})"), [rows, depth])
        };
        // The steps: the products, the softmax, and the weighted sums.
        let meeting = exchange(threads).live(1..2);
        let Some(matrices) = shader.tier.matrices.filter(|_| matrices) else {
            let sums = [
                vectors("weights", rows / 4 * COLUMNS),
                vectors("weighed_tile", COLUMNS * CHUNK / 4),
            ];
            let buffers = product_buffers(rows)
                .into_iter()
                .chain([meeting])
                .chain(sums.map(|buffer| buffer.live(2..3)));
            return describe(shader, "")
                .source(PRODUCTS)
                .source(include_str!("sums.wgsl"))
                .plan(buffers.collect());
        };
        let warps = (threads / matrices.widest_subgroup).clamp(1, rows / matrices.size);
        let floats = vec![vectors("scores", COLUMNS * (rows / 4 + 1)).live(0..1), meeting];
        let operands = vec![
            halves("own_tile", rows * (depth + 8)).live(0..1),
            halves("other_tile", COLUMNS * (depth + 8)).live(1..2),
            halves("weights", COLUMNS * (rows + 8)).live(1..2),
        ];
        describe(shader, ", matrices")
            .source(include_str!("matrix_products.wgsl"))
            .number("WARPS", warps)
            .number("HELD", held)
            .plan_for_matrices(matrices, floats, operands)
    })
}
