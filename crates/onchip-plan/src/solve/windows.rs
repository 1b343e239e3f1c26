//! Lowers a placement of thousands of blocks by solving again only the stretches of time that stick out.

use super::budget::Budget;
use super::problem::{Block, Problem};
use super::rng::Rng;
use super::search::Model;
use super::{Answer, portfolio};

/// Moves blocks until all lie within the capacity or the budget runs out. The placement stays valid throughout.
pub(super) fn lower(
    problem: &Problem,
    offsets: &mut [u64],
    capacity: u64,
    rng: &mut Rng,
    budget: &mut Budget,
) {
    let blocks = &problem.blocks;
    let hulls: Vec<_> = blocks.iter().map(Block::hull).collect();
    let mut failures = 0;
    while !budget.exhausted() {
        budget.spend(6 * blocks.len());
        let Some(highest) =
            (0..blocks.len()).max_by_key(|&index| offsets[index] + blocks[index].size)
        else {
            return;
        };
        let top = offsets[highest] + blocks[highest].size;
        if top <= capacity {
            return;
        }
        // Free the blocks that lie wholly in a window, which widens while it does not help.
        let widest = (hulls[highest].len() + 4) as f64 * (2.0 + f64::from(failures) / 2.0);
        let mut reach = || (widest * rng.unit()) as usize;
        let window = hulls[highest].start.saturating_sub(reach())..hulls[highest].end + reach();
        let is_free =
            |index: usize| window.start <= hulls[index].start && hulls[index].end <= window.end;
        let near: Vec<usize> = (0..blocks.len())
            .filter(|&i| hulls[i].start < window.end && window.start < hulls[i].end)
            .collect();
        let pinned = |&index: &usize| {
            let fixed = if is_free(index) { blocks[index].fixed } else { Some(offsets[index]) };
            Block { fixed, ..blocks[index].clone() }
        };
        let local = Problem::new(near.iter().map(pinned).collect());
        budget.spend(200 * near.len());
        // Aim for the capacity, then for less and less of the way there.
        let goal = (top - ((top - capacity) >> failures.min(63)).max(1)).max(local.lower_bound());
        let answer = if goal < top && Model::is_affordable(&local) {
            budget.slice(20_000 * near.len() as u64, |budget| {
                portfolio::fit(&local, goal, rng, budget)
            })
        } else {
            Answer::Stopped
        };
        if let Answer::Found(found) = answer {
            near.iter().zip(found).for_each(|(&index, offset)| offsets[index] = offset);
            failures = 0;
        } else {
            failures += 1;
        }
    }
}
