//! Plain arrays, for any CPU. The compiler turns them into whatever vectors the target always has.

use half::{bf16, f16};

use super::Simd;

/// Tests use other shapes than the default to run the code of instruction sets that the CPU lacks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable<const LANES: usize = 4, const PANEL: usize = 2>;

#[inline(always)]
fn each<const LANES: usize>(lane: impl Fn(usize) -> f32) -> [f32; LANES] {
    let mut vector = [0.0; LANES];
    for (index, value) in vector.iter_mut().enumerate() {
        *value = lane(index);
    }
    vector
}

impl<const LANES: usize, const PANEL: usize> Simd for Portable<LANES, PANEL> {
    type Vector = [f32; LANES];
    const LANES: usize = LANES;
    const PANEL: usize = PANEL;

    #[inline(never)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        [value; LANES]
    }

    #[inline(always)]
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        each(|i| a[i] + b[i])
    }

    #[inline(always)]
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        each(|i| a[i] - b[i])
    }

    #[inline(always)]
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        each(|i| a[i] * b[i])
    }

    #[inline(always)]
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        each(|i| a[i] / b[i])
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        each(|i| a[i] * b[i] + c[i])
    }

    #[inline(always)]
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        self.if_less(b, a, a, b)
    }

    #[inline(always)]
    fn if_less(
        self,
        a: Self::Vector,
        b: Self::Vector,
        then: Self::Vector,
        otherwise: Self::Vector,
    ) -> Self::Vector {
        each(|i| if a[i] < b[i] { then[i] } else { otherwise[i] })
    }

    #[inline(always)]
    fn shift_to_exponent(self, a: Self::Vector) -> Self::Vector {
        each(|i| f32::from_bits(a[i].to_bits() << 23))
    }

    #[inline(always)]
    fn sum_lanes(self, vectors: [Self::Vector; 4]) -> [f32; 4] {
        each(|i| vectors[i].iter().sum())
    }

    #[inline(always)]
    fn splat_quad(self, quad: &[f32; 4]) -> Self::Vector {
        each(|i| quad[i % 4])
    }

    #[inline(always)]
    fn fold_quads(self, vectors: &[Self::Vector]) -> Self::Vector {
        each(|i| (0..LANES / 4).map(|quad| vectors[i / 4][4 * quad + i % 4]).sum())
    }

    #[inline(always)]
    fn sum_quads(self, vectors: [Self::Vector; 4]) -> Self::Vector {
        each(|i| vectors[i % 4][i / 4 * 4..][..4].iter().sum())
    }

    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    #[inline(always)]
    fn prefetch_near(self, _address: *const u8) {}

    #[inline(always)]
    unsafe fn read_f32(self, from: *const f32) -> Self::Vector {
        // SAFETY: the caller vouches for the memory.
        unsafe { *from.cast() }
    }

    #[inline(always)]
    unsafe fn read_f16(self, from: *const f16) -> Self::Vector {
        // SAFETY: as above.
        let halves: [f16; LANES] = unsafe { *from.cast() };
        each(|i| halves[i].to_f32_const())
    }

    #[inline(always)]
    unsafe fn read_bf16(self, from: *const bf16) -> Self::Vector {
        // SAFETY: as above.
        let halves: [u16; LANES] = unsafe { *from.cast() };
        each(|i| f32::from_bits(u32::from(halves[i]) << 16))
    }

    #[inline(always)]
    unsafe fn read_i8(self, from: *const i8) -> Self::Vector {
        // SAFETY: as above.
        unsafe { from.cast::<[i8; LANES]>().read().map(f32::from) }
    }

    #[inline(always)]
    unsafe fn read_i16(self, from: *const i16) -> Self::Vector {
        // SAFETY: as above.
        unsafe { from.cast::<[i16; LANES]>().read().map(f32::from) }
    }

    #[inline(always)]
    unsafe fn read_u4(self, from: *const u8) -> Self::Vector {
        // SAFETY: as above.
        unsafe { each(|i| f32::from(*from.add(i / 2) >> (4 * (i % 2)) & 15)) }
    }

    #[inline(always)]
    unsafe fn write_f32(self, to: *mut f32, value: Self::Vector) {
        // SAFETY: as above.
        unsafe { to.cast::<Self::Vector>().write(value) }
    }

    #[inline(always)]
    unsafe fn write_f16(self, to: *mut f16, value: Self::Vector) {
        // SAFETY: as above.
        unsafe { to.cast::<[f16; LANES]>().write(value.map(f16::from_f32_const)) }
    }

    #[inline(always)]
    unsafe fn transpose(self, from: *const f32, from_pitch: usize, to: *mut f32, to_pitch: usize) {
        for column in 0..LANES {
            for row in 0..LANES {
                // SAFETY: as above.
                unsafe { *to.add(column * to_pitch + row) = *from.add(row * from_pitch + column) };
            }
        }
    }
}
