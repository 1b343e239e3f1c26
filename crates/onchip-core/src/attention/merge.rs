//! Joins attention that was computed over separate ranges of keys.

use core::ops::Range;

use super::Outputs;
use crate::Tensor;
use crate::simd::Simd;

/// Rows are merged in pieces of this many elements, so that they need no scratch memory.
const PIECE: usize = 256;

/// A sequence's results over some of its keys, shaped as in [`Outputs`].
#[derive(Clone, Copy, Debug)]
pub struct Partial<'a> {
    /// Ignored, whatever it holds, where `lse` is -inf.
    pub out: Tensor<'a>,
    /// The natural log-sum-exp.
    pub lse: Tensor<'a>,
}

pub(crate) fn run<S: Simd>(
    s: S,
    parts: &[Partial<'_>],
    queries: Range<usize>,
    merged: &Outputs<'_>,
) {
    let [_, heads, columns] = merged.out.shape();
    let (mut values, mut sums) = ([0.0; PIECE], [0.0; PIECE]);
    s.enter(
        #[inline(always)]
        || {
            for row in queries.flat_map(|query| (0..heads).map(move |head| (query, head))) {
                let counted = || {
                    let parts = parts.iter().map(move |part| (part, part.lse.get(row, 0)));
                    parts.filter(|&(_, lse)| lse != f32::NEG_INFINITY)
                };
                let high = counted().fold(f32::NEG_INFINITY, |high, (_, lse)| high.max(lse));
                let total: f32 = counted().map(|(_, lse)| libm::expf(lse - high)).sum();
                for start in (0..columns).step_by(PIECE) {
                    let length = PIECE.min(columns - start);
                    sums[..length].fill(0.0);
                    for (part, lse) in counted() {
                        let weight = s.splat(libm::expf(lse - high) / total);
                        part.out.read(s, row, start, &mut values[..length]);
                        for at in s.steps(length) {
                            let sum = s.mul_add(s.load(&values, at), weight, s.load(&sums, at));
                            s.store(&mut sums, at, sum);
                        }
                    }
                    merged.out.write(s, row, start, &sums[..length]);
                }
                if let Some(lse) = &merged.lse {
                    lse.set(row, 0, high + libm::logf(total));
                }
            }
        },
    );
}
