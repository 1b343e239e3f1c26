//! Operations on each element alone.

use core::ops::Range;

use super::piece::{Piece, cut, places};
use crate::math::exp;
use crate::simd::Simd;
use crate::{Tensor, TensorMut};

/// Short enough that reading one input overlaps with reading the other and with writing.
const STEP: usize = 256;

/// What is done to each element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Function {
    /// `a / (1 + exp(-a))`, times `b` if there is one.
    Silu,
    /// `a + b`.
    Add,
    /// `a * b`.
    Mul,
}

/// A function of tensors of one shape.
#[derive(Clone, Copy, Debug)]
pub struct Elementwise<'a> {
    /// What is done.
    pub function: Function,
    /// The first input.
    pub a: Tensor<'a>,
    /// The second input. Without it, a sum or a product is just `a`.
    pub b: Option<Tensor<'a>>,
    /// The result.
    pub out: TensorMut<'a>,
}

impl Elementwise<'_> {
    pub(super) fn run<S: Simd>(&self, s: S, rows: Range<usize>, columns: Range<usize>) {
        let [a, b] = &mut [Piece::new(), Piece::new()];
        s.enter(
            #[inline(always)]
            || {
                for row in places(rows, self.out.shape()[1]) {
                    for columns in cut(columns.clone(), STEP) {
                        a.load(s, &self.a, row, &columns);
                        self.b.inspect(|from| b.load(s, from, row, &columns));
                        if self.function == Function::Silu {
                            a.map(
                                s,
                                #[inline(always)]
                                |a, _| silu(s, a),
                            );
                        }
                        match (self.function, self.b) {
                            (_, None) => {}
                            (Function::Add, _) => a.map(
                                s,
                                #[inline(always)]
                                |a, at| s.add(a, b.vector(s, at)),
                            ),
                            _ => a.map(
                                s,
                                #[inline(always)]
                                |a, at| s.mul(a, b.vector(s, at)),
                            ),
                        }
                        a.store(s, &self.out, row, columns.start);
                    }
                }
            },
        );
    }
}

#[inline(always)]
fn silu<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    let divisor = s.add(s.splat(1.0), exp(s, s.sub(s.zero(), x)));
    // `exp` holds up to 88, and its true value overflows soon after.
    s.div(x, s.if_less(x, s.splat(-88.0), s.splat(f32::INFINITY), divisor))
}
