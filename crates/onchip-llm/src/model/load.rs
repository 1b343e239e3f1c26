//! From a checkpoint's tensors to a device's weights.

use onchip::{Buffer, DType, Device, Location, QuantizedMatrix, QuantizedWeights, WeightFormat};

use super::projection::{Matrix, Projection};
use super::{Layer, Model, WeightType};
use crate::config::Config;
use crate::error::Result;
use crate::weights::{Source, Tensor, convert, size_of_element};

const EMBEDDINGS: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
/// How much of a tensor changes type at a time, in bytes. It is a whole number of elements of any type.
const PIECE: usize = 1 << 20;

pub(super) fn model(
    device: &Device,
    config: Config,
    source: &mut dyn Source,
    weights: WeightType,
) -> Result<Model> {
    // A checkpoint with tied embeddings may keep them under either name, or both.
    let (tied, table) = (config.tied_embeddings, [config.vocabulary, config.hidden]);
    let only_head = tied && source.contains(HEAD) && !source.contains(EMBEDDINGS);
    let embeddings = source.take(if only_head { HEAD } else { EMBEDDINGS }, &table)?;
    let head = if tied && !source.contains(HEAD) {
        embeddings.clone()
    } else {
        source.take(HEAD, &table)?
    };

    let dtype = if weights == WeightType::F32 { DType::F32 } else { head.dtype };
    // All that differs between devices. A CPU has no 16-bit arithmetic, has fast integer products, and can
    // read a file's pages where they are.
    let on_host = device.location() == Location::Host;
    let activation_dtype = if on_host { DType::F32 } else { dtype };
    let in_place = on_host && source.is_lasting();
    let mut loader = Loader { device, source, weights, dtype, activation_dtype, on_host, in_place };

    let layers =
        (0..config.layers()).map(|index| loader.layer(&config, index)).collect::<Result<_>>()?;
    let norm = loader.norm("model.norm", config.hidden)?;
    // Errors in the output matrix go straight to the logits: in 4 bits it does a third of all the harm.
    if matches!(weights, WeightType::Quantized(format) if format.bits() < 8) {
        loader.weights = WeightType::Quantized(WeightFormat::int8());
    }
    let head = Projection {
        matrices: loader.matrices(vec![head]).map_err(|error| error.about(HEAD))?,
        bias: None,
    };
    Ok(Model {
        device: device.clone(),
        config,
        embeddings,
        layers,
        norm,
        head,
        dtype,
        activation_dtype,
        weights,
        files: Vec::new(),
        fingerprint: Default::default(),
    })
}

struct Loader<'a> {
    device: &'a Device,
    source: &'a mut dyn Source,
    weights: WeightType,
    dtype: DType,
    activation_dtype: DType,
    on_host: bool,
    in_place: bool,
}

