//! The CPU in hand, and the kernels that any other would get.
//!
//! ```
//! use onchip::cpu::{self, Board};
//! use onchip::{AttentionSpec, DType};
//!
//! let board: Board = "cortex-m7".parse()?;
//! let explanation = cpu::explain(&AttentionSpec::new(DType::F16, 64), &board, Some(64 << 10))?;
//! assert!(explanation.memory.bytes <= 64 << 10);
//! # Ok::<(), onchip::Error>(())
//! ```

pub use crate::backend::cpu::{Explanation, detect, explain};
pub use crate::spec::{Board, Cores, Instructions, PowerSource};
