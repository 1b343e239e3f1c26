//! What the codes and scales of a cache mean.

use std::f64::consts::FRAC_1_SQRT_2;

use onchip::{DType, KvFormat};

use crate::tensor::Tensor;

/// The elements that share a scale.
pub(crate) const BLOCK: usize = 32;

/// One head's elements as they are stored: still padded, and still rotated if its format is.
pub(crate) fn stored(codes: &Tensor, scales: Option<&Tensor>, line: usize) -> Vec<f64> {
    let values = codes.line(line).iter().map(|&code| f64::from(code));
    let Some(scales) = scales.map(|scales| scales.line(line)) else { return values.collect() };
    let scale = |index: usize| f64::from(scales[index]);
    if codes.dtype != DType::U8 {
        return values.enumerate().map(|(at, code)| code * scale(at / BLOCK)).collect();
    }
    let halves = values.flat_map(|byte| [byte as u8 & 15, byte as u8 >> 4]).enumerate();
    halves
        .map(|(at, code)| f64::from(code) * scale(at / BLOCK * 2) + scale(at / BLOCK * 2 + 1))
        .collect()
}

/// One head's `size` elements.
pub(crate) fn head(codes: &Tensor, scales: Option<&Tensor>, line: usize, size: usize) -> Vec<f64> {
    let mut head = stored(codes, scales, line);
    rotate(&mut head, codes.dtype);
    head.truncate(size);
    head
}

/// Applies the orthonormal Walsh-Hadamard transform to each block, if codes of this type are so stored.
pub(crate) fn rotate(head: &mut [f64], codes: DType) {
    if !KvFormat::of(codes).is_some_and(KvFormat::is_rotated) {
        return;
    }
    for block in head.as_chunks_mut::<BLOCK>().0 {
        for distance in (0..BLOCK.ilog2()).map(|bit| 1 << bit) {
            for low in (0..BLOCK).filter(|at| at & distance == 0) {
                let (x, y) = (block[low], block[low + distance]);
                (block[low], block[low + distance]) =
                    ((x + y) * FRAC_1_SQRT_2, (x - y) * FRAC_1_SQRT_2);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rotation_is_the_hadamard_matrix_in_natural_order() {
        for column in 0..BLOCK {
            let mut unit: [f64; BLOCK] = std::array::from_fn(|at| f64::from(at == column));
            rotate(&mut unit, DType::I8);
            for (row, got) in unit.into_iter().enumerate() {
                let sign = (-1_f64).powi((row & column).count_ones() as i32);
                assert!((got - sign / 32_f64.sqrt()).abs() < 1e-15, "{row}, {column}");
            }
        }
    }

    #[test]
    fn int4_has_its_first_code_in_the_low_half_and_a_constant_block_is_one_spike() {
        let scales = Tensor::from_fn(DType::BF16, &[2], |at| [0.5, -1.0][at]);
        let codes = Tensor::from_fn(DType::U8, &[16], |_| f32::from(0x62_u8));
        assert_eq!(stored(&codes, Some(&scales), 0)[..3], [0.0, 2.0, 0.0]);
        let head = head(&codes, Some(&scales), 0, 3);
        assert_eq!(
            head.iter().map(|x| (x * x.abs()).round()).collect::<Vec<_>>(),
            [32.0, -32.0, 0.0]
        );
    }
}
