//! Quantising weights.

use crate::device::{Device, DeviceId};
use crate::error::{Result, ensure};
use crate::ops::operand::Named;
use crate::spec::{DeviceOptions, QuantizedMatrix, WeightFormat};
use crate::tensor::{Location, View};

impl QuantizedMatrix {
    /// Quantises finite floats `[N, K]` in host memory, on all cores.
    ///
    /// Each group gets the scale, out of several tried, that leaves the least squared error.
    /// The result is the same on every machine.
    pub fn quantize(weights: View<'_>, format: WeightFormat) -> Result<Self> {
        quantize(&Device::cpu()?, &weights, format)
    }

    /// As [`quantize`](Self::quantize), on at most this many threads.
    pub fn quantize_with_threads(
        weights: View<'_>,
        format: WeightFormat,
        threads: usize,
    ) -> Result<Self> {
        quantize(
            &Device::open(DeviceId::Cpu, &DeviceOptions::new().threads(threads))?,
            &weights,
            format,
        )
    }
}

fn quantize(cpu: &Device, weights: &View<'_>, format: WeightFormat) -> Result<QuantizedMatrix> {
    let (shape, location) = (weights.shape(), weights.location());
    ensure!(
        shape.len() == 2,
        InvalidInput,
        "w has shape {shape:?}, but it must be [outputs, inputs]"
    );
    ensure!(
        location == Location::Host,
        InvalidInput,
        "w is on {location}, but weights are quantised in host memory; copy it there"
    );
    cpu.backend().quantize(&Named("w", weights).float()?.at(location)?, format)
}
