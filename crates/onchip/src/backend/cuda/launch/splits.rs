//! How many blocks share the keys of one tile. The host knows only how long a sequence could be.

use crate::backend::cuda::cache::MAX_STEP;

/// A multiple of every kernel's step through the keys. It is also about what a block's start and end cost.
const GRAIN: usize = MAX_STEP;
/// Where a batch-invariant call's splits lie. Changing it changes those calls' bits.
const INVARIANT_KEYS: usize = 1024;
/// No block gets more than this, so that one long sequence among short ones is still spread out.
const LONGEST_SPLIT: usize = 8192;
const MAX_SPLITS: usize = 256;
const MAX_PARTIAL_BYTES: usize = 256 << 20;

pub(super) struct Workload {
    pub tiles: usize,
    /// How many blocks the card runs at once.
    pub resident_blocks: usize,
    /// The most that a sequence can have.
    pub keys: usize,
    /// The scratch memory that each split takes.
    pub partial_bytes: usize,
    pub batch_invariant: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Splits {
    pub count: usize,
    /// A power of two: a sequence uses one split for each so many keys, while there are splits.
    pub keys: usize,
}

impl Splits {
    pub fn choose(
        &Workload { tiles, resident_blocks, keys, partial_bytes, batch_invariant }: &Workload,
    ) -> Self {
        if keys <= GRAIN && !batch_invariant {
            return Self { count: 1, keys: GRAIN };
        }
        let affordable = (MAX_PARTIAL_BYTES / partial_bytes.max(1)).max(1);
        if batch_invariant {
            // A block can also work through all the splits itself, with the same result.
            let count = keys.div_ceil(INVARIANT_KEYS).max(1);
            let spread = tiles < 2 * resident_blocks && count <= affordable;
            return Self { count: if spread { count } else { 1 }, keys: INVARIANT_KEYS };
        }
        let most = (keys / GRAIN).clamp(1, MAX_SPLITS).min(affordable);
        let least = keys.div_ceil(LONGEST_SPLIT).clamp(1, most);
        let time = |&count: &usize| {
            tiles.saturating_mul(count).div_ceil(resident_blocks) * (keys.div_ceil(count) + GRAIN)
        };
        // The best count fills a whole number of waves, so only those are tried.
        let fills = (0..4).map(|more| {
            (tiles.saturating_mul(least).div_ceil(resident_blocks) + more) * resident_blocks
                / tiles.max(1)
        });
        let count = fills
            .map(|count| count.clamp(least, most))
            .chain([least])
            .min_by_key(time)
            .unwrap_or(1);
        // The fuller the card is without splits, the less a short sequence gains from them.
        let quarters = 4 * tiles.min(resident_blocks) / resident_blocks;
        Self { count, keys: GRAIN * quarters.next_power_of_two() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count(tiles: usize, keys: usize, batch_invariant: bool) -> usize {
        Splits::choose(&Workload {
            tiles,
            resident_blocks: 264,
            keys,
            partial_bytes: tiles * 2048,
            batch_invariant,
        })
        .count
    }

    #[test]
    fn splits_fill_the_card_and_no_more() {
        assert_eq!(
            [count(8, 32_768, false), count(128, 4096, false), count(8, 300, false)],
            [33, 2, 1]
        );
        assert_eq!([count(1 << 20, 1 << 20, false), count(8, 0, false)], [1, 1]);
    }

    #[test]
    fn invariant_splits_cover_every_key_or_are_one() {
        assert_eq!(
            [count(8, 5000, true), count(800, 5000, true), count(8, 1 << 29, true)],
            [5, 1, 1]
        );
    }
}
