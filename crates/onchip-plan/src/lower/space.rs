//! Packs one memory space.
//!
//! The solver knows only blocks and one axis of time. An overlay joins its host's block. A program's conflicts
//! become moments. Each half of tensor memory gets a copy of the time axis, and a 128-row tile is live in both.

use std::collections::BTreeMap;

use super::Checked;
use crate::program::cliques;
use crate::solve::{self, Block, Budget, Effort, Part, Problem};
use crate::sort::SortByRank;
use crate::spans::{Span, lcm, merge};
use crate::{Half, Space};

/// The lowest placement found for one space, which may be over its capacity.
#[derive(Debug, Default)]
pub(crate) struct Packing {
    /// Each buffer's index, offset and half.
    pub places: Vec<(usize, u64, Option<Half>)>,
    pub height: u64,
    pub lower_bound: u64,
    /// The buffers that are live when most memory is.
    pub peak: Vec<usize>,
    pub peak_load: u64,
    /// When that is, if lifetimes were given as steps.
    pub peak_step: Option<u64>,
}

/// The half of each group of 64-row tiles, by its leader. A group that is absent takes no room yet.
type Halves = BTreeMap<usize, Half>;

struct Packer<'a> {
    checked: &'a Checked<'a>,
    /// The buffers of each block, with what they hold over numbered moments.
    families: Vec<Vec<(usize, Vec<Part>)>>,
    /// The step at which each moment starts.
    steps: Vec<u64>,
    capacity: u64,
    effort: Effort,
    best: Option<Packing>,
    /// The lowest bound of all the ways to choose halves that have been ruled on.
    lower_bound: u64,
    /// The work spent when the first placement within the capacity was found.
    fitted_at: Option<u64>,
}

impl Checked<'_> {
    pub fn pack(
        &self,
        space: Space,
        capacity: u64,
        effort: Effort,
        budget: &mut Budget,
    ) -> Packing {
        let members: Vec<usize> =
            (0..self.buffers.len()).filter(|&index| self.buffers[index].space() == space).collect();
        let mut holdings = self.moments(&members);
        let spans = holdings.iter().flatten().flat_map(|part| &part.spans);
        let mut steps: Vec<u64> = spans.flat_map(|span| [span.start, span.end]).collect();
        steps.sort_unstable();
        steps.dedup();
        let moment = |step: u64| steps.partition_point(|&other| other < step) as u64;
        for span in holdings.iter_mut().flatten().flat_map(|part| &mut part.spans) {
            *span = moment(span.start)..moment(span.end);
        }
        let mut families: BTreeMap<usize, Vec<_>> = BTreeMap::new();
        for (&index, parts) in members.iter().zip(holdings) {
            families.entry(self.roots[index].index).or_default().push((index, parts));
        }

        let groups = members.iter().filter_map(|&index| self.half_groups[index]);
        let mut halves = Halves::new();
        halves.extend(groups.filter_map(|group| Some((group.leader, group.fixed?))));
        let mut widths: BTreeMap<usize, u64> = BTreeMap::new();
        for &index in &members {
            if let Some(group) = self.half_groups[index].filter(|group| group.fixed.is_none()) {
                *widths.entry(group.leader).or_default() += self.extents[index].size;
            }
        }
        let mut open: Vec<usize> = widths.keys().copied().collect();
        open.sort_by_rank(|leader| !widths[leader]);

        let families = families.into_values().collect();
        let mut packer = Packer {
            checked: self,
            families,
            steps,
            capacity,
            effort,
            best: None,
            lower_bound: u64::MAX,
            fitted_at: None,
        };
        if open.is_empty() {
            packer.solve(&halves, budget);
        } else {
            let floor = packer.shared_out_bound(&halves);
            budget.slice(effort.fit.saturating_add(effort.shrink), |budget| {
                packer.choose_halves(&mut halves, &open, floor, budget)
            });
        }
        let best = packer.best.unwrap_or_default();
        Packing { lower_bound: packer.lower_bound.min(best.height), ..best }
    }

    /// What each member holds, over times at which exactly those that may not share memory meet.
    fn moments(&self, members: &[usize]) -> Vec<Vec<Part>> {
        let whole = |index: usize, spans: Vec<Span>| {
            vec![Part { low: 0, high: self.extents[index].size, spans }]
        };
        match &self.liveness {
            _ if !self.reuse => {
                members.iter().map(|&index| whole(index, vec![Span { start: 0, end: 1 }])).collect()
            }
            None => members.iter().map(|&index| self.holdings(index)).collect(),
            Some(liveness) => {
                let mut largest_first = members.to_vec();
                largest_first.sort_by_rank(|&index| !self.extents[index].size);
                let mut spans = vec![Vec::new(); self.buffers.len()];
                for (clique, moment) in
                    cliques(&liveness.conflicts, &largest_first).into_iter().zip(0..)
                {
                    clique.into_iter().for_each(|index| spans[index].push(moment..moment + 1));
                }
                spans.iter_mut().for_each(merge);
                members
                    .iter()
                    .map(|&index| whole(index, std::mem::take(&mut spans[index])))
                    .collect()
            }
        }
    }
}

