//! Softmax. A row that fits one piece is read once, and a longer one three times.

use core::ops::Range;

use super::piece::{PIECE, Piece, cut, places};
use crate::math::exp;
use crate::simd::{MAX_LANES, Simd};
use crate::{Tensor, TensorMut};

pub(super) fn run<S: Simd>(s: S, from: &Tensor<'_>, out: &TensorMut<'_>, rows: Range<usize>) {
    let [_, heads, length] = from.shape();
    let (is_long, x) = (length > PIECE, &mut Piece::new());
    s.enter(
        #[inline(always)]
        || {
            for row in places(rows, heads) {
                // Starting from a finite number keeps a row of -inf from giving NaN.
                let mut most = s.splat(f32::MIN);
                for columns in cut(0..length, PIECE) {
                    x.load(s, from, row, &columns);
                    x.pad(s, f32::NEG_INFINITY);
                    let [a, b, c, d] = x.fold(
                        s,
                        most,
                        #[inline(always)]
                        |most, x| s.max(most, x),
                    );
                    most = s.max(s.max(a, b), s.max(c, d));
                }
                let mut lanes = [f32::MIN; MAX_LANES];
                s.store(&mut lanes, 0, most);
                let most = lanes[..S::LANES]
                    .iter()
                    .fold(f32::MIN, |most, &x| if x > most { x } else { most });
                let (most, mut sum) = (s.splat(most), 0.0);
                for columns in cut(0..length, PIECE) {
                    if is_long {
                        x.load(s, from, row, &columns);
                        x.pad(s, f32::NEG_INFINITY);
                    }
                    x.map(
                        s,
                        #[inline(always)]
                        |x, _| exp(s, s.sub(x, most)),
                    );
                    sum += f64::from(x.sum(s));
                }
                let scale = s.splat(if sum == 0.0 { 0.0 } else { (1.0 / sum) as f32 });
                for columns in cut(0..length, PIECE) {
                    if is_long {
                        x.load(s, from, row, &columns);
                        x.map(
                            s,
                            #[inline(always)]
                            |x, _| exp(s, s.sub(x, most)),
                        );
                    }
                    x.map(
                        s,
                        #[inline(always)]
                        |x, _| s.mul(x, scale),
                    );
                    x.store(s, out, row, columns.start);
                }
            }
        },
    );
}
