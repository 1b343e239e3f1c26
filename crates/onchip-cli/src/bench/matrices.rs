//! Weights of any size, dense or quantised, whose rows the host can name.

use std::fmt;
use std::str::FromStr;

use onchip::{
    Buffer, DType, Device, QuantizedMatrix, QuantizedWeights, Result, WeightFormat, Weights, f16,
};
use onchip_check::Tensor;

use super::data::Noise;
use super::sampled::rows_of;

/// What `--weights` names.
#[derive(Clone, Copy, Debug)]
pub enum Format {
    Dense(DType),
    Quantized(WeightFormat),
}

impl FromStr for Format {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        match text.parse() {
            Ok(dtype @ (DType::F32 | DType::F16 | DType::BF16)) => Ok(Self::Dense(dtype)),
            _ => text
                .parse()
                .map(Self::Quantized)
                .map_err(|error| format!("{error}. Dense weights are f32, f16 or bf16")),
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dense(dtype) => f.pad(dtype.name()),
            Self::Quantized(format) => format.fmt(f),
        }
    }
}

impl Format {
    /// What a matrix holds, without any padding that a device adds.
    pub fn bytes(self, [outputs, inputs]: [usize; 2]) -> f64 {
        let row = match self {
            Self::Dense(dtype) => inputs as f64 * dtype.bits() as f64,
            Self::Quantized(format) => {
                let group = 16 + usize::from(format.has_zero_point()) * format.bits();
                inputs as f64 * format.bits() as f64
                    + inputs.div_ceil(format.group_size()) as f64 * group as f64
            }
        };
        outputs as f64 * row / 8.0
    }
}

/// Copies of one matrix on a device.
pub struct Matrices {
    format: Format,
    inputs: usize,
    noise: Noise,
    dense: Vec<Buffer>,
    quantized: Vec<QuantizedWeights>,
}

impl Matrices {
    pub fn new(device: &Device, format: Format, shape: [usize; 2], copies: usize) -> Result<Self> {
        let dtype = if let Format::Dense(dtype) = format { dtype } else { DType::F32 };
        let (noise, copies) = (Noise::new(dtype, 2)?, 0..copies);
        let mut all =
            Self { format, inputs: shape[1], noise, dense: Vec::new(), quantized: Vec::new() };
        if let Format::Quantized(format) = format {
            let matrix = all.codes(format, &(0..shape[0]).collect::<Vec<_>>())?;
            all.quantized =
                copies.map(|_| QuantizedWeights::new(device, &matrix)).collect::<Result<_>>()?;
        } else {
            all.dense = copies.map(|_| all.noise.upload(device, &shape)).collect::<Result<_>>()?;
        }
        Ok(all)
    }

    pub fn copies(&self) -> Vec<Weights<'_>> {
        let dense = self.dense.iter().map(|buffer| buffer.view().into());
        dense.chain(self.quantized.iter().map(Weights::from)).collect()
    }

    /// The values of some rows.
    pub fn rows(&self, rows: &[usize]) -> Result<Tensor> {
        Ok(match self.format {
            Format::Dense(dtype) => rows_of(&self.noise, dtype, rows, self.inputs),
            Format::Quantized(format) => {
                let values = self.codes(format, rows)?.dequantize()?;
                Tensor::from_fn(DType::F32, &[rows.len(), self.inputs], |at| values[at])
            }
        })
    }

    /// Some rows, drawn as codes: quantising would take far longer than timing does.
    fn codes(&self, format: WeightFormat, rows: &[usize]) -> Result<QuantizedMatrix> {
        let (range, spread) = (format.code_range(), (1 << format.bits()) as f32 / 6.0);
        let numbers = |count: usize| {
            rows.iter()
                .flat_map(move |row| (0..count).map(move |at| self.noise.at(row * count + at)))
        };
        let code = |number: f32| ((number * spread) as i8).clamp(*range.start(), *range.end());
        let groups = self.inputs.div_ceil(format.group_size());
        QuantizedMatrix::from_parts(
            format,
            [rows.len(), self.inputs],
            numbers(self.inputs).map(code).collect(),
            numbers(groups).map(|number| f16::from_f32((1.0 + number / 8.0) / spread)).collect(),
            format
                .has_zero_point()
                .then(|| numbers(groups).map(|number| code(number / 2.0)).collect()),
        )
    }
}
