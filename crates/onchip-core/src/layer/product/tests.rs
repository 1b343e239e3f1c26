//! Each method on each instruction set. The numbers are small integers, so every result is exact.

use half::{bf16, f16};

use super::*;
use crate::simd::codes::Bits;
use crate::simd::tests::on_every_simd;
use crate::{Family, Kernels};

const ROWS: usize = 9;
const DEPTH: usize = 147;
const COLUMNS: usize = 83;

/// Integers from `-most - 1` to `most`.
fn integers(count: usize, most: i32, seed: u32) -> Vec<i32> {
    let hash = |index: u32| (index + seed).wrapping_mul(0x9e37_79b9).wrapping_pow(3) >> 12;
    (0..count as u32).map(|index| hash(index) as i32 % (2 * most + 2) - most - 1).collect()
}

fn floats(count: usize, most: i32, seed: u32) -> Vec<f32> {
    integers(count, most, seed).into_iter().map(|value| value as f32).collect()
}

fn transposed<T: Copy>(matrix: &[T], rows: usize) -> Vec<T> {
    let columns = matrix.len() / rows;
    (0..matrix.len()).map(|at| matrix[at % rows * columns + at / rows]).collect()
}

/// `x` times the transpose of `w`.
fn expected(x: &[f32], w: &[f32]) -> Vec<f32> {
    let dot = |x: &[f32], w: &[f32]| x.iter().zip(w).map(|(&x, &w)| f64::from(x * w)).sum::<f64>();
    x.chunks(DEPTH).flat_map(|x| w.chunks(DEPTH).map(move |w| dot(x, w) as f32)).collect()
}

fn rows_of(x: &[f32]) -> Matrix<'_> {
    Matrix::from_rows(Tensor::new(x, [ROWS, 1, DEPTH]).unwrap())
}

/// Works the product out in several blocks, over scratch memory that is full of NaN.
fn multiply(
    (left, right): (Matrix<'_>, RightFactor<'_>),
    method: Method,
    run: &dyn Fn(&Part<'_, '_>, &mut [f32]),
) -> Vec<f32> {
    let mut result = vec![f32::NAN; ROWS * COLUMNS];
    let out = TensorMut::new(&mut result, [ROWS, 1, COLUMNS]).unwrap();
    let product = Product { left, right, bias: None, out };
    let blocking = Blocking { method, rows: 7, columns: 80 };
    for rows in cut(0..ROWS, blocking.rows) {
        for columns in cut(0..COLUMNS, blocking.columns) {
            let part = Part::new(&product, &blocking, rows.clone(), columns);
            run(&part, &mut vec![f32::NAN; blocking.scratch(DEPTH)]);
        }
    }
    result
}

fn check_float_methods<S: Bits>(s: S, factors: (Matrix<'_>, RightFactor<'_>), expected: &[f32]) {
    let packed = Method::Packed { depth: 64, rounded: false };
    assert_eq!(
        multiply(factors, packed, &|part, scratch| part.packed(s, 64, false, scratch)),
        expected
    );
    assert_eq!(
        multiply(factors, Method::Streamed, &|part, scratch| part.streamed(s, scratch)),
        expected
    );
}

/// Every way to multiply bytes that this CPU has.
#[allow(unsafe_code)]
fn integer_dots() -> Vec<IntegerDots> {
    #[cfg(target_arch = "x86_64")]
    let kinds = {
        let avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
        let avx512 = is_x86_feature_detected!("avx512bw");
        [
            (Family::Avx2, "avx2", avx2),
            (Family::Avx2, "avx2 avxvnni", is_x86_feature_detected!("avxvnni")),
            (Family::Avx512, "avx512bw", avx512),
            (
                Family::Avx512,
                "avx512bw avx512vnni",
                avx512 && is_x86_feature_detected!("avx512vnni"),
            ),
        ]
    };
    #[cfg(target_arch = "aarch64")]
    let kinds = [
        (Family::Neon, "neon", true),
        (Family::Neon, "neon dotprod", std::arch::is_aarch64_feature_detected!("dotprod")),
    ];
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let kinds = [];
    let mut found = Vec::new();
    for (family, features, is_present) in kinds.into_iter().chain([(Family::Portable, "", true)]) {
        let has = |feature: &str| features.split(' ').any(|name| name == feature);
        match is_present {
            // SAFETY: the features have just been detected.
            true => found.push(unsafe { IntegerDots::new(Kernels::new(family), has) }),
            false => println!("skipped: integer products with {features}: this CPU lacks them"),
        }
    }
    found
}

