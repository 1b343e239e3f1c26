//! Quantised weights in onchip-core's layout.
#![allow(unsafe_code)]

use onchip_core::layer::{CodeLayout, PackedCodes};

use crate::error::Result;
use crate::spec::layer::PackedWeights;
use crate::spec::{QuantizedMatrix, WeightFormat, zeroed_weights};

fn layout(format: WeightFormat, shape: [usize; 2]) -> CodeLayout {
    CodeLayout::new(shape, format.bits(), format.group_size(), format.has_zero_point())
}

pub(in crate::backend::cpu) fn pack(matrix: &QuantizedMatrix) -> Result<Vec<u8>> {
    let layout = layout(matrix.format(), matrix.shape());
    let mut packed = zeroed_weights(layout.bytes())?;
    layout.pack(&matrix.codes, &matrix.scales, &matrix.zero_points, &mut packed);
    Ok(packed)
}

pub(in crate::backend::cpu) fn unpack(packed: &[u8], matrix: &mut QuantizedMatrix) {
    let layout = layout(matrix.format(), matrix.shape());
    layout.unpack(packed, &mut matrix.codes, &mut matrix.scales, &mut matrix.zero_points);
}

pub(super) fn codes(weights: &PackedWeights) -> PackedCodes<'_> {
    // SAFETY: these are the bytes of a host buffer that is borrowed for the call.
    let bytes = unsafe { std::slice::from_raw_parts(weights.bytes.first, weights.bytes.count()) };
    PackedCodes::new(layout(weights.format, weights.shape), bytes, weights.multiplier)
        .expect("host weights come from `pack`")
}
