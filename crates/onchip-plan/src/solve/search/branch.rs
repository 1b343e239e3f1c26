//! Which item to try next.

use std::ops::Range;

use super::state::State;
use crate::solve::rng::Rng;
use crate::spans::lcm;

/// Each contradiction counts this much more than the one before, so that old ones fade.
const BLAME_GROWTH: f64 = 1.02;

/// The taste of one run, and what all runs have learnt about where the problem is hard.
pub(super) struct Guide {
    blame: Vec<f64>,
    next_blame: f64,
    priority: Vec<f64>,
    /// The factor on priority for each edge of an item that lines up with its valley.
    neatness: f64,
    /// The section of the latest contradiction.
    pub trouble: usize,
}

impl Guide {
    pub fn new(state: &State) -> Self {
        let blame = vec![1.0; state.sections.len()];
        Self { blame, next_blame: 1.0, priority: Vec::new(), neatness: 1.0, trouble: 0 }
    }

    /// Draws a new order of preference: mostly long-lived items first, sometimes large ones.
    pub fn reshuffle(&mut self, state: &State, rng: &mut Rng) {
        let (by_area, noise) = (rng.below(3) == 0, rng.pick(&[0.3, 0.3, 1.0]));
        self.neatness = rng.pick(&[1.0, 2.7]);
        // Aligned items do well low down, where they need no padding, but not at any price.
        let by_alignment = state.items.len() <= 32 || rng.below(3) == 0;
        let priority = state.model.items.iter().map(|item| {
            let size = if by_area { item.size as f64 } else { 1.0 };
            let alignment = if by_alignment { (item.alignment as f64).sqrt() } else { 1.0 };
            item.sections.len() as f64 * size * alignment * (1.0 + noise * rng.unit())
        });
        self.priority = priority.collect();
    }

    pub fn blame(&mut self, section: usize) {
        self.trouble = section;
        self.blame[section] += self.next_blame;
        self.next_blame *= BLAME_GROWTH;
        if self.next_blame > 1e50 {
            self.blame.iter_mut().for_each(|blame| *blame = (*blame / 1e50).max(1e-100));
            self.next_blame /= 1e50;
        }
    }

    pub fn worst_blame(&self, sections: Range<usize>) -> f64 {
        self.blame[sections].iter().copied().fold(0.0, f64::max)
    }

    /// A grounded item among these that no unplaced rival could lie under.
    pub fn choose(
        &self,
        state: &State,
        items: &Range<usize>,
        sections: &Range<usize>,
    ) -> Option<usize> {
        let in_valley = self.hardest_section(state, sections).and_then(|(section, valley)| {
            let floor = state.sections[section].floor;
            let members = state.model.members[section].iter().map(|&index| index as usize);
            let candidates = members
                .filter(|&index| state.is_grounded(index) && state.items[index].low == floor);
            let scored = candidates.map(|index| (index, self.score(state, index, &valley)));
            scored.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(index, _)| index)
        });
        // With gaps, a valley's item may also be live somewhere lower. The lowest item of all is always safe.
        in_valley
            .filter(|&index| items.contains(&index) && has_nothing_under(state, index))
            .or_else(|| {
                items.clone().filter(|&index| state.is_grounded(index)).min_by(|&a, &b| {
                    state.items[a]
                        .low
                        .cmp(&state.items[b].low)
                        .then(self.priority[b].total_cmp(&self.priority[a]))
                })
            })
    }

    /// The section with the fewest choices, the least slack and the most blame, of those that lie in a valley.
    fn hardest_section(
        &self,
        state: &State,
        sections: &Range<usize>,
    ) -> Option<(usize, Range<usize>)> {
        let floor = |section: usize| {
            if state.sections[section].load > 0 { state.sections[section].floor } else { u64::MAX }
        };
        let mut best = (f64::INFINITY, None);
        let mut start = sections.start;
        while start < sections.end {
            let height = floor(start);
            let end = (start..sections.end)
                .find(|&section| floor(section) != height)
                .unwrap_or(sections.end);
            let walled = (start == sections.start || floor(start - 1) > height)
                && (end == sections.end || floor(end) > height);
            for section in (start..end).filter(|_| walled && height != u64::MAX) {
                let looseness = 1.0 + 100.0 * state.slack(section) as f64 / state.capacity as f64;
                let ease =
                    f64::from(state.sections[section].choices) * looseness / self.blame[section];
                if ease < best.0 {
                    best = (ease, Some((section, start..end)));
                }
            }
            start = end;
        }
        best.1
    }

    fn score(&self, state: &State, index: usize, valley: &Range<usize>) -> f64 {
        let item = &state.model.items[index];
        let top = state.items[index].low + item.size;
        let sides = [
            (item.hull.start == valley.start, valley.start.wrapping_sub(1)),
            (item.hull.end == valley.end, valley.end),
        ];
        sides.into_iter().filter(|side| side.0).fold(self.priority[index], |score, (_, wall)| {
            let level = state.sections.get(wall).is_some_and(|wall| wall.floor == top);
            score * self.neatness * if level { self.neatness } else { 1.0 }
        })
    }
}

fn has_nothing_under(state: &State, index: usize) -> bool {
    let (item, low) = (&state.model.items[index], state.items[index].low);
    item.sections.iter().all(|&section| state.sections[section as usize].floor >= low)
}

/// An item that may as well lie under all the others: it spans them all, and moving them up by its size keeps
/// them aligned.
pub(super) fn foundation(
    state: &State,
    items: &Range<usize>,
    sections: &Range<usize>,
) -> Option<usize> {
    let model = &state.model.items;
    let unplaced = items.clone().filter(|&index| !state.items[index].placed);
    let first = unplaced.clone().take_while(|&index| model[index].hull.start == sections.start);
    let mut spanning =
        first.filter(|&index| model[index].sections.len() == sections.len()).peekable();
    spanning.peek()?;
    let (mut lowest, mut alignment) = (u64::MAX, 1);
    for index in unplaced {
        if model[index].fixed.is_some() {
            return None;
        }
        lowest = lowest.min(state.items[index].base);
        if model[index].alignment > 1 {
            alignment = lcm(alignment, model[index].alignment);
        }
    }
    spanning.find(|&index| {
        state.items[index].base == lowest && model[index].size.is_multiple_of(alignment)
    })
}
