//! Checks one of a layer's operations on a sample of its rows and columns.

use std::fmt::Display;

use onchip::{Buffer, DType, Device};
use onchip_check::{Expected, Layer, Tensor};

use super::data::Noise;
use crate::common::{Error, Result, size};

/// Up to `most` indices below `count`, evenly spread, with the first and the last.
pub fn spread(count: usize, most: usize) -> Vec<usize> {
    let taken = count.min(most);
    (0..taken).map(|index| index * (count - 1) / (taken - 1).max(1)).collect()
}

/// Some rows of the matrix that `noise` fills.
pub fn rows_of(noise: &Noise, dtype: DType, rows: &[usize], width: usize) -> Tensor {
    Tensor::from_fn(dtype, &[rows.len(), width], |at| {
        noise.at(rows[at / width] * width + at % width)
    })
}

/// Compares the given rows and columns of each matrix with the results of `layer`, which has only those.
pub fn check(
    what: impl Display,
    layer: &Layer,
    results: &[(&str, &Buffer)],
    [rows, columns]: [&[usize]; 2],
) -> Result<()> {
    let (expected, host) = (Expected::of_layer(layer), Device::cpu()?);
    for &(name, matrix) in results {
        let (dtype, width) = (matrix.dtype(), matrix.shape()[1]);
        let (mut bytes, mut got) = (vec![0; width * dtype.bits() / 8], Vec::new());
        for row in rows {
            matrix.read_bytes(row * bytes.len(), &mut bytes)?;
            let values = Buffer::from_bytes(&host, &bytes, dtype, &[width])?.to_f32()?;
            got.extend(columns.iter().map(|&column| values[column]));
        }
        let comparison =
            expected.tensor(name).expect("the reference has every result").compare(&got);
        if !comparison.passed() {
            return Err(Error::failed(format!(
                "{what} gave a wrong result, so it was not timed (sampled {comparison}); run `onchip check`"
            )));
        }
    }
    Ok(())
}

/// Refuses at once a shape whose tensors would fill the device.
pub fn require_room(device: &Device, what: impl Display, bytes: f64, flags: &str) -> Result<()> {
    let memory = device.info().memory_bytes.unwrap_or(isize::MAX as usize);
    match bytes <= 0.9 * memory as f64 {
        true => Ok(()),
        false => Err(Error::input(format!(
            "{what} is too large: it takes {}, and {} has {}; lower {flags}",
            size::format(bytes as usize),
            device.id(),
            size::format(memory)
        ))),
    }
}

#[cfg(test)]
mod tests {
    use onchip::{Elementwise, Softmax};
    use onchip_check::Operation;

    use super::*;

    #[test]
    fn the_result_of_another_operation_is_not_timed() {
        let (device, noise) = (Device::cpu().unwrap(), Noise::new(DType::BF16, 1).unwrap());
        let x = noise.upload(&device, &[70, 90]).unwrap();
        let (rows, columns) = (spread(70, 8), spread(90, 90));
        let layer =
            Layer::new(Operation::Softmax, [("x", rows_of(&noise, DType::BF16, &rows, 90))]);
        let passes = |out: onchip::Result<Buffer>| {
            check("it", &layer, &[("out", &out.unwrap())], [&rows, &columns]).is_ok()
        };
        assert!(passes(Softmax::new(x.view()).run(&device)));
        assert!(!passes(Elementwise::silu(x.view()).run(&device)));
    }
}
