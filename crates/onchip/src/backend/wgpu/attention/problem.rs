//! What every attention kernel is told, and the tensors that they share.

use onchip_core::{Align, Dropout};

use super::support::{self, Support};
use crate::backend::wgpu::launch::{Follow, Grid, HEAD_MAJOR, Steps, Use, permuted};
use crate::backend::wgpu::shader::parameters;
use crate::error::{Result, ensure};
use crate::spec::Rope;
use crate::spec::call::{Inputs, Operand, Seed};
use crate::tensor::DType;

/// A side of the band that no sequence reaches.
const UNBOUNDED: usize = 1 << 30;

parameters! {
    /// Each kernel reads its own share of these.
    pub(super) struct Problem {
        batch: u32,
        /// When packed, those of all sequences together.
        queries: u32,
        /// Likewise; over a cache, the most that a sequence can have.
        keys: u32,
        /// Query heads to a KV head.
        group: u32,
        head_dim: u32,
        value_dim: u32,
        left: i32,
        right: i32,
        top_left: u32,
        scale: f32,
        /// 0 for none.
        softcap: f32,
        scale_over_softcap: f32,
        dropout_threshold: u32,
        dropout_gain: f32,

        page_shift: u32,
        pages: u32,
        first_page: u32,
        end_page: u32,
        rotated: u32,
        pairs: u32,
        interleaved: u32,
        rope_gain: f32,

        slices: u32,
        splits: u32,
        parts: u32,
        first_part: u32,
        /// 0 if there are no parts.
        part_octets: u32,
        normalised: u32,

        key_major: u32,
        of_values: u32,
    }
}

impl Problem {
    pub fn new(inputs: &Inputs) -> Result<Self> {
        let Inputs { spec, sizes, band, scale, .. } = *inputs;
        let group = (sizes.heads / sizes.kv_heads).max(1);
        ensure!(
            sizes.queries.saturating_mul(group) <= UNBOUNDED,
            Unsupported,
            "a KV head has {} queries in each of {group} heads, and wgpu takes {UNBOUNDED} in all; split the call",
            sizes.queries
        );
        let side = |side: Option<usize>| side.unwrap_or(UNBOUNDED) as i32;
        let dropout =
            Dropout { probability: inputs.dropout.map_or(0.0, |(chance, _)| chance), seed: 0 };
        Ok(Self {
            batch: sizes.batch as u32,
            queries: sizes.queries as u32,
            keys: sizes.keys as u32,
            group: group as u32,
            head_dim: spec.head_dim as u32,
            value_dim: spec.value_dim as u32,
            left: side(band.left),
            right: side(band.right),
            top_left: (band.align == Align::TopLeft).into(),
            scale,
            softcap: inputs.softcap.unwrap_or(0.0),
            scale_over_softcap: inputs
                .softcap
                .map_or(0.0, |cap| (scale / cap).clamp(f32::MIN, f32::MAX)),
            dropout_threshold: dropout.threshold(),
            dropout_gain: dropout.gain(),
            end_page: u32::MAX,
            ..Self::default()
        })
    }

    pub fn turning(self, rope: Option<&Rope>) -> Self {
        rope.map_or(self, |rope| Self {
            pairs: rope.turns.len() as u32,
            interleaved: rope.interleaved.into(),
            rope_gain: rope.gain,
            ..self
        })
    }

    /// `codes` is `[pages, slots, ..]`.
    pub fn paged(self, codes: &Operand) -> Self {
        Self { pages: codes.shape[0] as u32, page_shift: codes.shape[1].max(1).ilog2(), ..self }
    }

    pub fn window(self, pages: &std::ops::Range<usize>) -> Self {
        Self { first_page: pages.start as u32, end_page: pages.end as u32, ..self }
    }
}

/// `lse`, or its like, as `[batch, queries, heads, 1]`.
pub(super) fn by_token(lse: Operand) -> Operand {
    permuted(lse, [1, 3, 2, 0])
}

/// What a workgroup needs at once of `[batch, tokens, heads, size]`.
pub(super) fn part_of(tensor: &Operand, heads: usize) -> [usize; 4] {
    [1, tensor.shape[1], heads, tensor.shape[3]]
}

