//! The shapes that are timed, and the work in each.

use std::fmt;
use std::num::NonZeroUsize;

use onchip::DType;
use onchip_check::Options;
use serde_json::{Value, json};

use crate::common::{Error, Result};

/// The type that `--dtype` names, or the device's usual one.
pub fn dtype(flag: Option<DType>, on_cpu: bool) -> Result<DType> {
    match flag.unwrap_or(if on_cpu { DType::F32 } else { DType::BF16 }) {
        dtype @ (DType::F32 | DType::F16 | DType::BF16) => Ok(dtype),
        dtype => Err(Error::input(format!("--dtype {dtype}: give f32, f16 or bf16"))),
    }
}

/// The size that a flag gives, or a default.
pub fn or(size: Option<NonZeroUsize>, default: usize) -> usize {
    size.map_or(default, NonZeroUsize::get)
}

/// A fixed list of shapes.
#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq)]
pub enum Grid {
    /// 18 shapes of 16,384 tokens, with heads of 64, 128 and 256, causal and not
    Prefill,
    /// One query against 4,096 to 131,072 keys, in 32 heads over 8
    Decode,
    /// Four shapes of 512 and 2,048 tokens, in 8 heads
    Cpu,
}

/// One call. No size is 0.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub dtype: DType,
    pub batch: usize,
    pub queries: usize,
    pub keys: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub options: Options,
}

impl Grid {
    /// With `options.causal`, every shape is causal.
    pub fn shapes(self, dtype: DType, options: Options) -> Vec<Shape> {
        let square = |batch, tokens, heads, head_dim, causal: bool| {
            let mut options = options;
            options.causal |= causal;
            Shape {
                dtype,
                batch,
                queries: tokens,
                keys: tokens,
                heads,
                kv_heads: heads,
                head_dim,
                options,
            }
        };
        let masks = &[false, true][usize::from(options.causal)..];
        match self {
            Self::Prefill => [64, 128, 256]
                .into_iter()
                .flat_map(|dim| masks.iter().map(move |&causal| (dim, causal)))
                .flat_map(|(dim, causal)| {
                    [1024, 4096, 16_384].map(|n| square(16_384 / n, n, 2048 / dim, dim, causal))
                })
                .collect(),
            Self::Decode => {
                [(1, 4096), (1, 32_768), (1, 131_072), (16, 4096), (64, 4096), (32, 32_768)]
                    .map(|(batch, keys)| Shape {
                        keys,
                        kv_heads: 8,
                        ..square(batch, 1, 32, 128, false)
                    })
                    .into()
            }
            Self::Cpu => {
                [(512, 64, false), (2048, 64, true), (2048, 128, false), (2048, 128, true)]
                    .into_iter()
                    .filter(|&(tokens, _, causal)| masks.contains(&causal) || tokens == 512)
                    .map(|(tokens, dim, causal)| square(1, tokens, 8, dim, causal))
                    .collect()
            }
        }
    }
}

impl Shape {
    pub fn checked(self) -> Result<Self> {
        let Self { heads, kv_heads, .. } = self;
        match heads.is_multiple_of(kv_heads) {
            true => Ok(self),
            false => Err(Error::input(format!(
                "--heads {heads} is no multiple of --kv-heads {kv_heads}; make it one"
            ))),
        }
    }

    /// The sizes, followed by the entries of `figures`.
    pub fn json(&self, figures: Value) -> Value {
        let Self { batch, queries, keys, heads, kv_heads, head_dim, options, .. } = *self;
        let mut json = json!({
            "batch": batch,
            "queries": queries,
            "keys": keys,
            "heads": heads,
            "kv_heads": kv_heads,
            "head_dim": head_dim,
            "causal": options.causal,
        });
        for (key, value) in figures.as_object().into_iter().flatten() {
            json[key] = value.clone();
        }
        json
    }

    /// Of q, and of the output.
    pub fn q(&self) -> [usize; 4] {
        [self.batch, self.queries, self.heads, self.head_dim]
    }

    /// Of k and of v.
    pub fn kv(&self) -> [usize; 4] {
        [self.batch, self.keys, self.kv_heads, self.head_dim]
    }

    /// Two products forward and five backward, over the visible pairs. By custom a causal square has half.
    pub fn flops(&self, backward: bool) -> f64 {
        let Self { queries, keys, options, .. } = *self;
        let pairs = match options.causal && queries == keys && options.window == (None, None) {
            true => queries as f64 * keys as f64 / 2.0,
            false => (0..queries)
                .map(|query| options.visible_keys(query, queries, keys).len() as f64)
                .sum(),
        };
        let products = if backward { 5.0 } else { 2.0 };
        2.0 * products * pairs * (self.batch * self.heads * self.head_dim) as f64
    }

    /// What must cross the memory bus: each visible key and each other tensor once, and their gradients.
    pub fn bytes(&self, backward: bool) -> f64 {
        let visible = |query| self.options.visible_keys(query, self.queries, self.keys);
        let keys = visible(self.queries - 1).end - visible(0).start;
        let rows = self.batch * (self.queries * self.heads + keys * self.kv_heads);
        (rows * self.head_dim * self.dtype.bits() / 8) as f64 * if backward { 4.0 } else { 2.0 }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { batch, queries, keys, heads, kv_heads, head_dim, .. } = self;
        let causal = if self.options.causal { " causal" } else { "" };
        f.pad(&format!("B={batch} S={queries}x{keys} H={heads}/{kv_heads} D={head_dim}{causal}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_prefill_grid_keeps_its_tokens_and_width() {
        let shapes = Grid::Prefill.shapes(DType::BF16, Options::default());
        assert_eq!(shapes.len(), 18);
        for shape in shapes {
            assert_eq!((shape.batch * shape.queries, shape.heads * shape.head_dim), (16_384, 2048));
            let full = 4.0 * 16_384.0 * 2048.0 * shape.keys as f64;
            assert_eq!(shape.flops(false), if shape.options.causal { full / 2.0 } else { full });
            assert_eq!(shape.flops(true), 2.5 * shape.flops(false));
        }
    }

    #[test]
    fn a_window_counts_only_what_it_shows() {
        let mut options = Options::default();
        options.window = (Some(9), Some(0));
        let shape = Grid::Decode.shapes(DType::F16, options)[0];
        assert_eq!(shape.flops(false), 4.0 * 10.0 * 32.0 * 128.0);
        assert_eq!(shape.bytes(false), 2.0 * 2.0 * 128.0 * (32.0 + 10.0 * 8.0));
    }
}
