//! Greedy placement: each block in turn takes the lowest free address.

use std::ops::Range;

use super::budget::Budget;
use super::problem::{Block, Problem};
use crate::sort::SortByRank;

/// The blocks placed so far, indexed by time.
pub(super) struct Occupied<'a> {
    problem: &'a Problem,
    /// Every span of every part, sorted by start: the start, and the addresses once it is placed.
    slots: Vec<(u64, Range<u64>)>,
    /// Each block's slots, in the order of its spans.
    slots_of: Vec<Vec<usize>>,
    /// A binary tree over the slots, holding the latest end of a placed span.
    latest_end: Vec<u64>,
    barred: Vec<Range<u64>>,
}

impl<'a> Occupied<'a> {
    /// Starts with the fixed blocks in place.
    pub fn new(problem: &'a Problem) -> Self {
        let mut starts = Vec::new();
        for (index, block) in problem.blocks.iter().enumerate() {
            starts.extend(block.spans().enumerate().map(|(nth, span)| (span.start, index, nth)));
        }
        starts.sort_by_rank(|&(start, ..)| start);
        let mut slots_of: Vec<_> =
            problem.blocks.iter().map(|block| vec![0; block.spans().count()]).collect();
        for (slot, &(_, index, nth)) in starts.iter().enumerate() {
            slots_of[index][nth] = slot;
        }
        let latest_end = vec![0; 2 * starts.len().next_power_of_two()];
        let slots = starts.into_iter().map(|(start, ..)| (start, 0..0)).collect();
        let mut occupied = Self { problem, slots, slots_of, latest_end, barred: Vec::new() };
        for (index, block) in problem.blocks.iter().enumerate() {
            block.fixed.inspect(|&offset| occupied.insert(index, offset));
        }
        occupied
    }

    fn insert(&mut self, index: usize, offset: u64) {
        let parts = self.problem.blocks[index].parts.iter();
        let spans = parts.flat_map(|part| part.spans.iter().map(move |span| (part, span)));
        for ((part, span), &slot) in spans.zip(&self.slots_of[index]) {
            self.slots[slot].1 = offset + part.low..offset + part.high;
            let mut node = self.latest_end.len() / 2 + slot;
            while node > 0 && self.latest_end[node] < span.end {
                self.latest_end[node] = span.end;
                node /= 2;
            }
        }
    }

    /// The lowest aligned offset, from `floor` up, at which the block meets nothing.
    pub fn lowest_free(&mut self, block: &Block, floor: u64, budget: &mut Budget) -> u64 {
        let leaves = self.latest_end.len() / 2;
        self.barred.clear();
        for part in &block.parts {
            for span in &part.spans {
                let begun = self.slots.partition_point(|slot| slot.0 < span.end);
                let mut node = 1usize;
                // Walk the tree in order, skipping the subtrees that ended before the span.
                while node > 0 && (node << (leaves.ilog2() - node.ilog2())) - leaves < begun {
                    budget.spend(2);
                    if self.latest_end[node] > span.start {
                        if node < leaves {
                            node *= 2;
                            continue;
                        }
                        let taken = &self.slots[node - leaves].1;
                        self.barred.push(
                            (taken.start + 1).saturating_sub(part.high)
                                ..taken.end.saturating_sub(part.low),
                        );
                    }
                    node >>= node.trailing_ones();
                    node += usize::from(node > 0);
                }
            }
        }
        budget.spend(8 * self.barred.len());
        self.barred.sort_unstable_by_key(|range| range.start);
        self.barred.iter().fold(floor.next_multiple_of(block.alignment), |offset, range| {
            if range.contains(&offset) {
                range.end.next_multiple_of(block.alignment)
            } else {
                offset
            }
        })
    }
}

/// Places the blocks in falling order of `rank`, unless the budget runs out.
pub(super) fn first_fit(
    problem: &Problem,
    rank: impl Fn(&Block) -> u128,
    budget: &mut Budget,
) -> Option<Vec<u64>> {
    let mut order: Vec<usize> =
        (0..problem.blocks.len()).filter(|&i| problem.blocks[i].fixed.is_none()).collect();
    order.sort_by_rank(|&index| !rank(&problem.blocks[index]));
    let mut offsets: Vec<u64> =
        problem.blocks.iter().map(|block| block.fixed.unwrap_or(0)).collect();
    let mut occupied = Occupied::new(problem);
    for index in order {
        if budget.exhausted() {
            return None;
        }
        offsets[index] = occupied.lowest_free(&problem.blocks[index], 0, budget);
        occupied.insert(index, offsets[index]);
    }
    Some(offsets)
}
