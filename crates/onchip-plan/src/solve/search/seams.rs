//! Reasoning across the seam between two sections.
//!
//! The lowest item that crosses a seam lies, on either side, on some of the items that are on that side alone.
//! Where there is little room to waste, few offsets are sums of their sizes on both sides at once.

use super::state::State;

/// More unplaced items than this on one side have too many sums to tell anything.
const MAX_SIDE: usize = 6;

/// The sums of every subset of one side's unplaced items, sorted.
struct Sums {
    values: [u64; 1 << MAX_SIDE],
    count: usize,
}

impl State<'_> {
    fn subset_sums(&self, side: &[u32]) -> Option<Sums> {
        let mut sums = Sums { values: [0; 1 << MAX_SIDE], count: 1 };
        for &index in side.iter().filter(|&&index| !self.items[index as usize].placed) {
            if sums.count == sums.values.len() {
                return None;
            }
            for at in 0..sums.count {
                sums.values[sums.count + at] =
                    sums.values[at] + self.model.items[index as usize].size;
            }
            sums.count *= 2;
        }
        sums.values[..sums.count].sort_unstable();
        Some(sums)
    }

    /// Lifts the items that cross a seam to the lowest offset that both sides can reach. False if there is none.
    pub(super) fn check_seam(&mut self, at: usize) -> bool {
        let model = self.model;
        if at == 0 || at == self.sections.len() {
            return true;
        }
        let seam = &model.seams[at];
        self.work += 30;
        let (Some(left), Some(right)) =
            (self.subset_sums(&seam.ending), self.subset_sums(&seam.starting))
        else {
            return true;
        };
        self.work += 4 * (left.count + right.count) + model.members[at].len();
        let crossing = model.members[at]
            .iter()
            .filter(|index| !seam.starting.contains(index))
            .map(|&i| i as usize);
        let states = crossing.clone().map(|index| self.items[index]);
        let Some(lowest) = states.filter(|state| !state.placed).map(|state| state.low).min() else {
            return true;
        };

        // The lowest offset from `offset` up that one side can reach.
        let reach = |section: usize, sums: &Sums, offset: u64| {
            let tops =
                sums.values[..sums.count].iter().map(|sum| self.sections[section].floor + sum);
            tops.into_iter()
                .find(|top| top + self.slack(section) >= offset)
                .map(|top| top.max(offset))
        };
        let mut offset = lowest;
        loop {
            match reach(at - 1, &left, offset).and_then(|offset| reach(at, &right, offset)) {
                None => return false,
                Some(reached) if reached == offset => break,
                Some(reached) => offset = reached,
            }
        }
        for index in crossing {
            if !self.items[index].placed && self.items[index].low < offset {
                self.lift(index, offset);
            }
        }
        true
    }
}
