//! Which keys a query may see under a causal mask or a window.

use core::ops::Range;

/// Where the diagonal lies when there are not as many queries as keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Align {
    /// The last query sits on the last key, as when the queries continue a cached prefix.
    #[default]
    BottomRight,
    /// The first query sits on the first key, as in PyTorch's `is_causal`.
    TopLeft,
}

/// The keys around the diagonal that stay visible. Causal is a band with `right == Some(0)`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Band {
    /// Keys kept before the diagonal; `None` keeps all.
    pub left: Option<usize>,
    /// Keys kept after the diagonal; `None` keeps all.
    pub right: Option<usize>,
    /// Where the diagonal lies.
    pub align: Align,
}

impl Band {
    /// Keeps so many keys on each side of the diagonal.
    pub const fn new(left: Option<usize>, right: Option<usize>, align: Align) -> Self {
        Self { left, right, align }
    }

    /// The key on which query 0 sits; negative when it lies before the first key.
    pub fn diagonal(&self, queries: usize, keys: usize) -> i64 {
        match self.align {
            Align::BottomRight => keys as i64 - queries as i64,
            Align::TopLeft => 0,
        }
    }

    /// The keys that any of the queries `rows` sees.
    pub fn keys_seen(&self, rows: Range<usize>, queries: usize, keys: usize) -> Range<usize> {
        reach(rows, self.diagonal(queries, keys), self.left, self.right, keys)
    }

    /// The queries that see any of the keys `columns`.
    pub fn queries_seeing(
        &self,
        columns: Range<usize>,
        queries: usize,
        keys: usize,
    ) -> Range<usize> {
        reach(columns, -self.diagonal(queries, keys), self.right, self.left, queries)
    }
}

/// `from`, shifted and widened on both sides, within `0..length`.
fn reach(
    from: Range<usize>,
    shift: i64,
    before: Option<usize>,
    after: Option<usize>,
    length: usize,
) -> Range<usize> {
    if from.is_empty() {
        return 0..0;
    }
    let width = |side: Option<usize>| side.and_then(|n| i64::try_from(n).ok()).unwrap_or(i64::MAX);
    let clamp = |index: i64| index.clamp(0, length as i64) as usize;
    clamp((from.start as i64 + shift).saturating_sub(width(before)))
        ..clamp((from.end as i64 + shift).saturating_add(width(after)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_hold_exactly_the_visible_pairs() {
        let sides = [None, Some(0), Some(2), Some(usize::MAX)];
        for align in [Align::BottomRight, Align::TopLeft] {
            for (left, right) in sides.iter().flat_map(|&l| sides.map(|r| (l, r))) {
                let band = Band { left, right, align };
                for (queries, keys) in [(5, 5), (2, 7), (7, 2)] {
                    for (i, j) in (0..queries).flat_map(|i| (0..keys).map(move |j| (i, j))) {
                        let ahead =
                            j as i128 - i as i128 - i128::from(band.diagonal(queries, keys));
                        let visible = left.is_none_or(|n| -ahead <= n as i128)
                            && right.is_none_or(|n| ahead <= n as i128);
                        assert_eq!(band.keys_seen(i..i + 1, queries, keys).contains(&j), visible);
                        assert_eq!(
                            band.queries_seeing(j..j + 1, queries, keys).contains(&i),
                            visible
                        );
                    }
                }
            }
        }
    }
}
