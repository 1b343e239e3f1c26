//! Quantised weights on a device.

use std::fmt;

use crate::buffer::Buffer;
use crate::device::Device;
use crate::error::Result;
use crate::spec::call::Operand;
use crate::spec::layer::PackedWeights;
use crate::spec::{QuantizedMatrix, WeightFormat};
use crate::tensor::Location;

/// A [`QuantizedMatrix`] in a device's memory, laid out for its kernels. [`Linear`](crate::Linear) takes it.
pub struct QuantizedWeights {
    device: Device,
    packed: Buffer,
    format: WeightFormat,
    shape: [usize; 2],
    multiplier: f32,
}

impl QuantizedWeights {
    /// Repacks the matrix and copies it to the device.
    pub fn new(device: &Device, matrix: &QuantizedMatrix) -> Result<Self> {
        let bytes = device.backend().pack_weights(matrix)?;
        Ok(Self {
            device: device.clone(),
            packed: Buffer::from_slice(device, &bytes, &[bytes.len()])?,
            format: matrix.format(),
            shape: matrix.shape(),
            multiplier: matrix.multiplier(),
        })
    }

    /// Copies it back to the host, as the matrix that it was made from.
    pub fn to_matrix(&self) -> Result<QuantizedMatrix> {
        let mut matrix = QuantizedMatrix::zeros(self.format, self.shape)?;
        self.device.backend().unpack_weights(&self.packed.to_bytes()?, &mut matrix)?;
        matrix.with_multiplier(self.multiplier)
    }

    /// `[N, K]`: outputs, then inputs.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// How it is quantised.
    pub fn format(&self) -> WeightFormat {
        self.format
    }

    /// Where it lives.
    pub fn location(&self) -> Location {
        self.packed.view().location()
    }

    /// The device memory that it takes.
    pub fn bytes(&self) -> usize {
        self.packed.shape()[0]
    }

    pub(crate) fn packed(&self) -> PackedWeights {
        let Self { format, shape, multiplier, .. } = *self;
        PackedWeights { bytes: Operand::new(&self.packed.view()), format, shape, multiplier }
    }
}

impl fmt::Debug for QuantizedWeights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "QuantizedWeights({} {:?} on {})", self.format, self.shape, self.location())
    }
}
