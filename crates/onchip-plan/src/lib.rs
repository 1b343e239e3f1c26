//! Plans a kernel's on-chip memory: shared memory and tensor memory.
//!
//! ```
//! use onchip_plan::{Buffer, Element, Language, Planner, Swizzle, Target, Tensor};
//!
//! let target: Target = "sm_90a".parse()?;
//! let tile = Tensor::new(Element::Bf16, [128, 128]).swizzle(Swizzle::B128);
//! let plan = Planner::new(&target)
//!     .buffer(Buffer::barriers("full", 2))
//!     .buffer(Buffer::new("q", tile.clone()).live(0..2))
//!     .buffer(Buffer::new("k", tile.clone()).stages(2).live(0..2))
//!     .buffer(Buffer::new("out", tile).live(2..3))
//!     .solve()?;
//! assert_eq!(plan.shared_bytes(), 3 * 32768 + 16);
//! assert_eq!(target.occupancy(plan.shared_bytes(), 384, None).blocks(), 2);
//! assert!(plan.constants(Language::Cuda).contains("K_STAGE_STRIDE = 32768"));
//! # Ok::<(), onchip_plan::Error>(())
//! ```
//!
//! Lifetimes can also be derived from a [`Program`]. An [`Arena`] serves callers that learn sizes as they go.
//! The default feature `files` adds CSV, TOML and JSON; without it the crate has no dependency.
#![forbid(unsafe_code)]

mod arena;
mod buffer;
mod error;
#[cfg(feature = "files")]
mod input;
mod limits;
mod lower;
mod occupancy;
mod output;
mod plan;
mod planner;
mod program;
mod solve;
mod sort;
mod spans;
mod target;
mod types;
mod verify;

pub use arena::{Arena, ArenaStats, Handle, Move};
pub use buffer::{Buffer, Half, Space};
pub use error::{Error, ErrorKind, Result};
pub use limits::{MAX_BUFFERS, MAX_BYTES, MAX_INPUT_BYTES};
pub use occupancy::{Limiter, Occupancy};
pub use output::Language;
pub use plan::{Placement, Plan, Usage};
pub use planner::Planner;
pub use program::{Program, Step};
pub use target::Target;
pub use types::{Access, Element, Layout, Swizzle, Tensor, Type};
