//! Number formats, mask arithmetic and CPU kernels for onchip, without `std` or an allocator.
//!
//! Each kernel runs on one thread, over scratch memory that its caller lends. A desktop spreads
//! [`Block`]s over its cores; a microcontroller runs them in a loop:
//!
//! ```
//! use onchip_core::{Kernels, Outputs, Sequence, Tensor, TensorMut, Tiling};
//!
//! // Two queries that weigh two keys equally. Shapes are [tokens, heads, head size].
//! let (q, v) = ([0.0_f32; 2], [1.0_f32, 3.0]);
//! let (q, v) = (Tensor::new(&q, [2, 1, 1]).unwrap(), Tensor::new(&v, [2, 1, 1]).unwrap());
//! let sequence = Sequence::new(q, q, v, 1.0);
//!
//! let tiling = Tiling::new(1, 1).rows(16).keys(16);
//! let mut scratch = [0.0; 4096];
//! assert!(tiling.forward_scratch() <= scratch.len());
//!
//! let mut out = [0.0_f32; 2];
//! let outputs = Outputs::new(TensorMut::new(&mut out, [2, 1, 1]).unwrap(), None);
//! for block in sequence.blocks(&tiling) {
//!     Kernels::portable().forward(&sequence, &tiling, &block, &outputs, &mut scratch);
//! }
//! assert_eq!(out, [2.0, 2.0]);
//! ```
//!
//! What these pages show, the forward pass of attention, is stable. The other kernels are hidden: they are public only
//! for `onchip`, which asks for one exact version of this crate, and they may change in any release.

#![cfg_attr(not(test), no_std)]

mod attention;
mod band;
mod cache;
mod ceiling;
mod dropout;
mod integers;
mod kernels;
#[doc(hidden)]
pub mod layer;
mod level;
mod lookahead;
mod math;
mod product;
mod rope;
mod simd;
mod stream;
mod sweep;
mod tensor;
mod tile;

#[doc(hidden)]
pub use attention::{BiasPatch, Gradients, InOrder, Partial, Turns, Upstream, needs_residuals};
pub use attention::{Block, Outputs, Sequence, Tiling};
pub use band::{Align, Band};
pub use cache::Kv;
#[doc(hidden)]
pub use cache::{KvMut, NewTokens, Pages};
#[doc(hidden)]
pub use dropout::{Dropout, DropoutStream};
pub use integers::IntegerDots;
pub use kernels::{Family, Kernels};
#[doc(hidden)]
pub use rope::Rope;
pub use tensor::{Element, Format, Tensor, TensorMut};
