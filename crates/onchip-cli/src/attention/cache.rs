//! The flags that attend as a model with a KV cache does.

use onchip::{DType, Device, KvFormat, Rope};
use onchip_check::Options;

use super::inputs::{Inputs, Settings};
use crate::common::kv::KvBuffer;
use crate::common::{Error, Result};

/// For clap: `#[command(flatten)]`.
#[derive(clap::Args)]
pub struct CacheArgs {
    /// Store k and v as f32, f16, bf16, fp8, fp8-e5m2, int16, int8 or int4, and attend over that
    #[arg(long, value_name = "FORMAT")]
    pub kv_format: Option<KvFormat>,
    /// Turn each query by its position, with RoPE of this base. The keys must be turned already
    #[arg(long, value_name = "BASE", allow_hyphen_values = true)]
    rope_base: Option<f64>,
    /// Turn only this many elements of a head [default: all]
    #[arg(long, value_name = "N", requires = "rope_base")]
    rope_dim: Option<usize>,
    /// Pair neighbouring elements, not the two halves
    #[arg(long, requires = "rope_base")]
    rope_interleaved: bool,
    /// The type of the output when q is FP8: bf16 or f16 [default: bf16]
    #[arg(long, value_name = "DTYPE")]
    out_dtype: Option<DType>,
}

impl CacheArgs {
    pub fn settings(&self, options: Options, inputs: &Inputs) -> Result<Settings> {
        let rotary_dim = self.rope_dim.or(inputs.q.shape().last().copied()).unwrap_or(0);
        let rope = self.rope_base.map(|base| {
            let rope = Rope::new(rotary_dim, base).map(|x| x.interleaved(self.rope_interleaved));
            rope.map_err(|error| {
                Error::from(error).about(format_args!("--rope-base {base} --rope-dim {rotary_dim}"))
            })
        });
        Ok(Settings {
            options,
            rope: rope.transpose()?,
            out_dtype: self.out_dtype,
            has_format: self.kv_format.is_some(),
            memory_budget: None,
        })
    }

    /// The file's keys and values in the format that was asked for, if one was.
    pub fn store(
        &self,
        device: &Device,
        inputs: &Inputs,
        settings: &Settings,
    ) -> Result<Option<[KvBuffer; 2]>> {
        let Some(format) = self.kv_format else { return Ok(None) };
        if inputs.d_out.is_some() {
            return Err(Error::input(
                "there is d_out, but a cache has no gradients; remove d_out or --kv-format",
            ));
        }
        if inputs.k.dtype().bits() == 8 {
            return Err(Error::input(
                "k is FP8 already; save k and v as f32, f16 or bf16, or leave --kv-format out",
            ));
        }
        // Any fault is told of the file's tensors, rather than of their stored form.
        inputs.attention(settings, None)?.output_shapes(device)?;
        Ok(Some(KvBuffer::store(device, format, [inputs.k.view(), inputs.v.view()])?))
    }
}
