//! The quantiser and the imports.

use onchip::{Buffer, DType, QuantizedMatrix, QuantizedWeights, View, WeightFormat, f16};
use onchip_check::Random;

use crate::common::{cpu, numbers};

fn formats() -> impl Iterator<Item = WeightFormat> {
    let widths = [WeightFormat::int8(), WeightFormat::int4()].into_iter();
    let groups = widths.flat_map(|format| [32, 64, 128].map(|group| format.group(group)));
    groups.flat_map(|format| [format, format.zero_point(true)])
}

fn quantized(weights: &[f32], rows: usize, format: WeightFormat) -> QuantizedMatrix {
    let view = View::new(weights, &[rows, weights.len() / rows]).unwrap();
    QuantizedMatrix::quantize(view, format).unwrap()
}

fn squared_error(weights: &[f32], found: &[f32]) -> f64 {
    weights.iter().zip(found).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2)).sum()
}

fn error_in(weights: &[f32], format: WeightFormat) -> f64 {
    squared_error(weights, &quantized(weights, 1, format).dequantize().unwrap())
}

#[test]
fn formats_read_back_what_they_print() {
    for format in formats() {
        assert_eq!(format.to_string().parse::<WeightFormat>().unwrap(), format);
    }
    assert_eq!(" INT8-g32 ".parse::<WeightFormat>().unwrap().to_string(), "int8");
}

#[test]
fn the_search_beats_rounding_to_the_largest_weight() {
    let weights = numbers(&mut Random::new(1), 1 << 14);
    for format in formats() {
        let most = f32::from(*format.code_range().end());
        let plain = weights.chunks(format.group_size()).flat_map(|group| {
            let scale = group.iter().fold(0.0, |largest, x| x.abs().max(largest)) / most;
            group.iter().map(move |x| (x / scale).round() * scale)
        });
        let ratio =
            error_in(&weights, format) / squared_error(&weights, &plain.collect::<Vec<_>>());
        assert!(ratio < if format.bits() == 4 { 0.8 } else { 0.95 }, "{format}: {ratio}");
    }
}

#[test]
fn a_zero_point_serves_weights_of_one_sign() {
    let weights: Vec<_> = numbers(&mut Random::new(2), 4096).into_iter().map(f32::abs).collect();
    for format in [WeightFormat::int8(), WeightFormat::int4()] {
        assert!(error_in(&weights, format.zero_point(true)) < 0.35 * error_in(&weights, format));
    }
}

#[test]
fn tiny_huge_and_zero_weights_survive() {
    for format in formats() {
        for value in [0.001, 0.0, -1e-30, 3e38, f32::MAX, 1e-40] {
            let found = quantized(&[value; 512], 1, format).dequantize().unwrap();
            let is_close = |found: &f32| (found - value).abs() <= value.abs() / 1000.0;
            assert!(found.iter().all(is_close), "{format}: {value} became {}", found[0]);
        }
        let uneven = [[1.0; 128], [1e-6; 128], [0.0; 128]].concat();
        let found = quantized(&uneven, 3, format).dequantize().unwrap();
        assert!(uneven.iter().zip(found).all(|(a, b)| (a - b).abs() <= a / 1000.0), "{format}");
    }
}

#[test]
fn strides_types_and_threads_change_no_code() {
    let (device, shape, format) = (cpu(), [700, 201], WeightFormat::int4().zero_point(true));
    let weights = numbers(&mut Random::new(3), shape[0] * shape[1]);
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let stored = Buffer::from_f32(&device, &weights, dtype, &shape).unwrap();
        let exact = stored.to_f32().unwrap();
        let expected = quantized(&exact, shape[0], format);
        assert_eq!(
            QuantizedMatrix::quantize_with_threads(stored.view(), format, 3).unwrap(),
            expected
        );

        let columns: Vec<_> =
            (0..exact.len()).map(|at| exact[at % shape[0] * shape[1] + at / shape[0]]).collect();
        let columns = Buffer::from_f32(&device, &columns, dtype, &[shape[1], shape[0]]).unwrap();
        let view = columns.view().permute(&[1, 0]).unwrap();
        assert_eq!(QuantizedMatrix::quantize_with_threads(view, format, 1).unwrap(), expected);
    }
}

#[test]
fn weights_come_back_from_a_device_unchanged() {
    for (format, shape) in
        formats().zip([[17, 150], [1, 1], [0, 40], [3, 0], [32, 256]].iter().cycle())
    {
        let weights = numbers(&mut Random::new(4), shape[0] * shape[1]);
        let matrix =
            QuantizedMatrix::quantize(View::new(&weights, shape).unwrap(), format).unwrap();
        let weights = QuantizedWeights::new(&cpu(), &matrix).unwrap();
        assert_eq!(weights.to_matrix().unwrap(), matrix);
    }
}

#[test]
fn ggml_blocks_are_read_exactly() {
    let block = |scale: f32, codes: &[u8]| [&f16::from_f32(scale).to_le_bytes(), codes].concat();
    let signed: Vec<_> = (0..32_i32).map(|index| 8 * index - 128).collect();
    let bytes = block(-0.5, &signed.iter().map(|&code| code as u8).collect::<Vec<_>>());
    let found = QuantizedMatrix::from_q8_0(&bytes, 1, 32).unwrap().dequantize().unwrap();
    assert_eq!(found, signed.iter().map(|&code| code as f32 * -0.5).collect::<Vec<_>>());

    // The low halves count up and the high halves down.
    let pairs: Vec<_> = (0..16).map(|low| low | (15 - low) << 4).collect();
    let bytes = [block(2.0, &pairs), block(0.0, &pairs)].concat();
    let found = QuantizedMatrix::from_q4_0(&bytes, 2, 32).unwrap().dequantize().unwrap();
    let first = (-8..8).chain((-8..8).rev()).map(|code| 2.0 * code as f32);
    assert_eq!(found, first.chain([0.0; 32]).collect::<Vec<_>>());
}
