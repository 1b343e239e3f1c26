//! Quantised weights: what they stand for, and how ggml stores them.

use onchip::{DType, QuantizedMatrix, WeightFormat, f16};

use crate::tensor::Tensor;

/// The parts of a quantised matrix `[N, K]`.
#[derive(Clone, Debug)]
pub(crate) struct Codes {
    pub format: WeightFormat,
    pub shape: [usize; 2],
    pub codes: Vec<i8>,
    pub scales: Vec<f16>,
    pub zero_points: Option<Vec<i8>>,
    pub multiplier: f32,
}

impl Codes {
    pub fn of(matrix: &QuantizedMatrix) -> Self {
        Self {
            format: matrix.format(),
            shape: matrix.shape(),
            codes: matrix.codes().to_vec(),
            scales: matrix.scales().to_vec(),
            zero_points: matrix.zero_points().map(<[i8]>::to_vec),
            multiplier: matrix.multiplier(),
        }
    }

    /// The weights, which f32 holds exactly: a scale has 11 bits, and a code less its zero point 8.
    pub fn dequantised(&self) -> Tensor {
        let (depth, size) = (self.shape[1], self.format.group_size());
        let mut values = Vec::with_capacity(self.codes.len());
        let groups = self.codes.chunks(depth.max(1)).flat_map(|row| row.chunks(size));
        for (group, codes) in groups.enumerate() {
            let zero = self.zero_points.as_ref().map_or(0, |zeros| i32::from(zeros[group]));
            let step = f64::from(self.multiplier) * self.scales[group].to_f64();
            values.extend(
                codes.iter().map(|&code| (step * f64::from(i32::from(code) - zero)) as f32),
            );
        }
        Tensor { dtype: DType::F32, shape: self.shape.to_vec(), values }
    }

    /// As Q8_0 or Q4_0. Byte `i` of a Q4_0 block holds codes `i` and `16 + i`, counted from 0.
    pub fn ggml_blocks(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (scale, codes) in self.scales.iter().zip(self.codes.chunks(32)) {
            bytes.extend(scale.to_le_bytes());
            match self.format.bits() {
                8 => bytes.extend(codes.iter().map(|&code| code as u8)),
                _ => bytes
                    .extend((0..16).map(|i| (codes[i] + 8) as u8 + 16 * (codes[16 + i] + 8) as u8)),
            }
        }
        bytes
    }
}

/// The squared error of the plain way to quantise a group: its range in even steps, each weight to the nearest.
pub(crate) fn plain_squared_error(group: &[f32], bits: usize, zero_point: bool) -> f64 {
    let weights = || group.iter().map(|&weight| f64::from(weight));
    let (least, most) = (weights().fold(0.0, f64::min), weights().fold(0.0, f64::max));
    let step = match zero_point {
        true => (most - least) / f64::from((1 << bits) - 1),
        false => most.max(-least) / f64::from((1 << (bits - 1)) - 1),
    };
    let error =
        |weight: f64| if step == 0.0 { 0.0 } else { weight - step * (weight / step).round() };
    weights().map(|weight| error(weight).powi(2)).sum()
}
