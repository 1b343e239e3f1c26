//! What a search knows of its problem and never changes.

use std::ops::Range;

use crate::solve::problem::Problem;
use crate::sort::{SortByRank, pair};
use crate::spans::{meet, merge};

/// Beyond this many pairs of blocks, or of a block and a section, the tables cost more than they give.
const MAX_ENTRIES: u64 = 4_000_000;

/// A block, taken as solid whenever any part of it is live.
pub(super) struct Item {
    /// Its index in the problem.
    pub block: usize,
    pub size: u64,
    pub alignment: u64,
    pub fixed: Option<u64>,
    pub hull: Range<usize>,
    pub sections: Vec<u32>,
    /// The items that share a section with it, sorted.
    pub rivals: Vec<u32>,
    /// Equal for items that can trade places when one lies directly on the other.
    pub stack_class: usize,
    /// Equal for items that differ in nothing.
    pub twin_class: usize,
}

impl Item {
    pub fn is_gapless(&self) -> bool {
        self.sections.len() == self.hull.len()
    }

    pub fn align(&self, offset: u64) -> u64 {
        if self.alignment == 1 { offset } else { offset.next_multiple_of(self.alignment) }
    }

    pub fn meets(&self, other: &Self, other_index: usize) -> bool {
        self.hull.start < other.hull.end
            && other.hull.start < self.hull.end
            && (self.is_gapless() && other.is_gapless()
                || self.rivals.binary_search(&(other_index as u32)).is_ok())
    }
}

/// Two neighbouring sections, and the items that are in only one of them.
#[derive(Clone, Default)]
pub(super) struct Seam {
    pub ending: Vec<u32>,
    pub starting: Vec<u32>,
}

pub(in crate::solve) struct Model {
    /// Sorted by first section, so that a run of them is a stretch of time.
    pub(super) items: Vec<Item>,
    pub(super) members: Vec<Vec<u32>>,
    /// Seam `s` lies before section `s`.
    pub(super) seams: Vec<Seam>,
    pub(super) grains: Vec<u64>,
}

impl Model {
    pub fn is_affordable(problem: &Problem) -> bool {
        let hulls: Vec<_> = problem.blocks.iter().map(|block| block.hull()).collect();
        let mut starts: Vec<usize> = hulls.iter().map(|hull| hull.start).collect();
        starts.sort_unstable();
        let begun = |section: usize| starts.partition_point(|&start| start < section);
        hulls
            .iter()
            .map(|hull| (begun(hull.end) - begun(hull.start) + hull.len()) as u64)
            .sum::<u64>()
            <= MAX_ENTRIES
    }

    pub fn new(problem: &Problem) -> Self {
        let mut shapes: Vec<_> = problem
            .blocks
            .iter()
            .enumerate()
            .map(|(index, block)| {
                let mut spans: Vec<_> = block.spans().cloned().collect();
                merge(&mut spans);
                (spans, index)
            })
            .collect();
        shapes.sort_by_rank(|&(_, index)| {
            pair(problem.blocks[index].alignment, problem.blocks[index].size)
        });
        shapes.sort_by_rank(|(spans, _)| pair(spans[0].start, spans[spans.len() - 1].end));

        let mut items: Vec<Item> = Vec::with_capacity(shapes.len());
        let mut members = vec![Vec::new(); problem.sections];
        let mut seams = vec![Seam::default(); problem.sections + 1];
        for (index, (spans, block)) in shapes.iter().enumerate() {
            let source = &problem.blocks[*block];
            let sections: Vec<u32> =
                spans.iter().flat_map(|span| span.start as u32..span.end as u32).collect();
            sections.iter().for_each(|&section| members[section as usize].push(index as u32));
            for span in spans {
                seams[span.start as usize].starting.push(index as u32);
                seams[span.end as usize].ending.push(index as u32);
            }
            let (size, alignment, fixed) = (source.size, source.alignment, source.fixed);
            let alike = items
                .last()
                .filter(|last| last.sections == sections && last.fixed.or(fixed).is_none());
            let stacks = alike.filter(|last| {
                last.alignment == alignment
                    && size.is_multiple_of(alignment)
                    && last.size.is_multiple_of(alignment)
            });
            let twin = alike.filter(|last| (last.size, last.alignment) == (size, alignment));
            let (stack_class, twin_class) =
                (stacks.map_or(index, |s| s.stack_class), twin.map_or(index, |t| t.twin_class));
            let (block, hull, rivals) = (*block, source.hull(), Vec::new());
            items.push(Item {
                block,
                size,
                alignment,
                fixed,
                hull,
                sections,
                rivals,
                stack_class,
                twin_class,
            });
        }
        for first in 0..items.len() {
            for second in first + 1..items.len() {
                if items[second].hull.start >= items[first].hull.end {
                    break;
                }
                if meet(&shapes[first].0, &shapes[second].0) {
                    items[first].rivals.push(second as u32);
                    items[second].rivals.push(first as u32);
                }
            }
        }
        Self { items, members, seams, grains: problem.grains() }
    }

    /// About the work of building it, or of placing every item once.
    pub fn weight(&self) -> usize {
        self.items.iter().map(|item| 50 + item.rivals.len() + item.sections.len()).sum()
    }
}
