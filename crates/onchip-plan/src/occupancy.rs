//! How many blocks a multiprocessor holds at once.

use std::fmt;

use crate::Target;

const WARP: u32 = 32;
/// A multiprocessor's 65,536 registers are split among four schedulers.
const SCHEDULERS: u32 = 4;
const REGISTERS_PER_SCHEDULER: u32 = 16_384;
const REGISTER_GRANULE: u32 = 8;
const MAX_REGISTERS_PER_THREAD: u32 = 255;

/// The resource that runs out first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Limiter {
    /// Shared memory.
    SharedMemory,
    /// Tensor memory.
    TensorMemory,
    /// Registers.
    Registers,
    /// Threads.
    Threads,
    /// The chip's limit on resident blocks.
    Blocks,
    /// The target does not say what a multiprocessor holds: only one block is certain.
    Unknown,
}

impl fmt::Display for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::SharedMemory => "shared memory",
            Self::TensorMemory => "tensor memory",
            Self::Registers => "registers",
            Self::Threads => "threads",
            Self::Blocks => "resident blocks",
            Self::Unknown => "unknown",
        })
    }
}

/// The blocks that one multiprocessor holds at once, and what limits them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Occupancy {
    blocks: u32,
    warps: u32,
    limiter: Limiter,
}

impl Occupancy {
    /// Resident blocks; 0 if the kernel cannot launch.
    pub fn blocks(&self) -> u32 {
        self.blocks
    }

    /// Resident warps of 32 threads.
    pub fn warps(&self) -> u32 {
        self.warps
    }

    /// The resource that runs out first.
    pub fn limiter(&self) -> Limiter {
        self.limiter
    }
}

impl fmt::Display for Occupancy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.limiter == Limiter::Unknown {
            return f.write_str("at least 1 block per multiprocessor");
        }
        let plural = if self.blocks == 1 { "" } else { "s" };
        write!(f, "{} block{plural} per SM, limited by {}", self.blocks, self.limiter)
    }
}

impl Target {
    /// The occupancy of blocks with this much shared memory, this many threads and, if known, this many
    /// registers per thread.
    pub fn occupancy(&self, shared_bytes: u64, threads: u32, registers: Option<u32>) -> Occupancy {
        self.occupancy_with_columns(shared_bytes, 0, threads, registers)
    }

    pub(crate) fn occupancy_with_columns(
        &self,
        shared_bytes: u64,
        columns: u64,
        threads: u32,
        registers: Option<u32>,
    ) -> Occupancy {
        let warps = threads.div_ceil(WARP).max(1);
        let limited = |blocks: u32, limiter| Occupancy {
            blocks,
            warps: blocks.saturating_mul(warps),
            limiter,
        };
        if shared_bytes > self.bytes_per_block() {
            return limited(0, Limiter::SharedMemory);
        }
        if threads > self.max_threads_per_block() {
            return limited(0, Limiter::Threads);
        }
        let Some(sm) = self.multiprocessor else { return limited(1, Limiter::Unknown) };
        let share = |whole: u64, part: u64| {
            whole.checked_div(part).map_or(u32::MAX, |n| u32::try_from(n).unwrap_or(u32::MAX))
        };
        let granules = shared_bytes.saturating_add(self.reserved_bytes()).div_ceil(self.granule);
        let by_registers = match registers {
            None | Some(0) => u32::MAX,
            Some(count) if count > MAX_REGISTERS_PER_THREAD => 0,
            Some(count) => {
                REGISTERS_PER_SCHEDULER / (count.next_multiple_of(REGISTER_GRANULE) * WARP)
                    * SCHEDULERS
                    / warps
            }
        };
        [
            limited(share(self.tensor_columns(), columns), Limiter::TensorMemory),
            limited(share(sm.bytes / self.granule, granules), Limiter::SharedMemory),
            limited(by_registers, Limiter::Registers),
            limited(sm.threads / WARP / warps, Limiter::Threads),
        ]
        .into_iter()
        .rfold(limited(sm.blocks, Limiter::Blocks), |least, next| {
            if next.blocks <= least.blocks { next } else { least }
        })
    }
}
