//! Local repair: keep most of a placement that nearly worked, and search again around where it failed.
//!
//! Backtracking undoes decisions in the order they were made, though the one at fault is usually near in time
//! and not in that order.

use super::Search;
use super::state::State;
use crate::solve::Answer;
use crate::solve::budget::Budget;
use crate::solve::rng::Rng;
use crate::sort::SortByRank;

const DEAD_ENDS_PER_ROUND: u64 = 50;
/// The most sections that are cleared on either side of the trouble.
const MAX_REACH: f64 = 150.0;

/// A placement of some items.
#[derive(Clone, Default)]
pub(super) struct Partial {
    pub area: u128,
    offsets: Vec<Option<u64>>,
    trouble: usize,
}

impl Partial {
    pub fn keep_if_fuller(&mut self, state: &State, trouble: usize) {
        if state.area > self.area {
            (self.area, self.trouble) = (state.area, trouble);
            self.offsets.clear();
            self.offsets.extend(state.items.iter().map(|item| item.placed.then_some(item.low)));
        }
    }
}

impl Search<'_> {
    /// Tries to finish the fullest placement of the latest run.
    pub fn repair(&mut self, rounds: u64, rng: &mut Rng, budget: &mut Budget) -> Option<Vec<u64>> {
        let mut current = self.fullest.clone();
        for _ in 0..rounds {
            if current.area == 0 || budget.exhausted() {
                break;
            }
            self.restore_most(&current, rng);
            if !self.propagate(&(0..self.state.items.len())) {
                budget.spend(std::mem::take(&mut self.state.work));
                continue;
            }
            if let Answer::Found(offsets) = self.complete(DEAD_ENDS_PER_ROUND, rng, budget) {
                return Some(offsets);
            }
            // Accepting a slightly emptier placement lets the search leave a blind alley.
            if self.fullest.area as f64 >= current.area as f64 * (1.0 - 0.1 * rng.unit()) {
                current.clone_from(&self.fullest);
            }
        }
        None
    }

    /// Places the items again, but for those in a random window at the trouble and all that lie above them.
    fn restore_most(&mut self, partial: &Partial, rng: &mut Rng) {
        let model = self.state.model;
        let widest = (0.7 * model.members.len() as f64).min(MAX_REACH);
        let mut reach = || (widest * rng.unit() * rng.unit()) as usize;
        let window = partial.trouble.saturating_sub(reach())..partial.trouble + reach() + 1;
        let top = |index: usize| Some(partial.offsets[index]? + model.items[index].size);
        let highest =
            model.members[partial.trouble].iter().filter_map(|&index| top(index as usize)).max();
        let kept_height = (highest.unwrap_or(0) as f64 * (1.2 * rng.unit() - 0.2)) as u64;

        let mut order: Vec<(u64, usize)> =
            partial.offsets.iter().zip(0..).filter_map(|(o, i)| Some(((*o)?, i))).collect();
        order.sort_by_rank(|&(offset, _)| offset);
        self.state.undo(self.root);
        for (offset, index) in order {
            let item = &model.items[index];
            let cleared = item.hull.start < window.end
                && window.start < item.hull.end
                && offset + item.size > kept_height;
            let is_settled = |&rival: &u32| {
                self.state.items[rival as usize].placed
                    || partial.offsets[rival as usize].is_none_or(|o| o > offset)
            };
            if !cleared
                && self.state.items[index].low == offset
                && item.rivals.iter().all(is_settled)
            {
                self.state.place(index);
            }
            self.state.work += 10 + item.rivals.len();
        }
    }
}