impl Packer<'_> {
    fn half_of(&self, index: usize, halves: &Halves) -> Option<Half> {
        self.checked.half_groups[index].and_then(|group| halves.get(&group.leader).copied())
    }

    /// A buffer's spans on the solver's axis of time.
    fn spread(&self, index: usize, spans: &[Span], halves: &Halves) -> Vec<Span> {
        let (buffer, length) = (&self.checked.buffers[index], self.steps.len() as u64);
        let takes = |half: &Half| match buffer.space() {
            _ if buffer.takes_half() => self.half_of(index, halves) == Some(*half),
            Space::Tensor if !halves.is_empty() => true,
            _ => *half == Half::Lower,
        };
        let shifts =
            [Half::Lower, Half::Upper].into_iter().filter(takes).map(|half| half as u64 * length);
        shifts
            .flat_map(|shift| spans.iter().map(move |span| span.start + shift..span.end + shift))
            .collect()
    }

    fn block(&self, family: &[(usize, Vec<Part>)], halves: &Halves) -> Block {
        let Checked { buffers, extents, roots, .. } = self.checked;
        let root = roots[family[0].0].index;
        let mut held = Vec::new();
        for (index, parts) in family {
            let shift = roots[*index].offset;
            held.extend(
                parts.iter().map(|p| {
                    (p.low + shift..p.high + shift, self.spread(*index, &p.spans, halves))
                }),
            );
        }
        let mut cuts: Vec<u64> =
            held.iter().flat_map(|(range, _)| [range.start, range.end]).collect();
        cuts.sort_unstable();
        cuts.dedup();
        let mut parts: Vec<Part> = Vec::new();
        for (&low, &high) in cuts.iter().zip(&cuts[1..]) {
            let holders = held.iter().filter(|(range, _)| range.contains(&low));
            let mut spans: Vec<Span> =
                holders.flat_map(|(_, spans)| spans.iter().cloned()).collect();
            merge(&mut spans);
            match parts.last_mut() {
                Some(last) if last.high == low && last.spans == spans => last.high = high,
                _ if spans.is_empty() => {}
                _ => parts.push(Part { low, high, spans }),
            }
        }
        let size = extents[root].size;
        if parts.is_empty() {
            // A buffer that is never live must still lie within the capacity, so it gets a moment of its own.
            let moment = 2 * self.steps.len() as u64 + root as u64;
            parts.push(Part {
                low: 0,
                high: size,
                spans: vec![Span { start: moment, end: moment + 1 }],
            });
        }
        let alignment = family.iter().map(|(index, _)| extents[*index].alignment).fold(1, lcm);
        Block { size, alignment, fixed: buffers[root].fixed, parts }
    }

    /// The families that take any room, which are the blocks in order.
    fn sized_families(&self) -> impl Iterator<Item = &Vec<(usize, Vec<Part>)>> {
        self.families
            .iter()
            .filter(|family| self.checked.extents[self.checked.roots[family[0].0].index].size > 0)
    }

    fn problem(&self, halves: &Halves) -> Problem {
        Problem::new(self.sized_families().map(|family| self.block(family, halves)).collect())
    }

    /// A bound for any choice of halves: at best, they share each moment's load equally.
    fn shared_out_bound(&self, fixed: &Halves) -> u64 {
        if self.families.iter().any(|family| family.len() > 1) {
            return self.problem(fixed).lower_bound();
        }
        let mut doubled = vec![0u64; self.steps.len()];
        for (index, parts) in self.families.iter().flatten() {
            let weight = if self.checked.buffers[*index].takes_half() { 1 } else { 2 };
            for (part, span) in
                parts.iter().flat_map(|part| part.spans.iter().map(move |span| (part, span)))
            {
                doubled[span.start as usize..span.end as usize]
                    .iter_mut()
                    .for_each(|sum| *sum += weight * (part.high - part.low));
            }
        }
        doubled.into_iter().max().unwrap_or(0).div_ceil(2)
    }

    /// Branch and bound over the halves of the `open` groups, none of whose placements is below `floor`.
    fn choose_halves(
        &mut self,
        halves: &mut Halves,
        open: &[usize],
        floor: u64,
        budget: &mut Budget,
    ) {
        let tired = self.fitted_at.is_some_and(|then| budget.spent() - then > self.effort.shrink)
            || budget.exhausted();
        if self.best.as_ref().is_some_and(|best| floor >= best.height || tired) {
            self.lower_bound = self.lower_bound.min(floor);
            return;
        }
        let Some((&group, rest)) = open.split_first() else {
            let before = self.lower_bound;
            self.solve(halves, budget);
            self.lower_bound = self.lower_bound.max(floor).min(before);
            return;
        };
        // While no tile has a half, the two are alike.
        let sides =
            if halves.is_empty() { &[Half::Lower][..] } else { &[Half::Lower, Half::Upper] };
        let mut options = Vec::new();
        for &half in sides {
            halves.insert(group, half);
            budget.spend(500 * self.families.len());
            let problem = self.problem(halves);
            let unevenness: u128 =
                problem.loads().into_iter().map(|load| u128::from(load).pow(2)).sum();
            options.push((problem.lower_bound().max(floor), unevenness, half));
        }
        options.sort_by_rank(|&(_, unevenness, _)| unevenness);
        options.sort_by_rank(|&(bound, ..)| bound);
        for (bound, _, half) in options {
            halves.insert(group, half);
            self.choose_halves(halves, rest, bound, budget);
        }
        halves.remove(&group);
    }

    fn solve(&mut self, halves: &Halves, budget: &mut Budget) {
        let problem = self.problem(halves);
        budget.spend(2000 * problem.blocks.len());
        let loads = problem.loads();
        let fullest = (0..loads.len()).rev().max_by_key(|&section| loads[section]);
        let (peak_load, peak_time) =
            fullest.map_or((0, 0), |section| (loads[section], problem.times[section]));
        let solution = solve::solve(problem, self.capacity, self.effort, budget);
        self.lower_bound = self.lower_bound.min(solution.lower_bound);
        if solution.height <= self.capacity {
            self.fitted_at.get_or_insert(budget.spent());
        }
        if self.best.as_ref().is_some_and(|best| best.height <= solution.height) {
            return;
        }

        let Checked { buffers, extents, roots, .. } = self.checked;
        let mut offsets = solution.offsets.into_iter();
        let (mut places, mut peak) = (Vec::new(), Vec::new());
        for family in &self.families {
            let root = roots[family[0].0].index;
            let base = if extents[root].size > 0 { offsets.next() } else { buffers[root].fixed }
                .unwrap_or(0);
            for (index, parts) in family {
                places.push((*index, base + roots[*index].offset, self.half_of(*index, halves)));
                let mut spans =
                    parts.iter().flat_map(|part| self.spread(*index, &part.spans, halves));
                let never_live = peak_time == 2 * self.steps.len() as u64 + *index as u64;
                if extents[*index].size > 0
                    && (never_live || spans.any(|span| span.contains(&peak_time)))
                {
                    peak.push(*index);
                }
            }
        }
        let has_steps = self.checked.reuse
            && self.checked.liveness.is_none()
            && peak_time < 2 * self.steps.len() as u64;
        let peak_step = has_steps.then(|| self.steps[peak_time as usize % self.steps.len()]);
        self.best = Some(Packing {
            places,
            height: solution.height,
            lower_bound: 0,
            peak,
            peak_load,
            peak_step,
        });
    }
}
