//! RMSNorm and LayerNorm. A row that fits one piece is read once, and a longer one once in each pass.

use core::ops::Range;

use super::piece::{PIECE, Piece, cut, places};
use crate::simd::Simd;
use crate::tensor::{Format, round_to_bf16};
use crate::{Tensor, TensorMut};

/// A norm along the columns. All tensors but the weight and the bias have one shape.
#[derive(Clone, Copy, Debug)]
pub struct Norm<'a> {
    /// The rows.
    pub x: Tensor<'a>,
    /// Added to `x` first. The sum is rounded to the format of `x`.
    pub residual: Option<Tensor<'a>>,
    /// Receives that sum. It may be the very elements of the residual.
    pub sum: Option<TensorMut<'a>>,
    /// Whether the mean is taken away, as LayerNorm does.
    pub centred: bool,
    /// Added to the mean square.
    pub eps: f32,
    /// `[1, 1, columns]`.
    pub weight: Tensor<'a>,
    /// `[1, 1, columns]`.
    pub bias: Option<Tensor<'a>>,
    /// The result.
    pub out: TensorMut<'a>,
}

impl Norm<'_> {
    pub(super) fn run<S: Simd>(&self, s: S, rows: Range<usize>) {
        let [_, heads, length] = self.x.shape();
        let (is_long, mean_of) = (length > PIECE, |sum: f64| sum / length as f64);
        let [x, other, weight, bias] =
            &mut [Piece::new(), Piece::new(), Piece::new(), Piece::new()];
        s.enter(
            #[inline(always)]
            || {
                for (index, row) in places(rows, heads).enumerate() {
                    let mut sum = 0.0;
                    for columns in cut(0..length, PIECE) {
                        self.load_sum(s, (x, other), row, &columns, true);
                        sum += f64::from(if self.centred { x.sum(s) } else { x.sum_of_squares(s) });
                    }
                    // The mean is kept in two parts: the second is what rounding the first has lost.
                    let (mut mean, mut rest, mut square) = (0.0, 0.0, mean_of(sum));
                    if self.centred {
                        let (mut sum, mut squares) = (0.0, 0.0);
                        mean = square as f32;
                        for columns in cut(0..length, PIECE) {
                            if is_long {
                                self.load_sum(s, (x, other), row, &columns, false);
                            }
                            x.pad(s, mean);
                            x.map(
                                s,
                                #[inline(always)]
                                |x, _| s.sub(x, s.splat(mean)),
                            );
                            sum += f64::from(x.sum(s));
                            squares += f64::from(x.sum_of_squares(s));
                        }
                        rest = mean_of(sum);
                        square = (mean_of(squares) - rest * rest).abs();
                    }
                    let scale = s.splat((1.0 / libm::sqrt(square + f64::from(self.eps))) as f32);
                    let (mean, rest) =
                        (s.splat(if is_long { mean } else { 0.0 }), s.splat(rest as f32));
                    for columns in cut(0..length, PIECE) {
                        if is_long {
                            self.load_sum(s, (x, other), row, &columns, false);
                        }
                        if is_long || index == 0 {
                            weight.load(s, &self.weight, (0, 0), &columns);
                            self.bias.inspect(|from| bias.load(s, from, (0, 0), &columns));
                        }
                        x.map(
                            s,
                            #[inline(always)]
                            |x, at| {
                                let normal = s.mul(s.sub(s.sub(x, mean), rest), scale);
                                s.mul_add(normal, weight.vector(s, at), bias.vector(s, at))
                            },
                        );
                        x.store(s, &self.out, row, columns.start);
                    }
                }
            },
        );
    }

    /// Loads `x + residual`. The first pass stores it, if that is wanted, and later ones then read it back.
    #[inline(never)]
    fn load_sum<S: Simd>(
        &self,
        s: S,
        (x, other): (&mut Piece, &mut Piece),
        row: (usize, usize),
        columns: &Range<usize>,
        is_first_pass: bool,
    ) {
        if let Some(sum) = self.sum.as_ref().filter(|_| !is_first_pass) {
            return x.load(s, sum.written(), row, columns);
        }
        x.load(s, &self.x, row, columns);
        if let Some(residual) = &self.residual {
            other.load(s, residual, row, columns);
            s.enter(
                #[inline(always)]
                || {
                    x.map(
                        s,
                        #[inline(always)]
                        |x, at| s.add(x, other.vector(s, at)),
                    );
                    round(s, x, self.x.format());
                },
            );
        }
        if let Some(sum) = &self.sum {
            x.store(s, sum, row, columns.start);
        }
    }
}

#[inline(always)]
fn round<S: Simd>(s: S, piece: &mut Piece, format: Format) {
    match format {
        Format::F16 => piece.map(
            s,
            #[inline(always)]
            |x, _| {
                let mut halves = [half::f16::ZERO; crate::simd::MAX_LANES];
                // SAFETY: the array has room for the widest vector.
                unsafe {
                    s.write_f16(halves.as_mut_ptr(), x);
                    s.read_f16(halves.as_ptr())
                }
            },
        ),
        Format::BF16 => {
            for x in piece.elements() {
                *x = f32::from_bits(u32::from(round_to_bf16(*x)) << 16);
            }
        }
        _ => {}
    }
}
