//! Ranges of tokens, such as an image's, that see each other whatever the window.

use candle_core::{DType, Result, Tensor, bail};

use crate::call::Window;
use crate::pages::lengths;

/// candle's GPU kernels count elements in 32 bits.
const LARGEST_MASK: usize = i32::MAX as usize;

/// A mask to use in the window's place, unless the ranges widen no query's window.
///
/// A query's window and its ranges all hold its own position, so what it sees is still one run of keys.
pub fn mask(
    ranges: &Tensor,
    [seqlens_q, seqlens_k]: [&Tensor; 2],
    (left, right): Window,
) -> Result<Option<Tensor>> {
    let (queries, keys) = (lengths("seqlens_q", seqlens_q)?, lengths("seqlens_k", seqlens_k)?);
    let sequences = keys.len();
    if ranges.dtype() != DType::I32 || !matches!(*ranges.dims(), [rows, _, 2] if rows == sequences)
    {
        bail!(
            "mm_prefix_ranges is {:?} {:?}, but it must be I32 [{sequences}, ranges, 2]",
            ranges.dtype(),
            ranges.dims()
        );
    }
    let longest = |lengths: &[u32]| lengths.iter().max().map_or(0, |&length| length as usize);
    let (rows, columns) = (longest(&queries), longest(&keys));
    let too_large = sequences.saturating_mul(rows).saturating_mul(columns.max(1)) > LARGEST_MASK;
    if too_large {
        bail!(
            "mm_prefix_ranges needs a mask of {sequences} x {rows} x {columns} bytes, and the most is \
             {LARGEST_MASK}; cut the queries into shorter chunks"
        );
    }

    let reach =
        |side: Option<usize>| side.map_or(u32::MAX, |keys| keys.try_into().unwrap_or(u32::MAX));
    let [mut starts, mut ends] = [(); 2].map(|()| vec![0; sequences * rows]);
    let mut widened = false;
    for (sequence, ranges) in ranges.to_vec3::<i32>()?.iter().enumerate() {
        let (queries, keys) = (i64::from(queries[sequence]), i64::from(keys[sequence]));
        let inside = |(start, end): (i64, i64)| (start.clamp(0, keys), end.clamp(0, keys));
        for query in 0..queries {
            let own = query + keys - queries;
            let window = (own - i64::from(reach(left)), own + i64::from(reach(right)) + 1);
            let seen = ranges
                .iter()
                .map(|range| (i64::from(range[0]), i64::from(range[1])))
                .filter(|&(start, end)| (start..end).contains(&own))
                .fold(window, |seen, range| (seen.0.min(range.0), seen.1.max(range.1)));
            widened |= inside(seen) != inside(window);
            let (at, (start, end)) = (sequence * rows + query as usize, inside(seen));
            (starts[at], ends[at]) = (start as u32, end as u32);
        }
    }
    if !widened {
        return Ok(None);
    }
    let device = seqlens_q.device();
    let column = |bounds| Tensor::from_vec(bounds, (sequences, 1, rows, 1), device);
    let key = Tensor::arange(0, columns as u32, device)?;
    key.broadcast_ge(&column(starts)?)?.mul(&key.broadcast_lt(&column(ends)?)?).map(Some)
}
