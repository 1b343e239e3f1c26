//! Loops that do nothing but multiply, or nothing but read, to time a CPU's limits with.

use core::hint::black_box;

use crate::simd::{MAX_LANES, Simd};

/// Runs as many chains of multiply-adds as a product's register tile has. Returns the operations.
pub(crate) fn multiply_add<S: Simd>(s: S, rounds: u64) -> u64 {
    if S::PANEL == 4 { chains::<S, 24>(s, rounds) } else { chains::<S, 12>(s, rounds) }
}

fn chains<S: Simd, const CHAINS: usize>(s: S, rounds: u64) -> u64 {
    // Lanes that were known to be equal could be computed just once.
    let starts = black_box([[1.0; MAX_LANES]; CHAINS]);
    let (factor, term) = black_box((0.5, 1.0));
    let total = s.enter(
        #[inline(always)]
        move || {
            let mut sums = [s.zero(); CHAINS];
            for (index, sum) in sums.iter_mut().enumerate() {
                *sum = s.load(&starts[index], 0);
            }
            for _ in 0..rounds {
                for sum in &mut sums {
                    *sum = s.mul_add(*sum, s.splat(factor), s.splat(term));
                }
            }
            let mut total = s.zero();
            for sum in sums {
                total = s.add(total, sum);
            }
            total
        },
    );
    black_box(total);
    rounds * (2 * CHAINS * S::LANES) as u64
}

/// Adds `data` up, reading several places at once as it takes to fill a core's queue of loads.
pub(crate) fn sum<S: Simd>(s: S, data: &[f32]) -> f32 {
    let quarter = data.len() / (4 * S::LANES) * S::LANES;
    let sums = s.enter(
        #[inline(always)]
        move || {
            let part = |index: usize| data[index * quarter..][..quarter].chunks_exact(S::LANES);
            let mut sums = [s.zero(); 4];
            for (((a, b), c), d) in part(0).zip(part(1)).zip(part(2)).zip(part(3)) {
                for (sum, vector) in sums.iter_mut().zip([a, b, c, d]) {
                    *sum = s.add(*sum, s.load(vector, 0));
                }
            }
            s.sum_lanes(sums)
        },
    );
    sums.iter().chain(&data[4 * quarter..]).sum()
}
