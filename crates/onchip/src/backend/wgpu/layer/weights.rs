//! Quantised weights as `weights.wgsl` reads them.
//!
//! Each output has one run of bytes: its codes in blocks of 32, then a header for each group, then padding to 16
//! bytes. A header is an f16 scale and, if the format has one, an i16 zero point. Eight 4-bit codes share a word:
//! the first four in its bytes' low halves and the others in their high halves, each plus 8.

use half::f16;

use crate::error::Result;
use crate::spec::{QuantizedMatrix, WeightFormat, zeroed_weights};

const BLOCK: usize = 32;

pub(super) struct Layout {
    pub code_bytes: usize,
    pub header_bytes: usize,
    pub row_bytes: usize,
    groups: usize,
}

impl Layout {
    pub fn new(format: WeightFormat, depth: usize) -> Self {
        let code_bytes = depth.next_multiple_of(BLOCK) / 8 * format.bits();
        let (groups, header_bytes) =
            (depth.div_ceil(format.group_size()), 2 + 2 * usize::from(format.has_zero_point()));
        Self {
            code_bytes,
            header_bytes,
            row_bytes: (code_bytes + groups * header_bytes).next_multiple_of(16),
            groups,
        }
    }
}

/// The byte of a 4-bit code, and its shift.
fn nibble(column: usize) -> (usize, usize) {
    (column / 8 * 4 + column % 4, column & 4)
}

pub(crate) fn pack(matrix: &QuantizedMatrix) -> Result<Vec<u8>> {
    let ([outputs, depth], format) = (matrix.shape(), matrix.format());
    let layout = Layout::new(format, depth);
    let mut packed = zeroed_weights(outputs.saturating_mul(layout.row_bytes))?;
    for (output, row) in packed.chunks_mut(layout.row_bytes.max(1)).enumerate() {
        let (codes, headers) = row.split_at_mut(layout.code_bytes);
        for (column, &code) in matrix.codes[output * depth..][..depth].iter().enumerate() {
            let (byte, shift) = nibble(column);
            match format.bits() {
                4 => codes[byte] |= ((code + 8) as u8) << shift,
                _ => codes[column] = code as u8,
            }
        }
        let groups = output * layout.groups..(output + 1) * layout.groups;
        for (group, header) in groups.zip(headers.chunks_mut(layout.header_bytes)) {
            header[..2].copy_from_slice(&matrix.scales[group].to_le_bytes());
            if let Some(&zero) = matrix.zero_points.get(group) {
                header[2..].copy_from_slice(&i16::from(zero).to_le_bytes());
            }
        }
    }
    Ok(packed)
}

pub(crate) fn unpack(packed: &[u8], matrix: &mut QuantizedMatrix) {
    let ([outputs, depth], format) = (matrix.shape(), matrix.format());
    let layout = Layout::new(format, depth);
    for (output, row) in packed.chunks(layout.row_bytes.max(1)).take(outputs).enumerate() {
        let (codes, headers) = row.split_at(layout.code_bytes);
        for (column, code) in matrix.codes[output * depth..][..depth].iter_mut().enumerate() {
            let (byte, shift) = nibble(column);
            *code = match format.bits() {
                4 => (codes[byte] >> shift & 15) as i8 - 8,
                _ => codes[column] as i8,
            };
        }
        let groups = output * layout.groups..(output + 1) * layout.groups;
        for (group, header) in groups.zip(headers.chunks(layout.header_bytes)) {
            matrix.scales[group] = f16::from_le_bytes([header[0], header[1]]);
            if let Some(zero) = matrix.zero_points.get_mut(group) {
                *zero = header[2] as i8;
            }
        }
    }
}
