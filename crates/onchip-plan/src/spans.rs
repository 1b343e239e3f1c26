//! Half-open spans of time, and a little arithmetic.

use std::ops::Range;

use crate::sort::SortByRank;

pub(crate) type Span = Range<u64>;

/// The lifetime of a buffer that is live throughout.
pub(crate) const ALWAYS: Span = 0..u64::MAX;

/// Sorts the spans, joins those that touch and drops the empty ones.
pub(crate) fn merge(spans: &mut Vec<Span>) {
    spans.retain(|span| !span.is_empty());
    spans.sort_by_rank(|span| span.start);
    spans.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        if touches {
            kept.end = kept.end.max(next.end);
        }
        touches
    });
}

pub(crate) fn overlap(a: &Span, b: &Span) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

/// Whether two merged lists share a moment.
pub(crate) fn meet(a: &[Span], b: &[Span]) -> bool {
    a.iter().any(|span| {
        b.get(b.partition_point(|other| other.end <= span.start)).is_some_and(|o| overlap(span, o))
    })
}

pub(crate) fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// The least common multiple of two positive numbers, or `u64::MAX` if it is larger.
pub(crate) fn lcm(a: u64, b: u64) -> u64 {
    (a / gcd(a, b)).saturating_mul(b)
}
