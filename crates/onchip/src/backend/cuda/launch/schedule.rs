//! The tiles of one pass, and the grid that works through them.

use super::operands::strided;
use super::queue::{Queue, check_blocks};
use crate::backend::cuda::parameters::{ListTiles, Pointer, STRAY_SEQUENCES, Schedule, Strided};
use crate::backend::cuda::pass::{Job, Pass};
use crate::backend::cuda::support::Support;
use crate::error::Result;
use crate::spec::call::{Inputs, Operand, Sizes};
use crate::tensor::Location;

/// A section of heads gets this part of L2. Each half of the cache keeps its own copy of what is read.
const L2_PARTS: usize = 3;

/// A packed batch's offsets, on the device.
pub(super) type DeviceOffsets = Option<[Strided; 2]>;

impl Queue<'_> {
    pub(super) fn offsets(&mut self, inputs: &Inputs) -> Result<DeviceOffsets> {
        let Some(offsets) = &inputs.offsets else { return Ok(None) };
        Ok(Some([self.on_device(&offsets.queries)?, self.on_device(&offsets.keys)?]))
    }

    fn on_device(&mut self, offsets: &Operand) -> Result<Strided> {
        if offsets.location != Location::Host {
            return Ok(strided(offsets));
        }
        let copy = self.take_filled(
            offsets.host_i32s().collect(),
            "cu_seqlens that are in host memory; move them to the GPU",
        )?;
        Ok(Strided {
            first: Pointer::new(copy.0),
            strides: [0, 0, 0, size_of::<i32>() as i64],
            ..strided(offsets)
        })
    }

    pub(super) fn schedule(
        &mut self,
        inputs: &Inputs,
        offsets: &DeviceOffsets,
        pass: &Pass,
    ) -> Result<(Schedule, [usize; 2])> {
        let (Inputs { spec, sizes, .. }, tiling, gpu) = (inputs, pass.tiling, self.stream.gpu);
        let Sizes { batch, queries, keys, .. } = *sizes;
        let (tokens, heads) =
            if tiling.key_major { (keys, sizes.kv_heads) } else { (queries, sizes.heads) };
        let slots = match offsets {
            Some(_) => (tokens / tiling.rows + batch + STRAY_SEQUENCES).min(tokens),
            None => tokens.div_ceil(tiling.rows) * batch,
        };
        let tiles = slots.saturating_mul(heads);

        // Query heads that share keys read them once between them; a KV head reads all its queries.
        let group = (sizes.heads / sizes.kv_heads).max(1);
        let l2 = self.kernels.dev_knob("l2").map_or(gpu.l2_bytes / L2_PARTS, |m| m << 20);
        let columns = l2 / ((spec.head_dim + spec.value_dim) * spec.dtype.size());
        let columns = if tiling.key_major { columns / group } else { columns * group };
        let mut schedule = Schedule {
            tiles: check_blocks(tiles)?,
            heads: heads as u32,
            section_columns: columns.min(i32::MAX as usize) as i32,
            ..Schedule::default()
        };
        if let Some([query_offsets, key_offsets]) = *offsets {
            schedule.sequences = self.take(batch + STRAY_SEQUENCES);
            schedule.slots = self.take(slots);
            schedule.slot_count = self.take(1);
            let Schedule { sequences, slots, slot_count, .. } = schedule;
            let call = ListTiles {
                query_offsets,
                key_offsets,
                batch: batch as i32,
                queries: queries as i32,
                keys: keys as i32,
                key_major: tiling.key_major.into(),
                tile_rows: tiling.rows as i32,
                sequences,
                slots,
                slot_count,
            };
            self.launch_support(Support::ListTiles, 1, &call)?;
        }
        if pass.job == Job::Hopper && tiles > gpu.multiprocessors && !self.is_dry() {
            schedule.counter = Pointer::new(self.stream.counter()?);
        }
        let grid = match pass.job {
            Job::Hopper => [tiles.min(gpu.multiprocessors), 1],
            Job::Mma { slices } => [tiles, slices],
            Job::MmaAddingQueries { .. } => [tiles, 1],
            Job::BiasGradient => {
                let [batch, heads, queries, keys] = inputs.bias.map_or([0; 4], |bias| bias.shape);
                [batch * heads * queries.div_ceil(tiling.rows) * keys.div_ceil(tiling.columns), 1]
            }
        };
        Ok((schedule, grid))
    }
}
