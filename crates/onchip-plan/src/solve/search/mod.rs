//! A complete search for a placement of solid blocks within a capacity.
//!
//! It builds placements from the bottom up. Each step takes an item that nothing unplaced could lie under, and
//! either places it on what is already there or, once that has failed, records that it lies higher.
//!
//! Every rule that prunes keeps at least one placement with the lowest centre of mass, so a search that runs
//! out of branches proves that nothing fits.

mod branch;
mod model;
mod repair;
mod seams;
mod state;

use std::ops::Range;

use super::Answer;
use super::budget::Budget;
use super::rng::Rng;
use crate::sort::SortByRank;
use branch::{Guide, foundation};
pub(super) use model::Model;
use repair::Partial;
use state::{Mark, State};

/// Unplaced items that share no section with any others.
#[derive(Clone)]
struct Task {
    items: Range<usize>,
    sections: Range<usize>,
    /// The number of decisions when it split off. If it has no solution, later ones are not to blame.
    depth: usize,
}

struct Decision {
    task: Task,
    item: usize,
    forced: bool,
    mark: Mark,
    waiting_tasks: usize,
}

pub(super) struct Search<'a> {
    state: State<'a>,
    guide: Guide,
    root: Mark,
    /// The fullest placement of the latest run.
    fullest: Partial,
}

impl<'a> Search<'a> {
    /// `None` if the capacity is plainly too small.
    pub fn new(model: &'a Model, capacity: u64) -> Option<Self> {
        let mut state = State::new(model, capacity);
        let consistent = state.propagate(&(0..model.items.len()));
        consistent.then(|| Self {
            guide: Guide::new(&state),
            root: state.mark(),
            state,
            fullest: Partial::default(),
        })
    }

    /// Searches from nothing, in a new random order, until it has met this many dead ends.
    pub fn run(&mut self, dead_ends: u64, rng: &mut Rng, budget: &mut Budget) -> Answer {
        self.state.undo(self.root);
        self.state.use_seams = rng.below(2) == 0;
        self.complete(dead_ends, rng, budget)
    }

    /// Searches for a way to place the items that are not placed yet.
    fn complete(&mut self, mut dead_ends: u64, rng: &mut Rng, budget: &mut Budget) -> Answer {
        self.guide.reshuffle(&self.state, rng);
        self.fullest.area = 0;
        let (mut tasks, mut decisions) = (Vec::new(), Vec::<Decision>::new());
        self.split(0..self.state.items.len(), 0, &mut tasks);
        while let Some(task) = tasks.pop() {
            budget.spend(
                std::mem::take(&mut self.state.work)
                    + 4 * (task.items.len() + task.sections.len())
                    + 50,
            );
            if dead_ends == 0 || budget.exhausted() {
                return Answer::Stopped;
            }
            let forced = foundation(&self.state, &task.items, &task.sections);
            let choice =
                forced.or_else(|| self.guide.choose(&self.state, &task.items, &task.sections));
            if let Some(item) = choice.filter(|&item| self.state.is_grounded(item)) {
                let (items, mark) = (task.items.clone(), self.state.mark());
                decisions.push(Decision {
                    task,
                    item,
                    forced: forced.is_some(),
                    mark,
                    waiting_tasks: tasks.len(),
                });
                self.state.place(item);
                if self.propagate(&items) {
                    self.split(items, decisions.len(), &mut tasks);
                    continue;
                }
            } else {
                decisions.truncate(task.depth);
            }
            loop {
                let Some(decision) = decisions.pop() else { return Answer::Impossible };
                dead_ends = dead_ends.saturating_sub(1);
                tasks.truncate(decision.waiting_tasks);
                if self.reverse(&decision) {
                    tasks.push(decision.task);
                    break;
                }
                decisions.truncate(decision.task.depth);
            }
        }
        let mut offsets = vec![0; self.state.items.len()];
        for (item, state) in self.state.model.items.iter().zip(&self.state.items) {
            offsets[item.block] = state.low;
        }
        Answer::Found(offsets)
    }

    /// Takes a decision back and makes the opposite one. False if that fails too.
    fn reverse(&mut self, decision: &Decision) -> bool {
        self.state.undo(decision.mark);
        self.fullest.keep_if_fuller(&self.state, self.guide.trouble);
        if decision.forced {
            return false;
        }
        let items = &self.state.model.items;
        let class = items[decision.item].twin_class;
        for twin in (class..items.len()).take_while(|&index| items[index].twin_class == class) {
            if !self.state.items[twin].placed {
                self.state.lift(twin, 0);
            }
        }
        self.propagate(&decision.task.items)
    }

    fn propagate(&mut self, items: &Range<usize>) -> bool {
        let consistent = self.state.propagate(items);
        self.state.culprit.inspect(|&section| self.guide.blame(section));
        consistent
    }

    /// Adds the independent stretches of these items, the most troubled last so that it is tried first.
    fn split(&self, items: Range<usize>, depth: usize, tasks: &mut Vec<Task>) {
        let first = tasks.len();
        for index in items.filter(|&index| !self.state.items[index].placed) {
            let hull = &self.state.model.items[index].hull;
            match tasks[first..].last_mut() {
                Some(task) if hull.start < task.sections.end => {
                    task.items.end = index + 1;
                    task.sections.end = task.sections.end.max(hull.end);
                }
                _ => tasks.push(Task { items: index..index + 1, sections: hull.clone(), depth }),
            }
        }
        tasks[first..].sort_by_rank(|task| self.guide.worst_blame(task.sections.clone()).to_bits());
    }
}
