//! Each instruction set's leaves against plain arithmetic.

use half::{bf16, f16};

use super::{MAX_LANES, Simd};
use crate::{Tensor, TensorMut};

/// Calls a generic function with each instruction set that this CPU has, and with plain arrays.
macro_rules! on_every_simd {
    ($test:ident $(, $argument:expr)*) => {{
        use $crate::simd;
        $test(simd::Portable::<4, 2> $(, $argument)*);
        $test(simd::Portable::<16, 4> $(, $argument)*);
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
        {
            // SAFETY: the features have just been detected.
            $test(unsafe { simd::Avx2::new() } $(, $argument)*);
            if is_x86_feature_detected!("avx512f")
                && is_x86_feature_detected!("avx512vl")
                && is_x86_feature_detected!("avx512bw")
                && is_x86_feature_detected!("avx512dq")
            {
                // SAFETY: as above.
                $test(unsafe { simd::Avx512::new() } $(, $argument)*);
            } else {
                println!("skipped: the AVX-512 leaves: this CPU has no AVX-512");
            }
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: every AArch64 system with `std` has NEON.
        $test(unsafe { simd::Neon::new() } $(, $argument)*);
    }};
}
pub(crate) use on_every_simd;

/// Equal bits, or both NaN.
fn same(a: f32, b: f32) -> bool {
    a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())
}

#[test]
fn every_half_is_read_exactly() {
    fn test<S: Simd>(s: S) {
        let halves: Vec<_> = (0..=u16::MAX).map(f16::from_bits).collect();
        let brains: Vec<_> = (0..=u16::MAX).map(bf16::from_bits).collect();
        let (shape, mut wide) = ([1, 1, halves.len()], vec![0.0; halves.len()]);
        Tensor::new(&halves, shape).unwrap().read(s, (0, 0), 0, &mut wide);
        assert!(halves.iter().zip(&wide).all(|(half, &wide)| same(half.to_f32(), wide)));
        Tensor::new(&brains, shape).unwrap().read(s, (0, 0), 0, &mut wide);
        assert!(brains.iter().zip(&wide).all(|(half, &wide)| same(half.to_f32(), wide)));
    }
    on_every_simd!(test);
}

#[test]
fn halves_are_rounded_to_nearest_even() {
    fn test<S: Simd>(s: S) {
        // The ties of both formats with their neighbours, at every exponent, and a tail that is no vector.
        let lows = [0, 1, 0x0fff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xffff];
        let bits = (0..=0xffff).flat_map(|high| lows.map(|low| high << 16 | low));
        let wide: Vec<_> = bits.chain([0x3f80_8000]).map(f32::from_bits).collect();
        let shape = [1, 1, wide.len()];
        let (mut halves, mut brains) = (vec![f16::ZERO; wide.len()], vec![bf16::ZERO; wide.len()]);
        TensorMut::new(&mut halves, shape).unwrap().write(s, (0, 0), 0, &wide);
        TensorMut::new(&mut brains, shape).unwrap().write(s, (0, 0), 0, &wide);
        for ((half, brain), &wide) in halves.iter().zip(&brains).zip(&wide) {
            assert!(same(half.to_f32(), f16::from_f32(wide).to_f32()), "{wide}");
            assert!(same(brain.to_f32(), bf16::from_f32(wide).to_f32()), "{wide}");
        }
    }
    on_every_simd!(test);
}

#[test]
fn lanes_are_summed_and_transposed() {
    fn test<S: Simd>(s: S) {
        const PITCH: usize = MAX_LANES + 1;
        let from: Vec<_> = (0..PITCH * PITCH).map(|index| index as f32).collect();
        let rows = [0, 1, 2, 3].map(|row| &from[row * PITCH..][..S::LANES]);
        assert_eq!(s.sum_lanes(rows.map(|row| s.load(row, 0))), rows.map(|row| row.iter().sum()));

        let lanes = |vector| {
            let mut lanes = vec![0.0; S::LANES];
            s.store(&mut lanes, 0, vector);
            lanes
        };
        let vectors = rows.map(|row| s.load(row, 0));
        let (folded, summed) = (lanes(s.fold_quads(&vectors)), lanes(s.sum_quads(vectors)));
        for (lane, (quad, within)) in (0..S::LANES).map(|lane| (lane, (lane / 4, lane % 4))) {
            assert_eq!(folded[lane], rows[quad][within..].iter().step_by(4).sum());
            assert_eq!(summed[lane], rows[within][4 * quad..][..4].iter().sum());
            assert_eq!(lanes(s.splat_quad(&[0.0, 1.0, 2.0, 3.0]))[lane], within as f32);
        }

        let mut to = vec![-1.0; MAX_LANES * MAX_LANES];
        // SAFETY: both hold a square of the widest vectors.
        unsafe { s.transpose(from.as_ptr(), PITCH, to.as_mut_ptr(), MAX_LANES) };
        for (index, &value) in to.iter().enumerate() {
            let (row, column) = (index / MAX_LANES, index % MAX_LANES);
            let inside = row.max(column) < S::LANES;
            assert_eq!(value, if inside { from[column * PITCH + row] } else { -1.0 });
        }
    }
    on_every_simd!(test);
}
