//! A model's weights, on a device.

mod fingerprint;
mod load;
mod projection;

use std::fmt;
use std::fs::File;
use std::path::Path;
use std::str::FromStr;
use std::sync::OnceLock;

use onchip::{Buffer, DType, Device, WeightFormat};

use crate::config::Config;
use crate::error::{Error, Result, ensure, error};
use crate::weights::{Checkpoint, RandomWeights, Tensor};
pub(crate) use projection::Projection;

/// How a model's matrices are kept. Reads and prints as `stored`, `f32`, or a [`WeightFormat`] such as `int4`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WeightType {
    /// In the checkpoint's own type.
    #[default]
    Stored,
    /// Widened to f32, which the activations and the cache then have too.
    F32,
    /// Quantised while they load. With a format of 4 bits, the output matrix keeps 8.
    Quantized(WeightFormat),
}

impl FromStr for WeightType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match &*text.trim().to_ascii_lowercase() {
            "stored" => Ok(Self::Stored),
            "f32" => Ok(Self::F32),
            name if name.starts_with("int") => Ok(Self::Quantized(name.parse()?)),
            _ => Err(error!(
                InvalidInput,
                "unknown weight type {text:?}; use stored, f32, int8 or int4"
            )),
        }
    }
}

impl fmt::Display for WeightType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stored => f.pad("stored"),
            Self::F32 => f.pad("f32"),
            Self::Quantized(format) => format.fmt(f),
        }
    }
}

/// A model's weights on a device. Any number of [`Session`](crate::Session)s can share it.
pub struct Model {
    pub(crate) device: Device,
    pub(crate) config: Config,
    /// Stays on the host, which needs only one row of it for each token.
    pub(crate) embeddings: Tensor,
    pub(crate) layers: Vec<Layer>,
    pub(crate) norm: Buffer,
    pub(crate) head: Projection,
    pub(crate) weights: WeightType,
    dtype: DType,
    activation_dtype: DType,
    /// Those that the weights came from, still at their starts. They stay the same if others take their names.
    files: Vec<File>,
    fingerprint: OnceLock<Result<u64>>,
}

pub(crate) struct Layer {
    pub attention_norm: Buffer,
    /// Queries, values and keys: the order in which a checkpoint is likeliest to have them side by side.
    pub qvk: Projection,
    /// For each head of the queries, and of the keys.
    pub head_norms: Option<[Buffer; 2]>,
    pub output: Projection,
    pub mlp_norm: Buffer,
    pub gate_up: Projection,
    pub down: Projection,
}

impl Model {
    /// Loads the `config.json` and safetensors files of a folder.
    ///
    /// The files are mapped into memory, so they must not be changed while the model lives.
    pub fn load(device: &Device, folder: impl AsRef<Path>, weights: WeightType) -> Result<Self> {
        let folder = folder.as_ref();
        ensure!(
            folder.is_dir(),
            InvalidInput,
            "{} is not a folder; give the one that has config.json and the weights",
            folder.display()
        );
        let (config, mut checkpoint) = (Config::read(folder)?, Checkpoint::open(folder)?);
        let model = load::model(device, config, &mut checkpoint, weights)?;
        checkpoint.check_all_taken()?;
        Ok(Self { files: checkpoint.into_files(), ..model })
    }

    /// A model of this shape with random weights, for timing. They have the type that the config names, or
    /// else bf16.
    pub fn random(device: &Device, config: Config, weights: WeightType) -> Result<Self> {
        let named = config.dtype.filter(|dtype| matches!(dtype, DType::F32 | DType::F16));
        let dtype = named.unwrap_or(DType::BF16);
        let bits = match weights {
            WeightType::Stored => dtype.bits(),
            WeightType::F32 => 32,
            WeightType::Quantized(format) => format.bits(),
        };
        let (needed, memory) = (config.parameters() * bits as u64 / 8, device.info().memory_bytes);
        ensure!(
            memory.is_none_or(|memory| needed <= memory as u64),
            OutOfMemory,
            "the weights take {:.1} GB, which is more than {} has; quantise them, or use a smaller model",
            needed as f64 / 1e9,
            device.id()
        );
        let mut source = RandomWeights::new(&config, dtype)?;
        load::model(device, config, &mut source, weights)
    }

    /// Its shape and limits.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The checkpoint's type, or f32 with [`WeightType::F32`]. A session's cache has it by default.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The type that passes between operations: f32 on a CPU, and [`dtype`](Self::dtype) on a GPU.
    pub fn activation_dtype(&self) -> DType {
        self.activation_dtype
    }

    /// The bytes of the matrices that each pass reads, with their scales. Embeddings count only if they are
    /// also the output matrix.
    pub fn weight_bytes(&self) -> usize {
        let layers = self
            .layers
            .iter()
            .flat_map(|layer| [&layer.qvk, &layer.output, &layer.gate_up, &layer.down]);
        layers.chain([&self.head]).map(Projection::bytes).sum()
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, layers) = (self.config.model_type(), self.layers.len());
        write!(f, "Model({kind}, {layers} layers, on {})", self.device.id())
    }
}
