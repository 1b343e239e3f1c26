//! The functions of `candle-flash-attn` 0.11 on onchip's kernels: the same names, arguments and meaning.
//!
//! They also run on the CPU, take f32 and any strides, and have gradients. Tensors are used where they lie.
//! CUDA tensors need the feature `cuda`, and their work is queued on candle's stream.
//!
//! ```
//! use candle_core::{Device, Var};
//! use onchip_candle::flash_attn; // was: use candle_flash_attn::flash_attn;
//!
//! let q = Var::randn(0f32, 1.0, (1, 16, 4, 64), &Device::Cpu)?; // batch, tokens, heads, head size
//! let kv = Var::randn(0f32, 1.0, (1, 16, 2, 64), &Device::Cpu)?;
//! let out = flash_attn(&q, &kv, &kv, 0.125, true)?;
//! let gradients = out.sqr()?.sum_all()?.backward()?;
//! assert_eq!(gradients.get(&kv).unwrap().dims(), kv.dims());
//! # Ok::<(), candle_core::Error>(())
//! ```

mod call;
mod functions;
mod pages;
mod passes;
mod place;
mod prefix;

pub use functions::*;
