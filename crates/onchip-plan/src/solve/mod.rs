//! Places blocks at the least height: greedy passes for an upper bound, then searches that close the gap.

mod budget;
mod coarsen;
mod first_fit;
mod portfolio;
mod problem;
mod rng;
mod search;
mod shapes;
mod skyline;
#[cfg(test)]
mod tests;
mod windows;

pub(crate) use budget::Budget;
pub(crate) use problem::{Block, Part, Problem};
use rng::Rng;
use search::Model;

use crate::sort::pair;

/// The work that one greedy pass may take. First fit is quadratic when most blocks are live at once.
const GREEDY_WORK: u64 = 250_000_000;
/// Beyond this many blocks, one descent of the search is too slow to restart often.
const MAX_SEARCHED_BLOCKS: usize = 3000;

/// Whether a problem fits a capacity.
enum Answer {
    Found(Vec<u64>),
    Impossible,
    Stopped,
}

/// How much work each phase may take. The budget's deadline, if it has one, ends either.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Effort {
    /// To get within the capacity.
    pub fit: u64,
    /// To get lower, and to prove that nothing is lower still.
    pub shrink: u64,
}

/// The lowest placement found, which may be over the capacity.
#[derive(Debug)]
pub(crate) struct Solution {
    pub offsets: Vec<u64>,
    pub height: u64,
    /// No placement is lower than this.
    pub lower_bound: u64,
}

/// A stretch of time that is solved on its own.
struct Island {
    indices: Vec<usize>,
    problem: Problem,
    offsets: Vec<u64>,
    height: u64,
}

type Rank = fn(&Block) -> u128;

const BY_LENGTH: Rank = |block| pair(block.hull().len() as u64, block.size);
const BY_AREA: Rank = |block| block.hull().len() as u128 * u128::from(block.size);
const BY_SIZE: Rank = |block| pair(block.size, block.hull().len() as u64);
/// Blocks that end on their alignment leave no padding, so they go first.
const BY_ALIGNMENT: Rank =
    |block| pair(2 * block.alignment + u64::from(block.size % block.alignment == 0), block.size);

impl Island {
    fn new((indices, problem): (Vec<usize>, Problem)) -> Self {
        Self { indices, problem, offsets: Vec::new(), height: u64::MAX }
    }

    fn offer(&mut self, offsets: Vec<u64>) {
        let height = self.problem.height(&offsets);
        if height < self.height {
            (self.offsets, self.height) = (offsets, height);
        }
    }

    /// Runs greedy passes until one is good enough. At least one finishes, however late it is.
    fn place_greedily(&mut self, good_enough: u64, budget: &mut Budget) {
        let count = self.problem.blocks.len();
        let first_fits = [BY_ALIGNMENT, BY_SIZE, BY_AREA, BY_LENGTH].map(|rank| (false, rank));
        let mut passes: Vec<_> =
            first_fits.into_iter().chain([(true, BY_LENGTH), (true, BY_AREA)]).collect();
        if count > MAX_SEARCHED_BLOCKS {
            passes.reverse();
        }
        let mut too_crowded = false;
        for (by_skyline, rank) in passes {
            if self.height <= good_enough || !self.offsets.is_empty() && budget.exhausted() {
                break;
            }
            if by_skyline {
                let offsets = budget
                    .slice(GREEDY_WORK, |budget| skyline::skyline(&self.problem, rank, budget));
                self.offer(offsets);
            } else if !too_crowded {
                match budget
                    .slice(GREEDY_WORK, |budget| first_fit::first_fit(&self.problem, rank, budget))
                {
                    Some(offsets) => self.offer(offsets),
                    None => too_crowded = true,
                }
            }
        }
    }

    /// Tries to get down to `goal`. False if that is proven impossible.
    fn search(&mut self, goal: u64, rng: &mut Rng, budget: &mut Budget) -> bool {
        if self.problem.blocks.len() > MAX_SEARCHED_BLOCKS || !Model::is_affordable(&self.problem) {
            windows::lower(&self.problem, &mut self.offsets, goal, rng, budget);
            self.height = self.problem.height(&self.offsets);
            return true;
        }
        match portfolio::fit(&self.problem, goal, rng, budget) {
            Answer::Found(offsets) => self.offer(offsets),
            Answer::Impossible => return false,
            Answer::Stopped => {}
        }
        true
    }
}

struct Solver {
    islands: Vec<Island>,
    lower_bound: u64,
    rng: Rng,
}

impl Solver {
    fn height(&self) -> u64 {
        self.islands.iter().map(|island| island.height).max().unwrap_or(0)
    }

    /// Gives each island that is above `goal` this much work to get down to it.
    fn attempt(&mut self, goal: u64, work: u64, budget: &mut Budget) {
        budget.spend(self.islands.len());
        for island in self.islands.iter_mut().filter(|island| island.height > goal) {
            if goal < self.lower_bound || budget.exhausted() {
                break;
            }
            if !budget.slice(work, |budget| island.search(goal, &mut self.rng, budget)) {
                self.lower_bound = goal + 1;
            }
        }
    }

    fn fit(&mut self, capacity: u64, budget: &mut Budget) {
        let mut work = 400_000_000;
        while (self.lower_bound..self.height()).contains(&capacity) && !budget.exhausted() {
            self.attempt(capacity, work, budget);
            // Should the time run out, the shortfall that is reported is then a fair one.
            for _ in 0..4 {
                if self.height() > capacity {
                    self.attempt(capacity.midpoint(self.height()), work / 32, budget);
                }
            }
            work = work.saturating_mul(4);
        }
    }

    fn shrink(&mut self, budget: &mut Budget) {
        let largest =
            self.islands.iter().map(|island| island.indices.len() as u64).max().unwrap_or(0);
        let mut work = 50_000 + 20 * largest * largest;
        while self.lower_bound < self.height() && !budget.exhausted() {
            // The bound is often reachable, and the present height often the least. Otherwise, bisect.
            self.attempt(self.lower_bound, work, budget);
            self.attempt(self.height() - 1, work, budget);
            let mut given_up = self.lower_bound;
            while given_up + 2 < self.height() && !budget.exhausted() {
                let goal = given_up.midpoint(self.height());
                self.attempt(goal, work, budget);
                if self.height() > goal {
                    given_up = goal;
                }
            }
            work = work.saturating_mul(3);
        }
    }
}

/// Places the blocks. The fixed ones must not overlap each other.
pub(crate) fn solve(
    mut problem: Problem,
    capacity: u64,
    effort: Effort,
    budget: &mut Budget,
) -> Solution {
    let unit = problem.scale_down();
    let islands: Vec<Island> = problem.split().into_iter().map(Island::new).collect();
    let lower_bound = islands.iter().map(|island| island.problem.lower_bound()).max().unwrap_or(0);
    let mut solver = Solver { islands, lower_bound, rng: Rng::default() };
    solver.islands.iter_mut().for_each(|island| island.place_greedily(lower_bound, budget));
    budget.slice(effort.fit, |budget| solver.fit(capacity / unit, budget));
    budget.slice(effort.shrink, |budget| solver.shrink(budget));

    let mut offsets = vec![0; problem.blocks.len()];
    for island in &solver.islands {
        island
            .indices
            .iter()
            .zip(&island.offsets)
            .for_each(|(&index, offset)| offsets[index] = offset * unit);
    }
    Solution { offsets, height: solver.height() * unit, lower_bound: solver.lower_bound * unit }
}