fn check_every_method(x: &[f32], codes: PackedCodes<'_>, expected: &[f32]) {
    let factors = (rows_of(x), RightFactor::Codes(codes));
    on_every_simd!(check_float_methods, factors, expected);
    for dots in integer_dots() {
        let found = multiply(factors, Method::Integer(dots), &|part, scratch| {
            crate::integers::with_dots!(dots, |d| part.integer(d, scratch))
        });
        assert_eq!(found, expected, "{dots:?} over {:?}", codes.layout);
    }
}

#[test]
fn floats_are_multiplied_in_either_order_of_storage() {
    let (x, w) = (floats(ROWS * DEPTH, 7, 1), floats(COLUMNS * DEPTH, 7, 2));
    let (expected, x_columns) = (expected(&x, &w), transposed(&x, ROWS));
    let halves: Vec<_> = transposed(&w, COLUMNS).into_iter().map(f16::from_f32).collect();
    let brains: Vec<_> = w.iter().copied().map(bf16::from_f32).collect();
    let x_columns = Matrix::from_columns(Tensor::new(&x_columns, [DEPTH, 1, ROWS]).unwrap());
    for (left, right) in [
        (rows_of(&x), Matrix::from_columns(Tensor::new(&w, [COLUMNS, 1, DEPTH]).unwrap())),
        (rows_of(&x), Matrix::from_rows(Tensor::new(&halves, [DEPTH, 1, COLUMNS]).unwrap())),
        (x_columns, Matrix::from_columns(Tensor::new(&brains, [COLUMNS, 1, DEPTH]).unwrap())),
    ] {
        on_every_simd!(check_float_methods, (left, RightFactor::Floats(right)), &expected);
    }
}

#[test]
fn codes_of_every_format_are_packed_and_multiplied() {
    // A 127 in each block makes rounding to 8 bits exact.
    let mut x = floats(ROWS * DEPTH, 20, 3);
    x.chunks_mut(DEPTH).flat_map(|row| row.chunks_mut(32)).for_each(|block| block[5] = -127.0);
    for (bits, group, has_zeros) in [(8, 32, false), (8, 128, true), (4, 32, true), (4, 64, false)]
    {
        let (most, groups) = ((1 << (bits - 1)) - 1, DEPTH.div_ceil(group));
        let bytes =
            |count, seed| integers(count, most, seed).iter().map(|&code| code as i8).collect();
        let codes: Vec<_> = bytes(COLUMNS * DEPTH, 4);
        let zeros: Vec<_> = bytes(if has_zeros { COLUMNS * groups } else { 0 }, 5);
        let scales: Vec<_> =
            floats(COLUMNS * groups, 3, 6).into_iter().map(f16::from_f32).collect();
        let layout = CodeLayout::new([COLUMNS, DEPTH], bits, group, has_zeros);
        let mut packed = vec![0; layout.bytes()];
        layout.pack(&codes, &scales, &zeros, &mut packed);

        let mut back = (vec![0; codes.len()], vec![f16::NAN; scales.len()], vec![0; zeros.len()]);
        layout.unpack(&packed, &mut back.0, &mut back.1, &mut back.2);
        assert_eq!((&back.0, &back.1, &back.2), (&codes, &scales, &zeros));

        let weight = |(at, &code): (usize, &i8)| {
            let group = at / DEPTH * groups + at % DEPTH / group;
            let zero = zeros.get(group).copied().unwrap_or(0);
            0.25 * scales[group].to_f32() * (f32::from(code) - f32::from(zero))
        };
        let w: Vec<_> = codes.iter().enumerate().map(weight).collect();
        check_every_method(&x, PackedCodes::new(layout, &packed, 0.25).unwrap(), &expected(&x, &w));
    }
}

#[test]
fn the_largest_products_do_not_saturate() {
    let x: Vec<_> = (0..ROWS * DEPTH).map(|at| [127.0, -127.0][at / DEPTH % 2]).collect();
    for (bits, extremes) in [(8, [127, -128]), (4, [7, -8])] {
        let codes: Vec<i8> = (0..COLUMNS * DEPTH).map(|at| extremes[at / DEPTH % 2]).collect();
        let layout = CodeLayout::new([COLUMNS, DEPTH], bits, 32, false);
        let mut packed = vec![0; layout.bytes()];
        layout.pack(&codes, &[f16::ONE; COLUMNS * DEPTH.div_ceil(32)], &[], &mut packed);
        let w: Vec<_> = codes.into_iter().map(f32::from).collect();
        check_every_method(&x, PackedCodes::new(layout, &packed, 1.0).unwrap(), &expected(&x, &w));
    }
}
