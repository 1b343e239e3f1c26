//! Holds one stored head to half a step of its exact values.

use onchip::DType;

use crate::expected::distance;
use crate::number::{is_fp8, largest_code, ulp};
use crate::reference::format::{self, BLOCK};
use crate::tensor::Tensor;

/// What f32 arithmetic may add before the rounding, as a share of the head's largest element.
const ARITHMETIC: f64 = 1e-6;

/// What is wrong with a head, if anything. Unless it was `computed`, it was only rounded.
pub(super) fn fault(
    codes: &Tensor,
    scales: Option<&Tensor>,
    line: usize,
    exact: &[f64],
    computed: bool,
) -> Option<String> {
    let (dtype, got) = (codes.dtype, format::stored(codes, scales, line));
    let mut exact = exact.to_vec();
    exact.resize(got.len(), 0.0);
    let before = largest(&exact);
    format::rotate(&mut exact, dtype);
    let slack = if computed { ARITHMETIC * before.max(largest(&exact)) } else { 0.0 };
    let miss = |at: usize, exact: f64, step: f64| {
        let (got, tolerance) = (got[at], step / 2.0 + slack);
        (distance(got, exact) > if exact.is_finite() { tolerance } else { 0.0 })
            .then(|| format!("stores {got} at {at}, expected {exact} within {tolerance:.2e}"))
    };
    let Some(scales) = scales.map(|scales| scales.line(line)) else {
        let most = if is_fp8(dtype) { largest_code(dtype).into() } else { f64::INFINITY };
        let saturated = exact.iter().map(|x| x.clamp(-most, most));
        return saturated.enumerate().find_map(|(at, x)| miss(at, x, ulp(x, dtype)));
    };
    let scales = scales.chunks(if dtype == DType::U8 { 2 } else { 1 });
    exact.chunks(BLOCK).zip(scales).enumerate().find_map(|(block, (exact, scales))| {
        let scale = f64::from(scales[0]);
        if !exact.iter().all(|x| x.is_finite()) {
            return (!scale.is_nan())
                .then(|| format!("has scale {scale} for block {block}, which is not finite"));
        }
        if !fits(exact, scales, dtype, slack) {
            return Some(format!(
                "has scales {scales:?} for block {block}, whose largest size is {}",
                largest(exact)
            ));
        }
        let step = |x: f64| {
            if is_fp8(dtype) && scale > 0.0 { scale * ulp(x / scale, dtype) } else { scale }
        };
        exact.iter().enumerate().find_map(|(at, &x)| miss(block * BLOCK + at, x, step(x)))
    })
}

/// Whether the scale, and any offset, are the nearest bf16s with which the codes span the block.
fn fits(block: &[f64], scales: &[f32], dtype: DType, slack: f64) -> bool {
    let just_above = |got: f64, least: f64, slack: f64| {
        (least - slack..=least + slack + ulp(least.abs() + slack, DType::BF16)).contains(&got)
    };
    let scale = f64::from(scales[0]);
    let Some(offset) = scales.get(1).map(|&offset| f64::from(offset)) else {
        let codes = f64::from(largest_code(dtype));
        return just_above(scale, largest(block) / codes, slack / codes);
    };
    let (least, most) = block.iter().fold((f64::MAX, f64::MIN), |(a, b), &x| (a.min(x), b.max(x)));
    just_above(-offset, -least, slack) && just_above(scale, (most - offset) / 15.0, slack / 15.0)
}

fn largest(values: &[f64]) -> f64 {
    values.iter().filter(|x| x.is_finite()).fold(0.0, |most, x| most.max(x.abs()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn truncated_codes_and_loose_scales_are_caught() {
        let exact: Vec<_> = (0..32).map(|at| f64::from(at) * 1057.0 - 0.3).collect();
        let stored = |scale: f32, round: fn(f32) -> f32| {
            let codes = Tensor::from_fn(DType::I16, &[32], |at| round(exact[at] as f32 / scale));
            fault(&codes, Some(&Tensor::from_fn(DType::BF16, &[1], |_| scale)), 0, &exact, true)
        };
        assert_eq!(stored(1.0, f32::round), None);
        assert!(stored(1.0, f32::floor).unwrap().starts_with("stores -1 at 0"));
        assert!(stored(1.015_625, f32::round).unwrap().starts_with("has scales"));
    }
}
