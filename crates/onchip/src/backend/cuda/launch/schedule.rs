//! The tiles of one pass, and the grid that works through them.

use super::operands::strided;
use super::problem::optional;
use super::queue::{Queue, check_blocks};
use crate::backend::cuda::parameters::{ListTiles, Pointer, STRAY_SEQUENCES, Schedule, Strided};
use crate::backend::cuda::pass::{CacheJob, Job, Pass};
use crate::backend::cuda::support::Support;
use crate::error::Result;
use crate::spec::call::{Inputs, Operand, Sizes};
use crate::tensor::Location;

/// A section of heads gets this part of L2. Each half of the cache keeps its own copy of what is read.
const L2_PARTS: usize = 3;
const FEW_WAVES: usize = 4;

/// Where a packed batch's sequences start, on the device.
#[derive(Clone, Copy)]
pub(super) struct Offsets {
    /// Null if all have as many queries.
    pub queries: Strided,
    pub keys: Strided,
    /// Whether `keys` are a cache's lengths instead; they are then null if it is full.
    pub are_lengths: bool,
}

pub(super) type DeviceOffsets = Option<Offsets>;

impl Queue<'_> {
    pub(super) fn offsets(&mut self, inputs: &Inputs) -> Result<DeviceOffsets> {
        let Some(offsets) = &inputs.offsets else { return Ok(None) };
        let (queries, keys) = (self.indices(&offsets.queries)?, self.indices(&offsets.keys)?);
        Ok(Some(Offsets { queries, keys, are_lengths: false }))
    }

    /// An i32 operand of one or two axes, copied to the device if it is in host memory.
    pub(super) fn indices(&mut self, indices: &Operand) -> Result<Strided> {
        if indices.location != Location::Host || indices.count() == 0 {
            return Ok(optional(&Some(*indices), self.stream.gpu));
        }
        let row = |row| {
            Operand { first: indices.at([0, 0, row, 0]), ..*indices }
                .host_i32s()
                .collect::<Vec<_>>()
        };
        let what = "offsets, lengths or a page table in host memory; move them to the GPU";
        let copy = self.take_filled(
            indices.count(),
            || (0..indices.shape[2]).flat_map(row).collect(),
            what,
        )?;
        let step = size_of::<i32>() as i64;
        Ok(Strided {
            first: Pointer::new(copy.0),
            strides: [0, 0, step * indices.shape[3] as i64, step],
            ..strided(indices)
        })
    }

    /// Lists a packed batch's tiles of `rows` tokens, and gives the most that there can be for each head.
    pub(super) fn list_tiles(
        &mut self,
        sizes: &Sizes,
        offsets: &DeviceOffsets,
        rows: usize,
        key_major: bool,
    ) -> Result<(Schedule, usize)> {
        let Sizes { batch, queries, keys, .. } = *sizes;
        let tokens = if key_major { keys } else { queries };
        let Some(offsets) = offsets else {
            return Ok((Schedule::default(), tokens.div_ceil(rows) * batch));
        };
        let count = (tokens / rows + batch + STRAY_SEQUENCES).min(tokens);
        let (sequences, slots, slot_count) =
            (self.take(batch + STRAY_SEQUENCES), self.take(count), self.take(1));
        let call = ListTiles {
            query_offsets: offsets.queries,
            key_offsets: offsets.keys,
            are_lengths: offsets.are_lengths.into(),
            batch: batch as i32,
            queries: queries as i32,
            keys: keys as i32,
            key_major: key_major.into(),
            tile_rows: rows as i32,
            sequences,
            slots,
            slot_count,
        };
        self.launch_support(Support::ListTiles, 1, &call)?;
        Ok((Schedule { sequences, slots, slot_count, ..Schedule::default() }, count))
    }

    pub(super) fn schedule(
        &mut self,
        inputs: &Inputs,
        offsets: &DeviceOffsets,
        pass: &Pass,
    ) -> Result<(Schedule, [usize; 2])> {
        let (Inputs { spec, sizes, .. }, tiling, gpu) = (inputs, pass.tiling, self.stream.gpu);
        let (mut schedule, slots) =
            self.list_tiles(sizes, offsets, tiling.rows, tiling.key_major)?;
        let heads = if tiling.key_major { sizes.kv_heads } else { sizes.heads };
        let tiles = slots.saturating_mul(heads);
        (schedule.tiles, schedule.heads) = (check_blocks(tiles)?, heads as u32);

        // Query heads that share keys read them once between them; a KV head reads all its queries.
        let group = (sizes.heads / sizes.kv_heads).max(1);
        let columns =
            gpu.l2_bytes / L2_PARTS / ((spec.head_dim + spec.value_dim) * inputs.k.dtype.size());
        let columns = if tiling.key_major { columns / group } else { columns * group };
        // Few tiles end together only if the longest of all heads start first.
        let columns = if tiles <= FEW_WAVES * gpu.multiprocessors { usize::MAX } else { columns };
        schedule.section_columns = columns.min(i32::MAX as usize) as i32;
        if matches!(pass.job, Job::Hopper | Job::HopperOverCache)
            && tiles > gpu.multiprocessors
            && !self.is_dry()
        {
            schedule.counter = Pointer::new(self.stream.counter()?);
        }
        let grid = match pass.job {
            Job::Hopper | Job::HopperOverCache => [tiles.min(gpu.multiprocessors), 1],
            Job::Mma { slices } | Job::Cache(CacheJob { slices, .. }) => [tiles, slices],
            Job::MmaAddingQueries { .. } | Job::TransposeValues { .. } => [tiles, 1],
            Job::BiasGradient => {
                let [batch, heads, queries, keys] = inputs.bias.map_or([0; 4], |bias| bias.shape);
                [batch * heads * queries.div_ceil(tiling.rows) * keys.div_ceil(tiling.columns), 1]
            }
        };
        Ok((schedule, grid))
    }
}
