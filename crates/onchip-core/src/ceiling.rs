//! Loops that do nothing but multiply, or nothing but read, to time a CPU's limits with.

use core::hint::black_box;

use crate::simd::Simd;

/// Runs chains of multiply-adds that fill the registers of a product's tile. Returns the operations.
pub(crate) fn multiply_add<S: Simd>(s: S, rounds: u64) -> u64 {
    let chains = 6 * S::PANEL;
    s.enter(
        #[inline(always)]
        move || {
            let (factor, term) = (s.splat(black_box(0.5)), s.splat(black_box(1.0)));
            let mut sums = [s.zero(); 24];
            for (sum, start) in sums[..chains].iter_mut().zip(0_u8..) {
                *sum = s.splat(black_box(start.into()));
            }
            for _ in 0..rounds {
                for sum in &mut sums[..chains] {
                    *sum = s.mul_add(*sum, factor, term);
                }
            }
            for &sum in &sums[..chains] {
                black_box(sum);
            }
        },
    );
    rounds * (2 * chains * S::LANES) as u64
}

/// Adds `data` up, reading several places at once as it takes to fill a core's queue of loads.
pub(crate) fn sum<S: Simd>(s: S, data: &[f32]) -> f32 {
    let quarter = data.len() / (4 * S::LANES) * S::LANES;
    let sums = s.enter(
        #[inline(always)]
        move || {
            let mut sums = [s.zero(); 4];
            for at in s.steps(quarter) {
                for (index, sum) in sums.iter_mut().enumerate() {
                    *sum = s.add(*sum, s.load(data, index * quarter + at));
                }
            }
            s.sum_lanes(sums)
        },
    );
    sums.iter().chain(&data[4 * quarter..]).sum()
}
