//! How many blocks share the keys of one tile. The host knows only how long a sequence could be.

use crate::backend::cuda::cache::{MAX_CLUSTER, MAX_STEP};

/// A multiple of every kernel's step through the keys. It is also about what a block's start and end cost.
const GRAIN: usize = MAX_STEP;
/// Where a batch-invariant call's splits lie. Changing it changes those calls' bits.
const INVARIANT_KEYS: usize = 1024;
/// No block gets more than this, so that one long sequence among short ones is still spread out.
const LONGEST_SPLIT: usize = 8192;
const MAX_SPLITS: usize = 256;
const MAX_PARTIAL_BYTES: usize = 256 << 20;
/// A block takes as long over so many keys as a cluster saves by joining its own splits.
const JOIN_KEYS: usize = 128;
/// Clusters spread unevenly over a card, which costs more than that if their splits are longer.
const LONGEST_CLUSTERED_SPLIT: usize = 4096;

pub(super) struct Workload {
    pub tiles: usize,
    /// How many blocks the card runs at once.
    pub resident_blocks: usize,
    /// The most that a sequence can have.
    pub keys: usize,
    /// The scratch memory that each split takes.
    pub partial_bytes: usize,
    pub batch_invariant: bool,
    /// Absent if the kernel's splits cannot be clusters.
    pub cluster_room: Option<ClusterRoom>,
}

#[derive(Clone, Copy)]
pub(super) struct ClusterRoom {
    /// How many blocks it has room for, which may be more than it pays to run.
    pub blocks: usize,
    /// More blocks than these read no faster.
    pub useful_blocks: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Splits {
    pub count: usize,
    /// A power of two: a sequence uses one split for each so many keys, while there are splits.
    pub keys: usize,
    /// Whether a tile's splits are one cluster. If not, another kernel joins them.
    pub clustered: bool,
}

impl Splits {
    pub fn choose(workload: &Workload) -> Self {
        let lone = Self::lone(workload);
        workload.cluster_room.and_then(|room| lone.in_clusters(workload, room)).unwrap_or(lone)
    }

    /// The blocks of a cluster, and the splits that are left for another kernel to join. One of them is 1.
    pub fn factors(&self) -> (usize, usize) {
        if self.clustered { (self.count, 1) } else { (1, self.count) }
    }

    fn lone(
        &Workload { tiles, resident_blocks, keys, partial_bytes, batch_invariant, .. }: &Workload,
    ) -> Self {
        if keys <= GRAIN && !batch_invariant {
            return Self { count: 1, keys: GRAIN, clustered: false };
        }
        let affordable = (MAX_PARTIAL_BYTES / partial_bytes.max(1)).max(1);
        if batch_invariant {
            // A block can also work through all the splits itself, with the same result.
            let count = keys.div_ceil(INVARIANT_KEYS).max(1);
            let spread = tiles < 2 * resident_blocks && count <= affordable;
            return Self {
                count: if spread { count } else { 1 },
                keys: INVARIANT_KEYS,
                clustered: false,
            };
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
        Self { count, keys: GRAIN * quarters.next_power_of_two(), clustered: false }
    }

    /// As many splits or fewer, if it is quicker to have each tile's be one cluster.
    fn in_clusters(
        &self,
        &Workload { tiles, keys, .. }: &Workload,
        room: ClusterRoom,
    ) -> Option<Self> {
        if self.count == 1 {
            return None;
        }
        // A cluster needs its room in one part of the card, so some is left over unless it is a pair.
        let each = |blocks: usize| blocks / tiles.max(1);
        let fitting = each(room.blocks * 3 / 4).max(each(room.blocks).min(2));
        let count = self.count.min(MAX_CLUSTER).min(fitting);
        let time =
            |count| keys.div_ceil(count).max(keys.saturating_mul(tiles) / room.useful_blocks);
        (count > 1
            && keys <= count * LONGEST_CLUSTERED_SPLIT
            && time(count) <= time(self.count) + JOIN_KEYS)
            .then_some(Self { count, clustered: true, ..*self })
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
            cluster_room: None,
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
    fn short_calls_are_clustered_unless_that_leaves_too_few_blocks() {
        let clustered = |tiles, keys, useful_blocks| {
            let splits = Splits::choose(&Workload {
                tiles,
                resident_blocks: 132,
                keys,
                partial_bytes: tiles * 2048,
                batch_invariant: false,
                cluster_room: Some(ClusterRoom { blocks: 132, useful_blocks }),
            });
            splits.clustered.then_some(splits.count)
        };
        let few = [(8, 1024), (8, 32_768), (16, 4096), (64, 2048)];
        assert_eq!(few.map(|(tiles, keys)| clustered(tiles, keys, 64)), [4, 8, 6, 2].map(Some));
        let others = [(8, 256), (8, 131_072), (1, 8192), (128, 4096), (0, 0)];
        assert_eq!(others.map(|(tiles, keys)| clustered(tiles, keys, 64)), [None; 5]);
        assert_eq!(clustered(8, 4096, 132), None);
    }

    #[test]
    fn invariant_splits_cover_every_key_or_are_one() {
        assert_eq!(
            [count(8, 5000, true), count(800, 5000, true), count(8, 1 << 29, true)],
            [5, 1, 1]
        );
    }
}