pub(super) fn readable(
    steps: &mut Steps<'_, '_>,
    tensor: Operand,
    heads: usize,
) -> Result<Operand> {
    steps.readable(tensor, part_of(&tensor, heads), HEAD_MAJOR)
}

/// The tensors that turn products into scores, and those that find sequences, on the device.
pub(super) struct Terms {
    bias: Option<Operand>,
    mask: Option<Operand>,
    slopes: Option<Operand>,
    salts: Option<Operand>,
    pub query_offsets: Option<Operand>,
    pub key_offsets: Option<Operand>,
}

impl Terms {
    pub fn new(
        steps: &mut Steps<'_, '_>,
        inputs: &Inputs,
        token_offsets: Option<Operand>,
    ) -> Result<Self> {
        let salts = inputs.dropout.map(|(_, seed)| salts(steps, inputs, seed));
        Ok(Self {
            bias: inputs.bias,
            mask: inputs.mask,
            slopes: inputs.alibi_slopes.map(|slopes| permuted(slopes, [2, 3, 0, 1])),
            salts: salts.transpose()?,
            query_offsets: steps
                .indices(inputs.offsets.map(|offsets| offsets.queries).or(token_offsets))?,
            key_offsets: steps.indices(inputs.offsets.map(|offsets| offsets.keys))?,
        })
    }

    pub fn is_packed(&self) -> bool {
        self.query_offsets.is_some()
    }

    /// `scores` is how sequences, heads, queries and keys follow the grid.
    pub fn uses(&self, scores: [Follow; 4]) -> [Use; 6] {
        let heads = [scores[0], scores[1], Follow::Whole, Follow::Whole];
        [
            Use::new("bias", self.bias, scores),
            Use::new("mask", self.mask, scores),
            Use::new("slopes", self.slopes, heads),
            Use::new("salts", self.salts, heads),
            Use::whole("query_offsets", self.query_offsets),
            Use::whole("key_offsets", self.key_offsets),
        ]
    }
}

fn salts(steps: &mut Steps<'_, '_>, inputs: &Inputs, seed: Seed) -> Result<Operand> {
    let seed = match seed {
        Seed::Stored(seed) => seed,
        Seed::Value(seed) => steps.take_filled(DType::I64, [1; 4], Some(&seed.to_le_bytes()))?,
    };
    let (batch, heads) = (inputs.sizes.batch, inputs.sizes.heads);
    let salts = steps.take_filled(DType::I32, [batch, heads, 1, 2], None)?;
    let grid = Grid::new([batch, heads, 1, 1], 100).cells_per_group(support::THREADS);
    let uses = [Use::new("salts", salts, Follow::ROWS), Use::whole("seed", seed)];
    steps.launch(&*steps.kernels.get(&Support::Salts)?, grid, &Problem::default(), &uses)?;
    Ok(salts)
}

/// How tensors follow a grid of batch entries, KV heads and tiles. Only the device knows where a packed batch's
/// tiles lie, so such a grid is cut by heads alone.
pub(super) struct Tiling {
    pub entries: usize,
    pub tiles: usize,
    pub queries: [Follow; 4],
    pub keys: [Follow; 4],
    pub scores: [Follow; 4],
}

impl Tiling {
    pub fn new(problem: &Problem, packed: bool, rows: usize) -> Self {
        let (batch, group, key_major) =
            (problem.batch as usize, problem.group as usize, problem.key_major != 0);
        let (tokens, over) = if key_major { (problem.keys, 1) } else { (problem.queries, group) };
        let all_rows = tokens as usize * over;
        let (entry, own) = match packed {
            true => (Follow::Whole, Follow::Whole),
            false => (Follow::axis(0), Follow::Axis { axis: 2, times: rows, over }),
        };
        let (queries, keys) = if key_major { (Follow::Whole, own) } else { (own, Follow::Whole) };
        let heads = Follow::tiles(1, group);
        Self {
            entries: if packed { 1 } else { batch },
            tiles: if packed { all_rows / rows + batch + 2 } else { all_rows.div_ceil(rows) },
            queries: [entry, queries, heads, Follow::Whole],
            keys: [entry, keys, Follow::axis(1), Follow::Whole],
            scores: [entry, heads, queries, keys],
        }
    }
}