impl Loader<'_> {
    fn layer(&mut self, config: &Config, index: usize) -> Result<Layer> {
        let Config { hidden, intermediate, head_dim, qkv_bias, output_bias, mlp_bias, .. } =
            *config;
        let (q, kv) = (config.heads * head_dim, config.kv_heads * head_dim);
        let layer = format!("model.layers.{index}");
        let (attention, mlp) = (&format!("{layer}.self_attn"), &format!("{layer}.mlp"));
        let mut head_norm = |name| self.norm(&format!("{attention}.{name}"), head_dim);
        Ok(Layer {
            head_norms: match config.head_norms {
                true => Some([head_norm("q_norm")?, head_norm("k_norm")?]),
                false => None,
            },
            attention_norm: self.norm(&format!("{layer}.input_layernorm"), hidden)?,
            qvk: self.projection(attention, &[("q", q), ("v", kv), ("k", kv)], hidden, qkv_bias)?,
            output: self.projection(attention, &[("o", hidden)], q, output_bias)?,
            mlp_norm: self.norm(&format!("{layer}.post_attention_layernorm"), hidden)?,
            gate_up: self.projection(
                mlp,
                &[("gate", intermediate), ("up", intermediate)],
                hidden,
                mlp_bias,
            )?,
            down: self.projection(mlp, &[("down", hidden)], intermediate, mlp_bias)?,
        })
    }

    fn norm(&mut self, name: &str, size: usize) -> Result<Buffer> {
        let weight = self.source.take(&format!("{name}.weight"), &[size])?;
        join(self.device, &[weight], self.activation_dtype, &[size])
    }

    /// `parts` are the names and output sizes of linear layers that share an input.
    fn projection(
        &mut self,
        module: &str,
        parts: &[(&str, usize)],
        inputs: usize,
        biased: bool,
    ) -> Result<Projection> {
        let (mut weights, mut biases) = (Vec::new(), Vec::new());
        for &(part, outputs) in parts {
            weights.push(
                self.source.take(&format!("{module}.{part}_proj.weight"), &[outputs, inputs])?,
            );
            if biased {
                biases.push(self.source.take(&format!("{module}.{part}_proj.bias"), &[outputs])?);
            }
        }
        let outputs = parts.iter().map(|&(_, outputs)| outputs).sum();
        let bias = biased.then(|| join(self.device, &biases, self.activation_dtype, &[outputs]));
        Ok(Projection {
            matrices: self.matrices(weights).map_err(|error| error.about(module))?,
            bias: bias.transpose()?,
        })
    }

    fn matrices(&self, mut parts: Vec<Tensor>) -> Result<Vec<Matrix>> {
        parts.dedup_by(|next, last| last.extend(next));
        let shape = [parts.iter().map(Tensor::rows).sum(), parts[0].columns];
        if let WeightType::Quantized(format) = self.weights {
            let weights =
                QuantizedWeights::new(self.device, &self.quantize(&parts, shape, format)?)?;
            return Ok(vec![Matrix::Quantized { weights, int8_activations: self.on_host }]);
        }
        // Activations in f32 can meet any type, so a part that is wider than the rest loses nothing.
        let dtype = if self.activation_dtype == DType::F32 {
            widest(&parts, self.dtype)
        } else {
            self.dtype
        };
        if self.in_place && parts.iter().all(|part| part.dtype == dtype && part.view().is_ok()) {
            return Ok(parts.into_iter().map(Matrix::Mapped).collect());
        }
        Ok(vec![Matrix::Dense(join(self.device, &parts, dtype, &shape)?)])
    }

    fn quantize(
        &self,
        parts: &[Tensor],
        shape: [usize; 2],
        format: WeightFormat,
    ) -> Result<QuantizedMatrix> {
        // A model on the CPU keeps to the threads that its device was given.
        let host = if self.on_host { self.device.clone() } else { Device::cpu()? };
        let quantize =
            |view| Ok(QuantizedMatrix::quantize_with_threads(view, format, host.info().units)?);
        match (parts.len(), parts[0].view()) {
            (1, Ok(view)) => quantize(view),
            _ => quantize(join(&host, parts, widest(parts, parts[0].dtype), &shape)?.view()),
        }
    }
}

/// `dtype` if all the parts have it, and otherwise f32.
fn widest(parts: &[Tensor], dtype: DType) -> DType {
    if parts.iter().all(|part| part.dtype == dtype) { dtype } else { DType::F32 }
}

/// Copies tensors end to end into one of this type and shape.
fn join(device: &Device, parts: &[Tensor], dtype: DType, shape: &[usize]) -> Result<Buffer> {
    let mut buffer = Buffer::zeros(device, dtype, shape)?;
    let (mut offset, mut converted) = (0, Vec::new());
    let mut append = |bytes: &[u8]| {
        offset += bytes.len();
        buffer.write_bytes(offset - bytes.len(), bytes)
    };
    for part in parts {
        if part.dtype == dtype {
            append(part.bytes())?;
            continue;
        }
        for piece in part.bytes().chunks(PIECE) {
            converted.resize(piece.len() / size_of_element(part.dtype) * size_of_element(dtype), 0);
            convert(piece, part.dtype, &mut converted, dtype);
            append(&converted)?;
        }
    }
    Ok(buffer)
}
