//! Matrix products.

use onchip::DType;
use rayon::prelude::*;

use super::Solved;
use crate::layer::{Layer, Operation};
use crate::number::{precision, round_to_bits, ulp};
use crate::reference::arithmetic::{Arithmetic, Real};
use crate::tensor::Tensor;

/// The activations that share a scale.
const INT8_BLOCK: usize = 32;

/// Each element is one running sum, taken in order. The bias is a step of its own.
pub(super) fn multiply<A: Arithmetic>(layer: &Layer, dtype: DType, arithmetic: A) -> Solved {
    let weights = layer.input("w").map(transposed);
    let (a, b) = match &weights {
        Some(weights) => (layer.require("x"), weights),
        None => (layer.require("a"), layer.require("b")),
    };
    let ([.., rows, depth], [.., columns]) = (a.axes(), b.axes());
    let [outer, inner] = [0, 1].map(|axis| a.axes()[axis].max(b.axes()[axis]));
    // Dequantised weights may have more bits than the activations; their range is kept.
    let read = |&value: &f32| {
        let rounded = round_to_bits(value, precision(a.dtype));
        arithmetic.input(rounded, if value.is_finite() { value - rounded } else { 0.0 })
    };
    let b_values: Vec<_> = b.values.iter().map(read).collect();
    let largest: Vec<_> = b.values.chunks(columns).map(largest).collect();

    let solve_row = |row: usize| {
        let index = [row / rows / inner, row / rows % inner, row % rows];
        let (left, first) = (a.row(index), b.position([index[0], index[1], 0, 0]));
        let (mut sums, mut squares) = (vec![A::Real::of(0.0); columns], 0.0);
        for (step, &factor) in left.iter().enumerate() {
            squares += (f64::from(factor) * largest[first / columns + step]).powi(2);
            let (factor, right) = (A::Real::of(factor.into()), &b_values[first + step * columns..]);
            sums.iter_mut().zip(right).for_each(|(sum, &value)| *sum += factor * value);
        }
        sums.iter_mut().for_each(|sum| *sum = arithmetic.store(*sum, dtype));
        for (sum, &bias) in sums.iter_mut().zip(layer.input("bias").map_or(&[][..], Tensor::values))
        {
            *sum = arithmetic.store(*sum + A::Real::of(bias.into()), dtype);
        }
        (sums, f64::sqrt(squares))
    };
    let (sums, sizes): (Vec<_>, Vec<_>) =
        (0..outer * inner * rows).into_par_iter().map(solve_row).unzip();
    let slack = match layer.operation {
        Operation::Int8Linear => int8_slack(a, layer.require("w")),
        _ if a.dtype == DType::F32 => Vec::new(),
        // Tensor cores cut a sum short where f32 rounds it, which can lose two units every 16 terms.
        _ => sizes.iter().map(|&size| depth as f64 / 8.0 * ulp(size, DType::F32)).collect(),
    };
    Solved { values: sums.into_iter().flatten().map(Into::into).collect(), sizes, slack }
}

/// What rounding `x` to 8 bits may add to each element of `x . w^T`.
///
/// A block's step is its largest size over 127, and each activation moves by at most half a step. The worst
/// case would hide real faults, so where it is less this is six standard deviations of evenly spread moves.
fn int8_slack(x: &Tensor, w: &Tensor) -> Vec<f64> {
    let depth = x.axes()[3].max(1);
    let element = |steps: &[f64], weights: &[f32]| {
        let moves = weights.iter().zip(steps).map(|(&weight, step)| f64::from(weight.abs()) * step);
        let (sum, squares) = moves.fold((0.0, 0.0), |(sum, squares), x| (sum + x, squares + x * x));
        f64::min(sum / 2.0, 6.0 * f64::sqrt(squares / 12.0))
    };
    let row = |values: &[f32]| {
        let block = |block: &[f32]| vec![largest(block) / 127.0; block.len()];
        let steps: Vec<_> = values.chunks(INT8_BLOCK).flat_map(block).collect();
        w.values.chunks(depth).map(|weights| element(&steps, weights)).collect::<Vec<_>>()
    };
    x.values.chunks(depth).flat_map(row).collect()
}

fn largest(values: &[f32]) -> f64 {
    values.iter().filter(|x| x.is_finite()).fold(0.0, |most, x| x.abs().max(most)).into()
}

fn transposed(matrix: &Tensor) -> Tensor {
    let [.., rows, columns] = matrix.axes();
    let column = |column| (0..rows).map(move |row| matrix.values[row * columns + column]);
    let values = (0..columns).flat_map(column).collect();
    Tensor { dtype: matrix.dtype, shape: vec![columns, rows], values }
}
