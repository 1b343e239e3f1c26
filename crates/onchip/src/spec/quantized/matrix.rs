//! A quantised matrix's parts, and what holds between them.

use std::fmt;

use half::f16;

use super::WeightFormat;
use crate::error::{Result, ensure, error};

const LARGEST_SIDE: usize = 1 << 29;

/// Quantised weights `[N, K]` in host memory: `w = multiplier * scale * (code - zero)`.
///
/// Each row is cut into groups, of which the last may be short. A group has an f16 scale and, if the format
/// says so, a zero point. To multiply by the matrix, put it on a device as
/// [`QuantizedWeights`](crate::QuantizedWeights).
///
/// ```
/// use onchip::{QuantizedMatrix, View, WeightFormat};
///
/// let weights = [0.5_f32, -1.0, 0.25, 0.0];
/// let matrix = QuantizedMatrix::quantize(View::new(&weights, &[1, 4])?, WeightFormat::int4())?;
/// assert_eq!(matrix.dequantize()?, weights);
/// # Ok::<(), onchip::Error>(())
/// ```
#[derive(Clone, PartialEq)]
pub struct QuantizedMatrix {
    format: WeightFormat,
    shape: [usize; 2],
    multiplier: f32,
    /// `[N, K]`, a byte each whatever their width.
    pub(crate) codes: Vec<i8>,
    /// `[N, groups]`, all finite, of either sign.
    pub(crate) scales: Vec<f16>,
    /// `[N, groups]`, or empty if the format has none.
    pub(crate) zero_points: Vec<i8>,
}

impl QuantizedMatrix {
    /// Takes weights that were quantised elsewhere. The multiplier is 1.
    ///
    /// `codes` is row-major `[N, K]`, one to a byte. `scales` is row-major `[N, groups]`, and so is
    /// `zero_points`, which is given if and only if the format has them. Codes and zero points are signed:
    /// subtract 8 (or 128) from both if they count from 0.
    pub fn from_parts(
        format: WeightFormat,
        shape: [usize; 2],
        codes: Vec<i8>,
        scales: Vec<f16>,
        zero_points: Option<Vec<i8>>,
    ) -> Result<Self> {
        let [weights, groups] = counts(format, shape)?;
        ensure!(
            zero_points.is_some() == format.has_zero_point(),
            InvalidInput,
            "zero_points must be given if and only if the format has them, and it is {format}"
        );
        let lengths = [
            ("codes", codes.len(), weights),
            ("scales", scales.len(), groups),
            ("zero_points", zero_points.as_ref().map_or(groups, Vec::len), groups),
        ];
        for (name, given, needed) in lengths {
            ensure!(
                given == needed,
                InvalidInput,
                "{name} has {given} elements, but {format} weights of shape {shape:?} need {needed}"
            );
        }
        let (zero_points, range) = (zero_points.unwrap_or_default(), format.code_range());
        for (name, values) in [("codes", &codes), ("zero_points", &zero_points)] {
            if let Some(at) = values.iter().position(|value| !range.contains(value)) {
                return Err(error!(
                    InvalidInput,
                    "{name}[{at}] is {}, outside {format}'s {range:?}; subtract 8 from values that count from 0",
                    values[at]
                ));
            }
        }
        Self { format, shape, multiplier: 1.0, codes, scales, zero_points }.with_finite_scales()
    }

    /// Sets the power of two that every weight is multiplied by.
    pub fn with_multiplier(self, multiplier: f32) -> Result<Self> {
        const FRACTION: u32 = (1 << 23) - 1;
        ensure!(
            multiplier.is_normal() && multiplier > 0.0 && multiplier.to_bits() & FRACTION == 0,
            InvalidInput,
            "the multiplier is {multiplier}; give a power of two from 2^-126 to 2^127"
        );
        Ok(Self { multiplier, ..self })
    }

    /// A matrix of zeros, for its parts to be filled in.
    pub(crate) fn zeros(format: WeightFormat, shape: [usize; 2]) -> Result<Self> {
        let [weights, groups] = counts(format, shape)?;
        Ok(Self {
            format,
            shape,
            multiplier: 1.0,
            codes: zeroed_weights(weights)?,
            scales: zeroed_weights(groups)?,
            zero_points: zeroed_weights(if format.has_zero_point() { groups } else { 0 })?,
        })
    }

    pub(super) fn with_finite_scales(self) -> Result<Self> {
        let Some(at) = self.scales.iter().position(|scale| !scale.is_finite()) else {
            return Ok(self);
        };
        let (row, group) = (at / self.groups_per_row(), at % self.groups_per_row());
        Err(error!(
            InvalidInput,
            "the scale of row {row}, group {group} is {}; scales must be finite, so check where the weights came from",
            self.scales[at]
        ))
    }

    /// How it is quantised.
    pub fn format(&self) -> WeightFormat {
        self.format
    }

    /// `[N, K]`: outputs, then inputs.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// The groups in a row, a short last one included.
    pub fn groups_per_row(&self) -> usize {
        self.shape[1].div_ceil(self.format.group_size())
    }

    /// A power of two that brings the scales of very small or very large weights into f16's range.
    pub fn multiplier(&self) -> f32 {
        self.multiplier
    }

    /// Row-major `[N, K]`, one to a byte.
    pub fn codes(&self) -> &[i8] {
        &self.codes
    }

    /// Row-major `[N, groups]`. A scale may be negative.
    pub fn scales(&self) -> &[f16] {
        &self.scales
    }

    /// Row-major `[N, groups]`, if the format has them.
    pub fn zero_points(&self) -> Option<&[i8]> {
        self.format.has_zero_point().then_some(&self.zero_points)
    }

    /// The weights that the codes stand for, row-major `[N, K]`.
    pub fn dequantize(&self) -> Result<Vec<f32>> {
        let mut weights = zeroed_weights(self.codes.len())?;
        let (length, size) = (self.shape[1].max(1), self.format.group_size());
        let codes = self.codes.chunks(length).flat_map(|row| row.chunks(size));
        let groups = weights.chunks_mut(length).flat_map(|row| row.chunks_mut(size));
        for (index, (group, codes)) in groups.zip(codes).enumerate() {
            let scale = self.scales[index].to_f32();
            let zero = self.zero_points.get(index).copied().map_or(0.0, f32::from);
            for (weight, &code) in group.iter_mut().zip(codes) {
                *weight = scale * (f32::from(code) - zero) * self.multiplier;
            }
        }
        Ok(weights)
    }
}

impl fmt::Debug for QuantizedMatrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "QuantizedMatrix({} {:?})", self.format, self.shape)
    }
}

/// The weights and the groups in a matrix, if there can be such a matrix.
pub(super) fn counts(format: WeightFormat, shape: [usize; 2]) -> Result<[usize; 2]> {
    let (group, [rows, columns]) = (format.check()?.group_size(), shape);
    ensure!(
        rows.max(columns) <= LARGEST_SIDE && rows.checked_mul(columns).is_some(),
        InvalidInput,
        "weights of shape {shape:?} are too large; the most along a side is {LARGEST_SIDE}"
    );
    Ok([rows * columns, rows * columns.div_ceil(group)])
}

/// Host memory for a matrix, or for a part of one.
pub(crate) fn zeroed_weights<T: bytemuck::Zeroable>(count: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(count).map_err(|()| {
        let bytes = count.saturating_mul(size_of::<T>());
        error!(OutOfMemory, "no host memory for {bytes} bytes of weights; use a smaller matrix")
    })
}
