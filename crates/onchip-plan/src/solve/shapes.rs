//! A complete search for blocks that are not solid, which can hook into each other.
//!
//! Every block starts as low as it can. Where two parts overlap, one of them must go above the other.

use super::Answer;
use super::budget::Budget;
use super::problem::{Part, Problem};
use crate::sort::SortByRank;
use crate::spans::{lcm, meet};

/// Beyond this many parts, listing their pairs costs too much.
const MAX_PARTS: usize = 1024;

type BlockPart<'a> = (usize, &'a Part);

struct Search<'a> {
    problem: &'a Problem,
    capacity: u64,
    /// A shift that keeps every block aligned.
    period: u64,
    offsets: Vec<u64>,
    /// For each block: its part, and the part that must lie above that.
    orders: Vec<Vec<(&'a Part, BlockPart<'a>)>>,
    trail: Vec<(usize, u64)>,
}

struct Decision<'a> {
    under: BlockPart<'a>,
    over: BlockPart<'a>,
    mark: usize,
    reversed: bool,
}

impl<'a> Search<'a> {
    /// Puts one part above another, and raises whatever must follow. False if that cannot be.
    fn order(
        &mut self,
        (under, part): BlockPart<'a>,
        over: BlockPart<'a>,
        budget: &mut Budget,
    ) -> bool {
        self.orders[under].push((part, over));
        // A block that lifts itself by a whole period would go on for ever.
        let runaway = self.offsets[under].saturating_add(self.period);
        let mut raised = vec![under];
        while let Some(block) = raised.pop() {
            budget.spend(4 * self.orders[block].len());
            for &(part, (above, above_part)) in &self.orders[block] {
                let target = &self.problem.blocks[above];
                let least = (self.offsets[block] + part.high).saturating_sub(above_part.low);
                let least = least.next_multiple_of(target.alignment);
                if least > self.offsets[above] {
                    if target.fixed.is_some()
                        || least + target.size > self.capacity
                        || above == under && least >= runaway
                    {
                        return false;
                    }
                    self.trail.push((above, std::mem::replace(&mut self.offsets[above], least)));
                    raised.push(above);
                }
            }
        }
        true
    }

    fn undo(&mut self, decision: &Decision) {
        self.orders[decision.under.0].pop();
        self.trail
            .drain(decision.mark..)
            .rev()
            .for_each(|(block, offset)| self.offsets[block] = offset);
    }

    /// The lowest of the pairs that overlap now, its lower part first.
    fn lowest_clash(&self, pairs: &[[BlockPart<'a>; 2]]) -> Option<[BlockPart<'a>; 2]> {
        let start = |(block, part): BlockPart| self.offsets[block] + part.low;
        let end = |(block, part): BlockPart| self.offsets[block] + part.high;
        let clashes = pairs.iter().filter(|&&[a, b]| start(a) < end(b) && start(b) < end(a));
        let [a, b] = *clashes.min_by_key(|&&[a, b]| start(a).max(start(b)))?;
        Some(if start(a) <= start(b) { [a, b] } else { [b, a] })
    }
}

pub(super) fn search(problem: &Problem, capacity: u64, budget: &mut Budget) -> Answer {
    let blocks = problem.blocks.iter().enumerate();
    let mut parts: Vec<BlockPart> =
        blocks.flat_map(|(i, block)| block.parts.iter().map(move |part| (i, part))).collect();
    if parts.len() > MAX_PARTS {
        return Answer::Stopped;
    }
    parts.sort_by_rank(|&(block, _)| {
        !(problem.blocks[block].hull().len() as u128 * u128::from(problem.blocks[block].size))
    });
    let all_pairs =
        parts.iter().enumerate().flat_map(|(at, &a)| parts[at + 1..].iter().map(move |&b| [a, b]));
    let pairs: Vec<_> =
        all_pairs.filter(|[a, b]| a.0 != b.0 && meet(&a.1.spans, &b.1.spans)).collect();
    budget.spend(parts.len() * parts.len());
    let mut search = Search {
        problem,
        capacity,
        period: problem.blocks.iter().map(|block| block.alignment).fold(1, lcm),
        offsets: problem.blocks.iter().map(|block| block.fixed.unwrap_or(0)).collect(),
        orders: vec![Vec::new(); problem.blocks.len()],
        trail: Vec::new(),
    };
    if problem.height(&search.offsets) > capacity {
        return Answer::Impossible;
    }
    let mut decisions: Vec<Decision> = Vec::new();
    while let Some([under, over]) = search.lowest_clash(&pairs) {
        budget.spend(2 * pairs.len());
        if budget.exhausted() {
            return Answer::Stopped;
        }
        let mut decision = Decision { under, over, mark: search.trail.len(), reversed: false };
        while !search.order(decision.under, decision.over, budget) {
            search.undo(&decision);
            while decision.reversed {
                let Some(earlier) = decisions.pop() else { return Answer::Impossible };
                search.undo(&earlier);
                decision = earlier;
            }
            decision =
                Decision { under: decision.over, over: decision.under, reversed: true, ..decision };
        }
        decisions.push(decision);
    }
    Answer::Found(search.offsets)
}
