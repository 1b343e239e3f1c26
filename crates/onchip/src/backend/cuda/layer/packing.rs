//! Quantised weights in the order that `weights.cuh` reads them.
//!
//! After a header come strips of 16 outputs. A strip has the codes of all its groups, which so fill whole cache
//! lines, and then each group's terms: 16 f16 scales, and 16 zero points if there are any. Codes and zero points
//! count from 0, and the codes of each 32 inputs are dealt to the lanes of a warp as `mma` wants its right operand.

use std::num::NonZero;

use half::f16;

use crate::error::Result;
use crate::spec::{QuantizedMatrix, WeightFormat, zeroed_weights};

pub(crate) const STRIP: usize = 16;
pub(crate) const UNIT: usize = 32;
/// Ends in an f32: what a kernel that rounds the weights to f16 first multiplies them by.
pub(crate) const HEADER_BYTES: usize = 128;
/// Keeps any scale times any code within f16.
const SHRINK: f32 = 1.0 / 256.0;

pub(crate) fn group_bytes(format: WeightFormat) -> usize {
    code_bytes(format) + term_bytes(format)
}

pub(crate) fn strip_bytes(format: WeightFormat, inputs: usize) -> usize {
    (inputs.div_ceil(format.group_size()) * group_bytes(format)).next_multiple_of(HEADER_BYTES)
}

fn term_bytes(format: WeightFormat) -> usize {
    STRIP * (2 + usize::from(format.has_zero_point()))
}

fn code_bytes(format: WeightFormat) -> usize {
    STRIP * format.group_size() * format.bits() / 8
}

/// Where one output's parts lie, in a group's codes and in its terms.
struct Places {
    /// The bit at which each code starts.
    codes: Vec<usize>,
    scale: usize,
    zero_point: usize,
}

impl Places {
    fn of_strip(format: WeightFormat) -> [Self; STRIP] {
        let bits = format.bits();
        std::array::from_fn(|output| {
            let bit = |input: usize| {
                let lane = output % 8 * 4 + input % 8 / 2;
                // A lane has eight pairs in a unit, and a pair lies in the two halves of a word.
                let pair = input % UNIT / 16 * 4 + output / 8 * 2 + input % 16 / 8;
                let (word, place) = (pair / (16 / bits), pair % (16 / bits));
                (input / UNIT * 32 + lane) * 16 * bits + 32 * word + input % 2 * 16 + place * bits
            };
            Self {
                codes: (0..format.group_size()).map(bit).collect(),
                scale: 2 * output,
                zero_point: 2 * STRIP + output,
            }
        })
    }
}

