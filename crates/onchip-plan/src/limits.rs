//! Stated limits. Within them, no sum of sizes and paddings overflows.

/// The most buffers in a plan.
pub const MAX_BUFFERS: usize = 250_000;

/// The largest size, alignment or fixed offset: 16 TiB.
pub const MAX_BYTES: u64 = 1 << 44;

/// The largest file that is read: 32 MiB.
pub const MAX_INPUT_BYTES: u64 = 32 << 20;

/// The most buffers in a plan that has a program.
pub(crate) const MAX_PROGRAM_BUFFERS: usize = 1024;

/// The most overlays in a plan, and the most tiles of tensor memory.
pub(crate) const MAX_OVERLAYS_OR_TILES: usize = 1024;

/// The most gaps in all lifetimes together.
pub(crate) const MAX_GAPS: usize = 1_000_000;

/// The most gaps in one lifetime during which part of the buffer is kept.
pub(crate) const MAX_PARTIAL_GAPS: usize = 16;

/// The deepest nesting of layouts, types and loops.
pub(crate) const MAX_DEPTH: usize = 16;
