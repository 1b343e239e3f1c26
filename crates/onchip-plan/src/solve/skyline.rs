//! Greedy placement for any size of problem: fill the lowest valley with the best block that lies inside it.
//!
//! It takes O(n √n) time however many blocks are live at once, and treats each as solid over its hull.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::budget::Budget;
use super::first_fit::Occupied;
use super::problem::{Block, Problem};
use crate::sort::SortByRank;

#[derive(Clone)]
struct Node {
    block: usize,
    hull: Range<usize>,
    /// Its place in the order of preference, from 1; 0 once it is taken.
    rank: usize,
    /// Over its subtree: the best rank, the latest start and the earliest end.
    best: usize,
    latest_start: usize,
    earliest_end: usize,
}

/// Lays the nodes out as a k-d tree on start and end, with each subtree's root in its middle.
fn build(nodes: &mut [Node], by_start: bool) {
    let middle = nodes.len() / 2;
    if nodes.len() > 1 {
        nodes.select_nth_unstable_by_key(middle, |node| {
            (if by_start { node.hull.start } else { node.hull.end }, node.rank)
        });
        build(&mut nodes[..middle], !by_start);
        build(&mut nodes[middle + 1..], !by_start);
    }
    refresh(nodes);
}

fn refresh(nodes: &mut [Node]) {
    let middle = nodes.len() / 2;
    let Some(root) = nodes.get(middle) else { return };
    let mut sums = if root.rank > 0 {
        (root.rank, root.hull.start, root.hull.end)
    } else {
        (0, 0, usize::MAX)
    };
    for child in [&nodes[..middle], &nodes[middle + 1..]]
        .into_iter()
        .filter_map(|side| side.get(side.len() / 2))
    {
        sums = (
            sums.0.max(child.best),
            sums.1.max(child.latest_start),
            sums.2.min(child.earliest_end),
        );
    }
    let root = &mut nodes[middle];
    (root.best, root.latest_start, root.earliest_end) = sums;
}

/// Raises `found`, a rank and a position, to the best node inside the valley.
fn find(
    nodes: &[Node],
    first: usize,
    valley: &Range<usize>,
    found: &mut (usize, usize),
    budget: &mut Budget,
) {
    let middle = nodes.len() / 2;
    let Some(root) = nodes.get(middle) else { return };
    budget.spend(4);
    if root.best <= found.0 || root.latest_start < valley.start || root.earliest_end > valley.end {
        return;
    }
    if root.rank > found.0 && valley.start <= root.hull.start && root.hull.end <= valley.end {
        *found = (root.rank, first + middle);
    }
    let mut sides = [(&nodes[..middle], first), (&nodes[middle + 1..], first + middle + 1)];
    let best = |side: &[Node]| side.get(side.len() / 2).map_or(0, |child| child.best);
    if best(sides[0].0) < best(sides[1].0) {
        sides.reverse();
    }
    for (side, first) in sides {
        find(side, first, valley, found, budget);
    }
}

fn take(nodes: &mut [Node], position: usize) {
    let middle = nodes.len() / 2;
    match position.cmp(&middle) {
        std::cmp::Ordering::Less => take(&mut nodes[..middle], position),
        std::cmp::Ordering::Equal => nodes[middle].rank = 0,
        std::cmp::Ordering::Greater => take(&mut nodes[middle + 1..], position - middle - 1),
    }
    refresh(nodes);
}

/// Level stretches that cover all sections, no two neighbours at the same height.
#[derive(Default)]
struct Outline {
    /// Start to end and height.
    stretches: BTreeMap<usize, (usize, u64)>,
    by_height: BTreeSet<(u64, usize)>,
}

impl Outline {
    fn remove(&mut self, start: usize) -> usize {
        let (end, height) = self.stretches.remove(&start).expect("a stretch starts here");
        self.by_height.remove(&(height, start));
        end
    }

    /// The start and height of the stretches on either side of a range.
    fn sides(&self, range: &Range<usize>) -> [Option<(usize, u64)>; 2] {
        let left = self
            .stretches
            .range(..range.start)
            .next_back()
            .filter(|(_, (end, _))| *end == range.start);
        [left, self.stretches.get_key_value(&range.end)]
            .map(|side| side.map(|(&start, &(_, height))| (start, height)))
    }

    fn insert(&mut self, mut range: Range<usize>, height: u64) {
        if range.is_empty() {
            return;
        }
        for (start, _) in self.sides(&range).into_iter().flatten().filter(|side| side.1 == height) {
            range = range.start.min(start)..range.end.max(self.remove(start));
        }
        self.stretches.insert(range.start, (range.end, height));
        self.by_height.insert((height, range.start));
    }
}

/// Places every block, preferring a higher `rank`. It counts its work but always finishes.
pub(super) fn skyline(
    problem: &Problem,
    rank: impl Fn(&Block) -> u128,
    budget: &mut Budget,
) -> Vec<u64> {
    let blocks = &problem.blocks;
    let mut order: Vec<usize> =
        (0..blocks.len()).filter(|&index| blocks[index].fixed.is_none()).collect();
    order.sort_by_rank(|&index| rank(&blocks[index]));
    let node = |(block, rank): (&usize, usize)| Node {
        block: *block,
        hull: blocks[*block].hull(),
        rank,
        best: 0,
        latest_start: 0,
        earliest_end: 0,
    };
    let mut nodes: Vec<Node> = order.iter().zip(1..).map(node).collect();
    build(&mut nodes, true);

    let mut offsets: Vec<u64> = blocks.iter().map(|block| block.fixed.unwrap_or(0)).collect();
    let fixed_top =
        blocks.iter().filter_map(|block| Some(block.fixed? + block.size)).max().unwrap_or(0);
    let mut fixed = (fixed_top > 0).then(|| Occupied::new(problem));
    let mut outline = Outline::default();
    outline.insert(0..problem.sections, 0);
    while let Some((height, start)) = outline.by_height.first().copied() {
        budget.spend(200);
        let valley = start..outline.remove(start);
        let mut found = (0, 0);
        find(&nodes, 0, &valley, &mut found, budget);
        if found.0 == 0 {
            let Some(wall) = outline.sides(&valley).into_iter().flatten().map(|side| side.1).min()
            else {
                break;
            };
            outline.insert(valley, wall);
            continue;
        }
        let Node { block: index, hull, .. } = nodes[found.1].clone();
        take(&mut nodes, found.1);
        let block = &blocks[index];
        offsets[index] = match &mut fixed {
            Some(fixed) if height < fixed_top && !budget.exhausted() => {
                fixed.lowest_free(block, height, budget)
            }
            _ => height.max(fixed_top).next_multiple_of(block.alignment),
        };
        outline.insert(hull.clone(), offsets[index] + block.size);
        outline.insert(valley.start..hull.start, height);
        outline.insert(hull.end..valley.end, height);
    }
    offsets
}