pub(crate) fn pack(matrix: &QuantizedMatrix, most_threads: Option<usize>) -> Result<Vec<u8>> {
    let (format, [outputs, inputs]) = (matrix.format(), matrix.shape());
    let strip = strip_bytes(format, inputs);
    // Even with no strips, their address must be one of this allocation's.
    let bytes = HEADER_BYTES + (outputs.div_ceil(STRIP) * strip).max(1);
    let mut packed = zeroed_weights(bytes)?;
    let (header, strips) = packed.split_at_mut(HEADER_BYTES);

    let largest = matrix.scales.iter().map(|scale| scale.to_bits() & 0x7fff).max().unwrap_or(0);
    let widest = (1 << format.bits() >> usize::from(!format.has_zero_point())) as f32;
    let fits = f16::from_bits(largest).to_f32() * widest <= f16::MAX.to_f32();
    header[HEADER_BYTES - 4..].copy_from_slice(&if fits { 1.0 } else { SHRINK }.to_le_bytes());

    // A model has billions of codes, and each is placed by itself.
    const CODES_PER_THREAD: usize = 1 << 20;
    let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
    let threads =
        (matrix.codes.len() / CODES_PER_THREAD).clamp(1, cores.min(most_threads.unwrap_or(cores)));
    let places = Places::of_strip(format);
    let left = std::sync::Mutex::new(strips.chunks_mut(strip.max(1)).enumerate());
    let work = || {
        while let Some((index, strip)) = left.lock().ok().and_then(|mut left| left.next()) {
            for (output, places) in (index * STRIP..outputs).zip(&places) {
                pack_output(matrix, output, places, strip);
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..threads {
            // If no thread can be had, this one does it all.
            let _ = std::thread::Builder::new().spawn_scoped(scope, work);
        }
        work();
    });
    Ok(packed)
}

fn pack_output(matrix: &QuantizedMatrix, output: usize, places: &Places, strip: &mut [u8]) {
    let (format, inputs) = (matrix.format(), matrix.shape()[1]);
    let raised = |code: i8| code.wrapping_sub(*format.code_range().start()) as u8;
    let codes = matrix.codes[output * inputs..][..inputs].chunks(format.group_size());
    let (groups, terms) = strip.split_at_mut(matrix.groups_per_row() * code_bytes(format));
    let groups = groups.chunks_mut(code_bytes(format)).zip(terms.chunks_mut(term_bytes(format)));
    let groups = groups.zip(codes);
    for (index, ((group, terms), codes)) in (output * matrix.groups_per_row()..).zip(groups) {
        let zero_point = matrix.zero_points.get(index).copied();
        // A short group is filled up with weights of 0.
        let codes = codes.iter().copied().chain(std::iter::repeat(zero_point.unwrap_or(0)));
        for (&bit, code) in places.codes.iter().zip(codes) {
            group[bit / 8] |= raised(code) << (bit % 8);
        }
        terms[places.scale..][..2].copy_from_slice(&matrix.scales[index].to_le_bytes());
        if let Some(zero_point) = zero_point {
            terms[places.zero_point] = raised(zero_point);
        }
    }
}

pub(crate) fn unpack(packed: &[u8], matrix: &mut QuantizedMatrix) {
    let (format, inputs, groups) = (matrix.format(), matrix.shape()[1], matrix.groups_per_row());
    let mask = u8::MAX >> (8 - format.bits());
    let lowered = |bits: u8| ((bits & mask) as i8).wrapping_add(*format.code_range().start());
    let places = Places::of_strip(format);
    for (output, row) in matrix.codes.chunks_mut(inputs.max(1)).enumerate() {
        let strip = &packed[HEADER_BYTES + output / STRIP * strip_bytes(format, inputs)..];
        let places = &places[output % STRIP];
        let (codes, terms) = strip.split_at(groups * code_bytes(format));
        let pairs = codes.chunks(code_bytes(format)).zip(terms.chunks(term_bytes(format)));
        let pairs = pairs.zip(row.chunks_mut(format.group_size()));
        for (index, ((group, terms), codes)) in (output * groups..).zip(pairs) {
            for (code, &bit) in codes.iter_mut().zip(&places.codes) {
                *code = lowered(group[bit / 8] >> (bit % 8));
            }
            matrix.scales[index] =
                f16::from_le_bytes([terms[places.scale], terms[places.scale + 1]]);
            if let Some(zero_point) = matrix.zero_points.get_mut(index) {
                *zero_point = lowered(terms[places.zero_point]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::View;

    #[test]
    fn every_format_comes_back_whole() {
        let shape = [37, 200];
        let weights: Vec<f32> = (0..37 * 200).map(|i| (i as f32 * 0.7).sin() + 0.3).collect();
        for name in ["int4", "int8", "int4-g128-zp", "int8-g64-zp"] {
            let format = name.parse().unwrap();
            let matrix =
                QuantizedMatrix::quantize(View::new(&weights, &shape).unwrap(), format).unwrap();
            let mut back = QuantizedMatrix::zeros(format, shape).unwrap();
            unpack(&pack(&matrix, None).unwrap(), &mut back);
            assert_eq!(back.with_multiplier(matrix.multiplier()).unwrap(), matrix, "{name}");
        }
    }
}
