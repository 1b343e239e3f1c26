//! Decides whether a problem fits a capacity, by short runs of several kinds.
//!
//! A run's time has a heavy tail: an unlucky early choice can cost for ever. Many short runs in different orders
//! avoid that, and since their length grows without bound the whole is still complete.

use super::budget::Budget;
use super::coarsen::{Coarse, coarsest_grain};
use super::problem::{Block, Problem};
use super::rng::Rng;
use super::search::{Model, Search};
use super::{Answer, shapes};

const DEAD_ENDS_PER_RUN: u64 = 100;
const REPAIR_ROUNDS: u64 = 30;
/// Up to this many blocks a proof is in reach, and is worth more than variety.
const SMALL: usize = 32;

/// 1, 1, 2, 1, 1, 2, 4, ...: run lengths within a logarithmic factor of the best for any distribution.
fn luby(mut nth: u64) -> u64 {
    while !(nth + 1).is_power_of_two() {
        nth -= (1 << nth.ilog2()) - 1;
    }
    nth.div_ceil(2)
}

pub(super) fn fit(problem: &Problem, capacity: u64, rng: &mut Rng, budget: &mut Budget) -> Answer {
    if problem.blocks.iter().all(Block::is_solid) {
        return fit_solid(problem, capacity, rng, budget);
    }
    // Taking the blocks as solid is far quicker when it works, but proves nothing when it fails.
    let mut work = 100_000u64;
    while !budget.exhausted() {
        if let found @ Answer::Found(_) =
            budget.slice(work, |budget| fit_solid(problem, capacity, rng, budget))
        {
            return found;
        }
        match budget.slice(work, |budget| shapes::search(problem, capacity, budget)) {
            Answer::Stopped => work = work.saturating_mul(3),
            answer => return answer,
        }
    }
    Answer::Stopped
}

fn fit_solid(problem: &Problem, capacity: u64, rng: &mut Rng, budget: &mut Budget) -> Answer {
    let model = Model::new(problem);
    budget.spend(4 * model.weight());
    let Some(mut search) = Search::new(&model, capacity) else { return Answer::Impossible };
    let small = problem.blocks.len() <= SMALL;
    for round in 1u64.. {
        if budget.exhausted() {
            break;
        }
        if !small && let Some(offsets) = fit_coarse(problem, capacity, round, rng, budget) {
            return Answer::Found(offsets);
        }
        let length = if small { 1 << round.min(40) } else { luby(round) };
        match search.run(DEAD_ENDS_PER_RUN * length, rng, budget) {
            Answer::Stopped => {}
            answer => return answer,
        }
        if !small && let Some(offsets) = search.repair(REPAIR_ROUNDS * length, rng, budget) {
            return Answer::Found(offsets);
        }
    }
    Answer::Stopped
}

fn fit_coarse(
    problem: &Problem,
    capacity: u64,
    round: u64,
    rng: &mut Rng,
    budget: &mut Budget,
) -> Option<Vec<u64>> {
    // Rounding spends the slack, so every other round goes without it.
    let grain = if round % 2 == 1 { coarsest_grain(problem, capacity) } else { 1 };
    [1.0, 0.9, 0.7].into_iter().find_map(|eagerness| {
        let coarse = Coarse::new(problem, grain, eagerness, rng);
        budget.spend(500 * problem.blocks.len());
        if grain == 1 && coarse.problem.blocks.len() == problem.blocks.len() || budget.exhausted() {
            return None;
        }
        let model = Model::new(&coarse.problem);
        budget.spend(4 * model.weight());
        let mut search = Search::new(&model, capacity)?;
        for _ in 0..3 {
            match search.run(DEAD_ENDS_PER_RUN * luby(round), rng, budget) {
                Answer::Found(offsets) => return Some(coarse.refine(&offsets)),
                Answer::Impossible => return None,
                Answer::Stopped => {}
            }
        }
        search
            .repair(REPAIR_ROUNDS / 2 * luby(round), rng, budget)
            .map(|offsets| coarse.refine(&offsets))
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn run_lengths_follow_luby() {
        let lengths: Vec<u64> = (1..=15).map(super::luby).collect();
        assert_eq!(lengths, [1, 1, 2, 1, 1, 2, 4, 1, 1, 2, 1, 1, 2, 4, 8]);
    }
}
