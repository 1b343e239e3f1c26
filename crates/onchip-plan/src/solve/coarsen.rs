//! Glues blocks that belong together into fewer, larger ones.
//!
//! Blocks with one lifetime are stacked, and blocks of one size whose lifetimes follow on are chained. Neither
//! changes any section's load. A placement of the coarse problem is one of the original, but not the other way
//! round, so failing on it proves nothing.

use std::collections::HashMap;

use super::problem::{Block, Problem};
use super::rng::Rng;
use crate::sort::SortByRank;
use crate::spans::Span;

struct Lump {
    span: Span,
    size: u64,
    alignment: u64,
    /// The original blocks, each with its offset in the lump.
    members: Vec<(usize, u64)>,
}

/// The largest power of two that sizes can be rounded up to while every section's load stays within the capacity.
///
/// Rounding makes near-equal sizes equal, and makes every smaller alignment hold of itself.
pub(super) fn coarsest_grain(problem: &Problem, capacity: u64) -> u64 {
    let largest = problem.blocks.iter().map(|block| block.size).max().unwrap_or(1);
    let fits = |grain: &u64| {
        let loads = problem.profile(|_, part| (part.high - part.low).next_multiple_of(*grain));
        loads.into_iter().all(|load| load <= capacity)
    };
    (1..=largest.ilog2()).map(|power| 1 << power).take_while(fits).last().unwrap_or(1)
}

pub(super) struct Coarse {
    pub problem: Problem,
    members: Vec<Vec<(usize, u64)>>,
}

impl Coarse {
    /// Rounds sizes up to multiples of `grain`, then makes each possible join with probability `eagerness`.
    pub fn new(problem: &Problem, grain: u64, eagerness: f64, rng: &mut Rng) -> Self {
        let (mut lumps, mut blocks, mut members) = (Vec::new(), Vec::new(), Vec::new());
        for (index, block) in problem.blocks.iter().enumerate() {
            let own = vec![(index, 0)];
            match &block.parts[0].spans[..] {
                [span] if block.is_solid() && block.fixed.is_none() => {
                    lumps.push(Lump {
                        span: span.clone(),
                        size: block.size.next_multiple_of(grain),
                        alignment: if grain.is_multiple_of(block.alignment) {
                            grain
                        } else {
                            block.alignment
                        },
                        members: own,
                    });
                }
                _ => {
                    blocks.push(block.clone());
                    members.push(own);
                }
            }
        }
        loop {
            let before = lumps.len();
            rng.shuffle(&mut lumps);
            lumps = chain(stack(lumps, eagerness, rng), eagerness, rng);
            if lumps.len() == before || rng.unit() >= eagerness {
                break;
            }
        }
        for lump in lumps {
            blocks.push(Block::solid(lump.size, lump.alignment, vec![lump.span]));
            members.push(lump.members);
        }
        Self { problem: Problem::new(blocks), members }
    }

    /// The original blocks' offsets.
    pub fn refine(&self, coarse_offsets: &[u64]) -> Vec<u64> {
        let mut offsets = vec![0; self.members.iter().map(Vec::len).sum()];
        for (members, base) in self.members.iter().zip(coarse_offsets) {
            members.iter().for_each(|&(index, offset)| offsets[index] = base + offset);
        }
        offsets
    }
}

fn stack(lumps: Vec<Lump>, eagerness: f64, rng: &mut Rng) -> Vec<Lump> {
    let mut stacks: Vec<Lump> = Vec::new();
    let mut open = HashMap::new();
    for lump in lumps {
        let key = (lump.span.start, lump.span.end, lump.alignment);
        match open.get(&key).map(|&at| -> &mut Lump { &mut stacks[at] }) {
            Some(under) if rng.unit() < eagerness => {
                let base = under.size.next_multiple_of(lump.alignment);
                under
                    .members
                    .extend(lump.members.iter().map(|&(index, offset)| (index, base + offset)));
                under.size = base + lump.size;
            }
            _ => {
                open.insert(key, stacks.len());
                stacks.push(lump);
            }
        }
    }
    stacks
}

fn chain(mut lumps: Vec<Lump>, eagerness: f64, rng: &mut Rng) -> Vec<Lump> {
    lumps.sort_by_rank(|lump| lump.span.start);
    let mut chains: Vec<Lump> = Vec::new();
    let mut open: HashMap<_, Vec<usize>> = HashMap::new();
    for lump in lumps {
        let key = |time: u64| (time, lump.size, lump.alignment);
        let earlier = open
            .get_mut(&key(lump.span.start))
            .and_then(Vec::pop)
            .filter(|_| rng.unit() < eagerness);
        open.entry(key(lump.span.end)).or_default().push(earlier.unwrap_or(chains.len()));
        match earlier {
            Some(at) => {
                chains[at].span.end = lump.span.end;
                chains[at].members.extend(lump.members);
            }
            None => chains.push(lump),
        }
    }
    chains
}
