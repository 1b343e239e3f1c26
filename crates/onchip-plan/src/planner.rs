//! Collects buffers and places them.

use std::cmp::Reverse;

use crate::{Buffer, Error, Placement, Plan, Result, Target};

/// A kernel's buffers and the target that they must fit.
#[derive(Clone, Debug)]
pub struct Planner {
    target: Target,
    buffers: Vec<Buffer>,
    reuse: bool,
}

impl Planner {
    /// An empty plan for this target.
    pub fn new(target: &Target) -> Self {
        Self { target: target.clone(), buffers: Vec::new(), reuse: true }
    }

    /// Adds a buffer.
    #[must_use]
    pub fn buffer(mut self, buffer: Buffer) -> Self {
        self.buffers.push(buffer);
        self
    }

    /// Adds several buffers.
    #[must_use]
    pub fn buffers(mut self, buffers: impl IntoIterator<Item = Buffer>) -> Self {
        self.buffers.extend(buffers);
        self
    }

    /// With `false`, no two buffers share memory whatever their lifetimes: a way to find a wrong lifetime.
    #[must_use]
    pub fn reuse(mut self, reuse: bool) -> Self {
        self.reuse = reuse;
        self
    }

    /// Places the buffers. The same description always gives the same plan.
    pub fn solve(&self) -> Result<Plan> {
        let alignment = |buffer: &Buffer| buffer.alignment.max(buffer.ty.alignment);
        let mut placements = Vec::new();
        for buffer in &self.buffers {
            let Buffer { name, stages, .. } = buffer.clone();
            if !buffer.alignment.is_power_of_two()
                || stages == 0
                || buffer.ty.size.saturating_mul(stages) >> 48 != 0
            {
                return Err(Error::invalid(format!(
                    "buffer {name:?} has a bad size, alignment or stage count"
                )));
            }
            let stage_stride = buffer.ty.size.next_multiple_of(alignment(buffer));
            let size = stage_stride * (stages - 1) + buffer.ty.size;
            placements.push(Placement { name, offset: 0, size, stages, stage_stride });
        }
        let mut order: Vec<usize> = (0..placements.len()).collect();
        order.sort_by_key(|&i| Reverse((alignment(&self.buffers[i]), placements[i].size)));
        for (done, &i) in order.iter().enumerate() {
            let live = &self.buffers[i].live;
            let meets = |j: usize| {
                self.buffers[j].live.start < live.end && live.start < self.buffers[j].live.end
            };
            let rivals = order[..done].iter().filter(|&&j| !self.reuse || meets(j));
            let mut taken: Vec<_> =
                rivals.map(|&j| (placements[j].offset, placements[j].size)).collect();
            taken.sort_unstable();
            let placed = &mut placements[i];
            for (offset, size) in taken {
                if placed.offset + placed.size > offset {
                    placed.offset = placed
                        .offset
                        .max(offset + size)
                        .next_multiple_of(alignment(&self.buffers[i]));
                }
            }
        }
        let plan = Plan {
            placements,
            shared_alignment: self.buffers.iter().map(alignment).max().unwrap_or(1),
        };
        let (needed, capacity) = (plan.shared_bytes(), self.target.bytes_per_block());
        if needed > capacity {
            let shortfall = needed - capacity;
            let message = format!(
                "cannot fit: needs {needed} bytes, {shortfall} more than {} has",
                self.target
            );
            return Err(Error::cannot_fit(message, shortfall));
        }
        Ok(plan)
    }
}
